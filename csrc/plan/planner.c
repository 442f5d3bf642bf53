#include "plan/planner.h"

#include "base/checked.h"

static tv_status push_slot(tv_planner *planner, const tv_slot *slot, int buffer, int *out_slot) {
  *out_slot = (int)planner->plan->slots.count;
  TV_TRY(TV_ARRAY_PUSH(&planner->notes, (tv_slot_notes){buffer, TV_NO_SLOT, planner->wave}));
  return TV_ARRAY_PUSH(&planner->plan->slots, *slot);
}

tv_status tv_planner_add_slot(tv_planner *planner, const tv_tensor *tensor, tv_home home, int *out_slot) {
  tv_slot slot = {.tensor = *tensor, .home = home};
  if (home != TV_KNOWN) {
    slot.tensor.data = NULL;
    slot.tensor.storage = NULL;
  }
  if (home == TV_KNOWN || home == TV_LATE) {
    return push_slot(planner, &slot, -1, out_slot);
  }
  size_t bytes = tv_tensor_bytes(tensor);
  tv_block block = {(size_t)tv_round_up((int64_t)bytes, TV_ALIGNMENT), planner->wave, planner->wave, 0};
  TV_TRY(TV_ARRAY_PUSH(&planner->buffers, (tv_buffer){.block = block, .home = home, .bytes = bytes}));
  return push_slot(planner, &slot, (int)planner->buffers.count - 1, out_slot);
}

tv_status tv_planner_add_view(tv_planner *planner, const tv_tensor *tensor, int viewed, int64_t offset,
                              int *out_slot) {
  const tv_slot *base = tv_planner_slot(planner, viewed);
  int64_t bytes = tv_tensor_count(tensor) ? offset * (int64_t)tv_dtype_size(tensor->dtype) : 0;
  tv_slot slot = {.tensor = *tensor, .home = base->home, .offset = base->offset + bytes};
  slot.tensor.data = base->home == TV_KNOWN ? (char *)base->tensor.data + bytes : NULL;
  slot.tensor.storage = base->tensor.storage;
  return push_slot(planner, &slot, planner->notes.items[viewed].buffer, out_slot);
}

tv_status tv_planner_adopt(tv_planner *planner, tv_tensor *tensor, int *out_slot) {
  tv_status status = TV_ARRAY_PUSH(&planner->plan->known, tensor->storage);
  if (status) {
    tv_tensor_release(tensor);
    return status;
  }
  status = tv_planner_add_slot(planner, tensor, TV_KNOWN, out_slot);
  tensor->storage = NULL;
  return status;
}

void tv_planner_touch(const tv_planner *planner, int slot) {
  tv_buffer *buffer = slot == TV_NO_SLOT ? NULL : tv_planner_buffer(planner, slot);
  if (buffer) {
    buffer->block.last = planner->wave;
  }
}

static bool agrees(const tv_planner *planner, const tv_shape *inferred, const tv_tensor *tensor) {
  if (tv_shape_has_rank(inferred) && inferred->rank != tensor->rank) {
    return false;
  }
  for (int axis = 0; axis < inferred->rank; axis++) {
    int64_t size = 0;
    if (tv_dim_evaluate(inferred->dims[axis], planner->sizes, &size) && size != tensor->dims[axis]) {
      return false;
    }
  }
  return true;
}

void tv_planner_define(tv_planner *planner, const tv_value *value, int slot) {
  planner->slot_of[value->id] = slot + 1;
  tv_buffer *buffer = tv_planner_buffer(planner, slot);
  if (buffer) {
    buffer->pending += value->use_count + value->output_count;
  }
  const tv_slot *defined = tv_planner_slot(planner, slot);
  if (defined->home != TV_LATE && !agrees(planner, &value->fact.type.shape, &defined->tensor)) {
    planner->contradicted = true;
  }
}

static tv_status evaluate_symbolic(tv_planner *planner, const tv_fact *fact, int *out_slot) {
  int64_t dims[TV_MAX_RANK];
  for (int axis = 0; axis < fact->type.shape.rank; axis++) {
    dims[axis] = fact->type.shape.dims[axis].value;
  }
  tv_tensor tensor;
  TV_TRY(tv_tensor_init(&tensor, fact->type.dtype, fact->type.shape.rank, dims));
  int64_t count = tv_tensor_count(&tensor);
  int64_t elements[TV_MAX_TRACKED] = {0};
  for (int64_t index = 0; index < count; index++) {
    planner->contradicted |= !tv_dim_evaluate(fact->elements[index], planner->sizes, &elements[index]);
  }
  tensor.data = tv_region_allocate(&planner->plan->region, 1, tv_tensor_bytes(&tensor));
  if (!tensor.data) {
    return tv_out_of_memory();
  }
  tv_dtype_convert(count, TV_INT64, elements, 1, tensor.dtype, tensor.data, 1);
  return tv_planner_add_slot(planner, &tensor, TV_KNOWN, out_slot);
}

tv_status tv_planner_find(tv_planner *planner, const tv_value *value, int *out_slot) {
  if (planner->slot_of[value->id] == 0) {
    TV_TRY(evaluate_symbolic(planner, &value->fact, out_slot));
    planner->slot_of[value->id] = *out_slot + 1;
  }
  *out_slot = planner->slot_of[value->id] - 1;
  return TV_OK;
}
