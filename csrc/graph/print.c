// A graph as text, one node to a line:
//
//   graph net(x: float32 (batch, 3)) {
//     y: float32 (batch, 3) = Softmax<axis=-1>(x)  # soft
//     return y
//   }
#include <inttypes.h>

#include "graph/graph.h"

// Longer lists, such as a tree ensemble's, are cut.
#define MAX_PRINTED_ITEMS 16
#define INDENT 2

static void print_graph(const tv_graph *graph, int indent, tv_text *text);

static const char *separator(size_t index) {
  return index > 0 ? ", " : "";
}

static void print_definition(const tv_value *value, tv_text *text) {
  tv_text_append(text, "%s", value != NULL ? value->name : "_");
  if (value != NULL && value->fact.type.dtype != TV_UNDEFINED) {
    tv_text_append(text, ": %s", tv_type_phrase(&value->fact.type).text);
  }
}

static void print_list(const tv_attribute *attribute, tv_text *text) {
  tv_text_append(text, "[");
  for (int64_t index = 0; index < attribute->count && index < MAX_PRINTED_ITEMS; index++) {
    tv_text_append(text, "%s", separator((size_t)index));
    if (attribute->type == TV_ATTRIBUTE_INTS) {
      tv_text_append(text, "%" PRId64, attribute->integers[index]);
    } else if (attribute->type == TV_ATTRIBUTE_FLOATS) {
      tv_text_append(text, "%g", (double)attribute->numbers[index]);
    } else {
      tv_text_append(text, "'%s'", attribute->strings[index]->bytes);
    }
  }
  tv_text_append(text, "%s]", attribute->count > MAX_PRINTED_ITEMS ? ", ..." : "");
}

static void print_attribute(const tv_attribute *attribute, int indent, tv_text *text) {
  tv_text_append(text, "%s=", attribute->name);
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
      tv_text_append(text, "%" PRId64, attribute->integer);
      break;
    case TV_ATTRIBUTE_FLOAT:
      tv_text_append(text, "%g", (double)attribute->number);
      break;
    case TV_ATTRIBUTE_STRING:
      tv_text_append(text, "'%s'", attribute->text);
      break;
    case TV_ATTRIBUTE_TENSOR:
      tv_text_append(text, "%s", tv_tensor_phrase(&attribute->tensor->tensor).text);
      break;
    case TV_ATTRIBUTE_GRAPH:
      print_graph(attribute->graph, indent, text);
      break;
    case TV_ATTRIBUTE_TYPE:
      tv_text_append(text, "%s", tv_type_phrase(attribute->value_type).text);
      break;
    default:
      print_list(attribute, text);
  }
}

static void print_node(const tv_node *node, int indent, tv_text *text) {
  tv_text_append(text, "%*s", indent, "");
  for (int index = 0; index < node->output_count; index++) {
    tv_text_append(text, "%s", separator((size_t)index));
    print_definition(node->outputs[index], text);
  }
  const char *domain = tv_op_domain(node->op);
  tv_text_append(text, " = %s%s%s", domain, domain[0] != '\0' ? "." : "", node->op->name);
  for (size_t index = 0; index < node->attributes.count; index++) {
    tv_text_append(text, "%s", index == 0 ? "<" : ", ");
    print_attribute(&node->attributes.items[index], indent, text);
  }
  tv_text_append(text, "%s(", node->attributes.count > 0 ? ">" : "");
  for (int index = 0; index < node->input_count + node->capture_count; index++) {
    const tv_value *value = node->inputs[index].value;
    tv_text_append(text, "%s%s%s", separator((size_t)index), index == node->input_count ? "captures " : "",
                   value != NULL ? value->name : "_");
  }
  tv_text_append(text, ")");
  for (size_t index = 0; index < node->control_inputs.count; index++) {
    tv_text_append(text, "%s%s", index == 0 ? " after " : ", ", node->control_inputs.items[index]->name);
  }
  tv_text_append(text, "  # %s\n", node->name);
}

static void print_graph(const tv_graph *graph, int indent, tv_text *text) {
  tv_text_append(text, "graph %s(", graph->name);
  for (size_t index = 0; index < graph->inputs.count; index++) {
    tv_text_append(text, "%s", separator(index));
    print_definition(graph->inputs.items[index], text);
  }
  tv_text_append(text, ") {\n");
  for (size_t index = 0; index < graph->initializers.count; index++) {
    const tv_value *value = graph->initializers.items[index];
    if (!value->is_input && value->use_count + value->output_count > 0) {
      tv_text_append(text, "%*sconst ", indent + INDENT, "");
      print_definition(value, text);
      tv_text_append(text, "\n");
    }
  }
  TV_FOR_EACH_NODE (node, graph) {
    print_node(node, indent + INDENT, text);
  }
  tv_text_append(text, "%*sreturn ", indent + INDENT, "");
  for (size_t index = 0; index < graph->outputs.count; index++) {
    tv_text_append(text, "%s%s", separator(index), graph->outputs.items[index].value->name);
  }
  tv_text_append(text, "\n%*s}", indent, "");
}

void tv_graph_print(const tv_graph *graph, tv_text *text) {
  print_graph(graph, 0, text);
  tv_text_append(text, "\n");
}
