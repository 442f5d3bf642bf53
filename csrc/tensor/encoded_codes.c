#include "tensor/encoded_codes.h"

#include "base/map.h"
#include "base/memory.h"

// It serves both ways.
static void shift_codes(const tv_tensor *codes, const uint8_t *source, uint8_t *target) {
  const int64_t count = tv_tensor_count(codes);
  memcpy(target, source, (size_t)count);
  for (int64_t index = 0; codes->dtype == TV_INT8 && index < count; index++) {
    target[index] ^= 0x80;
  }
}

// They are the last of the encoded bytes.
static uint8_t *levels_in(const tv_tensor *encoded, const tv_tensor *codes) {
  return (uint8_t *)encoded->data + tv_tensor_count(encoded) - tv_tensor_count(codes);
}

static tv_status load_encoded(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const tv_coded *coded = context;
  tv_tensor codes = {0};
  tv_tensor scales = {0};
  tv_tensor zeros = {0};
  tv_status status = tv_constant_load(coded->codes, &codes);
  status = status ? status : tv_constant_load(coded->scales, &scales);
  status = status || coded->zeros == NULL ? status : tv_constant_load(coded->zeros, &zeros);
  *out_tensor = *description;
  status = status ? status : tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    const int64_t count = tv_tensor_count(&codes) * 8 / tv_dtype_bits(coded->encoding.dtype);
    const tv_blocks blocks = tv_blocks_at(coded->encoding, count, out_tensor->data);
    shift_codes(&codes, codes.data, blocks.levels);
    coded->set_grids(&scales, &zeros, &blocks);
  }
  tv_tensor_release(&codes);
  tv_tensor_release(&scales);
  tv_tensor_release(&zeros);
  return status;
}

static void release_coded(void *context) {
  tv_coded *coded = context;
  tv_constant_release(coded->codes);
  tv_constant_release(coded->scales);
  tv_constant_release(coded->zeros);
  tv_free(coded);
}

// The context is the keeper of the encoded bytes.
static tv_status load_codes(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  tv_tensor encoded;
  TV_TRY(tv_constant_load(context, &encoded));
  *out_tensor = *description;
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    shift_codes(description, levels_in(&encoded, description), out_tensor->data);
  }
  tv_tensor_release(&encoded);
  return status;
}

static void release_keeper(void *context) {
  tv_constant_release(context);
}

static tv_status entrust_codes(void *context, tv_constant *keeper) {
  const tv_constant *codes = ((const tv_coded *)context)->codes;
  if (!tv_constant_needs_keeper(codes)) {
    return TV_OK;
  }
  const tv_recipe recipe = {load_codes, release_keeper, tv_constant_retain(keeper),
                            .depth = keeper->recipe.depth + 1};
  tv_constant *own_keeper = NULL;
  TV_TRY(tv_constant_create_lazy(&codes->tensor, recipe, 0, &own_keeper));
  tv_status status = tv_constant_entrust(codes, own_keeper);
  tv_constant_release(own_keeper);
  return status;
}

tv_status tv_constant_from_codes(const tv_coded *coded, int rank, const int64_t *dims,
                                 tv_constant **out_constant) {
  tv_tensor weights;
  tv_tensor bytes;
  TV_TRY(tv_tensor_init(&weights, TV_FLOAT32, rank, dims));
  TV_TRY(tv_encoding_describe(coded->encoding, &weights, &bytes));
  tv_coded *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  *context = *coded;
  tv_recipe recipe = {load_encoded, release_coded, context, .entrust = entrust_codes};
  tv_constant *operands[] = {coded->codes, coded->scales, coded->zeros};
  uint64_t identity = tv_encoded_identity("coded", 0, coded->encoding);
  for (size_t index = 0; index < TV_COUNT_OF(operands) && operands[index] != NULL; index++) {
    recipe.depth = (int)tv_max(recipe.depth, tv_constant_retain(operands[index])->recipe.depth + 1);
    identity = tv_hash(identity, &operands[index]->identity, sizeof identity);
  }
  tv_constant *stored = NULL;
  TV_TRY(tv_constant_create_lazy(&bytes, recipe, identity, &stored));
  tv_status status = tv_constant_create_encoded(&weights, coded->encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}
