// The kernels that round rows to bytes and multiply them by strips. Both forms are written and read here as
// their headers describe them, and not by the engine's own packers.
#include "cpu/gemm/rounded.h"

#include "../micro_check.h"
#include "base/memory.h"

static tv_block_layout make_layout(int64_t bits, int64_t block, int64_t depth) {
  return tv_gemm_layout_for_rounded((tv_block_layout){.bits = bits, .block = block, .depth = depth});
}

static int8_t *round_rows(const tv_block_layout *layout, const float *x, int64_t rows) {
  int8_t *rounded = malloc((size_t)tv_max(rows * tv_rounded_row_bytes(layout), 1));
  tv_gemm_round(layout, (tv_rows){TV_FLOAT32, x, {layout->depth, NULL}}, rows, rounded, NULL);
  return rounded;
}

static int code_at(const tv_block_layout *layout, const int8_t *row, int64_t k) {
  return layout->bits == 4 ? row[k / 8 * 8 + k % 2 * 4 + k % 8 / 2] : row[k];
}

static tv_block_terms terms_at(const tv_block_layout *layout, const int8_t *row, int64_t k) {
  return ((const tv_block_terms *)(row + tv_rounded_code_bytes(layout)))[k / layout->block];
}

static double value_at(const tv_block_layout *layout, const int8_t *row, int64_t k) {
  const tv_block_terms terms = terms_at(layout, row, k);
  return (double)terms.scale * (code_at(layout, row, k) + (double)terms.minus_zero);
}

static void check_block(const tv_block_layout *layout, const float *x, const int8_t *row, int64_t first) {
  const tv_block_terms terms = terms_at(layout, row, first);
  double low = 0;
  double high = 0;
  int sum = 0;
  for (int64_t k = first; k < first + layout->block; k++) {
    sum += code_at(layout, row, k);
    CHECK(k < layout->depth ? code_at(layout, row, k) >= -127 : code_at(layout, row, k) == 0);
    if (k < layout->depth) {
      low = fmin(low, x[k]);
      high = fmax(high, x[k]);
      CHECK_NEAR(value_at(layout, row, k), x[k], x[k] == 0 ? 0 : 0.5001 * terms.scale);
    }
  }
  CHECK(terms.minus_sum == (float)-sum);
  CHECK(terms.scale <= fmax((layout->sums ? high - low : 2 * fmax(high, -low)) / 253.9, 0x1p-126));
}

static void test_each_block_is_rounded_to_half_a_step_of_its_own_range(void) {
  const float sizes[] = {1, 3e38F, 1e-30F, 1e-42F, 0};
  for (int64_t block = 8; block <= 256; block += 8) {
    const tv_block_layout layout = make_layout(block % 3 == 0 ? 4 : 8, block, 2 * block + block / 3);
    const int64_t rows = 3 * TV_COUNT_OF(sizes);
    float *x = random_floats(rows * layout.depth);
    for (int64_t i = 0; i < rows * layout.depth; i++) {
      const int64_t row = i / layout.depth;
      const float signs[] = {x[i], fabsf(x[i]), -fabsf(x[i])};
      x[i] = i % 7 == 0 ? 0 : signs[row % 3] * sizes[row / 3];
    }
    int8_t *rounded = round_rows(&layout, x, rows);
    for (int64_t row = 0; row < rows; row++) {
      check_context("blocks of %d, row %d", (int)block, (int)row);
      for (int64_t first = 0; first < layout.depth; first += block) {
        check_block(&layout, x + row * layout.depth, rounded + row * tv_rounded_row_bytes(&layout), first);
      }
    }
    free(rounded);
    free(x);
  }
}

static void test_columns_can_be_rounded_apart(void) {
  for (int64_t bits = 4; bits <= 8; bits += 4) {
    const tv_block_layout layout = make_layout(bits, 80, 300);
    const size_t bytes = (size_t)(5 * tv_rounded_row_bytes(&layout));
    float *x = random_floats(5 * layout.depth);
    int8_t *whole = round_rows(&layout, x, 5);
    int8_t *pieces = malloc(bytes);
    tv_gemm_find_rounded(&layout)->round_a(&(tv_rounding){&layout, 5, 160, 300, x + 160, 300, pieces});
    tv_gemm_find_rounded(&layout)->round_a(&(tv_rounding){&layout, 5, 0, 160, x, 300, pieces});
    CHECK(memcmp(whole, pieces, bytes) == 0);
    free(pieces);
    free(whole);
    free(x);
  }
}

typedef struct product {
  tv_block_layout layout;
  int64_t rows;
  int64_t columns;
  bool extras;  // a bias and a residual
  const tv_epilogue *epilogue;
  unsigned skipped;  // a bit for each tap
  bool is_extreme;   // All codes are at an end of their range.
  float poison;      // if not 0, the last element of the first row
} product;

// One block of one column, with its values in `weights`.
static void fill_block(const product *p, char *block, int64_t lane, double *weights, int64_t count) {
  const tv_block_layout *layout = &p->layout;
  const int64_t width = micro->width;
  const int middle = 1 << (layout->bits - 1);
  const int zero = (int)(fabsf(check_random()) * (float)(2 * middle - 1));
  const float scale = check_random();
  uint32_t *words = (uint32_t *)(block + tv_block_header_bytes(layout) * width) + lane;
  float sum = 0;
  for (int64_t k = 0; k < count; k++) {
    const int code = p->is_extreme ? (int)(lane % 2) * (2 * middle - 1)
                                   : (int)(fabsf(check_random()) * ((float)(2 * middle) - 0.01F));
    words[k * layout->bits / 32 * width] |= (uint32_t)code << (k * layout->bits % 32);
    weights[k] = (double)scale * (code - zero);
    sum += (float)(code - zero);
  }
  float *header = (float *)block;
  header[lane] = scale;
  if (layout->sums) {
    header[width + lane] = (float)(zero - middle);
    header[2 * width + lane] = sum;
  } else {
    ((int8_t *)(header + width))[lane] = (int8_t)(zero - middle);
  }
}

// `weights` gets each column's values in turn.
static char *make_strips(const product *p, int64_t taps, double *weights) {
  const tv_block_layout *layout = &p->layout;
  const int64_t width = micro->width;
  const int64_t strip_bytes = tv_block_strip_bytes(layout, width);
  char *strips = calloc((size_t)tv_divide_up(p->columns, width), (size_t)strip_bytes);
  for (int64_t column = 0; column < p->columns; column++) {
    char *block = strips + column / width * strip_bytes;
    for (int64_t tap = 0; tap < taps; tap++, weights += layout->depth) {
      for (int64_t k = 0; k < layout->depth; k += layout->block, block += tv_block_bytes(layout) * width) {
        fill_block(p, block, column % width, weights + k, tv_min(layout->block, layout->depth - k));
      }
    }
  }
  return strips;
}

static void check_result(const tv_gemm *gemm, const double *weights, int64_t row, int64_t column) {
  const tv_block_layout *layout = &gemm->b.blocks;
  double sum = gemm->bias != NULL ? ((const float *)gemm->bias)[column] : 0;
  sum += gemm->bias != NULL ? ((const float *)gemm->residual.data)[row * gemm->columns + column] : 0;
  double size = 1;
  for (int64_t k = 0; k < gemm->depth; k++) {
    const int64_t offset = gemm->segments != NULL ? gemm->segments[k / layout->depth] : 0;
    if (offset != TV_GEMM_SKIP) {
      const int8_t *a = (const int8_t *)gemm->a.data + tv_row_map_at(gemm->a.map, row) + offset;
      const double term = value_at(layout, a, k % layout->depth) * weights[column * gemm->depth + k];
      sum += term;
      size += fabs(term);
    }
  }
  CHECK_NEAR(((const float *)gemm->c.data)[row * gemm->c.map.stride + column],
             gemm->epilogue != NULL ? tv_epilogue_apply(gemm->epilogue, sum) : sum, 2e-6 * size);
}

// Runs the product whole and checks it, with the gaps between its rows. Shares must then give the same bits.
static void check_results(const product *p, tv_gemm gemm, const double *weights) {
  const int64_t stride = gemm.c.map.stride;
  const size_t bytes = (size_t)(p->rows * stride) * sizeof(float);
  float *whole = random_floats(p->rows * stride);
  float *shares = memcpy(malloc(bytes + 1), whole, bytes);
  CHECK(tv_gemm_plan(&gemm) == 0 && gemm.kernel->lanes == micro->width);
  gemm.c.data = whole;
  tv_gemm_run(&gemm, NULL);
  for (int64_t row = 0; row < p->rows; row++) {
    CHECK(whole[row * stride + p->columns] == shares[row * stride + p->columns]);
    for (int64_t column = 0; column < p->columns; column++) {
      if (row == 0 && p->poison != 0) {
        CHECK(isnan(whole[column]));
      } else {
        check_result(&gemm, weights, row, column);
      }
    }
  }
  gemm.c.data = shares;
  const int64_t count = 2 + p->columns % 4;
  for (int64_t share = 0; share < count; share++) {
    tv_gemm_run_share(&gemm, count, share);
  }
  CHECK(p->poison != 0 || memcmp(whole, shares, bytes) == 0);
  free(shares);
  free(whole);
}

// With taps, it is a convolution along the rows of A.
static void check_product(product p) {
  enum { MOST_TAPS = 4 };
  const tv_block_layout *layout = &p.layout;
  const int64_t taps = tv_max(layout->taps, 1);
  check_context("%d x %d x %d in %d bits, blocks of %d, %d taps", (int)p.rows, (int)p.columns,
                (int)layout->depth, (int)layout->bits, (int)layout->block, (int)taps);
  const int64_t count = (p.rows + taps - 1) * layout->depth;
  float *x = random_floats(count);
  for (int64_t i = 0; p.is_extreme && i < count; i++) {
    x[i] = i / layout->depth % 2 == 0 ? 1 : -1;
  }
  if (p.poison != 0) {
    x[layout->depth - 1] = p.poison;
  }
  int8_t *a = round_rows(layout, x, p.rows + taps - 1);
  double *weights = malloc((size_t)(p.columns * taps * layout->depth) * sizeof(double));
  char *strips = make_strips(&p, taps, weights);
  float *bias = random_floats(p.columns);
  float *residual = random_floats(p.rows * p.columns);
  int64_t segments[MOST_TAPS];
  for (int64_t tap = 0; tap < taps; tap++) {
    segments[tap] = p.skipped >> tap & 1 ? TV_GEMM_SKIP : tap * tv_rounded_row_bytes(layout);
  }
  check_results(&p,
                (tv_gemm){.rows = p.rows,
                          .columns = p.columns,
                          .depth = taps * layout->depth,
                          .a = tv_rounded_rows(layout, a),
                          .segments = taps > 1 ? segments : NULL,
                          .segment_count = taps,
                          .b = {.layout = TV_GEMM_STRIPS, .data = strips, .blocks = *layout},
                          .c = {TV_FLOAT32, NULL, {p.columns + 1, NULL}},
                          .bias = p.extras ? bias : NULL,
                          .residual = {TV_FLOAT32, p.extras ? residual : NULL, {p.columns, NULL}},
                          .epilogue = p.epilogue},
                weights);
  free(residual);
  free(bias);
  free(strips);
  free(weights);
  free(a);
  free(x);
}

// Of 4 and 8 bits, with and without sums.
static tv_block_layout layout_of_form(int form, int64_t depth) {
  return make_layout(form % 2 == 0 ? 4 : 8, form / 2 % 2 == 0 ? 16 : 72, depth);
}

static const tv_epilogue RELU = {{TV_ACTIVATION_RELU, 0, 0}, 1, 0};

static void test_every_tile_size(void) {
  for (int form = 0; form < 4; form++) {
    for (int rows = 1; rows <= 2 * TV_GEMM_MAX_TILE_ROWS; rows++) {
      for (int columns = 1 + rows % 3; columns <= 5 * micro->width + 1; columns += 3) {
        check_product((product){layout_of_form(form, 17 + rows), rows, columns, .extras = columns % 2 != 0});
      }
    }
  }
}

static void test_products_of_many_blocks_and_rows(void) {
  for (int form = 0; form < 4; form++) {
    check_product((product){layout_of_form(form, 80), 301, 21, .extras = true, .epilogue = &RELU});
    check_product((product){layout_of_form(form, 17001), 7, 9, .extras = true});
  }
}

static void test_the_largest_codes_do_not_saturate(void) {
  for (int64_t bits = 4; bits <= 8; bits += 4) {
    check_product((product){make_layout(bits, 256, 512), 7, 70, .is_extreme = true});
    check_product((product){make_layout(bits, 64, 512), 7, 70, .is_extreme = true});
  }
}

static void test_every_epilogue(void) {
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    const tv_activation activation = {(tv_activation_kind)kind, 0.25F, 0.5F};
    check_product((product){layout_of_form(kind, 9), 27, 37, .extras = true,
                            .epilogue = &(tv_epilogue){activation, 1, 0}});
    check_product((product){layout_of_form(kind, 9), 13, 37, .extras = true,
                            .epilogue = &(tv_epilogue){activation, -2, 3}});
  }
}

static void test_any_taps_may_be_skipped(void) {
  for (unsigned skipped = 0; skipped < 4 * 16; skipped++) {
    product p = {layout_of_form((int)skipped / 16, 100), 7, 70, true, &RELU, .skipped = skipped % 16};
    p.layout.taps = 4;
    check_product(p);
  }
}

// The taps after a gap are added to the results of those before it.
static void test_every_streamed_tile_accumulates(void) {
  for (int form = 0; form < 4; form++) {
    for (int rows = 1; rows <= 9; rows++) {
      for (int columns = 1 + rows % 3; columns <= 5 * micro->width + 1; columns += 5) {
        product p = {layout_of_form(form, 20), rows, columns, .extras = columns % 2 != 0, .skipped = 2};
        p.layout.taps = 4;
        check_product(p);
      }
    }
  }
}

static void test_what_is_not_finite_makes_nan_of_its_own_row(void) {
  const float poisons[] = {NAN, INFINITY, -INFINITY};
  for (int form = 0; form < 4 * 3; form++) {
    check_product(
        (product){layout_of_form(form, 144), 3, 20, .epilogue = &RELU, .poison = poisons[form / 4]});
    check_product((product){layout_of_form(form, 75), 3, 20, .poison = poisons[form / 4]});
  }
}

static void run_tests(void) {
  RUN(test_each_block_is_rounded_to_half_a_step_of_its_own_range);
  RUN(test_columns_can_be_rounded_apart);
  RUN(test_every_tile_size);
  RUN(test_products_of_many_blocks_and_rows);
  RUN(test_the_largest_codes_do_not_saturate);
  RUN(test_every_epilogue);
  RUN(test_any_taps_may_be_skipped);
  RUN(test_every_streamed_tile_accumulates);
  RUN(test_what_is_not_finite_makes_nan_of_its_own_row);
}

int main(void) {
  return check_every_table(run_tests);
}
