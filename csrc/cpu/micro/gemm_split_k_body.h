// The part of gemm.h for a folded B.
//
// Each step broadcasts a run of `fold` floats from a row of A, so a column has that many lanes, each of which
// sums its own share of the depth. Neighbouring lanes are added at the end, for a block of rows at once. That
// leaves the block dense, so an activation works on whole vectors even if there is one column.
#pragma once

#include "base/checked.h"
#include "cpu/micro/activation_body.h"
#include "cpu/micro/gemm.h"

enum {
  FOLDED_BLOCK_ROWS = 48,
  FOLDED_ROWS = 6,
  FOLDED_WIDE_ROWS = 4,
  FOLDED_VECTORS = TV_VEC_REGISTERS / 8 + 1
};

// What the blocks of one call share.
typedef struct folded_state {
  const tv_gemm_panel *panel;
  uintptr_t prefetch;
  uintptr_t prefetch_step;
  float start[FOLDED_VECTORS * TV_VEC_WIDTH];  // the bias, in each column's first lane
} folded_state;

// Writes whole tiles and whole vectors, in order, so that each row covers what the one before wrote too much.
TV_INLINE void folded_tiles(folded_state *state, int64_t first_row, int64_t end_row, float *target,
                            int vectors, int fold) {
  if (vectors > FOLDED_VECTORS || fold > TV_VEC_WIDTH) {
    return;
  }
  const tv_gemm_panel *panel = state->panel;
  const int rows = vectors == FOLDED_VECTORS ? FOLDED_WIDE_ROWS : FOLDED_ROWS;
  const int64_t lanes = (int64_t)panel->columns * fold;
  for (int64_t row = first_row; row < end_row; row += rows) {
    tv_vec sums[FOLDED_ROWS][FOLDED_VECTORS];
    const float *a[FOLDED_ROWS];
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      a[r] = panel->a + tv_row_map_at(panel->a_rows, tv_min(row + r, end_row - 1));
      TV_UNROLL
      for (int64_t v = 0; v < vectors; v++) {
        sums[r][v] = tv_vec_load(state->start + v * TV_VEC_WIDTH);
      }
    }
    const float *b = panel->b;
    uintptr_t prefetch = state->prefetch;
    for (int64_t segment = 0; segment < panel->segment_count; segment++) {
      int64_t k = panel->segments[segment];
      const int64_t end = k + panel->segment_length;
      do {
        tv_prefetch(prefetch);
        prefetch += state->prefetch_step;
        tv_vec weights[FOLDED_VECTORS];
        TV_UNROLL
        for (int v = 0; v < vectors; v++, b += TV_VEC_WIDTH) {
          weights[v] = tv_vec_keep(tv_vec_load(b));
        }
        TV_UNROLL
        for (int r = 0; r < rows; r++) {
          const tv_vec run = tv_vec_broadcast_run(a[r] + k, fold);
          TV_UNROLL
          for (int v = 0; v < vectors; v++) {
            sums[r][v] = tv_vec_fma(run, weights[v], sums[r][v]);
          }
        }
        k += fold;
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

#define FOLDED_TILES(vectors, fold)                                                                 \
  static void folded_##vectors##_by_##fold(folded_state *state, int64_t first_row, int64_t end_row, \
                                           float *target) {                                         \
    folded_tiles(state, first_row, end_row, target, vectors, fold);                                 \
  }
#define FOLDED_NAME(vectors, fold) folded_##vectors##_by_##fold,
#define FOLDED_EACH_WIDTH(X, fold) X(1, fold) X(2, fold) X(3, fold) X(4, fold) X(5, fold)

FOLDED_EACH_WIDTH(FOLDED_TILES, 2)
FOLDED_EACH_WIDTH(FOLDED_TILES, 4)
FOLDED_EACH_WIDTH(FOLDED_TILES, 8)

typedef void folded_function(folded_state *state, int64_t first_row, int64_t end_row, float *target);

static folded_function *const folded_by_size[][5] = {{FOLDED_EACH_WIDTH(FOLDED_NAME, 2)},
                                                     {FOLDED_EACH_WIDTH(FOLDED_NAME, 4)},
                                                     {FOLDED_EACH_WIDTH(FOLDED_NAME, 8)}};

static void folded_add_lanes(float *sums, int64_t count, int fold) {
  for (; fold > 1; fold /= 2) {
    for (int64_t i = 0; i < count * fold / 2; i += TV_VEC_WIDTH) {
      tv_vec_store(sums + i, tv_vec_add_neighbours(tv_vec_load(sums + 2 * i),
                                                   tv_vec_load(sums + 2 * i + TV_VEC_WIDTH)));
    }
  }
}

TV_INLINE void folded_copy(const float *sums, const float *residual, float *c, int64_t count, float low,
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
static bool folded_is_dense(tv_row_map map, int64_t first_row, int64_t end_row, int64_t columns) {
  return tv_row_map_at(map, end_row - 1) - tv_row_map_at(map, first_row) ==
         (end_row - 1 - first_row) * columns;
}

static void folded_store(const tv_gemm_panel *panel, const float *sums, int64_t first_row, int64_t end_row,
                         float low, float high) {
  const bool dense =
      folded_is_dense(panel->c_rows, first_row, end_row, panel->columns) &&
      (panel->residual == NULL || folded_is_dense(panel->residual_rows, first_row, end_row, panel->columns));
  const int64_t step = dense ? end_row - first_row : 1;
  const int64_t count = step * panel->columns;
  for (int64_t row = first_row; row < end_row; row += step, sums += count) {
    const float *residual =
        panel->residual != NULL ? panel->residual + tv_row_map_at(panel->residual_rows, row) : NULL;
    folded_copy(sums, residual, panel->c + tv_row_map_at(panel->c_rows, row), count, low, high);
  }
}

static void folded_multiply(const tv_gemm_panel *panel) {
  const int fold = panel->fold;
  folded_function *const run = folded_by_size[fold / 4][(panel->columns * fold - 1) / TV_VEC_WIDTH];
  folded_state state = {.panel = panel, .prefetch = (uintptr_t)panel->next_b};
  const int64_t tiles = tv_divide_up(panel->end_row - panel->first_row, FOLDED_ROWS);
  state.prefetch_step =
      tv_gemm_prefetch_step(panel, tiles * panel->segment_count * panel->segment_length / fold);
  for (ptrdiff_t column = 0; column < panel->columns && panel->bias != NULL; column++) {
    state.start[column * fold] = panel->bias[column];
  }
  float low = -INFINITY;
  float high = INFINITY;
  const bool activates = panel->finish != NULL && !tv_finish_as_clamp(panel->finish, &low, &high);
  _Alignas(sizeof(tv_vec)) float sums[(FOLDED_BLOCK_ROWS + 2) * FOLDED_VECTORS * TV_VEC_WIDTH];
  for (int64_t row = panel->first_row; row < panel->end_row; row += FOLDED_BLOCK_ROWS) {
    const int64_t end = tv_min(row + FOLDED_BLOCK_ROWS, panel->end_row);
    run(&state, row, end, sums);
    folded_add_lanes(sums, (end - row) * panel->columns, fold);
    if (activates && panel->residual == NULL) {
      activation_finish(panel->finish, sums, 1, (end - row) * panel->columns, 0);
    }
    folded_store(panel, sums, row, end, low, high);
    if (activates && panel->residual != NULL) {
      activation_run(panel->finish,
                     &(activation_block){panel->c, panel->c, panel->c_rows, row, end, panel->columns});
    }
  }
}
