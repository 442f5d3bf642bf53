// Cuts a product into blocks that suit the second-level cache.
//
// A block of A's rows stays in that cache while the panels of B pass by, and each panel is prefetched during
// the one before it. So B may be cold, and is read from further away only once for each block of rows.
#include "cpu/kernels/gemm.h"

#include <string.h>

#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/simd/compiler.h"

enum {
  PANELS_PER_CACHE = 8,  // the current panel and the next take a quarter of the cache
  BLOCKS_PER_CACHE = 3,  // a block of A takes a third; the rest is for C, and for imperfect replacement
  MAX_BLOCK_ROWS = 96,   // keeps a shallow block of A, and the results of a panel, in the first-level cache
  MIN_BLOCK_ROWS = 24,
  NARROWED_ROWS = 64,               // of B, packed as float32 on the stack before they are narrowed
  SPARE_TASK_MULTIPLIES = 1 << 24,  // a share that starts on cold weights must be long to make up for it
  ROW_UNIT = 12,                    // whole tiles of either height
  TASKS_PER_THREAD = 4,             // so that a thread that is held up can be helped
  MIN_TASK_MULTIPLIES = 1 << 17,    // a few microseconds, against the cost of handing out a task
  STREAM_ROWS = 8,  // reading a weight from memory takes about as long as this many multiplies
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

bool tv_gemm_has_pairs(const tv_micro *micro) {
  return micro->gemm->has_pairs && tv_cpu_get()->bfloat16;
}

int64_t tv_gemm_narrow_panel(const tv_micro *micro, tv_gemm_format format, const float *panel, int64_t depth,
                             int64_t width, float *target) {
  if (format != TV_GEMM_BFLOAT16_PAIRS) {
    micro->narrow->narrow(format == TV_GEMM_FLOAT16 ? TV_FLOAT16 : TV_BFLOAT16, panel, target, depth * width);
    return depth * width / 2;
  }
  for (int64_t row = 0; row < depth; row += 2) {
    uint16_t halves[2 * TV_GEMM_MAX_COLUMNS] = {0};
    uint32_t pairs[TV_GEMM_MAX_COLUMNS];
    micro->narrow->narrow(TV_BFLOAT16, panel + row * width, halves, tv_min(depth - row, 2) * width);
    for (int64_t i = 0; i < width; i++) {
      pairs[i] = halves[i] | (uint32_t)halves[width + i] << 16;
    }
    memcpy(target + row / 2 * width, pairs, (size_t)width * sizeof(float));
  }
  return tv_divide_up(depth, 2) * width;
}

int64_t tv_gemm_packed_count_as(const tv_micro *micro, tv_gemm_format format, int64_t depth,
                                int64_t columns) {
  const int64_t steps = format == TV_GEMM_BFLOAT16_PAIRS ? tv_divide_up(depth, 2) : depth;
  return tv_gemm_packed_count(micro, steps, columns) * tv_gemm_element_bytes(format) / (int64_t)sizeof(float);
}

void tv_gemm_pack_as(const tv_micro *micro, tv_gemm_format format, tv_matrix b, int64_t depth,
                     int64_t columns, float *packed) {
  if (format == TV_GEMM_FLOAT32) {
    tv_gemm_pack(micro, b, depth, columns, packed);
    return;
  }
  float piece[NARROWED_ROWS * TV_GEMM_MAX_COLUMNS];
  for (int64_t panel = 0; panel < tv_gemm_panel_count(micro, columns); panel++) {
    const tv_span span = tv_gemm_panel_columns(micro, columns, panel);
    const int64_t width = padded_width(micro, span.end - span.first);
    for (int64_t row = 0; row < depth; row += NARROWED_ROWS) {
      const int64_t rows = tv_min(depth - row, NARROWED_ROWS);
      micro->gemm->pack(b.data + row * b.row_stride + span.first * b.column_stride, b.row_stride,
                        b.column_stride, rows, span.end - span.first, piece, width);
      packed += tv_gemm_narrow_panel(micro, format, piece, rows, width, packed);
    }
  }
}

// The whole panel in which a column lies.
static tv_span panel_around(const tv_micro *micro, const tv_gemm *gemm, int64_t column) {
  const int64_t panel = column / panel_width(micro);
  const bool joined = panel > 0 && gemm->columns - panel * panel_width(micro) <= micro->width;
  return tv_gemm_panel_columns(micro, gemm->columns, panel - joined);
}

static int64_t panel_stride(const tv_micro *micro, const tv_gemm *gemm, tv_span panel) {
  return gemm->b_stride != 0 ? gemm->b_stride : padded_width(micro, panel.end - panel.first);
}

// Where B has this column at this step of depth.
static const void *locate_b(const tv_micro *micro, const tv_gemm *gemm, tv_span panel, int64_t column,
                            int64_t step) {
  const int64_t start = gemm->b_stride != 0 ? column : panel.first * gemm->depth + column - panel.first;
  return (const char *)gemm->b +
         (start + step * panel_stride(micro, gemm, panel)) * tv_gemm_element_bytes(gemm->format);
}

static const void *locate_column(const tv_micro *micro, const tv_gemm *gemm, int64_t column, int64_t step) {
  return locate_b(micro, gemm, panel_around(micro, gemm, column), column, step);
}

// Some columns of a block of rows. `c` and `residual` are at the first of those columns.
typedef struct gemm_block {
  tv_span rows;
  tv_span columns;
  int64_t max_depth;  // of one pass
  const float *a;
  tv_row_map a_rows;
  float *c;
  tv_row_map c_rows;
  const float *residual;
  const tv_finish *finish;
  const void *next_b;
} gemm_block;

// Runs `call`, whose rows and segments are set, on each panel. Its depth starts at `step`.
static void run_pass(const tv_micro *micro, const tv_gemm *gemm, const gemm_block *block, tv_gemm_panel *call,
                     int64_t step) {
  const int64_t end_step = step + call->segment_count * call->segment_length;
  const bool last = end_step == gemm->depth;
  const tv_span columns = block->columns;
  call->accumulate = gemm->accumulate || step > 0;
  call->finish = last ? block->finish : NULL;
  tv_span panel = panel_around(micro, gemm, columns.first);
  for (int64_t column = columns.first; column < columns.end; column += call->columns) {
    call->columns = (int)(tv_min(panel.end, columns.end) - column);
    call->b = locate_b(micro, gemm, panel, column, step);
    call->b_stride = panel_stride(micro, gemm, panel);
    call->c = block->c + (column - columns.first);
    call->bias = gemm->bias != NULL ? gemm->bias + column : NULL;
    call->residual = last && block->residual != NULL ? block->residual + (column - columns.first) : NULL;
    if (panel.end < columns.end) {
      panel = panel_around(micro, gemm, panel.end);
      call->next_b = locate_b(micro, gemm, panel, panel.first, step);
    } else {
      call->next_b = last ? block->next_b : locate_column(micro, gemm, columns.first, end_step);
    }
    micro->gemm->multiply(call);
  }
}

// Runs a block in passes over the depth: whole segments, or equal pieces of a long one.
static void run_block(const tv_micro *micro, const tv_gemm *gemm, const gemm_block *block) {
  static const int64_t whole_row = 0;
  const int64_t *segments = gemm->segments != NULL ? gemm->segments : &whole_row;
  const int64_t count = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t length = count > 1 ? gemm->depth / count : gemm->depth;
  tv_gemm_panel call = {.first_row = block->rows.first,
                        .end_row = block->rows.end,
                        .a = block->a,
                        .a_rows = block->a_rows,
                        .segments = segments,
                        .segment_count = gemm->depth > 0 ? count : 0,
                        .segment_length = length,
                        .format = gemm->format,
                        .c_rows = block->c_rows,
                        .residual_rows = gemm->residual_rows};
  if (gemm->depth <= block->max_depth) {
    run_pass(micro, gemm, block, &call, 0);
    return;
  }
  const int64_t group = tv_max(block->max_depth / length, 1);
  const int64_t pieces = tv_divide_up(length, block->max_depth);
  for (int64_t segment = 0; segment < count; segment += group) {
    for (int64_t index = 0; index < pieces; index++) {
      const tv_span piece = tv_span_part(length, 1, pieces, index);
      call.a = block->a + piece.first;
      call.segments = segments + segment;
      call.segment_count = tv_min(group, count - segment);
      call.segment_length = piece.end - piece.first;
      run_pass(micro, gemm, block, &call, segment * length + piece.first);
    }
  }
}

// Sums each panel in float32 on the stack, and rounds it from there.
TV_NOINLINE void run_narrow_block(const tv_micro *micro, const tv_gemm *gemm, const gemm_block *whole) {
  _Alignas(TV_ALIGNMENT) float sums[(MAX_BLOCK_ROWS * 3 / 2 + ROW_UNIT) * TV_GEMM_MAX_COLUMNS];
  const tv_span rows = whole->rows;
  gemm_block block = {.rows = {0, rows.end - rows.first},
                      .columns = {0, whole->columns.first},
                      .max_depth = whole->max_depth,
                      .a = gemm->a + (gemm->a_rows.offsets != NULL ? 0 : rows.first * gemm->a_rows.stride),
                      .a_rows = {gemm->a_rows.stride,
                                 gemm->a_rows.offsets != NULL ? gemm->a_rows.offsets + rows.first : NULL},
                      .c = sums};
  while (block.columns.end < whole->columns.end) {
    const int64_t first = block.columns.end;
    block.columns = (tv_span){first, tv_min(panel_around(micro, gemm, first).end, whole->columns.end)};
    block.c_rows.stride = padded_width(micro, block.columns.end - first);
    block.next_b = block.columns.end < whole->columns.end ? locate_column(micro, gemm, block.columns.end, 0)
                                                          : whole->next_b;
    run_block(micro, gemm, &block);
    micro->narrow->deliver(&(tv_narrow_block){
        .dtype = gemm->c_dtype,
        .sums = sums,
        .sum_stride = block.c_rows.stride,
        .first_row = rows.first,
        .end_row = rows.end,
        .columns = block.columns.end - first,
        .y = (uint16_t *)gemm->c + (first - gemm->c_first_column),
        .y_rows = gemm->c_rows,
        .residual = gemm->residual != NULL ? (const uint16_t *)gemm->residual + first : NULL,
        .residual_rows = gemm->residual_rows,
        .finish = whole->finish,
    });
  }
}

// Without advice, what lies after these columns in memory: weights are stored in the order of their use.
static const void *guess_next_b(const tv_micro *micro, const tv_gemm *gemm, tv_span columns) {
  if (gemm->next_b != NULL) {
    return gemm->next_b;
  }
  if (columns.end < gemm->columns) {
    return locate_column(micro, gemm, columns.end, 0);
  }
  const int64_t elements = gemm->b_stride != 0 ? 0 : tv_gemm_packed_count(micro, gemm->depth, gemm->columns);
  return (const char *)gemm->b + elements * tv_gemm_element_bytes(gemm->format);
}

void tv_gemm_run_columns(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span columns) {
  const int64_t count = rows.end - rows.first;
  if (count <= 0 || columns.first >= columns.end) {
    return;
  }
  const bool narrow = tv_is_narrow(gemm->c_dtype);
  gemm_block block = {
      .columns = columns,
      .max_depth = gemm->depth,  // one tile reads nothing twice
      .a = gemm->a,
      .a_rows = gemm->a_rows,
      .c = narrow ? NULL : gemm->c + (columns.first - gemm->c_first_column),
      .c_rows = gemm->c_rows,
      .residual = !narrow && gemm->residual != NULL ? gemm->residual + columns.first : NULL,
      .finish = gemm->finish != NULL && !tv_finish_is_none(gemm->finish) ? gemm->finish : NULL};
  int64_t blocks = 1;
  if (count > micro->gemm->tile_rows) {
    const int64_t cache_floats = (int64_t)(tv_cpu_get()->l2_bytes / sizeof(float));
    block.max_depth = tv_max(cache_floats / PANELS_PER_CACHE / panel_width(micro), 1);
    if (count > MIN_BLOCK_ROWS) {
      const int64_t depth = tv_clamp(gemm->depth, 1, block.max_depth);
      const int64_t block_rows =
          tv_clamp(cache_floats / BLOCKS_PER_CACHE / depth, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
      blocks = tv_max((count + block_rows / 2) / block_rows, 1);
    }
  }
  for (int64_t index = 0; index < blocks; index++) {
    const tv_span part = blocks > 1 ? tv_span_part(count, ROW_UNIT, blocks, index) : (tv_span){0, count};
    block.rows = (tv_span){rows.first + part.first, rows.first + part.end};
    block.next_b = index + 1 < blocks ? locate_column(micro, gemm, columns.first, 0)
                                      : guess_next_b(micro, gemm, columns);
    (narrow ? run_narrow_block : run_block)(micro, gemm, &block);
  }
}

void tv_gemm_run_part(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span panels) {
  if (panels.first < panels.end) {
    tv_gemm_run_columns(micro, gemm, rows,
                        (tv_span){tv_gemm_panel_columns(micro, gemm->columns, panels.first).first,
                                  tv_gemm_panel_columns(micro, gemm->columns, panels.end - 1).end});
  }
}

// A place in the order of work: panel by panel, and row by row within a panel.
typedef struct share_border {
  tv_span panel;
  int64_t row;
} share_border;

static share_border find_border(const tv_micro *micro, const tv_gemm *gemm, double fraction) {
  const double column = fraction * (double)padded_width(micro, gemm->columns);
  const tv_span panel = panel_around(micro, gemm, tv_min((int64_t)column, gemm->columns - 1));
  const double within = (column - (double)panel.first) / (double)padded_width(micro, panel.end - panel.first);
  const int64_t tiles = tv_divide_up(gemm->rows, micro->gemm->tile_rows);
  return (share_border){panel,
                        tv_min((int64_t)(within * (double)tiles + 0.5) * micro->gemm->tile_rows, gemm->rows)};
}

void tv_gemm_run_share(const tv_micro *micro, const tv_gemm *gemm, int64_t shares, int64_t share) {
  const tv_span all_rows = {0, gemm->rows};
  if (gemm->rows <= micro->gemm->tile_rows) {
    tv_gemm_run_columns(micro, gemm, all_rows, tv_span_part(gemm->columns, micro->width, shares, share));
    return;
  }
  // Every share reads the whole of the operand that is not cut, so cut the larger one.
  if (shares == 1 || gemm->rows >= gemm->columns) {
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

int64_t tv_gemm_share_count(int64_t rows, double b_count, int threads) {
  const double multiplies = (double)tv_max(rows, STREAM_ROWS) * b_count;
  const int64_t worthwhile = (int64_t)fmin(multiplies / MIN_TASK_MULTIPLIES, threads);
  if (worthwhile < threads || threads == 1) {
    return tv_max(worthwhile, 1);
  }
  return threads * tv_clamp((int64_t)(multiplies / SPARE_TASK_MULTIPLIES) / threads, 1, TASKS_PER_THREAD);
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
