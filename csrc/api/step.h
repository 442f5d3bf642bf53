// The engine's steps as applications see them: in plans, in hooks and in errors.
#pragma once

#include "api/api.h"
#include "runtime/profile.h"

// The result refers to nothing but the region, so a plan or an error keeps no weights alive.
TV_MUST_USE tv_status tv_api_show_step(const tv_step_info *info, tv_region *region, tolva_step **out_step);
// An absent operand keeps its place, but not in the engine's own operators: no user knows their places.
bool tv_api_shows_operand(const tv_node *node, bool among_inputs, int place);

// A plan of that many steps, each of which has yet to be set. It copies what it is given.
TV_MUST_USE tv_status tv_api_plan(size_t step_count, tolva_plan **out_plan);
TV_MUST_USE tv_status tv_api_plan_set(tolva_plan *plan, size_t index, const tv_step_info *step);
// The plan that shows a profile's steps.
TV_MUST_USE tv_status tv_api_profiled_steps(const tv_profile *profile, tolva_plan **out_plan);

// Lets an error tell at which step it came.
TV_MUST_USE tv_status tv_api_blame_step(tv_status status, const tv_step_info *step);
