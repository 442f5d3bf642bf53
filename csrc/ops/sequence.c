// Sequences and optionals. A sequence's shape is what all its tensors have in common, and its length is known
// only when it runs.
#include "ops/sequence.h"

#include "ops/movement.h"
#include "ops/registry.h"

static void keep_common(tv_shape *shape, const tv_shape *other) {
  if (shape->rank != other->rank) {
    shape->rank = TV_UNKNOWN_RANK;
  }
  for (int axis = 0; axis < shape->rank; axis++) {
    if (!tv_dim_equal(shape->dims[axis], other->dims[axis])) {
      shape->dims[axis] = tv_dim_unknown();
    }
  }
}

static tv_status infer_empty(tv_infer *infer) {
  infer->outputs[0].type.kind = TV_SEQUENCE;
  return tv_infer_dtype_attribute(infer, "dtype", TV_FLOAT32);
}

static tv_status infer_construct(tv_infer *infer) {
  tv_type *type = &infer->outputs[0].type;
  type->kind = TV_SEQUENCE;
  type->shape = *tv_infer_shape(infer, 0);
  for (int input = 1; input < infer->input_count; input++) {
    keep_common(&type->shape, tv_infer_shape(infer, input));
  }
  return TV_OK;
}

static tv_status check_tensors(const tv_infer *infer) {
  const tv_type *type = &infer->inputs[0]->type;
  return type->key_dtype == TV_UNDEFINED
             ? TV_OK
             : tv_fail(TV_MODEL_ERROR, "it takes a sequence of tensors, not a %s", tv_type_phrase(type).text);
}

static tv_status infer_insert(tv_infer *infer) {
  TV_TRY(check_tensors(infer));
  infer->outputs[0].type = infer->inputs[0]->type;
  keep_common(tv_infer_output_shape(infer, 0), tv_infer_shape(infer, 1));
  return tv_infer_check_scalar(infer, 2);
}

static tv_status infer_erase(tv_infer *infer) {
  infer->outputs[0].type = infer->inputs[0]->type;
  return tv_infer_check_scalar(infer, 1);
}

static tv_status infer_at(tv_infer *infer) {
  tv_type *type = &infer->outputs[0].type;
  *type = infer->inputs[0]->type;
  type->kind = type->key_dtype != TV_UNDEFINED ? TV_MAP : TV_TENSOR;
  return tv_infer_check_scalar(infer, 1);
}

static tv_status infer_scalar(tv_infer *infer) {
  tv_infer_output_shape(infer, 0)->rank = 0;
  return TV_OK;
}

// The specification ignores `keepdims` if there is a `split`. But PyTorch writes `unbind` with a scalar 1 and
// relies on it, as ONNX Runtime lets it.
tv_status tv_sequence_cuts(const tv_node *node, const tv_fact *split, int rank, tv_cuts *out_cuts) {
  bool may_drop = !tv_node_int(node, "keepdims") && (!split || split->type.shape.rank != 1);
  tv_dim size = split ? tv_fact_element(split, 0) : tv_dim_of(1);
  out_cuts->drops_axis = may_drop && tv_dim_is(size, 1);
  out_cuts->undecided = may_drop && !tv_dim_is_known(size);
  return tv_axis_normalize(tv_node_int(node, "axis"), rank, &out_cuts->axis);
}

static tv_status infer_split(tv_infer *infer) {
  TV_TRY(tv_infer_check_rank(infer, 1, 0, 1));
  infer->outputs[0].type.kind = TV_SEQUENCE;
  tv_shape *shape = tv_infer_output_shape(infer, 0);
  *shape = *tv_infer_shape(infer, 0);
  if (!tv_shape_has_rank(shape)) {
    return TV_OK;
  }
  tv_cuts cuts;
  TV_TRY(tv_sequence_cuts(infer->node, tv_infer_input(infer, 1), shape->rank, &cuts));
  if (cuts.undecided) {
    return tv_shape_set_unknown(shape, TV_UNKNOWN_RANK);
  }
  shape->dims[cuts.axis] = tv_infer_input(infer, 1) ? tv_dim_unknown() : tv_dim_of(1);
  shape->rank -= cuts.drops_axis;
  for (int axis = cuts.axis; cuts.drops_axis && axis < shape->rank; axis++) {
    shape->dims[axis] = shape->dims[axis + 1];
  }
  return TV_OK;
}

static tv_status infer_concat(tv_infer *infer) {
  TV_TRY(check_tensors(infer));
  tv_shape *shape = tv_infer_output_shape(infer, 0);
  *shape = *tv_infer_shape(infer, 0);
  if (!tv_shape_has_rank(shape)) {
    return TV_OK;
  }
  bool stacks = tv_node_int(infer->node, "new_axis");
  TV_TRY(stacks ? tv_shape_append(shape, tv_dim_unknown()) : TV_OK);
  int axis = 0;
  TV_TRY(tv_infer_axis(infer, shape->rank, &axis));
  for (int later = shape->rank - 1; stacks && later > axis; later--) {
    shape->dims[later] = shape->dims[later - 1];
  }
  shape->dims[axis] = tv_dim_unknown();
  return TV_OK;
}

static tv_status infer_optional(tv_infer *infer) {
  const tv_fact *content = tv_infer_input(infer, 0);
  const tv_attribute *declared = tv_node_attribute(infer->node, "type");
  if (!content && (!declared || declared->value_type->dtype == TV_UNDEFINED)) {
    return tv_fail(TV_MODEL_ERROR, "it needs either an input or the attribute 'type'");
  }
  tv_type *type = &infer->outputs[0].type;
  *type = content ? content->type : *declared->value_type;
  type->optional = true;
  // A name in the declared shape need not be the graph's symbol of that name.
  for (int axis = 0; !content && axis < type->shape.rank; axis++) {
    type->shape.dims[axis] =
        tv_dim_is_known(type->shape.dims[axis]) ? type->shape.dims[axis] : tv_dim_unknown();
  }
  return TV_OK;
}

static tv_status infer_get(tv_infer *infer) {
  infer->outputs[0].type = infer->inputs[0]->type;
  infer->outputs[0].type.optional = false;
  return TV_OK;
}

static void track_has(const tv_infer *infer, int output, tv_dim *out_elements) {
  (void)output;
  const tv_fact *input = tv_infer_input(infer, 0);
  if (!input || !input->type.optional) {
    out_elements[0] = tv_dim_of(input != NULL);
  }
}

#define SEQUENCE(name) TV_PORT(name, TV_ANY, 'T', TV_SEQUENCES | TV_NO_TENSORS)
#define TENSOR(name, flags) TV_PORT(name, TV_ANY, 'T', flags)
#define POSITION(flags) TV_PORT("position", TV_INDICES, 0, flags)
#define OPTIONAL(name, flags) TV_PORT(name, TV_ANY, 'T', TV_SEQUENCES | TV_OPTIONALS | (flags))

static const tv_op ops[] = {
    {.name = "SequenceEmpty",
     .since = 11,
     .summary = "Makes a sequence without tensors.",
     .outputs = TV_PORTS(TV_PORT("output", TV_ANY, 0, TV_SEQUENCES | TV_NO_TENSORS)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("dtype", INT)}),
     .infer = infer_empty},
    {.name = "SequenceConstruct",
     .since = 11,
     .summary = "Makes a sequence of its inputs.",
     .inputs = TV_PORTS(TENSOR("inputs", TV_VARIADIC)),
     .outputs = TV_PORTS(SEQUENCE("output_sequence")),
     .infer = infer_construct},
    {.name = "SequenceInsert",
     .since = 11,
     .summary = "Inserts a tensor into a sequence, by default at its end.",
     .inputs = TV_PORTS(SEQUENCE("input_sequence"), TENSOR("tensor", 0), POSITION(TV_OPTIONAL)),
     .outputs = TV_PORTS(SEQUENCE("output_sequence")),
     .infer = infer_insert},
    {.name = "SequenceErase",
     .since = 11,
     .summary = "Removes a tensor from a sequence, by default the last.",
     .inputs = TV_PORTS(SEQUENCE("input_sequence"), POSITION(TV_OPTIONAL)),
     .outputs = TV_PORTS(SEQUENCE("output_sequence")),
     .infer = infer_erase},
    {.name = "SequenceAt",
     .since = 11,
     .summary = "Gives the tensor at a position of a sequence.",
     .inputs = TV_PORTS(SEQUENCE("input_sequence"), POSITION(0)),
     .outputs = TV_PORTS(TENSOR("tensor", 0)),
     .infer = infer_at},
    {.name = "SequenceLength",
     .since = 11,
     .summary = "Counts the tensors of a sequence.",
     .inputs = TV_PORTS(SEQUENCE("input_sequence")),
     .outputs = TV_PORTS(TV_PORT("length", TV_ONLY(TV_INT64), 0, 0)),
     .infer = infer_scalar},
    {.name = "SplitToSequence",
     .since = 11,
     .summary = "Cuts a tensor along an axis into a sequence.",
     .inputs = TV_PORTS(TENSOR("input", 0), TV_PORT("split", TV_INDICES, 0, TV_OPTIONAL)),
     .outputs = TV_PORTS(SEQUENCE("output_sequence")),
     .attributes = TV_ATTRIBUTES({TV_INT("axis", 0)}, {TV_INT("keepdims", 1)}),
     .infer = infer_split},
    {.name = "ConcatFromSequence",
     .since = 11,
     .summary = "Joins the tensors of a sequence along an axis, or stacks them along a new one.",
     .inputs = TV_PORTS(SEQUENCE("input_sequence")),
     .outputs = TV_PORTS(TENSOR("concat_result", 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("axis", INT)}, {TV_INT("new_axis", 0), .choices = "0|1"}),
     .infer = infer_concat},
    {.name = "Optional",
     .since = 15,
     .summary = "Makes an optional that holds its input, or an empty one.",
     .inputs = TV_PORTS(TV_PORT("input", TV_ANY, 'T', TV_OPTIONAL | TV_SEQUENCES)),
     .outputs = TV_PORTS(OPTIONAL("output", TV_NO_TENSORS)),
     .attributes = TV_ATTRIBUTES({TV_MAYBE("type", TYPE)}),
     .infer = infer_optional},
    {.name = "OptionalGetElement",
     .since = 15,
     .summary = "Gives what an optional holds.",
     .inputs = TV_PORTS(OPTIONAL("input", 0)),
     .outputs = TV_PORTS(TV_PORT("output", TV_ANY, 'T', TV_SEQUENCES)),
     .infer = infer_get},
    {.name = "OptionalHasElement",
     .since = 15,
     .summary = "Tells whether an optional holds anything.",
     .inputs = TV_PORTS(OPTIONAL("input", TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("output", TV_ONLY(TV_BOOL), 0, 0)),
     .infer = infer_scalar,
     .track = track_has},
};

TV_DEFINE_OPS(sequence, ops);
