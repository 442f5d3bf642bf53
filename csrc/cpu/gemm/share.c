// Shares a product among threads.
#include "cpu/gemm/gemm.h"

enum {
  TASKS_PER_THREAD = 4,             // so that a thread that is held up can be helped
  MIN_TASK_MULTIPLIES = 1 << 17,    // a few microseconds, against the cost of handing out a task
  SPARE_TASK_MULTIPLIES = 1 << 21,  // more tasks than threads are made only of this size
  STREAM_ROWS = 8,  // reading a weight from memory takes about as long as this many multiplies
};

// A place in the order of work: panel by panel, and row by row within a panel.
typedef struct share_border {
  tv_span panel;
  int64_t row;
} share_border;

static share_border find_border(const tv_micro *micro, const tv_gemm *gemm, double fraction) {
  const double column = fraction * (double)tv_gemm_padded_width(micro, gemm->columns);
  const tv_span panel =
      tv_gemm_panel_around(micro, gemm->columns, tv_min((int64_t)column, gemm->columns - 1));
  const double within =
      (column - (double)panel.first) / (double)tv_gemm_padded_width(micro, panel.end - panel.first);
  const int64_t tiles = tv_divide_up(gemm->rows, micro->gemm->tile_rows);
  return (share_border){panel,
                        tv_min((int64_t)(within * (double)tiles + 0.5) * micro->gemm->tile_rows, gemm->rows)};
}

void tv_gemm_run_share(const tv_micro *micro, const tv_gemm *gemm, int64_t shares, int64_t share) {
  const tv_span all_rows = {0, gemm->rows};
  if (gemm->rows <= micro->gemm->tile_rows && gemm->split_k <= 1) {
    const int64_t panel = tv_gemm_panel_width(micro);
    const int64_t unit = gemm->columns >= shares * TV_GEMM_STREAMS * panel ? panel : micro->width;
    tv_gemm_run_columns(micro, gemm, all_rows, tv_span_part(gemm->columns, unit, shares, share));
    return;
  }
  // Every share reads the whole of the operand that is not cut, so cut the larger one.
  if (shares == 1 || gemm->split_k > 1 || gemm->rows >= gemm->columns) {
    tv_gemm_run_columns(micro, gemm, tv_span_part(gemm->rows, 1, shares, share), (tv_span){0, gemm->columns});
    return;
  }
  const share_border first = find_border(micro, gemm, (double)share / (double)shares);
  const share_border end = find_border(micro, gemm, (double)(share + 1) / (double)shares);
  if (first.panel.first == end.panel.first) {
    tv_gemm_run_columns(micro, gemm, (tv_span){first.row, end.row}, first.panel);
    return;
  }
  const tv_span whole = {first.row == 0 ? first.panel.first : first.panel.end,
                         end.row == gemm->rows ? end.panel.end : end.panel.first};
  tv_gemm_run_columns(micro, gemm, (tv_span){first.row == 0 ? gemm->rows : first.row, gemm->rows},
                      first.panel);
  tv_gemm_run_columns(micro, gemm, all_rows, whole);
  tv_gemm_run_columns(micro, gemm, (tv_span){0, end.row == gemm->rows ? 0 : end.row}, end.panel);
}

// Threads that help each other at the end of a large product need tasks of some milliseconds.
static int64_t least_tasks(double multiplies, int threads) {
  const double longest_task_multiplies = 1 << 30;
  return (int64_t)fmin(multiplies / longest_task_multiplies, INT16_MAX) / threads * threads;
}

int64_t tv_gemm_share_count(int64_t rows, double b_count, int threads) {
  const double multiplies = (double)tv_max(rows, STREAM_ROWS) * b_count;
  const int64_t worthwhile = (int64_t)fmin(multiplies / MIN_TASK_MULTIPLIES, threads);
  if (worthwhile < threads || threads == 1) {
    return tv_max(tv_max(worthwhile, 1), least_tasks(multiplies, threads));
  }
  const int64_t each = tv_clamp((int64_t)(multiplies / SPARE_TASK_MULTIPLIES) / threads, 1, TASKS_PER_THREAD);
  return tv_max(threads * each, least_tasks(multiplies, threads));
}

// The most parts, up to `limit`, that the threads can share equally.
static int64_t even_parts(int64_t limit, int threads) {
  return limit > threads ? limit / threads * threads : tv_max(limit, 1);
}

tv_gemm_split tv_gemm_split_extent(tv_gemm_extent extent, int threads) {
  const double multiplies = (double)tv_max(extent.rows, STREAM_ROWS) * extent.b_floats;
  const double most = threads > 1 ? (double)threads * TASKS_PER_THREAD : 1;
  const int64_t tasks = tv_max((int64_t)fmax(fmin(multiplies / MIN_TASK_MULTIPLIES, most), 1),
                               least_tasks(multiplies, threads));
  const int64_t row_units = tv_divide_up(extent.rows, TV_GEMM_ROW_UNIT);
  // Every task reads the whole of the operand that is not cut, so cut the larger one first.
  if (extent.a_floats > extent.b_floats) {
    const int64_t row_parts = even_parts(tv_min(tasks, row_units), threads);
    return (tv_gemm_split){row_parts, tv_max(tv_min(tasks / row_parts, extent.panels), 1)};
  }
  const int64_t panel_parts = even_parts(tv_min(tasks, extent.panels), threads);
  return (tv_gemm_split){tv_max(tv_min(tasks / panel_parts, row_units), 1), panel_parts};
}

tv_gemm_split tv_gemm_split_choose(const tv_micro *micro, int64_t rows, int64_t columns, int64_t depth,
                                   int threads) {
  const tv_gemm_extent extent = {rows, tv_gemm_panel_count(micro, columns), (double)rows * (double)depth,
                                 (double)depth * (double)columns};
  return tv_gemm_split_extent(extent, threads);
}

tv_gemm_part tv_gemm_split_part(const tv_micro *micro, const tv_gemm *gemm, tv_gemm_split split,
                                int64_t task) {
  return (tv_gemm_part){tv_span_part(gemm->rows, TV_GEMM_ROW_UNIT, split.row_parts, task / split.panel_parts),
                        tv_span_part(tv_gemm_panel_count(micro, gemm->columns), 1, split.panel_parts,
                                     task % split.panel_parts)};
}

void tv_gemm_run_task(const tv_micro *micro, const tv_gemm *gemm, tv_gemm_split split, int64_t task) {
  const tv_gemm_part part = tv_gemm_split_part(micro, gemm, split, task);
  tv_gemm_run_part(micro, gemm, part.rows, part.panels);
}
