// The matrix product's microkernel: some rows of A, read in place, times one panel of B. cpu/gemm/gemm.h
// builds whole products from it.
//
// Each result is one chain of multiply-adds in the order of the depth, starting from its bias. So it does not
// depend on how a product is cut into calls, or on the tile that a row falls in.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/activation.h"
#include "cpu/micro/row_map.h"

enum {
  TV_GEMM_MAX_COLUMNS = 80,  // of a panel, on any table
  TV_GEMM_STREAMS = 4,
};

// What the operands hold. Sums are float32 in every format.
typedef enum tv_gemm_format {
  TV_GEMM_FLOAT32,
  TV_GEMM_FLOAT16,   // B only, widened as it is read
  TV_GEMM_BFLOAT16,  // likewise
  // Each "float" of A and of B is two bfloat16 of consecutive depth, so a step of depth stands for two.
  // Subnormal numbers count as zero. Only where tv_gemm_has_pairs.
  TV_GEMM_BFLOAT16_PAIRS,
} tv_gemm_format;

static inline int64_t tv_gemm_element_bytes(tv_gemm_format format) {
  return format == TV_GEMM_FLOAT16 || format == TV_GEMM_BFLOAT16 ? 2 : 4;
}

typedef struct tv_gemm_call {
  int64_t first_row;
  int64_t end_row;
  int columns;  // at most panel_vectors + 1 vectors' worth

  // A row of A is `segment_count` runs of `segment_length` floats, at these offsets from the row's start. A
  // plain matrix has one run; a convolution has one for each line of its window.
  const float *a;
  tv_row_map a_rows;
  const int64_t *segments;
  int64_t segment_count;
  int64_t segment_length;  // at least 1

  tv_gemm_format format;
  // If 2, 4 or 8, B is folded, for columns too few to fill the vectors: each of its rows has that many steps
  // of depth for each column, side by side. It is float32 and packed, all its lanes fit one panel,
  // `segment_length` is a multiple of `split_k`, C's offsets rise, and there is no accumulating. A result is
  // then a sum of `split_k` chains.
  int split_k;
  const void *b;       // a row for each step of depth, readable to the end of its last vector
  int64_t b_stride;    // in elements
  const void *next_b;  // what the next call will read, fetched meanwhile; need not be readable

  // If not zero, so many bytes are fetched from `next_b`, in place of as many as this call reads of B.
  int64_t next_bytes;

  float *c;
  tv_row_map c_rows;
  bool accumulate;        // start from C, and not from the bias
  const float *bias;      // one for each column, or NULL
  const float *residual;  // added at the end, or NULL
  tv_row_map residual_rows;
  const tv_epilogue *epilogue;  // or NULL
} tv_gemm_call;

// The bytes to fetch in each of so many steps. More than a line cannot be.
static inline uintptr_t tv_gemm_prefetch_step(const tv_gemm_call *call, int64_t steps) {
  const int64_t line_bytes = 64;
  return (uintptr_t)(call->next_bytes >= steps * line_bytes ? line_bytes
                                                            : (call->next_bytes + steps - 1) / steps);
}

typedef struct tv_micro_gemm {
  int tile_rows;      // rows multiplied at once
  int panel_vectors;  // the panel's width at which the tile fills the registers
  bool has_pairs;     // whether TV_GEMM_BFLOAT16_PAIRS is compiled in
  void (*multiply)(const tv_gemm_call *call);
  // One row times 2 to TV_GEMM_STREAMS panels of `panel_vectors`, which are not folded and lie `panel_bytes`
  // apart. Memory delivers several streams faster than one.
  void (*multiply_row)(const tv_gemm_call *call, int64_t panel_bytes);
  // Copies a strided matrix into dense rows `target_stride` floats apart, each padded with zeros to whole
  // vectors.
  void (*pack)(const float *source, int64_t row_stride, int64_t column_stride, int64_t rows, int64_t columns,
               float *target, int64_t target_stride);
  // Copies the rows of a panel, whole vectors wide, each multiplied by its `split_k` factors.
  void (*scale)(const float *panel, const float *factors, int split_k, int64_t rows, int64_t width,
                float *target);
} tv_micro_gemm;
