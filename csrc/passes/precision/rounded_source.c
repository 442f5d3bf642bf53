#include "passes/precision/rounded_source.h"

#include "base/map.h"
#include "cpu/common/convert.h"
#include "passes/precision/hazards.h"
#include "passes/precision/source_weights.h"
#include "passes/rewrite/query.h"
#include "tensor/encoded_constant.h"

typedef struct trial {
  const tv_source_rounding *rounding;
  tv_map readings;  // For each constant, by identity: the tv_dtypes in which its elements are computed with.
  TV_ARRAY(tv_constant *) guesses;
  tv_region region;
} trial;

typedef struct reading {
  uint64_t identity;
  tv_dtypes dtypes;
  tv_constant *guess;  // The constant in the precision of a node that reads it, or NULL.
} reading;

static reading *find_reading(const trial *work, uint64_t identity) {
  return tv_map_get(&work->readings, &identity, sizeof identity);
}

static tv_dtypes readings_of(const trial *work, uint64_t identity) {
  const reading *known = find_reading(work, identity);
  return known != NULL ? known->dtypes : 0;
}

static tv_status note_reading(trial *work, uint64_t identity, tv_dtypes dtypes) {
  reading *known = find_reading(work, identity);
  if (known != NULL) {
    known->dtypes |= dtypes;
    return TV_OK;
  }
  known = tv_region_copy(&work->region, &(reading){identity, dtypes, NULL}, 1, sizeof *known);
  return known != NULL ? tv_map_put(&work->readings, &known->identity, sizeof identity, known)
                       : tv_out_of_memory();
}

// A constant that went into a node's result, if the node was folded.
typedef struct descent {
  uint64_t operand;
  const tv_value *result;
  bool keeps_elements;  // Rounding before the node gives the same as rounding after it.
} descent;

typedef TV_ARRAY(descent) lineage;

static tv_status note_descents(void *listener, const tv_node *node) {
  for (int input = 0; input < node->input_count; input++) {
    const tv_constant *operand = tv_value_constant(node->inputs[input].value);
    for (int output = 0; operand != NULL && output < node->output_count; output++) {
      const tv_value *result = node->outputs[output];
      if (result != NULL && operand->tensor.dtype == TV_FLOAT32) {
        const bool keeps =
            tv_value_is_float(result) && (tv_node_only_moves(node) || tv_node_is(node, "Cast"));
        TV_TRY(TV_ARRAY_PUSH((lineage *)listener, (descent){operand->identity, result, keeps}));
      }
    }
  }
  return TV_OK;
}

static tv_status pass_readings_back(trial *work, const lineage *folds) {
  for (size_t index = folds->count; index-- > 0;) {
    const descent fold = folds->items[index];
    const tv_constant *result = fold.result->constant;
    if (result == NULL) {
      continue;
    }
    tv_dtypes dtypes = result->tensor.dtype == TV_FLOAT32 ? readings_of(work, result->identity)
                                                          : TV_ONLY(result->tensor.dtype);
    if (!fold.keeps_elements || result->stored != NULL) {
      dtypes = TV_ONLY(TV_FLOAT32);
    }
    TV_TRY(note_reading(work, fold.operand, dtypes));
  }
  return TV_OK;
}

static tv_status try_out(trial *work, const tv_graph *source);

static tv_status note_readings(trial *work, const tv_graph *optimized) {
  for (size_t index = 0; index < optimized->initializers.count; index++) {
    const tv_value *value = optimized->initializers.items[index];
    if (value->constant != NULL && tv_value_is_used(value)) {
      TV_TRY(note_reading(work, value->constant->identity, TV_ONLY(value->constant->tensor.dtype)));
    }
  }
  TV_FOR_EACH_NODE (node, optimized) {
    for (size_t index = 0; index < node->attributes.count; index++) {
      const tv_attribute *attribute = &node->attributes.items[index];
      TV_TRY(attribute->type == TV_ATTRIBUTE_GRAPH ? try_out(work, attribute->graph) : TV_OK);
    }
  }
  return TV_OK;
}

static tv_status note_as_it_is(void *work, tv_graph *graph, tv_value *value, tv_constant *constant) {
  (void)graph;
  (void)value;
  return note_reading(work, constant->identity, TV_ONLY(constant->tensor.dtype));
}

static tv_status try_out(trial *work, const tv_graph *source) {
  tv_graph *graph = NULL;
  lineage folds = {0};
  TV_TRY(tv_graph_clone(source, &graph));
  for (size_t index = graph->inputs.count; index-- > 0;) {
    if (graph->inputs.items[index]->constant != NULL) {
      tv_graph_freeze_input(graph, index);
    }
  }
  graph->before_fold = note_descents;
  graph->listener = &folds;
  tv_status status = work->rounding->optimize(graph, work->rounding->options);
  if (status == TV_OK) {
    status = note_readings(work, graph);
    status = status ? status : pass_readings_back(work, &folds);
  } else if (tv_status_code(status) == TV_SHAPE_ERROR) {
    // A variant may yet be given shapes that work.
    tv_status_free(status);
    status = tv_visit_weights(graph, note_as_it_is, work);
  }
  tv_free(folds.items);
  tv_graph_release(graph);
  return status;
}

static bool is_candidate(const tv_source_rounding *rounding, const tv_constant *weight) {
  return weight->tensor.dtype == TV_FLOAT32 && weight->stored == NULL &&
         (rounding->is_for_file ? tv_tensor_count(&weight->tensor) >= TV_LEAST_ROUNDED_COUNT
                                : tv_constant_needs_keeper(weight));
}

static bool asks_for_16_bits(const tv_node *node) {
  return tv_is_narrow(node->precision);
}

static bool is_likely_rounded(const tv_source_rounding *rounding, const tv_value *value,
                              const tv_constant *weight) {
  return value->uses != NULL && asks_for_16_bits(value->uses->node) && is_candidate(rounding, weight);
}

static tv_status encode(const tv_constant *weight, tv_dtype dtype, tv_constant **out_constant) {
  return tv_constant_encode(weight, (tv_encoding){.dtype = dtype}, (tv_rounder){tv_cpu_copy, NULL},
                            out_constant);
}

// Rounding finds all that the trial asks about a weight, which is then read from its file only once.
static tv_status guess(void *context, tv_graph *graph, tv_value *value, tv_constant *weight) {
  (void)graph;
  trial *work = context;
  if (!is_likely_rounded(work->rounding, value, weight) || find_reading(work, weight->identity) != NULL) {
    return TV_OK;
  }
  TV_TRY(note_reading(work, weight->identity, 0));
  TV_TRY(TV_ARRAY_PUSH_IN(&work->region, &work->guesses, NULL));
  tv_constant **held = &work->guesses.items[work->guesses.count - 1];
  TV_TRY(encode(weight, value->uses->node->precision, held));
  find_reading(work, weight->identity)->guess = *held;
  return TV_OK;
}

static tv_status round_weight(void *context, tv_graph *graph, tv_value *value, tv_constant *weight) {
  const trial *work = context;
  const reading *known = find_reading(work, weight->identity);
  const tv_dtype dtype = known != NULL && known->dtypes == TV_ONLY(TV_FLOAT16) ? TV_FLOAT16 : TV_BFLOAT16;
  if (known == NULL || known->dtypes != TV_ONLY(dtype) || !is_candidate(work->rounding, weight)) {
    return TV_OK;
  }
  if (known->guess != NULL && known->guess->encoding.dtype == dtype) {
    return tv_replace_weight(graph, value, tv_constant_retain(known->guess));
  }
  tv_constant *rounded = NULL;
  TV_TRY(encode(weight, dtype, &rounded));
  return tv_replace_weight(graph, value, rounded);
}

typedef struct prospect {
  const tv_source_rounding *rounding;
  size_t bytes;
  size_t candidate_bytes;
} prospect;

static tv_status weigh(void *context, tv_graph *graph, tv_value *value, tv_constant *weight) {
  (void)graph;
  prospect *sums = context;
  sums->bytes += tv_tensor_bytes(&weight->tensor);
  sums->candidate_bytes +=
      is_likely_rounded(sums->rounding, value, weight) ? tv_tensor_bytes(&weight->tensor) : 0;
  return TV_OK;
}

// What a converted file has left in float32 is little, and will not be rounded now either.
static bool is_worth_a_trial(const tv_source_rounding *rounding, tv_graph *source) {
  enum { LEAST_SHARE = 16 };
  if (rounding->is_for_file) {
    return tv_graph_has_node(source, asks_for_16_bits);
  }
  prospect sums = {rounding, 0, 0};
  tv_status_free(tv_visit_weights(source, weigh, &sums));
  return sums.candidate_bytes > sums.bytes / LEAST_SHARE;
}

tv_status tv_round_source(const tv_source_rounding *rounding, tv_graph **source) {
  if (!is_worth_a_trial(rounding, *source)) {
    return TV_OK;
  }
  trial work = {.rounding = rounding};
  tv_graph *edited = NULL;
  tv_graph *rounded = NULL;
  tv_status status = tv_visit_weights(*source, guess, &work);
  status = status ? status : try_out(&work, *source);
  status = status ? status : tv_graph_clone(*source, &edited);
  status = status ? status : tv_visit_weights(edited, round_weight, &work);
  // A graph holds every constant that it ever had, but its clone does not.
  status = status ? status : tv_graph_clone(edited, &rounded);
  tv_graph_release(edited);
  for (size_t index = 0; index < work.guesses.count; index++) {
    tv_constant_release(work.guesses.items[index]);
  }
  tv_map_free(&work.readings);
  tv_region_free(&work.region);
  TV_TRY(status);
  tv_graph_release(*source);
  *source = rounded;
  return TV_OK;
}
