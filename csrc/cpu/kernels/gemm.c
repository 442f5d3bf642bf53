// Cuts a product into blocks that suit the second-level cache.
//
// A block of A's rows stays in that cache while the panels of B pass by, and each panel is prefetched during
// the one before it. So B may be cold, and is read from further away only once for each block of rows.
#include "cpu/kernels/gemm.h"

#include "base/cpu.h"

enum {
  PANELS_PER_CACHE = 8,  // the current panel and the next take a quarter of the cache
  BLOCKS_PER_CACHE = 3,  // a block of A takes a third; the rest is for C, and for imperfect replacement
  MAX_BLOCK_ROWS = 96,   // keeps a shallow block of A, and the results of a panel, in the first-level cache
  ROW_UNIT = 12,         // whole tiles of either height
  TASKS_PER_THREAD = 4,  // so that a thread that is held up can be helped
  MIN_TASK_MULTIPLIES = 1 << 17,  // a few microseconds, against the cost of handing out a task
  STREAM_ROWS = 8,                // reading a weight from memory takes about as long as this many multiplies
};

static int64_t panel_width(const tv_micro *micro) {
  return (int64_t)micro->gemm->panel_vectors * micro->width;
}

// Vector widths are powers of two.
static int64_t padded_width(const tv_micro *micro, int64_t columns) {
  return (columns + micro->width - 1) & -(int64_t)micro->width;
}

int64_t tv_gemm_panel_count(const tv_micro *micro, int64_t columns) {
  // A last vector on its own joins the panel before it.
  return columns > micro->width ? tv_divide_up(columns - micro->width, panel_width(micro)) : columns > 0;
}

tv_span tv_gemm_panel_columns(const tv_micro *micro, int64_t columns, int64_t panel) {
  const int64_t first = panel * panel_width(micro);
  const int64_t end = first + panel_width(micro);
  return (tv_span){first, end + micro->width >= columns ? columns : end};
}

int64_t tv_gemm_packed_count(const tv_micro *micro, int64_t depth, int64_t columns) {
  return depth * padded_width(micro, columns);
}

void tv_gemm_pack_panels(const tv_micro *micro, tv_matrix b, int64_t depth, int64_t columns, tv_span panels,
                         float *packed) {
  for (int64_t panel = panels.first; panel < panels.end && depth > 0; panel++) {
    const tv_span span = tv_gemm_panel_columns(micro, columns, panel);
    const int64_t width = span.end - span.first;
    micro->gemm->pack(b.data + span.first * b.column_stride, b.row_stride, b.column_stride, depth, width,
                      packed + span.first * depth, padded_width(micro, width));
  }
}

void tv_gemm_pack(const tv_micro *micro, tv_matrix b, int64_t depth, int64_t columns, float *packed) {
  tv_gemm_pack_panels(micro, b, depth, columns, (tv_span){0, tv_gemm_panel_count(micro, columns)}, packed);
}

// Where the panel of these columns has its row `step`.
static const float *panel_row(const tv_micro *micro, const tv_gemm *gemm, tv_span columns, int64_t step) {
  if (gemm->b_stride != 0) {
    return gemm->b + columns.first + step * gemm->b_stride;
  }
  return gemm->b + columns.first * gemm->depth + step * padded_width(micro, columns.end - columns.first);
}

// Runs `call`, whose rows and segments are set, on each panel. Its depth starts at `step`.
static void run_panels(const tv_micro *micro, const tv_gemm *gemm, tv_gemm_panel *call, tv_span panels,
                       int64_t step) {
  const int64_t end_step = step + call->segment_count * call->segment_length;
  const bool last = end_step == gemm->depth;
  call->accumulate = gemm->accumulate || step > 0;
  call->finish = last && gemm->finish != NULL && !tv_finish_is_none(gemm->finish) ? gemm->finish : NULL;
  const tv_span first_columns = tv_gemm_panel_columns(micro, gemm->columns, panels.first);
  tv_span columns = first_columns;
  for (int64_t panel = panels.first; panel < panels.end; panel++) {
    call->columns = (int)(columns.end - columns.first);
    call->b = panel_row(micro, gemm, columns, step);
    call->b_stride = gemm->b_stride != 0 ? gemm->b_stride : padded_width(micro, call->columns);
    call->c = gemm->c + columns.first;
    call->bias = gemm->bias != NULL ? gemm->bias + columns.first : NULL;
    call->residual = last && gemm->residual != NULL ? gemm->residual + columns.first : NULL;
    if (panel + 1 < panels.end || (last && columns.end < gemm->columns && gemm->next_b == NULL)) {
      columns = tv_gemm_panel_columns(micro, gemm->columns, panel + 1);
      call->next_b = panel_row(micro, gemm, columns, panel + 1 < panels.end ? step : 0);
    } else {
      call->next_b = last && gemm->next_b != NULL
                         ? gemm->next_b
                         : panel_row(micro, gemm, first_columns, last ? 0 : end_step);
    }
    micro->gemm->multiply(call);
  }
}

// Runs a block of rows in passes of at most `max_depth` steps: whole segments, or equal pieces of a long one.
static void run_block(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span panels,
                      int64_t max_depth) {
  static const int64_t whole_row = 0;
  const int64_t *segments = gemm->segments != NULL ? gemm->segments : &whole_row;
  const int64_t count = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t length = count > 1 ? gemm->depth / count : gemm->depth;
  tv_gemm_panel call = {.first_row = rows.first,
                        .end_row = rows.end,
                        .a = gemm->a,
                        .a_rows = gemm->a_rows,
                        .segments = segments,
                        .segment_count = gemm->depth > 0 ? count : 0,
                        .segment_length = length,
                        .c_rows = gemm->c_rows,
                        .residual_rows = gemm->residual_rows};
  if (gemm->depth <= max_depth) {
    run_panels(micro, gemm, &call, panels, 0);
    return;
  }
  const int64_t group = tv_max(max_depth / length, 1);
  const int64_t pieces = tv_divide_up(length, max_depth);
  for (int64_t segment = 0; segment < count; segment += group) {
    for (int64_t index = 0; index < pieces; index++) {
      const tv_span piece = tv_span_part(length, 1, pieces, index);
      call.a = gemm->a + piece.first;
      call.segments = segments + segment;
      call.segment_count = tv_min(group, count - segment);
      call.segment_length = piece.end - piece.first;
      run_panels(micro, gemm, &call, panels, segment * length + piece.first);
    }
  }
}

void tv_gemm_run_part(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span panels) {
  const int64_t count = rows.end - rows.first;
  if (count <= 0 || panels.first >= panels.end) {
    return;
  }
  if (count <= micro->gemm->tile_rows) {
    run_block(micro, gemm, rows, panels, gemm->depth);  // one tile reads nothing twice
    return;
  }
  const int64_t cache_floats = (int64_t)(tv_cpu_get()->l2_bytes / sizeof(float));
  const int64_t max_depth = tv_max(cache_floats / PANELS_PER_CACHE / panel_width(micro), 1);
  const int64_t depth = tv_max(tv_min(gemm->depth, max_depth), 1);
  const int64_t block_rows =
      tv_max(tv_min(cache_floats / BLOCKS_PER_CACHE / depth, MAX_BLOCK_ROWS), ROW_UNIT);
  const int64_t blocks = tv_max((count + block_rows / 2) / block_rows, 1);
  for (int64_t index = 0; index < blocks; index++) {
    const tv_span block = tv_span_part(count, ROW_UNIT, blocks, index);
    run_block(micro, gemm, (tv_span){rows.first + block.first, rows.first + block.end}, panels, max_depth);
  }
}

void tv_gemm_run(const tv_micro *micro, const tv_gemm *gemm) {
  tv_gemm_run_part(micro, gemm, (tv_span){0, gemm->rows},
                   (tv_span){0, tv_gemm_panel_count(micro, gemm->columns)});
}

// The most parts, up to `limit`, that the threads can share equally.
static int64_t even_parts(int64_t limit, int threads) {
  return limit > threads ? limit / threads * threads : tv_max(limit, 1);
}

tv_gemm_split tv_gemm_split_extent(tv_gemm_extent extent, int threads) {
  const double multiplies = (double)tv_max(extent.rows, STREAM_ROWS) * extent.b_floats;
  const double most = threads > 1 ? (double)threads * TASKS_PER_THREAD : 1;
  const int64_t tasks = (int64_t)fmax(fmin(multiplies / MIN_TASK_MULTIPLIES, most), 1);
  const int64_t row_units = tv_divide_up(extent.rows, ROW_UNIT);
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
  return (tv_gemm_part){tv_span_part(gemm->rows, ROW_UNIT, split.row_parts, task / split.panel_parts),
                        tv_span_part(tv_gemm_panel_count(micro, gemm->columns), 1, split.panel_parts,
                                     task % split.panel_parts)};
}

void tv_gemm_run_task(const tv_micro *micro, const tv_gemm *gemm, tv_gemm_split split, int64_t task) {
  const tv_gemm_part part = tv_gemm_split_part(micro, gemm, split, task);
  tv_gemm_run_part(micro, gemm, part.rows, part.panels);
}
