// NodeProtos: their names, operators and edges.
//
// A first pass defines every output, so the second can connect nodes whatever their order. It also reserves
// the names that the file gives, so that no node loses its own name to a made-up one.
#include <inttypes.h>
#include <limits.h>

#include "base/checked.h"
#include "formats/onnx/import.h"
#include "ops/registry.h"
#include "tensor/encoding.h"

// Of one node. Far above any real model, and far enough below INT_MAX to add captures.
#define MAX_EDGES ((size_t)1 << 24)

typedef struct node_name {
  bool taken;  // Otherwise only reserved.
  int repeats;
  tv_node *node;
} node_name;

static tv_status name_entry(const tv_scope *scope, tv_bytes name, node_name **out_entry) {
  tv_map *names = &scope->draft->node_names;
  *out_entry = tv_map_get(names, name.data, name.size);
  if (*out_entry) {
    return TV_OK;
  }
  *out_entry = TV_REGION_NEW(&scope->importer->scratch, node_name, 1);
  return *out_entry ? tv_map_put(names, name.data, name.size, *out_entry) : tv_out_of_memory();
}

tv_status tv_import_name_node(const tv_scope *scope, const char *wanted, const char **out_name) {
  const tv_map *names = &scope->draft->node_names;
  node_name *first = tv_map_get_name(names, wanted);
  const char *name = wanted;
  while (first && tv_map_get_name(names, name)) {
    first->repeats++;
    name = tv_region_format(&scope->importer->scratch, "%s#%d", wanted, first->repeats + 1);
    if (!name) {
      return tv_out_of_memory();
    }
  }
  node_name *entry = NULL;
  TV_TRY(name_entry(scope, tv_bytes_of(name), &entry));
  entry->taken = true;
  *out_name = name;
  return TV_OK;
}

static tv_status name_node(const tv_scope *scope, const tv_message *message, int64_t position,
                           const char **out_name) {
  tv_bytes given = tv_message_bytes(message, ONNX_NODE_NAME);
  tv_phrase made_up;
  if (given.size == 0) {
    tv_bytes type = tv_message_bytes(message, ONNX_NODE_OP_TYPE);
    made_up = tv_phrase_format("%.*s_%" PRId64, TV_SHOW(type), position);
  }
  const char *wanted = NULL;
  TV_TRY(tv_import_name(scope->importer, scope->prefix, given.size > 0 ? given : tv_bytes_of(made_up.text),
                        &wanted));
  node_name *reserved = tv_map_get_name(&scope->draft->node_names, wanted);
  if (given.size > 0 && !*scope->prefix && reserved && !reserved->taken) {
    reserved->taken = true;
    *out_name = wanted;
    return TV_OK;
  }
  return tv_import_name_node(scope, wanted, out_name);
}

static tv_status declare_node(tv_scope *scope, const tv_message *message) {
  for (tv_cursor output = tv_message_each(message, ONNX_NODE_OUTPUT); tv_cursor_next(&output);) {
    tv_value *value = NULL;
    if (output.field.bytes.size > 0) {
      TV_TRY(tv_scope_define(scope, output.field.bytes, &value));
    }
  }
  tv_bytes name = tv_message_bytes(message, ONNX_NODE_NAME);
  node_name *entry = NULL;
  return name.size > 0 && !*scope->prefix ? name_entry(scope, name, &entry) : TV_OK;
}

// -1 if the domain is not imported.
static int opset_of(const tv_scope *scope, const char *domain) {
  const int *opset = scope->opsets ? tv_map_get_name(scope->opsets, domain) : NULL;
  if (!opset) {
    opset = tv_map_get_name(&scope->importer->opsets, domain);
  }
  return opset ? *opset : -1;
}

static tv_status note_unknown(tv_importer *importer, const char *domain, const char *type, int opset) {
  tv_phrase version = opset < 0 ? tv_phrase_format("no opset") : tv_phrase_format("opset %d", opset);
  const char *label =
      tv_region_format(&importer->scratch, "%s%s%s (%s", domain, *domain ? "::" : "", type, version.text);
  if (!label) {
    return tv_out_of_memory();
  }
  tv_unknown_op *entry = tv_map_get_name(&importer->unknown_by_label, label);
  if (!entry) {
    entry = tv_region_copy(&importer->scratch, &(tv_unknown_op){label, 0}, 1, sizeof *entry);
    TV_TRY(entry ? tv_map_put_name(&importer->unknown_by_label, label, entry) : tv_out_of_memory());
    TV_TRY(TV_ARRAY_PUSH_IN(&importer->scratch, &importer->unknown, entry));
  }
  entry->count++;
  return TV_OK;
}

// Leaves the operator NULL if it is unknown. A foreign one gets a stand-in, until its adapter replaces it.
static tv_status find_op(const tv_scope *scope, const tv_message *message, tv_node_spec *spec) {
  const char *domain = NULL;
  const char *type = NULL;
  TV_TRY(tv_import_name(scope->importer, "", tv_import_domain(message, ONNX_NODE_DOMAIN), &domain));
  TV_TRY(tv_import_name(scope->importer, "", tv_message_bytes(message, ONNX_NODE_OP_TYPE), &type));
  if (!*type) {
    return tv_fail(TV_MODEL_ERROR, "it names no operator");
  }
  if (tv_bytes_are(tv_bytes_of(domain), TV_DOMAIN)) {
    return tv_fail(TV_MODEL_ERROR, "the domain '" TV_DOMAIN "' is the engine's own, and no file may use it");
  }
  // A .tolva file keeps each node's own opset, and its foreign nodes have been adapted already.
  bool converted = scope->importer->container != NULL;
  spec->opset = converted && tv_message_has(message, TV_CONTAINER_FIELD)
                    ? (int)tv_clamp(tv_message_int(message, TV_CONTAINER_FIELD), 0, INT_MAX)
                    : opset_of(scope, domain);
  if (!*domain && spec->opset > TV_NEWEST_OPSET) {
    return tv_fail(TV_UNSUPPORTED, "opset %d is newer than %d, the newest that this version reads",
                   spec->opset, TV_NEWEST_OPSET);
  }
  spec->op = tv_registry_find(domain, type, spec->opset < 0 ? TV_NEWEST_OPSET : spec->opset);
  TV_TRY(converted ? TV_OK
                   : tv_adapters_claim(&scope->importer->adapters, domain, type, spec->opset, &spec->op));
  if (spec->op && spec->opset < 0) {
    return tv_fail(TV_MODEL_ERROR, "the model imports no opset for the domain '%s'",
                   *domain ? domain : "ai.onnx");
  }
  return spec->op ? TV_OK : note_unknown(scope->importer, domain, type, spec->opset);
}

static tv_status note_control_edges(const tv_scope *scope, const tv_message *message, tv_node *node) {
  for (tv_cursor entry = tv_message_each(message, ONNX_NODE_METADATA_PROPS); tv_cursor_next(&entry);) {
    tv_bytes key;
    tv_control_edge edge = {.node = node};
    TV_TRY(tv_import_entry(entry.field.bytes, &key, &edge.earlier));
    if (tv_bytes_start_with(key, TV_CONTROL_INPUT_KEY) && edge.earlier.size > 0) {
      TV_TRY(TV_ARRAY_PUSH_IN(&scope->importer->scratch, &scope->draft->control_edges, edge));
    }
  }
  return TV_OK;
}

tv_status tv_import_weights_rule(tv_importer *importer, tv_bytes text, bool named,
                                 tv_weights_rule *out_rule) {
  tv_encoding asked;
  TV_TRY(tv_status_recode(tv_encoding_parse_option(tv_phrase_format("%.*s", TV_SHOW(text)).text, &asked),
                          TV_CONFIG_ERROR, TV_MODEL_ERROR));
  *out_rule = (tv_weights_rule){.dtype = asked.dtype, .block = (int)asked.block, .named = named};
  importer->coarsest_weights = tv_encoding_coarser(importer->coarsest_weights, asked);
  return TV_OK;
}

tv_status tv_import_precision(tv_bytes text, tv_dtype *out_precision) {
  *out_precision = tv_dtype_from_name(tv_phrase_format("%.*s", TV_SHOW(text)).text);
  return tv_dtypes_have(TV_FLOATS_TO_32 | TV_ONLY(TV_INT8), *out_precision)
             ? TV_OK
             : tv_fail(TV_MODEL_ERROR, "its metadata asks for the unknown precision '%.*s'", TV_SHOW(text));
}

// In version 1, the option gave convolutions and recurrent layers 16-bit floats, and rounded them only once.
// A rule by name says that today.
static tv_weights_rule usual_rule(const tv_importer *importer, const tv_op *op) {
  static const char *const LAYERS[] = {"Conv", "ConvTranspose", "GRU", "LSTM", "RNN"};
  const tv_weights_rule rule = importer->usual_weights;
  const bool is_old = rule.dtype != TV_UNDEFINED && importer->container->version == 1;
  for (size_t index = 0; is_old && index < TV_COUNT_OF(LAYERS); index++) {
    if (tv_op_is(op, NULL, LAYERS[index])) {
      return (tv_weights_rule){.dtype = rule.block > 0 ? TV_FLOAT16 : rule.dtype, .named = true};
    }
  }
  return rule;
}

static tv_status read_metadata(const tv_scope *scope, const tv_message *message, tv_node *node) {
  tv_importer *importer = scope->importer;
  node->weights = usual_rule(importer, node->op);
  node->precision = importer->usual_precision;
  for (tv_cursor entry = tv_message_each(message, ONNX_NODE_METADATA_PROPS); tv_cursor_next(&entry);) {
    tv_bytes key;
    tv_bytes value;
    TV_TRY(tv_import_entry(entry.field.bytes, &key, &value));
    if (tv_bytes_are(key, TV_NAMED_PRECISION_KEY) || tv_bytes_are(key, TV_BLANKET_PRECISION_KEY)) {
      TV_TRY(tv_import_precision(value, &node->precision));
      node->precision_named = tv_bytes_are(key, TV_NAMED_PRECISION_KEY);
    } else if (tv_bytes_are(key, TV_NAMED_WEIGHTS_KEY) || tv_bytes_are(key, TV_BLANKET_WEIGHTS_KEY)) {
      TV_TRY(
          tv_import_weights_rule(importer, value, tv_bytes_are(key, TV_NAMED_WEIGHTS_KEY), &node->weights));
    } else if (tv_bytes_are(key, TV_DECODER_KEY) && !*scope->prefix) {
      importer->has_decoders = true;
      TV_TRY(TV_ARRAY_PUSH_IN(&importer->scratch, &scope->draft->decoders, node));
    }
  }
  return TV_OK;
}

tv_status tv_import_link_control_edges(const tv_import_draft *draft) {
  for (size_t index = 0; index < draft->control_edges.count; index++) {
    const tv_control_edge *edge = &draft->control_edges.items[index];
    const node_name *earlier = tv_map_get(&draft->node_names, edge->earlier.data, edge->earlier.size);
    // Other tools keep metadata that they do not understand, even when they remove the node that it names.
    if (earlier && earlier->node) {
      TV_TRY(tv_node_add_control_input(edge->node, earlier->node));
    }
  }
  return TV_OK;
}

static tv_status connect(const tv_scope *scope, const tv_message *message, tv_node *node) {
  for (tv_cursor input = tv_message_each(message, ONNX_NODE_INPUT); tv_cursor_next(&input);) {
    tv_value *value = NULL;
    TV_TRY(tv_scope_find(scope, input.field.bytes, &value));
    if (value) {
      tv_node_set_input(node, (int)input.index, value);
    }
  }
  for (tv_cursor output = tv_message_each(message, ONNX_NODE_OUTPUT); tv_cursor_next(&output);) {
    tv_value *value = tv_scope_local(scope, output.field.bytes);
    if (value) {
      tv_node_set_output(node, (int)output.index, value);
    }
  }
  return *scope->prefix ? TV_OK : note_control_edges(scope, message, node);
}

static tv_status import_node(const tv_scope *scope, const tv_message *message, const char *name) {
  size_t inputs = tv_message_count(message, ONNX_NODE_INPUT);
  size_t outputs = tv_message_count(message, ONNX_NODE_OUTPUT);
  if (inputs + outputs > MAX_EDGES) {
    return tv_fail(TV_LIMIT_ERROR, "it has more than %zu inputs and outputs", MAX_EDGES);
  }
  TV_TRY(tv_import_charge(scope->importer, sizeof(tv_node) + (inputs + outputs) * sizeof(tv_use)));
  tv_local_function *function = NULL;
  TV_TRY(tv_import_callee(scope->importer, message, &function));
  if (function) {
    return tv_import_call(scope, message, name, function);
  }
  tv_node_spec spec = {.name = name, .input_count = (int)inputs, .output_count = (int)outputs};
  TV_TRY(find_op(scope, message, &spec));
  tv_node *node = NULL;
  if (spec.op) {
    TV_TRY(tv_graph_add_node(scope->draft->graph, &spec, &node));
    node_name *entry = tv_map_get_name(&scope->draft->node_names, name);
    entry->node = node;
    TV_TRY(connect(scope, message, node));
    TV_TRY(read_metadata(scope, message, node));
  }
  return tv_import_attributes(scope, message, node);
}

tv_status tv_import_nodes(tv_scope *scope, const tv_message *owner, int field) {
  tv_message message;
  for (tv_cursor node = tv_message_each(owner, field); tv_cursor_next(&node);) {
    TV_TRY(tv_message_parse(node.field.bytes, "a node", &message));
    TV_TRY(declare_node(scope, &message));
  }
  for (tv_cursor node = tv_message_each(owner, field); tv_cursor_next(&node);) {
    TV_TRY(tv_message_parse(node.field.bytes, "a node", &message));
    const char *name = NULL;
    TV_TRY(name_node(scope, &message, node.index, &name));
    tv_bytes type = tv_message_bytes(&message, ONNX_NODE_OP_TYPE);
    TV_TRY(tv_status_context(import_node(scope, &message, name), "node '%s' (%.*s)", name, TV_SHOW(type)));
  }
  return TV_OK;
}
