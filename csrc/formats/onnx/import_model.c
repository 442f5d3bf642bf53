// The outermost message: versions, metadata, and the report of unknown operators.
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "formats/onnx/import.h"
#include "formats/onnx/wrong_format.h"
#include "tensor/encoding.h"

tv_status tv_import_name(tv_importer *importer, const char *prefix, tv_bytes name, const char **out_name) {
  if (name.size > INT_MAX || (name.size > 0 && memchr(name.data, '\0', name.size))) {
    return tv_fail(TV_MODEL_ERROR, "the name '%.*s' is damaged: it holds a zero byte", TV_SHOW(name));
  }
  size_t length = strlen(prefix);
  // Once here, and once in the graph.
  TV_TRY(tv_import_charge(importer, 2 * (length + name.size)));
  char *text = tv_region_allocate(&importer->scratch, length + name.size + 1, 1);
  if (!text) {
    return tv_out_of_memory();
  }
  memcpy(text, prefix, length + 1);
  if (name.size > 0) {
    memcpy(text + length, name.data, name.size);
  }
  *out_name = text;
  return TV_OK;
}

tv_status tv_import_charge(tv_importer *importer, size_t bytes) {
  if (importer->calls > 0) {
    importer->expansion_bytes += bytes;
  }
  if (importer->expansion_bytes > TV_MAX_EXPANSION_BYTES) {
    return tv_fail(TV_LIMIT_ERROR, "the model's functions expand past the limit of %zu MB",
                   TV_MAX_EXPANSION_BYTES >> 20);
  }
  return TV_OK;
}

tv_status tv_import_descend(tv_importer *importer) {
  if (importer->nesting > TV_MAX_NESTING) {
    return tv_fail(TV_LIMIT_ERROR, "subgraphs and functions are nested past the limit of %d levels",
                   TV_MAX_NESTING);
  }
  importer->nesting++;
  return TV_OK;
}

tv_bytes tv_import_domain(const tv_message *owner, int field) {
  tv_bytes domain = tv_message_bytes(owner, field);
  return domain.size == 0 || tv_bytes_are(domain, "ai.onnx") ? tv_bytes_of("") : domain;
}

tv_status tv_import_entry(tv_bytes entry, tv_bytes *out_key, tv_bytes *out_value) {
  tv_message message;
  TV_TRY(tv_message_parse(entry, "a pair of key and value", &message));
  *out_key = tv_message_bytes(&message, ONNX_ENTRY_KEY);
  *out_value = tv_message_bytes(&message, ONNX_ENTRY_VALUE);
  return TV_OK;
}

tv_status tv_import_opsets(tv_importer *importer, const tv_message *owner, int field, tv_map *opsets) {
  for (tv_cursor entry = tv_message_each(owner, field); tv_cursor_next(&entry);) {
    tv_message opset;
    TV_TRY(tv_message_parse(entry.field.bytes, "an opset import", &opset));
    tv_bytes domain = tv_import_domain(&opset, ONNX_OPSET_DOMAIN);
    int64_t version = tv_message_int(&opset, ONNX_OPSET_VERSION);
    if (version < 0 || version > INT_MAX) {
      return tv_fail(TV_MODEL_ERROR, "the domain '%.*s' is imported at the impossible opset %" PRId64,
                     TV_SHOW(domain), version);
    }
    int *stored = tv_region_copy(&importer->scratch, &(int){(int)version}, 1, sizeof(int));
    TV_TRY(stored ? tv_map_put(opsets, domain.data, domain.size, stored) : tv_out_of_memory());
  }
  return TV_OK;
}

static const char *copy_text(tv_graph *graph, tv_bytes text) {
  return text.size > 0 ? tv_region_text(&graph->region, text.data, text.size) : "";
}

static tv_status add_header(tv_graph *graph, const char *key, tv_bytes value) {
  tv_property property = {key, copy_text(graph, value)};
  return property.value ? TV_ARRAY_PUSH_IN(&graph->region, &graph->header, property) : tv_out_of_memory();
}

static tv_status add_number_header(tv_graph *graph, const char *key, int64_t value) {
  tv_phrase digits = tv_phrase_format("%" PRId64, value);
  return add_header(graph, key, tv_bytes_of(digits.text));
}

static tv_status import_header(const tv_message *model, tv_graph *graph) {
  tv_message body;
  TV_TRY(tv_message_parse(tv_message_bytes(model, ONNX_MODEL_GRAPH), "the graph", &body));
  TV_TRY(add_number_header(graph, "ir_version", tv_message_int(model, ONNX_MODEL_IR_VERSION)));
  TV_TRY(add_header(graph, "producer_name", tv_message_bytes(model, ONNX_MODEL_PRODUCER_NAME)));
  TV_TRY(add_header(graph, "producer_version", tv_message_bytes(model, ONNX_MODEL_PRODUCER_VERSION)));
  TV_TRY(add_header(graph, "domain", tv_message_bytes(model, ONNX_MODEL_DOMAIN)));
  TV_TRY(add_number_header(graph, "model_version", tv_message_int(model, ONNX_MODEL_MODEL_VERSION)));
  TV_TRY(add_header(graph, "doc_string", tv_message_bytes(model, ONNX_MODEL_DOC_STRING)));
  return add_header(graph, "graph_doc_string", tv_message_bytes(&body, ONNX_GRAPH_DOC_STRING));
}

static tv_status import_metadata(const tv_message *model, tv_graph *graph) {
  for (tv_cursor entry = tv_message_each(model, ONNX_MODEL_METADATA_PROPS); tv_cursor_next(&entry);) {
    tv_bytes key;
    tv_bytes value;
    TV_TRY(tv_import_entry(entry.field.bytes, &key, &value));
    tv_property property = {copy_text(graph, key), copy_text(graph, value)};
    if (!property.key || !property.value) {
      return tv_out_of_memory();
    }
    TV_TRY(TV_ARRAY_PUSH_IN(&graph->region, &graph->metadata, property));
  }
  return TV_OK;
}

static tv_status import_usual_rules(tv_importer *importer, const tv_message *model) {
  for (tv_cursor entry = tv_message_each(model, TV_CONTAINER_FIELD); tv_cursor_next(&entry);) {
    tv_bytes key;
    tv_bytes value;
    TV_TRY(tv_import_entry(entry.field.bytes, &key, &value));
    if (tv_bytes_are(key, TV_WEIGHTS_KEY)) {
      TV_TRY(tv_import_weights_rule(importer, value, false, &importer->usual_weights));
    } else if (tv_bytes_are(key, TV_USUAL_PRECISION_KEY)) {
      TV_TRY(tv_import_precision(value, &importer->usual_precision));
    }
  }
  return TV_OK;
}

static tv_status report_unknown(const tv_importer *importer) {
  tv_text list = {0};
  for (size_t index = 0; index < importer->unknown.count; index++) {
    const tv_unknown_op *op = importer->unknown.items[index];
    tv_text_append(&list, "%s%s, %" PRId64 " node%s)", index > 0 ? ", " : "", op->label, op->count,
                   op->count == 1 ? "" : "s");
  }
  tv_status status =
      list.failed
          ? tv_out_of_memory()
          : tv_fail(
                TV_UNSUPPORTED,
                "the model has %zu unsupported operator%s: %s; a plugin can define one or map it to others, "
                "and so can Python's tolva.register_op, tolva.kernel and tolva.register_adapter",
                importer->unknown.count, importer->unknown.count == 1 ? "" : "s", tv_text_get(&list));
  tv_text_free(&list);
  return status;
}

static tv_status parse_model(tv_bytes bytes, tv_message *out_model) {
  tv_status status = tv_message_parse(bytes, "the file", out_model);
  if (!status && tv_message_field(out_model, ONNX_MODEL_GRAPH).type != TV_WIRE_BYTES) {
    status = tv_fail(TV_MODEL_ERROR, "the file has no graph: it is cut short, or is not an ONNX model");
  }
  if (!status && tv_message_count(out_model, ONNX_MODEL_GRAPH) > 1) {
    status = tv_fail(TV_MODEL_ERROR, "the file is damaged: it holds more than one graph");
  }
  // Only now, since a valid model could resemble something else by chance.
  const char *mistake = status ? tv_mistaken_file(bytes) : NULL;
  if (mistake) {
    tv_status_free(status);
    return tv_fail(TV_MODEL_ERROR, "the file is %s", mistake);
  }
  return status;
}

// They would keep the file open. A graph holds every constant that it ever had, but its clone does not.
static tv_status drop_replaced_constants(tv_graph **graph) {
  tv_graph *clone = NULL;
  TV_TRY(tv_graph_clone(*graph, &clone));
  tv_graph_release(*graph);
  *graph = clone;
  return TV_OK;
}

tv_status tv_import_model(tv_importer *importer, tv_graph **out_graph) {
  tv_message model;
  const tv_container_header *container = importer->container;
  TV_TRY(parse_model(container ? (tv_bytes){importer->bytes.data + sizeof *container, container->graph_bytes}
                               : importer->bytes,
                     &model));
  importer->ir_version = tv_message_int(&model, ONNX_MODEL_IR_VERSION);
  if (!tv_message_has(&model, ONNX_MODEL_OPSET_IMPORT)) {
    return tv_fail(TV_MODEL_ERROR, "the file imports no opset: it is cut short, or was written without one");
  }
  TV_TRY(tv_import_opsets(importer, &model, ONNX_MODEL_OPSET_IMPORT, &importer->opsets));
  TV_TRY(tv_import_functions(importer, &model));
  TV_TRY(container ? import_usual_rules(importer, &model) : TV_OK);
  TV_TRY(tv_dims_create(&importer->dims));
  const tv_scope outermost = {.importer = importer, .prefix = ""};
  TV_TRY(tv_import_graph(&outermost, NULL, tv_message_bytes(&model, ONNX_MODEL_GRAPH), out_graph));
  if (importer->unknown.count > 0) {
    return report_unknown(importer);
  }
  TV_TRY(tv_adapters_apply(&importer->adapters, *out_graph));
  TV_TRY(tv_dims_status(importer->dims));
  TV_TRY(import_header(&model, *out_graph));
  TV_TRY(import_metadata(&model, *out_graph));
  if (importer->coarsest_weights.dtype != TV_UNDEFINED) {
    TV_TRY(tv_graph_set_header(*out_graph, TV_WEIGHTS_KEY,
                               tv_encoding_option_phrase(importer->coarsest_weights).text));
  }
  TV_TRY(tv_graph_verify(*out_graph));
  return importer->has_decoders ? drop_replaced_constants(out_graph) : TV_OK;
}

void tv_importer_free(tv_importer *importer) {
  for (size_t index = 0; index < importer->function_list.count; index++) {
    tv_map_free(&importer->function_list.items[index]->opsets);
  }
  tv_map_free(&importer->functions);
  tv_map_free(&importer->opsets);
  tv_map_free(&importer->identities);
  tv_map_free(&importer->unknown_by_label);
  tv_adapters_free(&importer->adapters);
  tv_external_files_free(&importer->external);
  if (importer->dims) {
    tv_dims_release(importer->dims);
  }
  tv_file_release(importer->file);
  tv_region_free(&importer->scratch);
}
