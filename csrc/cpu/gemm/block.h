// What the files of the product layer share. Everybody else uses gemm.h.
#pragma once

#include "cpu/gemm/gemm.h"

enum {
  // Keeps a shallow block of A, and the results of a panel, in the first-level cache. Blocks are made equal,
  // which may make them half as high again.
  TV_GEMM_BLOCK_ROWS = 96,
  TV_GEMM_MAX_BLOCK_ROWS = TV_GEMM_BLOCK_ROWS * 3 / 2 + 2 * TV_GEMM_MAX_TILE_ROWS,
  TV_GEMM_MAX_INT8_ROWS = 768,  // in a block of a quantised product
  TV_GEMM_DEEP_STEPS = 512,     // summed at a time by deep.c: enough multiplies to pay for adding their sums
  TV_GEMM_DEEP_COLUMNS = 256,   // the most that it sums at a time
};

// Decisions, in plan.c. Each is a function of the product alone, so a plan and its runs agree.

static inline bool tv_gemm_is_deep(const tv_gemm *gemm) {
  return gemm->depth > gemm->kernel->longest_chain &&
         gemm->depth / gemm->kernel->step > gemm->kernel->longest_chain;
}

static inline bool tv_gemm_packs_a(const tv_gemm *gemm) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const bool needs_padding = gemm->segments == NULL && (gemm->depth & (kernel->step - 1)) != 0;
  return (gemm->a.dtype != kernel->a || kernel->pack_a != NULL || needs_padding) && gemm->depth > 0;
}

bool tv_gemm_reads_in_place(const tv_gemm *gemm);

static inline bool tv_gemm_packs_b(const tv_gemm *gemm) {
  return gemm->b.layout != TV_GEMM_PANELS && !tv_gemm_reads_in_place(gemm);
}

// The columns of B that are packed at a time.
int64_t tv_gemm_chunk_columns(const tv_gemm *gemm);
// The depth of one pass over a panel.
int64_t tv_gemm_pass_depth(const tv_gemm *gemm);
// Into how many equal blocks to cut so many rows, so that one stays in the cache while B passes by.
int64_t tv_gemm_block_count(const tv_gemm *gemm, int64_t rows);
// A thread's scratch memory has so many bytes for a chunk of B, and then so many for a block of A with rows
// so far apart.
int64_t tv_gemm_b_room(const tv_gemm *gemm);
int64_t tv_gemm_a_room(const tv_gemm *gemm);
int64_t tv_gemm_packed_a_stride(const tv_gemm *gemm, int64_t depth);

static inline void *tv_rows_at(tv_rows rows, int64_t row) {
  return tv_gemm_advance(rows.data, tv_row_map_at(rows.map, row), rows.dtype);
}

// Whether rows of so many columns follow each other without gaps.
static inline bool tv_rows_are_joined(tv_rows rows, int64_t columns) {
  return rows.map.offsets == NULL && rows.map.stride == columns;
}

void tv_rows_convert(tv_rows source, tv_rows target, int64_t rows, int64_t columns);

// Some of B, as the kernel reads it.
typedef struct tv_gemm_view {
  const char *data;
  tv_span steps;
  tv_span columns;  // Panels are counted from the first of them.
  bool is_packed;
  int64_t element_bytes;
  int64_t row_stride;  // These two only if it is not packed.
  int64_t column_stride;
} tv_gemm_view;

// At least these steps and columns: where they lie, or packed into the scratch memory.
tv_gemm_view tv_gemm_take_b(const tv_gemm *gemm, tv_span steps, tv_span columns);
// Likewise these rows. If they are packed, they hold only these steps.
tv_rows tv_gemm_take_a(const tv_gemm *gemm, tv_span rows, tv_span steps);

static inline tv_span tv_gemm_view_panel(const tv_gemm_kernel *kernel, const tv_gemm_view *view,
                                         int64_t column) {
  const int64_t first = view->columns.first;
  const tv_span panel = tv_gemm_panel_around(kernel, view->columns.end - first, column - first);
  return (tv_span){first + panel.first, first + panel.end};
}

// Where the view has that column at that step of the depth.
const void *tv_gemm_locate(const tv_gemm *gemm, const tv_gemm_view *view, int64_t column, int64_t step);

// What is left of the memory that a product prefetches for its caller.
typedef struct tv_gemm_upcoming {
  uintptr_t address;
  double bytes_per_multiply;
} tv_gemm_upcoming;

// A few rows times some columns, over some steps. A, C and the residual start at the block's first row, and
// the last two at its first column.
typedef struct tv_gemm_block {
  int64_t rows;
  tv_span columns;
  tv_span steps;      // Whole segments, or within one.
  int64_t max_depth;  // Of one pass.
  tv_rows a;
  int64_t a_first_step;  // A lacks the steps before this one.
  const tv_gemm_view *b;
  tv_rows c;
  const void *bias;  // Of all columns.
  tv_rows residual;
  const tv_epilogue *epilogue;  // NULL if it would change nothing.
  const void *next_b;
  tv_gemm_upcoming *upcoming;  // Optional, like the next.
  tv_pace *pace;
} tv_gemm_block;

// Whether the kernel can write the results itself.
static inline bool tv_gemm_is_direct(const tv_gemm_kernel *kernel, const tv_gemm_block *block) {
  const bool has_residual = block->residual.data != NULL;
  return block->c.dtype == kernel->sums &&
         (kernel->has_epilogue ? !has_residual || block->residual.dtype == kernel->sums
                               : !has_residual && block->epilogue == NULL);
}

// For a block whose results the kernel can write itself; and for any other, by way of the stack.
void tv_gemm_multiply(const tv_gemm *gemm, const tv_gemm_block *block);
void tv_gemm_multiply_buffered(const tv_gemm *gemm, const tv_gemm_block *block);
// Makes a block's results from its sums, which are dense, and are overwritten.
void tv_gemm_deliver(const tv_gemm_block *block, tv_dtype dtype, void *sums);

// A block of a quantised product.
void tv_gemm_multiply_int8(const tv_gemm *gemm, const tv_gemm_view *b, tv_span rows, tv_span columns,
                           tv_pace *pace);

// Whether the whole product is one call of its kernel on the operands as they lie, and then that call.
bool tv_gemm_as_one_call(const tv_gemm *gemm, tv_gemm_call *out_call);

// The block of those rows and columns, without A and B.
tv_gemm_block tv_gemm_cut_block(const tv_gemm *gemm, tv_span rows, tv_span columns);
void tv_gemm_run_deep(const tv_gemm *gemm, tv_span rows, tv_span columns);
