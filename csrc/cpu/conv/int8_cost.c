#include "cpu/conv/int8_cost.h"

#include "cpu/conv/conv_int8.h"
#include "cpu/conv/convolver.h"
#include "cpu/conv/winograd.h"

// Fitted on Zen 5, in the cycles of winograd_plan.c.
static const double RESULT_CYCLES = 2;       // for a vector, in floats as in int8
static const double RESCALE_CYCLES = 2.2;    // for a vector of results and a block
static const double LEAST_BLOCK_CYCLES = 3;  // likewise: a tile cannot start and stop faster
static const double RANGE_CYCLES = 32;       // for a block that is rounded
static const double ROUND_CYCLES = 3.2;      // for a vector of it, and again to copy a window's

// Winograd's weights take many times the memory, so it must save a good share of the time, and not only a few
// microseconds.
static const double REQUIRED_GAIN = 1.15;
static const double REQUIRED_CYCLES = 1e5;

static double int8_cycles(const tv_int8_work *work, int64_t lanes, double rate) {
  const double blocks = (double)tv_divide_up(work->depth, work->block);
  const double multiplying =
      (double)work->multiplied * blocks *
      (fmax((double)(work->block * lanes) / rate, LEAST_BLOCK_CYCLES) + RESCALE_CYCLES);
  const double rounding = blocks * RANGE_CYCLES +
                          (work->is_window ? 2 : 1) * ROUND_CYCLES * (double)tv_divide_up(work->depth, lanes);
  return (double)tv_divide_up(work->outputs, lanes) * (multiplying + RESULT_CYCLES) +
         (double)work->rounded * rounding;
}

bool tv_int8_work_gains(const tv_int8_work *work) {
  enum { LANES = 16, FLOAT_RATE = 2 * LANES, INT8_RATE = 4 * FLOAT_RATE };
  // Split-K keeps the vectors of floats full.
  const double multiplies = (double)(work->multiplied * work->depth) * (double)work->outputs;
  return int8_cycles(work, LANES, INT8_RATE) <
         multiplies / FLOAT_RATE + (double)tv_divide_up(work->outputs, LANES) * RESULT_CYCLES;
}

bool tv_conv_int8_loses_to_winograd(const tv_micro *micro, const tv_conv *conv) {
  tv_conv image = *conv;
  tv_convolver integers;
  tv_convolver floats;
  image.axes[TV_CONV_BATCH] = TV_CONV_UNIT_AXIS;
  tv_convolver_init(&integers, micro, &image, false);
  image.encoding = (tv_encoding){0};
  tv_convolver_init(&floats, micro, &image, true);
  if (tv_conv_rounds_windows(conv) || floats.filter.method != TV_CONV_WINOGRAD) {
    return false;
  }
  const tv_int8_work work = {.outputs = conv->channels.outputs,
                             .depth = integers.strips.depth,
                             .block = integers.strips.block,
                             .multiplied = integers.strips.taps,
                             .rounded = 1};
  const double cycles =
      (double)tv_conv_pixels(&image) * int8_cycles(&work, micro->width, integers.gemm_kernel->rate);
  const double rival = tv_winograd_cycles(&floats);
  return rival * REQUIRED_GAIN < cycles && (cycles - rival) * (double)conv->channels.groups > REQUIRED_CYCLES;
}
