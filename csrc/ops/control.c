// Operators with bodies. Inference gives a body's inputs their types, infers the body, and keeps of its
// outputs what holds whichever branch is taken and however many passes are made. It runs at build time only.
#include "ops/control.h"

#include <inttypes.h>

#include "base/checked.h"
#include "graph/infer.h"
#include "ops/registry.h"

// Finding the sizes that a loop keeps takes several passes over its body, and so over the loops in that. A
// loop with more levels than this inside it starts by assuming nothing.
#define MAX_SEARCHED_DEPTH 3
// Enough for the sizes of a loop's values to settle, unless they are handed from one value to the next.
#define MAX_SEARCH_PASSES 3

enum { TRIP_COUNT, CONDITION, LOOP_FIXED_INPUTS };

static bool is_loop(const tv_node *node) {
  return tv_op_is(node->op, NULL, "Loop");
}

static bool is_batched(const tv_node *node) {
  return tv_op_is(node->op, NULL, "Scan") && node->op->since < 9;
}

tv_loop_counts tv_loop_count(const tv_node *node) {
  tv_loop_counts counts = {
      .fixed = is_loop(node) ? LOOP_FIXED_INPUTS : is_batched(node),
      .scanned = (int)tv_clamp(tv_node_int(node, "num_scan_inputs"), 0, node->input_count)};
  counts.carried = (int)tv_max(node->input_count - counts.fixed - counts.scanned, 0);
  counts.stacked = (int)tv_node_body(node, "body")->outputs.count - is_loop(node) - counts.carried;
  return counts;
}

int64_t tv_scan_setting(const tv_node *node, const char *name, int index) {
  tv_ints list = tv_node_ints(node, name);
  return index < list.count ? list.items[index] : 0;
}

static tv_fact *body_input(const tv_graph *body, int index) {
  return &body->inputs.items[index]->fact;
}

static const tv_fact *body_output(const tv_graph *body, int index) {
  return &body->outputs.items[index].value->fact;
}

static const tv_fact *node_input(const tv_node *node, int index) {
  return &node->inputs[index].value->fact;
}

// `expected` is without the captures.
static tv_status bind_captures(const tv_node *node, tv_graph *body, int expected) {
  int own = (int)body->inputs.count - node->capture_count;
  if (own != expected) {
    return tv_fail(TV_MODEL_ERROR, "its body '%s' has %d inputs, but must have %d", body->name, own,
                   expected);
  }
  for (int capture = 0; capture < node->capture_count; capture++) {
    *body_input(body, own + capture) = *node_input(node, node->input_count + capture);
  }
  return TV_OK;
}

// An unknown size becomes an opaque one, so that the body's nodes can be seen to agree on it.
static void bind_type(tv_graph *body, int index, const tv_type *type) {
  tv_fact *input = body_input(body, index);
  *input = (tv_fact){.type = *type};
  for (int axis = 0; type->kind == TV_TENSOR && axis < type->shape.rank; axis++) {
    if (tv_dim_is_unknown(type->shape.dims[axis])) {
      input->type.shape.dims[axis] = tv_dim_opaque(body->dims);
    }
  }
}

// Keeps of `type` what `other` has too. Returns whether that changed it.
static bool widen(tv_type *type, const tv_type *other) {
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

static bool same_element(const tv_type *a, const tv_type *b) {
  return a->kind == b->kind && a->dtype == b->dtype && a->key_dtype == b->key_dtype;
}

static tv_status check_output_count(const tv_infer *infer, const char *name, int available) {
  if (infer->output_count > available) {
    return tv_fail(TV_MODEL_ERROR, "it has %d outputs, but '%s' gives %d", infer->output_count, name,
                   available);
  }
  return TV_OK;
}

static tv_status infer_body(tv_graph *body, const char *name) {
  return tv_status_context(tv_graph_infer(body), "in '%s'", name);
}

static tv_status infer_branch(const tv_infer *infer, bool condition) {
  const char *name = tv_if_branch_name(condition);
  tv_graph *body = tv_node_body(infer->node, name);
  TV_TRY(check_output_count(infer, name, (int)body->outputs.count));
  TV_TRY(bind_captures(infer->node, body, 0));
  return infer_body(body, name);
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
    const tv_type *other = &body_output(second, output)->type;
    *type = body_output(first, output)->type;
    if (!same_element(type, other)) {
      return tv_fail(TV_MODEL_ERROR, "output %d is %s in 'then_branch', but %s in 'else_branch'", output,
                     tv_type_phrase(type).text, tv_type_phrase(other).text);
    }
    widen(type, other);
  }
  return TV_OK;
}

static void remove_axis(tv_shape *shape, int axis) {
  for (shape->rank--; axis < shape->rank; axis++) {
    shape->dims[axis] = shape->dims[axis + 1];
  }
}

static tv_status insert_axis(tv_shape *shape, int64_t where, tv_dim size) {
  if (!tv_shape_has_rank(shape)) {
    return TV_OK;
  }
  TV_TRY(tv_shape_append(shape, size));
  int axis = 0;
  TV_TRY(tv_axis_normalize(where, shape->rank, &axis));
  for (int later = shape->rank - 1; later > axis; later--) {
    shape->dims[later] = shape->dims[later - 1];
  }
  shape->dims[axis] = size;
  return TV_OK;
}

// Removes an axis along which a Scan walks, whose size all its inputs must share.
static tv_status walk_axis(tv_shape *shape, int64_t where, tv_dim *size) {
  if (!tv_shape_has_rank(shape)) {
    return TV_OK;
  }
  int axis = 0;
  TV_TRY(tv_axis_normalize(where, shape->rank, &axis));
  tv_dim earlier = *size;
  if (!tv_dim_merge(earlier, shape->dims[axis], size)) {
    return tv_fail(TV_SHAPE_ERROR, "its inputs must have one length, but have %s and %s",
                   tv_dim_phrase(earlier).text, tv_dim_phrase(shape->dims[axis]).text);
  }
  remove_axis(shape, axis);
  return TV_OK;
}

typedef struct loop {
  const tv_node *node;
  tv_graph *body;
  tv_loop_counts counts;
  int first_input;  // Of the body's carried ones.
  int first_output;
  tv_dim passes;
  tv_dim batch;  // Only before opset 9.
} loop;

// The pass number and the condition are scalars, or vectors of one if the body declares them so. A body runs
// only while the condition holds.
static void bind_counters(tv_graph *body) {
  static const tv_dim HOLDS = {.value = 1};
  for (int index = 0; index < LOOP_FIXED_INPUTS; index++) {
    tv_fact *input = body_input(body, index);
    tv_shape shape = {.rank = input->type.shape.rank == 1, .dims = {tv_dim_of(1)}};
    *input = (tv_fact){.type = {.dtype = index == CONDITION ? TV_BOOL : TV_INT64, .shape = shape},
                       .elements = index == CONDITION ? &HOLDS : NULL};
  }
}

static tv_status check_scan_lists(const tv_node *node, const tv_loop_counts *counts) {
  int64_t scanned = tv_node_int(node, "num_scan_inputs");
  if (scanned < 1 || scanned > node->input_count - counts->fixed) {
    return tv_fail(TV_MODEL_ERROR, "attribute 'num_scan_inputs' is %" PRId64 ", but must be from 1 to %d",
                   scanned, node->input_count - counts->fixed);
  }
  static const char *const LISTS[] = {"scan_output_axes", "scan_output_directions", "scan_input_axes",
                                      "scan_input_directions", "directions"};
  for (size_t index = 0; index < TV_COUNT_OF(LISTS); index++) {
    int64_t given = tv_node_ints(node, LISTS[index]).count;
    int wanted = index < 2 ? counts->stacked : counts->scanned;
    if (given != 0 && given != wanted) {
      return tv_fail(TV_MODEL_ERROR, "attribute '%s' has %" PRId64 " items, but must have %d", LISTS[index],
                     given, wanted);
    }
  }
  return TV_OK;
}

// Binds the body's inputs as the first pass has them.
static tv_status begin_loop(const tv_node *node, loop *out_loop) {
  tv_loop_counts counts = tv_loop_count(node);
  *out_loop = (loop){.node = node,
                     .body = tv_node_body(node, "body"),
                     .counts = counts,
                     .first_input = is_loop(node) ? LOOP_FIXED_INPUTS : 0,
                     .first_output = is_loop(node),
                     .passes = tv_dim_unknown(),
                     .batch = tv_dim_unknown()};
  tv_graph *body = out_loop->body;
  if (counts.stacked < 0) {
    return tv_fail(TV_MODEL_ERROR, "its body has %zu outputs, but must have at least %d", body->outputs.count,
                   out_loop->first_output + counts.carried);
  }
  TV_TRY(is_loop(node) ? TV_OK : check_scan_lists(node, &counts));
  TV_TRY(bind_captures(node, body, out_loop->first_input + counts.carried + counts.scanned));
  if (is_loop(node)) {
    bind_counters(body);
  }
  for (int index = 0; index < counts.carried + counts.scanned; index++) {
    tv_type type = node_input(node, counts.fixed + index)->type;
    TV_TRY(is_batched(node) ? walk_axis(&type.shape, 0, &out_loop->batch) : TV_OK);
    if (index >= counts.carried) {
      int64_t axis = tv_scan_setting(node, "scan_input_axes", index - counts.carried);
      TV_TRY(walk_axis(&type.shape, axis, &out_loop->passes));
    }
    bind_type(body, out_loop->first_input + index, &type);
  }
  return TV_OK;
}

static int depth_of(const tv_graph *graph) {
  int64_t depth = 0;
  TV_FOR_EACH_NODE (node, graph) {
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        depth =
            tv_max(depth, depth_of(node->attributes.items[index].graph) + !tv_op_is(node->op, NULL, "If"));
      }
    }
  }
  return (int)depth;
}

// Widens the carried types by what a pass gives back.
static tv_status carry_over(const loop *found, tv_fact *carried, bool *out_changed) {
  *out_changed = false;
  for (int index = 0; index < found->counts.carried; index++) {
    const tv_type *next = &body_output(found->body, found->first_output + index)->type;
    if (!same_element(&carried[index].type, next) || (next->optional && !carried[index].type.optional)) {
      return tv_fail(TV_MODEL_ERROR, "carried value %d starts as %s, but its body makes it %s", index,
                     tv_type_phrase(&carried[index].type).text, tv_type_phrase(next).text);
    }
    *out_changed |= widen(&carried[index].type, next);
  }
  return TV_OK;
}

// Starts from the first pass's types, and forgets what a pass changes until none changes any more.
static tv_status settle_carried(const loop *found, tv_fact *carried) {
  for (int index = 0; index < found->counts.carried; index++) {
    carried[index].type = body_input(found->body, found->first_input + index)->type;
  }
  bool changed = true;
  for (int pass = depth_of(found->body) < MAX_SEARCHED_DEPTH ? 0 : MAX_SEARCH_PASSES; changed; pass++) {
    for (int index = 0; index < found->counts.carried; index++) {
      if (pass >= MAX_SEARCH_PASSES) {
        carried[index].type.shape.rank = TV_UNKNOWN_RANK;
      }
      bind_type(found->body, found->first_input + index, &carried[index].type);
    }
    TV_TRY(infer_body(found->body, "body"));
    TV_TRY(carry_over(found, carried, &changed));
  }
  return TV_OK;
}

static tv_status count_trips(const tv_infer *infer, loop *found) {
  const tv_fact *goes_on = body_output(found->body, 0);
  if (goes_on->type.dtype != TV_BOOL || goes_on->type.kind != TV_TENSOR || goes_on->type.optional) {
    return tv_fail(TV_MODEL_ERROR, "its body's first output, the condition, is %s, but must be a bool",
                   tv_type_phrase(&goes_on->type).text);
  }
  TV_TRY(tv_infer_check_scalar(infer, TRIP_COUNT));
  TV_TRY(tv_infer_check_scalar(infer, CONDITION));
  const tv_fact *limit = tv_infer_input(infer, TRIP_COUNT);
  const tv_fact *condition = tv_infer_input(infer, CONDITION);
  if (limit && (!condition || tv_dim_is(tv_fact_element(condition, 0), 1)) &&
      tv_dim_is(tv_fact_element(goes_on, 0), 1)) {
    found->passes = tv_dim_max(infer->dims, tv_fact_element(limit, 0), tv_dim_of(0));
  }
  return TV_OK;
}

static tv_status infer_stacked(const loop *found, int index, tv_type *out_type) {
  *out_type = body_output(found->body, found->first_output + found->counts.carried + index)->type;
  if (out_type->kind != TV_TENSOR || out_type->optional) {
    return tv_fail(TV_MODEL_ERROR, "scan output %d is %s, but only tensors can be stacked", index,
                   tv_type_phrase(out_type).text);
  }
  out_type->format = TV_FORMAT_ND;
  return insert_axis(&out_type->shape, tv_scan_setting(found->node, "scan_output_axes", index),
                     found->passes);
}

static tv_status infer_loop(tv_infer *infer) {
  loop found;
  TV_TRY(begin_loop(infer->node, &found));
  int carried = found.counts.carried;
  TV_TRY(check_output_count(infer, "body", carried + found.counts.stacked));
  if (infer->output_count < carried) {
    return tv_fail(TV_MODEL_ERROR, "it has %d outputs, but carries %d values", infer->output_count, carried);
  }
  TV_TRY(settle_carried(&found, infer->outputs));
  TV_TRY(is_loop(infer->node) ? count_trips(infer, &found) : TV_OK);
  for (int output = 0; output < infer->output_count; output++) {
    tv_type *type = &infer->outputs[output].type;
    if (output < carried) {
      type->optional = body_output(found.body, found.first_output + output)->type.optional;
    } else {
      TV_TRY(infer_stacked(&found, output - carried, type));
    }
    TV_TRY(is_batched(infer->node) ? insert_axis(&type->shape, 0, found.batch) : TV_OK);
  }
  return TV_OK;
}

static tv_status bind_items(const tv_node *node, tv_graph *body) {
  TV_TRY(bind_captures(node, body, node->input_count));
  for (int index = 0; index < node->input_count; index++) {
    tv_type type = node_input(node, index)->type;
    if (type.key_dtype != TV_UNDEFINED) {
      return tv_fail(TV_MODEL_ERROR, "input %d is a %s, but must hold tensors", index,
                     tv_type_phrase(&type).text);
    }
    type.kind = TV_TENSOR;
    bind_type(body, index, &type);
  }
  return TV_OK;
}

static tv_status infer_sequence_map(tv_infer *infer) {
  tv_graph *body = tv_node_body(infer->node, "body");
  TV_TRY(check_output_count(infer, "body", (int)body->outputs.count));
  TV_TRY(bind_items(infer->node, body));
  TV_TRY(infer_body(body, "body"));
  for (int output = 0; output < infer->output_count; output++) {
    const tv_type *item = &body_output(body, output)->type;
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
  loop found;
  if (tv_op_is(node->op, NULL, "If")) {
    TV_TRY(bind_captures(node, body, 0));
  } else if (tv_op_is(node->op, NULL, "SequenceMap")) {
    TV_TRY(bind_items(node, body));
  } else if (is_loop(node) || tv_op_is(node->op, NULL, "Scan")) {
    TV_TRY(begin_loop(node, &found));
  }
  for (size_t index = 0; index < body->inputs.count; index++) {
    tv_fact *input = body_input(body, (int)index);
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
     .infer = infer_loop},
    {.name = "Scan",
     .since = 8,
     .summary = SCAN_SUMMARY,
     .inputs = TV_PORTS(TV_PORT("sequence_lens", TV_ONLY(TV_INT64), 0, TV_OPTIONAL),
                        TENSORS("initial_state_and_scan_inputs")),
     .outputs = TV_PORTS(TENSORS("final_state_and_scan_outputs")),
     .attributes =
         TV_ATTRIBUTES({TV_REQUIRED("body", GRAPH)}, {TV_MAYBE("directions", INTS), .choices = "0|1"},
                       {TV_REQUIRED("num_scan_inputs", INT)}),
     .infer = infer_loop},
    {.name = "Scan",
     .since = 9,
     .summary = SCAN_SUMMARY,
     .inputs = TV_PORTS(TENSORS("initial_state_and_scan_inputs")),
     .outputs = TV_PORTS(TENSORS("final_state_and_scan_outputs")),
     .attributes = TV_ATTRIBUTES(
         {TV_REQUIRED("body", GRAPH)}, {TV_REQUIRED("num_scan_inputs", INT)},
         {TV_MAYBE("scan_input_axes", INTS)}, {TV_MAYBE("scan_input_directions", INTS), .choices = "0|1"},
         {TV_MAYBE("scan_output_axes", INTS)}, {TV_MAYBE("scan_output_directions", INTS), .choices = "0|1"}),
     .infer = infer_loop},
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
