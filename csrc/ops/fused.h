// What the fused products share: Y = activation(product + bias + residual) * post_scale + post_shift.
#pragma once

#include "graph/infer.h"
#include "tensor/activation.h"

// The same inputs in FusedConv, FusedConvTranspose and FusedMatMul.
enum { TV_FUSED_DATA, TV_FUSED_WEIGHTS, TV_FUSED_BIAS, TV_FUSED_RESIDUAL };

// For a prototype's TV_ATTRIBUTES. `activation` is a tv_activation_kind.
// clang-format off
#define TV_FUSED_ATTRIBUTES                                                     \
  {TV_INT("activation", 0)}, {TV_FLOAT("alpha", 0.0F)}, {TV_FLOAT("beta", 0.0F)}, \
  {TV_FLOAT("post_scale", 1.0F)}, {TV_FLOAT("post_shift", 0.0F)}
// clang-format on

// Checks the activation, and that a residual has the shape already inferred for the output.
TV_MUST_USE tv_status tv_fused_check(const tv_infer *infer);

// What follows the node's sum. For an operator without these attributes, nothing.
tv_epilogue tv_fused_epilogue(const tv_node *node);
