// Every kernel of bytes that the processor runs, through the one entry.
#include "../micro_check.h"
#include "base/memory.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/int8_panels.h"

typedef enum b_form { B_PACKED, B_ROWS, B_COLUMNS, B_FORMS } b_form;
// How many weights could saturate a sum of two or four products in 16 bits.
typedef enum b_sizes { B_ANY, B_SMALL, B_TINY, B_MIXED, B_EXTREME, B_SIZES } b_sizes;

typedef struct product {
  int64_t rows;
  int64_t columns;  // of one group
  int64_t inputs;
  int64_t taps;  // or 0 for a plain matrix
  int64_t groups;
  b_form form;
  b_sizes sizes;
  bool a_is_signed;
  bool b_is_unsigned;
  bool asymmetric;
  tv_dtype c_dtype;  // int32 by default
  tv_dtype residual_dtype;
  const tv_epilogue *epilogue;
} product;

static const tv_gemm_kernel *kernel;

static int random_byte(void) {
  return (int)floorf(check_random() * 128);
}

// Exactly so many, where a sanitizer sees any access beyond them.
static void *allocate(int64_t bytes) {
  return malloc((size_t)tv_max(bytes, 1));
}

static uint8_t *random_bytes(int64_t count, b_sizes sizes, bool is_unsigned) {
  uint8_t *bytes = allocate(count);
  for (int64_t i = 0; i < count; i++) {
    const int any = random_byte();
    const int extreme = any < -32 ? INT8_MAX : INT8_MIN;
    const int values[B_SIZES] = {any, any / 2, any / 4,
                                 i % 193 < 2  ? extreme
                                 : i % 29 < 2 ? any / 2
                                              : any / 5,
                                 extreme};
    const int value = values[sizes];
    bytes[i] = (uint8_t)(value + (is_unsigned ? 128 : 0));
  }
  return bytes;
}

static int value_of(uint8_t byte, bool is_signed) {
  return is_signed ? (int8_t)byte : byte;
}

static int32_t expected_sum(const tv_gemm *gemm, const tv_int8_filter *filter, const uint8_t *weights,
                            int64_t row, int64_t column) {
  const tv_gemm_quantization *q = gemm->quantization;
  const uint8_t *a = (const uint8_t *)gemm->a.data + tv_row_map_at(gemm->a.map, row) +
                     column / filter->columns * gemm->group_stride;
  const int b_zero_point = value_of(q->b_zero_points[column * q->b_zero_point_stride], !q->b_is_unsigned);
  int32_t sum = ((const int32_t *)gemm->bias)[column];
  for (int64_t tap = 0; tap < filter->taps; tap++) {
    for (int64_t input = 0; input < filter->inputs; input++) {
      const uint8_t x = a[(gemm->segments != NULL ? gemm->segments[tap] : 0) + input];
      const uint8_t w = weights[column * filter->column_stride + input * filter->input_stride + tap];
      sum += (value_of(x, gemm->a.dtype == TV_INT8) - q->a_zero_point) *
             (value_of(w, !q->b_is_unsigned) - b_zero_point);
    }
  }
  return sum;
}

// All scales are powers of two, so nothing is rounded but where the contract says.
static double expected_result(const tv_gemm *gemm, int32_t sum, int64_t row, int64_t column) {
  const tv_gemm_quantization *q = gemm->quantization;
  if (gemm->c.dtype == TV_INT32) {
    return sum;
  }
  const int64_t at = row * gemm->columns + column;
  double real = (double)sum * q->a_scale * q->b_scales[column * q->b_scale_stride] + q->shifts[column];
  if (gemm->residual.dtype == TV_FLOAT32) {
    real += ((const float *)gemm->residual.data)[at];
  } else if (gemm->residual.dtype == TV_UINT8) {
    real = rint(fmin(fmax(real / q->sum_scale, q->sum_low), q->sum_high)) * q->sum_scale +
           ((float)((const uint8_t *)gemm->residual.data)[at] - q->residual_zero_point) * q->residual_scale;
  }
  real = gemm->epilogue != NULL ? tv_epilogue_apply(gemm->epilogue, real) : real;
  const double lowest = gemm->c.dtype == TV_INT8 ? INT8_MIN : 0;
  return gemm->c.dtype == TV_FLOAT32
             ? real
             : fmin(fmax(rint(real / q->c_scale) + q->c_zero_point, lowest), lowest + UINT8_MAX);
}

// Runs the product whole and checks it, with the gaps between its rows. Shares must then give the same bits.
static void check_results(tv_gemm gemm, const tv_int8_filter *filter, const uint8_t *weights) {
  const int64_t size = tv_real_size(gemm.c.dtype);
  const int64_t stride = gemm.c.map.stride;
  const size_t bytes = (size_t)(gemm.rows * stride * size);
  uint8_t *whole = memset(allocate((int64_t)bytes), 0x55, bytes);
  uint8_t *shares = memset(allocate((int64_t)bytes), 0x55, bytes);
  void *scratch = NULL;
  CHECK(posix_memalign(&scratch, TV_ALIGNMENT, tv_gemm_plan(&gemm)) == 0);
  gemm.scratch = scratch;
  CHECK(gemm.kernel == kernel);
  gemm.c.data = whole;
  tv_gemm_run(&gemm, NULL);
  for (int64_t row = 0; row < gemm.rows; row++) {
    for (int64_t column = 0; column < gemm.columns; column++) {
      double result = 0;
      tv_dtype_convert(1, gemm.c.dtype, whole + (row * stride + column) * size, 1, TV_FLOAT64, &result, 1);
      const int32_t sum = expected_sum(&gemm, filter, weights, row, column);
      CHECK_NEAR(result, expected_result(&gemm, sum, row, column), 0);
    }
    CHECK_EQUAL(whole[(row * stride + gemm.columns) * size], 0x55);
  }
  gemm.c.data = shares;
  const int64_t count = 2 + gemm.columns % 4;
  for (int64_t share = 0; share < count; share++) {
    tv_gemm_run_share(&gemm, count, share);
  }
  CHECK(memcmp(whole, shares, bytes) == 0);
  free(scratch);
  free(shares);
  free(whole);
}

// Returns it packed, once that has turned out to be a whole copy.
static void *pack_filter(const tv_int8_filter *filter, const uint8_t *weights, int64_t count) {
  void *packed = allocate(tv_int8_filter_bytes(filter));
  uint8_t *restored = allocate(count);
  tv_int8_filter_pack(filter, weights, (tv_span){0, tv_int8_filter_panels(filter)}, packed);
  tv_int8_filter_unpack(filter, packed, restored);
  CHECK(memcmp(restored, weights, (size_t)count) == 0);
  free(restored);
  return packed;
}

// A convolution's rows and taps are both listed backwards.
static void describe_windows(product p, tv_gemm *gemm, tv_int8_filter *filter, int64_t *offsets) {
  for (int64_t index = 0; index < p.rows + p.taps; index++) {
    offsets[index] = ((index < p.rows ? p.rows : p.rows + p.taps) - 1 - index) * p.groups * p.inputs;
  }
  gemm->a.map = (tv_row_map){0, offsets};
  gemm->segments = offsets + p.rows;
  gemm->segment_count = filter->taps = filter->input_stride = p.taps;
  gemm->groups = filter->groups = p.groups;
  gemm->group_stride = p.inputs;
  filter->column_stride = gemm->depth;
}

static void check_product(product p) {
  enum { MOST_COLUMNS = 600 };
  p.groups = tv_max(p.groups, 1);
  p.c_dtype = p.c_dtype ? p.c_dtype : TV_INT32;
  const int64_t columns = p.groups * p.columns;
  const int64_t depth = tv_max(p.taps, 1) * p.inputs;
  check_context("%s: %d x %d x %d, %d taps, %d groups, form %d, sizes %d, into %s", kernel->name, (int)p.rows,
                (int)p.columns, (int)p.inputs, (int)p.taps, (int)p.groups, (int)p.form, (int)p.sizes,
                tv_dtype_name(p.c_dtype));
  int32_t bias[MOST_COLUMNS];
  float scales[MOST_COLUMNS];
  float shifts[MOST_COLUMNS];
  uint8_t zero_points[MOST_COLUMNS];
  for (int64_t column = 0; column < columns; column++) {
    bias[column] = 100 * random_byte();
    scales[column] = 1.0F / (float)(8 << column % 3);
    shifts[column] = (float)random_byte();
    const bool is_odd_one = p.asymmetric && (p.rows % 2 == 0 || column == columns - 1);
    zero_points[column] = (uint8_t)((p.b_is_unsigned ? 128 : 0) + (is_odd_one ? random_byte() / 8 : 0));
  }
  const tv_gemm_quantization quantization = {.a_zero_point = p.a_is_signed ? -7 : 120,
                                             .a_scale = 0.25F,
                                             .b_zero_points = zero_points,
                                             .b_zero_point_stride = columns % 5 != 0,
                                             .b_is_unsigned = p.b_is_unsigned,
                                             .b_scales = scales,
                                             .b_scale_stride = columns % 3 != 0,
                                             .shifts = shifts,
                                             .c_zero_point = 21,
                                             .c_scale = 4,
                                             .residual_scale = 2,
                                             .residual_zero_point = 100,
                                             .sum_scale = 8,
                                             .sum_low = -50,
                                             .sum_high = 60};
  const int64_t overread = p.taps > 0 ? tv_round_up(p.inputs, kernel->step) - p.inputs : 0;
  uint8_t *a = random_bytes((p.rows + tv_max(p.taps - 1, 0)) * p.groups * p.inputs + overread,
                            p.sizes == B_EXTREME || p.sizes == B_MIXED ? B_EXTREME : B_ANY, !p.a_is_signed);
  uint8_t *weights = random_bytes(depth * columns, p.sizes, p.b_is_unsigned);
  void *residual = random_bytes(p.rows * columns * (int64_t)sizeof(float), B_ANY, true);
  for (int64_t i = 0; p.residual_dtype == TV_FLOAT32 && i < p.rows * columns; i++) {
    ((float *)residual)[i] = (float)random_byte();
  }
  const bool by_rows = p.form == B_ROWS || (p.form == B_PACKED && depth % 2 == 0);
  tv_gemm gemm = {.kernel = kernel,
                  .rows = p.rows,
                  .columns = columns,
                  .depth = depth,
                  .a = {p.a_is_signed ? TV_INT8 : TV_UINT8, a, {depth, NULL}},
                  .b = tv_gemm_strided(p.b_is_unsigned ? TV_UINT8 : TV_INT8, weights, by_rows ? columns : 1,
                                       by_rows ? 1 : depth),
                  .c = {p.c_dtype, NULL, {columns + 1, NULL}},
                  .bias = bias,
                  .residual = {p.residual_dtype, p.residual_dtype ? residual : NULL, {columns, NULL}},
                  .epilogue = p.epilogue,
                  .quantization = &quantization};
  tv_int8_filter filter = tv_int8_filter_of(kernel, &gemm.b, p.inputs, p.columns);
  int64_t *offsets = allocate((p.rows + p.taps) * (int64_t)sizeof(int64_t));
  if (p.taps > 0) {
    describe_windows(p, &gemm, &filter, offsets);
  }
  void *packed = pack_filter(&filter, weights, depth * columns);
  if (p.form == B_PACKED) {
    gemm.b = (tv_gemm_matrix){.data = packed};
  }
  check_results(gemm, &filter, weights);
  free(packed);
  free(offsets);
  free(residual);
  free(weights);
  free(a);
}

static void test_every_tile_size(void) {
  for (int rows = 1; rows <= 2 * TV_GEMM_MAX_TILE_ROWS + 1; rows++) {
    for (int columns = 1; columns <= kernel->panel_width + kernel->lanes; columns += kernel->lanes / 2 - 1) {
      check_product((product){
          .rows = rows, .columns = columns, .inputs = 8 + columns % 5, .sizes = (rows + columns) % B_SIZES});
    }
  }
}

static void test_large_weights_do_not_saturate(void) {
  for (b_sizes sizes = B_ANY; sizes < B_SIZES; sizes++) {
    check_product((product){.rows = 7, .columns = 35, .inputs = 512, .sizes = sizes});
    check_product((product){.rows = 31, .columns = 19, .inputs = 301, .sizes = sizes});
  }
}

static void test_every_sign_and_zero_point_in_every_form(void) {
  for (int index = 0; index < 8 * B_FORMS * 3; index++) {
    check_product((product){.rows = 5 + index % 7 * 4,
                            .columns = 3 + index,
                            .inputs = index % 11 * 7,
                            .form = index / 8 % B_FORMS,
                            .a_is_signed = index & 1,
                            .b_is_unsigned = index & 2,
                            .asymmetric = index & 4});
  }
}

static void test_windows_and_groups(void) {
  for (int index = 0; index < 36; index++) {
    check_product((product){.rows = 1 + index,
                            .columns = 1 + index * 7 % 71,
                            .inputs = 1 + index % 9,
                            .taps = 1 + index % 4,
                            .groups = 1 + index % 3,
                            .sizes = index / 3 % B_SIZES,
                            .asymmetric = index % 5 < 2});
  }
}

static void test_sums_become_floats_and_bytes(void) {
  const tv_epilogue clip = {{TV_ACTIVATION_CLIP, -40, 300}, 1, 0};
  const tv_epilogue leaky = {{TV_ACTIVATION_LEAKY_RELU, 0.5F, 0}, 2, 1};
  const tv_epilogue gate = {{TV_ACTIVATION_HARD_SWISH, 1.0F / 64, 0.5F}, 1, 0};
  const product kinds[] = {
      {.c_dtype = TV_FLOAT32},
      {.c_dtype = TV_FLOAT32, .residual_dtype = TV_FLOAT32, .epilogue = &leaky},
      {.c_dtype = TV_UINT8},
      {.c_dtype = TV_INT8, .epilogue = &clip},
      {.c_dtype = TV_UINT8, .epilogue = &leaky},
      {.c_dtype = TV_UINT8, .epilogue = &gate},
      {.c_dtype = TV_INT8, .residual_dtype = TV_FLOAT32},
      {.c_dtype = TV_UINT8, .residual_dtype = TV_UINT8, .epilogue = &clip},
      {.c_dtype = TV_INT8, .residual_dtype = TV_UINT8},
  };
  for (size_t index = 0; index < TV_COUNT_OF(kinds); index++) {
    for (int64_t columns = 5; columns < 140; columns += 43) {
      product p = kinds[index];
      p.rows = 27;
      p.columns = columns;
      p.inputs = 12;
      p.asymmetric = columns % 2 == 0;
      check_product(p);
    }
  }
}

static void test_products_larger_than_a_block(void) {
  check_product((product){.rows = 1600, .columns = 9, .inputs = 6, .a_is_signed = true, .asymmetric = true});
  check_product((product){.rows = 800, .columns = 5, .inputs = 3, .taps = 2, .asymmetric = true});
  check_product((product){.rows = 2, .columns = 530, .inputs = 1100, .form = B_ROWS});
  check_product((product){.rows = 50, .columns = 3, .inputs = 17001, .form = B_COLUMNS});
}

// They follow the first kernel of their family.
static void test_kernels_for_few_columns(void) {
  const tv_gemm_kernel *first = kernel;
  int tested = 0;
  for (; (kernel = tv_gemm_kernel_at(tv_gemm_kernel_index(first) + 1 + tested)) != NULL &&
         tv_gemm_is_int8(kernel) && kernel->step > first->step;
       tested++) {
    for (int index = 0; index < 6 * kernel->panel_width; index++) {
      check_product((product){.rows = 1 + index * 5 % 29,
                              .columns = 1 + index % kernel->panel_width,
                              .inputs = 1 + index * 37 % 150,
                              .taps = index % 3,
                              .groups = index % 3 > 0 ? 1 + index % 2 : 1,
                              .sizes = index / 2 % B_SIZES,
                              .asymmetric = index % 7 == 0,
                              .c_dtype = index % 5 < 2 ? TV_INT32 : TV_UINT8,
                              .residual_dtype = index % 5 == 4 ? TV_UINT8 : TV_UNDEFINED});
    }
  }
  CHECK(tested >= 2);
  kernel = first;
}

static void run_tests(void) {
  kernel = tv_gemm_find_int8();
  printf("[%s] ", kernel->name);
  RUN(test_kernels_for_few_columns);
  RUN(test_every_tile_size);
  RUN(test_large_weights_do_not_saturate);
  RUN(test_every_sign_and_zero_point_in_every_form);
  RUN(test_windows_and_groups);
  RUN(test_sums_become_floats_and_bytes);
  RUN(test_products_larger_than_a_block);
}

int main(void) {
  return check_every_table(run_tests);
}
