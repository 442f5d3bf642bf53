// Which convolutions and recurrent layers have integer kernels, and gain by them.
#pragma once

#include "graph/graph.h"

// Whether it is a convolution or a recurrent layer, fused or not. Its weights are the inputs from 1 to this
// number, which is 0 for any other node.
int tv_layer_weight_count(const tv_node *node);

bool tv_layer_is_recurrent(const tv_node *node);

// A bit for each of the neighbouring axes of such weights along which their blocks run.
uint32_t tv_layer_summed_axes(const tv_node *node, const tv_tensor *weights);
// The product of those axes' sizes.
int64_t tv_layer_depth(const tv_node *node, const tv_tensor *weights);

// Why a layer with these weights is to stay in float32 though it is asked for int8, or NULL. It is asked
// before the weights are rounded, when the graph is not yet inferred, and again after the fusions.
const char *tv_int8_layer_obstacle(const tv_node *node, const tv_tensor *weights);
