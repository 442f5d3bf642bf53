// ONNX joins nodes by name, and lets no name hide another. Our graphs promise neither.
#include <string.h>

#include "base/map.h"
#include "formats/onnx/export.h"
#include "ops/registry.h"

static tv_status add_identity(tv_graph *graph, tv_graph_output *output) {
  tv_node_spec spec = {.name = output->name, .opset = TV_NEWEST_OPSET, .input_count = 1, .output_count = 1};
  spec.op = tv_registry_find(NULL, "Identity", spec.opset);
  tv_value *copy = NULL;
  tv_node *node = NULL;
  TV_TRY(tv_graph_add_value(graph, output->name, &copy));
  TV_TRY(tv_graph_add_node(graph, &spec, &node));
  node->sources = NULL;
  tv_node_set_input(node, 0, output->value);
  tv_node_set_output(node, 0, copy);
  output->value->output_count--;
  output->value = copy;
  copy->output_count = 1;
  return TV_OK;
}

tv_status tv_export_separate_outputs(const tv_exporter *exporter, tv_graph *graph) {
  for (size_t index = 0; index < graph->outputs.count; index++) {
    tv_graph_output *output = &graph->outputs.items[index];
    const tv_value *value = output->value;
    bool named_so = graph == exporter->graph && strcmp(value->name, output->name) == 0;
    if (!named_so && (!value->producer || value->output_count > 1)) {
      TV_TRY(add_identity(graph, output));
    }
  }
  return TV_OK;
}

typedef struct namer {
  tv_region *region;
  tv_map owners;  // Name to the value or node that has it.
  int renamed;
} namer;

static tv_status claim(namer *namer, void *owner, const char **name) {
  const char *wanted = *name;
  for (void *holder = tv_map_get_name(&namer->owners, *name); !**name || (holder && holder != owner);
       holder = tv_map_get_name(&namer->owners, *name)) {
    const char *other = tv_region_format(namer->region, "%s_%d", wanted, ++namer->renamed);
    if (!other) {
      return tv_out_of_memory();
    }
    *name = other;
  }
  return tv_map_put_name(&namer->owners, *name, owner);
}

// The model's users know its inputs and outputs by name, so these cannot give way.
static tv_status claim_exactly(namer *namer, tv_value *value, const char *name) {
  const tv_value *holder = tv_map_get_name(&namer->owners, name);
  if (holder && holder != value) {
    return tv_fail(TV_MODEL_ERROR, "two of the graph's inputs and outputs are different tensors named '%s'",
                   name);
  }
  value->name = name;
  return claim(namer, value, &value->name);
}

static tv_status name_interface(namer *namer, const tv_graph *graph) {
  for (size_t index = 0; index < graph->inputs.count; index++) {
    TV_TRY(claim_exactly(namer, graph->inputs.items[index], graph->inputs.items[index]->name));
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    TV_TRY(claim_exactly(namer, graph->outputs.items[index].value, graph->outputs.items[index].name));
  }
  return TV_OK;
}

static tv_status name_body_inputs(namer *namer, const tv_node *node, const tv_graph *body) {
  size_t own = body->inputs.count - (size_t)node->capture_count;
  for (size_t index = 0; index < body->inputs.count; index++) {
    tv_value *input = body->inputs.items[index];
    if (index < own) {
      TV_TRY(claim(namer, input, &input->name));
    } else {
      input->name = node->inputs[(size_t)node->input_count + index - own].value->name;
    }
  }
  return TV_OK;
}

static tv_status name_values(namer *namer, const tv_graph *graph) {
  for (size_t index = 0; index < graph->initializers.count; index++) {
    tv_value *value = graph->initializers.items[index];
    if (tv_value_constant(value) && (value->use_count > 0 || value->output_count > 0)) {
      TV_TRY(claim(namer, value, &value->name));
    }
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (int index = 0; index < node->output_count; index++) {
      if (node->outputs[index]) {
        TV_TRY(claim(namer, node->outputs[index], &node->outputs[index]->name));
      }
    }
  }
  TV_FOR_EACH_NODE (node, graph) {
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        TV_TRY(name_body_inputs(namer, node, node->attributes.items[index].graph));
      }
    }
  }
  return TV_OK;
}

// A node that export has added has no sources, and chooses last.
static tv_status name_nodes(tv_graph *graph, bool added, namer *namer) {
  TV_FOR_EACH_NODE (node, graph) {
    if ((node->sources == NULL) == added) {
      TV_TRY(claim(namer, node, &node->name));
    }
  }
  return TV_OK;
}

tv_status tv_export_settle_names(const tv_exporter *exporter) {
  namer values = {.region = &exporter->graph->region};
  tv_status status = name_interface(&values, exporter->graph);
  for (size_t index = 0; !status && index < exporter->graphs.count; index++) {
    tv_graph *graph = exporter->graphs.items[index];
    namer nodes = {.region = &graph->region};
    status = name_values(&values, graph);
    status = status ? status : name_nodes(graph, false, &nodes);
    status = status ? status : name_nodes(graph, true, &nodes);
    tv_map_free(&nodes.owners);
  }
  tv_map_free(&values.owners);
  return status;
}
