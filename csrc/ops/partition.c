// A part of a graph that a delegate runs as one step.
#include "graph/infer.h"
#include "ops/registry.h"

// The body keeps the types that its values had in the graph that it was cut from.
static tv_status infer_partition(tv_infer *infer) {
  const tv_graph *body = tv_node_attribute(infer->node, "body")->graph;
  for (int output = 0; output < infer->output_count; output++) {
    infer->outputs[output].type = body->outputs.items[output].value->fact.type;
  }
  return TV_OK;
}

static const tv_op ops[] = {
    {.name = "Partition",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Has a delegate compute the body.",
     .infer = infer_partition,
     .inputs = TV_PORTS(TV_PORT("inputs", TV_ANY, 0, TV_VARIADIC | TV_OPTIONAL)),
     .outputs = TV_PORTS(TV_PORT("outputs", TV_ANY, 0, TV_VARIADIC)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("body", GRAPH)})},
};

TV_DEFINE_OPS(partition, ops);
