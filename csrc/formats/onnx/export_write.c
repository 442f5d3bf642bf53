// The walk that writes a ModelProto, once the graph has been made fit for it.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "formats/container/container.h"
#include "formats/onnx/export.h"
#include "tensor/encoding.h"

// The first in which nodes and values have metadata.
enum { IR_WITH_METADATA = 10 };

static void write_graph(tv_exporter *exporter, int field, const tv_graph *graph, int capture_count);

static int64_t write_attribute_value(tv_exporter *exporter, const tv_node *node,
                                     const tv_attribute *attribute) {
  tv_writer *writer = &exporter->model;
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
      tv_write_int(writer, ONNX_ATTRIBUTE_I, attribute->integer);
      return ONNX_HOLDS_INT;
    case TV_ATTRIBUTE_FLOAT:
      tv_write_float(writer, ONNX_ATTRIBUTE_F, attribute->number);
      return ONNX_HOLDS_FLOAT;
    case TV_ATTRIBUTE_STRING:
      tv_write_bytes(writer, ONNX_ATTRIBUTE_S, attribute->text, (size_t)attribute->count);
      return ONNX_HOLDS_STRING;
    case TV_ATTRIBUTE_TENSOR:
      tv_export_tensor(exporter, ONNX_ATTRIBUTE_T, "", attribute->tensor, TV_AXES_ND);
      return ONNX_HOLDS_TENSOR;
    case TV_ATTRIBUTE_GRAPH:
      write_graph(exporter, ONNX_ATTRIBUTE_G, attribute->graph, node->capture_count);
      return ONNX_HOLDS_GRAPH;
    case TV_ATTRIBUTE_TYPE:
      tv_export_type(writer, ONNX_ATTRIBUTE_TP, attribute->value_type);
      return ONNX_HOLDS_TYPE_PROTO;
    case TV_ATTRIBUTE_INTS:
      for (int64_t index = 0; index < attribute->count; index++) {
        tv_write_int(writer, ONNX_ATTRIBUTE_INTS, attribute->integers[index]);
      }
      return ONNX_HOLDS_INTS;
    case TV_ATTRIBUTE_FLOATS:
      for (int64_t index = 0; index < attribute->count; index++) {
        tv_write_float(writer, ONNX_ATTRIBUTE_FLOATS, attribute->numbers[index]);
      }
      return ONNX_HOLDS_FLOATS;
    case TV_ATTRIBUTE_STRINGS:
      for (int64_t index = 0; index < attribute->count; index++) {
        const tv_string *text = attribute->strings[index];
        tv_write_bytes(writer, ONNX_ATTRIBUTE_STRINGS, text ? text->bytes : "", text ? text->length : 0);
      }
      return ONNX_HOLDS_STRINGS;
  }
  return 0;
}

static void write_attribute(tv_exporter *exporter, const tv_node *node, const tv_attribute *attribute) {
  tv_writer *writer = &exporter->model;
  size_t message = tv_write_begin(writer, ONNX_NODE_ATTRIBUTE);
  // Constant's sparse value was read as a dense one.
  bool was_sparse = tv_op_is(node->op, NULL, "Constant") && attribute->type == TV_ATTRIBUTE_TENSOR;
  tv_write_text(writer, ONNX_ATTRIBUTE_NAME, was_sparse ? "value" : attribute->name);
  int64_t type = write_attribute_value(exporter, node, attribute);
  tv_write_int(writer, ONNX_ATTRIBUTE_TYPE, type);
  tv_write_end(writer, message);
}

static const char *name_of(const tv_value *value) {
  return value ? value->name : "";
}

static void write_weights_rule(tv_exporter *exporter, tv_weights_rule rule) {
  const char *usual = exporter->container ? tv_graph_header(exporter->graph, TV_WEIGHTS_KEY) : NULL;
  const tv_phrase asked = tv_encoding_option_phrase((tv_encoding){.dtype = rule.dtype, .block = rule.block});
  if (rule.named || strcmp(asked.text, usual ? usual : "float32") != 0) {
    exporter->has_metadata = true;
    tv_export_entry(&exporter->model, ONNX_NODE_METADATA_PROPS,
                    rule.named ? TV_NAMED_WEIGHTS_KEY : TV_BLANKET_WEIGHTS_KEY, asked.text);
  }
}

static void write_node(tv_exporter *exporter, const tv_node *node, int64_t position) {
  tv_writer *writer = &exporter->model;
  size_t message = tv_write_begin(writer, ONNX_GRAPH_NODE);
  // Absent inputs at the end are left out, since an older opset may not have them; but Loop must list two.
  int input_count = node->input_count;
  while (input_count > 0 && !tv_node_input(node, input_count - 1) && !tv_node_has_subgraphs(node)) {
    input_count--;
  }
  for (int index = 0; index < input_count; index++) {
    tv_write_text(writer, ONNX_NODE_INPUT, name_of(tv_node_input(node, index)));
  }
  for (int index = 0; index < node->output_count; index++) {
    tv_write_text(writer, ONNX_NODE_OUTPUT, name_of(node->outputs[index]));
  }
  if (!exporter->container ||
      strcmp(node->name, tv_phrase_format("%s_%" PRId64, node->op->name, position).text) != 0) {
    tv_write_text(writer, ONNX_NODE_NAME, node->name);
  }
  tv_write_text(writer, ONNX_NODE_OP_TYPE, node->op->name);
  for (size_t index = 0; index < node->attributes.count; index++) {
    write_attribute(exporter, node, &node->attributes.items[index]);
  }
  if (node->op->domain) {
    tv_write_text(writer, ONNX_NODE_DOMAIN, node->op->domain);
  }
  if (exporter->container && (node->op->domain || node->opset != exporter->opsets.items[0].version)) {
    tv_write_int(writer, TV_CONTAINER_FIELD, node->opset);
  }
  // A rule would have the widened weights rounded for a second time.
  if (!exporter->widens_blocks) {
    write_weights_rule(exporter, node->weights);
  }
  if (tv_export_is_decoder(exporter, node)) {
    exporter->has_metadata = true;
    tv_export_entry(writer, ONNX_NODE_METADATA_PROPS, TV_DECODER_KEY, "1");
  }
  if (node->precision != TV_UNDEFINED &&
      (node->precision_named || node->precision != exporter->usual_precision)) {
    exporter->has_metadata = true;
    tv_export_entry(writer, ONNX_NODE_METADATA_PROPS,
                    node->precision_named ? TV_NAMED_PRECISION_KEY : TV_BLANKET_PRECISION_KEY,
                    tv_dtype_name(node->precision));
  }
  for (size_t index = 0; index < node->control_inputs.count; index++) {
    exporter->has_metadata = true;
    tv_export_entry(writer, ONNX_NODE_METADATA_PROPS,
                    tv_phrase_format(TV_CONTROL_INPUT_KEY "%zu", index).text,
                    node->control_inputs.items[index]->name);
  }
  tv_write_end(writer, message);
}

static void write_value_info(tv_exporter *exporter, int field, const char *name, const tv_type *type) {
  tv_writer *writer = &exporter->model;
  size_t message = tv_write_begin(writer, field);
  tv_write_text(writer, ONNX_VALUE_NAME, name);
  if (type->dtype != TV_UNDEFINED) {
    tv_export_type(writer, ONNX_VALUE_TYPE, type);
  }
  if (field == ONNX_GRAPH_INPUT) {
    tv_export_format(exporter, ONNX_VALUE_METADATA_PROPS, type->format);
  }
  tv_write_end(writer, message);
}

// What was inferred, filled in from what the file declared where that does not contradict it.
static tv_type output_type(const tv_graph_output *output) {
  tv_type type = output->value->fact.type;
  const tv_type *declared = output->declared;
  if (!declared ||
      (type.dtype != TV_UNDEFINED && (type.dtype != declared->dtype || type.kind != declared->kind))) {
    return type;
  }
  if (type.dtype == TV_UNDEFINED) {
    return *declared;
  }
  if (!tv_shape_has_rank(&type.shape)) {
    type.shape = declared->shape;
  }
  for (int axis = 0; type.shape.rank == declared->shape.rank && axis < type.shape.rank; axis++) {
    if (!tv_dim_is_determined(type.shape.dims[axis]) && !tv_dim_is_known(declared->shape.dims[axis])) {
      type.shape.dims[axis] = declared->shape.dims[axis];
    }
  }
  return type;
}

static const char *header_field(const tv_graph *graph, const char *key, const char *fallback) {
  const char *value = tv_graph_header(graph, key);
  return value ? value : fallback;
}

static void write_unless_empty(tv_writer *writer, int field, const char *text) {
  if (*text) {
    tv_write_text(writer, field, text);
  }
}

static void write_graph(tv_exporter *exporter, int field, const tv_graph *graph, int capture_count) {
  tv_writer *writer = &exporter->model;
  size_t message = tv_write_begin(writer, field);
  int64_t position = 0;
  TV_FOR_EACH_NODE (node, graph) {
    write_node(exporter, node, position++);
  }
  tv_write_text(writer, ONNX_GRAPH_NAME, *graph->name ? graph->name : "graph");
  for (size_t index = 0; index < graph->initializers.count; index++) {
    const tv_value *value = graph->initializers.items[index];
    if (value->constant && (value->is_input || value->use_count > 0 || value->output_count > 0)) {
      tv_export_tensor(exporter, ONNX_GRAPH_INITIALIZER, value->name, value->constant,
                       value->fact.type.format);
    }
  }
  write_unless_empty(writer, ONNX_GRAPH_DOC_STRING, header_field(graph, "graph_doc_string", ""));
  for (size_t index = 0; index + (size_t)capture_count < graph->inputs.count; index++) {
    const tv_value *input = graph->inputs.items[index];
    write_value_info(exporter, ONNX_GRAPH_INPUT, input->name, &input->fact.type);
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    const tv_graph_output *output = &graph->outputs.items[index];
    tv_type type = output_type(output);
    write_value_info(exporter, ONNX_GRAPH_OUTPUT, output->value->name, &type);
  }
  tv_write_end(writer, message);
}

// The version that came out with the opset, and so has all its dtypes.
static int ir_version(const tv_exporter *exporter) {
  static const struct {
    int first_opset;
    int version;
  } releases[] = {{28, 14}, {25, 13}, {24, 12}, {23, 11}, {21, 10}, {19, 9}, {15, 8}, {0, 7}};
  size_t index = 0;
  while (exporter->opsets.items[0].version < releases[index].first_opset) {
    index++;
  }
  return (int)tv_max(releases[index].version, exporter->has_metadata ? IR_WITH_METADATA : 0);
}

tv_status tv_export_write(tv_exporter *exporter) {
  tv_writer *writer = &exporter->model;
  const tv_graph *graph = exporter->graph;
  tv_map_free(&exporter->offsets);
  // The first pass has yet to find the metadata, but every version takes one byte.
  tv_write_int(writer, ONNX_MODEL_IR_VERSION, ir_version(exporter));
  write_unless_empty(writer, ONNX_MODEL_PRODUCER_NAME, header_field(graph, "producer_name", "tolva"));
  write_unless_empty(writer, ONNX_MODEL_PRODUCER_VERSION, header_field(graph, "producer_version", ""));
  write_unless_empty(writer, ONNX_MODEL_DOMAIN, header_field(graph, "domain", ""));
  tv_write_int(writer, ONNX_MODEL_MODEL_VERSION,
               strtoll(header_field(graph, "model_version", "0"), NULL, 10));
  write_unless_empty(writer, ONNX_MODEL_DOC_STRING, header_field(graph, "doc_string", ""));
  write_graph(exporter, ONNX_MODEL_GRAPH, graph, 0);
  for (size_t index = 0; index < exporter->opsets.count; index++) {
    size_t opset = tv_write_begin(writer, ONNX_MODEL_OPSET_IMPORT);
    tv_write_text(writer, ONNX_OPSET_DOMAIN, exporter->opsets.items[index].domain);
    tv_write_int(writer, ONNX_OPSET_VERSION, exporter->opsets.items[index].version);
    tv_write_end(writer, opset);
  }
  for (size_t index = 0; index < graph->metadata.count; index++) {
    const tv_property *property = &graph->metadata.items[index];
    tv_export_entry(writer, ONNX_MODEL_METADATA_PROPS, property->key, property->value);
  }
  if (exporter->container && header_field(graph, TV_WEIGHTS_KEY, NULL)) {
    tv_export_entry(writer, TV_CONTAINER_FIELD, TV_WEIGHTS_KEY, header_field(graph, TV_WEIGHTS_KEY, NULL));
  }
  if (exporter->usual_precision != TV_UNDEFINED) {
    tv_export_entry(writer, TV_CONTAINER_FIELD, TV_USUAL_PRECISION_KEY,
                    tv_dtype_name(exporter->usual_precision));
  }
  return tv_writer_finish(writer);
}
