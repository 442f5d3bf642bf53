// The part of gemm_body.h for a depth that is split among lanes.
//
// Each step broadcasts a run of `split_k` floats from a row of A, so a column has that many lanes, each of
// which sums its own share of the depth. Neighbouring lanes are added at the end, for a block of rows at
// once. That leaves the block dense, so an activation works on whole vectors even if there is one column.
#pragma once

#include "base/checked.h"
#include "cpu/micro/activation_body.h"
#include "cpu/micro/gemm.h"

enum {
  SPLIT_K_BLOCK_ROWS = 48,
  SPLIT_K_ROWS = 6,
  SPLIT_K_WIDE_ROWS = 4,
  SPLIT_K_VECTORS = TV_VEC_REGISTERS / 8 + 1
};

// What the blocks of one call share.
typedef struct split_k_state {
  const tv_gemm_call *call;
  uintptr_t prefetch;
  uintptr_t prefetch_step;
  float start[SPLIT_K_VECTORS * TV_VEC_WIDTH];  // the bias, in each column's first lane
} split_k_state;

// Writes whole tiles and whole vectors, in order, so that each row covers what the one before wrote too much.
TV_INLINE void split_k_tiles(split_k_state *state, int64_t first_row, int64_t end_row, float *target,
                             int vectors, int split_k) {
  if (vectors > SPLIT_K_VECTORS || split_k > TV_VEC_WIDTH) {
    return;
  }
  const tv_gemm_call *call = state->call;
  const int rows = vectors == SPLIT_K_VECTORS ? SPLIT_K_WIDE_ROWS : SPLIT_K_ROWS;
  const int64_t lanes = (int64_t)call->columns * split_k;
  for (int64_t row = first_row; row < end_row; row += rows) {
    tv_vec sums[SPLIT_K_ROWS][SPLIT_K_VECTORS];
    const float *a[SPLIT_K_ROWS];
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      a[r] = (const float *)call->a + tv_row_map_at(call->a_rows, tv_min(row + r, end_row - 1));
      TV_UNROLL
      for (int64_t v = 0; v < vectors; v++) {
        sums[r][v] = tv_vec_load(state->start + v * TV_VEC_WIDTH);
      }
    }
    const float *b = call->b;
    uintptr_t prefetch = state->prefetch;
    for (int64_t segment = 0; segment < call->segment_count; segment++) {
      int64_t k = call->segments[segment];
      const int64_t end = k + call->segment_length;
      do {
        tv_prefetch(prefetch);
        prefetch += state->prefetch_step;
        tv_vec weights[SPLIT_K_VECTORS];
        TV_UNROLL
        for (int v = 0; v < vectors; v++, b += TV_VEC_WIDTH) {
          weights[v] = tv_vec_keep(tv_vec_load(b));
        }
        TV_UNROLL
        for (int r = 0; r < rows; r++) {
          const tv_vec run = tv_vec_broadcast_run(a[r] + k, split_k);
          TV_UNROLL
          for (int v = 0; v < vectors; v++) {
            sums[r][v] = tv_vec_fma(run, weights[v], sums[r][v]);
          }
        }
        k += split_k;
      } while (k != end);
    }
    state->prefetch = prefetch;
    TV_UNROLL
    for (int r = 0; r < rows; r++, target += lanes) {
      TV_UNROLL
      for (int64_t v = 0; v < vectors; v++) {
        tv_vec_store(target + v * TV_VEC_WIDTH, sums[r][v]);
      }
    }
  }
}

#define SPLIT_K_TILES(vectors, split_k)                                                                  \
  static void split_k_##vectors##_by_##split_k(split_k_state *state, int64_t first_row, int64_t end_row, \
                                               float *target) {                                          \
    split_k_tiles(state, first_row, end_row, target, vectors, split_k);                                  \
  }
#define SPLIT_K_NAME(vectors, split_k) split_k_##vectors##_by_##split_k,
#define SPLIT_K_EACH_WIDTH(X, split_k) X(1, split_k) X(2, split_k) X(3, split_k) X(4, split_k) X(5, split_k)

SPLIT_K_EACH_WIDTH(SPLIT_K_TILES, 2)
SPLIT_K_EACH_WIDTH(SPLIT_K_TILES, 4)
SPLIT_K_EACH_WIDTH(SPLIT_K_TILES, 8)

typedef void split_k_function(split_k_state *state, int64_t first_row, int64_t end_row, float *target);

static split_k_function *const split_k_by_size[][5] = {{SPLIT_K_EACH_WIDTH(SPLIT_K_NAME, 2)},
                                                       {SPLIT_K_EACH_WIDTH(SPLIT_K_NAME, 4)},
                                                       {SPLIT_K_EACH_WIDTH(SPLIT_K_NAME, 8)}};

static void split_k_add_lanes(float *sums, int64_t count, int split_k) {
  for (; split_k > 1; split_k /= 2) {
    for (int64_t i = 0; i < count * split_k / 2; i += TV_VEC_WIDTH) {
      tv_vec_store(sums + i, tv_vec_add_neighbours(tv_vec_load(sums + 2 * i),
                                                   tv_vec_load(sums + 2 * i + TV_VEC_WIDTH)));
    }
  }
}

TV_INLINE void split_k_copy(const float *sums, const float *residual, float *c, int64_t count, float low,
                            float high) {
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    tv_vec value = tv_vec_load(sums + i);
    if (residual != NULL) {
      value = tv_vec_add(value, tv_vec_load_up_to(residual + i, count - i));
    }
    tv_vec_store_up_to(c + i, tv_vec_clamp(value, tv_vec_broadcast(low), tv_vec_broadcast(high)), count - i);
  }
}

// Whether these rows follow each other without a gap. Offsets rise, so the first and the last tell.
static bool split_k_is_dense(tv_row_map map, int64_t first_row, int64_t end_row, int64_t columns) {
  return tv_row_map_at(map, end_row - 1) - tv_row_map_at(map, first_row) ==
         (end_row - 1 - first_row) * columns;
}

static void split_k_store(const tv_gemm_call *call, const float *sums, int64_t first_row, int64_t end_row,
                          float low, float high) {
  const bool dense =
      split_k_is_dense(call->c_rows, first_row, end_row, call->columns) &&
      (call->residual == NULL || split_k_is_dense(call->residual_rows, first_row, end_row, call->columns));
  const int64_t step = dense ? end_row - first_row : 1;
  const int64_t count = step * call->columns;
  for (int64_t row = first_row; row < end_row; row += step, sums += count) {
    const float *residual =
        call->residual != NULL ? call->residual + tv_row_map_at(call->residual_rows, row) : NULL;
    split_k_copy(sums, residual, (float *)call->c + tv_row_map_at(call->c_rows, row), count, low, high);
  }
}

static void split_k_multiply(const tv_gemm_call *call) {
  const int split_k = call->split_k;
  split_k_function *const run = split_k_by_size[split_k / 4][(call->columns * split_k - 1) / TV_VEC_WIDTH];
  split_k_state state = {.call = call, .prefetch = (uintptr_t)call->next_b};
  const int64_t tiles = tv_divide_up(call->rows, SPLIT_K_ROWS);
  state.prefetch_step =
      tv_gemm_prefetch_step(call, tiles * call->segment_count * call->segment_length / split_k);
  for (ptrdiff_t column = 0; column < call->columns && call->bias != NULL; column++) {
    state.start[column * split_k] = ((const float *)call->bias)[column];
  }
  float low = -INFINITY;
  float high = INFINITY;
  const bool activates = call->epilogue != NULL && !tv_epilogue_as_clamp(call->epilogue, &low, &high);
  _Alignas(sizeof(tv_vec)) float sums[(SPLIT_K_BLOCK_ROWS + 2) * SPLIT_K_VECTORS * TV_VEC_WIDTH];
  for (int64_t row = 0; row < call->rows; row += SPLIT_K_BLOCK_ROWS) {
    const int64_t end = tv_min(row + SPLIT_K_BLOCK_ROWS, call->rows);
    run(&state, row, end, sums);
    split_k_add_lanes(sums, (end - row) * call->columns, split_k);
    if (activates && call->residual == NULL) {
      activation_epilogue(call->epilogue, sums, 1, (end - row) * call->columns, 0);
    }
    split_k_store(call, sums, row, end, low, high);
    if (activates && call->residual != NULL) {
      activation_run(call->epilogue,
                     &(activation_block){call->c, call->c, call->c_rows, row, end, call->columns});
    }
  }
}
