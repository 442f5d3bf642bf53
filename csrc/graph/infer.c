// What operators' `infer` functions share, and the one way to call them.
#include "graph/infer.h"

#include <inttypes.h>

static const char *input_name(const tv_infer *infer, int input) {
  const tv_port *port = tv_op_input(infer->node->op, input);
  return port != NULL ? port->name : "?";
}

static tv_status fail_long_list(const char *name, int64_t count) {
  return tv_fail(TV_SHAPE_ERROR, "'%s' has %" PRId64 " items, but at most %" PRId64 " are supported", name,
                 count, TV_MAX_TRACKED);
}

tv_status tv_infer_int_list(const tv_infer *infer, int input, const char *attribute, tv_int_list *out_list) {
  const tv_fact *fact = input >= 0 ? tv_infer_input(infer, input) : NULL;
  const tv_attribute *given = fact == NULL && attribute ? tv_node_attribute(infer->node, attribute) : NULL;
  tv_ints ints = {NULL, 0};
  if (given != NULL && given->type == TV_ATTRIBUTE_INTS) {
    ints = (tv_ints){given->integers, given->count};
  } else if (given != NULL && given->type == TV_ATTRIBUTE_INT) {
    ints = (tv_ints){&given->integer, 1};
  }
  int64_t count = fact != NULL ? tv_fact_count(fact) : ints.count;
  if (count > TV_MAX_TRACKED) {
    return fail_long_list(fact != NULL ? input_name(infer, input) : attribute, count);
  }
  out_list->given = fact != NULL || given != NULL;
  out_list->count = (int)count;
  out_list->known = count >= 0;
  for (int index = 0; index < count; index++) {
    tv_dim item = fact != NULL ? tv_fact_element(fact, index) : tv_dim_of(ints.items[index]);
    out_list->items[index] = item;
    out_list->values[index] = item.value;
    out_list->known &= tv_dim_is_known(item);
  }
  return TV_OK;
}

tv_status tv_infer_check_rank(const tv_infer *infer, int input, int low, int high) {
  const tv_fact *fact = tv_infer_input(infer, input);
  const tv_shape *shape = fact != NULL ? &fact->type.shape : NULL;
  if (shape == NULL || !tv_shape_has_rank(shape) || (shape->rank >= low && shape->rank <= high)) {
    return TV_OK;
  }
  tv_phrase wanted = tv_phrase_format("%d", low);
  if (high > low) {
    wanted =
        high >= TV_MAX_RANK ? tv_phrase_format("%d or more", low) : tv_phrase_format("%d to %d", low, high);
  }
  return tv_fail(TV_SHAPE_ERROR, "input '%s' has shape %s, but must have rank %s", input_name(infer, input),
                 tv_shape_phrase(shape).text, wanted.text);
}

tv_status tv_infer_check_scalar(const tv_infer *infer, int input) {
  const tv_fact *fact = tv_infer_input(infer, input);
  for (int axis = 0; fact != NULL && axis < fact->type.shape.rank; axis++) {
    if (tv_dim_differ(fact->type.shape.dims[axis], tv_dim_of(1))) {
      return tv_fail(TV_SHAPE_ERROR, "input '%s' has shape %s, but must have one element",
                     input_name(infer, input), tv_shape_phrase(&fact->type.shape).text);
    }
  }
  return TV_OK;
}

tv_status tv_infer_check_dim(const tv_infer *infer, int input, int axis, tv_dim expected) {
  const tv_fact *fact = tv_infer_input(infer, input);
  const tv_shape *shape = fact != NULL ? &fact->type.shape : NULL;
  if (shape == NULL || !tv_shape_has_rank(shape) ||
      (axis >= -shape->rank && axis < shape->rank && !tv_dim_differ(tv_shape_dim(shape, axis), expected))) {
    return TV_OK;
  }
  return tv_fail(TV_SHAPE_ERROR, "input '%s' has shape %s, but must have size %s on axis %d",
                 input_name(infer, input), tv_shape_phrase(shape).text, tv_dim_phrase(expected).text, axis);
}

static void give_all_outputs(tv_infer *infer, const tv_shape *shape) {
  for (int output = 0; output < infer->output_count; output++) {
    tv_shape *target = tv_infer_output_shape(infer, output);
    target->rank = shape->rank;
    for (int axis = 0; axis < shape->rank; axis++) {
      target->dims[axis] = shape->dims[axis];
    }
  }
}

tv_status tv_infer_same(tv_infer *infer) {
  give_all_outputs(infer, tv_infer_shape(infer, 0));
  return TV_OK;
}

tv_status tv_infer_broadcast(tv_infer *infer) {
  // Inputs are taken this many at a time. From the second batch on, the first is the result so far.
  enum { BATCH = 16 };
  static const tv_shape SCALAR = {.rank = 0};
  const tv_shape *shapes[BATCH];
  tv_shape result;
  int input = 0;
  int count = 0;
  do {
    for (; input < infer->input_count && count < BATCH; input++) {
      shapes[count++] = infer->inputs[input] != NULL ? tv_infer_shape(infer, input) : &SCALAR;
    }
    TV_TRY(tv_shape_broadcast(infer->dims, shapes, count, false, &result));
    shapes[0] = &result;
    count = 1;
  } while (input < infer->input_count);
  give_all_outputs(infer, &result);
  return TV_OK;
}

static tv_dtype implied_dtype(const tv_infer *infer, const tv_port *port) {
  const tv_port *input_port = infer->node->op->inputs;
  for (int input = 0; port->group != 0 && input < infer->input_count && input_port->name != NULL; input++) {
    const tv_fact *fact = infer->inputs[input];
    if (input_port->group == port->group && fact != NULL && fact->type.dtype != TV_UNDEFINED) {
      return fact->type.dtype;
    }
    input_port += !(input_port->flags & TV_VARIADIC);
  }
  bool only_one = port->dtypes != 0 && (port->dtypes & (port->dtypes - 1)) == 0;
  return only_one ? (tv_dtype)__builtin_ctzll(port->dtypes) : TV_UNDEFINED;
}

tv_status tv_infer_run(tv_infer *infer) {
  const tv_op *op = infer->node->op;
  for (int output = 0; output < infer->output_count; output++) {
    // Field by field: clearing the shape's unused sizes would cost more than most inference does.
    tv_fact *fact = &infer->outputs[output];
    const tv_port *port = tv_op_output(op, output);
    fact->type.kind = TV_TENSOR;
    fact->type.optional = false;
    fact->type.dtype = port != NULL ? implied_dtype(infer, port) : TV_UNDEFINED;
    fact->type.key_dtype = TV_UNDEFINED;
    fact->type.format = TV_AXES_ND;
    fact->type.shape.rank = TV_UNKNOWN_RANK;
    fact->data = NULL;
    fact->elements = NULL;
  }
  TV_TRY(op->infer(infer));
  for (int output = 0; output < infer->output_count; output++) {
    const tv_shape *shape = tv_infer_output_shape(infer, output);
    for (int axis = 0; axis < shape->rank; axis++) {
      if (tv_dim_is_known(shape->dims[axis]) && shape->dims[axis].value < 0) {
        return tv_fail(TV_SHAPE_ERROR, "output %d would have shape %s, with a negative size", output,
                       tv_shape_phrase(shape).text);
      }
    }
  }
  return TV_OK;
}
