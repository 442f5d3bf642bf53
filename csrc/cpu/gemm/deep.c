// Products too deep for one chain of multiply-adds. A tile of results is summed over a block of the depth at
// a time, from zero, and the blocks are added in float64. Blocks start at fixed steps, so the results do not
// depend on how a product is cut into parts.
#include "base/memory.h"
#include "cpu/gemm/gemm.h"
#include "cpu/micro/sum.h"

enum {
  BLOCK_STEPS = 2 * TV_SUM_BLOCK,  // enough multiplies to pay for adding their sums
  TILE_ROWS = 2 * TV_GEMM_ROW_UNIT,
  TILE_SUMS = TILE_ROWS * TV_GEMM_MAX_COLUMNS,
  BUNDLE = 16,  // the compiler makes vectors of a loop of this fixed length
};

_Static_assert(TILE_SUMS % BUNDLE == 0, "a tile's last bundle may be added whole");

typedef struct tile {
  tv_span rows;
  tv_span columns;
  _Alignas(TV_ALIGNMENT) float sums[TILE_SUMS];
  double totals[TILE_SUMS];
} tile;

// A block is some whole segments, or a piece of a long one.
static int64_t end_of_block(const tv_gemm *gemm, int64_t step) {
  const int64_t length = gemm->segments != NULL ? gemm->depth / gemm->segment_count : gemm->depth;
  return length <= BLOCK_STEPS ? tv_min(step + BLOCK_STEPS / length * length, gemm->depth)
                               : tv_min(step + BLOCK_STEPS, (step / length + 1) * length);
}

static void sum_tile(const tv_micro *micro, const tv_gemm *gemm, tile *work, tv_pace *pace) {
  const int64_t rows = work->rows.end - work->rows.first;
  const int64_t width = work->columns.end - work->columns.first;
  const int64_t count = tv_round_up(rows * width, BUNDLE);
  const bool listed = gemm->a_rows.offsets != NULL;
  const tv_gemm bare = {
      .rows = rows,
      .columns = gemm->columns,
      .depth = gemm->depth,
      .a = gemm->a + (listed ? 0 : work->rows.first * gemm->a_rows.stride),
      .a_rows = {gemm->a_rows.stride, listed ? gemm->a_rows.offsets + work->rows.first : NULL},
      .segments = gemm->segments,
      .segment_count = gemm->segment_count,
      .format = gemm->format,
      .split_k = gemm->split_k,
      .b = gemm->b,
      .b_stride = gemm->b_stride,
      .c = work->sums,
      .c_rows = {width, NULL}};
  for (int64_t i = 0; i < count; i++) {
    work->sums[i] = 0;
    work->totals[i] = 0;
  }
  for (tv_span steps = {0, 0}; steps.end < gemm->depth && !tv_pace_stops(pace, count * BUNDLE);) {
    steps = (tv_span){steps.end, end_of_block(gemm, steps.end)};
    tv_gemm_run_steps(micro, &bare, work->columns, steps);
    for (int64_t first = 0; first < count; first += BUNDLE) {
      for (int64_t i = 0; i < BUNDLE; i++) {
        work->totals[first + i] += work->sums[first + i];
      }
    }
  }
}

static void store_row(const tv_micro *micro, const tv_gemm *gemm, tile *work, int64_t row) {
  const bool narrow = tv_is_narrow(gemm->c_dtype);
  const bool adds_floats = gemm->residual != NULL && (!narrow || gemm->wide_residual);
  const int64_t first = work->columns.first;
  const int64_t width = work->columns.end - first;
  const double *totals = work->totals + (row - work->rows.first) * width;
  float *y =
      narrow ? work->sums : gemm->c + tv_row_map_at(gemm->c_rows, row) + (first - gemm->c_first_column);
  for (int64_t i = 0; i < width; i++) {
    const double start = gemm->accumulate ? y[i] : gemm->bias != NULL ? gemm->bias[first + i] : 0;
    const double residual =
        adds_floats ? gemm->residual[tv_row_map_at(gemm->residual_rows, row) + first + i] : 0;
    y[i] = (float)(start + totals[i] + residual);
  }
  const tv_epilogue *epilogue =
      gemm->epilogue != NULL && !tv_epilogue_is_none(gemm->epilogue) ? gemm->epilogue : NULL;
  if (narrow) {
    micro->narrow->deliver(&(tv_narrow_block){
        .dtype = gemm->c_dtype,
        .sums = y,
        .sum_stride = width,
        .first_row = row,
        .end_row = row + 1,
        .columns = width,
        .y = (uint16_t *)gemm->c + (first - gemm->c_first_column),
        .y_rows = gemm->c_rows,
        .residual = gemm->residual != NULL && !adds_floats ? (const uint16_t *)gemm->residual + first : NULL,
        .residual_rows = gemm->residual_rows,
        .epilogue = epilogue,
    });
  } else if (epilogue != NULL) {
    micro->activation->epilogue(epilogue, y, 1, width, width);
  }
}

void tv_gemm_run_deep(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span columns) {
  // As wide as a single row streams, if the rows leave room. A tile ends where a panel does.
  const int64_t widest = tv_min(TILE_SUMS / tv_min(rows.end - rows.first, TILE_ROWS),
                                tv_max(TV_GEMM_STREAMS * tv_gemm_panel_width(micro), TV_GEMM_MAX_COLUMNS));
  tv_pace pace = {.team = gemm->team};
  tile work = {0};
  for (int64_t column = columns.first, end = 0; column < columns.end; column = end) {
    end = column + widest < columns.end ? tv_gemm_panel_around(micro, gemm->columns, column + widest).first
                                        : columns.end;
    work.columns = (tv_span){column, end};
    for (int64_t first = rows.first; first < rows.end && !tv_pace_stops(&pace, 0); first += TILE_ROWS) {
      work.rows = (tv_span){first, tv_min(first + TILE_ROWS, rows.end)};
      sum_tile(micro, gemm, &work, &pace);
      for (int64_t row = first; row < work.rows.end; row++) {
        store_row(micro, gemm, &work, row);
      }
    }
  }
}
