// Depthwise convolutions of bytes, exactly. Each product kernel of bytes has one, with the same instruction.
//
// That instruction adds up the bytes within a lane, where an image has different channels. So a few lines of
// the window are first interleaved, into a lane for each channel. One multiply then takes a tap of all those
// lines, and the interleaved pixel serves every window that covers it.
#pragma once

#include "cpu/micro/quantize.h"

#define TV_DEPTHWISE_PADDING INT64_MIN  // in place of a line's offset

// A stretch of some lines of output, for up to TV_SUM_COLUMNS channels.
typedef struct tv_depthwise_int8_call {
  const uint8_t *x;
  int64_t pixel_stride;
  int64_t width;  // of a line of the input
  int64_t channels;
  uint8_t flip;     // makes a byte unsigned
  uint8_t padding;  // as `x` would have it

  // For each line of output, the offsets of the lines under it, in `groups` of as many as share a lane.
  const int64_t *lines;
  int64_t line_count;
  int64_t groups;
  int64_t taps;      // along a line
  int64_t outputs;   // in the stretch
  bool only_scales;  // There is one tap, and neither padding nor `zero_points`, as in a batch norm.

  // Which pixels are interleaved: `runs` of `run_length` that are `run_step` apart. The first run starts at
  // `first_input`, perhaps in the padding, and each other one `run_distance` further on.
  int64_t first_input;
  int64_t runs;
  int64_t run_length;
  int64_t run_step;
  int64_t run_distance;
  // From one window to the next among those pixels, and from one tap to the next.
  int64_t output_step;
  int64_t tap_step;
  uint32_t *room;  // aligned; for TV_SUM_COLUMNS lanes of each of those pixels in each group

  // For each group and tap, a row with a lane for each channel. All are readable to whole vectors.
  const uint32_t *weights;
  int64_t weight_stride;
  const uint32_t *zero_points;  // optional: what to subtract from them, in rows of TV_SUM_COLUMNS
  const int32_t *starts;        // what each channel's sums start from

  // The results are bytes, or without a `rescale` sums, in rows that are TV_SUM_COLUMNS apart.
  const tv_rescale *rescale;
  int32_t *sums;
  int64_t line_rows;  // from one line's results to the next one's
} tv_depthwise_int8_call;

typedef struct tv_depthwise_int8 {
  int lines;  // that share a lane: four as bytes, or two in 16 bits
  void (*convolve)(const tv_depthwise_int8_call *call);
} tv_depthwise_int8;
