// Operators that compute nothing: their outputs are their input's memory under other strides. And Concat,
// which copies each input into such a view of its output.
#include "cpu/common/movement.h"

// Finds strides under which `output` reads the input's elements in row-major order, if there are any. From
// the innermost axis outwards, each output axis takes its size from a run of input axes that are contiguous.
static bool reshape_in_place(const tv_tensor *input, tv_tensor *output) {
  if (tv_tensor_count(output) == 0) {
    return true;
  }
  int source = input->rank;
  int64_t run = 1;
  int64_t stride = 1;
  for (int axis = output->rank - 1; axis >= 0; axis--) {
    const int64_t size = output->dims[axis];
    while (run % size != 0) {
      source--;
      if (run == 1) {
        stride = input->strides[source];
      } else if (input->dims[source] != 1 && input->strides[source] != stride * run) {
        return false;
      }
      run *= input->dims[source];
    }
    output->strides[axis] = stride;
    stride *= size;
    run /= size;
  }
  return true;
}

static tv_status resize_reshape(tv_resize *resize) {
  if (!reshape_in_place(resize->inputs[0], resize->outputs[0])) {
    tv_tensor_set_order(resize->inputs[0], tv_order_row_major());
    tv_tensor_set_order(resize->outputs[0], tv_order_row_major());
  }
  tv_resize_view(resize, 0, 0, 0);
  return TV_OK;
}

// Only sequences and optionals get here; a tensor is a view.
static tv_status run_identity(const tv_call *call) {
  return tv_tensor_keep(call->inputs[0], call->allocator, call->outputs[0]);
}

static tv_status view_by(tv_resize *resize, tv_view_rule rule) {
  tv_resize_view(resize, 0, 0, rule(resize->infer, resize->inputs[0], resize->outputs[0]));
  return TV_OK;
}

static tv_status resize_transpose(tv_resize *resize) {
  return view_by(resize, tv_transpose_view);
}

static tv_status resize_expand(tv_resize *resize) {
  return view_by(resize, tv_expand_view);
}

static tv_status resize_slice(tv_resize *resize) {
  return view_by(resize, tv_slice_view);
}

static tv_status resize_split(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  const int axis = tv_node_axis(resize->node, input->rank);
  int64_t first = 0;
  for (int index = 0; index < resize->output_count; index++) {
    tv_tensor *output = resize->outputs[index];
    if (output) {
      memcpy(output->strides, input->strides, sizeof output->strides);
      tv_resize_view(resize, index, 0, tv_tensor_count(output) > 0 ? first * input->strides[axis] : 0);
    }
    first += tv_split_size(resize->infer, tv_dim_of(input->dims[axis]), index).value;
  }
  return TV_OK;
}

// The output takes the order of the largest input, which then is cheapest to copy.
static tv_status resize_concat(tv_resize *resize) {
  const tv_tensor *largest = resize->inputs[0];
  for (int index = 1; index < resize->input_count; index++) {
    if (tv_tensor_count(resize->inputs[index]) > tv_tensor_count(largest)) {
      largest = resize->inputs[index];
    }
  }
  tv_tensor_set_order(resize->outputs[0], tv_tensor_order(largest));
  *(int *)resize->plan = tv_node_axis(resize->node, largest->rank);
  tv_resize_join(resize, 0, *(int *)resize->plan);
  return TV_OK;
}

static tv_status run_concat(const tv_call *call) {
  const int axis = *(const int *)call->plan;
  int64_t first = 0;
  tv_pace pace = {.team = call->team};
  for (int index = 0; index < call->input_count; index++) {
    const tv_tensor *input = call->inputs[index];
    const tv_tensor part = tv_narrowed(call->outputs[0], axis, first, input->dims[axis]);
    if (part.data != input->data && !tv_pace_stops(&pace, tv_tensor_count(input))) {
      tv_tensor_copy(input, &part, call->team);
    }
    first += input->dims[axis];
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Identity", .strided_inputs = TV_ALL_INPUTS, .resize = resize_reshape, .run = run_identity},
    {.op = "Reshape", .strided_inputs = TV_ALL_INPUTS, .resize = resize_reshape},
    {.op = "Flatten", .strided_inputs = TV_ALL_INPUTS, .resize = resize_reshape},
    {.op = "Squeeze", .strided_inputs = TV_ALL_INPUTS, .resize = resize_reshape},
    {.op = "Unsqueeze", .strided_inputs = TV_ALL_INPUTS, .resize = resize_reshape},
    {.op = "Transpose", .strided_inputs = TV_ALL_INPUTS, .resize = resize_transpose},
    {.op = "Expand", .strided_inputs = TV_ALL_INPUTS, .resize = resize_expand},
    {.op = "Slice", .strided_inputs = TV_ALL_INPUTS, .resize = resize_slice},
    {.op = "Split", .strided_inputs = TV_ALL_INPUTS, .resize = resize_split},
    {.op = "Concat",
     .strided_inputs = TV_ALL_INPUTS,
     .plan_size = sizeof(int),
     .resize = resize_concat,
     .run = run_concat},
};

TV_DEFINE_KERNELS(view, kernels);
