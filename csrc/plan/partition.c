// Cuts the delegates' nodes out of a graph.
//
// Each node gets a stage: the least number, among those that belong to its owner, that is not below any of
// its predecessors'. Stages belong to the owners in rotation. So no edge leads back to an earlier stage, and
// making one node of all that share a stage cannot close a cycle.
#include <stdlib.h>

#include "graph/infer.h"
#include "graph/precision.h"
#include "ops/registry.h"
#include "passes/clean/clean.h"
#include "passes/rewrite/fold.h"
#include "passes/rewrite/query.h"
#include "plan/placement.h"

typedef struct member {
  tv_node *node;
  int stage;
  int position;
} member;

typedef struct cutter {
  tv_graph *graph;
  const tv_devices *devices;
  tv_region region;
  int *owners;       // By node id: the index of a delegate among the devices, or else their count.
  int *stages;       // By node id.
  tv_value **twins;  // By value id: what stands for it in the body under construction.
  const tv_graph **twin_bodies;
  TV_ARRAY(tv_value *) inputs;
  TV_ARRAY(tv_value *) outputs;
} cutter;

// Delegates get weights as constants, whichever way the file spells them.
static tv_status fold_weights(tv_graph *graph) {
  size_t allowance = TV_FOLD_GROWTH_BYTES;
  tv_remove_unused(graph);
  TV_FOR_EACH_NODE (node, graph) {
    bool constant = !tv_node_is(node, "DequantizeLinear");
    for (int input = 0; input < node->input_count; input++) {
      constant &= node->inputs[input].value == NULL || tv_value_constant(node->inputs[input].value) != NULL;
    }
    TV_TRY(constant ? tv_fold(node, &allowance) : TV_OK);
  }
  return TV_OK;
}

static bool is_tensor(const tv_value *value) {
  return value == NULL || (value->fact.type.kind == TV_TENSOR && !value->fact.type.optional);
}

// Control edges, bodies and sequences are the engine's own business.
static bool can_be_delegated(const tv_node *node) {
  bool possible = tv_node_is_plain(node) && !tv_node_has_subgraphs(node);
  for (int index = 0; index < node->input_count; index++) {
    possible &= is_tensor(node->inputs[index].value);
  }
  for (int index = 0; index < node->output_count; index++) {
    possible &= is_tensor(node->outputs[index]);
  }
  return possible;
}

// From the last device to the first, so that the earliest that wants a node has the last word.
static tv_status choose_owners(cutter *work) {
  const int host = work->devices->count;
  TV_FOR_EACH_NODE (node, work->graph) {
    work->owners[node->id] = host;
  }
  for (int index = host - 1; index >= 0; index--) {
    const tv_device *device = &work->devices->items[index];
    bool *taken = TV_REGION_NEW(&work->region, bool, work->graph->node_count);
    if (taken == NULL) {
      return tv_out_of_memory();
    }
    TV_TRY(device->delegate != NULL
               ? device->delegate->functions->choose(device->delegate, work->graph, taken)
               : TV_OK);
    TV_FOR_EACH_NODE (node, work->graph) {
      if (device->delegate != NULL ? taken[node->id] && can_be_delegated(node)
                                   : device->backend->find_kernel(device->backend, node) != NULL) {
        work->owners[node->id] = device->delegate != NULL ? index : host;
      }
    }
  }
  return TV_OK;
}

static size_t assign_stages(const cutter *work, member *members) {
  const int period = work->devices->count + 1;
  size_t count = 0;
  TV_FOR_EACH_NODE (node, work->graph) {
    int stage = 0;
    for (size_t edge = 0; edge < tv_node_edge_count(node); edge++) {
      const tv_node *earlier = tv_node_predecessor(node, edge);
      stage = earlier != NULL && work->stages[earlier->id] > stage ? work->stages[earlier->id] : stage;
    }
    const int owner = work->owners[node->id];
    // The host goes first, so that what it does with the graph's inputs splits nothing.
    stage += ((owner + 1) % period - stage % period + period) % period;
    work->stages[node->id] = stage;
    if (owner != work->devices->count) {
      members[count] = (member){node, stage, (int)count};
      count++;
    }
  }
  return count;
}

static int compare_members(const void *left, const void *right) {
  const member *a = left;
  const member *b = right;
  return a->stage != b->stage ? a->stage - b->stage : a->position - b->position;
}

static tv_status add_twin(const cutter *work, tv_graph *body, const tv_value *value) {
  TV_TRY(tv_graph_add_value(body, value->name, &work->twins[value->id]));
  work->twins[value->id]->fact.type = value->fact.type;
  work->twin_bodies[value->id] = body;
  return TV_OK;
}

static tv_status import_value(cutter *work, tv_graph *body, tv_value *value) {
  if (work->twin_bodies[value->id] == body) {
    return TV_OK;
  }
  TV_TRY(add_twin(work, body, value));
  if (tv_value_constant(value) != NULL) {
    return tv_graph_set_constant(body, work->twins[value->id], value->constant);
  }
  TV_TRY(TV_ARRAY_PUSH_IN(&work->region, &work->inputs, value));
  return tv_graph_add_input(body, work->twins[value->id]);
}

static bool leaves_stage(const cutter *work, const tv_value *value, int stage) {
  for (const tv_use *use = value->uses; use != NULL; use = use->next) {
    if (work->stages[use->node->id] != stage) {
      return true;
    }
  }
  return value->output_count > 0;
}

static tv_status copy_member(cutter *work, tv_graph *body, const member *original) {
  const tv_node *node = original->node;
  const tv_node_spec spec = {node->name, node->op,           node->opset, node->input_count,
                             0,          node->output_count, NULL};
  tv_node *copy = NULL;
  TV_TRY(tv_graph_add_node(body, &spec, &copy));
  TV_TRY(tv_node_copy_attributes(copy, node));
  for (int index = 0; index < node->input_count; index++) {
    tv_value *value = node->inputs[index].value;
    if (value != NULL) {
      TV_TRY(import_value(work, body, value));
      tv_node_set_input(copy, index, work->twins[value->id]);
    }
  }
  for (int index = 0; index < node->output_count; index++) {
    tv_value *value = node->outputs[index];
    if (value == NULL) {
      continue;
    }
    TV_TRY(add_twin(work, body, value));
    tv_node_set_output(copy, index, work->twins[value->id]);
    if (leaves_stage(work, value, original->stage)) {
      TV_TRY(TV_ARRAY_PUSH_IN(&work->region, &work->outputs, value));
      TV_TRY(tv_graph_add_output(body, value->name, work->twins[value->id]));
    }
  }
  return TV_OK;
}

static tv_status replace_members(cutter *work, tv_graph *body, const member *members, size_t count) {
  const int owner = work->owners[members[0].node->id];
  work->inputs.count = 0;
  work->outputs.count = 0;
  for (size_t index = 0; index < count; index++) {
    TV_TRY(copy_member(work, body, &members[index]));
  }
  const tv_node_spec spec = {.name = members[0].node->name,
                             .op = tv_registry_find(TV_DOMAIN, "Partition", 1),
                             .opset = 1,
                             .input_count = (int)work->inputs.count,
                             .output_count = (int)work->outputs.count,
                             .before = members[0].node};
  tv_node *partition = NULL;
  TV_TRY(tv_graph_add_node(work->graph, &spec, &partition));
  TV_TRY(tv_node_set_attribute(partition,
                               &(tv_attribute){.name = "body", .type = TV_ATTRIBUTE_GRAPH, .graph = body}));
  partition->device = work->devices->items[owner].backend;
  partition->fallback = owner > 0 ? "no earlier device takes these nodes" : NULL;
  partition->sealed = true;
  partition->sources = NULL;
  for (size_t index = 0; index < count; index++) {
    if (members[index].node->group > 0 || tv_node_is_int8(members[index].node)) {
      partition->reason = "not the asked precision: a delegate gets its nodes in the file's types";
    }
    tv_node_take_sources(partition, members[index].node);
    tv_graph_remove_node(work->graph, members[index].node);
  }
  for (int index = 0; index < spec.input_count; index++) {
    tv_node_set_input(partition, index, work->inputs.items[index]);
  }
  for (int index = 0; index < spec.output_count; index++) {
    tv_node_set_output(partition, index, work->outputs.items[index]);
  }
  return TV_OK;
}

static tv_status cut(cutter *work) {
  tv_graph *graph = work->graph;
  member *members = TV_REGION_NEW(&work->region, member, graph->node_count);
  work->owners = TV_REGION_NEW(&work->region, int, graph->node_count);
  work->stages = TV_REGION_NEW(&work->region, int, graph->node_count);
  work->twins = TV_REGION_NEW(&work->region, tv_value *, graph->value_count);
  work->twin_bodies = TV_REGION_NEW(&work->region, const tv_graph *, graph->value_count);
  if (!members || !work->owners || !work->stages || !work->twins || !work->twin_bodies) {
    return tv_out_of_memory();
  }
  TV_TRY(choose_owners(work));
  const size_t count = assign_stages(work, members);
  qsort(members, count, sizeof *members, compare_members);
  // In order of stage, so that the users of a partition's results are all still the original nodes.
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && members[end].stage == members[first].stage) {
      end++;
    }
    tv_graph *body = NULL;
    TV_TRY(tv_graph_create(members[first].node->name, graph->dims, &body));
    tv_status status = replace_members(work, body, members + first, end - first);
    tv_graph_release(body);
    TV_TRY(status);
  }
  return tv_graph_sort(graph);
}

tv_status tv_place_partitions(tv_graph *graph, const tv_devices *devices) {
  bool has_delegate = false;
  for (int index = 0; index < devices->count; index++) {
    has_delegate |= devices->items[index].delegate != NULL;
  }
  if (!has_delegate) {
    return TV_OK;
  }
  TV_TRY(tv_graph_infer(graph));
  TV_TRY(fold_weights(graph));
  cutter work = {.graph = graph, .devices = devices};
  tv_status status = cut(&work);
  tv_region_free(&work.region);
  return status;
}
