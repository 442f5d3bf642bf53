// The state of a plan under construction, and its bookkeeping of slots and buffers. Private to this folder.
#pragma once

#include "plan/plan.h"
#include "plan/sizes.h"

// Memory that one or more slots lie in.
typedef struct tv_buffer {
  tv_block block;
  tv_home home;
  const tv_backend *device;  // Whose arena it is in, if not the host's.
  int index;
  size_t bytes;  // Exact, unlike the block's.
  int pending;   // Uses that are not planned yet. The graph's outputs count, and never get planned.
  // A buffer that was joined to others is a part of that later one, which speaks for it from then on.
  int whole;     // Or -1.
  int earliest;  // Itself or the first of its parts, whose place in the order of birth it takes.
} tv_buffer;

typedef struct tv_slot_notes {
  int buffer;     // -1 for a slot that is known or dynamic.
  int next_copy;  // Chains the copies of a value in other layouts, for later steps to share.
  int wave;       // In which the slot is filled.
} tv_slot_notes;

typedef struct tv_planner {
  tv_plan *plan;
  const tv_schedule *schedule;
  tv_team *team;
  int64_t *sizes;  // The values of the graph's symbolic dimensions.
  int *slot_of;    // By value id, plus one.
  TV_ARRAY(tv_buffer) buffers;
  TV_ARRAY(tv_slot_notes) notes;
  int wave;
  bool contradicted;
} tv_planner;

// Adding a slot moves the others, so hold on to indices and not to pointers.
static inline tv_slot *tv_planner_slot(const tv_planner *planner, int slot) {
  return &planner->plan->slots.items[slot];
}

// NULL for a slot that is known or dynamic.
static inline tv_buffer *tv_planner_buffer(const tv_planner *planner, int slot) {
  int buffer = planner->notes.items[slot].buffer;
  while (buffer >= 0 && planner->buffers.items[buffer].whole >= 0) {
    buffer = planner->buffers.items[buffer].whole;
  }
  return buffer < 0 ? NULL : &planner->buffers.items[buffer];
}

// A slot in a new buffer, or in none if `home` is TV_KNOWN or TV_DYNAMIC.
TV_MUST_USE tv_status tv_planner_add_slot(tv_planner *planner, const tv_tensor *tensor, tv_home home,
                                          int *out_slot);
// A slot that starts `offset` elements after `viewed` does.
TV_MUST_USE tv_status tv_planner_add_view(tv_planner *planner, const tv_tensor *tensor, int viewed,
                                          int64_t offset, int *out_slot);
// A known slot that takes over the tensor's reference to its memory, also on failure.
TV_MUST_USE tv_status tv_planner_adopt(tv_planner *planner, tv_tensor *tensor, int *out_slot);
// If `part` fills a buffer that can become the stretch of `whole`'s from `offset` bytes on, makes it so.
bool tv_planner_join(tv_planner *planner, int part, int whole, size_t offset);
// Keeps the slot's memory through the current wave.
void tv_planner_touch(const tv_planner *planner, int slot);
// Makes `slot` the value's, and sets `contradicted` if its shape is not the inferred one.
void tv_planner_define(tv_planner *planner, const tv_value *value, int slot);
// The slot of a value that is not a constant. A symbolic value gets its own on first use.
TV_MUST_USE tv_status tv_planner_find(tv_planner *planner, const tv_value *value, int *out_slot);

// If the value will be concatenated, describes its place and returns the result; or else NULL.
const tv_value *tv_planner_find_offer(const tv_planner *planner, const tv_value *value, tv_offer *out_offer);
// The slot of a Concat's result that is not planned yet, if a part is already in it; or else TV_NO_SLOT.
int tv_planner_whole(const tv_planner *planner, const tv_value *value);
// The slot for a part whose kernel has accepted the offer.
TV_MUST_USE tv_status tv_planner_add_part(tv_planner *planner, const tv_value *whole, const tv_offer *offer,
                                          const tv_tensor *part, int *out_slot);

// Fills in the action of one step. `passing` is emptied by the caller.
TV_MUST_USE tv_status tv_planner_add_step(tv_planner *planner, int index, tv_region *passing);
