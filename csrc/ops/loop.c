// Inference for Loop and Scan.
#include <inttypes.h>

#include "base/checked.h"
#include "ops/body.h"
#include "ops/control.h"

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
    tv_fact *input = tv_body_input(body, index);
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
  TV_TRY(tv_body_bind_captures(node, body, out_loop->first_input + counts.carried + counts.scanned));
  if (is_loop(node)) {
    bind_counters(body);
  }
  for (int index = 0; index < counts.carried + counts.scanned; index++) {
    tv_type type = tv_operand_fact(node, counts.fixed + index)->type;
    TV_TRY(is_batched(node) ? walk_axis(&type.shape, 0, &out_loop->batch) : TV_OK);
    if (index >= counts.carried) {
      int64_t axis = tv_scan_setting(node, "scan_input_axes", index - counts.carried);
      TV_TRY(walk_axis(&type.shape, axis, &out_loop->passes));
    }
    tv_body_bind_type(body, out_loop->first_input + index, &type);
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
    const tv_type *next = &tv_body_output(found->body, found->first_output + index)->type;
    if (!tv_type_same_element(&carried[index].type, next) ||
        (next->optional && !carried[index].type.optional)) {
      return tv_fail(TV_MODEL_ERROR, "carried value %d starts as %s, but its body makes it %s", index,
                     tv_type_phrase(&carried[index].type).text, tv_type_phrase(next).text);
    }
    *out_changed |= tv_type_widen(&carried[index].type, next);
  }
  return TV_OK;
}

// Starts from the first pass's types, and forgets what a pass changes until none changes any more.
static tv_status settle_carried(const loop *found, tv_fact *carried) {
  for (int index = 0; index < found->counts.carried; index++) {
    carried[index].type = tv_body_input(found->body, found->first_input + index)->type;
  }
  bool changed = true;
  for (int pass = depth_of(found->body) < MAX_SEARCHED_DEPTH ? 0 : MAX_SEARCH_PASSES; changed; pass++) {
    for (int index = 0; index < found->counts.carried; index++) {
      if (pass >= MAX_SEARCH_PASSES) {
        carried[index].type.shape.rank = TV_UNKNOWN_RANK;
      }
      tv_body_bind_type(found->body, found->first_input + index, &carried[index].type);
    }
    TV_TRY(tv_body_infer(found->body, "body"));
    TV_TRY(carry_over(found, carried, &changed));
  }
  return TV_OK;
}

static tv_status count_trips(const tv_infer *infer, loop *found) {
  const tv_fact *goes_on = tv_body_output(found->body, 0);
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
  *out_type = tv_body_output(found->body, found->first_output + found->counts.carried + index)->type;
  if (out_type->kind != TV_TENSOR || out_type->optional) {
    return tv_fail(TV_MODEL_ERROR, "scan output %d is %s, but only tensors can be stacked", index,
                   tv_type_phrase(out_type).text);
  }
  out_type->format = TV_AXES_ND;
  return insert_axis(&out_type->shape, tv_scan_setting(found->node, "scan_output_axes", index),
                     found->passes);
}

tv_status tv_infer_loop(tv_infer *infer) {
  loop found;
  TV_TRY(begin_loop(infer->node, &found));
  int carried = found.counts.carried;
  TV_TRY(tv_body_check_outputs(infer, "body", carried + found.counts.stacked));
  if (infer->output_count < carried) {
    return tv_fail(TV_MODEL_ERROR, "it has %d outputs, but carries %d values", infer->output_count, carried);
  }
  TV_TRY(settle_carried(&found, infer->outputs));
  TV_TRY(is_loop(infer->node) ? count_trips(infer, &found) : TV_OK);
  for (int output = 0; output < infer->output_count; output++) {
    tv_type *type = &infer->outputs[output].type;
    if (output < carried) {
      type->optional = tv_body_output(found.body, found.first_output + output)->type.optional;
    } else {
      TV_TRY(infer_stacked(&found, output - carried, type));
    }
    TV_TRY(is_batched(infer->node) ? insert_axis(&type->shape, 0, found.batch) : TV_OK);
  }
  return TV_OK;
}

tv_status tv_loop_bind(const tv_node *node) {
  loop found;
  return begin_loop(node, &found);
}
