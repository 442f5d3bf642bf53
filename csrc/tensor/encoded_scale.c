#include "tensor/encoded_scale.h"

#include "base/map.h"
#include "base/memory.h"

// The bytes of `stored`, with other scales.
typedef struct rescaling {
  tv_constant *stored;
  tv_encoding encoding;
  int64_t count;  // of the weights
  // Either factors, each of which is for `stride` weights in turn,
  tv_constant *factors;
  int64_t stride;
  bool divides;
  // or else the scales themselves. A product cannot always be undone.
  tv_blob *scales;
} rescaling;

bool tv_constant_can_scale_along(const tv_constant *weights, int axis) {
  const tv_encoding encoding = weights->encoding;
  const int64_t stride = weights->tensor.strides[axis];
  return encoding.block > 0 && tv_tensor_count(&weights->tensor) > 0 &&
         (stride % (encoding.length * encoding.inner) == 0 ||
          encoding.inner % (stride * weights->tensor.dims[axis]) == 0);
}

static tv_status multiply_scales(const rescaling *recipe, const tv_blocks *blocks) {
  const tv_encoding encoding = recipe->encoding;
  tv_tensor factors = {0};
  TV_TRY(tv_constant_load(recipe->factors, &factors));
  for (int64_t line = 0; line < recipe->count / encoding.length; line++) {
    const int64_t channel = tv_line_element(encoding, line) / recipe->stride % tv_tensor_count(&factors);
    const float factor = ((const float *)factors.data)[channel];
    for (int64_t row = 0; row < encoding.length; row += encoding.block) {
      const int64_t block = tv_line_block(encoding, line, row);
      const float scale = tv_blocks_scale(blocks, block);
      tv_blocks_set_grid(blocks, block, recipe->divides ? scale / factor : scale * factor,
                         blocks->zeros[block]);
    }
  }
  tv_tensor_release(&factors);
  return TV_OK;
}

static tv_status load_rescaled(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const rescaling *recipe = context;
  tv_tensor stored = {0};
  TV_TRY(tv_constant_load(recipe->stored, &stored));
  *out_tensor = *description;
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    memcpy(out_tensor->data, stored.data, tv_tensor_bytes(out_tensor));
  }
  tv_tensor_release(&stored);
  TV_TRY(status);
  const tv_blocks blocks = tv_blocks_at(recipe->encoding, recipe->count, out_tensor->data);
  if (recipe->scales != NULL) {
    memcpy(blocks.scales, recipe->scales->data, recipe->scales->size);
    return TV_OK;
  }
  status = multiply_scales(recipe, &blocks);
  if (status != TV_OK) {
    tv_tensor_release(out_tensor);
  }
  return status;
}

static void release_rescaling(void *context) {
  rescaling *recipe = context;
  tv_constant_release(recipe->stored);
  tv_constant_release(recipe->factors);
  tv_blob_release(recipe->scales);
  tv_free(recipe);
}

static tv_status create_stored(const rescaling *parts, tv_recipe recipe, uint64_t identity,
                               tv_constant **out_stored) {
  rescaling *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  *context = *parts;
  tv_constant_retain(context->stored);
  tv_constant_retain(context->factors);
  tv_blob_retain(context->scales);
  recipe.load = load_rescaled;
  recipe.release = release_rescaling;
  recipe.context = context;
  recipe.depth = parts->stored->recipe.depth + 1;
  return tv_constant_create_lazy(&parts->stored->tensor, recipe, identity, out_stored);
}

static tv_status copy_scales(const rescaling *recipe, tv_blob **out_scales) {
  tv_tensor stored = {0};
  TV_TRY(tv_constant_load(recipe->stored, &stored));
  const tv_blocks blocks = tv_blocks_at(recipe->encoding, recipe->count, stored.data);
  const size_t bytes = (size_t)((char *)blocks.zeros - blocks.scales);
  tv_status status = tv_blob_allocate(bytes, out_scales);
  if (status == TV_OK) {
    memcpy((*out_scales)->data, blocks.scales, bytes);
  }
  tv_tensor_release(&stored);
  return status;
}

// The original weights are the result's levels under their own scales.
static tv_status entrust_original(void *context, tv_constant *keeper) {
  const rescaling *recipe = context;
  if (!tv_constant_needs_keeper(recipe->stored)) {
    return TV_OK;
  }
  rescaling back = {.stored = keeper, .encoding = recipe->encoding, .count = recipe->count};
  tv_constant *own_keeper = NULL;
  TV_TRY(copy_scales(recipe, &back.scales));
  tv_status status = create_stored(&back, (tv_recipe){0}, 0, &own_keeper);
  tv_blob_release(back.scales);
  status = status ? status : tv_constant_entrust(recipe->stored, own_keeper);
  tv_constant_release(own_keeper);
  return status;
}

tv_status tv_constant_scale_along(const tv_constant *weights, int axis, tv_constant *factors, bool divides,
                                  tv_constant **out_constant) {
  const rescaling recipe = {.stored = weights->stored,
                            .encoding = weights->encoding,
                            .count = tv_tensor_count(&weights->tensor),
                            .factors = factors,
                            .stride = weights->tensor.strides[axis],
                            .divides = divides};
  const uint64_t operands[] = {factors->identity, (uint64_t)recipe.stride};
  const uint64_t identity =
      tv_encoded_identity(divides ? "divided" : "multiplied",
                          tv_hash(weights->identity, operands, sizeof operands), recipe.encoding);
  tv_constant *stored = NULL;
  TV_TRY(create_stored(&recipe, (tv_recipe){.entrust = entrust_original}, identity, &stored));
  tv_status status = tv_constant_create_encoded(&weights->tensor, recipe.encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}
