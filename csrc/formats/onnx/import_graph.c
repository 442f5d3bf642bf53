// A GraphProto: its initializers, inputs and outputs. Its value_info is not read, since exporters leave stale
// shapes there and inference finds the true ones.
#include "formats/onnx/import.h"

// About what an empty graph and its first block of memory take.
enum { GRAPH_BYTES = 8192 };

typedef struct graph_reader {
  tv_scope scope;
  tv_message message;
  tv_map initializer_names;
  bool has_defaults;  // Whether an initializer that is listed as an input can be fed.
} graph_reader;

// A sparse tensor's name is that of its values.
static tv_status parse_initializer(tv_bytes bytes, bool sparse, tv_message *out_message, tv_bytes *out_name) {
  TV_TRY(tv_message_parse(bytes, "an initializer", out_message));
  tv_message values;
  if (sparse) {
    TV_TRY(tv_message_parse(tv_message_bytes(out_message, ONNX_SPARSE_VALUES), "a sparse tensor", &values));
  }
  *out_name = tv_message_bytes(sparse ? &values : out_message, ONNX_TENSOR_NAME);
  return TV_OK;
}

static tv_status list_initializers(graph_reader *reader, int field) {
  for (tv_cursor entry = tv_message_each(&reader->message, field); tv_cursor_next(&entry);) {
    tv_message tensor;
    tv_bytes name;
    TV_TRY(parse_initializer(entry.field.bytes, field == ONNX_GRAPH_SPARSE_INITIALIZER, &tensor, &name));
    if (name.size > 0) {
      TV_TRY(tv_map_put(&reader->initializer_names, name.data, name.size, reader));
    }
  }
  return TV_OK;
}

static tv_status check_default(tv_value *input, const tv_tensor *tensor) {
  tv_type *type = &input->fact.type;
  if (type->kind == TV_TENSOR && type->dtype == TV_UNDEFINED) {
    type->dtype = tensor->dtype;
  }
  if (type->kind != TV_TENSOR || type->dtype != tensor->dtype) {
    return tv_fail(TV_MODEL_ERROR, "it is %s, but the input of that name is %s",
                   tv_tensor_phrase(tensor).text, tv_type_phrase(type).text);
  }
  return TV_OK;
}

static tv_status import_initializer(tv_scope *scope, const tv_message *tensor, tv_bytes name, bool sparse) {
  tv_value *value = tv_scope_local(scope, name);
  if (!value || value->constant) {
    TV_TRY(tv_scope_define(scope, name, &value));
  }
  tv_constant *constant = NULL;
  TV_TRY((sparse ? tv_import_sparse_tensor : tv_import_tensor)(scope->importer, tensor, &constant));
  tv_status status = value->is_input ? check_default(value, &constant->tensor) : TV_OK;
  if (!status) {
    status = tv_graph_set_constant(scope->draft->graph, value, constant);
  }
  tv_constant_release(constant);
  if (!status && !sparse) {
    status = tv_import_format(tensor, ONNX_TENSOR_METADATA_PROPS, &value->fact.type.format);
  }
  return status;
}

static tv_status import_initializers(graph_reader *reader, int field) {
  bool sparse = field == ONNX_GRAPH_SPARSE_INITIALIZER;
  for (tv_cursor entry = tv_message_each(&reader->message, field); tv_cursor_next(&entry);) {
    tv_message tensor;
    tv_bytes name;
    TV_TRY(parse_initializer(entry.field.bytes, sparse, &tensor, &name));
    TV_TRY(tv_status_context(import_initializer(&reader->scope, &tensor, name, sparse), "initializer '%.*s'",
                             TV_SHOW(name)));
  }
  return TV_OK;
}

static tv_status import_input(graph_reader *reader, const tv_message *info, tv_bytes name) {
  bool initialized = name.size > 0 && tv_map_get(&reader->initializer_names, name.data, name.size);
  if (initialized && !reader->has_defaults) {
    return TV_OK;
  }
  tv_scope *scope = &reader->scope;
  tv_value *value = NULL;
  TV_TRY(tv_scope_define(scope, name, &value));
  tv_type *type = &value->fact.type;
  TV_TRY(tv_import_type(scope->importer, tv_message_bytes(info, ONNX_VALUE_TYPE), type));
  TV_TRY(tv_import_format(info, ONNX_VALUE_METADATA_PROPS, &type->format));
  // A subgraph gets its types from its node.
  if (type->dtype == TV_UNDEFINED && !initialized && !scope->draft->captures) {
    return tv_fail(TV_MODEL_ERROR, "it has no element type");
  }
  return tv_graph_add_input(scope->draft->graph, value);
}

// Nothing relies on an output's declared type, so one that is beyond us is left out.
static tv_status declare_output(tv_scope *scope, tv_bytes bytes) {
  tv_type type;
  tv_status status = tv_import_type(scope->importer, bytes, &type);
  if (status && tv_status_code(status) == TV_UNSUPPORTED) {
    tv_status_free(status);
    return TV_OK;
  }
  if (status || type.dtype == TV_UNDEFINED) {
    return status;
  }
  tv_graph *graph = scope->draft->graph;
  const tv_type *declared = tv_region_copy(&graph->region, &type, 1, sizeof type);
  graph->outputs.items[graph->outputs.count - 1].declared = declared;
  return declared ? TV_OK : tv_out_of_memory();
}

static tv_status import_output(graph_reader *reader, const tv_message *info, tv_bytes name) {
  tv_scope *scope = &reader->scope;
  tv_value *value = NULL;
  TV_TRY(tv_scope_find(scope, name, &value));
  if (!value) {
    return tv_fail(TV_MODEL_ERROR, "it names no tensor");
  }
  TV_TRY(tv_import_charge(scope->importer, sizeof(tv_type)));
  TV_TRY(tv_graph_add_output(scope->draft->graph, value->name, value));
  return declare_output(scope, tv_message_bytes(info, ONNX_VALUE_TYPE));
}

static tv_status import_ports(graph_reader *reader, int field) {
  bool inputs = field == ONNX_GRAPH_INPUT;
  for (tv_cursor entry = tv_message_each(&reader->message, field); tv_cursor_next(&entry);) {
    tv_message info;
    TV_TRY(tv_message_parse(entry.field.bytes, inputs ? "an input" : "an output", &info));
    tv_bytes name = tv_message_bytes(&info, ONNX_VALUE_NAME);
    TV_TRY(tv_status_context((inputs ? import_input : import_output)(reader, &info, name), "%s '%.*s'",
                             inputs ? "input" : "output", TV_SHOW(name)));
  }
  return TV_OK;
}

static tv_status read_graph(graph_reader *reader, tv_bytes bytes) {
  tv_importer *importer = reader->scope.importer;
  tv_import_draft *draft = reader->scope.draft;
  TV_TRY(tv_import_charge(importer, GRAPH_BYTES));
  TV_TRY(tv_message_parse(bytes, "a graph", &reader->message));
  const char *name = NULL;
  TV_TRY(tv_import_name(importer, "", tv_message_bytes(&reader->message, ONNX_GRAPH_NAME), &name));
  TV_TRY(tv_graph_create(name, importer->dims, &draft->graph));

  TV_TRY(list_initializers(reader, ONNX_GRAPH_INITIALIZER));
  TV_TRY(list_initializers(reader, ONNX_GRAPH_SPARSE_INITIALIZER));
  TV_TRY(import_ports(reader, ONNX_GRAPH_INPUT));
  TV_TRY(import_initializers(reader, ONNX_GRAPH_INITIALIZER));
  TV_TRY(import_initializers(reader, ONNX_GRAPH_SPARSE_INITIALIZER));
  TV_TRY(tv_import_nodes(&reader->scope, &reader->message, ONNX_GRAPH_NODE));
  TV_TRY(import_ports(reader, ONNX_GRAPH_OUTPUT));
  // Unknown operators leave holes, and the import is going to fail with their list.
  if (importer->unknown.count > 0) {
    return TV_OK;
  }
  TV_TRY(tv_import_link_control_edges(draft));
  TV_TRY(tv_import_absorb_decoders(draft));
  return tv_graph_sort(draft->graph);
}

tv_status tv_import_graph(const tv_scope *outer, tv_captures *captures, tv_bytes bytes,
                          tv_graph **out_graph) {
  tv_importer *importer = outer->importer;
  tv_import_draft *draft = TV_REGION_NEW(&importer->scratch, tv_import_draft, 1);
  if (!draft) {
    return tv_out_of_memory();
  }
  draft->captures = captures;
  if (captures) {
    TV_TRY(TV_ARRAY_PUSH(&captures->bodies, draft));
  }
  TV_TRY(tv_import_descend(importer));
  graph_reader reader = {
      .scope = {.importer = importer,
                .draft = draft,
                .outer = outer,
                .prefix = "",
                .opsets = outer->opsets,
                .arguments = outer->arguments},
      .has_defaults = !captures && importer->ir_version >= ONNX_IR_WITH_DEFAULTS,
  };
  tv_status status = read_graph(&reader, bytes);
  importer->nesting--;
  tv_map_free(&reader.scope.values);
  tv_map_free(&reader.initializer_names);
  tv_map_free(&draft->node_names);
  *out_graph = draft->graph;
  return status;
}
