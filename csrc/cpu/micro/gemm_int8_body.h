// A kernel of gemm_int8.h for an instruction that adds four products to each lane. The file that includes
// this defines:
//
//   INT8_FAMILY, INT8_NAME, INT8_FEATURES, INT8_RATE     for the description
//   int8_vec                             a vector of uint32_t, of the compiler's own kind
//   INT8_TILE_ROWS, INT8_TILE_VECTORS    the tile whose sums fill the registers
//   int8_spread(four)                    four bytes of A in every lane
//   int8_add(sums, a, b)                 adds the four products in each lane
//
// If `int8_spread` subtracts something from each byte, it also defines INT8_A_OFFSET. If `int8_add` can
// saturate, it defines INT8_SATURATION, and int8_add_large for the steps that are marked.
#pragma once

#include <string.h>

#include "cpu/micro/gemm_int8.h"
#include "cpu/simd/compiler.h"

#ifndef INT8_A_OFFSET
#define INT8_A_OFFSET 0
#endif

#ifdef INT8_SATURATION
#define INT8_HAS_MARKS true
#else
#define INT8_HAS_MARKS false
#define INT8_SATURATION NULL

TV_INLINE int8_vec int8_add_large(int8_vec sums, int8_vec a, int8_vec b) {
  return int8_add(sums, a, b);
}
#endif

enum { INT8_STEP = 4, INT8_LANES = sizeof(int8_vec) / INT8_STEP, INT8_PACKED_COLUMNS = 16 };
enum { INT8_CHAINS = 4 };  // of a lone row

TV_INLINE int8_vec int8_load(const void *source) {
  int8_vec vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

TV_INLINE void int8_store(int32_t *target, int8_vec vector) {
  memcpy(target, &vector, sizeof vector);
}

TV_INLINE void int8_step(int rows, int vectors, bool large, const uint8_t *const *a, int64_t offset,
                         const int8_t *b, int8_vec (*sums)[INT8_TILE_VECTORS]) {
  int8_vec weights[INT8_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    weights[v] = int8_load(b + v * sizeof(int8_vec));
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    uint32_t four = 0;
    memcpy(&four, a[row] + offset, sizeof four);
    const int8_vec spread = int8_spread(four);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      const int8_vec before = sums[row][v];
      sums[row][v] =
          large ? int8_add_large(before, spread, weights[v]) : int8_add(before, spread, weights[v]);
    }
  }
}

// Returns how far it has prefetched.
TV_INLINE uintptr_t int8_tile(int rows, int vectors, const tv_gemm_call *call, int64_t first, uintptr_t ahead,
                              uintptr_t ahead_step) {
  int8_vec sums[INT8_TILE_ROWS][INT8_TILE_VECTORS];
  const uint8_t *a[INT8_TILE_ROWS];
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    a[row] = (const uint8_t *)call->a + tv_row_map_at(call->a_rows, first + row);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[row][v] = int8_load((const int32_t *)call->bias + v * INT8_LANES);
    }
  }
  const int8_t *b = call->b;
  int64_t step = 0;
  const int64_t b_stride = call->b_stride * INT8_STEP;
  int64_t segment = 0;
  do {
    int64_t offset = call->segments[segment];
    const int64_t end = offset + call->segment_length;
    do {
      tv_prefetch(ahead);
      ahead += ahead_step;
      if (INT8_HAS_MARKS && call->marks[step++]) {
        int8_step(rows, vectors, true, a, offset, b, sums);
      } else {
        int8_step(rows, vectors, false, a, offset, b, sums);
      }
      b += b_stride;
      offset += INT8_STEP;
      // Or gcc multiplies after each segment, to find where these have got to.
      TV_OPAQUE(b);
      TV_OPAQUE(ahead);
    } while (offset < end);
  } while (++segment < call->segment_count);
  const int64_t c_stride = call->c_rows.stride;
  int32_t *c = (int32_t *)call->c + first * c_stride;
  TV_UNROLL
  for (int row = 0; row < rows; row++, c += c_stride) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      int8_store(c + v * INT8_LANES, sums[row][v]);
    }
  }
  return ahead;
}

// One row of a narrow tile would wait for each multiply, so its steps take turns at several sums.
TV_INLINE void int8_lone_row(int vectors, const tv_gemm_call *call, int64_t row, uintptr_t ahead,
                             uintptr_t ahead_step) {
  const uint8_t *a = (const uint8_t *)call->a + tv_row_map_at(call->a_rows, row);
  const int8_t *b = call->b;
  const int64_t b_stride = call->b_stride * INT8_STEP;
  int8_vec sums[INT8_CHAINS][INT8_TILE_VECTORS] = {0};
  for (int64_t segment = 0; segment < call->segment_count; segment++) {
    int64_t offset = call->segments[segment];
    const int64_t end = offset + call->segment_length;
    for (; offset + INT8_CHAINS * INT8_STEP <= end; offset += INT8_CHAINS * INT8_STEP) {
      TV_UNROLL
      for (int chain = 0; chain < INT8_CHAINS; chain++) {
        tv_prefetch(ahead);
        int8_step(1, vectors, false, &a, offset + chain * INT8_STEP, b, sums + chain);
        ahead += ahead_step;
        b += b_stride;
      }
    }
    for (; offset < end; offset += INT8_STEP, b += b_stride) {
      int8_step(1, vectors, false, &a, offset, b, sums);
    }
  }
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    int8_vec total = int8_load((const int32_t *)call->bias + v * INT8_LANES);
    TV_UNROLL
    for (int chain = 0; chain < INT8_CHAINS; chain++) {
      total += sums[chain][v];
    }
    int8_store((int32_t *)call->c + row * call->c_rows.stride + v * INT8_LANES, total);
  }
}

// Whole tiles, and then lower ones for the rest.
TV_INLINE void int8_tiles(int vectors, const tv_gemm_call *call) {
  const uintptr_t ahead_step = tv_gemm_int8_prefetch_step(call, INT8_TILE_ROWS);
  uintptr_t ahead = (uintptr_t)call->next_b;
  int64_t row = 0;
  for (; row + INT8_TILE_ROWS <= call->rows; row += INT8_TILE_ROWS) {
    ahead = int8_tile(INT8_TILE_ROWS, vectors, call, row, ahead, ahead_step);
  }
  if (INT8_TILE_ROWS > 4 && row + 4 <= call->rows) {
    ahead = int8_tile(4, vectors, call, row, ahead, ahead_step);
    row += 4;
  }
  if (row + 2 <= call->rows) {
    ahead = int8_tile(2, vectors, call, row, ahead, ahead_step);
    row += 2;
  }
  if (row < call->rows && (INT8_HAS_MARKS || vectors > 2)) {
    int8_tile(1, vectors, call, row, ahead, ahead_step);
  } else if (row < call->rows) {
    int8_lone_row(vectors, call, row, ahead, ahead_step);
  }
}

// Sizes are spelled out here and above. From an unrolled loop, clang 14 would learn them too late to keep the
// sums in registers.
static void int8_multiply(const tv_gemm_call *call) {
  _Static_assert(INT8_TILE_ROWS <= 8 && INT8_TILE_VECTORS >= 2 && INT8_TILE_VECTORS <= 4,
                 "a size is missing");
  const int vectors = (call->columns + INT8_LANES - 1) / INT8_LANES;
  if (vectors == INT8_TILE_VECTORS) {
    int8_tiles(INT8_TILE_VECTORS, call);
  } else if (INT8_TILE_VECTORS > 3 && vectors == 3) {
    int8_tiles(3, call);
  } else if (INT8_TILE_VECTORS > 2 && vectors == 2) {
    int8_tiles(2, call);
  } else {
    int8_tiles(1, call);
  }
}

// One step of some columns of a row-major matrix. A constant count makes this vector code.
static void int8_interleave(const int8_t *restrict rows, int64_t stride, int8_t *restrict target) {
  for (int64_t column = 0; column < INT8_PACKED_COLUMNS; column++) {
    target[INT8_STEP * column] = rows[column];
    target[INT8_STEP * column + 1] = rows[stride + column];
    target[INT8_STEP * column + 2] = rows[2 * stride + column];
    target[INT8_STEP * column + 3] = rows[3 * stride + column];
  }
}

static void int8_pack(const tv_gemm_piece *given) {
  const tv_gemm_piece piece = *given;  // A copy, which the stores cannot alias.
  for (int64_t row = 0; row < piece.rows; row += INT8_STEP) {
    const int8_t *source = (const int8_t *)piece.source + row * piece.row_stride;
    int8_t *target = (int8_t *)piece.target + row * piece.target_stride;
    const bool is_whole = row + INT8_STEP <= piece.rows;
    int64_t column = 0;
    for (; is_whole && piece.column_stride == 1 && column + INT8_PACKED_COLUMNS <= piece.columns;
         column += INT8_PACKED_COLUMNS) {
      int8_interleave(source + column, piece.row_stride, target + column * INT8_STEP);
    }
    for (; is_whole && piece.row_stride == 1 && column < piece.columns; column++) {
      memcpy(target + column * INT8_STEP, source + column * piece.column_stride, INT8_STEP);
    }
    for (; column < piece.target_stride; column++) {
      for (int64_t i = 0; i < INT8_STEP; i++) {
        const bool is_given = column < piece.columns && row + i < piece.rows;
        target[column * INT8_STEP + i] =
            (int8_t)(is_given ? source[i * piece.row_stride + column * piece.column_stride] : 0);
      }
    }
  }
}

static const tv_gemm_kernel int8_kernel = {.name = INT8_NAME,
                                           .features = INT8_FEATURES,
                                           .a = TV_UINT8,
                                           .b = TV_INT8,
                                           .sums = TV_INT32,
                                           .layout = TV_GEMM_PANELS,
                                           .tile_rows = INT8_TILE_ROWS,
                                           .lanes = INT8_LANES,
                                           .panel_width = INT8_TILE_VECTORS * INT8_LANES,
                                           .widest_panel = INT8_TILE_VECTORS * INT8_LANES,
                                           .step = INT8_STEP,
                                           .longest_chain = INT64_MAX,
                                           .rate = INT8_RATE,
                                           .a_offset = INT8_A_OFFSET,
                                           .saturation = INT8_SATURATION,
                                           .pack_b = int8_pack,
                                           .multiply = int8_multiply};

const tv_gemm_family INT8_FAMILY = {&int8_kernel, 1};
