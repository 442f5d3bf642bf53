// The body of narrow.h.
#pragma once

#include <string.h>

#include "base/cpu.h"
#include "cpu/micro/activation_body.h"
#include "cpu/micro/narrow.h"

// Fewer than a vector's worth, in pieces of constant size, which need no call.
TV_INLINE void narrow_copy_few(uint16_t *target, const uint16_t *source, int64_t count) {
  TV_UNROLL
  for (int piece = TV_VEC_WIDTH / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      memcpy(target, source, (size_t)piece * sizeof *source);
      target += piece;
      source += piece;
    }
  }
}

TV_INLINE tv_vec narrow_load(tv_dtype dtype, const uint16_t *source, int64_t count) {
  if (TV_LIKELY(count >= TV_VEC_WIDTH)) {
    return dtype == TV_FLOAT16 ? tv_vec_load_float16(source) : tv_vec_load_bfloat16(source);
  }
  uint16_t rest[TV_VEC_WIDTH] = {0};
  narrow_copy_few(rest, source, count);
  return dtype == TV_FLOAT16 ? tv_vec_load_float16(rest) : tv_vec_load_bfloat16(rest);
}

static bool narrow_is_native(tv_dtype dtype) {
  return TV_VEC_BFLOAT16_PAIRS && dtype == TV_BFLOAT16 && tv_cpu_has(TV_CPU_AVX512_BF16);
}

TV_INLINE void narrow_store(tv_dtype dtype, bool native, uint16_t *target, tv_vec x, int64_t count) {
  uint16_t rest[TV_VEC_WIDTH];
  uint16_t *place = TV_LIKELY(count >= TV_VEC_WIDTH) ? target : rest;
  if (dtype == TV_FLOAT16) {
    tv_vec_store_float16(place, x);
  } else if (TV_VEC_BFLOAT16_PAIRS && native) {
    tv_vec_store_bfloat16_natively(place, x);
  } else {
    tv_vec_store_bfloat16(place, x);
  }
  if (count < TV_VEC_WIDTH) {
    narrow_copy_few(target, rest, count);
  }
}

static void narrow_widen(tv_dtype dtype, const void *source, float *target, int64_t count) {
  int64_t i = 0;
  for (; i + TV_VEC_WIDTH <= count; i += TV_VEC_WIDTH) {
    tv_vec_store(target + i, narrow_load(dtype, (const uint16_t *)source + i, TV_VEC_WIDTH));
  }
  if (i < count) {
    tv_vec_store_up_to(target + i, narrow_load(dtype, (const uint16_t *)source + i, count - i), count - i);
  }
}

static void narrow_round(tv_dtype dtype, bool native, const float *source, void *target, int64_t count) {
  int64_t i = 0;
  for (; i + TV_VEC_WIDTH <= count; i += TV_VEC_WIDTH) {
    narrow_store(dtype, native, (uint16_t *)target + i, tv_vec_load(source + i), TV_VEC_WIDTH);
  }
  if (i < count) {
    narrow_store(dtype, native, (uint16_t *)target + i, tv_vec_load_up_to(source + i, count - i), count - i);
  }
}

static void narrow_narrow(tv_dtype dtype, const float *source, void *target, int64_t count) {
  narrow_round(dtype, false, source, target, count);
}

typedef struct narrow_row {
  tv_dtype dtype;
  bool native;
  const float *sums;
  const uint16_t *residual;
  uint16_t *y;
  float low;
  float high;
} narrow_row;

TV_INLINE void narrow_vector(narrow_row row, int64_t i, int64_t lanes) {
  tv_vec value = tv_vec_load_up_to(row.sums + i, lanes);
  if (row.residual != NULL) {
    value = tv_vec_add(value, narrow_load(row.dtype, row.residual + i, lanes));
  }
  value = tv_vec_clamp(value, tv_vec_broadcast(row.low), tv_vec_broadcast(row.high));
  narrow_store(row.dtype, row.native, row.y + i, value, lanes);
}

TV_INLINE void narrow_rows(tv_narrow_block block, tv_dtype dtype, bool native, float low, float high) {
  narrow_row row = {.dtype = dtype, .native = native, .sums = block.sums, .low = low, .high = high};
  for (int64_t index = block.first_row; index < block.end_row; index++, row.sums += block.sum_stride) {
    row.y = block.y + tv_row_map_at(block.y_rows, index);
    row.residual = block.residual != NULL ? block.residual + tv_row_map_at(block.residual_rows, index) : NULL;
    int64_t i = 0;
    for (; i + TV_VEC_WIDTH <= block.columns; i += TV_VEC_WIDTH) {
      narrow_vector(row, i, TV_VEC_WIDTH);
    }
    if (i < block.columns) {
      narrow_vector(row, i, (block.columns - i) & (TV_VEC_WIDTH - 1));
    }
  }
}

static void narrow_add_residual(const tv_narrow_block *block) {
  for (int64_t row = block->first_row; row < block->end_row; row++) {
    float *sums = block->sums + (row - block->first_row) * block->sum_stride;
    const uint16_t *residual = block->residual + tv_row_map_at(block->residual_rows, row);
    for (int64_t i = 0; i < block->columns; i += TV_VEC_WIDTH) {
      const int64_t left = block->columns - i;
      const tv_vec addend = narrow_load(block->dtype, residual + i, left);
      tv_vec_store_up_to(sums + i, tv_vec_add(tv_vec_load_up_to(sums + i, left), addend), left);
    }
  }
}

static bool narrow_is_dense(const tv_narrow_block *block, tv_row_map map) {
  bool dense = map.offsets != NULL || map.stride == block->columns;
  for (int64_t row = block->first_row + 1; map.offsets != NULL && row < block->end_row; row++) {
    dense &= map.offsets[row] - map.offsets[row - 1] == block->columns;
  }
  return dense;
}

// Rows without gaps are one long row, which has only one partial vector.
static tv_narrow_block narrow_join_rows(tv_narrow_block block) {
  if (block.sum_stride == block.columns && narrow_is_dense(&block, block.y_rows) &&
      (block.residual == NULL || narrow_is_dense(&block, block.residual_rows))) {
    block.y += tv_row_map_at(block.y_rows, block.first_row);
    block.residual =
        block.residual != NULL ? block.residual + tv_row_map_at(block.residual_rows, block.first_row) : NULL;
    block.y_rows = block.residual_rows = (tv_row_map){0, NULL};
    block.columns *= block.end_row - block.first_row;
    block.first_row = 0;
    block.end_row = 1;
  }
  return block;
}

static void narrow_deliver(const tv_narrow_block *given) {
  tv_narrow_block block = narrow_join_rows(*given);
  const int64_t rows = block.end_row - block.first_row;
  float low = -INFINITY;
  float high = INFINITY;
  if (block.epilogue != NULL && !tv_epilogue_as_clamp(block.epilogue, &low, &high)) {
    if (block.residual != NULL) {
      narrow_add_residual(&block);
      block.residual = NULL;
    }
    activation_epilogue(block.epilogue, block.sums, rows, block.columns, block.sum_stride);
  }
  if (narrow_is_native(block.dtype)) {
    narrow_rows(block, TV_BFLOAT16, true, low, high);
  } else if (block.dtype == TV_FLOAT16) {
    narrow_rows(block, TV_FLOAT16, false, low, high);
  } else {
    narrow_rows(block, TV_BFLOAT16, false, low, high);
  }
}

static const tv_micro_narrow narrow_table = {
    .widen = narrow_widen, .narrow = narrow_narrow, .deliver = narrow_deliver};
