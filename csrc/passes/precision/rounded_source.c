#include "passes/precision/rounded_source.h"

#include "base/map.h"
#include "cpu/common/convert.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_constant.h"

bool tv_graph_asks_for_16_bits(const tv_graph *source) {
  TV_FOR_EACH_NODE (node, source) {
    if (tv_is_narrow(node->precision)) {
      return true;
    }
  }
  return false;
}

// For each constant, by identity: the tv_dtypes in which its elements reach a node.
typedef struct readings {
  tv_map by_identity;
  tv_region region;
} readings;

static tv_status note_reading(readings *all, const tv_constant *constant, tv_dtype dtype) {
  tv_dtypes *dtypes = tv_map_get(&all->by_identity, &constant->identity, sizeof constant->identity);
  if (dtypes == NULL) {
    dtypes = TV_REGION_NEW(&all->region, tv_dtypes, 1);
    TV_TRY(dtypes != NULL
               ? tv_map_put(&all->by_identity, &constant->identity, sizeof constant->identity, dtypes)
               : tv_out_of_memory());
  }
  dtype = tv_is_narrow(constant->tensor.dtype) ? constant->tensor.dtype : dtype;
  *dtypes |= TV_ONLY(dtype);
  for (int index = 0; index < constant->recipe.part_count; index++) {
    TV_TRY(note_reading(all, constant->recipe.parts[index].operand, dtype));
  }
  return TV_OK;
}

static tv_status note_readings(readings *all, const tv_graph *optimized) {
  for (size_t index = 0; index < optimized->initializers.count; index++) {
    const tv_value *value = optimized->initializers.items[index];
    if (value->constant != NULL && (value->use_count > 0 || value->output_count > 0)) {
      TV_TRY(note_reading(all, value->constant, value->constant->tensor.dtype));
    }
  }
  return TV_OK;
}

// The readings miss what was computed from a weight. Its users' own precision covers that.
static tv_dtype precision_of_users(const tv_value *value) {
  const tv_dtype first = value->uses != NULL ? value->uses->node->precision : TV_UNDEFINED;
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    if (use->node->precision != first) {
      return TV_UNDEFINED;
    }
  }
  return first;
}

static tv_status round_weights(const readings *all, tv_graph *graph) {
  for (size_t index = 0; index < graph->initializers.count; index++) {
    tv_value *value = graph->initializers.items[index];
    const tv_constant *weight = value->constant;
    const tv_dtype dtype = precision_of_users(value);
    if (weight == NULL || weight->tensor.dtype != TV_FLOAT32 || !tv_is_narrow(dtype) ||
        !tv_constant_needs_keeper(weight)) {
      continue;
    }
    const tv_dtypes *read_as = tv_map_get(&all->by_identity, &weight->identity, sizeof weight->identity);
    tv_constant *rounded = NULL;
    if (read_as != NULL && *read_as == TV_ONLY(dtype)) {
      TV_TRY(tv_constant_encode(weight, (tv_encoding){.dtype = dtype}, (tv_rounder){tv_cpu_copy, NULL},
                                &rounded));
    }
    tv_status status = rounded != NULL ? tv_graph_set_constant(graph, value, rounded) : TV_OK;
    tv_constant_release(rounded);
    TV_TRY(status);
  }
  return TV_OK;
}

tv_status tv_round_source(const tv_graph *source, const tv_graph *optimized, tv_graph **out_graph) {
  readings all = {0};
  tv_graph *graph = NULL;
  tv_status status = note_readings(&all, optimized);
  status = status ? status : tv_graph_clone(source, &graph);
  status = status ? status : round_weights(&all, graph);
  // A graph holds every constant that it ever had, but its clone does not.
  status = status ? status : tv_graph_clone(graph, out_graph);
  tv_graph_release(graph);
  tv_map_free(&all.by_identity);
  tv_region_free(&all.region);
  return status;
}
