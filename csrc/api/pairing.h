// Which outputs a state carries to which inputs, and what those start as. This is all that goes by names:
// those of the ports, and those of their sizes. What a graph proves about a cache is in runtime/kv_cache.h.
#pragma once

#include "api/model.h"
#include "runtime/state.h"

// One carried value, as the model that the state was made for has it.
typedef struct tv_pair {
  tolva_carry names;
  tv_dtype dtype;
  tolva_shape first_shape;  // Before any input has told a size.
} tv_pair;

// Immutable, and shared by a state's copies. It refers to nothing of the model's, and serves all of its
// family.
typedef struct tv_pairing {
  atomic_long references;
  uint64_t family;
  size_t count;
  tv_pair *pairs;
  tv_state_link *links;  // For each pair: its ports.
  bool *is_carried;      // For each input of the source graph.
  tv_input_list inputs;  // The other inputs and outputs, which a run's positions count.
  size_t *outputs;
  size_t output_count;
  tv_state *blank;  // The state before any run.
  tv_region region;
} tv_pairing;

// With NULL for `carries`, it pairs the usual names.
TV_MUST_USE tv_status tv_pairing_create(const tolva_model *model, const tolva_carry *carries, size_t count,
                                        tv_pairing **out_pairing);
tv_pairing *tv_pairing_retain(tv_pairing *pairing);
void tv_pairing_release(tv_pairing *pairing);

// The input that an output of this name is usually carried to, or NULL.
const tolva_port *tv_usual_past(const tolva_model *model, const char *present);

// The axis that grows by what the symbols say, or TV_NO_AXIS. It serves where inference can prove nothing.
int tv_pair_named_axis(const tv_pairing *pairing, const tolva_model *model, size_t pair);
// The shape that a value starts with: empty where it grows, and otherwise sized by the symbols of the arrays
// in `given`, or else like their batch. That has an entry for each input of the source graph, or is NULL.
tolva_shape tv_pair_first_shape(const tv_pairing *pairing, const tolva_model *model, size_t pair,
                                const tolva_array *const *given);
// The value that it starts as.
TV_MUST_USE tv_status tv_pair_zeros(const tv_pair *pair, const tolva_shape *shape, tv_tensor *out_value);
