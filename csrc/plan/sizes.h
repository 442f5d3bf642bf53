// The values that a graph's symbolic sizes take for one set of inputs.
#pragma once

#include "graph/graph.h"

// Fills `sizes`, which has tv_dims_count entries, from the inputs' axes other than the dynamic ones, if any.
// Returns whether the inputs agree with their symbols, and all that compiling assumed is seen to hold.
bool tv_sizes_evaluate(const tv_graph *graph, const tv_tensor *inputs, const uint32_t *dynamic_axes,
                       int64_t *sizes);
// Describes a plain tensor, without data, if the sizes settle its shape. Otherwise its rank is unknown.
TV_MUST_USE tv_status tv_sizes_describe(const int64_t *sizes, const tv_type *type, tv_tensor *out_tensor);
// Gives a symbolic value's tensor, which has its shape, contents in `region`; or no data if a size is
// missing.
TV_MUST_USE tv_status tv_sizes_fill(const int64_t *sizes, const tv_fact *fact, tv_region *region,
                                    tv_tensor *tensor);
