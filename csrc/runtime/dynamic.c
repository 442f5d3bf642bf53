// Finds memory for the outputs of a step that is fitted while the plan runs. In order of preference: the
// place that the plan has for it, the end of the cache that it extends, an input that nobody needs any more,
// and a block from the allocator.
#include "backend/transfer.h"
#include "runtime/executor.h"

// A cache that is full moves to memory for half as much again, and this much more.
#define LEAST_SPARE_LENGTH 64

typedef struct dynamic_step {
  const tv_frame *frame;
  int index;
  const tv_step *step;
  const tv_fit *fit;
  const int *slots;  // Of the inputs, and then of the outputs.
} dynamic_step;

bool tv_is_sole_owner(const tv_tensor *tensor) {
  return tensor->kind == TV_TENSOR && tensor->storage && !tensor->device && tensor->dtype != TV_STRING &&
         atomic_load(&tensor->storage->references) == 1 && tensor->data == tensor->storage->data &&
         tensor->storage->size == tv_tensor_bytes(tensor);
}

static void share_memory(const tv_tensor *owner, tv_tensor *tensor) {
  tensor->data = owner->data;
  tensor->storage = tv_blob_retain(owner->storage);
}

static void use_strides(const tv_tensor *source, tv_tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; axis++) {
    tensor->strides[axis] = source->strides[axis];
  }
}

// The cache that this output continues, if the kernel can append to it; or else NULL.
static tv_kv_cache *extended_cache(const dynamic_step *work, int output) {
  const tv_plan *plan = work->frame->plan;
  const tv_output_alias *alias = &work->fit->aliases[output];
  if (!work->frame->caches || (alias->mode != TV_MAY_EXTEND && alias->mode != TV_JOIN)) {
    return NULL;
  }
  int input = work->slots[alias->input];
  tv_kv_cache *cache =
      (size_t)input < plan->schedule->graph->inputs.count ? &work->frame->caches[input] : NULL;
  if (!cache || cache->axis == TV_NO_AXIS ||
      plan->outputs[cache->output] != work->slots[work->step->input_count + output]) {
    return NULL;
  }
  const tv_tensor *past = &work->frame->tensors[input];
  const tv_tensor *present = work->fit->outputs[output];
  bool extends = present->dtype != TV_STRING && present->rank == past->rank &&
                 tv_fit_accepts(work->fit, alias->input, past);
  for (int axis = 0; extends && axis < past->rank; axis++) {
    extends = axis == cache->axis ? present->dims[axis] >= past->dims[axis]
                                  : present->dims[axis] == past->dims[axis];
  }
  return extends ? cache : NULL;
}

static tv_status extend(const tv_tensor *past, tv_kv_cache *cache, tv_tensor *present) {
  int64_t length = present->dims[cache->axis];
  if (cache->capacity > 0 && length <= cache->capacity) {
    share_memory(past, present);
    use_strides(past, present);
  } else {
    tv_tensor room = *present;
    room.dims[cache->axis] = length + length / 2 + LEAST_SPARE_LENGTH;
    TV_TRY(tv_tensor_init(&room, room.dtype, room.rank, room.dims));
    TV_TRY(tv_tensor_allocate(&room, NULL));
    cache->capacity = room.dims[cache->axis];
    present->data = room.data;
    present->storage = room.storage;
    use_strides(&room, present);
  }
  cache->extended = true;
  return TV_OK;
}

static bool can_overwrite(const dynamic_step *work, int output, int slot) {
  const tv_plan *plan = work->frame->plan;
  const tv_tensor *result = work->fit->outputs[output];
  const tv_tensor *given = &work->frame->tensors[slot];
  if (plan->slots.items[slot].home != TV_DYNAMIC || plan->last_steps[slot] != work->index ||
      !tv_is_sole_owner(given) || !tv_tensor_same_shape(given, result) ||
      !tv_tensor_same_layout(given, result) || tv_dtype_size(given->dtype) != tv_dtype_size(result->dtype)) {
    return false;
  }
  for (int input = 0; input < work->step->input_count; input++) {
    if (work->slots[input] == slot && !tv_output_alias_allows(&work->fit->aliases[output], input)) {
      return false;
    }
  }
  return true;
}

// Leaves the output without memory if any block will do.
static tv_status place_output(const dynamic_step *work, int output, const tv_run *run) {
  const tv_plan *plan = work->frame->plan;
  const tv_output_alias *alias = &work->fit->aliases[output];
  int slot = work->slots[work->step->input_count + output];
  const tv_tensor *target = &work->frame->tensors[slot];
  tv_tensor *result = work->fit->outputs[output];
  if (result->rank == TV_UNKNOWN_RANK || result->device || alias->mode == TV_VIEW ||
      result->dtype != work->step->node->outputs[output]->fact.type.dtype) {
    return TV_OK;
  }
  if (plan->slots.items[slot].home != TV_DYNAMIC) {
    result->data = tv_tensor_same_shape(result, target) && tv_tensor_is_dense(result) ? target->data : NULL;
    return TV_OK;
  }
  tv_kv_cache *cache = extended_cache(work, output);
  if (cache) {
    const tv_kernel *kernel = work->step->kernel;
    tv_tensor *const *inputs = &work->frame->operands[plan->actions[work->index].values];
    if (kernel->rewrites_past && kernel->rewrites_past((const tv_tensor *const *)inputs)) {
      cache->capacity = 0;  // A run that then fails must leave the past as it was.
    }
    return extend(&work->frame->tensors[work->slots[alias->input]], cache, result);
  }
  if (plan->last_steps[slot] == plan->schedule->step_count && tv_tensor_is_dense(result)) {
    const tv_tensor *given = &work->frame->destinations[plan->slots.items[slot].index];
    if (given->data && given->dtype == result->dtype && tv_tensor_same_shape(given, result) &&
        tv_tensor_is_dense(given)) {
      result->data = given->data;
      return TV_OK;
    }
    return tv_tensor_allocate(result, tv_allocator_for_results(run->allocator));
  }
  for (int input = 0; alias->inputs && input < work->step->input_count; input++) {
    if (work->slots[input] != TV_NO_SLOT && can_overwrite(work, output, work->slots[input])) {
      share_memory(&work->frame->tensors[work->slots[input]], result);
      break;
    }
  }
  return TV_OK;
}

static tv_status place_outputs(const dynamic_step *work, const tv_run *run) {
  int count = work->step->node->output_count;
  tv_status status = TV_OK;
  for (int output = 0; !status && output < count; output++) {
    status = work->fit->outputs[output] ? place_output(work, output, run) : TV_OK;
  }
  for (int output = 0; status && output < count; output++) {
    if (work->fit->outputs[output]) {
      tv_tensor_release(work->fit->outputs[output]);
    }
  }
  return status;
}

static tv_status copy_into_place(const tv_tensor *result, const tv_tensor *target, tv_team *team) {
  if (!tv_tensor_same_shape(result, target)) {
    return tv_tensor_count(result) == 0 && tv_tensor_count(target) == 0
               ? TV_OK
               : tv_fail(TV_SHAPE_ERROR, "it gives %s where the graph's shapes say %s",
                         tv_tensor_phrase(result).text, tv_tensor_phrase(target).text);
  }
  return result->data != target->data || result->device ? tv_transfer(NULL, result, target, team) : TV_OK;
}

tv_status tv_frame_run_dynamic(const tv_frame *frame, int index, const tv_fit *fit, tv_run *run,
                               tv_region *passing) {
  const tv_plan *plan = frame->plan;
  const tv_step *step = &plan->schedule->steps[index];
  dynamic_step work = {frame, index, step, fit, &plan->operands.items[plan->actions[index].values]};
  tv_tensor *const *values = &frame->operands[plan->actions[index].values];
  tv_tensor *results = TV_REGION_NEW(passing, tv_tensor, step->node->output_count);
  if (!results) {
    return tv_out_of_memory();
  }
  TV_TRY(place_outputs(&work, run));
  tv_workplace place = {run->team, run->allocator, &run->strings, run, run->paged};
  TV_TRY(tv_step_execute(step, fit, (const tv_tensor *const *)values, &place, results));
  tv_status status = TV_OK;
  for (int output = 0; output < step->node->output_count; output++) {
    tv_tensor *target = values[step->input_count + output];
    if (target && plan->slots.items[target - frame->tensors].home == TV_DYNAMIC) {
      *target = results[output];
    } else if (target) {
      status = status ? status : copy_into_place(&results[output], target, run->team);
      tv_tensor_release(&results[output]);
    }
  }
  return status;
}
