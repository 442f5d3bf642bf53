// A run's `before` and `after`, and the copies of a step's operands that they may ask for.
#pragma once

#include "api/api.h"
#include "runtime/program.h"

// What an observer would see of the step that a hook is shown.
struct tolva_operands {
  const tv_step_info *info;
  const tv_tensor *const *inputs;
  const tv_tensor *const *outputs;
  bool has_run;  // Then the inputs may have been overwritten.
};

// An observer that calls the options' hooks. It borrows the options.
tv_observer tv_api_observer(const tolva_run_options *options);
