// Every product kernel that the processor runs, through the one entry.
#include "cpu/gemm/gemm.h"

#include "../micro_check.h"
#include "base/memory.h"

typedef enum b_form { B_PACKED, B_ROWS, B_COLUMNS, B_SCATTERED, B_FORMS } b_form;

typedef struct product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t segments;  // or 0 for a plain matrix
  b_form form;
  bool extras;  // a bias and a residual
  const tv_epilogue *epilogue;
  // If not the kernel's.
  tv_dtype a_dtype;
  tv_dtype b_dtype;
  tv_dtype c_dtype;
} product;

static const tv_gemm_kernel *kernel;

// An operand, and its values. Small whole numbers are exact in every type, and so are their sums.
typedef struct operand {
  double *values;
  void *data;
} operand;

static operand make_operand(tv_dtype dtype, int64_t count) {
  const operand x = {malloc((size_t)tv_max(count, 1) * sizeof(double)),
                     malloc((size_t)tv_max(count * tv_real_size(dtype), 1))};
  for (int64_t i = 0; i < count; i++) {
    x.values[i] = round(check_random() * 4);
  }
  tv_dtype_convert(count, TV_FLOAT64, x.values, 1, dtype, x.data, 1);
  return x;
}

static void free_operand(operand x) {
  free(x.values);
  free(x.data);
}

typedef struct operands {
  operand a, b, bias, residual;
  tv_gemm_matrix strided;
} operands;

static double expected_result(const tv_gemm *gemm, const operands *x, int64_t row, int64_t column) {
  double sum = gemm->bias != NULL ? x->bias.values[column] : 0;
  const int64_t length = gemm->segments != NULL ? gemm->depth / gemm->segment_count : gemm->depth;
  for (int64_t k = 0; k < gemm->depth; k++) {
    const int64_t offset = gemm->segments != NULL ? gemm->segments[k / length] + k % length : k;
    sum += x->a.values[tv_row_map_at(gemm->a.map, row) + offset] *
           x->b.values[k * x->strided.row_stride + column * x->strided.column_stride];
  }
  sum += gemm->residual.data != NULL ? x->residual.values[row * gemm->columns + column] : 0;
  sum = gemm->epilogue != NULL ? tv_epilogue_apply(gemm->epilogue, sum) : sum;
  int64_t stored = (int64_t)sum;
  if (tv_dtype_is_integer(gemm->c.dtype)) {
    tv_dtype_convert(1, TV_INT64, &(int64_t){stored}, 1, gemm->c.dtype, &stored, 1);
  } else {
    tv_dtype_convert(1, TV_FLOAT64, &sum, 1, gemm->c.dtype, &stored, 1);
  }
  tv_dtype_convert(1, gemm->c.dtype, &stored, 1, TV_FLOAT64, &sum, 1);
  return sum;
}

// Runs the product whole and checks it, with the gaps between its rows. Shares must then give the same bits.
static void check_results(tv_gemm gemm, const operands *x) {
  const int64_t stride = gemm.c.map.stride;
  const size_t bytes = (size_t)(gemm.rows * stride * tv_real_size(gemm.c.dtype));
  const operand whole = make_operand(gemm.c.dtype, gemm.rows * stride);
  void *shares = memcpy(malloc(bytes + 1), whole.data, bytes);
  const size_t scratch_bytes = tv_gemm_plan(&gemm);
  void *scratch = NULL;
  CHECK(posix_memalign(&scratch, TV_ALIGNMENT, scratch_bytes) == 0);
  gemm.scratch = scratch;
  gemm.c.data = whole.data;
  tv_gemm_run(&gemm, NULL);
  const bool is_curved = gemm.epilogue != NULL && gemm.epilogue->activation.kind > TV_ACTIVATION_LEAKY_RELU;
  for (int64_t i = 0; i < gemm.rows * stride; i++) {
    double result = 0;
    tv_dtype_convert(1, gemm.c.dtype, tv_gemm_advance(whole.data, i, gemm.c.dtype), 1, TV_FLOAT64, &result,
                     1);
    const double expected =
        i % stride < gemm.columns ? expected_result(&gemm, x, i / stride, i % stride) : whole.values[i];
    CHECK_NEAR(result, expected, is_curved ? 2e-6 * fmax(1, fabs(expected)) : 0);
  }
  gemm.c.data = shares;
  const int64_t count = 2 + gemm.columns % 4;
  for (int64_t share = 0; share < count && gemm.columns > 0; share++) {
    tv_gemm_run_share(&gemm, count, share);
  }
  CHECK(memcmp(whole.data, shares, bytes) == 0);
  free(scratch);
  free(shares);
  free_operand(whole);
}

static void check_product(product p) {
  p.depth = tv_round_up(p.depth, tv_max(p.segments, 1) * kernel->step);
  p.segments = kernel->layout == TV_GEMM_PANELS ? p.segments : 0;
  p.a_dtype = p.a_dtype ? p.a_dtype : kernel->a;
  p.b_dtype = p.b_dtype ? p.b_dtype : kernel->b;
  p.c_dtype = p.c_dtype ? p.c_dtype : kernel->sums;
  check_context("%s on %s: %d x %d x %d, form %d, into %s", kernel->name, tv_dtype_name(kernel->b),
                (int)p.rows, (int)p.columns, (int)p.depth, (int)p.form, tv_dtype_name(p.c_dtype));
  const tv_dtype residual_dtype = p.rows % 2 == 0 ? p.c_dtype : kernel->sums;
  operands x = {.a = make_operand(p.a_dtype, p.rows * p.depth),
                .b = make_operand(p.b_dtype, p.depth * p.columns * (p.form == B_SCATTERED ? 2 : 1)),
                .bias = make_operand(kernel->sums, p.columns),
                .residual = make_operand(residual_dtype, p.rows * p.columns)};
  const int64_t strides[][2] = {{p.columns, 1}, {p.columns, 1}, {1, p.depth}, {2 * p.columns, 2}};
  x.strided = tv_gemm_strided(p.b_dtype, x.b.data, strides[p.form][0], strides[p.form][1]);
  tv_gemm gemm = {.kernel = kernel,
                  .rows = p.rows,
                  .columns = p.columns,
                  .depth = p.depth,
                  .a = {p.a_dtype, x.a.data, {p.depth, NULL}},
                  .b = x.strided,
                  .c = {p.c_dtype, NULL, {p.columns + 1, NULL}},
                  .bias = p.extras ? x.bias.data : NULL,
                  .residual = {residual_dtype, p.extras ? x.residual.data : NULL, {p.columns, NULL}},
                  .epilogue = kernel->sums != TV_INT64 ? p.epilogue : NULL};
  void *packed = malloc((size_t)tv_max(tv_gemm_packed_bytes(kernel, p.depth, p.columns), 1));
  if (p.form == B_PACKED) {
    tv_gemm_pack(kernel, &x.strided, (tv_span){0, p.depth}, (tv_span){0, p.columns}, packed);
    gemm.b = (tv_gemm_matrix){.data = packed};
  }
  int64_t backwards[2][16];
  if (p.segments > 0) {
    for (int64_t i = 0; i < 16; i++) {
      backwards[0][i] = (p.rows - 1 - i) * p.depth;
      backwards[1][i] = (p.segments - 1 - i) * (p.depth / p.segments);
    }
    gemm.a.map.offsets = backwards[0];
    gemm.segments = backwards[1];
    gemm.segment_count = p.segments;
  }
  check_results(gemm, &x);
  free_operand(x.a);
  free_operand(x.b);
  free_operand(x.bias);
  free_operand(x.residual);
  free(packed);
}

static const tv_epilogue RELU = {{TV_ACTIVATION_RELU, 0, 0}, 1, 0};

static void test_every_tile_size(void) {
  for (int rows = 0; rows <= 2 * kernel->tile_rows + 2; rows++) {
    for (int columns = 0; columns <= kernel->panel_width + kernel->widest_panel + 1; columns++) {
      check_product(
          (product){.rows = rows, .columns = columns, .depth = 1 + columns % 5, .extras = columns % 3 != 0});
    }
  }
}

static void test_one_row_across_several_panels(void) {
  const tv_epilogue epilogues[] = {RELU, {{TV_ACTIVATION_TANH, 0, 0}, 2, 1}};
  for (int columns = 2 * kernel->panel_width; columns <= 2 * TV_GEMM_STREAMS * kernel->panel_width;
       columns += 3) {
    check_product((product){.rows = 1,
                            .columns = columns,
                            .depth = 6,
                            .segments = columns % 4,
                            .extras = columns % 5 != 0,
                            .epilogue = &epilogues[columns % 2]});
  }
}

static void test_every_layout_of_b(void) {
  for (int depth = 0; depth <= 2 * kernel->lanes + 1; depth++) {
    for (b_form form = B_PACKED; form < B_FORMS; form++) {
      check_product((product){.rows = 7, .columns = 96 - depth % 2 * 13, .depth = depth, .form = form});
      check_product((product){
          .rows = 2, .columns = 1 + depth % 3, .depth = 29 * (int64_t)depth, .form = form, .extras = true});
    }
  }
}

static void test_every_epilogue(void) {
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    const tv_activation activation = {(tv_activation_kind)kind, 0.25F, 0.5F};
    check_product((product){
        .rows = 13, .columns = 37, .depth = 9, .extras = true, .epilogue = &(tv_epilogue){activation, 1, 0}});
    check_product(
        (product){.rows = 13, .columns = 37, .extras = true, .epilogue = &(tv_epilogue){activation, -2, 3}});
  }
}

static void test_products_larger_than_a_block(void) {
  check_product((product){.rows = 301, .columns = 21, .depth = 17});
  check_product((product){
      .rows = 14, .columns = 70, .depth = 1100, .form = B_COLUMNS, .extras = true, .epilogue = &RELU});
  check_product(
      (product){.rows = 2, .columns = 35, .depth = 17001, .form = B_ROWS, .extras = true, .epilogue = &RELU});
  check_product((product){.rows = 3, .columns = 19, .depth = 17000, .segments = 15, .extras = true});
  check_product((product){.rows = 100, .columns = 1, .depth = 9002});
}

static void test_shares_cover_each_result_once(void) {
  for (int rows = 5; rows < 60; rows += 11) {
    for (int columns = 60; columns < 330; columns += 29) {
      check_product(
          (product){.rows = rows, .columns = columns, .depth = 2, .form = columns % 2 ? B_ROWS : B_PACKED});
    }
  }
}

static void test_operands_of_other_types(void) {
  const bool integers = kernel->sums == TV_INT64;
  const tv_dtype dtypes[] = {integers ? TV_INT8 : TV_FLOAT16, integers ? TV_INT32 : TV_BFLOAT16};
  const int64_t shapes[][3] = {{1, 471, 6}, {7, 37, 70}, {143, 90, 2}, {4, 21, 9000}, {3, 1, 100}, {2, 2, 2}};
  for (size_t index = 0; index < TV_COUNT_OF(shapes); index++) {
    for (b_form form = B_PACKED; form < B_FORMS; form++) {
      // A plan sums in float32 for a 16-bit result.
      const bool is_planned_alike = form == B_PACKED || kernel->sums != TV_FLOAT64;
      const tv_dtype dtype = dtypes[(index + form) % 2];
      check_product((product){.rows = shapes[index][0],
                              .columns = shapes[index][1],
                              .depth = shapes[index][2],
                              .form = form,
                              .extras = true,
                              .epilogue = &RELU,
                              .a_dtype = dtype,
                              .b_dtype = dtype,
                              .c_dtype = is_planned_alike ? dtype : kernel->sums});
    }
  }
}

static void test_a_b_of_another_type_that_is_converted_in_blocks(void) {
  const tv_dtype dtype = kernel->sums == TV_INT64 ? TV_INT32 : TV_FLOAT16;
  const int64_t shapes[][2] = {{2700, 2}, {3, 1800}, {331, 35}, {90, 131}};
  for (size_t index = 0; index < TV_COUNT_OF(shapes); index++) {
    for (b_form form = B_PACKED; form < B_FORMS; form++) {
      check_product((product){
          .rows = 2, .columns = shapes[index][0], .depth = shapes[index][1], .form = form, .b_dtype = dtype});
    }
  }
}

static int64_t random_size(int64_t most) {
  return (int64_t)pow((double)most, fabs((double)check_random()));
}

// The smallest cache cuts even these products into several passes, chunks and blocks.
static void test_caches_of_other_sizes(void) {
  enum { PRODUCTS = 40, MOST_MULTIPLIES = 1 << 19 };
  const size_t sizes[] = {16 << 10, 256 << 10, 1280 << 10, 2048 << 10};
  const tv_dtype narrow = kernel->sums == TV_INT64 ? TV_INT32 : TV_BFLOAT16;
  tv_cpu *cpu = (tv_cpu *)tv_cpu_get();
  const size_t own_size = cpu->l2_bytes;
  for (int index = 0; index < PRODUCTS; index++) {
    cpu->l2_bytes = sizes[index % 2 == 0 ? 0 : 1 + index / 2 % 3];
    product p = {.rows = random_size(400), .columns = random_size(400), .extras = index % 3 != 0};
    p.depth = random_size(tv_min(MOST_MULTIPLIES / (p.rows * p.columns), 20000));
    p.form = (b_form)(index / 2 % B_FORMS);
    p.a_dtype = check_random() > 0 ? narrow : kernel->a;
    p.b_dtype = check_random() > 0 ? narrow : kernel->b;
    p.c_dtype = check_random() > 0 && kernel->sums != TV_FLOAT64 ? narrow : kernel->sums;
    check_product(p);
  }
  cpu->l2_bytes = own_size;
}

static void test_the_description_is_within_bounds(void) {
  CHECK(kernel->tile_rows <= TV_GEMM_MAX_TILE_ROWS && kernel->widest_panel <= TV_GEMM_MAX_COLUMNS);
  CHECK(kernel->panel_width % kernel->lanes == 0 && kernel->panel_width <= kernel->widest_panel);
  CHECK(tv_gemm_kernel_at(tv_gemm_kernel_index(kernel)) == kernel);
}

// Bytes are in test_int8.c and test_rounded.c. The Python tests have floats times strips.
static void run_tests(void) {
  for (int64_t index = 0; (kernel = tv_gemm_kernel_at(index)) != NULL; index++) {
    if (kernel != tv_gemm_find(kernel->a, kernel->b, kernel->layout) || kernel->layout == TV_GEMM_STRIPS ||
        tv_gemm_is_int8(kernel)) {
      continue;
    }
    RUN(test_the_description_is_within_bounds);
    RUN(test_shares_cover_each_result_once);
    RUN(test_operands_of_other_types);
    RUN(test_a_b_of_another_type_that_is_converted_in_blocks);
    RUN(test_caches_of_other_sizes);
    RUN(test_every_tile_size);
    RUN(test_one_row_across_several_panels);
    RUN(test_every_layout_of_b);
    RUN(test_every_epilogue);
    RUN(test_products_larger_than_a_block);
  }
}

int main(void) {
  return check_every_table(run_tests);
}
