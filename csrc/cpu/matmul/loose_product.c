#include "cpu/matmul/loose_product.h"

#include <string.h>

#include "cpu/common/real.h"
#include "cpu/convert.h"
#include "cpu/gemm/gemm.h"
#include "cpu/micro/sum.h"

enum {
  // A part packs its own piece of B, which this many rows pay for many times over.
  PART_ROWS = 384,
  PART_COLUMNS = 64,
  // With fewer elements in B, setting up the microkernel costs more than it saves.
  SMALLEST_PACKED = 16,
  // Operands of another type are converted TV_SUM_BLOCK steps at a time, for so many rows or columns.
  STAGED_ROWS = 4 * TV_GEMM_ROW_UNIT,
  TILE_SIDE = 16,
};

// The results that one task computes.
typedef struct piece {
  const tv_loose_product *product;
  tv_span rows;
  tv_span columns;
  tv_pace *pace;
} piece;

static int64_t size_of(tv_span span) {
  return span.end - span.first;
}

static bool packs(const tv_loose_product *product) {
  return tv_loose_sum_dtype(product->c.dtype) == TV_FLOAT32 && product->columns > 1 && product->depth >= 1 &&
         product->depth * tv_min(product->columns, PART_COLUMNS) >= SMALLEST_PACKED;
}

// Whether the microkernel can read A and write C where they lie.
static bool is_direct(const tv_loose_product *product) {
  return product->a.dtype == TV_FLOAT32 && product->b.dtype == TV_FLOAT32 && product->c.dtype == TV_FLOAT32 &&
         product->a.column_stride == 1 && product->finish == NULL;
}

size_t tv_loose_product_scratch(const tv_loose_product *product) {
  const int64_t columns = tv_min(product->columns, PART_COLUMNS);
  const int64_t steps = tv_min(product->depth, TV_SUM_BLOCK);
  if (!packs(product)) {
    const tv_dtype dtype = tv_loose_sum_dtype(product->c.dtype);
    return product->a.dtype == dtype && product->b.dtype == dtype
               ? 0
               : (size_t)((tv_min(product->rows, TILE_SIDE) + tv_min(columns, TILE_SIDE)) * steps) *
                     sizeof(double);
  }
  if (is_direct(product)) {
    return (size_t)tv_gemm_packed_count(tv_micro_get(), tv_min(product->depth, TV_GEMM_SLICE), columns) *
           sizeof(float);
  }
  const int64_t rows = tv_min(product->rows, PART_ROWS);
  const int64_t staged = tv_max(tv_min(rows, STAGED_ROWS), columns) * steps;
  return (size_t)(tv_gemm_packed_count(tv_micro_get(), steps, columns) + staged + 2 * rows * columns) *
         sizeof(float);
}

int64_t tv_loose_product_parts(const tv_loose_product *product) {
  return tv_divide_up(product->rows, PART_ROWS) * tv_divide_up(product->columns, PART_COLUMNS);
}

int64_t tv_loose_product_part_cost(const tv_loose_product *product) {
  const int64_t steps = packs(product) ? product->depth / tv_micro_get()->width : product->depth;
  return tv_min(product->rows, PART_ROWS) * tv_min(product->columns, PART_COLUMNS) *
         tv_clamp(steps, 1, INT32_MAX);
}

static void *element_of(const tv_loose_matrix *matrix, int64_t row, int64_t column) {
  return tv_real_address(matrix->data, matrix->dtype,
                         row * matrix->row_stride + column * matrix->column_stride);
}

// A block as `dtype`: where it lies, or else in `buffer`. A copy keeps a dense axis dense, unless it is to
// have dense rows.
static tv_loose_matrix stage(const tv_loose_matrix *matrix, tv_span rows, tv_span columns, tv_dtype dtype,
                             bool dense_rows, void *buffer) {
  const tv_dtype own = matrix->dtype == TV_UINT64 ? TV_INT64 : matrix->dtype;
  if (own == dtype && (!dense_rows || matrix->column_stride == 1)) {
    return (tv_loose_matrix){dtype, element_of(matrix, rows.first, columns.first), matrix->row_stride,
                             matrix->column_stride};
  }
  const bool by_columns =
      !dense_rows && (size_of(columns) == 1 || (matrix->row_stride == 1 && matrix->column_stride != 1));
  const int64_t length = size_of(by_columns ? rows : columns);
  const int64_t stride = by_columns ? matrix->row_stride : matrix->column_stride;
  for (int64_t line = 0; line < size_of(by_columns ? columns : rows); line++) {
    const void *source =
        element_of(matrix, rows.first + (by_columns ? 0 : line), columns.first + (by_columns ? line : 0));
    void *target = tv_real_address(buffer, dtype, line * length);
    if (stride == 1) {
      tv_cpu_convert(length, own, source, dtype, target);
    } else {
      tv_dtype_convert(length, own, source, stride, dtype, target, 1);
    }
  }
  return (tv_loose_matrix){dtype, buffer, by_columns ? 1 : length, by_columns ? length : 1};
}

static void store_row(const tv_loose_product *product, int64_t row, tv_span columns, void *sums) {
  if (product->finish != NULL) {
    product->finish(product->context, row, columns.first, size_of(columns), sums);
  }
  tv_cpu_convert(size_of(columns), tv_loose_sum_dtype(product->c.dtype), sums, product->c.dtype,
                 element_of(&product->c, row, columns.first));
}

// Four sums hide the time that an addition takes.
#define DEFINE_DOT(name, type, sum)                                                              \
  static sum name(const type *a, int64_t a_step, const type *b, int64_t b_step, int64_t count) { \
    sum sums[4] = {0};                                                                           \
    int64_t k = 0;                                                                               \
    for (; k + 4 <= count; k += 4) {                                                             \
      sums[0] += (sum)a[k * a_step] * b[k * b_step];                                             \
      sums[1] += (sum)a[(k + 1) * a_step] * b[(k + 1) * b_step];                                 \
      sums[2] += (sum)a[(k + 2) * a_step] * b[(k + 2) * b_step];                                 \
      sums[3] += (sum)a[(k + 3) * a_step] * b[(k + 3) * b_step];                                 \
    }                                                                                            \
    for (; k < count; k++) {                                                                     \
      sums[0] += (sum)a[k * a_step] * b[k * b_step];                                             \
    }                                                                                            \
    return sums[0] + sums[1] + (sums[2] + sums[3]);                                              \
  }

DEFINE_DOT(dot_floats, float, double)
DEFINE_DOT(dot_doubles, double, double)
DEFINE_DOT(dot_integers, uint64_t, uint64_t)

typedef union total {
  tv_sum real;
  uint64_t integer;
} total;

static void add_block(const tv_loose_matrix *a, const tv_loose_matrix *b, int64_t rows, int64_t columns,
                      int64_t steps, total *totals) {
  for (int64_t row = 0; row < rows; row++) {
    const void *x = element_of(a, row, 0);
    for (int64_t column = 0; column < columns; column++, totals++) {
      const void *y = element_of(b, 0, column);
      if (a->dtype == TV_INT64) {
        totals->integer += dot_integers(x, a->column_stride, y, b->row_stride, steps);
      } else {
        tv_sum_add(&totals->real, a->dtype == TV_FLOAT32
                                      ? dot_floats(x, a->column_stride, y, b->row_stride, steps)
                                      : dot_doubles(x, a->column_stride, y, b->row_stride, steps));
      }
    }
  }
}

static void multiply_tile(const piece *tile, double *scratch) {
  const tv_loose_product *product = tile->product;
  const tv_dtype dtype = tv_loose_sum_dtype(product->c.dtype);
  const int64_t rows = size_of(tile->rows);
  const int64_t columns = size_of(tile->columns);
  total totals[TILE_SIDE * TILE_SIDE];
  memset(totals, 0, (size_t)(rows * columns) * sizeof *totals);
  for (tv_span steps = {0, 0}; steps.end < product->depth;) {
    steps = (tv_span){steps.end, tv_min(steps.end + TV_SUM_BLOCK, product->depth)};
    if (tv_pace_stops(tile->pace, rows * columns * size_of(steps))) {
      return;
    }
    const tv_loose_matrix a = stage(&product->a, tile->rows, steps, dtype, false, scratch);
    const tv_loose_matrix b =
        stage(&product->b, steps, tile->columns, dtype, false, scratch + rows * size_of(steps));
    add_block(&a, &b, rows, columns, size_of(steps), totals);
  }
  for (int64_t row = 0; row < rows; row++) {
    union {
      uint64_t integers[TILE_SIDE];
      double doubles[TILE_SIDE];
      float floats[TILE_SIDE];
    } sums;
    for (int64_t column = 0; column < columns; column++) {
      if (dtype == TV_INT64) {
        sums.integers[column] = totals[row * columns + column].integer;
      } else {
        tv_real_store(&sums, dtype, column, tv_sum_value(totals[row * columns + column].real));
      }
    }
    store_row(product, tile->rows.first + row, tile->columns, &sums);
  }
}

static void multiply_plainly(const piece *part, void *scratch) {
  piece tile = *part;
  for (int64_t column = part->columns.first; column < part->columns.end; column += TILE_SIDE) {
    tile.columns = (tv_span){column, tv_min(column + TILE_SIDE, part->columns.end)};
    for (int64_t row = part->rows.first; row < part->rows.end; row += TILE_SIDE) {
      tile.rows = (tv_span){row, tv_min(row + TILE_SIDE, part->rows.end)};
      multiply_tile(&tile, scratch);
    }
  }
}

// For stacks of tiny matrices, where the tiles' bookkeeping would cost more than their sums.
static void multiply_few_floats(const piece *part) {
  const tv_loose_product *product = part->product;
  for (int64_t row = part->rows.first; row < part->rows.end; row++) {
    const float *a = (const float *)product->a.data + row * product->a.row_stride;
    float *c = (float *)product->c.data + row * product->c.row_stride;
    for (int64_t column = part->columns.first; column < part->columns.end; column++) {
      const float *b = (const float *)product->b.data + column * product->b.column_stride;
      c[column] = (float)dot_floats(a, 1, b, product->b.row_stride, product->depth);
    }
  }
}

static void pack_steps(const piece *part, tv_span steps, float *buffer, float *packed) {
  const tv_loose_matrix b = stage(&part->product->b, steps, part->columns, TV_FLOAT32, false, buffer);
  tv_gemm_pack(tv_micro_get(), (tv_matrix){b.data, b.row_stride, b.column_stride}, size_of(steps),
               size_of(part->columns), packed);
}

static void multiply_directly(const piece *part, float *packed) {
  const tv_loose_product *product = part->product;
  const int64_t slices = tv_divide_up(product->depth, TV_GEMM_SLICE);
  for (int64_t slice = 0; slice < slices; slice++) {
    const tv_span steps = tv_span_part(product->depth, 1, slices, slice);
    if (tv_pace_stops(part->pace, size_of(part->rows) * size_of(steps))) {
      return;
    }
    pack_steps(part, steps, NULL, packed);
    tv_gemm_run(tv_micro_get(),
                &(tv_gemm){.rows = size_of(part->rows),
                           .columns = size_of(part->columns),
                           .depth = size_of(steps),
                           .a = element_of(&product->a, part->rows.first, steps.first),
                           .a_rows = {product->a.row_stride, NULL},
                           .b = packed,
                           .c = element_of(&product->c, part->rows.first, part->columns.first),
                           .c_rows = {product->c.row_stride, NULL},
                           .accumulate = slice > 0,
                           .team = part->pace->team});
  }
}

// Each block of the depth is summed from zero, with the sums before it as its residual.
static void multiply_staged(const piece *part, float *packed) {
  const tv_loose_product *product = part->product;
  const int64_t rows = size_of(part->rows);
  const int64_t columns = size_of(part->columns);
  float *sums = packed + tv_gemm_packed_count(tv_micro_get(), tv_min(product->depth, TV_SUM_BLOCK), columns);
  float *earlier = sums + rows * columns;
  float *buffer = earlier + rows * columns;
  for (tv_span steps = {0, 0}; steps.end < product->depth;) {
    steps = (tv_span){steps.end, tv_min(steps.end + TV_SUM_BLOCK, product->depth)};
    if (tv_pace_stops(part->pace, (rows + columns) * size_of(steps))) {
      return;
    }
    float *spare = earlier;
    earlier = sums;
    sums = spare;
    pack_steps(part, steps, buffer, packed);
    for (int64_t row = 0; row < rows; row += STAGED_ROWS) {
      const tv_span some = {part->rows.first + row, part->rows.first + tv_min(row + STAGED_ROWS, rows)};
      const tv_loose_matrix a = stage(&product->a, some, steps, TV_FLOAT32, true, buffer);
      tv_gemm_run(tv_micro_get(), &(tv_gemm){.rows = size_of(some),
                                             .columns = columns,
                                             .depth = size_of(steps),
                                             .a = a.data,
                                             .a_rows = {a.row_stride, NULL},
                                             .b = packed,
                                             .next_b = packed,
                                             .c = sums + row * columns,
                                             .c_rows = {columns, NULL},
                                             .residual = steps.first > 0 ? earlier + row * columns : NULL,
                                             .residual_rows = {columns, NULL}});
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    store_row(product, part->rows.first + row, part->columns, sums + row * columns);
  }
}

void tv_loose_product_run(const tv_loose_product *product, int64_t part, void *scratch, tv_pace *pace) {
  const int64_t across = tv_divide_up(product->columns, PART_COLUMNS);
  const int64_t row = part == 0 ? 0 : part / across * PART_ROWS;
  const int64_t column = part == 0 ? 0 : part % across * PART_COLUMNS;
  const piece own = {product,
                     {row, tv_min(row + PART_ROWS, product->rows)},
                     {column, tv_min(column + PART_COLUMNS, product->columns)},
                     pace};
  if (packs(product)) {
    (is_direct(product) ? multiply_directly : multiply_staged)(&own, scratch);
  } else if (is_direct(product) && product->depth > 0 && product->depth <= TV_SUM_BLOCK) {
    multiply_few_floats(&own);
  } else {
    multiply_plainly(&own, scratch);
  }
}
