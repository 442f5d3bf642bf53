// The product's microkernel for a B that is not worth packing: a single column, or a tiny matrix. Each result
// is one dot product, with the lanes along the depth where both operands are dense. It is included once for
// each type, after ELEMENT and TYPED(name) are defined.
#include <string.h>

#include "cpu/micro/gemm.h"
#include "cpu/simd/vec.h"

#ifndef DOTS_COLUMNS
#define DOTS_COLUMNS 64
#define DOTS_CHAINS 4  // hide the time that an addition takes
#endif

typedef ELEMENT TYPED(dots_vec) __attribute__((vector_size(sizeof(tv_vec))));

// `count` is a multiple of the lanes of all chains.
static ELEMENT TYPED(dots_of_vectors)(const ELEMENT *a, const ELEMENT *b, int64_t count) {
  const int64_t lanes = sizeof(tv_vec) / sizeof(ELEMENT);
  TYPED(dots_vec) sums[DOTS_CHAINS] = {0};
  for (int64_t k = 0; k < count; k += DOTS_CHAINS * lanes) {
    TV_UNROLL
    for (int64_t chain = 0; chain < DOTS_CHAINS; chain++) {
      TYPED(dots_vec) x;
      TYPED(dots_vec) y;
      memcpy(&x, a + k + chain * lanes, sizeof x);
      memcpy(&y, b + k + chain * lanes, sizeof y);
      sums[chain] += x * y;
    }
  }
  const TYPED(dots_vec) total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  ELEMENT sum = 0;
  TV_UNROLL
  for (int lane = 0; lane < lanes; lane += 2) {
    sum += total[lane] + total[lane + 1];
  }
  return sum;
}

TV_INLINE ELEMENT TYPED(dots_of)(const ELEMENT *a, const ELEMENT *b, int64_t b_stride, int64_t count) {
  const int64_t unit = DOTS_CHAINS * (int64_t)(sizeof(tv_vec) / sizeof(ELEMENT));
  int64_t k = b_stride == 1 ? count / unit * unit : 0;
  ELEMENT sums[DOTS_CHAINS] = {k > 0 ? TYPED(dots_of_vectors)(a, b, k) : 0};
  for (; k + DOTS_CHAINS <= count; k += DOTS_CHAINS) {
    TV_UNROLL
    for (int chain = 0; chain < DOTS_CHAINS; chain++) {
      sums[chain] += a[k + chain] * b[(k + chain) * b_stride];
    }
  }
  for (; k < count; k++) {
    sums[0] += a[k] * b[k * b_stride];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A row of A is one segment, or none.
static void TYPED(dots_multiply)(const tv_gemm_call *call) {
  const int64_t depth = call->segment_count * call->segment_length;
  const ELEMENT *bias = call->bias;
  for (int64_t row = 0; row < call->rows; row++) {
    const ELEMENT *a = (const ELEMENT *)call->a + tv_row_map_at(call->a_rows, row);
    ELEMENT *c = (ELEMENT *)call->c + tv_row_map_at(call->c_rows, row);
    for (int64_t column = 0; column < call->columns; column++) {
      const ELEMENT *b = (const ELEMENT *)call->b + column * call->b_column_stride;
      c[column] = TYPED(dots_of)(a, b, call->b_stride, depth) + (bias != NULL ? bias[column] : 0);
    }
  }
}

static void TYPED(dots_pack)(const tv_gemm_piece *piece) {
  for (int64_t row = 0; row < piece->rows; row++) {
    const ELEMENT *source = (const ELEMENT *)piece->source + row * piece->row_stride;
    for (int64_t column = 0; column < piece->columns; column++) {
      ((ELEMENT *)piece->target)[row * piece->target_stride + column] = source[column * piece->column_stride];
    }
  }
}
