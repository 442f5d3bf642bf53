// The product layer: C = epilogue(A B + bias + residual), for every operator and every type. Start here.
//
// It knows a kernel only by its description (cpu/micro/gemm.h), and does the rest for all of them: packing,
// blocking for the caches, long sums, sharing among threads, and rounding the results. Its entry has the
// three stages of backend/kernel.h:
//
//   tv_gemm_prepare  packs a constant B once. A caller with weights of its own kind uses panels.h instead.
//   tv_gemm_plan     chooses the kernel, and says how much scratch memory a thread needs.
//   tv_gemm_run      multiplies.
//
//   tv_gemm gemm = {.rows = m, .columns = n, .depth = k, .a = {TV_FLOAT64, a, {k}},
//                   .b = tv_gemm_strided(TV_FLOAT64, b, n, 1), .c = {TV_FLOAT64, c, {n}}};
//   gemm.scratch = allocate(tv_gemm_plan(&gemm));
//   tv_gemm_run(&gemm, NULL);
//
// The results are the same, bit for bit, however a product is cut into parts. To follow a run, read share.c,
// part.c and block.c in that order. A quantised product ends in int8.c instead of block.c.
#pragma once

#include "backend/kernel.h"
#include "cpu/gemm/panels.h"
#include "cpu/gemm/quantization.h"

// A matrix whose rows are dense, but may lie anywhere.
typedef struct tv_rows {
  tv_dtype dtype;
  const void *data;
  tv_row_map map;
} tv_rows;

// Leaves a segment out, with those rows of B.
#define TV_GEMM_SKIP INT64_MIN

typedef struct tv_gemm {
  // What packed panels were made for. For any other B, tv_gemm_plan sets it.
  const tv_gemm_kernel *kernel;
  int64_t rows;
  int64_t columns;
  int64_t depth;

  // Of any type. If that is not the kernel's, a few rows at a time are converted just before their use.
  tv_rows a;
  // For a convolution, whose A has the kernel's type and whose B is packed: a row is this many equal runs, at
  // these offsets from its start. NULL for a plain matrix. None may be skipped under split-K.
  const int64_t *segments;
  int64_t segment_count;

  // What the kernel cannot read as it lies is packed a few columns at a time, just before their use.
  tv_gemm_matrix b;
  int split_k;  // of packed panels: see split_k.h

  // Of any type. A result is rounded once, after the epilogue. Integers wrap.
  tv_rows c;
  int64_t c_first_column;       // for a C that holds only the columns from this one on
  const void *bias;             // optional: one for each column, of the type of the sums
  tv_rows residual;             // optional; must not overlap C
  const tv_epilogue *epilogue;  // optional, and only for floats

  // Optional. With it, A and B are bytes and no segment may be skipped. A's segments, if it has them, must be
  // readable to whole steps, and a B for them is packed as int8_panels.h says.
  const tv_gemm_quantization *quantization;
  // For a quantised convolution. If above 1, the columns are so many equal groups, and each of them reads A
  // `group_stride` further on than the one before.
  int64_t groups;
  int64_t group_stride;

  // Optional. The packed B that this thread will want next, to be prefetched. Or, for a B that stays in the
  // cache anyway, what else it will read next.
  const void *next_b;
  const void *upcoming;
  int64_t upcoming_bytes;

  tv_team *team;          // optional: shares the work, and lets an interruption end it
  char *scratch;          // aligned to TV_ALIGNMENT
  size_t scratch_stride;  // from one member's to the next
} tv_gemm;

// Products of one shape, over some batch axes.
typedef struct tv_gemm_stack {
  int rank;
  struct tv_gemm_axis {
    int64_t size;
    // From one product's operand to the next one's, in bytes; 0 where it is broadcast.
    int64_t a;
    int64_t b;
    int64_t c;
    int64_t bias;
    int64_t residual;
  } axes[TV_MAX_RANK];
} tv_gemm_stack;

// A constant B, packed in the form that holds its dtype or its encoding.
typedef struct tv_gemm_weights {
  const tv_gemm_kernel *kernel;  // NULL for strips
  tv_gemm_matrix b;
  bool wants_rounded_a;
  int64_t matrix_bytes;  // from one matrix of a stack to the next
} tv_gemm_weights;

// The constant is floats, and is not empty. It holds one matrix after another, each of them row-major, or
// column-major if `transposed`. Strips can be made for an A that is `rounded`, as rounded.h says.
TV_MUST_USE tv_status tv_gemm_prepare(tv_weights *weights, const tv_constant *constant, int64_t depth,
                                      int64_t columns, bool transposed, bool rounded,
                                      tv_gemm_weights *out_weights);

// Reads no operands. Returns the scratch memory that each thread needs, which also serves fewer rows. A
// product of packed floats and an A of their kernel's type needs no scratch memory, and so no plan.
size_t tv_gemm_plan(tv_gemm *gemm);
// The same for an operator's product: sees to the step's scratch memory, and names its algorithm.
void tv_gemm_plan_step(tv_resize *resize, tv_gemm *gemm);

// The whole product, or with a `stack` all of them, shared among the team.
void tv_gemm_run(const tv_gemm *gemm, const tv_gemm_stack *stack);

// Gives a product the call's team, and its members' scratch memory.
static inline void tv_gemm_lend(tv_gemm *gemm, const tv_call *call) {
  gemm->team = call->team;
  gemm->scratch = call->worker_scratch;
  gemm->scratch_stride = call->worker_scratch_stride;
}

// The rest is for a caller that shares out larger work itself, as a convolution does. These two compute on
// the calling thread, with `gemm->scratch` as its own.

// Some rows of some columns. Those start at a whole number of the kernel's lanes within their group, and are
// all under split-K.
void tv_gemm_run_part(const tv_gemm *gemm, tv_span rows, tv_span columns);
// One of `shares` equal shares. They need not be rectangles, so a few shares of a small product still come
// out even.
void tv_gemm_run_share(const tv_gemm *gemm, int64_t shares, int64_t share);
// How many shares to make of so many rows times a B of so many elements.
int64_t tv_gemm_share_count(const tv_gemm_kernel *kernel, int64_t rows, double b_count, int threads);

// The same matrix from that row and column on.
static inline tv_rows tv_rows_from(tv_rows rows, int64_t row, int64_t column) {
  const bool listed = rows.map.offsets != NULL;
  rows.data = tv_gemm_advance(rows.data, (listed ? 0 : row * rows.map.stride) + column, rows.dtype);
  rows.map.offsets = listed ? rows.map.offsets + row : NULL;
  return rows;
}
