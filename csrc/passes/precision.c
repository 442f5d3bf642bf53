#include "passes/precision.h"

#include <string.h>

#include "base/memory.h"
#include "graph/infer.h"
#include "ops/registry.h"
#include "passes/fold.h"
#include "passes/precision_hazards.h"
#include "passes/query.h"

static tv_dtypes floats_in(const tv_graph *graph) {
  tv_dtypes found = 0;
  for (size_t index = 0; index < graph->inputs.count; index++) {
    found |= TV_ONLY(tv_value_dtype(graph->inputs.items[index]));
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (int input = 0; input < node->input_count; input++) {
      found |= tv_value_constant(node->inputs[input].value)
                   ? TV_ONLY(tv_value_dtype(node->inputs[input].value))
                   : 0;
    }
    const int64_t target = tv_op_is(node->op, NULL, "Cast") ? tv_node_int(node, "to") : 0;
    found |= tv_dtype_is_valid(target) ? TV_ONLY(target) : 0;
  }
  return found & TV_FLOATS;
}

void tv_group_by_precision(tv_graph *graph) {
  const tv_dtypes present = floats_in(graph);
  TV_FOR_EACH_NODE (node, graph) {
    node->group = present == TV_ONLY(node->precision) ? TV_FILE_GROUP : (int)node->precision;
    for (tv_source *source = node->sources; source; source = source->next) {
      source->insists = node->precision_named;
      source->objects = !node->precision_named && (node->op->flags & TV_OP_SENSITIVE);
    }
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        tv_group_by_precision(node->attributes.items[index].graph);
      }
    }
  }
}

// What has become of a value of the graph as it was.
typedef struct fate {
  tv_dtype declared;
  struct converted {
    tv_value *value;
    struct converted *next;
  } *casts;
} fate;

typedef struct converter {
  tv_graph *graph;
  tv_region region;
  fate *fates;
  tv_hazards hazards;
} converter;

static tv_status add_cast(tv_graph *graph, tv_value *value, tv_dtype dtype, tv_node *before,
                          tv_value **out_cast) {
  const tv_node_spec spec = {
      .name = tv_region_format(&graph->region, "%s/to_%s", value->name, tv_dtype_name(dtype)),
      .op = tv_registry_find(NULL, "Cast", TV_NEWEST_OPSET),
      .opset = TV_NEWEST_OPSET,
      .input_count = 1,
      .output_count = 1,
      .before = before};
  tv_node *cast = NULL;
  TV_TRY(spec.name ? tv_graph_add_value(graph, spec.name, out_cast) : tv_out_of_memory());
  TV_TRY(tv_graph_add_node(graph, &spec, &cast));
  cast->group = TV_BORDER_GROUP;
  cast->sources = NULL;
  tv_node_set_input(cast, 0, value);
  tv_node_set_output(cast, 0, *out_cast);
  TV_TRY(
      tv_node_set_attribute(cast, &(tv_attribute){.name = "to", .type = TV_ATTRIBUTE_INT, .integer = dtype}));
  TV_TRY(tv_node_infer(cast));
  size_t allowance = SIZE_MAX;
  return tv_fold(cast, &allowance);
}

// The value in that dtype, cast at most once. `before` may be NULL, for the end of the graph.
static tv_status provide(converter *work, tv_value *value, tv_dtype dtype, tv_node *before,
                         tv_value **out_value) {
  *out_value = value;
  for (struct converted *cast = work->fates[value->id].casts; cast; cast = cast->next) {
    *out_value = tv_value_dtype(cast->value) == dtype ? cast->value : *out_value;
  }
  if (tv_value_dtype(*out_value) == dtype) {
    return TV_OK;
  }
  struct converted *cast = TV_REGION_NEW(&work->region, struct converted, 1);
  TV_TRY(cast ? add_cast(work->graph, value, dtype, before, out_value) : tv_out_of_memory());
  *cast = (struct converted){*out_value, work->fates[value->id].casts};
  work->fates[value->id].casts = cast;
  return TV_OK;
}

static bool is_float(const tv_value *value) {
  return value && value->fact.type.kind == TV_TENSOR && !value->fact.type.optional &&
         tv_dtypes_have(TV_FLOATS, tv_value_dtype(value));
}

// ONNX lets these inputs differ in type from the result, though they are the data that the node works on.
static bool is_untied_data(const tv_node *node, int input) {
  const char *port = tv_op_input(node->op, input)->name;
  if (tv_op_is(node->op, NULL, "Attention")) {
    return strcmp(port, "V") == 0 || strcmp(port, "past_value") == 0;
  }
  return tv_op_is(node->op, NULL, "RMSNormalization");
}

// Whether the input changes its type with the node's result.
static bool is_tied(const tv_node *node, int input) {
  return input < node->input_count && is_float(node->inputs[input].value) &&
         (tv_op_input(node->op, input)->group == node->op->outputs[0].group || is_untied_data(node, input));
}

static const char *find_obstacle(const converter *work, const tv_node *node, tv_dtype dtype) {
  if (tv_hazards_is_shape_arithmetic(&work->hazards, node)) {
    return "it computes from sizes alone";
  }
  if (tv_node_has_subgraphs(node)) {
    return "the nodes in its bodies have precisions of their own";
  }
  if (strstr(node->op->name, "uantize")) {
    return "quantisation keeps its types";
  }
  bool has_tied_input = false;
  bool allowed = tv_dtypes_have(node->op->outputs[0].dtypes, dtype);
  for (int input = 0; input < node->input_count; input++) {
    has_tied_input |= is_tied(node, input);
    allowed &= !is_tied(node, input) || tv_dtypes_have(tv_op_input(node->op, input)->dtypes, dtype);
  }
  if (!has_tied_input) {
    return "no input decides the type of its result";
  }
  return allowed ? NULL : "the operator does not take that type";
}

// Naming one node of a fused step does not narrow a sensitive one that went into it unnamed.
static bool is_insisted_on(const tv_node *node) {
  bool insists = false;
  for (const tv_source *source = node->sources; source; source = source->next) {
    if (source->objects) {
      return false;
    }
    insists |= source->insists;
  }
  return insists;
}

// Converting would only add copies: of a cache that passes through the graph, say.
static bool moves_other_floats(const tv_node *node, tv_dtype dtype) {
  for (int input = 0; input < node->input_count; input++) {
    const tv_value *value = node->inputs[input].value;
    if (is_tied(node, input) && !tv_value_constant(value) && tv_value_dtype(value) != dtype) {
      return tv_node_only_moves(node);
    }
  }
  return false;
}

// The dtype to convert the node to, or TV_UNDEFINED.
static tv_status decide(converter *work, tv_node *node, tv_dtype *out_dtype) {
  const tv_value *result = tv_node_output(node, 0);
  const tv_dtype asked = node->group > 0 && is_float(result) ? (tv_dtype)node->group : TV_UNDEFINED;
  const bool changes = asked != TV_UNDEFINED && asked != tv_value_dtype(result);
  const bool cautious = changes && asked != TV_FLOAT32 && !is_insisted_on(node);
  const char *hazard = NULL;
  TV_TRY(tv_hazards_visit(&work->hazards, node, cautious ? asked : TV_UNDEFINED, &hazard));
  const char *reason = changes ? find_obstacle(work, node, asked) : NULL;
  if (!reason && cautious) {
    reason = !hazard && moves_other_floats(node, asked) ? "it only moves data of another type" : hazard;
  }
  *out_dtype = changes && !reason ? asked : TV_UNDEFINED;
  if (reason) {
    node->reason = tv_region_format(&work->graph->region, "%s%snot %s: %s", node->reason ? node->reason : "",
                                    node->reason ? "; " : "", tv_dtype_name(asked), reason);
  }
  return reason && !node->reason ? tv_out_of_memory() : TV_OK;
}

// Only types change. Later nodes know the sizes that were inferred before.
static tv_status infer_types(tv_node *node, tv_region *region) {
  tv_shape *shapes = TV_REGION_NEW(region, tv_shape, node->output_count);
  if (!shapes) {
    return tv_out_of_memory();
  }
  for (int output = 0; output < node->output_count; output++) {
    shapes[output] = node->outputs[output] ? *tv_value_shape(node->outputs[output]) : (tv_shape){0};
  }
  TV_TRY(tv_node_infer(node));
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output]) {
      node->outputs[output]->fact.type.shape = shapes[output];
    }
  }
  return TV_OK;
}

static tv_status convert_node(converter *work, tv_node *node) {
  tv_dtype dtype = TV_UNDEFINED;
  TV_TRY(decide(work, node, &dtype));
  node->group = (int)dtype;
  const bool reads_sizes = tv_node_is(node, "Shape") || tv_node_is(node, "Size");
  for (int input = 0; !reads_sizes && input < node->input_count + node->capture_count; input++) {
    tv_value *value = node->inputs[input].value;
    if (is_float(value)) {
      const bool converts = dtype != TV_UNDEFINED && is_tied(node, input);
      TV_TRY(provide(work, value, converts ? dtype : work->fates[value->id].declared, node, &value));
      tv_node_set_input(node, input, value);
    }
  }
  return dtype != TV_UNDEFINED ? infer_types(node, &work->region) : TV_OK;
}

static tv_status convert_graph(converter *work) {
  tv_graph *graph = work->graph;
  TV_FOR_EACH_NODE (node, graph) {
    for (int input = 0; input < node->input_count + node->capture_count; input++) {
      const tv_value *value = node->inputs[input].value;
      if (value) {
        work->fates[value->id].declared = tv_value_dtype(value);
      }
    }
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    const tv_value *value = graph->outputs.items[index].value;
    work->fates[value->id].declared = tv_value_dtype(value);
  }
  TV_TRY(tv_hazards_begin(graph, &work->hazards));
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(convert_node(work, node));
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    tv_value **output = &graph->outputs.items[index].value;
    tv_value *restored = NULL;
    TV_TRY(provide(work, *output, work->fates[(*output)->id].declared, NULL, &restored));
    (*output)->output_count--;
    restored->output_count++;
    *output = restored;
  }
  return TV_OK;
}

tv_status tv_convert_precision(tv_graph *graph) {
  bool asked = false;
  TV_FOR_EACH_NODE (node, graph) {
    asked |= node->group != TV_FILE_GROUP;
  }
  if (!asked) {
    return TV_OK;
  }
  converter work = {.graph = graph};
  work.fates = TV_REGION_NEW(&work.region, fate, graph->value_count);
  tv_status status = work.fates ? convert_graph(&work) : tv_out_of_memory();
  tv_hazards_end(&work.hazards);
  tv_region_free(&work.region);
  return status;
}
