// Converting a node to a later opset.
//
// Most changes between opsets turn an attribute into an input, and one rule covers them. The operators that
// need more have an entry in `conversions`. Whatever then does not fit the newer prototype is refused.
#include <string.h>

#include "formats/onnx/export.h"
#include "ops/registry.h"

typedef struct upgrade {
  tv_node *node;  // Already has the newer prototype.
  const tv_op *older;
} upgrade;

static void remove_attribute(tv_node *node, const char *name) {
  size_t kept = 0;
  for (size_t index = 0; index < node->attributes.count; index++) {
    if (strcmp(node->attributes.items[index].name, name) != 0) {
      node->attributes.items[kept++] = node->attributes.items[index];
    }
  }
  node->attributes.count = kept;
}

// As given, or else with the default that the older prototype had.
static const tv_attribute *old_attribute(const upgrade *upgrade, const char *name) {
  tv_node before = *upgrade->node;
  before.op = upgrade->older;
  return tv_node_attribute(&before, name);
}

static tv_status set_int(tv_node *node, const char *name, int64_t value) {
  return tv_node_set_attribute(node,
                               &(tv_attribute){.name = name, .type = TV_ATTRIBUTE_INT, .integer = value});
}

static tv_status set_text(tv_node *node, const char *name, const char *text) {
  tv_attribute attribute = {.name = name, .type = TV_ATTRIBUTE_STRING, .count = (int64_t)strlen(text)};
  attribute.text = text;
  return tv_node_set_attribute(node, &attribute);
}

static tv_status set_input(tv_node *node, int index, tv_value *value) {
  if (index >= node->input_count) {
    TV_TRY(tv_node_resize_inputs(node, index + 1, 0));
  }
  tv_node_set_input(node, index, value);
  return TV_OK;
}

static tv_status add_value(const tv_node *node, const char *role, tv_value **out_value) {
  return tv_graph_add_value(node->graph, tv_phrase_format("%s/%s", node->name, role).text, out_value);
}

// Makes a number or a list of numbers the input at `index`. A list, and TopK's count, become a vector.
static tv_status set_constant_input(tv_node *node, int index, const tv_attribute *numbers, tv_dtype dtype) {
  bool list = numbers->type == TV_ATTRIBUTE_INTS || numbers->type == TV_ATTRIBUTE_FLOATS;
  bool integers = numbers->type == TV_ATTRIBUTE_INTS || numbers->type == TV_ATTRIBUTE_INT;
  const void *items = list ? (const void *)numbers->integers : (const void *)&numbers->integer;
  int64_t count = list ? numbers->count : 1;
  tv_tensor tensor;
  TV_TRY(tv_tensor_init(&tensor, dtype, list || tv_op_is(node->op, NULL, "TopK") ? 1 : 0, &count));
  TV_TRY(tv_tensor_allocate(&tensor, NULL));
  tv_dtype_convert(count, integers ? TV_INT64 : TV_FLOAT32, items, 1, dtype, tensor.data, 1);
  tv_constant *constant = NULL;
  tv_status status = tv_constant_create(&tensor, 0, &constant);
  tv_tensor_release(&tensor);
  tv_value *value = NULL;
  status = status ? status : add_value(node, numbers->name, &value);
  status = status ? status : tv_graph_set_constant(node->graph, value, constant);
  tv_constant_release(constant);
  return status ? status : set_input(node, index, value);
}

// The input that has taken an attribute's place, or -1.
static int input_for(const tv_op *op, const char *attribute) {
  const char *name = strcmp(attribute, "k") == 0       ? "K"
                     : strcmp(attribute, "value") == 0 ? "constant_value"
                                                       : attribute;
  for (int index = 0; op->inputs && op->inputs[index].name; index++) {
    if (strcmp(op->inputs[index].name, name) == 0) {
      return index;
    }
  }
  return -1;
}

static tv_status move_attributes_to_inputs(const upgrade *upgrade) {
  tv_node *node = upgrade->node;
  for (const tv_attribute_spec *spec = upgrade->older->attributes; spec && spec->value.name; spec++) {
    const char *name = spec->value.name;
    const tv_attribute *attribute = old_attribute(upgrade, name);
    int index = input_for(node->op, name);
    if (!attribute || index < 0 || tv_op_attribute(node->op, name)) {
      continue;
    }
    const tv_port *port = &node->op->inputs[index];
    bool integers = attribute->type == TV_ATTRIBUTE_INT || attribute->type == TV_ATTRIBUTE_INTS;
    tv_dtype dtype = integers ? TV_INT64 : TV_FLOAT32;
    if (port->group && port->group == node->op->inputs[0].group) {
      dtype = tv_node_input(node, 0)->fact.type.dtype;
    }
    // An empty list meant the same as none.
    if (attribute->type != TV_ATTRIBUTE_INTS || attribute->count > 0 || !(port->flags & TV_OPTIONAL)) {
      TV_TRY(set_constant_input(node, index, attribute, dtype));
    }
    remove_attribute(node, name);
  }
  return TV_OK;
}

// Adds a node with one input so far and, unless `*output` is given, a new output.
static tv_status add_helper(const tv_node *node, const char *type, tv_node *before, tv_value *input,
                            tv_value **output) {
  tv_phrase name = tv_phrase_format("%s/%s", node->name, type);
  tv_node_spec spec = {.name = name.text, .opset = node->opset, .input_count = 1, .output_count = 1};
  spec.op = tv_registry_find(NULL, type, node->opset);
  spec.before = before;
  if (!*output) {
    TV_TRY(add_value(node, type, output));
  }
  tv_node *helper = NULL;
  TV_TRY(tv_graph_add_node(node->graph, &spec, &helper));
  helper->sources = NULL;
  tv_node_set_input(helper, 0, input);
  tv_node_set_output(helper, 0, *output);
  return TV_OK;
}

// It used to work on everything from the axis on.
static tv_status convert_softmax(const upgrade *upgrade) {
  tv_node *node = upgrade->node;
  tv_value *input = tv_node_input(node, 0);
  int64_t axis = old_attribute(upgrade, "axis")->integer;
  TV_TRY(set_int(node, "axis", -1));
  const tv_shape *shape = &input->fact.type.shape;
  if (axis == -1 || (tv_shape_has_rank(shape) && axis == shape->rank - 1)) {
    return TV_OK;
  }
  tv_value *sizes = NULL;
  tv_value *rows = NULL;
  tv_value *flat_result = NULL;
  tv_value *result = tv_node_output(node, 0);
  TV_TRY(add_helper(node, "Shape", node, input, &sizes));
  TV_TRY(add_helper(node, "Flatten", node, input, &rows));
  TV_TRY(set_int(rows->producer, "axis", axis));
  TV_TRY(add_value(node, "rows", &flat_result));
  tv_node_set_input(node, 0, rows);
  tv_node_set_output(node, 0, flat_result);
  TV_TRY(add_helper(node, "Reshape", node->next, flat_result, &result));
  if (node->opset >= 14) {
    TV_TRY(set_int(result->producer, "allowzero", 1));
  }
  return set_input(result->producer, 1, sizes);
}

// Also for Upsample, whose scales may have been an attribute.
static tv_status convert_resize(const upgrade *upgrade) {
  tv_node *node = upgrade->node;
  if (upgrade->older->inputs[1].name) {
    TV_TRY(set_input(node, 2, tv_node_input(node, 1)));
  }
  TV_TRY(
      set_constant_input(node, 1, &(tv_attribute){.name = "roi", .type = TV_ATTRIBUTE_FLOATS}, TV_FLOAT32));
  TV_TRY(set_text(node, "coordinate_transformation_mode", "asymmetric"));
  return set_text(node, "nearest_mode", "floor");
}

static tv_status convert_split(const upgrade *upgrade) {
  tv_node *node = upgrade->node;
  return tv_node_input(node, 1) ? TV_OK : set_int(node, "num_outputs", node->output_count);
}

static tv_status convert_roi_align(const upgrade *upgrade) {
  return set_text(upgrade->node, "coordinate_transformation_mode", "output_half_pixel");
}

static tv_status convert_grid_sample(const upgrade *upgrade) {
  const char *mode = old_attribute(upgrade, "mode")->text;
  return set_text(upgrade->node, "mode", strncmp(mode, "bi", 2) == 0 ? mode + 2 : mode);
}

static tv_status convert_spatial(const upgrade *upgrade) {
  const tv_attribute *spatial = old_attribute(upgrade, "spatial");
  if (spatial && spatial->integer == 1) {
    remove_attribute(upgrade->node, "spatial");
  }
  return TV_OK;
}

static tv_status refuse_other_outputs(const upgrade *upgrade) {
  tv_node *node = upgrade->node;
  for (int index = 1; index < node->output_count; index++) {
    const tv_value *output = node->outputs[index];
    if (output && (output->use_count > 0 || output->output_count > 0)) {
      return tv_fail(TV_UNSUPPORTED, "its output '%s' has another meaning there", output->name);
    }
  }
  node->output_count = 1;
  return TV_OK;
}

static const struct {
  const char *op;
  int opset;                                     // That brought the change.
  tv_status (*convert)(const upgrade *upgrade);  // NULL where nothing can.
} conversions[] = {
    {"BatchNormalization", 9, convert_spatial},
    {"BatchNormalization", 14, refuse_other_outputs},
    {"Dropout", 10, refuse_other_outputs},
    {"GridSample", 20, convert_grid_sample},
    {"GroupNormalization", 21, NULL},
    {"HammingWindow", 29, NULL},
    {"Hardmax", 13, convert_softmax},
    {"LogSoftmax", 13, convert_softmax},
    {"Resize", 11, convert_resize},
    {"RoiAlign", 16, convert_roi_align},
    {"Scan", 9, NULL},
    {"Softmax", 13, convert_softmax},
    {"Split", 18, convert_split},
};

static bool applies(size_t row, const tv_op *op, int from, int to) {
  return strcmp(conversions[row].op, op->name) == 0 && from < conversions[row].opset &&
         conversions[row].opset <= to;
}

bool tv_export_meaning_differs(const tv_op *older, const tv_op *newer) {
  for (size_t row = 0; row < TV_COUNT_OF(conversions); row++) {
    if (applies(row, newer, older->since, newer->since) && !conversions[row].convert) {
      return true;
    }
  }
  return false;
}

static const tv_op *successor(const tv_op *op, int opset) {
  if (strcmp(op->name, "Scatter") == 0 && opset >= 11) {
    return tv_registry_find(NULL, "ScatterElements", opset);
  }
  return tv_registry_find(NULL, strcmp(op->name, "Upsample") == 0 && opset >= 10 ? "Resize" : op->name,
                          opset);
}

// One prototype may span a change, as Split's does, so the opsets decide and not the prototypes.
static bool needs_conversion(const tv_node *node, int opset) {
  for (size_t row = 0; row < TV_COUNT_OF(conversions); row++) {
    if (applies(row, node->op, node->opset, opset) && conversions[row].convert) {
      return true;
    }
  }
  return false;
}

tv_status tv_export_upgrade(tv_node *node, int opset) {
  upgrade upgrade = {node, node->op};
  const tv_op *newer = successor(node->op, opset);
  if (newer ? newer->since <= node->op->since && !needs_conversion(node, opset) : node->opset >= opset) {
    return TV_OK;
  }
  if (!newer || tv_export_meaning_differs(node->op, newer)) {
    return tv_fail(TV_UNSUPPORTED,
                   newer ? "the operator has another meaning there" : "the operator was withdrawn");
  }
  const int from = node->opset;
  node->op = newer;
  node->opset = opset;
  TV_TRY(move_attributes_to_inputs(&upgrade));
  for (size_t row = 0; row < TV_COUNT_OF(conversions); row++) {
    if (applies(row, newer, from, opset) && conversions[row].convert) {
      TV_TRY(conversions[row].convert(&upgrade));
    }
  }
  return tv_status_recode(tv_node_verify(node), TV_MODEL_ERROR, TV_UNSUPPORTED);
}
