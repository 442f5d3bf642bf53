// Leaves out the taps that see nothing but padding.
//
// Along an axis, the outputs fall into a few stretches, within each of which the same taps lie inside the
// input. On a clipped axis each stretch is a convolution of its own, with a shorter window and no padding.
// Every such region reads its weights again, so this pays only where much of the window is padding: under
// wide dilations, and on axes hardly longer than the window.
#pragma once

#include "cpu/conv/description.h"

// Chooses the axes along which the direct method should leave out taps in the padding, and returns the share
// of its work that is then left.
double tv_conv_choose_clipping(const tv_conv *conv, unsigned *out_axes);

// Some outputs, with the taps that they need, as a convolution of its own.
typedef struct tv_conv_region {
  tv_span outputs[TV_CONV_AXES];
  tv_span taps[TV_CONV_AXES];
  tv_conv conv;  // its y_offset counts from the whole's first output
} tv_conv_region;

// Steps through the regions, starting from one that is zeroed. False after the last.
bool tv_conv_next_region(const tv_conv *whole, unsigned axes, tv_conv_region *region);
