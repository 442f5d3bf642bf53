// Inference at build time: checks types against ports, and stores what is learnt in the graph's values.
#include "graph/infer.h"

// Most nodes have no more inputs or outputs than this, and are inferred without the heap.
#define FEW 8

static bool takes_kind(const tv_port *port, const tv_type *type) {
  if (type->optional && !(port->flags & TV_OPTIONALS)) {
    return false;
  }
  switch (type->kind) {
    case TV_SEQUENCE:
      return port->flags & TV_SEQUENCES;
    case TV_MAP:
      return port->flags & TV_MAPS;
    default:
      return !(port->flags & TV_NO_TENSORS) || type->optional || type->dtype == TV_UNDEFINED;
  }
}

tv_status tv_port_check_type(const tv_port *port, const char *name, const tv_type *type) {
  if (!takes_kind(port, type)) {
    return tv_fail(TV_MODEL_ERROR, "input '%s' cannot take '%s', which is %s%s", port->name, name,
                   type->kind == TV_TENSOR && !type->optional ? "a tensor of " : "",
                   tv_type_phrase(type).text);
  }
  if (type->dtype != TV_UNDEFINED && !tv_dtypes_have(port->dtypes, type->dtype)) {
    return tv_fail(TV_MODEL_ERROR, "input '%s' is given '%s' of dtype %s, but takes %s", port->name, name,
                   tv_dtype_name(type->dtype), tv_dtypes_phrase(port->dtypes).text);
  }
  return TV_OK;
}

// The first input before `index` that has a dtype and is in the group, or NULL.
static const tv_value *first_in_group(const tv_node *node, char group, int index) {
  for (int earlier = 0; group != 0 && earlier < index; earlier++) {
    const tv_value *value = node->inputs[earlier].value;
    if (value != NULL && value->fact.type.dtype != TV_UNDEFINED &&
        tv_op_input(node->op, earlier)->group == group) {
      return value;
    }
  }
  return NULL;
}

static tv_status check_types(const tv_node *node) {
  for (int index = 0; index < node->input_count; index++) {
    const tv_value *value = node->inputs[index].value;
    const tv_port *port = tv_op_input(node->op, index);
    if (value == NULL) {
      continue;
    }
    if (port == NULL) {
      return tv_fail(TV_MODEL_ERROR, "the operator has no input %d", index);
    }
    TV_TRY(tv_port_check_type(port, value->name, &value->fact.type));
    tv_dtype dtype = value->fact.type.dtype;
    const tv_value *first = dtype != TV_UNDEFINED ? first_in_group(node, port->group, index) : NULL;
    if (first != NULL && first->fact.type.dtype != dtype) {
      return tv_fail(TV_MODEL_ERROR,
                     "'%s' is %s and '%s' is %s, but they must have one dtype; cast one of them", first->name,
                     tv_dtype_name(first->fact.type.dtype), value->name, tv_dtype_name(dtype));
    }
  }
  return TV_OK;
}

// A known element that its dtype cannot hold would wrap at run time.
static bool fits(tv_dim element, tv_dtype dtype) {
  if (!tv_dim_is_known(element) || dtype == TV_INT64) {
    return true;
  }
  int bits = dtype == TV_BOOL ? 1 : tv_dtype_bits(dtype);
  if (dtype != TV_BOOL && tv_dtype_is_signed(dtype)) {
    return element.value >= -((int64_t)1 << (bits - 1)) && element.value < (int64_t)1 << (bits - 1);
  }
  return element.value >= 0 && (dtype == TV_UINT64 || element.value < (int64_t)1 << bits);
}

static tv_status track(const tv_infer *infer, int output) {
  tv_fact *fact = &infer->outputs[output];
  tv_dtype dtype = fact->type.dtype;
  if (infer->node->op->track == NULL || infer->node->sealed || fact->data != NULL ||
      fact->type.kind != TV_TENSOR || !(dtype == TV_BOOL || tv_dtype_is_integer(dtype))) {
    return TV_OK;
  }
  int64_t count = tv_fact_count(fact);
  if (count < 0 || count > TV_MAX_TRACKED) {
    return TV_OK;
  }
  tv_dim elements[TV_MAX_TRACKED];
  for (int index = 0; index < TV_MAX_TRACKED; index++) {
    elements[index] = tv_dim_unknown();
  }
  infer->node->op->track(infer, output, elements);
  bool informative = count == 0;
  for (int index = 0; index < count; index++) {
    elements[index] = fits(elements[index], dtype) ? elements[index] : tv_dim_unknown();
    informative |= !tv_dim_is_unknown(elements[index]);
  }
  if (!informative) {
    return TV_OK;
  }
  fact->elements = tv_region_copy(&infer->node->graph->region, elements, (size_t)count, sizeof(tv_dim));
  return fact->elements != NULL ? TV_OK : tv_out_of_memory();
}

// An elementwise operator keeps the meaning of the axes of the first input that declares one.
static void inherit_format(const tv_infer *infer, tv_type *type) {
  for (int input = 0; input < infer->input_count && type->format == TV_AXES_ND; input++) {
    const tv_fact *fact = infer->inputs[input];
    if (fact != NULL && fact->type.shape.rank == type->shape.rank) {
      type->format = fact->type.format;
    }
  }
}

static tv_status infer_and_store(tv_node *node, const tv_fact **inputs, tv_fact *outputs) {
  TV_TRY(check_types(node));
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    inputs[index] = node->inputs[index].value != NULL ? &node->inputs[index].value->fact : NULL;
  }
  tv_infer infer = {.node = node,
                    .dims = node->graph->dims,
                    .input_count = node->input_count,
                    .inputs = inputs,
                    .output_count = node->output_count,
                    .outputs = outputs};
  TV_TRY(tv_infer_run(&infer));
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output] == NULL) {
      continue;
    }
    TV_TRY(track(&infer, output));
    tv_type *type = &outputs[output].type;
    // A sequence's tensors need not agree where their size is unknown, so it stays unknown.
    for (int axis = 0; type->kind == TV_TENSOR && axis < type->shape.rank; axis++) {
      if (tv_dim_is_unknown(type->shape.dims[axis])) {
        type->shape.dims[axis] = tv_dim_opaque(infer.dims);
      }
    }
    if (node->op->flags & TV_OP_ELEMENTWISE) {
      inherit_format(&infer, type);
    }
    node->outputs[output]->fact = outputs[output];
  }
  return tv_dims_status(infer.dims);
}

tv_status tv_node_infer(tv_node *node) {
  int input_count = node->input_count + node->capture_count;
  if (input_count <= FEW && node->output_count <= FEW) {
    const tv_fact *inputs[FEW];
    tv_fact outputs[FEW];
    return tv_node_context(node, infer_and_store(node, inputs, outputs));
  }
  tv_region scratch = {0};
  const tv_fact **inputs = TV_REGION_NEW(&scratch, const tv_fact *, input_count);
  tv_fact *outputs = TV_REGION_NEW(&scratch, tv_fact, node->output_count);
  tv_status status = inputs && outputs ? infer_and_store(node, inputs, outputs) : tv_out_of_memory();
  tv_region_free(&scratch);
  return tv_node_context(node, status);
}

tv_status tv_graph_infer(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(tv_node_infer(node));
  }
  return TV_OK;
}
