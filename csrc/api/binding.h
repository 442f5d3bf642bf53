// What a language binding needs beside tolva.h, because it has graphs, values and delegates of its own.
// Nothing here is exported.
//
// A binding may put a tolva_array on its stack, around a value that it made itself. Among a run's outputs, a
// zeroed one is filled in, and one with data may have any strides.
#pragma once

#include "api/api.h"
#include "runtime/model.h"
#include "runtime/profile.h"
#include "runtime/state.h"

// A device that the binding has opened itself, or has failed to. With neither field set, it is an ordinary
// one.
typedef struct tv_api_foreign_device {
  tv_delegate *delegate;
  const char *missing;  // Why it could not be opened.
} tv_api_foreign_device;

// As tolva_runtime_create. `foreign` is NULL, or has an entry for each of the options' devices.
TV_MUST_USE tv_status tv_api_create_runtime(const tolva_runtime_options *options,
                                            const tv_api_foreign_device *foreign,
                                            tolva_runtime **out_runtime);
// As tolva_model_load, for a sorted, verified graph that nobody changes afterwards.
TV_MUST_USE tv_status tv_api_load_graph(tolva_runtime *runtime, tv_graph *source,
                                        const tolva_model_options *options, tolva_model **out_model);
// The graph with the options' precision, weights, outputs and shapes written into it, and not compiled.
TV_MUST_USE tv_status tv_api_derive_graph(tv_graph *source, const tolva_model_options *options,
                                          tv_graph **out_graph);
// Writes the weights as they are packed for likely shapes, for a .tolva file. An error names `path`.
TV_MUST_USE tv_status tv_api_write_packed(const tolva_model *model, FILE *stream, const char *path);

// Its graph has the engine's own types of the inputs, and its model has the source graph.
const tv_variant *tv_api_main_variant(const tolva_model *model);
// An input of the source graph, or NULL. It has the dtype that a run needs, but perhaps not the shape.
const tv_value *tv_api_find_input(const tolva_model *model, const char *name);
// The array whose type a run has refused with this error, or NULL. Only inputs that a run needs are checked,
// so a value that could not be converted can go in as a zeroed array, and be explained if it comes back here.
const tolva_array *tv_api_refused_input(const tolva_error *error);

// In `before`: the constant, if that input is a weight which only its kernel holds; or else NULL. Whoever
// retains it can get what tolva_step_input would give at any later time.
tv_constant *tv_api_packed_input(const tolva_step *step, size_t index);
TV_MUST_USE tv_status tv_api_copy_packed(const tv_constant *constant, tolva_array **out_array);

// As tolva_model_run, but once to warm up and then `runs` times, with no outputs. Free the profile, which
// starts zeroed, also after a failure. Its steps are valid only as `out_steps` shows them.
TV_MUST_USE tv_status tv_api_profile(tolva_model *model, tolva_array *const *inputs, size_t input_count,
                                     const tolva_run_options *options, int runs, tv_profile *profile,
                                     tolva_plan **out_steps);
// The same for tolva_state_run. Each run starts from the state as it is, and leaves it so.
TV_MUST_USE tv_status tv_api_state_profile(tolva_state *state, tolva_model *model, tolva_array *const *inputs,
                                           size_t input_count, const tolva_run_options *options, int runs,
                                           tv_profile *profile, tolva_plan **out_steps);

// A carried value with the record that decides about truncating it, to make the same state elsewhere. The
// value is a copy, which the caller releases, and has no data if nothing has given it any.
TV_MUST_USE tv_status tv_api_state_save(const tolva_state *state, size_t index, tv_carried *out_saved);
TV_MUST_USE tv_status tv_api_state_restore(tolva_state *state, size_t index, const tv_carried *saved);
// The state as it is now, with nothing copied, for going back after a run whose results the binding failed to
// deliver. The two share the memory that runs append to, so keep only one of them.
TV_MUST_USE tv_status tv_api_state_snapshot(const tolva_state *state, tolva_state **out_state);
