// Cuts a product into blocks that suit the second-level cache.
//
// A block of A's rows stays in that cache while the panels of B pass by, and each panel is prefetched during
// the one before it. So B may be cold, and is read from further away only once for each block of rows.
#include "cpu/gemm/gemm.h"

#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/simd/compiler.h"

enum {
  PANELS_PER_CACHE = 8,  // the current panel and the next take a quarter of the cache
  BLOCKS_PER_CACHE = 3,  // a block of A takes a third; the rest is for C, and for imperfect replacement
  MAX_BLOCK_ROWS = 96,   // keeps a shallow block of A, and the results of a panel, in the first-level cache
  MIN_BLOCK_ROWS = 24,
};

int64_t tv_gemm_panel_count(const tv_micro *micro, int64_t columns) {
  // A last vector on its own joins the panel before it.
  return columns > micro->width ? tv_divide_up(columns - micro->width, tv_gemm_panel_width(micro))
                                : columns > 0;
}

tv_span tv_gemm_panel_columns(const tv_micro *micro, int64_t columns, int64_t panel) {
  const int64_t first = panel * tv_gemm_panel_width(micro);
  const int64_t end = first + tv_gemm_panel_width(micro);
  return (tv_span){first, end + micro->width >= columns ? columns : end};
}

tv_span tv_gemm_panel_around(const tv_micro *micro, int64_t columns, int64_t column) {
  const int64_t panel = column / tv_gemm_panel_width(micro);
  const bool joined = panel > 0 && columns - panel * tv_gemm_panel_width(micro) <= micro->width;
  return tv_gemm_panel_columns(micro, columns, panel - joined);
}

static int64_t panel_stride(const tv_micro *micro, const tv_gemm *gemm, tv_span panel) {
  return gemm->b_stride != 0 ? gemm->b_stride : tv_gemm_padded_width(micro, panel.end - panel.first);
}

// Where B has this column at this step of depth.
static const void *locate_b(const tv_micro *micro, const tv_gemm *gemm, tv_span panel, int64_t column,
                            int64_t step) {
  if (gemm->split_k > 1) {
    return gemm->b + step / gemm->split_k * tv_gemm_padded_width(micro, gemm->columns * gemm->split_k);
  }
  const int64_t start = gemm->b_stride != 0 ? column : panel.first * gemm->depth + column - panel.first;
  return (const char *)gemm->b +
         (start + step * panel_stride(micro, gemm, panel)) * tv_gemm_element_bytes(gemm->format);
}

static const void *locate_column(const tv_micro *micro, const tv_gemm *gemm, int64_t column, int64_t step) {
  return locate_b(micro, gemm, tv_gemm_panel_around(micro, gemm->columns, column), column, step);
}

// From column `first` on, one call takes what is left of a panel, or for one row several whole ones.
static inline int64_t end_of_call(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span panel,
                                  int64_t first, int64_t end) {
  const int64_t width = tv_gemm_panel_width(micro);
  if (rows.end - rows.first == 1 && first == panel.first && gemm->split_k <= 1 && gemm->b_stride == 0) {
    // The last panel may be of another width.
    const tv_span last = tv_gemm_panel_around(micro, gemm->columns, gemm->columns - 1);
    const int64_t whole =
        (tv_min(end, last.end - last.first == width ? last.end : last.first) - first) / width;
    if (whole > 1) {
      return first + tv_min(whole, TV_GEMM_STREAMS) * width;
    }
  }
  return tv_min(panel.end, end);
}

// Multiplies that take as long as one of a pace's simple operations, generously.
enum { MULTIPLIES_PER_OPERATION = 64 };

// Some columns of a block of rows. `c` and `residual` are at the first of those columns.
typedef struct gemm_block {
  tv_span rows;
  tv_span columns;
  tv_span steps;
  int64_t max_depth;  // of one pass
  const float *a;
  tv_row_map a_rows;
  float *c;
  tv_row_map c_rows;
  const float *residual;
  const tv_epilogue *epilogue;
  const void *next_b;
  uintptr_t *upcoming;   // what is left of it
  double upcoming_rate;  // its bytes for each multiply
  tv_pace *pace;         // optional
} gemm_block;

// Runs `call`, whose rows and segments are set, on each panel. Its depth starts at `step`, and all passes
// together cover `steps`.
static void run_pass(const tv_micro *micro, const tv_gemm *gemm, const gemm_block *block, tv_gemm_call *call,
                     int64_t step, tv_span steps) {
  const int64_t end_step = step + call->segment_count * call->segment_length;
  const bool last = end_step == steps.end;
  const tv_span columns = block->columns;
  call->accumulate = gemm->accumulate || step > steps.first;
  call->epilogue = last ? block->epilogue : NULL;
  tv_span panel = tv_gemm_panel_around(micro, gemm->columns, columns.first);
  for (int64_t column = columns.first; column < columns.end; column += call->columns) {
    const int64_t end = end_of_call(micro, gemm, block->rows, panel, column, columns.end);
    const int64_t multiplies = (call->end_row - call->first_row) * (end - column) * (end_step - step);
    if (block->pace != NULL && tv_pace_stops(block->pace, multiplies / MULTIPLIES_PER_OPERATION)) {
      return;
    }
    const bool streams = end > panel.end;
    call->columns = (int)(end - column);
    call->b = locate_b(micro, gemm, panel, column, step);
    call->b_stride = panel_stride(micro, gemm, panel);
    call->c = block->c + (column - columns.first);
    call->bias = gemm->bias != NULL ? gemm->bias + column : NULL;
    call->residual = last && block->residual != NULL ? block->residual + (column - columns.first) : NULL;
    if (end < columns.end) {
      panel = tv_gemm_panel_around(micro, gemm->columns, end);
      call->next_b = locate_b(micro, gemm, panel, panel.first, step);
    } else {
      call->next_b = last ? block->next_b : locate_column(micro, gemm, columns.first, end_step);
    }
    if (block->upcoming != NULL) {
      call->next_b = (const void *)*block->upcoming;  // NOLINT(performance-no-int-to-ptr): only prefetched
      call->next_bytes = (int64_t)((double)multiplies * block->upcoming_rate);
      *block->upcoming += (uintptr_t)call->next_bytes;
    }
    if (streams) {
      micro->gemm->multiply_row(call, call->b_stride * gemm->depth * tv_gemm_element_bytes(gemm->format));
    } else {
      micro->gemm->multiply(call);
    }
  }
}

// Runs a block in passes over the depth: whole segments that follow each other, or equal pieces of a long
// one.
static void run_block(const tv_micro *micro, const tv_gemm *gemm, const gemm_block *block) {
  static const int64_t whole_row = 0;
  const int64_t *segments = gemm->segments != NULL ? gemm->segments : &whole_row;
  const int64_t count = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t whole = count > 1 ? gemm->depth / count : gemm->depth;
  tv_span present = {0, gemm->depth > 0 ? count : 0};
  tv_span within = {0, whole};  // each segment
  if (block->steps.end - block->steps.first < gemm->depth) {
    present = (tv_span){block->steps.first / whole, tv_divide_up(block->steps.end, whole)};
    within = (tv_span){block->steps.first % whole, block->steps.end - (present.end - 1) * whole};
  }
  const int64_t length = within.end - within.first;
  while (present.end > present.first && segments[present.end - 1] == TV_GEMM_SKIP) {
    present.end--;
  }
  while (present.first < present.end && segments[present.first] == TV_GEMM_SKIP) {
    present.first++;
  }
  const tv_span steps = {present.first * whole + within.first, (present.end - 1) * whole + within.end};
  tv_gemm_call call = {.first_row = block->rows.first,
                       .end_row = block->rows.end,
                       .a = block->a,
                       .a_rows = block->a_rows,
                       .format = gemm->format,
                       .split_k = gemm->split_k,
                       .c_rows = block->c_rows,
                       .residual_rows = gemm->residual_rows};
  if (present.first == present.end) {
    run_pass(micro, gemm, block, &call, 0, (tv_span){0, 0});
  }
  const int64_t pieces = length > block->max_depth ? tv_divide_up(length, block->max_depth) : 1;
  for (int64_t first = present.first, end = 0; first < present.end; first = end) {
    end = first + 1;
    if (segments[first] == TV_GEMM_SKIP) {
      continue;
    }
    while (end < present.end && segments[end] != TV_GEMM_SKIP &&
           (end + 1 - first) * length <= block->max_depth) {
      end++;
    }
    for (int64_t index = 0; index < pieces; index++) {
      const tv_span piece = pieces > 1 ? tv_span_part(length, 1, pieces, index) : (tv_span){0, length};
      call.a = block->a + within.first + piece.first;
      call.segments = segments + first;
      call.segment_count = end - first;
      call.segment_length = piece.end - piece.first;
      run_pass(micro, gemm, block, &call, first * whole + within.first + piece.first, steps);
    }
  }
}

// Sums each panel in float32 on the stack, and rounds it from there.
TV_NOINLINE void run_narrow_block(const tv_micro *micro, const tv_gemm *gemm, const gemm_block *whole) {
  _Alignas(TV_ALIGNMENT) float sums[(MAX_BLOCK_ROWS * 3 / 2 + TV_GEMM_ROW_UNIT) * TV_GEMM_MAX_COLUMNS];
  const tv_span rows = whole->rows;
  const bool adds_floats = gemm->residual != NULL && gemm->wide_residual;
  gemm_block block = {.rows = {0, rows.end - rows.first},
                      .columns = {0, whole->columns.first},
                      .steps = whole->steps,
                      .max_depth = whole->max_depth,
                      .a = gemm->a + (gemm->a_rows.offsets != NULL ? 0 : rows.first * gemm->a_rows.stride),
                      .a_rows = {gemm->a_rows.stride,
                                 gemm->a_rows.offsets != NULL ? gemm->a_rows.offsets + rows.first : NULL},
                      .c = sums,
                      .upcoming = whole->upcoming,
                      .upcoming_rate = whole->upcoming_rate,
                      .pace = whole->pace};
  while (block.columns.end < whole->columns.end && !tv_pace_stops(whole->pace, 0)) {
    const int64_t first = block.columns.end;
    const tv_span panel = tv_gemm_panel_around(micro, gemm->columns, first);
    block.columns = (tv_span){first, end_of_call(micro, gemm, rows, panel, first, whole->columns.end)};
    block.c_rows.stride = block.columns.end - first;
    block.next_b = block.columns.end < whole->columns.end ? locate_column(micro, gemm, block.columns.end, 0)
                                                          : whole->next_b;
    if (adds_floats) {
      block.residual = gemm->residual + rows.first * gemm->residual_rows.stride + first;
    }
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
        .residual = gemm->residual != NULL && !adds_floats ? (const uint16_t *)gemm->residual + first : NULL,
        .residual_rows = gemm->residual_rows,
        .epilogue = whole->epilogue,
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

void tv_gemm_run_steps(const tv_micro *micro, const tv_gemm *gemm, tv_span columns, tv_span steps) {
  run_block(micro, gemm,
            &(gemm_block){.rows = {0, gemm->rows},
                          .columns = columns,
                          .steps = steps,
                          .max_depth = gemm->depth,
                          .a = gemm->a,
                          .a_rows = gemm->a_rows,
                          .c = gemm->c,
                          .c_rows = gemm->c_rows,
                          .next_b = locate_column(micro, gemm, columns.first, steps.end)});
}

void tv_gemm_run_columns(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span columns) {
  const int64_t count = rows.end - rows.first;
  if (count <= 0 || columns.first >= columns.end) {
    return;
  }
  if (gemm->depth > TV_GEMM_LONGEST_CHAIN) {
    tv_gemm_run_deep(micro, gemm, rows, columns);
    return;
  }
  const bool narrow = tv_is_narrow(gemm->c_dtype);
  tv_pace pace = {.team = gemm->team};
  gemm_block block = {
      .pace = &pace,
      .columns = columns,
      .steps = {0, gemm->depth},
      .max_depth = gemm->depth,  // one tile reads nothing twice
      .a = gemm->a,
      .a_rows = gemm->a_rows,
      .c = narrow ? NULL : gemm->c + (columns.first - gemm->c_first_column),
      .c_rows = gemm->c_rows,
      .residual = !narrow && gemm->residual != NULL ? gemm->residual + columns.first : NULL,
      .epilogue = gemm->epilogue != NULL && !tv_epilogue_is_none(gemm->epilogue) ? gemm->epilogue : NULL};
  uintptr_t upcoming = (uintptr_t)gemm->upcoming;
  if (gemm->upcoming_bytes > 0 && gemm->depth > 0) {
    block.upcoming = &upcoming;
    block.upcoming_rate = (double)gemm->upcoming_bytes /
                          ((double)count * (double)((columns.end - columns.first) * gemm->depth));
  }
  int64_t blocks = 1;
  if (gemm->split_k > 1) {
    blocks = narrow ? tv_divide_up(count, MAX_BLOCK_ROWS) : 1;
  } else if (count > micro->gemm->tile_rows) {
    const int64_t cache_floats = (int64_t)(tv_cpu_get()->l2_bytes / sizeof(float));
    block.max_depth = tv_max(cache_floats / PANELS_PER_CACHE / tv_gemm_panel_width(micro), 1);
    if (count > MIN_BLOCK_ROWS) {
      const int64_t depth = tv_clamp(gemm->depth, 1, block.max_depth);
      const int64_t block_rows =
          tv_clamp(cache_floats / BLOCKS_PER_CACHE / depth, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
      blocks = tv_max((count + block_rows / 2) / block_rows, 1);
    }
  }
  for (int64_t index = 0; index < blocks && !tv_pace_stops(&pace, 0); index++) {
    const tv_span part =
        blocks > 1 ? tv_span_part(count, TV_GEMM_ROW_UNIT, blocks, index) : (tv_span){0, count};
    block.rows = (tv_span){rows.first + part.first, rows.first + part.end};
    block.next_b = index + 1 < blocks ? locate_column(micro, gemm, columns.first, 0)
                                      : guess_next_b(micro, gemm, columns);
    if (part.first < part.end) {
      (narrow ? run_narrow_block : run_block)(micro, gemm, &block);
    }
  }
}

void tv_gemm_run_part(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span panels) {
  if (panels.first < panels.end) {
    tv_gemm_run_columns(micro, gemm, rows,
                        (tv_span){tv_gemm_panel_columns(micro, gemm->columns, panels.first).first,
                                  tv_gemm_panel_columns(micro, gemm->columns, panels.end - 1).end});
  }
}

void tv_gemm_run(const tv_micro *micro, const tv_gemm *gemm) {
  tv_gemm_run_part(micro, gemm, (tv_span){0, gemm->rows},
                   (tv_span){0, tv_gemm_panel_count(micro, gemm->columns)});
}
