// Strided copies, and Concat, which is one for each input.
#include "opencl/kernels/common.h"
#include "ops/movement.h"

tv_status tv_cl_copy(const tv_tensor *source, const tv_tensor *target) {
  const tv_tensor *operands[] = {target, source};
  const tv_cl_copy_arguments copy = {tv_cl_space_of(operands, 2), (int)tv_dtype_size(target->dtype),
                                     (int)tv_dtype_size(source->dtype)};
  const tv_cl_launch launch = {.kernel = tv_cl_device_of(target->device)->copier,
                               .arguments = &copy,
                               .argument_bytes = sizeof copy,
                               .operands = operands,
                               .operand_count = 2};
  return tv_cl_enqueue_items(launch, tv_tensor_count(target));
}

static tv_status resize_concat(tv_resize *resize) {
  const tv_tensor *largest = resize->inputs[0];
  for (int index = 1; index < resize->input_count; index++) {
    largest =
        tv_tensor_count(resize->inputs[index]) > tv_tensor_count(largest) ? resize->inputs[index] : largest;
  }
  tv_tensor_set_order(resize->outputs[0], tv_tensor_order(largest));
  return TV_OK;
}

static tv_status run_concat(const tv_call *call) {
  tv_tensor part = *call->outputs[0];
  const int axis = tv_node_axis(call->node, part.rank);
  for (int index = 0; index < call->input_count; index++) {
    part.dims[axis] = call->inputs[index]->dims[axis];
    TV_TRY(tv_cl_copy(call->inputs[index], &part));
    part.data = (char *)part.data + part.dims[axis] * part.strides[axis] * (int64_t)tv_dtype_size(part.dtype);
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Concat",
     .name = "copy",
     .strided_inputs = TV_ALL_INPUTS,
     .resize = resize_concat,
     .run = run_concat},
};

TV_CL_DEFINE_KERNELS(copy, kernels);
