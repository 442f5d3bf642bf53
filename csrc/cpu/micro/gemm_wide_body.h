// The product's microkernel for elements of 64 bits, with the tile of gemm_body.h. It is included once for
// each type, after ELEMENT, TYPED(name) and MULTIPLY_ADD(a, b, c) are defined.
#include <string.h>

#include "base/checked.h"
#include "cpu/micro/gemm.h"
#include "cpu/simd/vec.h"

#ifndef WIDE_ROWS
#define WIDE_ROWS 6
#define WIDE_LANES (TV_VEC_WIDTH / 2)
#define WIDE_VECTORS (TV_VEC_REGISTERS / 8)
#endif

typedef ELEMENT TYPED(wide_vec) __attribute__((vector_size(sizeof(tv_vec))));

// Whole vectors, or only `count` elements if they are fewer.
TV_INLINE TYPED(wide_vec) TYPED(wide_load)(const ELEMENT *source, int64_t count) {
  TYPED(wide_vec) vector;
  if (TV_LIKELY(count >= WIDE_LANES)) {
    memcpy(&vector, source, sizeof vector);
    return vector;
  }
  ELEMENT lanes[WIDE_LANES];
  TV_UNROLL
  for (int lane = 0; lane < WIDE_LANES; lane++) {
    lanes[lane] = lane < count ? source[lane] : 0;
  }
  memcpy(&vector, lanes, sizeof vector);
  return vector;
}

TV_INLINE void TYPED(wide_store)(ELEMENT *target, TYPED(wide_vec) vector, int64_t count) {
  if (TV_LIKELY(count >= WIDE_LANES)) {
    memcpy(target, &vector, sizeof vector);
    return;
  }
  TV_UNROLL
  for (int lane = 0; lane < WIDE_LANES - 1; lane++) {
    if (lane < count) {
      target[lane] = vector[lane];
    }
  }
}

TV_INLINE void TYPED(wide_step)(TYPED(wide_vec) sums[WIDE_ROWS][WIDE_VECTORS], const ELEMENT *const *a,
                                int64_t k, const ELEMENT *b, int rows, int vectors) {
  TYPED(wide_vec) weights[WIDE_VECTORS];
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    weights[v] = TYPED(wide_load)(b + v * WIDE_LANES, WIDE_LANES);
  }
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    const TYPED(wide_vec) value = a[r][k] - (TYPED(wide_vec)){0};  // a broadcast
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[r][v] = MULTIPLY_ADD(value, weights[v], sums[r][v]);
    }
  }
}

// The tile whose first result is at that row and column. Only a tile of one vector may end early.
TV_INLINE void TYPED(wide_tile)(const tv_gemm_call *call, int64_t row, int64_t column, int rows, int vectors,
                                uintptr_t *prefetch, uintptr_t prefetch_step) {
  const int64_t count = vectors > 1 ? WIDE_LANES : call->columns - column;
  TYPED(wide_vec) sums[WIDE_ROWS][WIDE_VECTORS];
  const ELEMENT *a[WIDE_ROWS];
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    a[r] = (const ELEMENT *)call->a + tv_row_map_at(call->a_rows, row + r);
    const ELEMENT *start =
        call->accumulate ? (const ELEMENT *)call->c + tv_row_map_at(call->c_rows, row + r) : call->bias;
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      sums[r][v] =
          start != NULL ? TYPED(wide_load)(start + column + v * WIDE_LANES, count) : (TYPED(wide_vec)){0};
    }
  }
  const ELEMENT *b = (const ELEMENT *)call->b + column;
  const int64_t b_stride = call->b_stride;
  uintptr_t ahead = *prefetch;
  for (int64_t segment = 0; segment < call->segment_count; segment++) {
    int64_t k = call->segments[segment];
    const int64_t end = k + call->segment_length;
    for (; k + 2 <= end; k += 2, b += 2 * b_stride, ahead += prefetch_step) {
      tv_prefetch(ahead);
      TYPED(wide_step)(sums, a, k, b, rows, vectors);
      TYPED(wide_step)(sums, a, k + 1, b + b_stride, rows, vectors);
    }
    if (k < end) {
      TYPED(wide_step)(sums, a, k, b, rows, vectors);
      b += b_stride;
    }
  }
  *prefetch = ahead;
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    ELEMENT *c = (ELEMENT *)call->c + tv_row_map_at(call->c_rows, row + r) + column;
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      TYPED(wide_store)(c + v * WIDE_LANES, sums[r][v], count);
    }
  }
}

// Whole tiles, and then lower ones for the rest. Together they fetch the next panel.
TV_INLINE void TYPED(wide_tiles)(const tv_gemm_call *call, int64_t column, int vectors) {
  const int64_t tiles = tv_divide_up(call->rows, WIDE_ROWS);
  const uintptr_t step = (uintptr_t)tv_min(tv_divide_up(2 * vectors * (int64_t)sizeof(tv_vec), tiles), 64);
  uintptr_t prefetch = (uintptr_t)call->next_b;
  int64_t row = 0;
  for (; row + WIDE_ROWS <= call->rows; row += WIDE_ROWS) {
    TYPED(wide_tile)(call, row, column, WIDE_ROWS, vectors, &prefetch, step);
  }
  TV_UNROLL
  for (int power = 2; power >= 0; power--) {
    if (row + (1 << power) <= call->rows) {
      TYPED(wide_tile)(call, row, column, 1 << power, vectors, &prefetch, step);
      row += 1 << power;
    }
  }
}

static void TYPED(wide_multiply)(const tv_gemm_call *given) {
  const tv_gemm_call call = *given;  // A copy, which the stores cannot alias.
  if (call.columns == WIDE_VECTORS * WIDE_LANES) {
    TYPED(wide_tiles)(&call, 0, WIDE_VECTORS);
    return;
  }
  for (int64_t column = 0; column < call.columns; column += WIDE_LANES) {
    TYPED(wide_tiles)(&call, column, 1);
  }
}

static void TYPED(wide_pack)(const tv_gemm_piece *given) {
  const tv_gemm_piece piece = *given;
  // Rows that lie far apart are not foreseen, so those of the next piece are fetched meanwhile.
  const uintptr_t ahead = (uintptr_t)(piece.rows * piece.row_stride) * sizeof(ELEMENT);
  const int64_t padded = tv_round_up(piece.columns, WIDE_LANES);
  const int64_t whole = piece.column_stride == 1 ? piece.columns / WIDE_LANES * WIDE_LANES : 0;
  for (int64_t row = 0; row < piece.rows; row++) {
    const ELEMENT *source = (const ELEMENT *)piece.source + row * piece.row_stride;
    ELEMENT *target = (ELEMENT *)piece.target + row * piece.target_stride;
    for (int64_t i = 0; i < whole; i += WIDE_LANES) {
      tv_prefetch((uintptr_t)(source + i) + ahead);
      TYPED(wide_store)(target + i, TYPED(wide_load)(source + i, WIDE_LANES), WIDE_LANES);
    }
    for (int64_t i = whole; i < padded; i++) {
      target[i] = i < piece.columns ? source[i * piece.column_stride] : 0;
    }
  }
}
