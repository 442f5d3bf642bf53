// The kernels of gemm_int8.h for an instruction that adds four products to each lane. The file that includes
// this defines:
//
//   INT8_FAMILY, INT8_NAME, INT8_FEATURES, INT8_RATE     for the description
//   int8_vec                             the same type as tv_words
//   INT8_TILE_ROWS, INT8_TILE_VECTORS    the tile whose sums fill the registers
//   int8_spread(four)                    four bytes of A in every lane
//   int8_add(sums, a, b)                 adds the four products in each lane
//
// If `int8_spread` subtracts something from each byte, it also defines INT8_A_OFFSET. If `int8_add` can
// saturate, it defines INT8_MARK, and what gemm_int8_marked_body.h and depthwise_int8_body.h ask for.
#pragma once

#include <string.h>

#include "cpu/micro/gemm_int8.h"
#include "cpu/micro/rescale_body.h"

#ifndef INT8_A_OFFSET
#define INT8_A_OFFSET 0
#endif

#include "cpu/micro/depthwise_int8_body.h"

#ifdef INT8_MARK
#define INT8_HAS_MARKS true
#else
#define INT8_HAS_MARKS false
#define INT8_MARK NULL
#endif

enum { INT8_STEP = TV_WORD_BYTES, INT8_LANES = TV_VEC_WIDTH, INT8_PACKED_COLUMNS = 16 };
enum {
  INT8_CHAINS = 4,  // of a lone row
  // Of one vector, which has so many sums under way only if nothing else adds them up.
  INT8_TALL_ROWS = INT8_HAS_MARKS || INT8_TILE_ROWS < 4 ? 4 : 8,
};

// What is constant in a tile. Each column has `split` lanes.
typedef struct int8_shape {
  int rows;
  int vectors;
  int split;
} int8_shape;

// One step of a row, as its lanes multiply it.
TV_INLINE tv_words int8_load_a(int8_shape shape, const uint8_t *a) {
  uint32_t four = 0;
  memcpy(&four, a, sizeof four);
  return shape.split == 1 ? int8_spread(four) : tv_words_repeat(a, shape.split) ^ INT8_A_OFFSET * 0x01010101U;
}

TV_INLINE void int8_step(int8_shape shape, const uint8_t *const *a, int64_t offset, const int8_t *b,
                         tv_words *sums) {
  tv_words weights[INT8_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < shape.vectors; v++) {
    weights[v] = tv_words_load(b + v * sizeof(tv_words));
  }
  TV_UNROLL
  for (int row = 0; row < shape.rows; row++, sums += shape.vectors) {
    const tv_words spread = int8_load_a(shape, a[row] + offset);
    TV_UNROLL
    for (int v = 0; v < shape.vectors; v++) {
      sums[v] = int8_add(sums[v], spread, weights[v]);
    }
  }
}

#if INT8_HAS_MARKS
#include "cpu/micro/gemm_int8_marked_body.h"
#else
// Adds the whole depth to the sums. Returns how far it has prefetched.
TV_INLINE uintptr_t int8_depth(int8_shape shape, const tv_gemm_call *call, const uint8_t *const *a,
                               uintptr_t ahead, uintptr_t ahead_step, tv_words *sums) {
  const int8_t *b = call->b;
  const int64_t step_bytes = (int64_t)INT8_STEP * shape.split;
  const int64_t b_stride = call->b_stride * step_bytes;
  int64_t segment = 0;
  do {
    int64_t offset = call->segments[segment];
    const int64_t end = offset + call->segment_length;
    do {
      tv_prefetch(ahead);
      ahead += ahead_step;
      int8_step(shape, a, offset, b, sums);
      b += b_stride;
      offset += step_bytes;
      // Or gcc multiplies after each segment, to find where these have got to.
      TV_OPAQUE(b);
      TV_OPAQUE(ahead);
    } while (offset < end);
  } while (++segment < call->segment_count);
  return ahead;
}
#endif

// Adds up each column's lanes, and then the bias, which leaves an ordinary tile. Returns its vectors.
TV_INLINE int int8_join_lanes(int8_shape shape, const int32_t *bias, tv_words *sums) {
  const int row_lanes = shape.vectors * INT8_LANES / shape.split;
  const int vectors = (row_lanes + INT8_LANES - 1) / INT8_LANES;
  int count = shape.rows * shape.vectors;
  TV_UNROLL
  for (int round = 0; round < 4; round++) {
    const int halved = 1 << round < shape.split ? count : 0;
    TV_UNROLL
    for (int i = 0; i < halved; i += 2) {
      sums[i / 2] = tv_words_add_neighbours(sums[i], sums[i + 1 < count ? i + 1 : i]);
    }
    count -= halved / 2;
  }
  uint32_t joined[(RESCALE_TILE / 2 + 1) * INT8_LANES];
  TV_UNROLL
  for (int i = 0; i <= count; i++) {
    tv_words_store(joined + i * INT8_LANES, sums[i < count ? i : 0]);
  }
  TV_UNROLL
  for (int i = 0; i < shape.rows * vectors; i++) {
    const int lane = i % vectors * INT8_LANES;
    sums[i] = tv_words_load(joined + i / vectors * row_lanes + lane) + tv_words_load(bias + lane);
  }
  return vectors;
}

// A shallow tile is over so soon that it would otherwise wait for the memory of its results and its residual.
TV_INLINE void int8_prefetch_ends(int rows, const tv_rescale *job, int64_t first) {
  if (job == NULL) {
    return;
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    tv_prefetch_to_write((uintptr_t)job->y + (uintptr_t)((first + row) * job->y_stride));
  }
  if (job->residual == NULL) {
    return;
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    __builtin_prefetch((const uint8_t *)job->residual + (first + row) * job->residual_stride);
  }
}

// Returns how far it has prefetched.
TV_INLINE uintptr_t int8_tile(int8_shape shape, const tv_gemm_call *call, int64_t first, uintptr_t ahead,
                              uintptr_t ahead_step) {
  tv_words sums[RESCALE_TILE];
  const uint8_t *a[INT8_TALL_ROWS];
  TV_UNROLL
  for (int row = 0; row < shape.rows; row++) {
    a[row] = (const uint8_t *)call->a + tv_row_map_at(call->a_rows, first + row);
    TV_UNROLL
    for (int v = 0; v < shape.vectors; v++) {
      sums[row * shape.vectors + v] =
          shape.split == 1 ? tv_words_load((const int32_t *)call->bias + v * INT8_LANES) : (tv_words){0};
    }
  }
  int8_prefetch_ends(shape.rows, call->rescale, first);
  ahead = int8_depth(shape, call, a, ahead, ahead_step, sums);
  const int vectors = shape.split > 1 ? int8_join_lanes(shape, call->bias, sums) : shape.vectors;
  rescale_finish(shape.rows, vectors, sums, call->rescale, call->c, first, 0, call->columns);
  return ahead;
}

// One row of a narrow tile would wait for each multiply, so its steps take turns at several sums.
TV_INLINE void int8_lone_row(int vectors, const tv_gemm_call *call, int64_t row, uintptr_t ahead,
                             uintptr_t ahead_step) {
  const int8_shape shape = {1, vectors, 1};
  const uint8_t *a = (const uint8_t *)call->a + tv_row_map_at(call->a_rows, row);
  const int8_t *b = call->b;
  const int64_t b_stride = call->b_stride * INT8_STEP;
  tv_words sums[INT8_CHAINS][INT8_TILE_VECTORS] = {0};
  for (int64_t segment = 0; segment < call->segment_count; segment++) {
    int64_t offset = call->segments[segment];
    const int64_t end = offset + call->segment_length;
    for (; offset + INT8_CHAINS * INT8_STEP <= end; offset += INT8_CHAINS * INT8_STEP) {
      TV_UNROLL
      for (int chain = 0; chain < INT8_CHAINS; chain++) {
        tv_prefetch(ahead);
        int8_step(shape, &a, offset + chain * INT8_STEP, b, sums[chain]);
        ahead += ahead_step;
        b += b_stride;
      }
    }
    for (; offset < end; offset += INT8_STEP, b += b_stride) {
      int8_step(shape, &a, offset, b, sums[0]);
    }
  }
  tv_words totals[INT8_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    totals[v] = tv_words_load((const int32_t *)call->bias + v * INT8_LANES);
    TV_UNROLL
    for (int chain = 0; chain < INT8_CHAINS; chain++) {
      totals[v] += sums[chain][v];
    }
  }
  rescale_finish(1, vectors, totals, call->rescale, call->c, row, 0, call->columns);
}

// Whole tiles, and then lower ones for the rest. A lone row would wait for its weights, so seven rows are
// four and three.
TV_INLINE void int8_tiles(int vectors, int split, const tv_gemm_call *call) {
  const int rows = vectors == 1 ? INT8_TALL_ROWS : INT8_TILE_ROWS;
  const uintptr_t ahead_step = tv_gemm_int8_prefetch_step(call, rows);
  uintptr_t ahead = (uintptr_t)call->next_b;
  int64_t row = 0;
  const bool has_threes = split == 1 && rows == 6;
  for (; row + rows <= call->rows && !(has_threes && call->rows - row == 7); row += rows) {
    ahead = int8_tile((int8_shape){rows, vectors, split}, call, row, ahead, ahead_step);
  }
  if (split == 1 && rows > 4 && row + 4 <= call->rows) {
    ahead = int8_tile((int8_shape){4, vectors, 1}, call, row, ahead, ahead_step);
    row += 4;
  }
  if (has_threes && row + 3 == call->rows) {
    int8_tile((int8_shape){3, vectors, 1}, call, row, ahead, ahead_step);
    return;
  }
  if (split == 1 && row + 2 <= call->rows) {
    ahead = int8_tile((int8_shape){2, vectors, 1}, call, row, ahead, ahead_step);
    row += 2;
  }
  for (; row < call->rows; row++) {
    if (INT8_HAS_MARKS || vectors > 2 || split > 1) {
      ahead = int8_tile((int8_shape){1, vectors, split}, call, row, ahead, ahead_step);
    } else {
      int8_lone_row(vectors, call, row, ahead, ahead_step);
    }
  }
}

// Sizes are spelled out here and above. From an unrolled loop, clang 14 would learn them too late to keep the
// sums in registers.
TV_INLINE void int8_multiply(int split, const tv_gemm_call *call) {
  _Static_assert(
      INT8_TILE_ROWS * INT8_TILE_VECTORS <= RESCALE_TILE && INT8_TILE_VECTORS >= 2 && INT8_TILE_VECTORS <= 4,
      "a size is missing");
  const int vectors = (call->columns * split + INT8_LANES - 1) / INT8_LANES;
  if (vectors == INT8_TILE_VECTORS) {
    int8_tiles(INT8_TILE_VECTORS, split, call);
  } else if (INT8_TILE_VECTORS > 3 && vectors == 3) {
    int8_tiles(3, split, call);
  } else if (INT8_TILE_VECTORS > 2 && vectors == 2) {
    int8_tiles(2, split, call);
  } else {
    int8_tiles(1, split, call);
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

// The piece is a copy, which the stores cannot alias.
TV_INLINE void int8_pack(int64_t step, tv_gemm_piece piece) {
  for (int64_t row = 0; row < piece.rows; row += step) {
    const int8_t *source = (const int8_t *)piece.source + row * piece.row_stride;
    int8_t *target = (int8_t *)piece.target + row * piece.target_stride;
    const bool is_whole = row + step <= piece.rows;
    int64_t column = 0;
    for (; step == INT8_STEP && is_whole && piece.column_stride == 1 &&
           column + INT8_PACKED_COLUMNS <= piece.columns;
         column += INT8_PACKED_COLUMNS) {
      int8_interleave(source + column, piece.row_stride, target + column * step);
    }
    for (; is_whole && piece.row_stride == 1 && column < piece.columns; column++) {
      memcpy(target + column * step, source + column * piece.column_stride, (size_t)step);
    }
    for (; column < piece.target_stride; column++) {
      for (int64_t i = 0; i < step; i++) {
        const bool is_given = column < piece.columns && row + i < piece.rows;
        target[column * step + i] =
            (int8_t)(is_given ? source[i * piece.row_stride + column * piece.column_stride] : 0);
      }
    }
  }
}

// clang-format off
#define INT8_FUNCTIONS(split)                                                                    \
  static void int8_pack_##split(const tv_gemm_piece *piece) {                                    \
    int8_pack((int64_t)INT8_STEP * (split), *piece);                                             \
  }                                                                                              \
  static void int8_multiply_##split(const tv_gemm_call *call) { int8_multiply(split, call); }

#define INT8_KERNEL(split, suffix)                                                               \
  {.name = INT8_NAME suffix, .features = INT8_FEATURES, .a = TV_UINT8, .b = TV_INT8,             \
   .sums = TV_INT32, .layout = TV_GEMM_PANELS, .tile_rows = INT8_TILE_ROWS,                      \
   .lanes = INT8_LANES / (split), .panel_width = INT8_TILE_VECTORS * INT8_LANES / (split),       \
   .widest_panel = INT8_TILE_VECTORS * INT8_LANES / (split), .step = INT8_STEP * (split),        \
   .longest_chain = INT64_MAX, .rate = INT8_RATE, .a_offset = INT8_A_OFFSET,                     \
   .mark = INT8_MARK, .depthwise = &depthwise_kernel,                                            \
   .pack_b = int8_pack_##split, .multiply = int8_multiply_##split}

INT8_FUNCTIONS(1)
INT8_FUNCTIONS(2)
INT8_FUNCTIONS(4)
#if TV_VEC_WIDTH > 4
INT8_FUNCTIONS(INT8_LANES)
#endif

static const tv_gemm_kernel int8_kernels[] = {
    INT8_KERNEL(1, ""),
    INT8_KERNEL(2, ", split-K"),
    INT8_KERNEL(4, ", split-K"),
#if TV_VEC_WIDTH > 4
    INT8_KERNEL(INT8_LANES, ", split-K"),
#endif
};
// clang-format on

const tv_gemm_family INT8_FAMILY = {int8_kernels, sizeof int8_kernels / sizeof *int8_kernels};
