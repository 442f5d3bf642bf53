#include "cpu/kernels/loose_product.h"

#include "cpu/kernels/gemm.h"

enum {
  // A part packs its own piece of B, which this many rows pay for many times over.
  PART_ROWS = 384,
  PART_COLUMNS = 64,
  // With fewer elements in B, setting up the microkernel costs more than it saves.
  SMALLEST_PACKED = 16,
};

static bool packs(const tv_loose_product *product) {
  return product->dtype == TV_FLOAT32 && product->columns > 1 && product->depth >= 1 &&
         product->depth * tv_min(product->columns, PART_COLUMNS) >= SMALLEST_PACKED;
}

size_t tv_loose_product_scratch(const tv_loose_product *product) {
  return packs(product)
             ? (size_t)tv_gemm_packed_count(tv_micro_get(), product->depth, PART_COLUMNS) * sizeof(float)
             : 0;
}

int64_t tv_loose_product_parts(const tv_loose_product *product) {
  return tv_divide_up(product->rows, PART_ROWS) * tv_divide_up(product->columns, PART_COLUMNS);
}

int64_t tv_loose_product_part_cost(const tv_loose_product *product) {
  const int64_t steps = packs(product) ? product->depth / tv_micro_get()->width : product->depth;
  return tv_min(product->rows, PART_ROWS) * tv_min(product->columns, PART_COLUMNS) *
         tv_clamp(steps, 1, INT32_MAX);
}

// Four sums hide the time that an addition takes.
#define DEFINE_PLAIN_PRODUCT(name, type, wide)                                                    \
  static void name(const tv_loose_product *p, tv_pace *pace) {                                    \
    typedef type number;                                                                          \
    typedef wide sum;                                                                             \
    const int64_t step = p->b_row_stride;                                                         \
    for (int64_t row = 0; row < p->rows; row++) {                                                 \
      for (int64_t column = 0; column < p->columns && !tv_pace_stops(pace, p->depth); column++) { \
        const number *a = (const number *)p->a + row * p->a_row_stride;                           \
        const number *b = (const number *)p->b + column * p->b_column_stride;                     \
        sum sums[4] = {0};                                                                        \
        int64_t k = 0;                                                                            \
        for (; k + 4 <= p->depth; k += 4) {                                                       \
          sums[0] += (sum)a[k] * b[k * step];                                                     \
          sums[1] += (sum)a[k + 1] * b[(k + 1) * step];                                           \
          sums[2] += (sum)a[k + 2] * b[(k + 2) * step];                                           \
          sums[3] += (sum)a[k + 3] * b[(k + 3) * step];                                           \
        }                                                                                         \
        for (; k < p->depth; k++) {                                                               \
          sums[0] += (sum)a[k] * b[k * step];                                                     \
        }                                                                                         \
        ((number *)p->c)[row * p->c_row_stride + column] =                                        \
            (number)(sums[0] + sums[1] + (sums[2] + sums[3]));                                    \
      }                                                                                           \
    }                                                                                             \
  }

DEFINE_PLAIN_PRODUCT(multiply_floats, float, double)
DEFINE_PLAIN_PRODUCT(multiply_doubles, double, double)
DEFINE_PLAIN_PRODUCT(multiply_integers, uint64_t, uint64_t)

static void pack_and_multiply(const tv_loose_product *p, float *packed, tv_pace *pace) {
  const tv_micro *micro = tv_micro_get();
  if (tv_pace_stops(pace, p->depth * p->columns)) {
    return;
  }
  tv_gemm_pack(micro, (tv_matrix){p->b, p->b_row_stride, p->b_column_stride}, p->depth, p->columns, packed);
  tv_gemm_run(micro, &(tv_gemm){.rows = p->rows,
                                .columns = p->columns,
                                .depth = p->depth,
                                .a = p->a,
                                .a_rows = {p->a_row_stride, NULL},
                                .b = packed,
                                .c = p->c,
                                .c_rows = {p->c_row_stride, NULL},
                                .team = pace->team});
}

void tv_loose_product_run(const tv_loose_product *product, int64_t part, void *scratch, tv_pace *pace) {
  const int64_t size = product->dtype == TV_FLOAT32 ? sizeof(float) : sizeof(double);
  const int64_t across = tv_divide_up(product->columns, PART_COLUMNS);
  const int64_t row = part == 0 ? 0 : part / across * PART_ROWS;
  const int64_t column = part == 0 ? 0 : part % across * PART_COLUMNS;
  tv_loose_product piece = *product;
  piece.rows = tv_min(PART_ROWS, product->rows - row);
  piece.columns = tv_min(PART_COLUMNS, product->columns - column);
  piece.a = (const char *)product->a + row * product->a_row_stride * size;
  piece.b = (const char *)product->b + column * product->b_column_stride * size;
  piece.c = (char *)product->c + (row * product->c_row_stride + column) * size;
  if (packs(product)) {
    pack_and_multiply(&piece, scratch, pace);
  } else if (product->dtype == TV_INT64) {
    multiply_integers(&piece, pace);
  } else {
    (product->dtype == TV_FLOAT32 ? multiply_floats : multiply_doubles)(&piece, pace);
  }
}
