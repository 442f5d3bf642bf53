// What the kernels of ConvChain and QuantizedConvChain share: the way from their node to a tv_chain.
#pragma once

#include "backend/kernel.h"
#include "cpu/conv/chain.h"
#include "ops/conv_chain.h"

// Gives the sizes of a link that reads `x`: as a stage in that dtype, as a window, and as its channels-last
// result. Adds its work to the step's flops.
TV_MUST_USE tv_status tv_chain_describe_link(tv_resize *resize, int index, const tv_tensor *x, tv_dtype dtype,
                                             tv_stage *out_stage, tv_window *out_window, tv_tensor *out_y);

// The layout that any first stage but a dense one reads.
void tv_chain_require_lines(tv_tensor *x);

// Gives the last stage the node's residual, plans the chain, and sees to the step's scratch memory. All
// layouts must be settled.
TV_MUST_USE tv_status tv_chain_plan_step(tv_resize *resize, tv_stage *stages, int count, tv_chain *out_chain);

tv_chain_operands tv_chain_operands_of(const tv_call *call);
