// What a tolva_model is: the engine's model, with one declaration of its inputs' shapes.
#pragma once

#include "api/api.h"
#include "base/map.h"
#include "runtime/variant_cache.h"

// Inputs are known by their index among those of the source graph, which has those with defaults too.
typedef struct tv_input_list {
  const size_t *items;
  size_t count;
} tv_input_list;

// The shapes that a caller gave, as the engine takes them. Zero-initialise it.
typedef struct tv_declared_inputs {
  tv_input_choice *choices;  // For each input. None is `fed`.
  tv_input_list ports;       // The inputs without a default, which positions count.
  tv_map by_name;            // To each input's choice.
  tv_dims *dims;
  tv_region region;
} tv_declared_inputs;

// Starts from `earlier`, unless that is NULL. Free the declaration also after a failure.
TV_MUST_USE tv_status tv_declared_inputs_read(tv_declared_inputs *declaration, const tv_graph *source,
                                              const tv_declared_inputs *earlier,
                                              const tolva_input_shape *shapes, size_t shape_count);
void tv_declared_inputs_free(tv_declared_inputs *declaration);
bool tv_declared_inputs_find(const tv_declared_inputs *declaration, const char *name, size_t *out_input);
// The error for a name that was not found. It lists the inputs that are expected.
TV_NEVER_OK tv_status tv_refuse_input_name(const tv_graph *source, tv_input_list expected, const char *name);
tv_phrase tv_input_list_phrase(const tv_graph *source, tv_input_list inputs);  // "2 inputs ('a', 'b')"

struct tolva_model {
  atomic_long references;
  uint64_t family;  // The same in a loaded model and in all that are resized from it, and in no other.
  const tv_graph *source;
  tv_declared_inputs declaration;
  tv_variant *main;  // It has the graph's own outputs, and keeps all defaults.
  tv_variant_cache others;
  tolva_port *inputs;
  tolva_port *outputs;
  tv_region region;
};

// Compiles the main variant. It needs a large stack.
TV_MUST_USE tv_status tv_api_model(tv_model *model, const tv_declared_inputs *earlier,
                                   const tolva_input_shape *shapes, size_t shape_count,
                                   tolva_model **out_model);
