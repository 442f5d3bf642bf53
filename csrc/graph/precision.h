// The precision "int8", for the passes and the kernels alike. It is no type of a value: such a node reads and
// writes float32.
#pragma once

#include "graph/graph.h"

// In a source graph: whether a rule asks the node for int8. After the passes, and so for a kernel: whether it
// is to multiply integers. Then it is on the CPU, its data is float32, and it is one of these:
//
// - A product, whose weights are constants in integer blocks along the summed axis (tensor/encoding.h), or
//   a MatMulNBits. It rounds its activations in the same blocks.
// - Attention, which takes the fastest form that is exact enough.
static inline bool tv_node_is_int8(const tv_node *node) {
  return node->precision == TV_INT8;
}
