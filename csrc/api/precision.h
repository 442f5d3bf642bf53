// The options that say which precision each node computes in.
#pragma once

#include "api/api.h"

bool tv_api_has_rules(const tolva_model_options *options);
// Writes the rules for precisions and for weights into the nodes. Each kind replaces the one that they had.
TV_MUST_USE tv_status tv_api_apply_rules(const tolva_model_options *options, tv_graph *graph);
