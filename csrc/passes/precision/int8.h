// Decides which of the nodes that are asked for int8 will multiply integers.
//
// Such a node keeps its float32 inputs and outputs, so it fuses as a float32 node does, and the fused node
// has the precision of its product. narrow_weights.h rounds the weights beforehand. At the end, every node
// that has no use for int8 gives it up.
#pragma once

#include "graph/precision.h"

// Whether it is a product or attention, whose results int8 may change.
bool tv_node_multiplies(const tv_node *node);

// How many of `depth` summed elements share a scale.
int64_t tv_int8_block(int64_t depth);

// Why a matrix product of that depth is better left in float32, or NULL.
const char *tv_int8_depth_obstacle(const tv_node *node, int64_t depth);

// Takes int8 from the products whose operands the file quantises itself, before folding hides that.
TV_MUST_USE tv_status tv_spare_quantized_products(tv_graph *graph);

// For an inferred graph, after the fusions that extend products. Leaves int8 on the nodes that
// graph/precision.h describes. A product or a named node that loses it is given a `reason`.
TV_MUST_USE tv_status tv_settle_int8(tv_graph *graph);

// For a step that only a run can fit: why an int8 node will multiply floats, if the shape of its first input
// tells that already. Otherwise NULL.
const char *tv_foresee_floats(const tv_node *node, const tv_tensor *data);
