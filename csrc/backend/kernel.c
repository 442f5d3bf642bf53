#include "backend/kernel.h"

tv_constant *tv_prepare_take(tv_prepare *prepare, int input) {
  tv_constant *constant = tv_value_constant(tv_node_input(prepare->node, input));
  if (!constant || input > TV_LAST_INPUT_BIT) {
    return NULL;
  }
  prepare->taken |= 1U << input;
  return constant;
}

void tv_resize_view(tv_resize *resize, int output, int input, int64_t offset) {
  resize->placements[output] = (tv_placement){.mode = TV_VIEW, .input = input, .offset = offset};
}

void tv_resize_may_overwrite(tv_resize *resize, int output, int input) {
  if (input <= TV_LAST_INPUT_BIT) {
    resize->placements[output].mode = TV_MAY_OVERWRITE;
    resize->placements[output].inputs |= 1U << input;
  }
}

tv_status tv_call_allocate(const tv_call *call, int output, int rank, const int64_t *dims) {
  tv_tensor *tensor = call->outputs[output];
  if (tensor->rank != TV_UNKNOWN_RANK) {
    return TV_OK;
  }
  TV_TRY(tv_tensor_init(tensor, tensor->dtype, rank, dims));
  return tv_tensor_allocate(tensor, call->allocator);
}

static tv_dtype leading_dtype(const tv_node *node) {
  const tv_value *value = tv_node_input(node, 0);
  if (!value) {
    value = tv_node_output(node, 0);
  }
  return value ? value->fact.type.dtype : TV_UNDEFINED;
}

const tv_kernel *tv_kernel_family_find(const tv_kernel_family *family, const tv_node *node) {
  for (size_t index = 0; index < family->count; index++) {
    const tv_kernel *kernel = &family->kernels[index];
    if (tv_op_is(node->op, kernel->domain, kernel->op) &&
        (kernel->dtypes == 0 || tv_dtypes_have(kernel->dtypes, leading_dtype(node))) &&
        (!kernel->supports || kernel->supports(node))) {
      return kernel;
    }
  }
  return NULL;
}
