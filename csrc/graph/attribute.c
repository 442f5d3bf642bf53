// Storing and reading a node's attributes.
#include <string.h>

#include "graph/graph.h"

const char *tv_attribute_type_name(tv_attribute_type type) {
  static const char *const NAMES[] = {
      [TV_ATTRIBUTE_INT] = "an integer",
      [TV_ATTRIBUTE_FLOAT] = "a float",
      [TV_ATTRIBUTE_STRING] = "a string",
      [TV_ATTRIBUTE_TENSOR] = "a tensor",
      [TV_ATTRIBUTE_GRAPH] = "a graph",
      [TV_ATTRIBUTE_TYPE] = "a type",
      [TV_ATTRIBUTE_INTS] = "a list of integers",
      [TV_ATTRIBUTE_FLOATS] = "a list of floats",
      [TV_ATTRIBUTE_STRINGS] = "a list of strings",
  };
  return NAMES[type];
}

static const void *copy_list(tv_region *region, const void *items, int64_t count, size_t size) {
  return count > 0 ? tv_region_copy(region, items, (size_t)count, size) : tv_region_allocate(region, 0, size);
}

static const tv_string *const *copy_strings(tv_region *region, const tv_string *const *strings,
                                            int64_t count) {
  const tv_string **copies = TV_REGION_NEW(region, const tv_string *, count);
  for (int64_t index = 0; copies != NULL && index < count; index++) {
    const tv_string *string = strings[index];
    copies[index] = tv_string_create(region, string ? string->bytes : "", string ? string->length : 0);
    if (copies[index] == NULL) {
      return NULL;
    }
  }
  return copies;
}

// Makes the attribute refer only to what `graph` owns or holds.
static tv_status adopt_contents(tv_graph *graph, tv_attribute *attribute) {
  tv_region *region = &graph->region;
  const void *copy = attribute;
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
    case TV_ATTRIBUTE_FLOAT:
      break;
    case TV_ATTRIBUTE_STRING:
      copy = attribute->text = tv_region_text(region, attribute->text, (size_t)attribute->count);
      break;
    case TV_ATTRIBUTE_TENSOR:
      TV_TRY(TV_ARRAY_PUSH_IN(region, &graph->held_constants, attribute->tensor));
      tv_constant_retain(attribute->tensor);
      break;
    case TV_ATTRIBUTE_GRAPH:
      TV_TRY(TV_ARRAY_PUSH_IN(region, &graph->held_graphs, attribute->graph));
      tv_graph_retain(attribute->graph);
      break;
    case TV_ATTRIBUTE_TYPE:
      copy = attribute->value_type = tv_graph_import_type(graph, attribute->value_type);
      break;
    case TV_ATTRIBUTE_INTS:
      copy = attribute->integers = copy_list(region, attribute->integers, attribute->count, sizeof(int64_t));
      break;
    case TV_ATTRIBUTE_FLOATS:
      copy = attribute->numbers = copy_list(region, attribute->numbers, attribute->count, sizeof(float));
      break;
    case TV_ATTRIBUTE_STRINGS:
      attribute->strings = copy_strings(region, attribute->strings, attribute->count);
      copy = (const void *)attribute->strings;
      break;
  }
  return copy != NULL ? TV_OK : tv_out_of_memory();
}

static tv_attribute *find_given(const tv_node *node, const char *name) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    if (strcmp(node->attributes.items[index].name, name) == 0) {
      return &node->attributes.items[index];
    }
  }
  return NULL;
}

tv_status tv_node_set_attribute(tv_node *node, const tv_attribute *attribute) {
  tv_attribute copy = *attribute;
  copy.name = tv_region_text(&node->graph->region, attribute->name, strlen(attribute->name));
  if (copy.name == NULL) {
    return tv_out_of_memory();
  }
  TV_TRY(adopt_contents(node->graph, &copy));
  tv_attribute *existing = find_given(node, copy.name);
  if (existing == NULL) {
    return TV_ARRAY_PUSH_IN(&node->graph->region, &node->attributes, copy);
  }
  *existing = copy;
  return TV_OK;
}

const tv_attribute *tv_node_attribute(const tv_node *node, const char *name) {
  const tv_attribute *given = find_given(node, name);
  if (given != NULL) {
    return given;
  }
  const tv_attribute_spec *spec = tv_op_attribute(node->op, name);
  return spec != NULL && spec->has_default ? &spec->value : NULL;
}

static const tv_attribute *find_typed(const tv_node *node, const char *name, tv_attribute_type type) {
  const tv_attribute *attribute = tv_node_attribute(node, name);
  return attribute != NULL && attribute->type == type ? attribute : NULL;
}

int64_t tv_node_int(const tv_node *node, const char *name) {
  const tv_attribute *attribute = find_typed(node, name, TV_ATTRIBUTE_INT);
  return attribute != NULL ? attribute->integer : 0;
}

float tv_node_float(const tv_node *node, const char *name) {
  const tv_attribute *attribute = find_typed(node, name, TV_ATTRIBUTE_FLOAT);
  return attribute != NULL ? attribute->number : 0.0F;
}

const char *tv_node_text(const tv_node *node, const char *name) {
  const tv_attribute *attribute = find_typed(node, name, TV_ATTRIBUTE_STRING);
  return attribute != NULL ? attribute->text : "";
}

bool tv_node_text_is(const tv_node *node, const char *name, const char *text) {
  return strcmp(tv_node_text(node, name), text) == 0;
}

tv_ints tv_node_ints(const tv_node *node, const char *name) {
  const tv_attribute *attribute = find_typed(node, name, TV_ATTRIBUTE_INTS);
  return attribute != NULL ? (tv_ints){attribute->integers, attribute->count} : (tv_ints){NULL, 0};
}

tv_floats tv_node_floats(const tv_node *node, const char *name) {
  const tv_attribute *attribute = find_typed(node, name, TV_ATTRIBUTE_FLOATS);
  return attribute != NULL ? (tv_floats){attribute->numbers, attribute->count} : (tv_floats){NULL, 0};
}

bool tv_node_has_subgraphs(const tv_node *node) {
  for (size_t index = 0; index < node->attributes.count; index++) {
    if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
      return true;
    }
  }
  return false;
}
