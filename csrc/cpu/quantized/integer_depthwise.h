// A depthwise convolution of bytes. It is described as a quantised product is, with a segment for each tap,
// but column c reads only byte c of each segment. Its filter has one group with one input.
//
// The weights are packed in panels of TV_SUM_COLUMNS channels. A panel is rows of int32: the channels' sums,
// and then a row for each tap. Unsigned weights are stored 128 lower.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/gemm/int8_panels.h"

int64_t tv_integer_depthwise_bytes(const tv_int8_filter *filter);
void tv_integer_depthwise_pack(const tv_int8_filter *filter, const uint8_t *source, tv_span panels,
                               void *packed);
void tv_integer_depthwise_unpack(const tv_int8_filter *filter, const void *packed, uint8_t *source);

// All rows, which must be listed, of some whole panels' channels. A is read in whole vectors.
void tv_integer_depthwise_run(const tv_gemm *gemm, tv_span channels);
