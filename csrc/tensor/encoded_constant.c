#include "tensor/encoded_constant.h"

#include <math.h>

#include "base/checked.h"
#include "base/map.h"
#include "base/memory.h"
#include "tensor/numbers.h"
#include "tensor/quantizer.h"

uint64_t tv_encoded_identity(const char *what, uint64_t source, tv_encoding encoding) {
  const int64_t numbers[] = {encoding.dtype, encoding.block, encoding.length, encoding.inner};
  return tv_hash(tv_hash(source, what, strlen(what)), numbers, sizeof numbers);
}

// Takes over `source`.
static tv_status convert(tv_tensor source, tv_dtype dtype, tv_tensor *out_tensor) {
  *out_tensor = source;
  if (source.dtype == dtype) {
    return TV_OK;
  }
  out_tensor->dtype = dtype;
  out_tensor->data = NULL;
  out_tensor->storage = NULL;
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    tv_tensor_copy(&source, out_tensor, NULL);
  }
  tv_tensor_release(&source);
  return status;
}

typedef struct decoder {
  tv_encoding encoding;
  tv_constant *stored;
} decoder;

// A piece at a time, since fresh pages for all of them as float32 would cost more than the decoding.
static tv_status decode_to_16_bits(const tv_blocks *blocks, const tv_tensor *target) {
  enum { PIECE = 1 << 13 };
  const int64_t count = tv_tensor_count(target);
  const int64_t inner = blocks->encoding.inner;
  const int64_t step = tv_min(count, tv_max(PIECE / inner, 1) * inner);
  float *floats = tv_allocate((size_t)step, sizeof *floats);
  if (floats == NULL) {
    return tv_out_of_memory();
  }
  for (int64_t first = 0; first < count; first += step) {
    const int64_t length = tv_min(step, count - first);
    tv_blocks_decode(blocks, first, length, floats);
    tv_dtype_convert(length, TV_FLOAT32, floats, 1, target->dtype, (uint16_t *)target->data + first, 1);
  }
  tv_free(floats);
  return TV_OK;
}

static tv_status decode(const tv_blocks *blocks, tv_tensor *target) {
  TV_TRY(tv_tensor_allocate(target, NULL));
  if (target->dtype != TV_FLOAT32) {
    return decode_to_16_bits(blocks, target);
  }
  tv_blocks_decode(blocks, 0, tv_tensor_count(target), target->data);
  return TV_OK;
}

static tv_status load_decoded(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const decoder *recipe = context;
  tv_tensor stored = {0};
  TV_TRY(tv_constant_load(recipe->stored, &stored));
  if (tv_dtype_is_float(recipe->encoding.dtype)) {
    return convert(stored, description->dtype, out_tensor);
  }
  const tv_blocks blocks = tv_blocks_at(recipe->encoding, tv_tensor_count(description), stored.data);
  *out_tensor = *description;
  tv_status status = decode(&blocks, out_tensor);
  if (status != TV_OK) {
    tv_tensor_release(out_tensor);
  }
  tv_tensor_release(&stored);
  return status;
}

tv_status tv_constant_create_encoded(const tv_tensor *description, tv_encoding encoding, tv_constant *stored,
                                     tv_constant **out_constant) {
  decoder *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  *context = (decoder){encoding, stored};  // The constant holds the reference.
  const tv_recipe recipe = {
      .load = load_decoded, .release = tv_free, .context = context, .depth = stored->recipe.depth};
  const uint64_t identity =
      tv_encoded_identity(tv_dtype_name(description->dtype), stored->identity, encoding);
  TV_TRY(tv_constant_create_lazy(description, recipe, identity, out_constant));
  (*out_constant)->encoding = encoding;
  (*out_constant)->stored = tv_constant_retain(stored);
  return TV_OK;
}

// Weights that are all subnormal in float16 would keep few bits, or none.
static bool fits_floats(float largest, tv_dtype dtype) {
  return !tv_overflows(largest, dtype) && !(dtype == TV_FLOAT16 && largest > 0 && largest < 0x1p-14F);
}

tv_status tv_encoding_allocate(tv_encoding encoding, const tv_tensor *description, tv_tensor *out_stored) {
  TV_TRY(tv_encoding_describe(encoding, description, out_stored));
  // Pages of their own go back to the system once a keeper takes over, which pieces of the heap may not.
  TV_TRY(tv_blob_allocate_sparse(tv_tensor_bytes(out_stored), &out_stored->storage));
  out_stored->data = out_stored->storage->data;
  return TV_OK;
}

// Returns whether the encoding holds them. `constant` is the one that they were loaded from.
static bool round_weights(const tv_constant *constant, const tv_tensor *weights, tv_encoding encoding,
                          tv_rounder rounder, const tv_tensor *stored) {
  const bool is_float = tv_dtype_is_float(encoding.dtype);
  const bool is_from_halves = constant->tensor.dtype == TV_FLOAT16;
  if ((is_float || is_from_halves) && atomic_load(&constant->largest) < 0) {
    atomic_store(&((tv_constant *)constant)->largest, tv_largest_magnitude(weights));
  }
  const float largest = atomic_load(&constant->largest);
  if (is_float) {
    rounder.copy(weights, stored, rounder.team);
    return fits_floats(largest, encoding.dtype);
  }
  const tv_blocks blocks = tv_blocks_at(encoding, tv_tensor_count(weights), stored->data);
  // A level may stand for a little more than its weight.
  return !(is_from_halves && tv_overflows(2 * largest, TV_FLOAT16)) &&
         tv_quantize_blocks(weights->data, tv_tensor_count(weights), &blocks, rounder.team);
}

// Rounded weights wait in a recipe, so that a keeper can take their place.
static tv_status load_held(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  *out_tensor = *description;
  out_tensor->storage = tv_blob_retain(context);
  out_tensor->data = out_tensor->storage->data;
  return TV_OK;
}

static void release_held(void *context) {
  tv_blob_release_pages(context);
}

static tv_status detach_held(void *context) {
  (void)context;
  return TV_OK;
}

tv_status tv_constant_hold_encoded(const tv_tensor *description, tv_encoding encoding, tv_tensor bytes,
                                   uint64_t identity, tv_constant **out_constant) {
  const tv_recipe held = {.load = load_held,
                          .release = release_held,
                          .context = bytes.storage,
                          .detach = detach_held,
                          .detached_bytes = bytes.storage->size};
  tv_constant *stored = NULL;
  TV_TRY(tv_constant_create_lazy(&bytes, held, identity, &stored));
  tv_status status = tv_constant_create_encoded(description, encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}

tv_status tv_constant_encode(const tv_constant *constant, tv_encoding encoding, tv_rounder rounder,
                             tv_constant **out_constant) {
  *out_constant = NULL;
  tv_tensor weights = {0};
  tv_tensor rounded = {0};
  TV_TRY(tv_constant_load(constant, &weights));
  TV_TRY(convert(weights, TV_FLOAT32, &weights));
  tv_status status = tv_encoding_allocate(encoding, &weights, &rounded);
  const bool fits = status == TV_OK && round_weights(constant, &weights, encoding, rounder, &rounded);
  tv_tensor_release(&weights);
  if (!fits) {
    tv_tensor_release(&rounded);
    return status;
  }
  return tv_constant_hold_encoded(&constant->tensor, encoding, rounded,
                                  tv_encoded_identity("rounded", constant->identity, encoding), out_constant);
}

static tv_status find_largest_scale(const tv_constant *constant, float *out_largest) {
  const tv_encoding encoding = constant->encoding;
  const int64_t count = tv_tensor_count(&constant->tensor);
  tv_tensor stored = {0};
  TV_TRY(tv_constant_load(constant->stored, &stored));
  const tv_blocks blocks = tv_blocks_at(encoding, count, stored.data);
  *out_largest = 0;
  for (int64_t block = count / encoding.length * tv_blocks_per_line(encoding); block-- > 0;) {
    const float scale = fabsf(tv_blocks_scale(&blocks, block));
    *out_largest = scale > *out_largest ? scale : *out_largest;
  }
  tv_tensor_release(&stored);
  return TV_OK;
}

tv_status tv_constant_blocks_as_float16(const tv_constant *constant, tv_constant **out_constant) {
  // The steps between float16's subnormal numbers are 256 times finer than this.
  static const float FINEST_SCALE = 0x1p-16F;
  *out_constant = NULL;
  float scale = 0;
  TV_TRY(find_largest_scale(constant, &scale));
  if (scale < FINEST_SCALE || tv_overflows(scale * UINT8_MAX, TV_FLOAT16)) {
    return TV_OK;
  }
  tv_tensor description;
  tv_constant *halves = NULL;
  TV_TRY(tv_tensor_init(&description, TV_FLOAT16, constant->tensor.rank, constant->tensor.dims));
  TV_TRY(tv_constant_create_encoded(&description, constant->encoding, constant->stored, &halves));
  tv_status status =
      tv_constant_create_encoded(&constant->tensor, (tv_encoding){.dtype = TV_FLOAT16}, halves, out_constant);
  tv_constant_release(halves);
  return status;
}
