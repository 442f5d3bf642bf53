// MatMulNBits, ONNX Runtime's product with weights in blocks.
#pragma once

#include "graph/graph.h"

static inline bool tv_node_is_nbits(const tv_node *node) {
  return tv_op_is(node->op, "com.microsoft", "MatMulNBits");
}

// Why such a node cannot multiply integers, or NULL.
const char *tv_nbits_obstacle(const tv_node *node);

// A node whose `accuracy_level` allows it becomes int8, unless a rule has chosen otherwise or integers are
// slower on this processor. And where its weights are an encoding as they lie, it becomes a FusedMatMul,
// which all fusions of products know.
TV_MUST_USE tv_status tv_lower_nbits(tv_graph *graph);
