// A model is a source graph, with the settings and the weights that all its compilations share. What runs is
// a variant: the model compiled for one choice of outputs, fed initializers and input shapes.
//
// Both are immutable and reference-counted, so resizing or closing never disturbs a run that is under way.
#pragma once

#include "runtime/context.h"
#include "runtime/program.h"

typedef struct tv_model {
  atomic_long references;
  tv_graph *source;
  bool is_rounded;  // `source` has narrower weights than the graph that was given.
  tv_context *context;
  tv_allocator *allocator;  // The context's, or else the model's own.
  tv_compile_options options;
} tv_model;

// Retains the context, and the graph or a copy with narrow weights. The options' weights, threads and
// `parallel` are filled in here.
TV_MUST_USE tv_status tv_model_create(tv_graph *source, tv_context *context,
                                      const tv_compile_options *options, tv_model **out_model);
// Afterwards the model needs no file, unless that is mapped. Call it once the first variant is built, when
// most weights have keepers (see tensor/constant.h).
TV_MUST_USE tv_status tv_model_detach(const tv_model *model);
tv_model *tv_model_retain(tv_model *model);
void tv_model_release(tv_model *model);

typedef struct tv_input_choice {
  bool fed;               // Keeps an input that has a default, or that the chosen outputs do not need.
  const tv_shape *shape;  // In place of the declared one, or NULL. Its symbols may be in any table.
} tv_input_choice;

typedef struct tv_variant_spec {
  const tv_input_choice *inputs;  // One for each of the source graph's.
  // Names of any tensors of the source graph, or NULL for its outputs. Given names, the variant has only the
  // nodes and the inputs that they need.
  const char *const *outputs;
  size_t output_count;
  const struct tv_decoding *decoding;  // As in tv_compile_options.
} tv_variant_spec;

// The source graph with those choices made: another reference to it, if they change nothing. The caller
// releases the result, also on failure.
TV_MUST_USE tv_status tv_variant_graph(tv_graph *source, const tv_variant_spec *spec, tv_graph **out_graph);

typedef struct tv_variant {
  atomic_long references;
  tv_model *model;
  tv_graph *graph;  // The source graph with the choices made. Runs take its inputs and give its outputs.
  tv_program *program;
  tv_type *output_types;  // As users see them: in the symbols of the inputs, or else as the file declares.
} tv_variant;

// If all input shapes are fixed, this also plans for them, so that what they rule out is found now.
TV_MUST_USE tv_status tv_variant_create(tv_model *model, const tv_variant_spec *spec,
                                        tv_variant **out_variant);
tv_variant *tv_variant_retain(tv_variant *variant);
void tv_variant_release(tv_variant *variant);
// Whether its outputs have these names, in this order.
bool tv_variant_has_outputs(const tv_variant *variant, const char *const *names, size_t count);

// Refuses a value whose rank or fixed sizes are not the input's, and says what was probably meant. Pads
// the shape of a dense value that is shorter than the input's format.
TV_MUST_USE tv_status tv_input_check(const tv_value *input, tv_tensor *value);

// One caller's use of a model's threads and memory, for one run or several.
typedef struct tv_session {
  tv_run run;
  tv_team team;
  tv_thread_settings saved;
} tv_session;

// The caller may then set the team's `poll` and the run's `observer`.
void tv_session_begin(tv_session *session, const tv_model *model);
void tv_session_end(tv_session *session);
