#include "base/memory.h"
#include "check.h"
#include "tensor/tensor.h"

static double widen(tv_dtype dtype, uint16_t code) {
  double value = 0;
  tv_dtype_convert(1, dtype, &code, 1, TV_FLOAT64, &value, 1);
  return value;
}

static uint16_t narrow(tv_dtype dtype, double value) {
  uint16_t code = 0;
  tv_dtype_convert(1, TV_FLOAT64, &value, 1, dtype, &code, 1);
  return code;
}

static void test_known_codes_have_their_values(void) {
  CHECK(widen(TV_FLOAT16, 0x3C00) == 1 && widen(TV_FLOAT16, 0x7BFF) == 65504);
  CHECK(widen(TV_FLOAT16, 0x8001) == -0x1p-24 && widen(TV_FLOAT16, 0x7C00) == INFINITY);
  CHECK(widen(TV_BFLOAT16, 0xBFC0) == -1.5 && isnan(widen(TV_BFLOAT16, 0x7F81)));
  CHECK(widen(TV_FLOAT8E4M3FN, 0x7E) == 448 && isnan(widen(TV_FLOAT8E4M3FN, 0x7F)));
  CHECK(widen(TV_FLOAT8E5M2, 0x7B) == 57344 && isnan(widen(TV_FLOAT8E4M3FNUZ, 0x80)));
  CHECK(widen(TV_FLOAT4E2M1, 7) == 6);
  CHECK_EQUAL(narrow(TV_FLOAT16, 65520), 0x7C00);
  CHECK(isnan(widen(TV_FLOAT16, narrow(TV_FLOAT16, NAN))));
}

// The doubles beside a midpoint would land on it, if they went through float32 first.
static void test_every_small_float_rounds_once_to_nearest_even(void) {
  static const tv_dtype DTYPES[] = {TV_FLOAT16,        TV_BFLOAT16,   TV_FLOAT8E4M3FN,
                                    TV_FLOAT8E4M3FNUZ, TV_FLOAT8E5M2, TV_FLOAT8E5M2FNUZ,
                                    TV_FLOAT6E2M3,     TV_FLOAT6E3M2, TV_FLOAT4E2M1};
  for (size_t index = 0; index < TV_COUNT_OF(DTYPES); index++) {
    const tv_dtype dtype = DTYPES[index];
    const int sign = 1 << (tv_dtype_bits(dtype) - 1);
    for (uint16_t code = 0; code + 1 < sign && isfinite(widen(dtype, code + 1)); code++) {
      check_context("%s, code %d", tv_dtype_name(dtype), code);
      const double middle = (widen(dtype, code) + widen(dtype, code + 1)) / 2;
      CHECK_EQUAL(narrow(dtype, widen(dtype, code)), code);
      CHECK_EQUAL(narrow(dtype, -widen(dtype, code + 1)), sign + code + 1);
      CHECK_EQUAL(narrow(dtype, middle), code + code % 2);
      CHECK_EQUAL(narrow(dtype, nextafter(middle, 0)), code);
      CHECK_EQUAL(narrow(dtype, nextafter(middle, INFINITY)), code + 1);
    }
  }
}

static void test_integers_wrap_and_floats_truncate(void) {
  const int64_t wide[] = {300, -1, INT64_MIN, INT64_MAX};
  const float floats[] = {-2.9F, 2.9F, -0.0F, NAN};
  uint8_t bytes[4];
  int32_t words[3];
  tv_dtype_convert(4, TV_INT64, wide, 1, TV_UINT8, bytes, 1);
  CHECK(memcmp(bytes, (uint8_t[]){44, 255, 0, 255}, 4) == 0);
  tv_dtype_convert(4, TV_INT64, wide, 1, TV_BOOL, bytes, 1);
  CHECK(memcmp(bytes, (uint8_t[]){1, 1, 1, 1}, 4) == 0);
  tv_dtype_convert(4, TV_FLOAT32, floats, 1, TV_BOOL, bytes, 1);
  CHECK(memcmp(bytes, (uint8_t[]){1, 1, 0, 1}, 4) == 0);
  tv_dtype_convert(3, TV_FLOAT32, floats + 2, -1, TV_INT32, words, 1);
  CHECK(words[0] == 0 && words[1] == 2 && words[2] == -2);
}

static void test_impossible_shapes_are_refused(void) {
  static const int64_t SHAPES[][3] = {
      {1, -1, 1}, {1 << 30, 1 << 30, 1}, {0, INT64_MAX, 2}, {1LL << 32, 1LL << 32, 1}};
  for (size_t index = 0; index < TV_COUNT_OF(SHAPES); index++) {
    tv_status status = tv_tensor_init(&(tv_tensor){0}, TV_FLOAT32, 3, SHAPES[index]);
    CHECK(status != TV_OK);
    tv_status_free(status);
  }
}

static int below(int bound) {
  return (int)((check_random() + 1) / 2 * (float)bound);
}

// Dense in a random order, but for some axes that run backwards or skip elements.
static bool scatter(tv_tensor *tensor) {
  tv_order order = tv_order_row_major();
  for (int axis = 1; axis < tensor->rank; axis++) {
    const int other = below(axis + 1);
    order.axes[axis] = order.axes[other];
    order.axes[other] = axis;
  }
  const int stepped = below(2 * tensor->rank + 1);
  tensor->dims[stepped] *= 2;
  tv_tensor_set_order(tensor, order);
  if (!CHECK(tv_tensor_allocate(tensor, NULL) == TV_OK)) {
    return false;
  }
  for (int64_t index = 0; index < tv_tensor_count(tensor); index++) {
    const int32_t value = below(100);
    tv_dtype_convert(1, TV_INT32, &value, 1, tensor->dtype,
                     (char *)tensor->data + index * tv_dtype_size(tensor->dtype), 1);
  }
  tensor->dims[stepped] /= 2;
  tensor->strides[stepped] *= 2;
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (below(6) == 0) {
      tensor->data = (char *)tensor->data +
                     (tensor->dims[axis] - 1) * tensor->strides[axis] * (int64_t)tv_dtype_size(tensor->dtype);
      tensor->strides[axis] *= -1;
    }
  }
  return true;
}

static void test_a_copy_takes_any_strides_and_dtypes(void) {
  static const tv_dtype DTYPES[] = {TV_UINT8, TV_FLOAT16, TV_FLOAT32, TV_INT64};
  for (int round = 0; round < 1500; round++) {
    check_context("round %d", round);
    const int rank = below(5);
    const int64_t dims[] = {1 + below(70), 1 + below(20), 1 + below(4), 1 + below(3)};
    const tv_dtype dtype = DTYPES[below(4)];
    tv_tensor source = {0};
    tv_tensor target = {0};
    if (CHECK(tv_tensor_init(&source, dtype, rank, dims) == TV_OK &&
              tv_tensor_init(&target, below(3) > 0 ? dtype : DTYPES[below(4)], rank, dims) == TV_OK) &&
        scatter(&source) && scatter(&target)) {
      tv_tensor_copy(&source, &target, NULL);
      for (int64_t index = 0; index < tv_tensor_count(&source); index++) {
        CHECK(tv_tensor_get_float(&target, index) == tv_tensor_get_float(&source, index));
      }
    }
    tv_tensor_release(&source);
    tv_tensor_release(&target);
  }
}

int main(void) {
  RUN(test_known_codes_have_their_values);
  RUN(test_every_small_float_rounds_once_to_nearest_even);
  RUN(test_integers_wrap_and_floats_truncate);
  RUN(test_impossible_shapes_are_refused);
  RUN(test_a_copy_takes_any_strides_and_dtypes);
  return check_report();
}
