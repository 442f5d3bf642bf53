#include "cpu/gemm/gemm.h"

#include "../micro_check.h"
#include "tensor/half.h"

typedef enum b_form { B_ROWS, B_COLUMNS, B_SCATTERED, B_IN_PLACE } b_form;

typedef struct product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t segments;  // or 0 for a plain matrix
  b_form form;
  bool extras;  // a bias and a residual
  bool accumulate;
  const tv_epilogue *epilogue;
} product;

static double reference_result(const tv_gemm *gemm, tv_matrix b, double before, int64_t row, int64_t column) {
  double sum = gemm->bias != NULL ? gemm->bias[column] : 0;
  sum = gemm->accumulate ? before : sum;
  const int64_t length = gemm->segments != NULL ? gemm->depth / gemm->segment_count : gemm->depth;
  for (int64_t k = 0; k < gemm->depth; k++) {
    const int64_t offset = gemm->segments != NULL ? gemm->segments[k / length] + k % length : k;
    sum += (double)gemm->a[tv_row_map_at(gemm->a_rows, row) + offset] *
           b.data[k * b.row_stride + column * b.column_stride];
  }
  sum += gemm->residual != NULL ? gemm->residual[row * gemm->columns + column] : 0;
  return gemm->epilogue != NULL ? tv_epilogue_apply(gemm->epilogue, sum) : sum;
}

// Runs the product whole and checks it; then runs it in tasks, which must give the same bits.
static void check_results(tv_gemm gemm, tv_matrix b) {
  const int64_t stride = gemm.c_rows.stride;
  const size_t bytes = (size_t)(gemm.rows * stride) * sizeof(float);
  float *whole = random_floats(gemm.rows * stride);
  float *parts = memcpy(random_floats(gemm.rows * stride), whole, bytes);
  float *shares = memcpy(random_floats(gemm.rows * stride), whole, bytes);
  gemm.c = whole;
  tv_gemm_run(micro, &gemm);
  for (int64_t i = 0; i < gemm.rows * stride; i++) {
    const bool inside = i % stride < gemm.columns;
    CHECK_NEAR(whole[i], inside ? reference_result(&gemm, b, parts[i], i / stride, i % stride) : parts[i],
               2e-6 + 1e-7 * (double)gemm.depth);
  }
  gemm.c = parts;
  for (int64_t task = 0; task < 6; task++) {
    tv_gemm_run_task(micro, &gemm, (tv_gemm_split){3, 2}, task);
  }
  CHECK(memcmp(whole, parts, bytes) == 0);
  gemm.c = shares;
  const int64_t count = 2 + gemm.columns % 4;
  for (int64_t share = 0; share < count; share++) {
    tv_gemm_run_share(micro, &gemm, count, share);
  }
  CHECK(memcmp(whole, shares, bytes) == 0);
  free(shares);
  free(whole);
  free(parts);
}

static void check_product(product p) {
  check_context("%d x %d x %d, form %d", (int)p.rows, (int)p.columns, (int)p.depth, (int)p.form);
  float *a = random_floats(p.rows * p.depth);
  float *b = random_floats(p.depth * p.columns * (p.form == B_SCATTERED ? 2 : 1));
  float *bias = random_floats(p.columns);
  float *residual = random_floats(p.rows * p.columns);
  float *packed = random_floats(tv_gemm_packed_count(micro, p.depth, p.columns));
  const tv_matrix forms[] = {{b, p.columns, 1}, {b, 1, p.depth}, {b, 2 * p.columns, 2}, {b, p.columns, 1}};
  tv_gemm_pack(micro, forms[p.form], p.depth, p.columns, packed);
  tv_gemm gemm = {.rows = p.rows,
                  .columns = p.columns,
                  .depth = p.depth,
                  .a = a,
                  .a_rows = {p.depth, NULL},
                  .b = p.form == B_IN_PLACE ? b : packed,
                  .b_stride = p.form == B_IN_PLACE ? p.columns : 0,
                  .c_rows = {p.columns + 1, NULL},
                  .accumulate = p.accumulate,
                  .bias = p.extras ? bias : NULL,
                  .residual = p.extras ? residual : NULL,
                  .residual_rows = {p.columns, NULL},
                  .epilogue = p.epilogue};
  int64_t backwards[2][16];
  if (p.segments > 0) {
    for (int64_t i = 0; i < 16; i++) {
      backwards[0][i] = (p.rows - 1 - i) * p.depth;
      backwards[1][i] = (p.segments - 1 - i) * (p.depth / p.segments);
    }
    gemm.a_rows.offsets = backwards[0];
    gemm.segments = backwards[1];
    gemm.segment_count = p.segments;
  }
  check_results(gemm, forms[p.form]);
  free(a);
  free(b);
  free(bias);
  free(residual);
  free(packed);
}

static void test_every_tile_size(void) {
  const int panel = micro->gemm->panel_vectors * micro->width;
  for (int rows = 0; rows <= 2 * micro->gemm->tile_rows + 2; rows++) {
    for (int columns = 0; columns <= 2 * panel + micro->width + 1; columns++) {
      check_product((product){.rows = rows, .columns = columns, .depth = 1 + columns % 5, .extras = true});
    }
  }
}

static void test_one_row_across_several_panels(void) {
  const int panel = micro->gemm->panel_vectors * micro->width;
  const tv_epilogue finishes[] = {{{TV_ACTIVATION_RELU, 0, 0}, 1, 0}, {{TV_ACTIVATION_TANH, 0, 0}, 2, 1}};
  for (int columns = 2 * panel; columns <= 2 * TV_GEMM_STREAMS * panel; columns++) {
    check_product((product){.rows = 1,
                            .columns = columns,
                            .depth = 6,
                            .segments = columns % 4,
                            .extras = columns % 3 != 0,
                            .accumulate = columns % 5 == 0,
                            .epilogue = &finishes[columns % 2]});
  }
}

static void test_every_layout_of_b(void) {
  for (int depth = 0; depth <= 2 * micro->width + 1; depth++) {
    for (b_form form = B_ROWS; form <= B_IN_PLACE; form++) {
      check_product(
          (product){.rows = 7, .columns = form == B_IN_PLACE ? 96 : 83, .depth = depth, .form = form});
    }
  }
}

static void test_every_epilogue(void) {
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    const tv_activation activation = {(tv_activation_kind)kind, 0.25F, 0.5F};
    check_product((product){
        .rows = 13, .columns = 37, .depth = 9, .extras = true, .epilogue = &(tv_epilogue){activation, 1, 0}});
    check_product((product){.rows = 13,
                            .columns = 37,
                            .depth = 0,
                            .extras = true,
                            .epilogue = &(tv_epilogue){activation, -2, 3}});
  }
}

static void test_products_larger_than_a_block(void) {
  const tv_epilogue relu = {{TV_ACTIVATION_RELU, 0, 0}, 1, 0};
  check_product((product){.rows = 301, .columns = 21, .depth = 17, .accumulate = true});
  check_product((product){.rows = 8, .columns = 35, .depth = 9001, .extras = true, .epilogue = &relu});
  check_product(
      (product){.rows = 9, .columns = 19, .depth = 9000, .segments = 15, .extras = true, .epilogue = &relu});
  check_product((product){.rows = 7, .columns = 3, .depth = 18002, .segments = 2, .accumulate = true});
}

static void test_shares_cover_each_result_once(void) {
  for (int rows = 5; rows < 60; rows += 11) {
    for (int columns = 60; columns < 330; columns += 29) {
      check_product((product){.rows = rows, .columns = columns, .depth = 2, .accumulate = true});
    }
  }
}

// Small whole numbers are exact in every format, and so are their sums, so the results must be equal.
static void check_narrow_product(tv_gemm_format format, tv_dtype c_dtype, int64_t rows, int64_t columns,
                                 int64_t depth) {
  check_context("format %d, dtype %d, %d x %d x %d", format, c_dtype, (int)rows, (int)columns, (int)depth);
  const int64_t counts[] = {rows * depth, depth * columns, rows * columns};
  float *wide[3];
  float *narrow[3];
  for (int operand = 0; operand < 3; operand++) {
    wide[operand] = random_floats(counts[operand]);
    narrow[operand] = random_floats((counts[operand] + 1) / 2);
    for (int64_t i = 0; i < counts[operand]; i++) {
      wide[operand][i] = roundf(wide[operand][i] * 4);
    }
    micro->narrow->narrow(operand == 2 ? c_dtype : TV_BFLOAT16, wide[operand], narrow[operand],
                          counts[operand]);
  }
  const int64_t packing = format == TV_GEMM_BFLOAT16_PAIRS ? 2 : 1;
  float *packed = random_floats(tv_gemm_packed_count_as(micro, format, depth, columns));
  float *c = random_floats((counts[2] + 1) / 2);
  tv_gemm_pack_as(micro, format, (tv_matrix){wide[1], columns, 1}, depth, columns, packed);
  const tv_epilogue epilogue = {{rows % 2 ? TV_ACTIVATION_RELU : TV_ACTIVATION_LEAKY_RELU, 0.5F, 0}, 1, 0};
  tv_gemm_run(micro, &(tv_gemm){.rows = rows,
                                .columns = columns,
                                .depth = depth / packing,
                                .a = packing == 2 ? narrow[0] : wide[0],
                                .a_rows = {depth / packing, NULL},
                                .format = format,
                                .b = packed,
                                .c_dtype = c_dtype,
                                .c = c,
                                .c_rows = {columns, NULL},
                                .residual = narrow[2],
                                .residual_rows = {columns, NULL},
                                .epilogue = &epilogue});
  for (int64_t i = 0; i < counts[2]; i++) {
    float sum = wide[2][i];
    for (int64_t k = 0; k < depth; k++) {
      sum += wide[0][i / columns * depth + k] * wide[1][k * columns + i % columns];
    }
    sum = (float)tv_epilogue_apply(&epilogue, sum);
    uint16_t result;
    memcpy(&result, (const char *)c + i * 2, sizeof result);
    CHECK(result ==
          (c_dtype == TV_FLOAT16 ? tv_float16_from_float(sum + 0) : tv_bfloat16_from_float(sum + 0)));
  }
  for (int operand = 0; operand < 3; operand++) {
    free(wide[operand]);
    free(narrow[operand]);
  }
  free(packed);
  free(c);
}

static void test_every_format_of_sixteen_bits(void) {
  const tv_gemm_format last = tv_gemm_has_pairs(micro) ? TV_GEMM_BFLOAT16_PAIRS : TV_GEMM_BFLOAT16;
  for (tv_gemm_format format = TV_GEMM_FLOAT32; format <= last; format++) {
    for (int64_t rows = 1; rows <= 7; rows++) {
      for (int64_t vectors = 1; vectors <= 6; vectors++) {
        check_narrow_product(format, vectors % 2 ? TV_FLOAT16 : TV_BFLOAT16, rows,
                             vectors * micro->width - rows % 3, 6);
      }
    }
    check_narrow_product(format, TV_FLOAT16, 1, 471, 6);
    check_narrow_product(format, TV_BFLOAT16, 143, 90, 2);
    check_narrow_product(format, TV_FLOAT16, 8, 21, 9000);
  }
}

static void run_tests(void) {
  RUN(test_shares_cover_each_result_once);
  RUN(test_every_format_of_sixteen_bits);
  RUN(test_every_tile_size);
  RUN(test_one_row_across_several_panels);
  RUN(test_every_layout_of_b);
  RUN(test_every_epilogue);
  RUN(test_products_larger_than_a_block);
}

int main(void) {
  return check_every_table(run_tests);
}
