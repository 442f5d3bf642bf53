#include "backend/kernel.h"

// Making a string, in simple operations and apart from its bytes.
#define STRING_COST 16

tv_constant *tv_prepare_take(tv_prepare *prepare, int input) {
  tv_constant *constant = tv_value_constant(tv_node_input(prepare->node, input));
  if (!constant || input > TV_LAST_INPUT_BIT) {
    return NULL;
  }
  prepare->taken |= 1U << input;
  return constant;
}

void tv_resize_view(tv_resize *resize, int output, int input, int64_t offset) {
  resize->aliases[output] = (tv_output_alias){.mode = TV_VIEW, .input = input, .offset = offset};
}

void tv_resize_may_overwrite(tv_resize *resize, int output, int input) {
  if (input <= TV_LAST_INPUT_BIT) {
    resize->aliases[output].mode = TV_MAY_OVERWRITE;
    resize->aliases[output].inputs |= 1U << input;
  }
}

void tv_resize_may_extend(tv_resize *resize, int output, int input) {
  resize->aliases[output] = (tv_output_alias){.mode = TV_MAY_EXTEND, .input = input};
}

void tv_resize_join(tv_resize *resize, int output, int axis) {
  resize->aliases[output] = (tv_output_alias){.mode = TV_JOIN, .axis = axis};
}

int64_t tv_resize_allow_gaps(tv_resize *resize, int innermost) {
  const tv_offer *offer = resize->offer;
  tv_tensor *output = resize->outputs[0];
  int64_t length = output->dims[innermost];
  // An axis of size 1 would not show its place in the order to the Concat.
  if (!offer || offer->axis != innermost || offer->length != length || length <= 1 || output->device ||
      output->dtype != offer->whole.dtype) {
    return length;
  }
  int64_t pitch = offer->whole.dims[innermost];
  tv_tensor whole = *output;
  whole.dims[innermost] = pitch;
  for (int axis = 0; axis < whole.rank; axis++) {
    whole.strides[axis] = whole.strides[axis] < length ? 1 : whole.strides[axis] / length * pitch;
  }
  if (!tv_tensor_same_shape(&whole, &offer->whole) ||
      (offer->has_order && !tv_tensor_same_layout(&whole, &offer->whole))) {
    return length;
  }
  *output = whole;
  output->dims[innermost] = length;
  resize->aliases[0] = (tv_output_alias){.mode = TV_PART};
  return pitch;
}

tv_status tv_call_allocate(const tv_call *call, int output, int rank, const int64_t *dims) {
  tv_tensor *tensor = call->outputs[output];
  if (tensor->rank != TV_UNKNOWN_RANK) {
    return TV_OK;
  }
  TV_TRY(tv_tensor_init(tensor, tensor->dtype, rank, dims));
  return tv_tensor_allocate(tensor, call->allocator);
}

tv_status tv_call_adopt_strings(const tv_call *call, const tv_tensor *dense) {
  const tv_string **strings = (const tv_string **)dense->data;
  const int64_t count = dense->dtype == TV_STRING ? tv_tensor_count(dense) : 0;
  TV_TRY(tv_team_outcome(call->team));  // An interrupted copy has left pointers unwritten.
  tv_pace pace = {.team = call->team};
  for (int64_t index = 0; index < count; index++) {
    if (strings[index]) {
      if (tv_pace_stops(&pace, STRING_COST + (int64_t)strings[index]->length)) {
        return tv_team_outcome(call->team);
      }
      strings[index] = tv_string_create(call->strings, strings[index]->bytes, strings[index]->length);
      TV_TRY(strings[index] ? TV_OK : tv_out_of_memory());
    }
  }
  return TV_OK;
}

tv_status tv_call_give(const tv_call *call, int output, const tv_tensor *value) {
  tv_tensor *target = tv_call_output(call, output);
  if (!target) {
    return TV_OK;
  }
  if (value->kind == TV_NOTHING && !call->node->outputs[output]->fact.type.optional) {
    return tv_fail(TV_RUN_ERROR, "output %d would be an empty optional", output);
  }
  if (value->kind != TV_TENSOR) {
    return tv_tensor_keep(value, call->allocator, target);
  }
  if (target->rank == TV_UNKNOWN_RANK && value->storage && value->dtype != TV_STRING) {
    *target = *value;
    tv_blob_retain(target->storage);
    return TV_OK;
  }
  TV_TRY(tv_call_allocate(call, output, value->rank, value->dims));
  tv_tensor_copy(value, target, call->team);
  return tv_call_adopt_strings(call, target);
}

bool tv_node_is_view(const tv_node *node) {
  static const char *const OPS[] = {"Identity",  "Reshape", "Flatten", "Squeeze", "Unsqueeze",
                                    "Transpose", "Expand",  "Slice",   "Split"};
  for (size_t index = 0; index < TV_COUNT_OF(OPS); index++) {
    if (tv_op_is(node->op, NULL, OPS[index])) {
      return true;
    }
  }
  return false;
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
    if ((!kernel->op || tv_op_is(node->op, kernel->domain, kernel->op)) &&
        (kernel->dtypes == 0 || tv_dtypes_have(kernel->dtypes, leading_dtype(node))) &&
        (!kernel->supports || kernel->supports(node))) {
      return kernel;
    }
  }
  return NULL;
}
