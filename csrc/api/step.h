// The engine's steps as applications see them: in plans, in hooks and in errors.
#pragma once

#include "api/api.h"
#include "runtime/program.h"

// A plan of that many steps, each of which has yet to be set. It copies what it is given.
TV_MUST_USE tv_status tv_api_plan(size_t step_count, tolva_plan **out_plan);
TV_MUST_USE tv_status tv_api_plan_set(tolva_plan *plan, size_t index, const tv_step_info *step);

// An observer that calls the options' hooks. It borrows the options.
tv_observer tv_api_observer(const tolva_run_options *options);
// Lets an error tell at which step it came.
TV_MUST_USE tv_status tv_api_blame_step(tv_status status, const tv_step_info *step);
