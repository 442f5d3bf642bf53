// This folder has the operators that are matrix products: MatMul, Gemm, MatMulNBits and Einsum, and the rest
// of linear algebra. Start with matmul.c. They settle layouts and weights, and leave the multiplying to
// cpu/gemm/.
#pragma once

// clang-format off
#define TV_MATMUL_FAMILIES(X) \
  X(einsum) \
  X(linear_algebra) \
  X(matmul) \
  X(matmul_chain) \
  X(matmul_nbits)
// clang-format on
