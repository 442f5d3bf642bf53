#include "passes/rewrite/quantization.h"

#include <math.h>

bool tv_quantization_read(const tv_node *node, int scale, const tv_value *stored,
                          tv_quantization *out_quantization) {
  const tv_value *zero_point = tv_node_input(node, scale + 1);
  double numbers[2] = {0};
  if (stored == NULL || !tv_value_number(tv_node_input(node, scale), &numbers[0]) ||
      (zero_point != NULL && !tv_value_number(zero_point, &numbers[1]))) {
    return false;
  }
  *out_quantization = (tv_quantization){tv_value_dtype(stored), (float)numbers[0], (float)numbers[1]};
  return (out_quantization->dtype == TV_INT8 || out_quantization->dtype == TV_UINT8) &&
         tv_value_dtype(tv_node_input(node, scale)) == TV_FLOAT32 && isnormal(out_quantization->scale) &&
         numbers[0] > 0;
}

bool tv_quantization_of(const tv_node *node, tv_quantization *out_quantization) {
  const bool quantizes = tv_node_is(node, "QuantizeLinear");
  if ((!quantizes && !tv_node_is(node, "DequantizeLinear")) || node->outputs[0] == NULL) {
    return false;
  }
  const tv_value *real = quantizes ? tv_node_input(node, 0) : node->outputs[0];
  const int64_t precision = tv_node_int(node, "precision");
  return tv_value_dtype(real) == TV_FLOAT32 && (precision == 0 || precision == TV_FLOAT32) &&
         tv_quantization_read(node, 1, quantizes ? node->outputs[0] : tv_node_input(node, 0),
                              out_quantization);
}

bool tv_quantization_term(const tv_node *node, tv_term *out_term) {
  tv_quantization bytes;
  if (!tv_quantization_of(node, &bytes)) {
    return false;
  }
  const tv_function quantizer =
      bytes.dtype == TV_INT8 ? TV_FUNCTION_QUANTIZE_INT8 : TV_FUNCTION_QUANTIZE_UINT8;
  *out_term = (tv_term){.function = tv_node_is(node, "QuantizeLinear") ? quantizer : TV_FUNCTION_DEQUANTIZE,
                        .alpha = bytes.scale,
                        .beta = bytes.zero_point};
  return true;
}
