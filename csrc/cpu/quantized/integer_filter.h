// Quantised weights, packed for cpu/micro/dot.h: group after group, and in each, panel after panel.
//
// A panel holds each column's sum, then its weights, then the marks of its large steps, and one more that
// says whether it is packed for `dot->wide`. Unsigned weights are stored 128 lower, and so must their zero
// points be.
#pragma once

#include "base/checked.h"
#include "cpu/micro/dot.h"

// It keys the packed weights, so it has no padding.
typedef struct tv_integer_filter {
  int64_t groups;
  int64_t inputs;  // Both of one group.
  int64_t outputs;
  int64_t taps;          // Next to each other in the source.
  int64_t segment_taps;  // How many of them one segment of A covers.
  int64_t input_stride;  // Both in the source.
  int64_t output_stride;
  int64_t is_unsigned;
  int64_t depthwise;  // There is then one group with one input, and each output reads its own channel.

  // Set by tv_integer_filter_settle.
  int64_t has_marks;
  int64_t may_be_wide;
  int64_t steps;
  int64_t width;
  int64_t panels;  // Of one group.
  int64_t weights_offset;
  int64_t marks_offset;
  int64_t panel_bytes;
} tv_integer_filter;

void tv_integer_filter_settle(tv_integer_filter *filter);

static inline size_t tv_integer_filter_bytes(const tv_integer_filter *filter) {
  return (size_t)(filter->groups * filter->panels * filter->panel_bytes);
}

// Packs the panels from `first` up to `end`, counted through all groups, into their places in `packed`.
void tv_integer_filter_pack(const tv_integer_filter *filter, const uint8_t *source, int64_t first,
                            int64_t end, void *packed);
void tv_integer_filter_unpack(const tv_integer_filter *filter, const void *packed, uint8_t *source);
