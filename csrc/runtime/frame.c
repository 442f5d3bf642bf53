// Gives a frame its memory before a run, and hands the results over afterwards.
#include "backend/transfer.h"
#include "base/poison.h"
#include "plan/sizes.h"
#include "runtime/executor.h"

// Enough for the symbolic values of most plans, which then never reach the heap.
#define PASSING_BYTES 1024

static void list_bindings(tv_frame *frame, bool in_arena) {
  for (size_t index = 0; index < frame->plan->slots.count; index++) {
    const tv_slot *slot = &frame->plan->slots.items[index];
    if (slot->home != TV_KNOWN && (slot->home == TV_IN_ARENA) == in_arena) {
      frame->bindings[frame->binding_count++] =
          (tv_binding){&frame->tensors[index], slot->home, slot->index, slot->offset};
    }
  }
}

tv_status tv_frame_create(const tv_plan *plan, tv_frame **out_frame) {
  size_t tensor_count = plan->slots.count + plan->schedule->graph->outputs.count;
  tv_frame *frame =
      tv_reallocate(NULL, 1,
                    sizeof *frame + tensor_count * sizeof(tv_tensor) +
                        plan->slots.count * sizeof(tv_binding) + plan->operands.count * sizeof(tv_tensor *));
  if (!frame) {
    return tv_out_of_memory();
  }
  *frame = (tv_frame){.plan = plan, .tensors = (tv_tensor *)(frame + 1)};
  frame->results = frame->tensors + plan->slots.count;
  frame->bindings = (tv_binding *)(frame->tensors + tensor_count);
  frame->operands = (tv_tensor **)(frame->bindings + plan->slots.count);
  for (size_t output = 0; output < plan->schedule->graph->outputs.count; output++) {
    frame->results[output] = (tv_tensor){0};
  }
  list_bindings(frame, true);
  frame->arena_binding_count = frame->binding_count;
  list_bindings(frame, false);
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
  size_t total = plan->arena.bytes;
  for (size_t index = 0; index < graph->outputs.count; index++) {
    const tv_slot *slot = &plan->slots.items[plan->outputs[index]];
    if (slot->home != TV_DYNAMIC && outputs[index].data) {
      TV_TRY(check_destination(graph, index, &slot->tensor, &outputs[index]));
    } else if (slot->home != TV_DYNAMIC) {
      const size_t bytes = tv_tensor_bytes(&slot->tensor);
      TV_TRY(tv_allocator_check(run->allocator, bytes));
      total = __builtin_add_overflow(total, tv_result_charge(bytes), &total) ? SIZE_MAX : total;
    }
  }
  return tv_allocator_check_total(run->allocator, total);
}

// Points a lack of memory at the node with the largest result.
static tv_status blame_largest(const tv_plan *plan, tv_status status) {
  if (status == TV_OK || tv_status_code(status) != TV_LIMIT_ERROR) {
    return status;
  }
  const tv_node *node = NULL;
  const tv_tensor *largest = NULL;
  for (int index = 0; index < plan->schedule->step_count; index++) {
    const tv_step *step = &plan->schedule->steps[index];
    const int *outputs = plan->operands.items + plan->actions[index].values + step->input_count;
    for (int output = 0; output < step->node->output_count; output++) {
      const tv_slot *slot = outputs[output] != TV_NO_SLOT ? &plan->slots.items[outputs[output]] : NULL;
      if (slot && slot->home != TV_DYNAMIC &&
          (!largest || tv_tensor_bytes(&slot->tensor) > tv_tensor_bytes(largest))) {
        node = step->node;
        largest = &slot->tensor;
      }
    }
  }
  return largest ? tv_node_context(node, tv_status_context(status, "its result, %s, is the largest",
                                                           tv_tensor_phrase(largest).text))
                 : status;
}

static tv_status allocate_results(const tv_frame *frame, const tv_run *run, const tv_tensor *outputs) {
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
      TV_TRY(tv_tensor_allocate(result, tv_allocator_for_results(run->allocator)));
    }
  }
  return TV_OK;
}

static void bind_planned(tv_frame *frame, const tv_tensor *inputs, char *arena) {
  size_t first = arena == frame->arena ? frame->arena_binding_count : 0;
  frame->arena = arena;
  for (const tv_binding *next = frame->bindings + first; next < frame->bindings + frame->binding_count;
       next++) {
    if (next->home == TV_IN_ARENA) {
      next->tensor->data = arena + next->offset;
    } else if (next->home == TV_ON_DEVICE) {
      next->tensor->storage = frame->device_arenas[next->index];
      next->tensor->data = (char *)next->tensor->storage->data + next->offset;
    } else if (next->home != TV_DYNAMIC) {
      const tv_tensor *whole =
          next->home == TV_IN_INPUT ? &inputs[next->index] : &frame->results[next->index];
      next->tensor->data = (char *)whole->data + next->offset;
    }
  }
}

static tv_status bind_dynamic(const tv_frame *frame, const tv_run *run, const tv_tensor *inputs,
                              tv_region *passing) {
  const tv_plan *plan = frame->plan;
  for (size_t index = 0; index < plan->schedule->graph->inputs.count; index++) {
    if (plan->dynamic_axes && plan->dynamic_axes[index]) {
      frame->tensors[index] = inputs[index];
      tv_blob_retain(inputs[index].storage);
    } else if (plan->slots.items[index].home == TV_DYNAMIC) {
      TV_TRY(tv_tensor_keep(&inputs[index], run->allocator, &frame->tensors[index]));
    }
  }
  for (size_t index = 0; index < plan->dynamic_symbolics.count; index++) {
    const tv_dynamic_symbolic *symbolic = &plan->dynamic_symbolics.items[index];
    tv_tensor *tensor = &frame->tensors[symbolic->slot];
    TV_TRY(tv_sizes_fill(frame->sizes, symbolic->fact, passing, tensor));
    if (!tensor->data) {
      return tv_fail(TV_SHAPE_ERROR, "a size that the graph computes from these shapes has no value");
    }
  }
  return TV_OK;
}

static void collect_caches(const tv_frame *frame) {
  for (size_t index = 0; frame->caches && index < frame->plan->schedule->graph->inputs.count; index++) {
    const tv_kv_cache *cache = &frame->caches[index];
    if (cache->extended) {
      frame->results[cache->output] = frame->tensors[frame->plan->outputs[cache->output]];
      tv_blob_retain(frame->results[cache->output].storage);
    }
  }
}

static tv_status collect_result(const tv_frame *frame, const tv_run *run, size_t index,
                                const tv_tensor *destination) {
  const tv_plan *plan = frame->plan;
  const tv_tensor *value = &frame->tensors[plan->outputs[index]];
  tv_tensor *result = &frame->results[index];
  if (destination->data) {
    TV_TRY(check_destination(plan->schedule->graph, index, value, destination));
    return value->data != destination->data ? tv_transfer(NULL, value, destination, run->team) : TV_OK;
  }
  if (result->storage) {
    return TV_OK;  // It was computed there.
  }
  if (value->kind != TV_TENSOR || value->dtype == TV_STRING) {
    return tv_tensor_clone(value, tv_allocator_for_results(run->allocator), result);
  }
  // Working memory stays with the allocator.
  if (plan->slots.items[plan->outputs[index]].home == TV_DYNAMIC && tv_is_sole_owner(value) &&
      tv_tensor_is_dense(value) && !tv_allocator_has_lent(run->allocator, value->storage)) {
    return tv_tensor_keep(value, NULL, result);
  }
  TV_TRY(tv_tensor_init(result, value->dtype, value->rank, value->dims));
  TV_TRY(tv_tensor_allocate(result, tv_allocator_for_results(run->allocator)));
  return tv_transfer(NULL, value, result, run->team);
}

static tv_status run_in(tv_frame *frame, tv_run *run, const tv_tensor *inputs, const tv_tensor *outputs,
                        char *arena, tv_region *passing) {
  frame->destinations = outputs;
  for (int index = 0; index < frame->plan->device_count; index++) {
    const tv_device_arena *wanted = &frame->plan->device_arenas[index];
    TV_TRY(
        wanted->device->memory->allocate(wanted->device, wanted->size.bytes, &frame->device_arenas[index]));
  }
  bind_planned(frame, inputs, arena);
  TV_TRY(bind_dynamic(frame, run, inputs, passing));
  tv_poison(arena, frame->plan->arena.bytes);
  tv_status status = tv_frame_execute(frame, run);
  tv_unpoison(arena, frame->plan->arena.bytes);
  TV_TRY(status);
  collect_caches(frame);
  for (size_t index = 0; index < frame->plan->schedule->graph->outputs.count; index++) {
    TV_TRY(collect_result(frame, run, index, &outputs[index]));
  }
  // An interrupted copy is incomplete.
  return tv_team_outcome(run->team);
}

tv_status tv_frame_run(tv_frame *frame, tv_run *run, const tv_tensor *inputs, tv_tensor *outputs) {
  // Where empty tensors point if there is no arena.
  static _Alignas(TV_ALIGNMENT) char nowhere[TV_ALIGNMENT];
  const tv_plan *plan = frame->plan;
  TV_TRY(blame_largest(plan, check_memory(plan, run, outputs)));
  // The results come first, so that the arena takes no larger block than they leave room for.
  tv_status status = allocate_results(frame, run, outputs);
  tv_blob *arena = NULL;
  if (!status && plan->arena.bytes) {
    status = tv_allocator_lease(run->allocator, plan->arena.bytes, &arena);
  }
  _Alignas(TV_ALIGNMENT) char buffer[PASSING_BYTES];
  tv_region passing = tv_region_over(buffer, sizeof buffer);
  status = status ? status : run_in(frame, run, inputs, outputs, arena ? arena->data : nowhere, &passing);
  tv_region_free(&passing);
  for (size_t index = frame->arena_binding_count; index < frame->binding_count; index++) {
    if (frame->bindings[index].home == TV_DYNAMIC) {
      tv_tensor_release(frame->bindings[index].tensor);
    }
  }
  for (size_t index = 0; index < plan->schedule->graph->outputs.count; index++) {
    if (status || outputs[index].data) {
      tv_tensor_release(&frame->results[index]);
    } else {
      outputs[index] = frame->results[index];
      frame->results[index].storage = NULL;
      tv_allocator_hand_over(run->depth == 0 ? outputs[index].storage : NULL);
    }
  }
  for (int index = 0; index < plan->device_count; index++) {
    tv_blob_release(frame->device_arenas[index]);
    frame->device_arenas[index] = NULL;
  }
  tv_blob_release(arena);
  return status;
}
