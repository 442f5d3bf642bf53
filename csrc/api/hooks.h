// A run's `before` and `after`, and the copies of a step's operands that they may ask for.
#pragma once

#include "api/api.h"
#include "runtime/program.h"

// An observer that calls the options' hooks. It borrows the options.
tv_observer tv_api_observer(const tolva_run_options *options);
