// MatMul, Gemm and FusedMatMul in one description.
#pragma once

#include "backend/kernel.h"
#include "tensor/activation.h"

// The last axis is at place 1. Axes that the tensor lacks have size 1, and those of size 1 have stride 0.
static inline int64_t tv_size_from_end(const tv_tensor *tensor, int place) {
  return place <= tensor->rank ? tensor->dims[tensor->rank - place] : 1;
}

static inline int64_t tv_stride_from_end(const tv_tensor *tensor, int place) {
  return tv_size_from_end(tensor, place) > 1 ? tensor->strides[tensor->rank - place] : 0;
}

// An operand as a stack of matrices over the product's batch axes. A stride is 0 where the operand is
// broadcast.
typedef struct tv_matrix_stack {
  int64_t row_stride;
  int64_t column_stride;
  int64_t batch_strides[TV_MAX_RANK];
} tv_matrix_stack;

// Y = epilogue(alpha A B + beta C + residual), where C is Gemm's third input or FusedMatMul's bias. Y and the
// residual are dense.
typedef struct tv_matmul_shape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t batch_count;
  int batch_rank;
  int64_t batch_dims[TV_MAX_RANK];
  tv_matrix_stack a;
  tv_matrix_stack b;
  tv_matrix_stack c;
  float alpha;
  float beta;  // 0 without C
  tv_epilogue epilogue;
} tv_matmul_shape;

// Also sets the step's count of operations.
void tv_matmul_describe(tv_resize *resize, tv_matmul_shape *out_product);

int64_t tv_matmul_offset(const tv_matmul_shape *product, const tv_matrix_stack *stack, int64_t batch);
