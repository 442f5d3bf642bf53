#pragma once

#include "graph/graph.h"

// Describes what a Constant node, which inference has accepted, holds. For `value` and `sparse_value` this
// has data only if the constant is resident, and for `value_string` it has none.
const tv_attribute *tv_constant_node_value(const tv_node *node, tv_tensor *out_tensor);
// The axes [begin, end) whose sizes a Shape node lists, for an input of that rank.
void tv_shape_node_span(const tv_node *node, int rank, int *out_begin, int *out_end);
// Any attribute of numbers or strings as a tensor. A single string, and a tensor that is not in memory, have
// no data.
void tv_attribute_describe(const tv_attribute *value, tv_tensor *out_tensor);
