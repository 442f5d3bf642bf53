// TypeProtos. Ours are flat, and hold every type that a standard operator can make or take:
// [optional] [sequence of] [map to] tensor.
#include <inttypes.h>

#include "formats/onnx/import.h"

tv_status tv_import_dtype(int64_t number, tv_dtype *out_dtype) {
  if (number != TV_UNDEFINED && !tv_dtype_is_valid(number)) {
    return tv_fail(TV_MODEL_ERROR, "its element type, number %" PRId64 ", is unknown", number);
  }
  *out_dtype = (tv_dtype)number;
  return TV_OK;
}

static tv_status import_dim(tv_importer *importer, tv_bytes bytes, tv_dim *out_dim) {
  tv_message dim;
  TV_TRY(tv_message_parse(bytes, "a dimension", &dim));
  tv_bytes symbol = tv_message_bytes(&dim, ONNX_DIM_DIM_PARAM);
  int64_t size = tv_message_int(&dim, ONNX_DIM_DIM_VALUE);
  *out_dim = tv_dim_unknown();
  if (symbol.size > 0 && !tv_bytes_are(symbol, "?")) {
    const char *name = NULL;
    TV_TRY(tv_import_name(importer, "", symbol, &name));
    *out_dim = tv_dim_symbol(importer->dims, name);
  } else if (tv_message_has(&dim, ONNX_DIM_DIM_VALUE) && size >= 0) {
    *out_dim = tv_dim_of(size);
  }
  return TV_OK;
}

static tv_status import_tensor_type(tv_importer *importer, tv_bytes bytes, tv_type *type) {
  tv_message message;
  TV_TRY(tv_message_parse(bytes, "a tensor's type", &message));
  TV_TRY(tv_import_dtype(tv_message_int(&message, ONNX_TENSOR_TYPE_ELEM_TYPE), &type->dtype));
  if (!tv_message_has(&message, ONNX_TENSOR_TYPE_SHAPE)) {
    return TV_OK;
  }
  TV_TRY(tv_message_parse(tv_message_bytes(&message, ONNX_TENSOR_TYPE_SHAPE), "a shape", &message));
  TV_TRY(tv_shape_set_unknown(&type->shape, (int64_t)tv_message_count(&message, ONNX_SHAPE_DIM)));
  for (tv_cursor dim = tv_message_each(&message, ONNX_SHAPE_DIM); tv_cursor_next(&dim);) {
    TV_TRY(import_dim(importer, dim.field.bytes, &type->shape.dims[dim.index]));
  }
  return TV_OK;
}

// Moves from a container's TypeProto to that of its contents.
static tv_status unwrap(tv_message *type, int container_field, int content_field, tv_message *out_container) {
  TV_TRY(tv_message_parse(tv_message_bytes(type, container_field), "a type", out_container));
  return tv_message_parse(tv_message_bytes(out_container, content_field), "a type", type);
}

tv_status tv_import_type(tv_importer *importer, tv_bytes bytes, tv_type *out_type) {
  *out_type = (tv_type){.kind = TV_TENSOR, .shape.rank = TV_UNKNOWN_RANK};
  tv_message type;
  tv_message container;
  TV_TRY(tv_message_parse(bytes, "a type", &type));
  if (tv_message_has(&type, ONNX_TYPE_OPTIONAL_TYPE)) {
    TV_TRY(unwrap(&type, ONNX_TYPE_OPTIONAL_TYPE, ONNX_CONTAINER_ELEM_TYPE, &container));
    out_type->optional = true;
  }
  if (tv_message_has(&type, ONNX_TYPE_SEQUENCE_TYPE)) {
    TV_TRY(unwrap(&type, ONNX_TYPE_SEQUENCE_TYPE, ONNX_CONTAINER_ELEM_TYPE, &container));
    out_type->kind = TV_SEQUENCE;
  }
  if (tv_message_has(&type, ONNX_TYPE_MAP_TYPE)) {
    TV_TRY(unwrap(&type, ONNX_TYPE_MAP_TYPE, ONNX_MAP_VALUE_TYPE, &container));
    TV_TRY(tv_import_dtype(tv_message_int(&container, ONNX_MAP_KEY_TYPE), &out_type->key_dtype));
    out_type->kind = out_type->kind == TV_SEQUENCE ? TV_SEQUENCE : TV_MAP;
  }
  if (tv_message_has(&type, ONNX_TYPE_OPTIONAL_TYPE) || tv_message_has(&type, ONNX_TYPE_SEQUENCE_TYPE) ||
      tv_message_has(&type, ONNX_TYPE_MAP_TYPE) || tv_message_has(&type, ONNX_TYPE_OPAQUE_TYPE)) {
    return tv_fail(TV_UNSUPPORTED, "opaque types, and containers nested in this way, are not supported");
  }
  bool sparse = tv_message_has(&type, ONNX_TYPE_SPARSE_TENSOR_TYPE);
  return import_tensor_type(
      importer, tv_message_bytes(&type, sparse ? ONNX_TYPE_SPARSE_TENSOR_TYPE : ONNX_TYPE_TENSOR_TYPE),
      out_type);
}

tv_status tv_import_format(const tv_message *owner, int field, tv_axis_labels *out_format) {
  for (tv_cursor entry = tv_message_each(owner, field); tv_cursor_next(&entry);) {
    tv_bytes key;
    tv_bytes value;
    TV_TRY(tv_import_entry(entry.field.bytes, &key, &value));
    if (tv_bytes_are(key, TV_FORMAT_KEY) &&
        !tv_axis_labels_from_name(tv_phrase_format("%.*s", TV_SHOW(value)).text, out_format)) {
      return tv_fail(TV_MODEL_ERROR, "its format '%.*s' is unknown", TV_SHOW(value));
    }
  }
  return TV_OK;
}
