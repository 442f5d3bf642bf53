// Values that stay inside the engine from one run to the next: a cache of keys and values, or the hidden
// state of a recurrent network. Each is fed to an input, and followed by an output.
//
// A run makes a new state and leaves the old one as it was. A value that grows lies in memory with room to
// spare, and the step that extends it writes only the new part, past its end. So the two states share that
// memory, and only one of them may be run again. Truncating makes such a state too, with shorter sizes.
//
// A state belongs to no variant, and serves one run at a time.
#pragma once

#include "runtime/model.h"
#include "runtime/profile.h"

typedef struct tv_carried {
  tv_tensor value;   // Without data until a run has given it some.
  int64_t capacity;  // As in tv_kv_cache.
  int axis;          // Along which it may grow, or TV_NO_AXIS.
  tv_succession succession;

  // What the runs so far have done to it, which decides whether truncating can undo them.
  bool is_cache;       // It has grown whenever another value did.
  bool was_rewritten;  // A cache: its earlier positions have changed or gone.
  int64_t changed_at;  // Any other value: the length of the caches when it last changed.
} tv_carried;

typedef struct tv_state {
  atomic_long references;
  size_t count;
  tv_carried items[];
} tv_state;

// Where a variant takes and gives a carried value.
typedef struct tv_state_link {
  int input;
  int output;
} tv_state_link;

// A state without values. `guessed_axes` serve where the graph does not prove that a value grows.
TV_MUST_USE tv_status tv_state_create(const tv_variant *variant, size_t count, const tv_state_link *links,
                                      const int *guessed_axes, tv_state **out_state);
tv_state *tv_state_retain(tv_state *state);
void tv_state_release(tv_state *state);
// A copy that shares all its memory.
TV_MUST_USE tv_status tv_state_share(const tv_state *state, tv_state **out_state);
// A copy that shares nothing which either of the two could change.
TV_MUST_USE tv_status tv_state_copy(const tv_state *state, tv_state **out_state);

// As tv_program_run, with a link for each carried value. Entries of `inputs` without data get theirs here,
// and carried outputs move into the next state, leaving their entries without data.
TV_MUST_USE tv_status tv_state_run(const tv_state *state, const tv_variant *variant,
                                   const tv_state_link *links, tv_run *run, tv_tensor *inputs,
                                   tv_tensor *outputs, tv_state **out_next);

// Times that run, again and again from this same state.
TV_MUST_USE tv_status tv_state_profile(const tv_state *state, const tv_variant *variant,
                                       const tv_state_link *links, tv_run *run, const tv_tensor *inputs,
                                       tv_tensor *outputs, int runs, tv_profile *profile);

// That of the longest cache, or 0.
int64_t tv_state_length(const tv_state *state);
// Replaces one value by a copy of `value`, which the caller has checked.
TV_MUST_USE tv_status tv_state_assign(const tv_state *state, size_t index, const tv_tensor *value,
                                      tv_state **out_next);
// Replaces one value together with its record, by a copy of what another state had.
TV_MUST_USE tv_status tv_state_restore(const tv_state *state, size_t index, const tv_carried *saved,
                                       tv_state **out_next);
// Shortens every cache, if the state is then what it was at that length. Otherwise
// `out_culprit` gets the index of the value that is in the way, or -1.
TV_MUST_USE tv_status tv_state_truncate(const tv_state *state, int64_t length, int *out_culprit,
                                        tv_state **out_next);

// What a carried value was when a run began.
typedef struct tv_past {
  const tv_tensor *value;
  bool was_fed;
} tv_past;

// For tv_state_run: updates the record of a state that has just been given a run's outputs.
void tv_state_record(tv_state *state, const tv_past *pasts);
