// What a product kernel is: a description, and a microkernel that multiplies some rows of A by one panel of
// B. cpu/gemm/gemm.h builds whole products from these, and knows a kernel only by its description.
//
// To add a kernel, write a file that exports a tv_gemm_family, and give it a row in cpu/gemm/kernels.def.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/cpu.h"
#include "cpu/micro/activation.h"
#include "cpu/micro/rounded_rows.h"
#include "cpu/micro/row_map.h"
#include "tensor/dtype.h"

// Bounds on every kernel, for buffers on the stack.
enum {
  TV_GEMM_MAX_TILE_ROWS = 6,
  TV_GEMM_MAX_COLUMNS = 80,  // of a panel
  TV_GEMM_STREAMS = 4,       // panels that one row takes at once
};

// How B lies in memory.
typedef enum tv_gemm_layout {
  // Packed: panel after panel of a few vectors' width. A panel has a row for each step of the depth, which is
  // padded with zeros to whole vectors.
  TV_GEMM_PANELS,
  TV_GEMM_STRIDED,  // As it was given.
  TV_GEMM_STRIPS,   // Codes with a scale for each block of the depth, as blocks.h describes.
} tv_gemm_layout;

// One call of a microkernel. Strides and offsets count elements of the operand's own type.
typedef struct tv_gemm_call {
  const struct tv_gemm_kernel *kernel;
  int64_t rows;
  int columns;  // at most the kernel's `widest_panel`

  // A row of A is `segment_count` runs of `segment_length` elements, at these offsets from the row's start. A
  // plain matrix has one run; a convolution has one for each line of its window.
  const void *a;
  tv_row_map a_rows;
  const int64_t *segments;
  int64_t segment_count;
  int64_t segment_length;  // whole steps, and at least one

  const void *b;                  // readable to the end of each row's last vector
  int64_t b_stride;               // from one element of the depth to the next
  int64_t b_column_stride;        // only for a kernel that reads a strided B
  const tv_block_layout *blocks;  // only for one that reads strips
  const uint8_t *marks;           // only for one with a `mark`: one for each step
  // If 2, 4 or 8, the depth is split among lanes, for columns too few to fill the vectors: each row of B has
  // that many steps for each column, side by side, and a result is a sum of so many chains. All lanes fit one
  // panel, `segment_length` is a multiple of `split_k`, C's offsets rise, and there is no accumulating.
  int split_k;

  const void *next_b;  // what the next call will read, fetched meanwhile; need not be readable
  int64_t next_bytes;  // how much of it; 0 for as much as this call reads of B

  // All three have the type of the sums.
  void *c;
  tv_row_map c_rows;
  bool accumulate;   // start from C, and not from the bias; only for a kernel that reads panels, or rounded
                     // rows
  const void *bias;  // one for each column, or NULL

  // Only for a kernel that `has_epilogue`. Either may be NULL.
  const float *residual;
  tv_row_map residual_rows;
  const tv_epilogue *epilogue;

  const struct tv_rescale *rescale;  // only for a kernel of bytes: see gemm_int8.h
} tv_gemm_call;

// The bytes to fetch in each of so many steps. More than a line cannot be.
static inline uintptr_t tv_gemm_prefetch_step(const tv_gemm_call *call, int64_t steps) {
  const int64_t line_bytes = 64;
  return (uintptr_t)(call->next_bytes >= steps * line_bytes ? line_bytes
                                                            : (call->next_bytes + steps - 1) / steps);
}

// Rows to be prefetched, which need not be readable.
typedef struct tv_gemm_upcoming_rows {
  const void *data;
  int64_t stride_bytes;
  int64_t bytes;  // of each row; 0 for none
} tv_gemm_upcoming_rows;

enum { TV_GEMM_UPCOMING = 2 };

// C = scale A B + C c_scales, for a caller that keeps one panel and its results in the first-level cache, as
// attention does. The product is summed from zero, so a sum over many calls has only short chains.
typedef struct tv_gemm_small {
  int64_t rows;
  int columns;    // whole vectors, at most the kernel's `small_width`
  int64_t depth;  // whole steps

  const void *a;
  // In elements: from one row to the next. A transposed A lies as a panel does, and this is its width.
  int64_t a_stride;
  bool a_is_transposed;
  const void *b;  // a panel of exactly these columns

  float scale;
  float *c;               // dense
  const float *c_scales;  // one for each column; or NULL, and then C is not read

  // Fetched meanwhile, if A is transposed. Each has a row for each step.
  tv_gemm_upcoming_rows upcoming[TV_GEMM_UPCOMING];
} tv_gemm_small;

// Some rows of a panel, to be filled from a strided matrix of the type of the sums.
typedef struct tv_gemm_piece {
  const void *source;
  int64_t row_stride;
  int64_t column_stride;
  int64_t rows;
  int64_t columns;
  void *target;
  int64_t target_stride;
} tv_gemm_piece;

// A result never depends on how a product is cut into calls, or on the tile that its row falls in.
typedef struct tv_gemm_kernel {
  const char *name;  // as a plan shows it
  tv_cpu_features features;

  tv_dtype a;
  tv_dtype b;
  tv_dtype sums;
  // What it is made for. One that reads panels can also read a strided B whose rows are dense whole vectors,
  // if its step is 1. One that reads a strided B can also read its own panels.
  tv_gemm_layout layout;

  int tile_rows;      // are multiplied at once
  int streamed_rows;  // up to so many are never cut apart, and read B in its order; may be 0
  int lanes;          // columns in a vector; a power of two
  int panel_width;    // the columns at which the tile fills the registers
  int widest_panel;   // a last panel may be so wide, to spare the product a very narrow one
  int small_width;    // the columns at which the tile of `multiply_small` fills the registers
  int step;           // elements of the depth that one instruction takes
  int most_split_k;   // 0 if it cannot split the depth
  // In steps: a deeper product is summed in blocks, since one chain of additions would lose digits.
  int64_t longest_chain;
  bool has_epilogue;
  double rate;  // multiply-adds in a cycle, for cost models

  // Only for a kernel of bytes: see gemm_int8.h. What `multiply` subtracts from each byte of A; if its
  // instruction can saturate, what marks a packed panel of some segments of so many steps; and a depthwise
  // convolution with that instruction.
  int a_offset;
  void (*mark)(int8_t *panel, int64_t segments, int64_t steps, int64_t lanes, uint8_t *marks);
  const struct tv_depthwise_int8 *depthwise;

  // Optional. Rewrites a row of A as the tv_block_prepared_count elements that `multiply` reads in its place.
  void (*pack_a)(const tv_block_layout *blocks, const float *row, float *packed);
  // Only for a kernel of int8 and strips. Makes the rows that are its A, each of which is one segment.
  void (*round_a)(const tv_rounding *rounding);
  // With a step above 1, the rows start at a whole step, and are padded with zeros to one.
  void (*pack_b)(const tv_gemm_piece *piece);
  // Optional. Decodes one strip's steps from `first`, a multiple of 8, up to `end` into a panel.
  void (*pack_strip)(const tv_block_layout *blocks, const char *strip, int64_t first, int64_t end,
                     void *target, int64_t target_stride);

  void (*multiply)(const tv_gemm_call *call);
  // Optional. One row times 2 to TV_GEMM_STREAMS whole panels that lie `panel_bytes` apart. Memory delivers
  // several streams faster than one.
  void (*multiply_row)(const tv_gemm_call *call, int64_t panel_bytes);
  // Every kernel for float32 times panels of float32 has this. For others it is optional.
  void (*multiply_small)(const tv_gemm_small *call);
} tv_gemm_kernel;

// The kernels of one file.
typedef struct tv_gemm_family {
  const tv_gemm_kernel *kernels;
  int count;
} tv_gemm_family;

// The longest chain of the kernels that sum in floats.
#define TV_GEMM_LONGEST_CHAIN 8192
