// From a source graph to a schedule.
#pragma once

#include "plan/schedule.h"
#include "runtime/program.h"

typedef enum tv_speculation {
  // Every unknown size of an input is a symbol, and sizes that look equal are assumed to be.
  TV_SPECULATIVE,
  // Nothing is known of such sizes, so the result serves any inputs that the source graph does.
  TV_CAUTIOUS,
} tv_speculation;

// Replaces a source graph as passes/precision/rounded_source.h says.
TV_MUST_USE tv_status tv_round_for_precision(const tv_compile_options *options, bool is_for_file,
                                             tv_graph **source);
// Works on a copy of `source`. `options` must outlive the schedule.
TV_MUST_USE tv_status tv_compile(const tv_graph *source, const tv_compile_options *options,
                                 tv_speculation speculation, tv_schedule **out_schedule);
