// Gives a frame its memory before a run, and hands the results over afterwards.
#include "runtime/executor.h"

tv_status tv_frame_create(const tv_plan *plan, tv_frame **out_frame) {
  size_t tensor_count = plan->slots.count + plan->schedule->graph->outputs.count;
  tv_frame *frame = tv_allocate(
      1, sizeof *frame + tensor_count * sizeof(tv_tensor) + plan->operands.count * sizeof(tv_tensor *));
  if (!frame) {
    return tv_out_of_memory();
  }
  frame->plan = plan;
  frame->tensors = (tv_tensor *)(frame + 1);
  frame->results = frame->tensors + plan->slots.count;
  frame->operands = (tv_tensor **)(frame->tensors + tensor_count);
  for (size_t slot = 0; slot < plan->slots.count; slot++) {
    frame->tensors[slot] = plan->slots.items[slot].tensor;
  }
  for (size_t operand = 0; operand < plan->operands.count; operand++) {
    int slot = plan->operands.items[operand];
    frame->operands[operand] = slot == TV_NO_SLOT ? NULL : &frame->tensors[slot];
  }
  *out_frame = frame;
  return TV_OK;
}

void tv_frame_destroy(tv_frame *frame) {
  tv_free(frame);
}

static tv_status check_destination(const tv_graph *graph, size_t index, const tv_tensor *value,
                                   const tv_tensor *destination) {
  if (value->kind == TV_TENSOR && value->dtype == destination->dtype &&
      tv_tensor_same_shape(value, destination)) {
    return TV_OK;
  }
  return tv_fail(TV_INPUT_ERROR, "output '%s' is %s, but the array to write it into is %s",
                 graph->outputs.items[index].name, tv_tensor_phrase(value).text,
                 tv_tensor_phrase(destination).text);
}

static bool is_computed_in_place(const tv_plan *plan, size_t output) {
  const tv_slot *slot = &plan->slots.items[plan->outputs[output]];
  return slot->home == TV_IN_OUTPUT && slot->index == (int)output;
}

// Refuses what cannot work before anything is allocated.
static tv_status check_memory(const tv_plan *plan, const tv_run *run, const tv_tensor *outputs) {
  const tv_graph *graph = plan->schedule->graph;
  TV_TRY(tv_allocator_check(run->allocator, plan->arena.bytes));
  for (size_t index = 0; index < graph->outputs.count; index++) {
    const tv_slot *slot = &plan->slots.items[plan->outputs[index]];
    if (slot->home != TV_LATE) {
      TV_TRY(outputs[index].data ? check_destination(graph, index, &slot->tensor, &outputs[index])
                                 : tv_allocator_check(run->allocator, tv_tensor_bytes(&slot->tensor)));
    }
  }
  return TV_OK;
}

static tv_status allocate_results(const tv_frame *frame, const tv_tensor *outputs) {
  const tv_plan *plan = frame->plan;
  for (size_t index = 0; index < plan->schedule->graph->outputs.count; index++) {
    if (!is_computed_in_place(plan, index)) {
      continue;
    }
    tv_tensor *result = &frame->results[index];
    *result = plan->slots.items[plan->outputs[index]].tensor;
    tv_tensor_set_order(result, tv_order_row_major());
    if (outputs[index].data && tv_tensor_is_dense(&outputs[index])) {
      result->data = outputs[index].data;
    } else {
      TV_TRY(tv_tensor_allocate(result, NULL));
    }
  }
  return TV_OK;
}

static tv_status bind(const tv_frame *frame, const tv_run *run, const tv_tensor *inputs, char *arena) {
  const tv_plan *plan = frame->plan;
  for (size_t index = 0; index < plan->slots.count; index++) {
    const tv_slot *slot = &plan->slots.items[index];
    if (slot->home == TV_IN_ARENA) {
      frame->tensors[index].data = arena + slot->offset;
    } else if (slot->home == TV_IN_INPUT) {
      frame->tensors[index].data = (char *)inputs[slot->index].data + slot->offset;
    } else if (slot->home == TV_IN_OUTPUT) {
      frame->tensors[index].data = (char *)frame->results[slot->index].data + slot->offset;
    }
  }
  for (size_t index = 0; index < plan->schedule->graph->inputs.count; index++) {
    if (plan->slots.items[plan->inputs[index]].home == TV_LATE) {
      TV_TRY(tv_tensor_keep(&inputs[index], run->allocator, &frame->tensors[plan->inputs[index]]));
    }
  }
  return TV_OK;
}

// Whether a late tensor can be handed over as it is: it is all of its memory, and nothing else refers to
// that.
static bool is_sole_owner(const tv_tensor *tensor) {
  return tensor->storage && tensor->dtype != TV_STRING && atomic_load(&tensor->storage->references) == 1 &&
         tensor->data == tensor->storage->data && tensor->storage->size == tv_tensor_bytes(tensor) &&
         tv_tensor_is_dense(tensor);
}

static tv_status collect_result(const tv_frame *frame, const tv_run *run, size_t index,
                                const tv_tensor *destination) {
  const tv_plan *plan = frame->plan;
  const tv_tensor *value = &frame->tensors[plan->outputs[index]];
  tv_tensor *result = &frame->results[index];
  if (destination->data) {
    TV_TRY(check_destination(plan->schedule->graph, index, value, destination));
    if (value->data != destination->data) {
      tv_tensor_copy(value, destination, run->team);
    }
    return TV_OK;
  }
  if (is_computed_in_place(plan, index)) {
    return TV_OK;
  }
  if (value->kind != TV_TENSOR || value->dtype == TV_STRING) {
    return tv_tensor_clone(value, NULL, result);
  }
  if (plan->slots.items[plan->outputs[index]].home == TV_LATE && is_sole_owner(value)) {
    return tv_tensor_keep(value, NULL, result);
  }
  TV_TRY(tv_tensor_init(result, value->dtype, value->rank, value->dims));
  TV_TRY(tv_tensor_allocate(result, NULL));
  tv_tensor_copy(value, result, run->team);
  return TV_OK;
}

static tv_status run_in(const tv_frame *frame, tv_run *run, const tv_tensor *inputs, const tv_tensor *outputs,
                        char *arena) {
  TV_TRY(allocate_results(frame, outputs));
  TV_TRY(bind(frame, run, inputs, arena));
  TV_TRY(tv_frame_execute(frame, run));
  for (size_t index = 0; index < frame->plan->schedule->graph->outputs.count; index++) {
    TV_TRY(collect_result(frame, run, index, &outputs[index]));
  }
  // An interrupted copy is incomplete.
  return run->team && run->team->interruption ? tv_team_check(run->team) : TV_OK;
}

tv_status tv_frame_run(tv_frame *frame, tv_run *run, const tv_tensor *inputs, tv_tensor *outputs) {
  // Where empty tensors point if there is no arena.
  static _Alignas(TV_ALIGNMENT) char nowhere[TV_ALIGNMENT];
  const tv_plan *plan = frame->plan;
  TV_TRY(check_memory(plan, run, outputs));
  tv_blob *arena = NULL;
  if (plan->arena.bytes) {
    TV_TRY(tv_allocator_lease(run->allocator, plan->arena.bytes, &arena));
  }
  tv_status status = run_in(frame, run, inputs, outputs, arena ? arena->data : nowhere);
  for (size_t index = 0; index < plan->slots.count; index++) {
    if (plan->slots.items[index].home == TV_LATE) {
      tv_tensor_release(&frame->tensors[index]);
    }
  }
  for (size_t index = 0; index < plan->schedule->graph->outputs.count; index++) {
    if (status || outputs[index].data) {
      tv_tensor_release(&frame->results[index]);
    } else {
      outputs[index] = frame->results[index];
      frame->results[index].storage = NULL;
    }
  }
  tv_blob_release(arena);
  return status;
}
