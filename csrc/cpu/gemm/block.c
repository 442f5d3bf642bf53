// Multiplies one block: in passes over the depth, and in each pass with a call of the kernel for each panel.
#include "cpu/gemm/block.h"

#include "base/memory.h"

enum {
  MULTIPLIES_PER_OPERATION = 64,  // take as long as one of a pace's simple operations, generously
  BUFFERED_BYTES = TV_GEMM_MAX_BLOCK_ROWS * TV_GEMM_MAX_COLUMNS * sizeof(float),
  BUFFERED_SUMS = 4096,  // stay in the first-level cache
};

static int64_t row_stride(const tv_gemm_kernel *kernel, const tv_gemm_view *view, tv_span panel) {
  return view->is_packed ? tv_gemm_padded_width(kernel, tv_span_length(panel)) : view->row_stride;
}

static inline const void *locate_in_panel(const tv_gemm *gemm, const tv_gemm_view *view, tv_span panel,
                                          int64_t column, int64_t step) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  int64_t offset = column * view->column_stride + step * view->row_stride;
  if (gemm->split_k > 1) {
    offset = step / gemm->split_k * tv_gemm_padded_width(kernel, gemm->columns * gemm->split_k);
  } else if (view->is_packed) {
    offset = (panel.first - view->columns.first) * tv_span_length(view->steps) +
             (column - panel.first) * kernel->step +
             (step - view->steps.first) * row_stride(kernel, view, panel);
  } else if (step > 0 && kernel->layout == TV_GEMM_STRIPS) {  // It is the start of a tap.
    return view->data + (column * gemm->depth + step * kernel->lanes) * view->element_bytes / gemm->depth;
  }
  return view->data + offset * view->element_bytes;
}

const void *tv_gemm_locate(const tv_gemm *gemm, const tv_gemm_view *view, int64_t column, int64_t step) {
  return locate_in_panel(gemm, view, tv_gemm_view_panel(gemm->kernel, view, column), column, step);
}

// From column `first` on, one call takes what is left of a panel, or for one row several whole ones.
static inline int64_t end_of_call(const tv_gemm *gemm, const tv_gemm_block *block, tv_span panel,
                                  int64_t first) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t width = kernel->panel_width;
  if (block->rows == 1 && first == panel.first && kernel->multiply_row != NULL && gemm->split_k <= 1 &&
      block->b->is_packed) {
    // The last panel may be of another width.
    const tv_span last = tv_gemm_view_panel(kernel, block->b, block->b->columns.end - 1);
    const int64_t end = tv_min(block->columns.end, tv_span_length(last) == width ? last.end : last.first);
    const int64_t whole = (end - first) / width;
    if (whole > 1) {
      return first + tv_min(whole, TV_GEMM_STREAMS) * width;
    }
  }
  return tv_min(panel.end, block->columns.end);
}

// Runs `call`, whose rows and segments are set, on each panel. Its depth starts at `step`, and all passes
// together cover `steps`.
static void run_pass(const tv_gemm *gemm, const tv_gemm_block *block, tv_gemm_call *call, int64_t step,
                     tv_span steps) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const tv_gemm_view *b = block->b;
  const int64_t sum_bytes = tv_real_size(kernel->sums);
  const int64_t end_step = step + call->segment_count * call->segment_length;
  const bool last = end_step == steps.end;
  const float *residual = last ? block->residual.data : NULL;
  const tv_span columns = block->columns;
  call->accumulate = step > steps.first;
  call->epilogue = last ? block->epilogue : NULL;
  tv_span panel = tv_gemm_view_panel(kernel, b, columns.first);
  for (int64_t column = columns.first; column < columns.end; column += call->columns) {
    const int64_t end = end_of_call(gemm, block, panel, column);
    const int64_t results = call->rows * (end - column);
    const int64_t multiplies = results * (end_step - step);
    if (block->pace != NULL && tv_pace_stops(block->pace, results + multiplies / MULTIPLIES_PER_OPERATION)) {
      return;
    }
    const bool streams = end > panel.end;
    call->columns = (int)(end - column);
    call->b = locate_in_panel(gemm, b, panel, column, step);
    call->b_stride = row_stride(kernel, b, panel);
    call->c = (char *)block->c.data + (column - columns.first) * sum_bytes;
    call->bias = block->bias != NULL ? (const char *)block->bias + column * sum_bytes : NULL;
    call->residual = residual != NULL ? residual + (column - columns.first) : NULL;
    if (end < columns.end) {
      panel = tv_gemm_view_panel(kernel, b, end);
      call->next_b = locate_in_panel(gemm, b, panel, panel.first, step);
    } else {
      call->next_b = last ? block->next_b : tv_gemm_locate(gemm, b, columns.first, end_step);
    }
    if (block->upcoming != NULL) {
      call->next_b =
          (const void *)block->upcoming->address;  // NOLINT(performance-no-int-to-ptr): only prefetched
      call->next_bytes = (int64_t)((double)multiplies * block->upcoming->bytes_per_multiply);
      block->upcoming->address += (uintptr_t)call->next_bytes;
    }
    if (streams) {
      kernel->multiply_row(call, call->b_stride * tv_span_length(b->steps) * b->element_bytes);
    } else {
      kernel->multiply(call);
    }
  }
}

// A pass is some whole segments that follow each other, or one of the equal pieces of a long one.
void tv_gemm_multiply(const tv_gemm *gemm, const tv_gemm_block *block) {
  static const int64_t whole_row = 0;
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t *segments = gemm->segments != NULL ? gemm->segments : &whole_row;
  const int64_t count = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t whole = count > 1 ? gemm->depth / count : gemm->depth;
  tv_span present = {0, gemm->depth > 0 ? count : 0};
  tv_span within = {0, whole};  // each segment
  if (tv_span_length(block->steps) < gemm->depth) {
    present = (tv_span){block->steps.first / whole, tv_divide_up(block->steps.end, whole)};
    within = (tv_span){block->steps.first % whole, block->steps.end - (present.end - 1) * whole};
  }
  const int64_t length = tv_span_length(within);
  while (present.end > present.first && segments[present.end - 1] == TV_GEMM_SKIP) {
    present.end--;
  }
  while (present.first < present.end && segments[present.first] == TV_GEMM_SKIP) {
    present.first++;
  }
  const tv_span steps = {present.first * whole + within.first, (present.end - 1) * whole + within.end};
  tv_gemm_call call = {.kernel = kernel,
                       .rows = block->rows,
                       .a = block->c.data,  // never read, unless a pass sets it
                       .a_rows = block->a.map,
                       .b_column_stride = block->b->is_packed ? 1 : block->b->column_stride,
                       .blocks = &gemm->b.blocks,
                       .split_k = gemm->split_k,
                       .c_rows = block->c.map,
                       .residual_rows = block->residual.map};
  if (present.first == present.end) {
    call.a_rows = (tv_row_map){0, NULL};
    run_pass(gemm, block, &call, 0, (tv_span){0, 0});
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
      const tv_span piece =
          pieces > 1 ? tv_span_part(length, kernel->step, pieces, index) : (tv_span){0, length};
      call.a = tv_gemm_advance(block->a.data, within.first + piece.first - block->a_first_step, kernel->a);
      call.segments = segments + first;
      call.segment_count = end - first;
      call.segment_length = tv_span_length(piece);
      run_pass(gemm, block, &call, first * whole + within.first + piece.first, steps);
    }
  }
}

// At most so many of the block's columns from `first` on: whole panels if any fit, and otherwise whole
// vectors.
static int64_t end_of_panels(const tv_gemm_kernel *kernel, const tv_gemm_block *block, int64_t first,
                             int64_t most) {
  if (first + most >= block->columns.end) {
    return block->columns.end;
  }
  const int64_t border = tv_gemm_view_panel(kernel, block->b, first + most).first;
  return border > first ? border : first + (most & -(int64_t)kernel->lanes);
}

// Narrow panels go together, so that a row's results fill whole cache lines.
void tv_gemm_multiply_buffered(const tv_gemm *gemm, const tv_gemm_block *block) {
  _Alignas(TV_ALIGNMENT) char sums[BUFFERED_BYTES];
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t most_columns = tv_min(BUFFERED_BYTES / tv_real_size(kernel->sums) / block->rows,
                                      tv_max(BUFFERED_SUMS / block->rows, TV_GEMM_MAX_COLUMNS));
  const bool kernel_adds = kernel->has_epilogue && block->residual.dtype == kernel->sums;
  tv_gemm_block summed = *block;
  tv_gemm_block results = *block;
  summed.epilogue = NULL;
  for (int64_t first = block->columns.first, end = 0;
       first < block->columns.end && !tv_pace_stops(block->pace, 0); first = end) {
    end = end_of_panels(kernel, block, first, most_columns);
    const tv_rows residual = tv_rows_from(block->residual, 0, first - block->columns.first);
    summed.columns = results.columns = (tv_span){first, end};
    summed.c = (tv_rows){kernel->sums, sums, {end - first, NULL}};
    summed.residual = kernel_adds ? residual : (tv_rows){0};
    summed.next_b = end < block->columns.end ? tv_gemm_locate(gemm, block->b, end, 0) : block->next_b;
    tv_gemm_multiply(gemm, &summed);
    results.c = tv_rows_from(block->c, 0, first - block->columns.first);
    results.residual = kernel_adds ? (tv_rows){0} : residual;
    tv_gemm_deliver(&results, kernel->sums, sums);
  }
}
