// The steps of gemm_body.h for an A that is transposed. A tile's rows then lie side by side, so one pointer
// serves them all.
#pragma once

#include "cpu/micro/gemm_body.h"

typedef struct transposed_state {
  tv_gemm_call call;  // These two are copies, which the stores cannot alias.
  tv_gemm_transposed extra;
  int64_t fetched[TV_GEMM_UPCOMING];  // bytes of each row
} transposed_state;

typedef struct transposed_prefetch {
  uintptr_t address;
  uintptr_t step;
} transposed_prefetch;

// A tile fetches one cache line of each row of an upcoming matrix, while any is left.
TV_INLINE transposed_prefetch transposed_take_lines(transposed_state *state) {
  TV_UNROLL
  for (int index = 0; index < TV_GEMM_UPCOMING; index++) {
    const tv_gemm_upcoming_rows *rows = &state->extra.upcoming[index];
    if (state->fetched[index] < rows->bytes) {
      const uintptr_t address = (uintptr_t)rows->data + (uintptr_t)state->fetched[index];
      state->fetched[index] += GEMM_LINE_BYTES;
      return (transposed_prefetch){address, (uintptr_t)rows->stride_bytes};
    }
  }
  return (transposed_prefetch){(uintptr_t)state->call.b, 0};
}

TV_INLINE void transposed_tile(transposed_state *state, int64_t row, int rows, int vectors,
                               gemm_format format) {
  const tv_gemm_call *call = &state->call;
  const int64_t lane_bytes = gemm_lane_bytes(format);
  gemm_sums sums;
  gemm_start(&(tv_gemm_call){0}, sums, row, rows, vectors, TV_VEC_WIDTH);
  transposed_prefetch prefetch = transposed_take_lines(state);
  const char *first = (const char *)call->a + row * lane_bytes;
  const char *b = call->b;
  const char *const end = b + call->segment_length / gemm_step_depth(format) * call->b_stride * lane_bytes;
  do {
    tv_prefetch(prefetch.address);
    prefetch.address += prefetch.step;
    const char *a[GEMM_MAX_ROWS];
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      a[r] = first + r * lane_bytes;
    }
    gemm_step(sums, a, 0, b, rows, vectors, format);
    first += state->extra.a_stride * lane_bytes;
    b += call->b_stride * lane_bytes;
  } while (b != end);

  float *const c = (float *)call->c + row * call->c_rows.stride;
  if (state->extra.c_scales != NULL) {
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      const tv_vec scales = tv_vec_load(state->extra.c_scales + v * TV_VEC_WIDTH);
      TV_UNROLL
      for (int r = 0; r < rows; r++) {
        sums[r][v] =
            tv_vec_fma(tv_vec_load(c + r * call->c_rows.stride + v * TV_VEC_WIDTH), scales, sums[r][v]);
      }
    }
  }
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      tv_vec_store(c + r * call->c_rows.stride + v * TV_VEC_WIDTH, sums[r][v]);
    }
  }
}

// No tile is higher than the one before it.
TV_INLINE void transposed_tiles(transposed_state *state, int vectors, gemm_format format) {
  const int height = gemm_height(vectors, true);
  int64_t row = 0;
  TV_UNROLL
  for (int rows = height; rows > 0; rows--) {
    for (; gemm_next_height(state->call.rows - row, height) == rows; row += rows) {
      transposed_tile(state, row, rows, vectors, format);
    }
  }
}

TV_INLINE void transposed_multiply_as(const tv_gemm_call *call, const tv_gemm_transposed *extra,
                                      gemm_format format) {
  transposed_state state = {*call, *extra, {0}};
  TV_UNROLL
  for (int vectors = 1; vectors <= GEMM_TALL_VECTORS; vectors++) {
    if (vectors * TV_VEC_WIDTH == state.call.columns) {
      transposed_tiles(&state, vectors, format);
    }
  }
}

static void transposed_multiply_floats(const tv_gemm_call *call, const tv_gemm_transposed *extra) {
  transposed_multiply_as(call, extra, GEMM_FLOAT32);
}

#if TV_VEC_BFLOAT16_PAIRS
static void transposed_multiply_pairs(const tv_gemm_call *call, const tv_gemm_transposed *extra) {
  transposed_multiply_as(call, extra, GEMM_PAIRS);
}
#endif
