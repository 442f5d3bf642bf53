#include "cpu/quantized/quantized_operands.h"

#include "cpu/micro/quantize.h"
#include "cpu/quantized/integer_depthwise.h"

void tv_quantized_settle(tv_quantized_operands *operands, const tv_node *node, tv_epilogue epilogue,
                         tv_quantized_sum sum) {
  const tv_value *weights = tv_node_input(node, operands->positions[TV_QUANTIZED_W]);
  operands->epilogue = epilogue;
  operands->quantization = (tv_gemm_quantization){.b_is_unsigned = weights->fact.type.dtype == TV_UINT8,
                                                  .sum_scale = sum.scale,
                                                  .sum_low = sum.low,
                                                  .sum_high = sum.high,
                                                  .residual_scale = sum.residual_scale,
                                                  .residual_zero_point = sum.residual_zero_point,
                                                  .product_scale = sum.product_scale,
                                                  .product_low = sum.product_low,
                                                  .product_high = sum.product_high};
}

static void pack_filter(const tv_tensor *source, const void *filter, void *target) {
  tv_int8_filter_pack(filter, source->data, (tv_span){0, tv_int8_filter_panels(filter)}, target);
}

static void unpack_filter(const void *packed, const void *filter, const tv_tensor *source) {
  tv_int8_filter_unpack(filter, packed, source->data);
}

static void pack_depthwise(const tv_tensor *source, const void *parameters, void *target) {
  const tv_int8_filter *filter = parameters;
  tv_integer_depthwise_pack(filter, source->data, (tv_span){0, tv_divide_up(filter->columns, TV_SUM_COLUMNS)},
                            target);
}

static void unpack_depthwise(const void *packed, const void *filter, const tv_tensor *source) {
  tv_integer_depthwise_unpack(filter, packed, source->data);
}

size_t tv_quantized_packed_bytes(const tv_int8_filter *filter, bool depthwise) {
  return (size_t)(depthwise ? tv_integer_depthwise_bytes(filter) : tv_int8_filter_bytes(filter));
}

tv_status tv_quantized_pack(tv_resize *resize, const tv_quantized_operands *operands,
                            const tv_int8_filter *filter, bool depthwise, tv_gemm *gemm) {
  const tv_packing packing = {.pack = depthwise ? pack_depthwise : pack_filter,
                              .parameters = filter,
                              .parameter_bytes = sizeof *filter,
                              .bytes = tv_quantized_packed_bytes(filter, depthwise),
                              .unpack = depthwise ? unpack_depthwise : unpack_filter};
  return tv_weights_pack(resize->weights, operands->weights, &packing, &gemm->b.data);
}

static const void *data_of(const tv_tensor *tensor) {
  return tensor != NULL ? tensor->data : NULL;
}

const void *tv_quantized_data(const tv_quantized_operands *operands, const tv_call *call,
                              tv_quantized_role role) {
  return data_of(tv_call_input(call, operands->positions[role]));
}

static float scale_of(const tv_tensor *tensor) {
  return tensor != NULL ? *(const float *)tensor->data : 1;
}

static int32_t zero_point_of(const tv_tensor *tensor) {
  if (tensor == NULL) {
    return 0;
  }
  return tensor->dtype == TV_INT8 ? *(const int8_t *)tensor->data : *(const uint8_t *)tensor->data;
}

static int64_t stride_of(const tv_tensor *tensor) {
  return tensor != NULL && tv_tensor_count(tensor) > 1;
}

tv_gemm_quantization tv_quantized_gather(const tv_quantized_operands *operands, const tv_call *call) {
  const tv_tensor *inputs[TV_QUANTIZED_ROLE_COUNT];
  for (int role = 0; role < TV_QUANTIZED_ROLE_COUNT; role++) {
    inputs[role] = tv_call_input(call, operands->positions[role]);
  }
  tv_gemm_quantization q = operands->quantization;
  q.a_zero_point = zero_point_of(inputs[TV_QUANTIZED_X_ZERO_POINT]);
  q.a_scale = scale_of(inputs[TV_QUANTIZED_X_SCALE]);
  q.b_zero_points = data_of(inputs[TV_QUANTIZED_W_ZERO_POINT]);
  q.b_zero_point_stride = stride_of(inputs[TV_QUANTIZED_W_ZERO_POINT]);
  q.b_scales = data_of(inputs[TV_QUANTIZED_W_SCALE]);
  q.b_scale_stride = stride_of(inputs[TV_QUANTIZED_W_SCALE]);
  q.shifts = data_of(inputs[TV_QUANTIZED_SHIFT]);
  q.offsets = data_of(inputs[TV_QUANTIZED_OFFSETS]);
  q.table = data_of(inputs[TV_QUANTIZED_TABLE]);
  q.c_scale = scale_of(inputs[TV_QUANTIZED_Y_SCALE]);
  q.c_zero_point = zero_point_of(inputs[TV_QUANTIZED_Y_ZERO_POINT]);
  return q;
}
