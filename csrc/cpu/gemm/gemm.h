// Float matrix products, for any kernel that needs one: C = epilogue(A B + bias + residual).
//
// A is read in place. B is packed first, into panels of a few vectors' width, each of which holds its whole
// depth in one run of memory. The results are the same, bit for bit, however a product is cut into parts.
//
//   tv_gemm_pack(micro, (tv_matrix){b, n, 1}, k, n, packed);  // tv_gemm_packed_count(micro, k, n) floats
//   tv_gemm_run(micro, &(tv_gemm){.rows = m, .columns = n, .depth = k, .a = a, .a_rows = {k},
//                                 .b = packed, .c = c, .c_rows = {n}});
#pragma once

#include "base/checked.h"
#include "base/threads.h"
#include "cpu/micro/gemm.h"
#include "cpu/micro/narrow.h"

#define TV_GEMM_SKIP INT64_MIN

// Strides count floats.
typedef struct tv_matrix {
  const float *data;
  int64_t row_stride;
  int64_t column_stride;
} tv_matrix;

typedef struct tv_gemm {
  int64_t rows;
  int64_t columns;
  int64_t depth;

  const float *a;  // each row dense
  tv_row_map a_rows;
  // For a convolution: a row is this many equal runs, at these offsets from its start. NULL for a plain
  // matrix. Unless B is folded, an offset of TV_GEMM_SKIP leaves its run out, with those rows of B.
  const int64_t *segments;
  int64_t segment_count;

  // With pairs, A and B are still counted in floats: `depth` and A's offsets are half those in bfloat16.
  tv_gemm_format format;
  int split_k;     // see tv_gemm_choose_split_k
  const float *b;  // 16-bit formats too, though they fill only half the floats
  // Zero if B is packed. Otherwise B is read in place, which pays when there are few rows: its rows are
  // dense, this far apart, and `columns` is a multiple of micro->width.
  int64_t b_stride;
  const float *next_b;  // optional: the packed B that this thread will want next, to be prefetched

  // Optional, for a B that stays in the cache anyway: what this thread will read after each call, to be
  // prefetched in its place.
  const void *upcoming;
  int64_t upcoming_bytes;

  // If float16 or bfloat16, C and the residual hold that type, their maps count its elements, and there is no
  // accumulating. A result is rounded once, after the epilogue.
  tv_dtype c_dtype;
  float *c;  // each row dense
  tv_row_map c_rows;
  int64_t c_first_column;  // for a C that holds only the columns from this one on
  bool accumulate;         // add to what C holds, in place of the bias
  const float *bias;       // optional, one for each column
  const float *residual;   // optional; must not overlap C
  tv_row_map residual_rows;
  bool wide_residual;           // it is float32 even if C is not; only with a stride for its map
  const tv_epilogue *epilogue;  // optional
  tv_team *team;                // optional: lets an interruption end a long product within a task
} tv_gemm;

// The indices from `first` up to, but not including, `end`.
typedef struct tv_span {
  int64_t first;
  int64_t end;
} tv_span;

enum {
  TV_GEMM_ROW_UNIT = 12,         // whole tiles of four or six rows
  TV_GEMM_LONGEST_CHAIN = 8192,  // a deeper product is summed in blocks
  // A B that is packed on the way is taken in equal slices of at most this depth, to bound the copy.
  TV_GEMM_SLICE = 8 * TV_GEMM_LONGEST_CHAIN,
};

static inline int64_t tv_gemm_panel_width(const tv_micro *micro) {
  return (int64_t)micro->gemm->panel_vectors * micro->width;
}

// Vector widths are powers of two.
static inline int64_t tv_gemm_padded_width(const tv_micro *micro, int64_t columns) {
  return (columns + micro->width - 1) & -(int64_t)micro->width;
}

int64_t tv_gemm_panel_count(const tv_micro *micro, int64_t columns);

// The columns of one panel. In a packed B its rows start at float `first * depth`, and are padded to whole
// vectors.
tv_span tv_gemm_panel_columns(const tv_micro *micro, int64_t columns, int64_t panel);

// The same for the panel in which a column lies.
tv_span tv_gemm_panel_around(const tv_micro *micro, int64_t columns, int64_t column);

// The floats in a packed B. Align them to 64 bytes for speed.
int64_t tv_gemm_packed_count(const tv_micro *micro, int64_t depth, int64_t columns);

void tv_gemm_pack(const tv_micro *micro, tv_matrix b, int64_t depth, int64_t columns, float *packed);

// Packs only some panels, into their places in the whole of `packed`.
void tv_gemm_pack_panels(const tv_micro *micro, tv_matrix b, int64_t depth, int64_t columns, tv_span panels,
                         float *packed);

// Whether this table, on this processor, multiplies TV_GEMM_BFLOAT16_PAIRS.
bool tv_gemm_has_pairs(const tv_micro *micro);

// Turns a panel that is packed as float32 into another format. `depth` counts the source's rows, and `width`
// is padded. With pairs an odd depth gains a row of zeros. Returns the floats that it has filled.
int64_t tv_gemm_narrow_panel(const tv_micro *micro, tv_gemm_format format, const float *panel, int64_t depth,
                             int64_t width, float *target);

// How best to fold a B of few columns (see tv_gemm_call), or 1. The fold divides `run`, which must divide
// the length of every segment. A folded product is cut by rows only.
int tv_gemm_choose_split_k(const tv_micro *micro, int64_t depth, int64_t columns, int64_t run);

// Folds a B that is packed as usual, into tv_gemm_packed_count(micro, depth / fold, columns * fold) floats.
void tv_gemm_pack_split_k(const tv_micro *micro, int split_k, const float *packed, int64_t depth,
                          int64_t columns, float *target);

// Copies a packed float32 B, which may be folded, with each step of its depth multiplied by a factor.
void tv_gemm_scale_depth(const tv_micro *micro, int split_k, const float *packed, int64_t depth,
                         int64_t columns, const float *factors, float *target);

// Packs B in any format, into tv_gemm_packed_count_as floats.
void tv_gemm_pack_as(const tv_micro *micro, tv_gemm_format format, tv_matrix b, int64_t depth,
                     int64_t columns, float *packed);
int64_t tv_gemm_packed_count_as(const tv_micro *micro, tv_gemm_format format, int64_t depth, int64_t columns);

// The whole product, on the calling thread.
void tv_gemm_run(const tv_micro *micro, const tv_gemm *gemm);

// Some rows of some panels, on the calling thread.
void tv_gemm_run_part(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span panels);

// The same for some columns, which start at a multiple of the vector's width.
void tv_gemm_run_columns(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span columns);

// What that does past TV_GEMM_LONGEST_CHAIN.
void tv_gemm_run_deep(const tv_micro *micro, const tv_gemm *gemm, tv_span rows, tv_span columns);

// One chain over some steps of the depth, which are whole segments or lie within one. It is for a few rows,
// and a float32 C that starts at the first of these columns. There is no residual and no epilogue.
void tv_gemm_run_steps(const tv_micro *micro, const tv_gemm *gemm, tv_span columns, tv_span steps);

// One of `shares` equal shares of the work. Unlike the parts below they need not be rectangles, so a few
// shares of a small product still come out even.
void tv_gemm_run_share(const tv_micro *micro, const tv_gemm *gemm, int64_t shares, int64_t share);

// How many shares to make of so many rows times a B of so many elements.
int64_t tv_gemm_share_count(int64_t rows, double b_count, int threads);

// A product cut into row_parts * panel_parts tasks for a thread pool.
typedef struct tv_gemm_split {
  int64_t row_parts;
  int64_t panel_parts;
} tv_gemm_split;

tv_gemm_split tv_gemm_split_choose(const tv_micro *micro, int64_t rows, int64_t columns, int64_t depth,
                                   int threads);

// The same for a product whose rows overlap in memory, or that stands for several.
typedef struct tv_gemm_extent {
  int64_t rows;
  int64_t panels;
  double a_floats;
  double b_floats;
} tv_gemm_extent;

tv_gemm_split tv_gemm_split_extent(tv_gemm_extent extent, int threads);

typedef struct tv_gemm_part {
  tv_span rows;
  tv_span panels;
} tv_gemm_part;

tv_gemm_part tv_gemm_split_part(const tv_micro *micro, const tv_gemm *gemm, tv_gemm_split split,
                                int64_t task);

void tv_gemm_run_task(const tv_micro *micro, const tv_gemm *gemm, tv_gemm_split split, int64_t task);

// Part `index` of `count` things cut into `parts` nearly equal parts, at multiples of `unit`.
static inline tv_span tv_span_part(int64_t count, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = tv_divide_up(count, unit);
  const int64_t end = units * (index + 1) / parts * unit;
  return (tv_span){units * index / parts * unit, tv_min(end, count)};
}
