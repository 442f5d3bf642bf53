// What a tolva_state is: the engine's carried values, with the names that they go by.
#pragma once

#include "api/pairing.h"

struct tolva_state {
  tv_pairing *pairing;
  tv_state *values;
  // How many calls are reading `values`, or -1 while one may change them. A state that two threads share by
  // mistake then gives an error, and never freed memory.
  atomic_int users;
  _Atomic int64_t length;  // That of `values`, where it can be read during a run too.
};

// A call that changes the state lies between these two. It fails if any other call has the state.
TV_MUST_USE tv_status tv_api_state_take(tolva_state *state);
// With `next`, that replaces the values.
void tv_api_state_give_back(tolva_state *state, tv_state *next);
// It fails unless the model is the one that the state was made for, or a resized one.
TV_MUST_USE tv_status tv_api_state_check_model(const tv_pairing *pairing, const tolva_model *model);
