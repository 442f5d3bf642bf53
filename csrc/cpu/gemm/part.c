// Cuts one thread's part of a product into blocks that suit the second-level cache.
//
// A block of A's rows stays in that cache while the panels of B pass by, and each panel is prefetched during
// the one before it. So B may be cold, and is read from further away only once for each block of rows. A B
// that has to be packed goes through in chunks of columns, each small enough to stay in the cache as well.
#include "cpu/gemm/block.h"

tv_gemm_block tv_gemm_cut_block(const tv_gemm *gemm, tv_span rows, tv_span columns) {
  const tv_epilogue *epilogue = gemm->epilogue;
  return (tv_gemm_block){.rows = tv_span_length(rows),
                         .columns = columns,
                         .steps = {0, gemm->depth},
                         .max_depth = gemm->depth,
                         .c = tv_rows_from(gemm->c, rows.first, columns.first - gemm->c_first_column),
                         .bias = gemm->bias,
                         .residual = tv_rows_from(gemm->residual, rows.first, columns.first),
                         .epilogue = epilogue != NULL && !tv_epilogue_is_none(epilogue) ? epilogue : NULL};
}

// Without advice, what lies after these columns in memory: weights are stored in the order of their use.
static const void *guess_next_b(const tv_gemm *gemm, const tv_gemm_view *b, tv_span columns) {
  if (gemm->next_b != NULL) {
    return gemm->next_b;
  }
  if (columns.end < b->columns.end) {
    return tv_gemm_locate(gemm, b, columns.end, 0);
  }
  const bool is_stored = gemm->b.layout == TV_GEMM_PANELS;
  return b->data + (is_stored ? tv_gemm_packed_bytes(gemm->kernel, gemm->depth, gemm->columns) : 0);
}

static void run_chunk(const tv_gemm *gemm, tv_span rows, tv_span columns, tv_gemm_upcoming *upcoming,
                      tv_pace *pace) {
  const tv_span steps = {0, gemm->depth};
  const tv_gemm_view b = tv_gemm_take_b(gemm, steps, columns);
  const int64_t count = tv_span_length(rows);
  const int64_t blocks = tv_gemm_block_count(gemm, count);
  // One tile reads nothing twice.
  const int64_t max_depth = count > gemm->kernel->tile_rows ? tv_gemm_pass_depth(gemm) : gemm->depth;
  for (int64_t index = 0; index < blocks && !tv_pace_stops(pace, 0); index++) {
    const tv_span part =
        blocks > 1 ? tv_span_part(count, tv_gemm_row_unit(gemm->kernel), blocks, index) : (tv_span){0, count};
    const tv_span some = {rows.first + part.first, rows.first + part.end};
    if (gemm->quantization != NULL) {
      tv_gemm_multiply_int8(gemm, &b, some, columns, pace);
      continue;
    }
    tv_gemm_block block = tv_gemm_cut_block(gemm, some, columns);
    block.max_depth = max_depth;
    block.a = tv_gemm_take_a(gemm, some, steps);
    block.b = &b;
    block.next_b =
        index + 1 < blocks ? tv_gemm_locate(gemm, &b, columns.first, 0) : guess_next_b(gemm, &b, columns);
    block.upcoming = upcoming;
    block.pace = pace;
    (tv_gemm_is_direct(gemm->kernel, &block) ? tv_gemm_multiply : tv_gemm_multiply_buffered)(gemm, &block);
  }
}

bool tv_gemm_as_one_call(const tv_gemm *gemm, tv_gemm_call *out_call) {
  static const int64_t whole_row = 0;
  const tv_gemm_kernel *kernel = gemm->kernel;
  const tv_gemm_block block = tv_gemm_cut_block(gemm, (tv_span){0, gemm->rows}, (tv_span){0, gemm->columns});
  *out_call = (tv_gemm_call){.kernel = kernel,
                             .rows = gemm->rows,
                             .columns = (int)tv_min(gemm->columns, kernel->widest_panel),
                             .a_rows = gemm->a.map,
                             .segments = &whole_row,
                             .segment_count = 1,
                             .segment_length = gemm->depth,
                             .b_stride = gemm->b.row_stride,
                             .b_column_stride = gemm->b.column_stride,
                             .c_rows = gemm->c.map,
                             .residual_rows = gemm->residual.map,
                             .epilogue = block.epilogue};
  return gemm->b.layout == TV_GEMM_STRIDED && tv_gemm_reads_in_place(gemm) && !tv_gemm_packs_a(gemm) &&
         tv_gemm_is_direct(kernel, &block) && out_call->columns == gemm->columns &&
         gemm->rows <= TV_GEMM_BLOCK_ROWS && gemm->depth > 0 && !tv_gemm_is_deep(gemm);
}

void tv_gemm_run_part(const tv_gemm *gemm, tv_span rows, tv_span columns) {
  if (rows.first >= rows.end || columns.first >= columns.end) {
    return;
  }
  if (tv_gemm_is_deep(gemm)) {
    tv_gemm_run_deep(gemm, rows, columns);
    return;
  }
  tv_gemm_upcoming upcoming = {(uintptr_t)gemm->upcoming, 0};
  const bool fetches = gemm->upcoming_bytes > 0 && gemm->depth > 0;
  if (fetches) {
    upcoming.bytes_per_multiply =
        (double)gemm->upcoming_bytes /
        ((double)tv_span_length(rows) * (double)(tv_span_length(columns) * gemm->depth));
  }
  tv_pace pace = {.team = gemm->team};
  const bool packs = tv_gemm_packs_b(gemm);
  const int64_t chunk = packs ? tv_gemm_chunk_columns(gemm) : tv_span_length(columns);
  for (int64_t first = columns.first; first < columns.end; first += chunk) {
    const tv_span some = {first, tv_min(first + chunk, columns.end)};
    if (tv_pace_stops(&pace, packs ? tv_span_length(some) * gemm->depth : 0)) {
      return;
    }
    run_chunk(gemm, rows, some, fetches ? &upcoming : NULL, &pace);
  }
}
