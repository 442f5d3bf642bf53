#include "plan/planner.h"

#include "base/checked.h"

// Joining makes the whole live as long as any part. A part this many times smaller is not worth that, unless
// it was born within so many waves and is needed no longer.
enum { SMALL_PART = 4, RECENT_WAVES = 32 };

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
  if (home == TV_KNOWN || home == TV_DYNAMIC) {
    return push_slot(planner, &slot, -1, out_slot);
  }
  size_t bytes = tv_tensor_bytes(tensor);
  tv_block block = {(size_t)tv_round_up((int64_t)bytes, TV_ALIGNMENT), planner->wave, planner->wave, 0};
  int index = (int)planner->buffers.count;
  tv_buffer buffer = {
      .block = block, .home = home, .device = tensor->device, .bytes = bytes, .whole = -1, .earliest = index};
  TV_TRY(TV_ARRAY_PUSH(&planner->buffers, buffer));
  return push_slot(planner, &slot, index, out_slot);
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

bool tv_planner_join(tv_planner *planner, int part, int whole, size_t offset) {
  const tv_tensor *tensor = &tv_planner_slot(planner, part)->tensor;
  tv_buffer *piece = tv_planner_buffer(planner, part);
  tv_buffer *joined = tv_planner_buffer(planner, whole);
  // With the strides of the whole and no gaps in its buffer, the part is one stretch of the whole.
  if (!piece || piece == joined || piece->home != TV_IN_ARENA || piece->bytes != tv_tensor_bytes(tensor) ||
      !tv_tensor_same_layout(tensor, &tv_planner_slot(planner, whole)->tensor)) {
    return false;
  }
  if (piece->bytes < joined->bytes / SMALL_PART &&
      (piece->pending > 0 || planner->wave - piece->block.first > RECENT_WAVES)) {
    return false;
  }
  piece->whole = (int)(joined - planner->buffers.items);
  piece->block.offset = offset;
  joined->pending += piece->pending;
  joined->earliest = (int)tv_min(joined->earliest, piece->earliest);
  joined->block.first = (int)tv_min(joined->block.first, piece->block.first);
  return true;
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
  if (defined->home != TV_DYNAMIC && !agrees(planner, &value->fact.type.shape, &defined->tensor)) {
    planner->contradicted = true;
  }
}

static tv_status evaluate_symbolic(tv_planner *planner, const tv_fact *fact, int *out_slot) {
  tv_plan *plan = planner->plan;
  tv_tensor tensor;
  TV_TRY(tv_sizes_describe(planner->sizes, &fact->type, &tensor));
  TV_TRY(tv_sizes_fill(planner->sizes, fact, &plan->region, &tensor));
  planner->contradicted |= !tensor.data && !plan->dynamic_axes;
  TV_TRY(tv_planner_add_slot(planner, &tensor, tensor.data ? TV_KNOWN : TV_DYNAMIC, out_slot));
  return tensor.data ? TV_OK
                     : TV_ARRAY_PUSH_IN(&plan->region, &plan->dynamic_symbolics,
                                        (tv_dynamic_symbolic){fact, *out_slot});
}

tv_status tv_planner_find(tv_planner *planner, const tv_value *value, int *out_slot) {
  if (planner->slot_of[value->id] == 0) {
    TV_TRY(evaluate_symbolic(planner, &value->fact, out_slot));
    planner->slot_of[value->id] = *out_slot + 1;
  }
  *out_slot = planner->slot_of[value->id] - 1;
  return TV_OK;
}
