// How a kernel finds the operands of a quantised product, which is its node or a link of its chain.
#pragma once

#include "backend/kernel.h"
#include "cpu/quantized/integer_conv.h"
#include "ops/quantized_product.h"

typedef struct tv_quantized_operands {
  int positions[TV_QUANTIZED_ROLE_COUNT];  // among the node's inputs
  tv_constant *weights;                    // Or NULL if the kernel reads them on every run.
  tv_epilogue epilogue;
  tv_gemm_quantization quantization;  // What the attributes give.
} tv_quantized_operands;

// Sets the last two, once it has the positions.
void tv_quantized_settle(tv_quantized_operands *operands, const tv_node *node, tv_epilogue epilogue,
                         tv_quantized_sum sum);

size_t tv_quantized_packed_bytes(const tv_int8_filter *filter, bool depthwise);
// Makes the constant weights, packed, the product's B.
TV_MUST_USE tv_status tv_quantized_pack(tv_resize *resize, const tv_quantized_operands *operands,
                                        const tv_int8_filter *filter, bool depthwise, tv_gemm *gemm);

// NULL if it is absent.
const void *tv_quantized_data(const tv_quantized_operands *operands, const tv_call *call,
                              tv_quantized_role role);
tv_gemm_quantization tv_quantized_gather(const tv_quantized_operands *operands, const tv_call *call);
