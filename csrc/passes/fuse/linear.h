// One view of Conv, ConvTranspose, MatMul, Gemm and their fused forms, for the fusions that extend them.
#pragma once

#include "ops/fused.h"
#include "passes/rewrite/edit.h"

// For patterns.
#define TV_ANY_PRODUCT "(Conv | FusedConv | MatMul | Gemm | FusedMatMul | ConvTranspose | FusedConvTranspose)"

typedef struct tv_linear {
  const tv_node *node;
  const char *fused_op;
  tv_value *data;
  tv_value *weights;
  tv_value *bias;      // Or NULL.
  tv_value *residual;  // Or NULL.
  tv_epilogue epilogue;
  const tv_shape *shape;  // Of the result.
  int channel_axis;       // Of the result: the one along which the bias varies.
  int64_t channels;
  int weight_axis;  // Of the weights: the one that runs over the channels, or -1 if no single one does.
} tv_linear;

// False if the node has no fused form, or its ranks or number of channels are unknown.
bool tv_linear_read(const tv_node *node, tv_linear *out_product);
// Adds the fused node, and returns its result.
tv_value *tv_linear_add(tv_edit *edit, const tv_linear *product);

// Whether broadcasting `value` against the result varies it by channel at most, and leaves the shape alone.
bool tv_linear_fits_channels(const tv_linear *product, const tv_value *value);
// Whether `value` has the result's shape, or is from now on assumed to.
bool tv_linear_assume_shape(const tv_linear *product, const tv_value *value);

// For a node that applies an activation to its first input.
bool tv_node_activation(const tv_node *node, tv_activation *out_activation);
