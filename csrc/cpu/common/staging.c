#include "cpu/common/staging.h"

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/convert.h"
#include "cpu/common/real.h"

size_t tv_staging_bytes(const tv_tensor *tensor, tv_dtype dtype, int64_t count) {
  if (tensor == NULL || tensor->dtype == dtype) {
    return 0;
  }
  return (size_t)tv_round_up(count * (int64_t)tv_dtype_size(dtype), TV_ALIGNMENT);
}

tv_staged tv_staging_room(tv_staging stage, const tv_tensor *tensor, int64_t offset, tv_columns block) {
  return tensor->dtype == stage.dtype
             ? (tv_staged){tv_real_address(tensor->data, stage.dtype, offset), block.stride}
             : (tv_staged){stage.buffer, block.width};
}

static void convert(tv_columns block, tv_dtype from, tv_staged source, tv_dtype to, tv_staged target) {
  if (source.stride == target.stride) {
    tv_cpu_convert(block.length * block.width, from, source.data, to, target.data);
  } else if (block.width == 1) {
    tv_dtype_convert(block.length, from, source.data, source.stride, to, target.data, target.stride);
  } else {
    for (int64_t row = 0; row < block.length; row++) {
      tv_cpu_convert(block.width, from, tv_real_address(source.data, from, row * source.stride), to,
                     tv_real_address(target.data, to, row * target.stride));
    }
  }
}

tv_staged tv_staging_read(tv_staging stage, const tv_tensor *tensor, int64_t offset, tv_columns block) {
  const tv_staged room = tv_staging_room(stage, tensor, offset, block);
  if (tensor->dtype != stage.dtype && block.length > 0) {
    const tv_staged own = {tv_real_address(tensor->data, tensor->dtype, offset), block.stride};
    convert(block, tensor->dtype, own, stage.dtype, room);
  }
  return room;
}

void tv_staging_write(tv_staging stage, const tv_tensor *tensor, int64_t offset, tv_columns block) {
  if (tensor->dtype != stage.dtype && block.length > 0) {
    const tv_staged own = {tv_real_address(tensor->data, tensor->dtype, offset), block.stride};
    convert(block, stage.dtype, (tv_staged){stage.buffer, block.width}, tensor->dtype, own);
  }
}

void tv_staging_keep_input(tv_resize *resize, int input) {
  const tv_value *value = tv_node_input(resize->node, input);
  if (value != NULL && tv_value_constant(value) == NULL &&
      tv_dtypes_have(TV_FLOATS_TO_32, value->fact.type.dtype)) {
    resize->inputs[input]->dtype = value->fact.type.dtype;
  }
}

void tv_staging_keep_output(tv_resize *resize, int output) {
  const tv_value *value = tv_node_output(resize->node, output);
  if (value != NULL && tv_dtypes_have(TV_FLOATS_TO_32, value->fact.type.dtype)) {
    resize->outputs[output]->dtype = value->fact.type.dtype;
  }
}

void tv_staging_convert(int64_t rows, int64_t columns, tv_dtype from, tv_staged source, tv_dtype to,
                        tv_staged target) {
  tv_cpu_copy(&(tv_tensor){.dtype = from,
                           .rank = 2,
                           .data = source.data,
                           .dims = {rows, columns},
                           .strides = {source.stride, 1}},
              &(tv_tensor){.dtype = to,
                           .rank = 2,
                           .data = target.data,
                           .dims = {rows, columns},
                           .strides = {target.stride, 1}},
              NULL);
}
