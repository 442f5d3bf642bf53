// A guess at what int8 does to a convolution's time. Rounding a pixel costs the same for any number of output
// channels, and so does rescaling a block for any number of inputs, so thin layers are faster in floats.
#pragma once

#include "cpu/conv/description.h"

// One group's work for one output pixel.
typedef struct tv_int8_work {
  int64_t outputs;
  int64_t depth;  // of a rounded row
  int64_t block;
  int64_t multiplied;  // rows
  int64_t rounded;     // rows that no earlier pixel has needed
  bool is_window;      // The row is first copied together.
} tv_int8_work;

// Whether it beats the direct method in floats, on a processor with dot products of bytes. The answer is the
// same on every machine, since it decides which weights a file holds rounded.
bool tv_int8_work_gains(const tv_int8_work *work);

// For a convolution that has an encoding: whether this processor is clearly faster with Winograd's method in
// floats, which multiplies less. The answer does not depend on the batch.
bool tv_conv_int8_loses_to_winograd(const tv_micro *micro, const tv_conv *conv);
