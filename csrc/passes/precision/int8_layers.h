// Which convolutions and recurrent layers have integer kernels, and gain by them.
#pragma once

#include "graph/graph.h"

// Whether it is a convolution or a recurrent layer, fused or not. Its weights are the inputs from 1 to this
// number, which is 0 for any other node.
int tv_layer_weight_count(const tv_node *node);

// The axis of such weights along which their blocks run.
int tv_layer_summed_axis(const tv_node *node, const tv_tensor *weights);

// Why a layer with these weights is to stay in float32 though it is asked for int8, or NULL. It is asked
// before the weights are rounded, when the graph is not yet inferred, and again after the fusions.
const char *tv_int8_layer_obstacle(const tv_node *node, const tv_tensor *weights);
