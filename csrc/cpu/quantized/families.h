// This folder has the operators on quantised tensors. Start with quantize.c, which converts to and from them,
// and then quantized_product.c, which has the convolutions and matrix products of bytes.
#pragma once

// clang-format off
#define TV_QUANTIZED_FAMILIES(X) \
  X(bit_packing) \
  X(dequantize_packed) \
  X(quantize) \
  X(quantized_attention) \
  X(quantized_chain) \
  X(quantized_norm) \
  X(quantized_pool) \
  X(quantized_product)
// clang-format on
