// AttributeProtos, subgraphs and references to a function's attributes among them.
#include <inttypes.h>
#include <string.h>

#include "formats/onnx/import.h"

// No operator has a tenth as many, and a node finds its attributes by searching.
enum { MAX_ATTRIBUTES = 256 };

typedef struct attribute_reader {
  tv_attribute attribute;
  tv_message message;
  const tv_scope *scope;  // In which it was written.
  tv_captures *captures;
  tv_region region;  // For the value, until the node has copied it.
} attribute_reader;

tv_status tv_import_argument(const tv_scope *scope, tv_bytes attribute, tv_bytes *out_name,
                             tv_argument *out_argument) {
  tv_message message;
  TV_TRY(tv_message_parse(attribute, "an attribute", &message));
  *out_name = tv_message_bytes(&message, ONNX_ATTRIBUTE_NAME);
  if (out_name->size == 0) {
    return tv_fail(TV_MODEL_ERROR, "an attribute has no name");
  }
  tv_bytes reference = tv_message_bytes(&message, ONNX_ATTRIBUTE_REF_ATTR_NAME);
  if (reference.size == 0) {
    *out_argument = (tv_argument){attribute, scope};
    return TV_OK;
  }
  if (!scope->arguments) {
    return tv_fail(TV_MODEL_ERROR, "attribute '%.*s' refers to '%.*s' outside any function",
                   TV_SHOW(*out_name), TV_SHOW(reference));
  }
  const tv_argument *given = tv_map_get(scope->arguments, reference.data, reference.size);
  *out_argument = given ? *given : (tv_argument){0};
  // Each use makes a copy, in which a byte of the file may become an int64.
  return tv_import_charge(scope->importer, out_argument->attribute.size * sizeof(int64_t));
}

// The oldest files do not say which field they use.
static int64_t held_type(const tv_message *message) {
  static const int holders[][2] = {
      {ONNX_ATTRIBUTE_F, ONNX_HOLDS_FLOAT},   {ONNX_ATTRIBUTE_I, ONNX_HOLDS_INT},
      {ONNX_ATTRIBUTE_S, ONNX_HOLDS_STRING},  {ONNX_ATTRIBUTE_T, ONNX_HOLDS_TENSOR},
      {ONNX_ATTRIBUTE_G, ONNX_HOLDS_GRAPH},   {ONNX_ATTRIBUTE_FLOATS, ONNX_HOLDS_FLOATS},
      {ONNX_ATTRIBUTE_INTS, ONNX_HOLDS_INTS}, {ONNX_ATTRIBUTE_STRINGS, ONNX_HOLDS_STRINGS},
  };
  int64_t type = tv_message_int(message, ONNX_ATTRIBUTE_TYPE);
  for (size_t index = 0; type == 0 && index < TV_COUNT_OF(holders); index++) {
    if (tv_message_has(message, holders[index][0])) {
      type = holders[index][1];
    }
  }
  return type;
}

static tv_status read_list(attribute_reader *reader, bool floats) {
  tv_numbers numbers = floats ? tv_message_numbers(&reader->message, ONNX_ATTRIBUTE_FLOATS, TV_WIRE_FIXED32)
                              : tv_message_numbers(&reader->message, ONNX_ATTRIBUTE_INTS, TV_WIRE_VARINT);
  tv_attribute *attribute = &reader->attribute;
  TV_TRY(tv_numbers_read(numbers, NULL, 0, &attribute->count));
  void *items =
      tv_region_allocate(&reader->region, (size_t)attribute->count, floats ? sizeof(float) : sizeof(int64_t));
  if (!items) {
    return tv_out_of_memory();
  }
  if (floats) {
    attribute->type = TV_ATTRIBUTE_FLOATS;
    attribute->numbers = items;
  } else {
    attribute->type = TV_ATTRIBUTE_INTS;
    attribute->integers = items;
  }
  int64_t count = 0;
  return tv_numbers_read(numbers, items, attribute->count, &count);
}

static tv_status read_string(attribute_reader *reader) {
  tv_bytes text = tv_message_bytes(&reader->message, ONNX_ATTRIBUTE_S);
  reader->attribute.type = TV_ATTRIBUTE_STRING;
  reader->attribute.count = (int64_t)text.size;
  reader->attribute.text = text.size > 0 ? tv_region_text(&reader->region, text.data, text.size) : "";
  return reader->attribute.text ? TV_OK : tv_out_of_memory();
}

static tv_status read_strings(attribute_reader *reader) {
  reader->attribute.type = TV_ATTRIBUTE_STRINGS;
  return tv_import_strings(&reader->message, ONNX_ATTRIBUTE_STRINGS, &reader->region,
                           &reader->attribute.strings, &reader->attribute.count);
}

static tv_status read_tensor(attribute_reader *reader, int field) {
  tv_message tensor;
  TV_TRY(tv_message_parse(tv_message_bytes(&reader->message, field), "a tensor", &tensor));
  reader->attribute.type = TV_ATTRIBUTE_TENSOR;
  return (field == ONNX_ATTRIBUTE_T ? tv_import_tensor : tv_import_sparse_tensor)(
      reader->scope->importer, &tensor, &reader->attribute.tensor);
}

static tv_status read_type(attribute_reader *reader) {
  tv_type *type = TV_REGION_NEW(&reader->region, tv_type, 1);
  reader->attribute.type = TV_ATTRIBUTE_TYPE;
  reader->attribute.value_type = type;
  tv_bytes bytes = tv_message_bytes(&reader->message, ONNX_ATTRIBUTE_TP);
  return type ? tv_import_type(reader->scope->importer, bytes, type) : tv_out_of_memory();
}

static tv_status read_value(attribute_reader *reader, int64_t type) {
  tv_attribute *attribute = &reader->attribute;
  switch (type) {
    case ONNX_HOLDS_INT:
      attribute->type = TV_ATTRIBUTE_INT;
      attribute->integer = tv_message_int(&reader->message, ONNX_ATTRIBUTE_I);
      return TV_OK;
    case ONNX_HOLDS_FLOAT: {
      uint32_t bits = (uint32_t)tv_message_field(&reader->message, ONNX_ATTRIBUTE_F).integer;
      attribute->type = TV_ATTRIBUTE_FLOAT;
      memcpy(&attribute->number, &bits, sizeof bits);
      return TV_OK;
    }
    case ONNX_HOLDS_STRING:
      return read_string(reader);
    case ONNX_HOLDS_INTS:
    case ONNX_HOLDS_FLOATS:
      return read_list(reader, type == ONNX_HOLDS_FLOATS);
    case ONNX_HOLDS_STRINGS:
      return read_strings(reader);
    case ONNX_HOLDS_TENSOR:
      return read_tensor(reader, ONNX_ATTRIBUTE_T);
    case ONNX_HOLDS_SPARSE_TENSOR:
      return read_tensor(reader, ONNX_ATTRIBUTE_SPARSE_TENSOR);
    case ONNX_HOLDS_TYPE_PROTO:
      return read_type(reader);
    case ONNX_HOLDS_GRAPH:
      attribute->type = TV_ATTRIBUTE_GRAPH;
      return tv_import_graph(reader->scope, reader->captures,
                             tv_message_bytes(&reader->message, ONNX_ATTRIBUTE_G), &attribute->graph);
    default:
      return tv_fail(TV_MODEL_ERROR, "its type, number %" PRId64 ", is one that no operator takes", type);
  }
}

static tv_status read_attribute(attribute_reader *reader, tv_bytes name, tv_bytes bytes, tv_node *node) {
  TV_TRY(tv_message_parse(bytes, "an attribute", &reader->message));
  int64_t type = held_type(&reader->message);
  if (!node) {
    return type == ONNX_HOLDS_GRAPH ? read_value(reader, type) : TV_OK;
  }
  for (size_t index = 0; index < node->attributes.count; index++) {
    if (tv_bytes_are(name, node->attributes.items[index].name)) {
      return tv_fail(TV_MODEL_ERROR, "it is given twice");
    }
  }
  TV_TRY(tv_import_name(reader->scope->importer, "", name, &reader->attribute.name));
  TV_TRY(read_value(reader, type));
  return tv_node_set_attribute(node, &reader->attribute);
}

static tv_status import_attribute(const tv_scope *scope, tv_bytes bytes, tv_captures *captures,
                                  tv_node *node) {
  tv_bytes name;
  tv_argument argument;
  TV_TRY(tv_import_argument(scope, bytes, &name, &argument));
  // ONNX leaves names that start with two underscores to tools.
  if (!argument.scope || tv_bytes_start_with(name, "__")) {
    return TV_OK;
  }
  attribute_reader reader = {.scope = argument.scope, .captures = captures};
  tv_status status = read_attribute(&reader, name, argument.attribute, node);
  if (reader.attribute.type == TV_ATTRIBUTE_TENSOR) {
    tv_constant_release(reader.attribute.tensor);
  }
  tv_region_free(&reader.region);
  return tv_status_context(status, "attribute '%.*s'", TV_SHOW(name));
}

tv_status tv_import_attributes(const tv_scope *scope, const tv_message *message, tv_node *node) {
  if (tv_message_count(message, ONNX_NODE_ATTRIBUTE) > MAX_ATTRIBUTES) {
    return tv_fail(TV_LIMIT_ERROR, "it has more than %d attributes", MAX_ATTRIBUTES);
  }
  tv_captures captures = {.draft = scope->draft};
  tv_status status = TV_OK;
  for (tv_cursor entry = tv_message_each(message, ONNX_NODE_ATTRIBUTE); !status && tv_cursor_next(&entry);) {
    status = import_attribute(scope, entry.field.bytes, &captures, node);
  }
  if (!status && node) {
    status = tv_captures_attach(scope->importer, &captures, node);
  }
  tv_captures_free(&captures);
  return status;
}
