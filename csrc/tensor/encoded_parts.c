#include "tensor/encoded_parts.h"

#include "base/memory.h"

enum { LARGEST_UINT4 = 15 };

static tv_status describe_part(tv_encoding encoding, int part, int rank, const int64_t *dims, int axis,
                               tv_tensor *out_description) {
  int64_t own[TV_MAX_RANK];
  memcpy(own, dims, (size_t)rank * sizeof *dims);
  own[axis] = part == TV_LEVELS ? dims[axis] : tv_blocks_per_line(encoding);
  const tv_dtype codes = encoding.dtype == TV_INT4 ? TV_UINT4 : TV_UINT8;
  return tv_tensor_init(out_description, part == TV_SCALES ? TV_FLOAT32 : codes, rank, own);
}

static void *place_of(const tv_blocks *blocks, int part) {
  return part == TV_SCALES ? (void *)blocks->scales : part == TV_ZEROS ? blocks->zeros : blocks->levels;
}

typedef struct taking {
  tv_constant *weights;
  int part;
} taking;

static tv_status read_part(const tv_blocks *blocks, int part, const tv_tensor *target) {
  uint8_t *elements = target->data;
  const int64_t count = tv_tensor_count(target);
  if (target->dtype == TV_UINT4 && part == TV_LEVELS) {
    for (int64_t index = 0; index < count; index++) {
      elements[index] = (blocks->levels[index / 2] >> (index % 2 * 4)) & LARGEST_UINT4;
    }
    return TV_OK;
  }
  memcpy(elements, place_of(blocks, part), tv_tensor_bytes(target));
  for (int64_t index = 0; target->dtype == TV_UINT4 && index < count; index++) {
    if (elements[index] > LARGEST_UINT4) {
      return tv_fail(TV_UNSUPPORTED, "a 4-bit weight has the zero point %d, which ONNX cannot hold",
                     elements[index]);
    }
  }
  return TV_OK;
}

static tv_status load_part(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const taking *recipe = context;
  const tv_constant *weights = recipe->weights;
  tv_tensor stored = {0};
  TV_TRY(tv_constant_load(weights->stored, &stored));
  const tv_blocks blocks = tv_blocks_at(weights->encoding, tv_tensor_count(&weights->tensor), stored.data);
  *out_tensor = *description;
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  status = status ? status : read_part(&blocks, recipe->part, out_tensor);
  if (status != TV_OK) {
    tv_tensor_release(out_tensor);
  }
  tv_tensor_release(&stored);
  return status;
}

static void release_taking(void *context) {
  tv_constant_release(((taking *)context)->weights);
  tv_free(context);
}

tv_status tv_constant_take_part(const tv_constant *weights, int part, int rank, const int64_t *dims, int axis,
                                tv_constant **out_part) {
  tv_tensor description;
  TV_TRY(describe_part(weights->encoding, part, rank, dims, axis, &description));
  taking *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  *context = (taking){tv_constant_retain((tv_constant *)weights), part};
  const tv_recipe recipe = {
      .load = load_part, .release = release_taking, .context = context, .depth = weights->recipe.depth + 1};
  return tv_constant_create_lazy(&description, recipe, 0, out_part);
}

static tv_status write_part(const tv_constant *source, int part, const tv_blocks *blocks) {
  tv_tensor tensor = {0};
  TV_TRY(tv_constant_load(source, &tensor));
  if (tensor.dtype == TV_UINT4 && part == TV_LEVELS) {
    const uint8_t *elements = tensor.data;
    for (int64_t index = 0, count = tv_tensor_count(&tensor); index < count; index++) {
      blocks->levels[index / 2] |= (uint8_t)(elements[index] << (index % 2 * 4));
    }
  } else {
    memcpy(place_of(blocks, part), tensor.data, tv_tensor_bytes(&tensor));
  }
  tv_tensor_release(&tensor);
  return TV_OK;
}

tv_status tv_constant_from_parts(tv_constant *const parts[TV_PART_COUNT], int64_t axis, int64_t block,
                                 tv_constant **out_weights) {
  const tv_tensor *levels = &parts[TV_LEVELS]->tensor;
  *out_weights = NULL;
  if (axis < 0 || axis >= levels->rank || block < 1 || block > TV_MAX_ELEMENTS ||
      tv_tensor_count(levels) == 0) {
    return TV_OK;
  }
  const tv_encoding encoding = {levels->dtype == TV_UINT4 ? TV_INT4 : TV_INT8, block, levels->dims[axis],
                                tv_dims_product(levels->dims, (int)axis + 1, levels->rank)};
  tv_tensor description;
  for (int part = 0; part < TV_PART_COUNT; part++) {
    const tv_tensor *given = &parts[part]->tensor;
    TV_TRY(describe_part(encoding, part, levels->rank, levels->dims, (int)axis, &description));
    if (given->dtype != description.dtype || given->rank != description.rank ||
        memcmp(given->dims, description.dims, (size_t)given->rank * sizeof *given->dims) != 0) {
      return TV_OK;
    }
  }
  tv_tensor stored = {0};
  TV_TRY(tv_tensor_init(&description, TV_FLOAT32, levels->rank, levels->dims));
  TV_TRY(tv_encoding_allocate(encoding, &description, &stored));
  const tv_blocks blocks = tv_blocks_at(encoding, tv_tensor_count(levels), stored.data);
  tv_status status = TV_OK;
  for (int part = 0; status == TV_OK && part < TV_PART_COUNT; part++) {
    status = write_part(parts[part], part, &blocks);
  }
  if (status != TV_OK) {
    tv_tensor_release(&stored);
    return status;
  }
  return tv_constant_hold_encoded(&description, encoding, stored, 0, out_weights);
}
