// Concatenation in place, where the parts interleave: channels, if they are innermost.
//
// Parts that follow one another in memory are joined afterwards, by tv_planner_join. These cannot be, because
// their strides change. So a step whose result will be concatenated is offered its place in the whole, whose
// shape the plan's sizes foretell, and the first to accept brings the whole into being.
#include <string.h>

#include "plan/planner.h"

// Finds where the use's value lies in its Concat's result, if the sizes tell.
static bool find_part(const tv_planner *planner, const tv_use *use, tv_offer *offer) {
  const tv_node *node = use->node;
  const tv_value *result = tv_node_output(node, 0);
  if (!tv_op_is(node->op, NULL, "Concat") || node->sealed || node->device || !result) {
    return false;
  }
  tv_status status = tv_sizes_describe(planner->sizes, &result->fact.type, &offer->whole);
  tv_status_free(status);
  int64_t axis = tv_node_int(node, "axis");
  if (status || axis < -offer->whole.rank || axis >= offer->whole.rank ||
      offer->whole.rank == TV_UNKNOWN_RANK) {
    return false;
  }
  offer->axis = (int)(axis < 0 ? axis + offer->whole.rank : axis);
  offer->first = offer->length = 0;
  for (const tv_use *part = node->inputs; part <= use; part++) {
    offer->first += offer->length;
    tv_dim length = tv_shape_dim(&part->value->fact.type.shape, offer->axis);
    if (!tv_dim_evaluate(length, planner->sizes, &offer->length) || offer->length < 0 ||
        offer->length > offer->whole.dims[offer->axis] - offer->first) {
      return false;
    }
  }
  return tv_tensor_count(&offer->whole) > 0;
}

// Convolutions read around gaps. Most other kernels would ask for a copy, and then nothing is gained.
static bool others_take_gaps(const tv_value *value, const tv_use *joining) {
  for (const tv_use *use = value->uses; use; use = use->next) {
    if (use != joining && (use != use->node->inputs || !strstr(use->node->op->name, "Conv"))) {
      return false;
    }
  }
  return true;
}

const tv_value *tv_planner_find_offer(const tv_planner *planner, const tv_value *value, tv_offer *out_offer) {
  enum { MAX_USES = 4, MAX_PARTS = 64 };  // They bound the search.
  for (const tv_use *use = value && value->use_count <= MAX_USES ? value->uses : NULL; use; use = use->next) {
    if (use->node->input_count <= MAX_PARTS && find_part(planner, use, out_offer) &&
        others_take_gaps(value, use)) {
      const tv_value *whole = use->node->outputs[0];
      int slot = tv_planner_whole(planner, whole);
      out_offer->has_order = slot != TV_NO_SLOT;
      out_offer->whole = out_offer->has_order ? tv_planner_slot(planner, slot)->tensor : out_offer->whole;
      return whole;
    }
  }
  return NULL;
}

int tv_planner_whole(const tv_planner *planner, const tv_value *value) {
  return planner->slot_of[value->id] - 1;
}

tv_status tv_planner_add_part(tv_planner *planner, const tv_value *whole, const tv_offer *offer,
                              const tv_tensor *part, int *out_slot) {
  int slot = tv_planner_whole(planner, whole);
  if (slot == TV_NO_SLOT) {
    tv_tensor tensor = offer->whole;
    for (int axis = 0; axis < tensor.rank; axis++) {
      tensor.strides[axis] = part->strides[axis];
    }
    TV_TRY(tv_planner_add_slot(planner, &tensor, TV_IN_ARENA, &slot));
    planner->slot_of[whole->id] = slot + 1;
  }
  return tv_planner_add_view(planner, part, slot, offer->first * part->strides[offer->axis], out_slot);
}
