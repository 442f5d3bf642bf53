// A QuantizedConv or a QuantizedMatMul (ops/quantized_product.h) while a fusion puts it together.
#pragma once

#include "ops/quantized_product.h"
#include "passes/fuse/linear.h"
#include "passes/rewrite/quantization.h"

typedef struct tv_product_draft {
  tv_draft draft;
  tv_linear channels;  // Only its node, shape, channel_axis and channels.
  int attribute_count;
} tv_product_draft;

// `node` gives its name and attributes. False unless it is on the CPU, and its number of channels is known.
bool tv_product_start(const tv_node *node, tv_product_draft *out_product);
// The same with the inputs of a quantised product.
bool tv_product_copy(const tv_node *node, tv_product_draft *out_product);
void tv_product_set(tv_product_draft *fused, tv_attribute attribute);

// These two return true, and so end a fusion. The second also does what the root, a QuantizeLinear, does.
bool tv_product_replace_root(tv_edit *edit, const tv_product_draft *fused);
bool tv_product_quantize(tv_edit *edit, tv_product_draft *fused, tv_quantization result);

// A value with one element, or one for each channel, as a vector with one for each.
tv_value *tv_product_vector(tv_edit *edit, int64_t channels, tv_value *value);
