// The packers of the kernels in gemm_body.h: from float32 with any strides to panels of each type.
#pragma once

#include "base/checked.h"
#include "cpu/micro/gemm.h"
#include "cpu/micro/narrow_body.h"

enum { GEMM_NARROWED_ROWS = 64 };  // of B, packed as float32 on the stack before they are narrowed

// For a source whose columns are dense: up to a square of it, through the registers.
static void gemm_pack_square(const float *source, int64_t column_stride, int64_t rows, int64_t columns,
                             float *target, int64_t target_stride) {
  tv_vec square[TV_VEC_WIDTH];
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    square[i] = i < columns ? tv_vec_load_up_to(source + i * column_stride, rows) : tv_vec_zero();
  }
  tv_vec_transpose(square);
  TV_UNROLL
  for (int i = 0; i < TV_VEC_WIDTH; i++) {
    if (i < rows) {
      tv_vec_store(target + i * target_stride, square[i]);
    }
  }
}

static void gemm_pack(const tv_gemm_piece *given) {
  const tv_gemm_piece piece = *given;  // A copy, which the stores cannot alias.
  const float *source = piece.source;
  float *target = piece.target;
  if (piece.column_stride == 1) {
    for (int64_t row = 0; row < piece.rows; row++) {
      for (int64_t i = 0; i < piece.columns; i += TV_VEC_WIDTH) {
        tv_vec_store(target + row * piece.target_stride + i,
                     tv_vec_load_up_to(source + row * piece.row_stride + i, piece.columns - i));
      }
    }
  } else if (piece.row_stride == 1) {
    for (int64_t i = 0; i < piece.columns; i += TV_VEC_WIDTH) {
      for (int64_t row = 0; row < piece.rows; row += TV_VEC_WIDTH) {
        gemm_pack_square(source + i * piece.column_stride + row, piece.column_stride, piece.rows - row,
                         piece.columns - i, target + row * piece.target_stride + i, piece.target_stride);
      }
    }
  } else {
    const int64_t padded = (piece.columns + TV_VEC_WIDTH - 1) / TV_VEC_WIDTH * TV_VEC_WIDTH;
    for (int64_t row = 0; row < piece.rows; row++) {
      for (int64_t i = 0; i < padded; i++) {
        target[row * piece.target_stride + i] =
            i < piece.columns ? source[row * piece.row_stride + i * piece.column_stride] : 0;
      }
    }
  }
}

// The next rows of a piece, from `row` on, as dense float32. Returns their number.
static int64_t gemm_pack_on_stack(const tv_gemm_piece *piece, int64_t row, float *rows) {
  tv_gemm_piece some = *piece;
  some.source = (const float *)piece->source + row * piece->row_stride;
  some.rows = tv_min(piece->rows - row, GEMM_NARROWED_ROWS);
  some.target = rows;
  gemm_pack(&some);
  return some.rows;
}

// These three fill whole rows of a panel.
static void gemm_pack_narrow(tv_dtype dtype, const tv_gemm_piece *piece) {
  float rows[GEMM_NARROWED_ROWS * TV_GEMM_MAX_COLUMNS];
  for (int64_t row = 0; row < piece->rows; row += GEMM_NARROWED_ROWS) {
    const int64_t count = gemm_pack_on_stack(piece, row, rows) * piece->target_stride;
    narrow_narrow(dtype, rows, (uint16_t *)piece->target + row * piece->target_stride, count);
  }
}

static void gemm_pack_float16(const tv_gemm_piece *piece) {
  gemm_pack_narrow(TV_FLOAT16, piece);
}

static void gemm_pack_bfloat16(const tv_gemm_piece *piece) {
  gemm_pack_narrow(TV_BFLOAT16, piece);
}

#if TV_VEC_BFLOAT16_PAIRS
static void gemm_pack_pairs(const tv_gemm_piece *piece) {
  const int64_t width = piece->target_stride;
  float rows[GEMM_NARROWED_ROWS * TV_GEMM_MAX_COLUMNS];
  uint16_t *target = piece->target;
  for (int64_t first = 0; first < piece->rows; first += GEMM_NARROWED_ROWS) {
    const int64_t count = gemm_pack_on_stack(piece, first, rows);
    for (int64_t row = 0; row < count; row += 2) {
      uint16_t halves[2 * TV_GEMM_MAX_COLUMNS] = {0};
      narrow_narrow(TV_BFLOAT16, rows + row * width, halves, tv_min(count - row, 2) * width);
      for (int64_t i = 0; i < width; i++) {
        *target++ = halves[i];
        *target++ = halves[width + i];
      }
    }
  }
}
#endif
