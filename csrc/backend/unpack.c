// A packing that only moves elements needs no inverse of its own. Packing a tensor in which each element
// holds its own number shows where each one went.
#include "backend/unpack.h"

#include <string.h>

#include "base/checked.h"
#include "base/memory.h"

enum { BATCH = 1024 };  // Elements that are converted at a time.

typedef struct packed_weight {
  tv_packing packing;
  tv_blob *packed;
  int64_t parameters[];
} packed_weight;

bool tv_packing_is_reversible(const tv_packing *packing, const tv_constant *constant) {
  if (!tv_constant_fits(constant, packing->dtype)) {
    return false;
  }
  return packing->unpack != NULL ||
         (packing->moves_as != TV_UNDEFINED && tv_constant_fits(constant, packing->moves_as) &&
          tv_tensor_count(&constant->tensor) < INT32_MAX);
}

// A number that is too long for the packed elements goes through in several digits.
static int digit_bits(tv_dtype dtype) {
  return tv_dtype_size(dtype) >= sizeof(float) ? 24 : 8;
}

static void write_digits(const tv_tensor *probe, int shift, int bits) {
  const int64_t count = tv_tensor_count(probe);
  int32_t digits[BATCH];
  for (int64_t first = 0; first < count; first += BATCH) {
    for (uint32_t index = 0; index < BATCH; index++) {
      digits[index] = (int32_t)((((uint32_t)first + index + 1) >> shift) & ((1U << bits) - 1));
    }
    tv_dtype_convert(tv_min(BATCH, count - first), TV_INT32, digits, 1, probe->dtype,
                     (char *)probe->data + (size_t)first * tv_dtype_size(probe->dtype), 1);
  }
}

static void add_digits(const void *traced, tv_dtype dtype, int64_t count, int shift, uint32_t *numbers) {
  int32_t digits[BATCH];
  for (int64_t first = 0; first < count; first += BATCH) {
    const int64_t length = tv_min(BATCH, count - first);
    tv_dtype_convert(length, dtype, (const char *)traced + (size_t)first * tv_dtype_size(dtype), 1, TV_INT32,
                     digits, 1);
    for (int64_t index = 0; index < length; index++) {
      numbers[first + index] |= (uint32_t)digits[index] << shift;
    }
  }
}

// Numbers the source's elements from 1, and gives each packed element its number, or 0 if it is padding.
static tv_status trace(const tv_packing *packing, const tv_tensor *probe, int64_t count, uint32_t *numbers) {
  tv_blob *traced = NULL;
  TV_TRY(tv_blob_allocate(packing->bytes, &traced));
  memset(traced->data, 0, packing->bytes);
  const int bits = digit_bits(packing->moves_as);
  for (int shift = 0; tv_tensor_count(probe) >> shift > 0; shift += bits) {
    write_digits(probe, shift, bits);
    packing->pack(probe, packing->parameters, traced->data);
    add_digits(traced->data, packing->moves_as, count, shift, numbers);
  }
  tv_blob_release(traced);
  return TV_OK;
}

static void move_back(const packed_weight *weight, int64_t count, const uint32_t *numbers,
                      const tv_tensor *source) {
  const tv_dtype stored = weight->packing.moves_as;
  const size_t size = tv_dtype_size(source->dtype);
  double values[BATCH];
  for (int64_t first = 0; first < count; first += BATCH) {
    const int64_t length = tv_min(BATCH, count - first);
    tv_dtype_convert(length, stored,
                     (const char *)weight->packed->data + (size_t)first * tv_dtype_size(stored), 1,
                     source->dtype, values, 1);
    for (int64_t index = 0; index < length; index++) {
      const size_t number = numbers[first + index];
      if (number > 0 && size == sizeof(float)) {
        memcpy((float *)source->data + number - 1, (const float *)values + index, sizeof(float));
      } else if (number > 0 && size == sizeof(uint16_t)) {
        memcpy((uint16_t *)source->data + number - 1, (const uint16_t *)values + index, sizeof(uint16_t));
      } else if (number > 0) {
        ((double *)source->data)[number - 1] = values[index];
      }
    }
  }
}

// The source serves as the probe before it gets its own elements.
static tv_status unpack_by_tracing(const packed_weight *weight, const tv_tensor *source) {
  const int64_t count = (int64_t)(weight->packing.bytes / tv_dtype_size(weight->packing.moves_as));
  tv_blob *numbers = NULL;
  TV_TRY(tv_blob_allocate((size_t)count * sizeof(uint32_t), &numbers));
  memset(numbers->data, 0, numbers->size);
  tv_status status = trace(&weight->packing, source, count, numbers->data);
  if (!status) {
    move_back(weight, count, numbers->data, source);
  }
  tv_blob_release(numbers);
  return status;
}

static tv_status load_packed(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const packed_weight *weight = context;
  *out_tensor = *description;
  TV_TRY(tv_tensor_allocate(out_tensor, NULL));
  if (weight->packing.unpack != NULL) {
    weight->packing.unpack(weight->packed->data, weight->parameters, out_tensor);
    return TV_OK;
  }
  tv_status status = unpack_by_tracing(weight, out_tensor);
  if (status) {
    tv_tensor_release(out_tensor);
  }
  return status;
}

static void release_packed(void *context) {
  tv_blob_release(((packed_weight *)context)->packed);
  tv_free(context);
}

tv_status tv_unpacked_constant(const tv_constant *constant, const tv_packing *packing, tv_blob *packed,
                               tv_constant **out_constant) {
  packed_weight *weight = tv_allocate(1, sizeof *weight + packing->parameter_bytes);
  if (weight == NULL) {
    return tv_out_of_memory();
  }
  weight->packing = *packing;
  weight->packing.parameters = memcpy(weight->parameters, packing->parameters, packing->parameter_bytes);
  weight->packed = tv_blob_retain(packed);
  tv_tensor description = constant->tensor;
  description.dtype = packing->dtype;
  const tv_recipe recipe = {.load = load_packed, .release = release_packed, .context = weight};
  return tv_constant_create_lazy(&description, recipe, 0, out_constant);
}
