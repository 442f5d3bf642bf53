// Runs a chain of stages over channels-last images, on memory and apart from any graph.
//
// A pass takes a band of lines through several stages, with the lines between them in the thread's own cache.
// Each such buffer slides down the image and keeps what the next band needs again, so only where two threads
// meet is a line computed twice. On a small image that would be too many, and the weights would outweigh it
// anyway. There the chain is cut into passes that threads share by channels.
//
// Every result is the same sum in the same order however the work is cut, so the choice may depend on the
// team.
#pragma once

#include "base/region.h"
#include "cpu/conv/convolver.h"
#include "cpu/micro/pixels.h"
#include "cpu/micro/rounded_rows.h"
#include "tensor/numbers.h"

typedef enum tv_stage_kind {
  TV_STAGE_CONVERT,  // changes the dtype, applies the gate, or both
  TV_STAGE_ROUND,    // makes the rounded rows that a pointwise stage in int8 multiplies
  TV_STAGE_POINTWISE,
  TV_STAGE_DENSE,  // only as the first
  TV_STAGE_DEPTHWISE,
  TV_STAGE_MAX_POOL,
} tv_stage_kind;

typedef struct tv_stage {
  tv_stage_kind kind;
  tv_conv_axis down;  // their strides in memory are not used
  tv_conv_axis along;
  int64_t inputs;  // channels
  int64_t outputs;
  tv_dtype x_dtype;
  tv_dtype y_dtype;
  bool gated;         // only the first; a pointwise stage puts the gate into a copy of its weights
  bool rounds;        // its float32 results stand for float16 ones, and must overflow as those do
  bool has_residual;  // only a pointwise stage at the end
  bool is_residual;   // its results are that residual, in place of the operand
  const tv_convolver *convolver;  // for convolutions; for rounding, the next stage's
  const void *packed;
  tv_magnitudes magnitudes;  // of those weights, if they take the gate
  const float *bias;
  tv_epilogue epilogue;

  // All that the plan needs to know of a convolution.
  int64_t weight_bytes;
  int64_t scratch_bytes;
  double rate;      // multiply-adds in a cycle
  bool is_unsplit;  // it can only compute all its channels at once
  int link;         // for a stage on bytes: which it is
} tv_stage;

// Some lines of some channels of a stage's results. A stage on uint8 has only its sizes and its plan's part
// of a tv_stage, and the chain's caller computes it.
typedef struct tv_stage_part {
  const tv_stage *stage;
  tv_span lines;
  tv_span channels;
  tv_pixels x;  // from line `first_input` on; from the first of the channels, unless the stage mixes them
  int64_t first_input;
  tv_pixels y;         // from the first of the lines and of the channels
  tv_pixels residual;  // from the first of the lines; without data if there is none
  char *scratch;
} tv_stage_part;

enum { TV_CHAIN_MAX_STAGES = 12 };

// A thread's scratch begins with a note of the lines that it holds.
enum { TV_CHAIN_NOTE_BYTES = 1024 };

typedef struct tv_chain_pass {
  tv_stage *stages;
  int count;
  // Without a window or a mean, a line is one pixel; and without a gate too, all images are one.
  int64_t images;
  int first_sliced;  // the stage from which on the channels are independent, or `count` if threads cannot use
                     // that
  int shortcut;      // the stage that gives the residual, if the pass also adds it, or -1
  const tv_stage *fetcher;  // the product during which the next band's input is prefetched, or NULL
  int64_t band;             // lines of the last stage's output
  int64_t buffers[TV_CHAIN_MAX_STAGES];  // each stage's output, in bytes from the start of a thread's scratch
  int64_t y_offset;                      // unless it is the last pass: its output in the shared scratch
} tv_chain_pass;

typedef struct tv_chain_schedule {
  tv_chain_pass *passes;
  int count;
} tv_chain_schedule;

typedef struct tv_chain {
  const tv_micro *micro;
  int64_t images;
  int64_t x_image_stride;  // in elements
  int64_t x_pixel_stride;  // the lines follow each other without a gap, unless the first stage is dense
  int64_t y_pixel_stride;
  bool has_mean;

  // Set by tv_chain_plan.
  tv_chain_schedule joined;
  tv_chain_schedule cut;  // none if the images are large
  int64_t sums_offset;    // of each line's sums, in the shared scratch
  int64_t scratch_bytes;
  int64_t worker_scratch_bytes;
} tv_chain;

TV_MUST_USE tv_status tv_chain_plan(tv_chain *chain, const tv_stage *stages, int count, tv_region *region);

// How a team shares each image of a pass.
typedef struct tv_chain_grid {
  int64_t line_parts;
  int64_t channel_parts;
  // Each part is several tasks, so that a thread that is held up can be helped.
  int64_t bands;
  int64_t steps;  // of channels, if there is one band
  double cycles;  // a guess at the time that the pass takes
} tv_chain_grid;

// Gives the schedule that suits this many threads, and a grid for each of its passes.
const tv_chain_schedule *tv_chain_choose(const tv_chain *chain, int threads, tv_chain_grid *out_grids);

typedef struct tv_chain_operands {
  const void *x;
  const float *gate;
  const void *residual;
  void *y;  // dense, as is the residual
  float *mean;
  tv_team *team;
  char *scratch;
  char *worker_scratch;
  size_t worker_scratch_stride;
  void (*run_on_bytes)(const void *context, const tv_stage_part *part);
  const void *context;
} tv_chain_operands;

void tv_chain_run(const tv_chain *chain, const tv_chain_operands *operands);

static inline bool tv_stage_gates_weights(const tv_stage *stage) {
  return stage->gated && stage->kind == TV_STAGE_POINTWISE;
}

// The elements from one pixel to the next in a buffer that holds so many channels of a stage's results.
static inline int64_t tv_stage_pixel_stride(const tv_micro *micro, const tv_stage *stage, int64_t channels) {
  return stage->kind == TV_STAGE_ROUND ? tv_rounded_row_bytes(&stage->convolver->strips)
                                       : tv_round_up(channels, micro->width);
}

// The lines of its input that a stage reads for some lines of output.
static inline tv_span tv_stage_reach(const tv_stage *stage, tv_span lines) {
  const tv_conv_axis *down = &stage->down;
  const int64_t first = tv_clamp(lines.first * down->stride - down->pad, 0, down->input);
  const int64_t end = (lines.end - 1) * down->stride + (down->kernel - 1) * down->dilation + 1 - down->pad;
  return (tv_span){first, lines.first < lines.end ? tv_clamp(end, first, down->input) : first};
}

// Channels are cut at multiples of this, so that no product is cut narrower than a panel.
static inline int64_t tv_chain_panel_width(void) {
  return tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS)->panel_width;
}
