// Stretches a caller's hooks and limits, which are made for one run, over all the runs of a generation.
#pragma once

#include "generate/decoder.h"
#include "generate/profiler.h"

typedef struct tv_watch {
  tolva_run_options given;
  tv_profiler *profiler;  // May be NULL.
  tv_weights *weights;    // The model's, for that.

  // Private.
  double deadline;
  double next_question;
  bool reads_prompt;
  tv_status failure;  // The profiler's, in a hook.
} tv_watch;

// There is nothing to free.
TV_MUST_USE tv_status tv_watch_begin(tv_watch *watch, const tolva_model *model,
                                     const tolva_run_options *options, tv_profiler *profiler);
// Between runs: TV_STOPPED if the time is up, or if the caller says so.
TV_MUST_USE tv_status tv_watch_check(tv_watch *watch);

typedef struct tv_watched_read {
  tv_sequence_slot *const *slots;
  size_t count;
  const int32_t *tokens;
  int64_t each;
  bool is_prompt;
  float *out_logits;
} tv_watched_read;

// As tv_decoder_read.
TV_MUST_USE tv_status tv_watch_read(tv_watch *watch, tv_decoder *decoder, const tv_watched_read *reading);
