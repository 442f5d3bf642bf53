// A depthwise convolution of bytes, for integer_conv.h. Its filter has one group with one input, and its
// input is channels-last. cpu/micro/depthwise_int8.h has the method.
//
// The weights are packed in rows with 32 bits for each channel: first the channels' sums, and then the rows
// that the microkernel reads. Unsigned weights are stored 128 lower. The filter's `segment_taps` are the taps
// along a line.
#pragma once

#include "cpu/quantized/integer_conv.h"

int64_t tv_integer_depthwise_bytes(const tv_int8_filter *filter);
// A panel is TV_SUM_COLUMNS channels.
void tv_integer_depthwise_pack(const tv_int8_filter *filter, const uint8_t *source, tv_span panels,
                               void *packed);
void tv_integer_depthwise_unpack(const tv_int8_filter *filter, const void *packed, uint8_t *source);

// Sets the convolution's `stretch`, and returns the scratch memory that a thread needs.
size_t tv_integer_depthwise_plan(tv_integer_conv *conv);
void tv_integer_depthwise_run(const tv_integer_conv *conv, const tv_gemm *gemm, const tv_integer_band *band);
