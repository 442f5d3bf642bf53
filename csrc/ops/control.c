// Operators with bodies. Inference gives a body's inputs their types, infers the body, and keeps of its
// outputs what holds whichever branch is taken and however many passes are made. It runs at build time only.
#include "ops/control.h"

#include "ops/body.h"
#include "ops/registry.h"

tv_status tv_body_bind_captures(const tv_node *node, tv_graph *body, int expected) {
  int own = (int)body->inputs.count - node->capture_count;
  if (own != expected) {
    return tv_fail(TV_MODEL_ERROR, "its body '%s' has %d inputs, but must have %d", body->name, own,
                   expected);
  }
  for (int capture = 0; capture < node->capture_count; capture++) {
    *tv_body_input(body, own + capture) = *tv_operand_fact(node, node->input_count + capture);
  }
  return TV_OK;
}

void tv_body_bind_type(tv_graph *body, int index, const tv_type *type) {
  tv_fact *input = tv_body_input(body, index);
  *input = (tv_fact){.type = *type};
  for (int axis = 0; type->kind == TV_TENSOR && axis < type->shape.rank; axis++) {
    if (tv_dim_is_unknown(type->shape.dims[axis])) {
      input->type.shape.dims[axis] = tv_dim_opaque(body->dims);
    }
  }
}

bool tv_type_widen(tv_type *type, const tv_type *other) {
  bool changed = other->optional && !type->optional;
  type->optional |= other->optional;
  if (tv_shape_has_rank(&type->shape) && type->shape.rank != other->shape.rank) {
    type->shape.rank = TV_UNKNOWN_RANK;
    return true;
  }
  for (int axis = 0; axis < type->shape.rank; axis++) {
    tv_dim *dim = &type->shape.dims[axis];
    if (!tv_dim_is_unknown(*dim) && !tv_dim_equal(*dim, other->shape.dims[axis])) {
      *dim = tv_dim_unknown();
      changed = true;
    }
  }
  return changed;
}

bool tv_type_same_element(const tv_type *a, const tv_type *b) {
  return a->kind == b->kind && a->dtype == b->dtype && a->key_dtype == b->key_dtype;
}

tv_status tv_body_check_outputs(const tv_infer *infer, const char *name, int available) {
  if (infer->output_count > available) {
    return tv_fail(TV_MODEL_ERROR, "it has %d outputs, but '%s' gives %d", infer->output_count, name,
                   available);
  }
  return TV_OK;
}

tv_status tv_body_infer(tv_graph *body, const char *name) {
  return tv_status_context(tv_graph_infer(body), "in '%s'", name);
}

static tv_status infer_branch(const tv_infer *infer, bool condition) {
  const char *name = tv_if_branch_name(condition);
  tv_graph *body = tv_node_body(infer->node, name);
  TV_TRY(tv_body_check_outputs(infer, name, (int)body->outputs.count));
  TV_TRY(tv_body_bind_captures(infer->node, body, 0));
  return tv_body_infer(body, name);
}

// Exporters guard a Squeeze or a Reshape with an If, so a branch that cannot work with these shapes is no
// error as long as the other one can.
static tv_status infer_branches(const tv_infer *infer, bool out_possible[2]) {
  tv_dim condition = tv_fact_element(infer->inputs[0], 0);
  tv_status misfit = TV_OK;
  for (int branch = 0; branch < 2; branch++) {
    tv_status status = infer_branch(infer, branch);
    bool reachable = !tv_dim_is_known(condition) || (condition.value != 0) == branch;
    out_possible[branch] = reachable && !status;
    if (status && tv_status_code(status) != TV_SHAPE_ERROR) {
      tv_status_free(misfit);
      return status;
    }
    if (reachable && !misfit) {
      misfit = status;
    } else {
      tv_status_free(status);
    }
  }
  if (out_possible[false] || out_possible[true]) {
    tv_status_free(misfit);
    return TV_OK;
  }
  return misfit;
}

static tv_status infer_if(tv_infer *infer) {
  TV_TRY(tv_infer_check_scalar(infer, 0));
  bool possible[2] = {false, false};
  TV_TRY(infer_branches(infer, possible));
  const tv_graph *first = tv_node_body(infer->node, tv_if_branch_name(possible[true]));
  const tv_graph *second = tv_node_body(infer->node, tv_if_branch_name(!possible[false]));
  for (int output = 0; output < infer->output_count; output++) {
    tv_type *type = &infer->outputs[output].type;
    const tv_type *other = &tv_body_output(second, output)->type;
    *type = tv_body_output(first, output)->type;
    if (!tv_type_same_element(type, other)) {
      return tv_fail(TV_MODEL_ERROR, "output %d is %s in 'then_branch', but %s in 'else_branch'", output,
                     tv_type_phrase(type).text, tv_type_phrase(other).text);
    }
    tv_type_widen(type, other);
  }
  return TV_OK;
}

static tv_status bind_items(const tv_node *node, tv_graph *body) {
  TV_TRY(tv_body_bind_captures(node, body, node->input_count));
  for (int index = 0; index < node->input_count; index++) {
    tv_type type = tv_operand_fact(node, index)->type;
    if (type.key_dtype != TV_UNDEFINED) {
      return tv_fail(TV_MODEL_ERROR, "input %d is a %s, but must hold tensors", index,
                     tv_type_phrase(&type).text);
    }
    type.kind = TV_TENSOR;
    tv_body_bind_type(body, index, &type);
  }
  return TV_OK;
}

static tv_status infer_sequence_map(tv_infer *infer) {
  tv_graph *body = tv_node_body(infer->node, "body");
  TV_TRY(tv_body_check_outputs(infer, "body", (int)body->outputs.count));
  TV_TRY(bind_items(infer->node, body));
  TV_TRY(tv_body_infer(body, "body"));
  for (int output = 0; output < infer->output_count; output++) {
    const tv_type *item = &tv_body_output(body, output)->type;
    if (item->kind != TV_TENSOR || item->optional) {
      return tv_fail(TV_MODEL_ERROR, "output %d of its body is %s, but must be a tensor", output,
                     tv_type_phrase(item).text);
    }
    infer->outputs[output].type =
        (tv_type){.kind = TV_SEQUENCE, .dtype = item->dtype, .shape.rank = TV_UNKNOWN_RANK};
  }
  return TV_OK;
}

tv_status tv_control_bind_loosely(const tv_node *node, tv_graph *body) {
  if (tv_op_is(node->op, NULL, "If")) {
    TV_TRY(tv_body_bind_captures(node, body, 0));
  } else if (tv_op_is(node->op, NULL, "SequenceMap")) {
    TV_TRY(bind_items(node, body));
  } else if (tv_op_is(node->op, NULL, "Loop") || tv_op_is(node->op, NULL, "Scan")) {
    TV_TRY(tv_loop_bind(node));
  }
  for (size_t index = 0; index < body->inputs.count; index++) {
    tv_fact *input = tv_body_input(body, (int)index);
    for (int axis = 0; !input->data && !input->elements && axis < input->type.shape.rank; axis++) {
      input->type.shape.dims[axis] = tv_dim_opaque(body->dims);
    }
  }
  return TV_OK;
}

#define VALUES(name, flags) TV_PORT(name, TV_ANY, 0, TV_VARIADIC | TV_SEQUENCES | TV_OPTIONALS | (flags))
#define TENSORS(name) TV_PORT(name, TV_ANY, 0, TV_VARIADIC)
#define SCAN_SUMMARY "Runs a body on each slice of its inputs, carrying state from one to the next."

static const tv_op ops[] = {
    {.name = "If",
     .since = 1,
     .summary = "Runs one of two branches.",
     .inputs = TV_PORTS(TV_PORT("cond", TV_ONLY(TV_BOOL), 0, 0)),
     .outputs = TV_PORTS(VALUES("outputs", 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("else_branch", GRAPH)}, {TV_REQUIRED("then_branch", GRAPH)}),
     .infer = infer_if},
    {.name = "Loop",
     .since = 1,
     .summary = "Runs a body a number of times, or while a condition holds.",
     .inputs = TV_PORTS(TV_PORT("M", TV_ONLY(TV_INT64), 0, TV_OPTIONAL),
                        TV_PORT("cond", TV_ONLY(TV_BOOL), 0, TV_OPTIONAL), VALUES("v_initial", TV_OPTIONAL)),
     .outputs = TV_PORTS(VALUES("v_final_and_scan_outputs", 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("body", GRAPH)}),
     .infer = tv_infer_loop},
    {.name = "Scan",
     .since = 8,
     .summary = SCAN_SUMMARY,
     .inputs = TV_PORTS(TV_PORT("sequence_lens", TV_ONLY(TV_INT64), 0, TV_OPTIONAL),
                        TENSORS("initial_state_and_scan_inputs")),
     .outputs = TV_PORTS(TENSORS("final_state_and_scan_outputs")),
     .attributes =
         TV_ATTRIBUTES({TV_REQUIRED("body", GRAPH)}, {TV_MAYBE("directions", INTS), .choices = "0|1"},
                       {TV_REQUIRED("num_scan_inputs", INT)}),
     .infer = tv_infer_loop},
    {.name = "Scan",
     .since = 9,
     .summary = SCAN_SUMMARY,
     .inputs = TV_PORTS(TENSORS("initial_state_and_scan_inputs")),
     .outputs = TV_PORTS(TENSORS("final_state_and_scan_outputs")),
     .attributes = TV_ATTRIBUTES(
         {TV_REQUIRED("body", GRAPH)}, {TV_REQUIRED("num_scan_inputs", INT)},
         {TV_MAYBE("scan_input_axes", INTS)}, {TV_MAYBE("scan_input_directions", INTS), .choices = "0|1"},
         {TV_MAYBE("scan_output_axes", INTS)}, {TV_MAYBE("scan_output_directions", INTS), .choices = "0|1"}),
     .infer = tv_infer_loop},
    {.name = "SequenceMap",
     .since = 17,
     .summary = "Runs a body on each tensor of a sequence.",
     .inputs = TV_PORTS(TV_PORT("input_sequence", TV_ANY, 0, TV_SEQUENCES | TV_NO_TENSORS),
                        TV_PORT("additional_inputs", TV_ANY, 0, TV_VARIADIC | TV_OPTIONAL | TV_SEQUENCES)),
     .outputs = TV_PORTS(TV_PORT("out_sequence", TV_ANY, 0, TV_VARIADIC | TV_SEQUENCES | TV_NO_TENSORS)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("body", GRAPH)}),
     .infer = infer_sequence_map},
};

TV_DEFINE_OPS(control, ops);
