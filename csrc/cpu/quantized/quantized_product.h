// What the two kernels of the quantised products share.
#pragma once

#include "cpu/common/family.h"
#include "ops/quantized_product.h"

static inline const tv_tensor *tv_quantized_input(const tv_call *call, tv_quantized_role role) {
  return tv_call_input(call, tv_quantized_position(call->node, role));
}

// A matrix product, one element at a time: for float8, and for scales that vary by row or by matrix.
// Its operands must be dense, and none may have been taken.
void tv_quantized_matmul_plain(const tv_call *call);

// The offset of matrix `batch` of the result's stack, whose axes are `batch_dims`, in a dense tensor that is
// broadcast to it.
int64_t tv_quantized_batch_offset(const tv_tensor *tensor, const int64_t *batch_dims, int batch_rank,
                                  int64_t batch);
