// The options that say which precision each node computes in.
#pragma once

#include "api/api.h"

bool tv_api_sets_precision(const tolva_model_options *options);
// Writes that into the nodes, in place of any precision that they had.
TV_MUST_USE tv_status tv_api_apply_precision(const tolva_model_options *options, tv_graph *graph);
