// A matrix of weights, of any float of 16 bits or more, for kernels in which a product is one stage among
// others.
#pragma once

#include "cpu/gemm/gemm.h"
#include "tensor/tensor.h"

// Y = X W' + bias, where W has a dense row of `depth` elements for each of Y's `columns`. X, the bias and Y
// are of tv_real_dtype(dtype).
typedef struct tv_dense {
  tv_dtype dtype;
  int64_t depth;
  int64_t columns;
} tv_dense;

typedef struct tv_dense_operands {
  int64_t rows;
  const void *x;
  int64_t x_stride;
  const void *packed;
  const void *bias;  // Or NULL.
  void *y;
  int64_t y_stride;
  bool rounds;  // Y is of `dtype` instead.
} tv_dense_operands;

// A multiple of TV_ALIGNMENT.
size_t tv_dense_packed_bytes(const tv_dense *dense);
void tv_dense_pack(const tv_dense *dense, const void *weights, void *packed);
// `team` may be NULL.
void tv_dense_apply(const tv_dense *dense, const tv_dense_operands *operands, tv_team *team);
// The same for any product whose B is packed, shared among its `team`.
void tv_dense_multiply(const tv_gemm *gemm);
