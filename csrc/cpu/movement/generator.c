// Kernels that make a tensor out of attributes, sizes or a few scalars.
#include "ops/generator.h"

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/vocabulary.h"

// Numbers pass to and from their dtype in pieces of this many, on the stack.
#define PIECE 256

static tv_status prepare_constant(tv_prepare *prepare) {
  return tv_prepare_list(prepare, &prepare->node->attributes.items[0], prepare->state);
}

static tv_status run_constant(const tv_call *call) {
  tv_tensor_copy(call->state, call->outputs[0], call->team);
  return TV_OK;
}

static tv_status run_constant_of_shape(const tv_call *call) {
  const tv_attribute *value = tv_node_attribute(call->node, "value");
  tv_fill_with(call->outputs[0], value ? value->tensor->tensor.data : NULL, call->team);
  return TV_OK;
}

static tv_status run_shape(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  int begin = 0;
  int end = 0;
  tv_shape_node_span(call->node, input->rank, &begin, &end);
  memcpy(call->outputs[0]->data, input->dims + begin, (size_t)(end - begin) * sizeof(int64_t));
  return TV_OK;
}

static tv_status run_size(const tv_call *call) {
  *(int64_t *)call->outputs[0]->data = tv_tensor_count(call->inputs[0]);
  return TV_OK;
}

// Each element is computed from its index, so rounding errors do not add up.
static void fill_range(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_tensor *output = call->outputs[0];
  for (int64_t first = begin; first < end; first += PIECE) {
    const int64_t count = tv_min(PIECE, end - first);
    char *target = (char *)output->data + (size_t)first * tv_dtype_size(output->dtype);
    if (tv_dtype_is_float(output->dtype)) {
      const double start = tv_tensor_get_float(call->inputs[0], 0);
      const double delta = tv_tensor_get_float(call->inputs[2], 0);
      double values[PIECE];
      for (int64_t index = 0; index < count; index++) {
        values[index] = start + (double)(first + index) * delta;
      }
      tv_dtype_convert(count, TV_FLOAT64, values, 1, output->dtype, target, 1);
    } else {
      const uint64_t start = (uint64_t)tv_tensor_get_int(call->inputs[0], 0);
      const uint64_t delta = (uint64_t)tv_tensor_get_int(call->inputs[2], 0);
      uint64_t values[PIECE];
      for (int64_t index = 0; index < count; index++) {
        values[index] = start + (uint64_t)(first + index) * delta;
      }
      tv_dtype_convert(count, TV_INT64, values, 1, output->dtype, target, 1);
    }
  }
}

static tv_status run_range(const tv_call *call) {
  tv_parallel_range(call->team, call->outputs[0]->dims[0], 2, fill_range, (void *)call);
  return TV_OK;
}

static tv_status run_eye_like(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  const int64_t rows = output->dims[0];
  const int64_t columns = output->dims[1];
  const int64_t diagonal = tv_clamp(tv_node_int(call->node, "k"), -rows, columns);
  const int64_t row = tv_max(-diagonal, 0);
  const int64_t column = tv_max(diagonal, 0);
  const int64_t count = tv_min(rows - row, columns - column);
  tv_fill_with(output, NULL, call->team);
  if (count > 0 && !tv_team_stops(call->team)) {
    const int64_t one = 1;
    char *first = (char *)output->data + (size_t)(row * columns + column) * tv_dtype_size(output->dtype);
    tv_dtype_convert(count, TV_INT64, &one, 0, output->dtype, first, columns + 1);
  }
  return TV_OK;
}

static tv_status run_one_hot(const tv_call *call) {
  const tv_tensor *indices = call->inputs[0];
  const tv_tensor *output = call->outputs[0];
  const char *values = call->inputs[2]->data;
  const size_t size = tv_dtype_size(output->dtype);
  const int axis = tv_node_axis(call->node, output->rank);
  const int64_t depth = output->dims[axis];
  const int64_t inner = tv_dims_product(output->dims, axis + 1, output->rank);
  // Before opset 11 a negative index was simply out of range.
  const int64_t lowest = call->node->opset >= 11 && indices->dtype != TV_UINT64 ? -depth : 0;
  tv_fill_with(output, values, call->team);
  tv_pace pace = {.team = call->team};
  for (int64_t first = 0; first < tv_tensor_count(indices) && !tv_pace_stops(&pace, PIECE); first += PIECE) {
    const int64_t count = tv_min(PIECE, tv_tensor_count(indices) - first);
    int64_t hot[PIECE];
    tv_dtype_convert(count, indices->dtype,
                     (char *)indices->data + (size_t)first * tv_dtype_size(indices->dtype), 1, TV_INT64, hot,
                     1);
    for (int64_t index = 0; index < count; index++) {
      if (hot[index] >= lowest && hot[index] < depth) {
        const int64_t position = first + index;
        const int64_t row = position / inner * depth + (hot[index] < 0 ? hot[index] + depth : hot[index]);
        tv_move_block((char *)output->data + (size_t)(row * inner + position % inner) * size, values + size,
                      size);
      }
    }
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Constant", .state_size = sizeof(tv_tensor), .prepare = prepare_constant, .run = run_constant},
    {.op = "ConstantOfShape", .strided_inputs = TV_ALL_INPUTS, .run = run_constant_of_shape},
    {.op = "Shape", .strided_inputs = TV_ALL_INPUTS, .run = run_shape},
    {.op = "Size", .strided_inputs = TV_ALL_INPUTS, .run = run_size},
    {.op = "Range", .run = run_range},
    {.op = "EyeLike", .strided_inputs = TV_ALL_INPUTS, .run = run_eye_like},
    {.op = "OneHot", .run = run_one_hot},
};

TV_DEFINE_KERNELS(generator, kernels);
