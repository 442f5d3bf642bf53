// The direct method in int8: its A is rounded rows, and its B is strips (cpu/gemm/rounded.h). The weights'
// encoding says what a row is.
//
// - If their blocks run along the input channels, a row is one pixel, and each tap is a segment of A. Pixels
//   are rounded as a box is staged, so they stay in the thread's cache, and padding is bytes of zero.
// - If they run along a whole filter, as suits an image of few channels, a row is one window. The box is
//   staged by planes as floats, and its windows are then copied out and rounded.
//
// Either way a scale depends on nothing that the result would not depend on in floats.
#pragma once

#include "backend/weights.h"
#include "cpu/conv/description.h"

// Whether weights in that encoding, of which a group has so many input channels, round whole windows.
static inline bool tv_encoding_spans_windows(tv_encoding encoding, int64_t inputs) {
  return encoding.block > 0 && encoding.length != inputs;
}

static inline bool tv_conv_rounds_windows(const tv_conv *conv) {
  return tv_encoding_spans_windows(conv->encoding, conv->channels.inputs);
}

static inline bool tv_conv_rounds_pixels(const tv_conv *conv) {
  return conv->encoding.block > 0 && !tv_conv_rounds_windows(conv);
}

// Sets the strips and the kernel.
void tv_conv_int8_init(tv_convolver *convolver);

// Of one group.
int64_t tv_conv_int8_packed_bytes(const tv_convolver *convolver);
TV_MUST_USE tv_status tv_conv_int8_pack(tv_weights *weights, const tv_constant *constant,
                                        const tv_convolver *convolver, const void **out_packed);

// The memory in which so many windows are rounded. It begins with their rows.
int64_t tv_conv_window_bytes(const tv_convolver *convolver, int64_t windows);
// For a product whose A is the windows, in floats.
void tv_conv_round_windows(const tv_gemm *gemm, char *room);
