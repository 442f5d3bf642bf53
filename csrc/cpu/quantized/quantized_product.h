// What the two kernels of the quantised products share.
#pragma once

#include "cpu/common/family.h"
#include "ops/quantized_product.h"

static inline const tv_tensor *tv_quantized_input(const tv_call *call, tv_quantized_role role) {
  return tv_call_input(call, tv_quantized_position(call->node, role));
}

// A matrix product in float64: for float8, and for scales that vary by row or by matrix. Its operands must be
// dense, and none may have been taken.
void tv_quantized_matmul_plain(const tv_call *call);
// The scratch memory that each of its workers needs.
size_t tv_quantized_matmul_plain_scratch(const tv_tensor *x, const tv_tensor *w);
