// The small products of every kernel that has them. Small whole numbers are exact in every type.
#include "../micro_check.h"
#include "cpu/gemm/gemm.h"

enum { MOST_ROWS = 25 };

static const tv_gemm_kernel *kernel;

static float *whole_numbers(int64_t count) {
  float *values = random_floats(count);
  for (int64_t i = 0; i < count; i++) {
    values[i] = roundf(values[i] * 4);
  }
  return values;
}

// Where an element lies in a matrix that has `width` columns, and a row for each step of the depth.
static int64_t in_panel(int64_t k, int64_t column, int64_t width) {
  return (k / kernel->step * width + column) * kernel->step + k % kernel->step;
}

static void *converted(const float *values, int64_t count, tv_dtype dtype) {
  void *data = malloc((size_t)tv_max(count * tv_real_size(dtype), 1));
  tv_dtype_convert(count, TV_FLOAT32, values, 1, dtype, data, 1);
  return data;
}

static void check_product(tv_gemm_small call, bool adds) {
  check_context("%s: %d x %d x %d, transposed %d", kernel->name, (int)call.rows, call.columns,
                (int)call.depth, call.a_is_transposed);
  call.a_stride = (call.a_is_transposed ? call.rows : call.depth) + 2;
  const int64_t a_count = (call.a_is_transposed ? call.depth : call.rows) * call.a_stride;
  const int64_t c_count = (call.rows + 1) * call.columns;  // The last row must stay as it is.
  float *a = whole_numbers(a_count);
  float *b = whole_numbers(call.depth * call.columns);
  float *before = whole_numbers(c_count);
  float *scales = whole_numbers(call.columns);
  call.a = converted(a, a_count, kernel->a);
  call.b = converted(b, call.depth * call.columns, kernel->b);
  call.c = converted(before, c_count, TV_FLOAT32);
  call.c_scales = adds ? scales : NULL;
  kernel->multiply_small(&call);
  for (int64_t i = 0; i < c_count; i++) {
    const int64_t row = i / call.columns;
    const int64_t column = i % call.columns;
    double sum = 0;
    for (int64_t k = 0; row < call.rows && k < call.depth; k++) {
      sum += a[call.a_is_transposed ? in_panel(k, row, call.a_stride) : row * call.a_stride + k] *
             b[in_panel(k, column, call.columns)];
    }
    sum = sum * call.scale + (adds ? before[i] * scales[column] : 0);
    CHECK_NEAR(call.c[i], row < call.rows ? sum : before[i], 0);
  }
  free(a);
  free(b);
  free(before);
  free(scales);
  free((void *)call.a);
  free((void *)call.b);
  free(call.c);
}

static void test_every_tile_size(void) {
  for (int rows = 0; rows <= MOST_ROWS; rows++) {
    for (int columns = kernel->lanes; columns <= kernel->small_width; columns += kernel->lanes) {
      for (int variant = 0; variant < 8; variant++) {
        check_product((tv_gemm_small){.rows = rows,
                                      .columns = columns,
                                      .depth = (int64_t)(rows + variant + 1) % 5 * kernel->step,
                                      .a_is_transposed = variant & 1,
                                      .scale = variant & 2 ? -0.75F : 1},
                      variant & 4);
      }
    }
  }
}

// Attention counts on these.
static void test_the_description_suits_the_table(void) {
  CHECK(kernel->lanes == micro->width && kernel->small_width % kernel->lanes == 0);
  CHECK(kernel->small_width > 0 && kernel->small_width <= TV_GEMM_MAX_COLUMNS);
  CHECK(tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS)->multiply_small != NULL);
}

static void run_tests(void) {
  for (int64_t index = 0; (kernel = tv_gemm_kernel_at(index)) != NULL; index++) {
    if (kernel->multiply_small != NULL && kernel == tv_gemm_find(kernel->a, kernel->b, kernel->layout)) {
      RUN(test_the_description_suits_the_table);
      RUN(test_every_tile_size);
    }
  }
}

int main(void) {
  return check_every_table(run_tests);
}
