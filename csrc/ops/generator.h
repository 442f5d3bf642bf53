#pragma once

#include "graph/graph.h"

// The axes [begin, end) whose sizes a Shape node lists, for an input of that rank.
void tv_shape_node_span(const tv_node *node, int rank, int *out_begin, int *out_end);
// Any attribute of numbers or strings as a tensor. A single string, and a tensor that is not in memory, have
// no data.
void tv_attribute_describe(const tv_attribute *value, tv_tensor *out_tensor);
