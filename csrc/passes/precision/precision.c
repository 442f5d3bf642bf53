#include "passes/precision/precision.h"

#include <string.h>

#include "graph/precision.h"
#include "passes/precision/hazards.h"
#include "passes/precision/retype.h"
#include "passes/rewrite/query.h"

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

static bool is_mostly_asked_for_float32(const tv_graph *graph) {
  int balance = 0;
  TV_FOR_EACH_NODE (node, graph) {
    balance += node->precision == TV_FLOAT32 ? 1 : -1;
  }
  return balance > 0;
}

// An int8 node computes in float32 around its product. A file of other types has two groups that do so, and
// it joins the one that its neighbours are likely to have.
void tv_group_by_precision(tv_graph *graph) {
  const int float32_group = floats_in(graph) == TV_ONLY(TV_FLOAT32) ? TV_FILE_GROUP : TV_FLOAT32;
  const int int8_group = is_mostly_asked_for_float32(graph) ? float32_group : TV_FILE_GROUP;
  TV_FOR_EACH_NODE (node, graph) {
    node->group = node->precision == TV_FLOAT32 ? float32_group : (int)node->precision;
    node->group = tv_node_is_int8(node) ? int8_group : node->group;
    for (tv_source *source = node->sources; source; source = source->next) {
      source->forced = node->precision_named;
      source->sensitive = !node->precision_named && (node->op->flags & TV_OP_SENSITIVE);
    }
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        tv_group_by_precision(node->attributes.items[index].graph);
      }
    }
  }
}

tv_status tv_explain_precision(tv_node *node, tv_dtype asked, const char *why_not) {
  node->reason = tv_region_format(&node->graph->region, "%s%snot %s: %s", node->reason ? node->reason : "",
                                  node->reason ? "; " : "", tv_dtype_name(asked), why_not);
  return node->reason ? TV_OK : tv_out_of_memory();
}

typedef struct converter {
  tv_retyping retyping;
  tv_hazards hazards;
} converter;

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
  return input < node->input_count && tv_value_is_float(node->inputs[input].value) &&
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
  bool forced = false;
  for (const tv_source *source = node->sources; source; source = source->next) {
    if (source->sensitive) {
      return false;
    }
    forced |= source->forced;
  }
  return forced;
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

static tv_status find_unfit_input(converter *work, const tv_node *node, tv_dtype dtype,
                                  const char **out_reason) {
  bool overflows = false;
  for (int input = 0; dtype != TV_FLOAT32 && !overflows && input < node->input_count; input++) {
    TV_TRY(is_tied(node, input) ? tv_hazards_check_constant(&work->hazards, node, input, dtype, &overflows)
                                : TV_OK);
  }
  *out_reason = overflows ? "it has a huge constant, which the type cannot hold" : NULL;
  return TV_OK;
}

// The dtype to convert the node to, or TV_UNDEFINED.
static tv_status decide(converter *work, tv_node *node, tv_dtype *out_dtype) {
  const tv_value *result = tv_node_output(node, 0);
  const bool is_asked = node->group > 0 && tv_value_is_float(result) && !tv_node_is_added_cast(node);
  const tv_dtype asked = is_asked ? (tv_dtype)node->group : TV_UNDEFINED;
  const bool changes = asked != TV_UNDEFINED && asked != tv_value_dtype(result);
  const bool cautious = changes && asked != TV_FLOAT32 && !is_insisted_on(node);
  const char *hazard = NULL;
  TV_TRY(tv_hazards_visit(&work->hazards, node, cautious ? asked : TV_UNDEFINED, &hazard));
  const char *reason = changes ? find_obstacle(work, node, asked) : NULL;
  TV_TRY(changes && !reason ? find_unfit_input(work, node, asked, &reason) : TV_OK);
  if (!reason && cautious) {
    reason = !hazard && moves_other_floats(node, asked) ? "it only moves data of another type" : hazard;
  }
  *out_dtype = changes && !reason ? asked : TV_UNDEFINED;
  return reason ? tv_explain_precision(node, asked, reason) : TV_OK;
}

static tv_status convert_node(converter *work, tv_node *node) {
  tv_dtype dtype = TV_UNDEFINED;
  TV_TRY(decide(work, node, &dtype));
  node->group = (int)dtype;
  const bool reads_sizes = tv_node_is(node, "Shape") || tv_node_is(node, "Size");
  for (int input = 0; !reads_sizes && input < node->input_count + node->capture_count; input++) {
    const tv_value *value = node->inputs[input].value;
    if (tv_value_is_float(value)) {
      const bool converts = dtype != TV_UNDEFINED && is_tied(node, input);
      TV_TRY(tv_retyping_provide(&work->retyping, node, input,
                                 converts ? dtype : tv_retyping_declared(&work->retyping, value)));
    }
  }
  return dtype != TV_UNDEFINED ? tv_retyping_infer(&work->retyping, node) : TV_OK;
}

static tv_status convert_graph(converter *work, tv_graph *graph) {
  TV_TRY(tv_hazards_begin(graph, &work->hazards));
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(convert_node(work, node));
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
  converter work = {0};
  tv_status status = tv_retyping_begin(graph, false, &work.retyping);
  status = status ? status : convert_graph(&work, graph);
  tv_hazards_end(&work.hazards);
  return tv_retyping_end(&work.retyping, status);
}
