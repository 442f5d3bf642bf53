// Plans one step: settles it, leaves it for later, or gives its operands their places.
#include <string.h>

#include "passes/precision/int8.h"
#include "plan/planner.h"

// Results up to this size are computed while planning, if their inputs are known. Plans keep them, so this
// bounds what a cached plan costs.
#define MAX_SETTLED_BYTES 16384

typedef struct step_plan {
  tv_planner *planner;
  const tv_step *step;
  tv_action *action;
  tv_fit fit;
  const tv_value *whole;  // What the first output will be concatenated into, or NULL.
  const tv_offer *offer;
} step_plan;

static int *values_of(const step_plan *work) {
  return &work->planner->plan->operands.items[work->action->values];
}

static int *arguments_of(const step_plan *work) {
  return &work->planner->plan->operands.items[work->action->arguments];
}

static tv_status reserve_operands(const step_plan *work, int *out_first) {
  tv_plan *plan = work->planner->plan;
  *out_first = (int)plan->operands.count;
  for (int index = 0; index < work->step->input_count + work->step->node->output_count; index++) {
    TV_TRY(TV_ARRAY_PUSH(&plan->operands, TV_NO_SLOT));
  }
  return TV_OK;
}

static tv_status find_inputs(const step_plan *work) {
  const tv_step *step = work->step;
  TV_TRY(reserve_operands(work, &work->action->values));
  for (int input = 0; input < step->input_count; input++) {
    const tv_value *value = step->node->inputs[input].value;
    if (step->constants[input].tensor) {
      TV_TRY(tv_planner_add_slot(work->planner, step->constants[input].tensor, TV_KNOWN,
                                 &values_of(work)[input]));
    } else if (value) {
      TV_TRY(tv_planner_find(work->planner, value, &values_of(work)[input]));
    }
  }
  return TV_OK;
}

static bool must_wait_for_data(const step_plan *work) {
  for (int input = 0; input < work->step->input_count; input++) {
    int slot = values_of(work)[input];
    tv_home home = slot == TV_NO_SLOT ? TV_KNOWN : tv_planner_slot(work->planner, slot)->home;
    if (home == TV_DYNAMIC || (home != TV_KNOWN && tv_step_input_is(work->step, input, TV_SHAPING))) {
      return true;
    }
  }
  return false;
}

static bool can_settle(const step_plan *work) {
  const tv_step *step = work->step;
  if (work->fit.idle || step->has_subgraphs || (work->whole && work->fit.aliases[0].mode == TV_PART) ||
      step->node->sealed || step->backend->memory || (step->node->op->flags & TV_OP_RANDOM)) {
    return false;
  }
  for (int input = 0; input < step->input_count; input++) {
    int slot = values_of(work)[input];
    if (slot != TV_NO_SLOT && tv_planner_slot(work->planner, slot)->home != TV_KNOWN &&
        !tv_step_input_is(step, input, TV_SHAPE_ONLY)) {
      return false;
    }
  }
  for (int output = 0; output < step->node->output_count; output++) {
    const tv_tensor *result = work->fit.outputs[output];
    // Few strings may still be long ones.
    if (result && (tv_tensor_bytes(result) > MAX_SETTLED_BYTES || result->dtype == TV_STRING)) {
      return false;
    }
  }
  return true;
}

// An output whose shape the plan's symbols settle goes into the arena, so that the steps after it are planned
// as usual.
static tv_status plan_dynamic(const step_plan *work) {
  const tv_node *node = work->step->node;
  work->action->kind = TV_ACTION_DYNAMIC;
  if (tv_node_input(node, 0) != NULL) {
    const tv_slot *data = tv_planner_slot(work->planner, values_of(work)[0]);
    work->action->not_int8 = data->home != TV_DYNAMIC ? tv_foresee_floats(node, &data->tensor) : NULL;
  }
  for (int output = 0; output < node->output_count; output++) {
    const tv_value *value = node->outputs[output];
    if (!value) {
      continue;
    }
    tv_tensor tensor = {.dtype = value->fact.type.dtype, .rank = TV_UNKNOWN_RANK};
    TV_TRY(value->use_count > 0 ? tv_sizes_describe(work->planner->sizes, &value->fact.type, &tensor)
                                : TV_OK);
    tensor.device = tv_backend_home(work->step->backend);
    TV_TRY(tv_planner_add_slot(work->planner, &tensor,
                               tensor.rank == TV_UNKNOWN_RANK ? TV_DYNAMIC : TV_IN_ARENA,
                               &values_of(work)[work->step->input_count + output]));
  }
  return TV_OK;
}

static tv_status settle(const step_plan *work, const tv_tensor *const *inputs, tv_region *passing) {
  const tv_node *node = work->step->node;
  tv_tensor *results = TV_REGION_NEW(passing, tv_tensor, node->output_count);
  if (!results) {
    return tv_out_of_memory();
  }
  tv_workplace place = {.strings = &work->planner->plan->region};
  tv_status status = tv_step_execute(work->step, &work->fit, inputs, &place, results);
  if (status && tv_status_code(status) == TV_RUN_ERROR) {
    // It is for a run to fail, if one ever comes here: the step may be in a branch that none takes.
    tv_status_free(status);
    return plan_dynamic(work);
  }
  for (int output = 0; output < node->output_count; output++) {
    if (!status && node->outputs[output]) {
      status = tv_planner_adopt(work->planner, &results[output],
                                &values_of(work)[work->step->input_count + output]);
    }
    tv_tensor_release(&results[output]);
  }
  work->action->algorithm = "settled by shapes";
  work->action->flops = 0;
  return status;
}

static tv_status add_copy(const step_plan *work, tv_copy **list, int source, const tv_tensor *wanted,
                          int *out_slot) {
  tv_planner *planner = work->planner;
  tv_copy *copy = TV_REGION_NEW(&planner->plan->region, tv_copy, 1);
  if (!copy) {
    return tv_out_of_memory();
  }
  TV_TRY(tv_planner_add_slot(planner, wanted, TV_IN_ARENA, out_slot));
  *copy = (tv_copy){source, *out_slot, *list};
  *list = copy;
  work->action->bytes += 2.0 * (double)tv_tensor_bytes(wanted);
  return TV_OK;
}

// The same memory, but with the very strides that the kernel planned with.
static tv_status read_as(tv_planner *planner, const tv_tensor *wanted, int source, int *out_slot) {
  const tv_tensor *given = &tv_planner_slot(planner, source)->tensor;
  if (memcmp(wanted->strides, given->strides, (size_t)wanted->rank * sizeof(int64_t)) == 0) {
    *out_slot = source;
    return TV_OK;
  }
  return tv_planner_add_view(planner, wanted, source, 0, out_slot);
}

// The slot from which the kernel reads an input: the value's own, or a copy in the layout that it wants.
static tv_status provide_input(const step_plan *work, int input, int *out_slot) {
  tv_planner *planner = work->planner;
  const tv_tensor *wanted = work->fit.inputs[input];
  int source = values_of(work)[input];
  if (work->step->constants[input].converted) {
    TV_TRY(tv_planner_add_slot(planner, work->step->constants[input].converted, TV_KNOWN, &source));
  }
  if (tv_step_has_taken(work->step, input) ||
      tv_fit_accepts(&work->fit, input, &tv_planner_slot(planner, source)->tensor)) {
    return read_as(planner, wanted, source, out_slot);
  }
  for (int copy = planner->notes.items[source].next_copy; copy != TV_NO_SLOT;
       copy = planner->notes.items[copy].next_copy) {
    if (planner->notes.items[copy].wave < planner->wave &&
        tv_fit_accepts(&work->fit, input, &tv_planner_slot(planner, copy)->tensor)) {
      return read_as(planner, wanted, copy, out_slot);
    }
  }
  const tv_slot *given = tv_planner_slot(planner, source);
  if (given->home == TV_KNOWN && !given->tensor.device && !wanted->device &&
      tv_tensor_bytes(wanted) <= MAX_SETTLED_BYTES) {
    tv_tensor copy = *wanted;
    TV_TRY(tv_tensor_allocate(&copy, NULL));
    tv_tensor_copy(&given->tensor, &copy, NULL);
    return tv_planner_adopt(planner, &copy, out_slot);
  }
  TV_TRY(add_copy(work, &work->action->copies_before, source, wanted, out_slot));
  const tv_value *value = work->step->node->inputs[input].value;
  if (value->use_count > 1) {
    // A later step may come for this copy, so nothing may overwrite it.
    tv_planner_buffer(planner, *out_slot)->pending++;
    planner->notes.items[*out_slot].next_copy = planner->notes.items[source].next_copy;
    planner->notes.items[source].next_copy = *out_slot;
  }
  return TV_OK;
}

// Whether an output can take the memory of this input: it fills a buffer that nobody needs afterwards, and
// the step reads that buffer only through inputs that the kernel allows, and that coincide with the output.
static bool can_overwrite(const step_plan *work, int output, int input) {
  const tv_planner *planner = work->planner;
  const tv_tensor *result = work->fit.outputs[output];
  const tv_buffer *buffer = tv_planner_buffer(planner, arguments_of(work)[input]);
  if (!buffer || buffer->home != TV_IN_ARENA || buffer->pending > 0 ||
      buffer->bytes != tv_tensor_bytes(result) ||
      (buffer->block.last == planner->wave && buffer->block.first < planner->wave)) {
    return false;
  }
  for (int other = 0; other < work->step->input_count + output; other++) {
    int slot = arguments_of(work)[other];
    if (slot == TV_NO_SLOT || tv_planner_buffer(planner, slot) != buffer) {
      continue;
    }
    const tv_slot *read = tv_planner_slot(planner, slot);
    if (other >= work->step->input_count || !tv_output_alias_allows(&work->fit.aliases[output], other) ||
        read->offset != 0 || !tv_tensor_same_shape(&read->tensor, result) ||
        !tv_tensor_same_layout(&read->tensor, result) ||
        tv_dtype_size(read->tensor.dtype) != tv_dtype_size(result->dtype)) {
      return false;
    }
  }
  return true;
}

static bool lies_at(const tv_planner *planner, int slot, int whole, size_t offset) {
  const tv_slot *part = tv_planner_slot(planner, slot);
  return planner->notes.items[slot].buffer == planner->notes.items[whole].buffer &&
         part->offset == (int64_t)offset;
}

// Has the steps before write their results straight into their places in this one's, unless some already do.
static tv_status place_join(const step_plan *work, int axis, int *out_slot) {
  tv_planner *planner = work->planner;
  const tv_tensor *result = work->fit.outputs[0];
  int whole = tv_planner_whole(planner, work->step->node->outputs[0]);
  const tv_tensor *offered = whole == TV_NO_SLOT ? NULL : &tv_planner_slot(planner, whole)->tensor;
  bool begun = offered && tv_tensor_same_shape(offered, result) && tv_tensor_same_layout(offered, result);
  TV_TRY(begun ? tv_planner_add_view(planner, result, whole, 0, out_slot)
               : tv_planner_add_slot(planner, result, TV_IN_ARENA, out_slot));
  size_t offset = 0;
  bool all = true;
  for (int input = 0; input < work->step->input_count; input++) {
    const tv_tensor *part = work->fit.inputs[input];
    int slot = arguments_of(work)[input];
    all &= tv_tensor_count(part) == 0 || (begun ? lies_at(planner, slot, whole, offset)
                                                : tv_planner_join(planner, slot, *out_slot, offset));
    offset += (size_t)(part->dims[axis] * result->strides[axis]) * tv_dtype_size(result->dtype);
  }
  if (all) {
    work->action->kind = TV_ACTION_SKIP;
    work->action->algorithm = "in place";
    work->action->flops = 0;
  }
  return TV_OK;
}

static tv_status place_output(const step_plan *work, int output, int *out_slot) {
  const tv_tensor *tensor = work->fit.outputs[output];
  const tv_output_alias *alias = &work->fit.aliases[output];
  if (alias->mode == TV_VIEW) {
    return tv_planner_add_view(work->planner, tensor, arguments_of(work)[alias->input], alias->offset,
                               out_slot);
  }
  for (int input = 0; input < work->step->input_count && input <= TV_LAST_INPUT_BIT; input++) {
    if (tv_output_alias_allows(alias, input) && work->fit.inputs[input] &&
        can_overwrite(work, output, input)) {
      return tv_planner_add_view(work->planner, tensor, arguments_of(work)[input], 0, out_slot);
    }
  }
  if (alias->mode == TV_PART) {
    return tv_planner_add_part(work->planner, work->whole, work->offer, tensor, out_slot);
  }
  return alias->mode == TV_JOIN ? place_join(work, alias->axis, out_slot)
                                : tv_planner_add_slot(work->planner, tensor, TV_IN_ARENA, out_slot);
}

static tv_status provide_output(const step_plan *work, int output) {
  int position = work->step->input_count + output;
  TV_TRY(place_output(work, output, &arguments_of(work)[position]));
  values_of(work)[position] = arguments_of(work)[position];
  tv_tensor result = *work->fit.outputs[output];
  tv_dtype dtype = work->step->node->outputs[output]->fact.type.dtype;
  if (result.dtype == dtype) {
    return TV_OK;
  }
  result.dtype = dtype;
  tv_tensor_set_order(&result, tv_tensor_order(&result));
  return add_copy(work, &work->action->copies_after, arguments_of(work)[position], &result,
                  &values_of(work)[position]);
}

static tv_status provide_scratch(const step_plan *work) {
  tv_action *action = work->action;
  action->scratch_bytes = work->fit.scratch_bytes;
  action->worker_scratch_bytes = work->fit.worker_scratch_bytes;
  int64_t bytes = (int64_t)(action->scratch_bytes +
                            action->worker_scratch_bytes * (size_t)work->planner->schedule->threads);
  if (bytes == 0 || work->fit.idle) {
    return TV_OK;
  }
  tv_tensor scratch;
  TV_TRY(tv_tensor_init(&scratch, TV_UINT8, 1, &bytes));
  return tv_planner_add_slot(work->planner, &scratch, TV_IN_ARENA, &action->scratch);
}

static tv_status plan_run(const step_plan *work) {
  const tv_step *step = work->step;
  tv_action *action = work->action;
  action->kind = work->fit.idle ? TV_ACTION_SKIP : TV_ACTION_RUN;
  action->kernel_plan = work->fit.plan;
  TV_TRY(reserve_operands(work, &action->arguments));
  for (int input = 0; input < step->input_count; input++) {
    if (work->fit.inputs[input]) {
      TV_TRY(provide_input(work, input, &arguments_of(work)[input]));
    }
  }
  for (int output = 0; output < step->node->output_count; output++) {
    if (work->fit.outputs[output]) {
      TV_TRY(provide_output(work, output));
    }
  }
  for (int operand = 0; operand < step->input_count + step->node->output_count; operand++) {
    int slot = arguments_of(work)[operand];
    tv_planner_touch(work->planner, slot);
    if (slot != TV_NO_SLOT && action->kind == TV_ACTION_RUN) {
      action->bytes += (double)tv_tensor_bytes(&tv_planner_slot(work->planner, slot)->tensor);
    }
  }
  if (work->fit.idle) {
    action->algorithm = action->copies_before ? "copy" : "view";
  }
  return provide_scratch(work);
}

static tv_status choose_action(step_plan *work, tv_region *passing) {
  const tv_step *step = work->step;
  if (must_wait_for_data(work)) {
    return plan_dynamic(work);
  }
  const tv_tensor **inputs = TV_REGION_NEW(passing, const tv_tensor *, step->input_count);
  if (!inputs) {
    return tv_out_of_memory();
  }
  for (int input = 0; input < step->input_count; input++) {
    int slot = values_of(work)[input];
    inputs[input] = slot == TV_NO_SLOT ? NULL : &tv_planner_slot(work->planner, slot)->tensor;
  }
  tv_plan *plan = work->planner->plan;
  TV_TRY(tv_step_fit_in_plan(step, inputs, plan->weights, work->whole ? work->offer : NULL,
                             work->planner->team, &plan->region, passing, &work->fit));
  if (!work->fit.sized) {
    return plan_dynamic(work);
  }
  work->action->algorithm = work->fit.algorithm;
  work->action->not_int8 = work->fit.not_int8;
  work->action->flops = work->fit.flops;
  return can_settle(work) ? settle(work, inputs, passing) : plan_run(work);
}

tv_status tv_planner_add_step(tv_planner *planner, int index, tv_region *passing) {
  const tv_step *step = &planner->schedule->steps[index];
  step_plan work = {.planner = planner, .step = step, .action = &planner->plan->actions[index]};
  work.action->scratch = TV_NO_SLOT;
  tv_offer offer;
  work.whole = tv_planner_find_offer(planner, tv_node_output(step->node, 0), &offer);
  work.offer = &offer;
  TV_TRY(find_inputs(&work));
  if (planner->contradicted) {
    return TV_OK;
  }
  for (int input = 0; input < step->input_count; input++) {
    int slot = values_of(&work)[input];
    if (slot != TV_NO_SLOT && tv_planner_buffer(planner, slot)) {
      tv_planner_buffer(planner, slot)->pending--;
    }
  }
  TV_TRY(choose_action(&work, passing));
  for (int input = 0; input < step->input_count; input++) {
    tv_planner_touch(planner, values_of(&work)[input]);
  }
  for (int output = 0; output < step->node->output_count; output++) {
    if (step->node->outputs[output]) {
      tv_planner_define(planner, step->node->outputs[output], values_of(&work)[step->input_count + output]);
    }
  }
  return TV_OK;
}
