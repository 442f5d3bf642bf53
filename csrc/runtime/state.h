// Values that stay inside the engine from one run to the next: a cache of keys and values, or the hidden
// state of a recurrent network. Each is fed to an input, and replaced by an output once the run has
// succeeded.
//
// One that grows lies in memory with room to spare, and the step that extends it writes only the new part,
// past its end. So a failed run changes nothing that can be seen, and truncating is just a shorter size.
//
// A state belongs to no variant, and serves one run at a time.
#pragma once

#include "runtime/model.h"

typedef struct tv_carried {
  tv_tensor value;   // Without data until a run has given it some.
  int axis;          // Along which it grows, or TV_NO_AXIS.
  int64_t capacity;  // As in tv_cache.
} tv_carried;

typedef struct tv_state {
  size_t count;
  tv_carried items[];
} tv_state;

// Where a variant takes and gives a carried value.
typedef struct tv_link {
  int input;
  int output;
} tv_link;

// The caller sets the axes.
TV_MUST_USE tv_status tv_state_create(size_t count, tv_state **out_state);
void tv_state_destroy(tv_state *state);
// A copy that shares nothing which either of the two could change.
TV_MUST_USE tv_status tv_state_copy(const tv_state *state, tv_state **out_state);
// Shortens every value that grows, or none.
TV_MUST_USE tv_status tv_state_truncate(tv_state *state, int64_t length);

// As tv_program_run, with a link for each carried value. Entries of `inputs` without data get theirs here,
// and carried outputs move into the state, leaving their entries without data.
TV_MUST_USE tv_status tv_state_run(tv_state *state, const tv_variant *variant, const tv_link *links,
                                   tv_run *run, tv_tensor *inputs, tv_tensor *outputs);
