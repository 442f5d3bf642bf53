#include "plan/schedule.h"

#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

// More nodes without a kernel than this are counted, not listed.
#define MAX_LISTED 10

typedef struct entry {
  const tv_node *node;
  int wave;
  int position;
  const tv_backend *backend;
  const tv_kernel *kernel;
} entry;

// The first wave after all that the node waits for.
static int earliest_wave(const tv_node *node, const int *wave_of) {
  int64_t wave = 0;
  for (int input = 0; input < node->input_count + node->capture_count; input++) {
    const tv_value *value = node->inputs[input].value;
    if (value && value->producer) {
      wave = tv_max(wave, wave_of[value->producer->id] + 1);
    }
  }
  for (size_t index = 0; index < node->control_inputs.count; index++) {
    wave = tv_max(wave, wave_of[node->control_inputs.items[index]->id] + 1);
  }
  return (int)wave;
}

static int compare_entries(const void *left, const void *right) {
  const entry *a = left;
  const entry *b = right;
  return a->wave != b->wave ? a->wave - b->wave : a->position - b->position;
}

static int list_nodes(const tv_graph *graph, const tv_schedule_options *options, int *wave_of,
                      entry *entries) {
  int count = 0;
  TV_FOR_EACH_NODE (node, graph) {
    wave_of[node->id] = options->parallel ? earliest_wave(node, wave_of) : count;
    entries[count] = (entry){.node = node, .wave = wave_of[node->id], .position = count};
    entries[count].kernel = options->find_kernel(node, &entries[count].backend);
    count++;
  }
  qsort(entries, (size_t)count, sizeof(entry), compare_entries);
  return count;
}

static tv_status check_kernels(const entry *entries, int count) {
  tv_text list = {0};
  int missing = 0;
  for (int index = 0; index < count; index++) {
    const tv_node *node = entries[index].node;
    if (entries[index].kernel || ++missing > MAX_LISTED) {
      continue;
    }
    const tv_value *first = tv_node_input(node, 0);
    tv_text_append(&list, "%snode '%s' (%s)", missing > 1 ? ", " : "", node->name, node->op->name);
    if (first) {
      tv_text_append(&list, " on %s", tv_type_phrase(&first->fact.type).text);
    }
  }
  if (missing > MAX_LISTED) {
    tv_text_append(&list, " and %d more", missing - MAX_LISTED);
  }
  tv_status status = missing ? tv_fail(TV_UNSUPPORTED,
                                       "no kernel computes %s; add one with a plugin or Python's "
                                       "tolva.kernel, or cast to a type that has one",
                                       tv_text_get(&list))
                             : TV_OK;
  tv_text_free(&list);
  return status;
}

static tv_status prepare_steps(tv_schedule *schedule, const entry *entries, int count) {
  schedule->steps = TV_REGION_NEW(&schedule->region, tv_step, count);
  schedule->waves = TV_REGION_NEW(&schedule->region, int, count);
  if (!schedule->steps || !schedule->waves) {
    return tv_out_of_memory();
  }
  schedule->step_count = count;
  for (int index = 0; index < count; index++) {
    const entry *next = &entries[index];
    schedule->waves[index] = next->wave;
    TV_TRY(tv_node_context(next->node, tv_step_prepare(&schedule->steps[index], next->node, next->backend,
                                                       next->kernel, &schedule->setting)));
  }
  return TV_OK;
}

static tv_status load_constant_outputs(tv_schedule *schedule) {
  const tv_graph *graph = schedule->graph;
  schedule->constant_outputs = TV_REGION_NEW(&schedule->region, const tv_tensor *, graph->outputs.count);
  if (!schedule->constant_outputs) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    const tv_constant *constant = tv_value_constant(graph->outputs.items[index].value);
    if (constant) {
      TV_TRY(tv_weights_get(schedule->setting.weights, constant, constant->tensor.dtype,
                            &schedule->constant_outputs[index]));
    }
  }
  return TV_OK;
}

static tv_status build(tv_schedule *schedule, const tv_schedule_options *options, tv_region *passing) {
  int *wave_of = TV_REGION_NEW(passing, int, schedule->graph->node_count);
  entry *entries = TV_REGION_NEW(passing, entry, schedule->graph->node_count);
  if (!wave_of || !entries) {
    return tv_out_of_memory();
  }
  int count = list_nodes(schedule->graph, options, wave_of, entries);
  TV_TRY(check_kernels(entries, count));
  TV_TRY(prepare_steps(schedule, entries, count));
  return load_constant_outputs(schedule);
}

tv_status tv_schedule_create(tv_graph *graph, const tv_schedule_options *options,
                             tv_schedule **out_schedule) {
  tv_schedule *schedule = tv_allocate(1, sizeof *schedule);
  if (!schedule) {
    return tv_out_of_memory();
  }
  schedule->graph = tv_graph_retain(graph);
  schedule->setting = options->setting;
  schedule->setting.region = &schedule->region;
  schedule->threads = options->threads;
  tv_region passing = {0};
  tv_status status = tv_weights_lease(options->setting.weights, &schedule->setting.weights);
  status = status ? status : build(schedule, options, &passing);
  tv_region_free(&passing);
  if (status) {
    tv_schedule_destroy(schedule);
    return status;
  }
  *out_schedule = schedule;
  return TV_OK;
}

void tv_schedule_destroy(tv_schedule *schedule) {
  if (!schedule) {
    return;
  }
  for (int index = 0; index < schedule->step_count; index++) {
    tv_step_release(&schedule->steps[index]);
  }
  tv_weights_release(schedule->setting.weights);
  tv_graph_release(schedule->graph);
  tv_region_free(&schedule->region);
  tv_free(schedule);
}
