// How a B of bytes is packed: group after group, and in each, panel after panel.
//
// A panel starts with the sum of each column, and for a kernel that can saturate with its marks and its
// corrections. Then come the weights, with each segment padded to whole steps. Unsigned ones are stored 128
// lower.
#pragma once

#include "cpu/gemm/panels.h"
#include "cpu/micro/gemm_int8.h"

// Where the bytes lie before they are packed: in a convolution's filter, or in a matrix, which has one tap.
// It keys packed weights, so it has no padding.
typedef struct tv_int8_filter {
  int64_t kernel;  // its index
  int64_t groups;
  int64_t inputs;  // Both of one group.
  int64_t columns;
  int64_t input_stride;
  int64_t column_stride;
  int64_t taps;          // Next to each other.
  int64_t segment_taps;  // How many of them one segment of A covers.
  int64_t is_unsigned;
} tv_int8_filter;

// The best kernel for which to pack so many columns of a group, whose depth is some segments of that length.
const tv_gemm_kernel *tv_gemm_choose_int8(int64_t segments, int64_t length, int64_t columns);

// That of a strided matrix of int8 or uint8.
tv_int8_filter tv_int8_filter_of(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, int64_t depth,
                                 int64_t columns);

// Both count through all groups.
int64_t tv_int8_filter_panels(const tv_int8_filter *filter);
int64_t tv_int8_filter_bytes(const tv_int8_filter *filter);

// Packs some panels into their places in `packed`, which is faster if it is aligned to TV_ALIGNMENT.
void tv_int8_filter_pack(const tv_int8_filter *filter, const uint8_t *source, tv_span panels, void *packed);
void tv_int8_filter_unpack(const tv_int8_filter *filter, const void *packed, uint8_t *source);

typedef struct tv_int8_panel {
  int32_t *sums;
  uint8_t *marks;  // one for each step
  int8_t *weights;
  int64_t width;
  int64_t bytes;  // of it all
} tv_int8_panel;

// The parts of the panel of so many steps and columns that starts there.
tv_int8_panel tv_int8_panel_at(const tv_gemm_kernel *kernel, const void *start, int64_t steps,
                               int64_t columns);
