// TensorProtos and TypeProtos.
#include "base/checked.h"
#include "formats/container/container.h"
#include "formats/onnx/export.h"
#include "tensor/encoding.h"

// Tools read shapes and axes from the model itself, so small tensors stay in it.
enum { MIN_EXTERNAL_BYTES = 1024 };
// A page, so that a runtime can map each tensor.
enum { EXTERNAL_ALIGNMENT = 4096 };

void tv_export_entry(tv_writer *writer, int field, const char *key, const char *value) {
  size_t entry = tv_write_begin(writer, field);
  tv_write_text(writer, ONNX_ENTRY_KEY, key);
  tv_write_text(writer, ONNX_ENTRY_VALUE, value);
  tv_write_end(writer, entry);
}

void tv_export_format(tv_exporter *exporter, int field, tv_axis_labels format) {
  if (format != TV_AXES_ND) {
    exporter->has_metadata = true;
    tv_export_entry(&exporter->model, field, TV_FORMAT_KEY, tv_axis_labels_name(format));
  }
}

static void write_packed(tv_writer *writer, const tv_tensor *tensor, int bits) {
  const uint8_t *elements = tensor->data;
  uint8_t chunk[4096];
  size_t size = 0;
  unsigned pending = 0;
  int pending_bits = 0;
  for (int64_t index = 0, count = tv_tensor_count(tensor); index < count; index++) {
    pending |= (elements[index] & ((1U << bits) - 1)) << pending_bits;
    pending_bits += bits;
    if (pending_bits >= 8) {
      chunk[size++] = (uint8_t)pending;
      pending >>= 8;
      pending_bits -= 8;
    }
    if (size == sizeof chunk) {
      tv_write_raw(writer, chunk, size);
      size = 0;
    }
  }
  if (pending_bits > 0) {
    chunk[size++] = (uint8_t)pending;
  }
  tv_write_raw(writer, chunk, size);
}

static void write_elements(tv_writer *writer, const tv_constant *constant, size_t size) {
  tv_tensor tensor;
  if (tv_writer_is_measuring(writer)) {
    tv_write_raw(writer, NULL, size);
  } else if (!writer->status && tv_writer_check(writer, tv_constant_load(constant, &tensor))) {
    if (tv_onnx_bits(tensor.dtype) < 8) {
      write_packed(writer, &tensor, tv_onnx_bits(tensor.dtype));
    } else {
      tv_write_raw(writer, tensor.data, size);
    }
    tv_tensor_release(&tensor);
  }
}

static void write_strings(tv_writer *writer, const tv_constant *constant) {
  tv_tensor tensor;
  if (writer->status || !tv_writer_check(writer, tv_constant_load(constant, &tensor))) {
    return;
  }
  const tv_string *const *strings = tensor.data;
  for (int64_t index = 0, count = tv_tensor_count(&tensor); index < count; index++) {
    const tv_string *string = strings[index];
    tv_write_bytes(writer, ONNX_TENSOR_STRING_DATA, string ? string->bytes : "", string ? string->length : 0);
  }
  tv_tensor_release(&tensor);
}

// Returns its offset. A .tolva file has a constant once, however many tensors it stands for.
static size_t write_data(tv_exporter *exporter, const tv_constant *constant, size_t size) {
  static const char zeros[EXTERNAL_ALIGNMENT] = {0};
  tv_writer *data = &exporter->data;
  const size_t *earlier = tv_map_get(&exporter->offsets, &constant->identity, sizeof constant->identity);
  if (earlier) {
    return *earlier;
  }
  size_t alignment = exporter->container ? TV_CONTAINER_ALIGNMENT : EXTERNAL_ALIGNMENT;
  tv_write_raw(data, zeros, (alignment - data->size % alignment) % alignment);
  const size_t offset = data->size;
  if (exporter->container) {
    size_t *noted = tv_region_copy(&exporter->graph->region, &offset, 1, sizeof offset);
    tv_writer_check(
        data, noted ? tv_map_put(&exporter->offsets, &constant->identity, sizeof constant->identity, noted)
                    : tv_out_of_memory());
  }
  write_elements(data, constant, size);
  tv_writer_check(&exporter->model, tv_writer_finish(data));
  return offset;
}

static void write_external(tv_exporter *exporter, const tv_constant *constant, size_t size) {
  tv_writer *model = &exporter->model;
  const bool is_encoded = exporter->container && constant->stored;
  if (!exporter->container) {
    tv_export_entry(model, ONNX_TENSOR_EXTERNAL_DATA, "location", exporter->data_location);
  }
  if (is_encoded) {
    tv_export_entry(model, ONNX_TENSOR_EXTERNAL_DATA, "encoding",
                    tv_encoding_phrase(constant->encoding).text);
    constant = constant->stored;
    size = tv_tensor_bytes(&constant->tensor);
  }
  const size_t offset = write_data(exporter, constant, size);
  tv_export_entry(model, ONNX_TENSOR_EXTERNAL_DATA, "offset", tv_phrase_format("%zu", offset).text);
  if (is_encoded || !exporter->container) {
    tv_export_entry(model, ONNX_TENSOR_EXTERNAL_DATA, "length", tv_phrase_format("%zu", size).text);
  }
  tv_write_int(model, ONNX_TENSOR_DATA_LOCATION, ONNX_LOCATION_EXTERNAL);
}

// A small tensor is read into memory at once anyway, and only an external one can have an encoding. Rounding
// a weight to blocks for a second time would not give the same.
static bool is_external(const tv_exporter *exporter, const tv_constant *constant, size_t size) {
  if (!exporter->container) {
    return exporter->data_location && size >= MIN_EXTERNAL_BYTES;
  }
  return size > TV_SMALL_CONSTANT_BYTES || constant->encoding.block > 0 ||
         (constant->stored && size >= MIN_EXTERNAL_BYTES);
}

void tv_export_tensor(tv_exporter *exporter, int field, const char *name, const tv_constant *constant,
                      tv_axis_labels format) {
  tv_writer *writer = &exporter->model;
  const tv_tensor *description = &constant->tensor;
  size_t tensor = tv_write_begin(writer, field);
  for (int axis = 0; axis < description->rank; axis++) {
    tv_write_int(writer, ONNX_TENSOR_DIMS, description->dims[axis]);
  }
  tv_write_int(writer, ONNX_TENSOR_DATA_TYPE, description->dtype);
  tv_write_text(writer, ONNX_TENSOR_NAME, name);
  size_t size = tv_onnx_bytes(description, tv_onnx_bits(description->dtype));
  if (description->dtype == TV_STRING) {
    write_strings(writer, constant);
  } else if (is_external(exporter, constant, size) && !writer->status) {
    write_external(exporter, constant, size);
  } else {
    size_t raw = tv_write_begin(writer, ONNX_TENSOR_RAW_DATA);
    write_elements(writer, constant, size);
    tv_write_end(writer, raw);
  }
  tv_export_format(exporter, ONNX_TENSOR_METADATA_PROPS, format);
  tv_write_end(writer, tensor);
}

static void write_dim(tv_writer *writer, tv_dim dim) {
  size_t message = tv_write_begin(writer, ONNX_SHAPE_DIM);
  if (tv_dim_is_known(dim)) {
    tv_write_int(writer, ONNX_DIM_DIM_VALUE, dim.value);
  } else if (tv_dim_is_determined(dim)) {
    tv_text text = {0};
    tv_dim_print(dim, &text);
    tv_writer_check(writer, text.failed ? tv_out_of_memory() : TV_OK);
    tv_write_text(writer, ONNX_DIM_DIM_PARAM, tv_text_get(&text));
    tv_text_free(&text);
  }
  tv_write_end(writer, message);
}

static void write_tensor_type(tv_writer *writer, const tv_type *type) {
  size_t message = tv_write_begin(writer, ONNX_TYPE_TENSOR_TYPE);
  tv_write_int(writer, ONNX_TENSOR_TYPE_ELEM_TYPE, type->dtype);
  if (tv_shape_has_rank(&type->shape)) {
    size_t shape = tv_write_begin(writer, ONNX_TENSOR_TYPE_SHAPE);
    for (int axis = 0; axis < type->shape.rank; axis++) {
      write_dim(writer, type->shape.dims[axis]);
    }
    tv_write_end(writer, shape);
  }
  tv_write_end(writer, message);
}

void tv_export_type(tv_writer *writer, int field, const tv_type *type) {
  size_t message = tv_write_begin(writer, field);
  tv_type content = *type;
  if (type->optional || type->kind == TV_SEQUENCE) {
    size_t container =
        tv_write_begin(writer, type->optional ? ONNX_TYPE_OPTIONAL_TYPE : ONNX_TYPE_SEQUENCE_TYPE);
    content.optional = false;
    content.kind = type->optional ? type->kind : type->key_dtype ? TV_MAP : TV_TENSOR;
    tv_export_type(writer, ONNX_CONTAINER_ELEM_TYPE, &content);
    tv_write_end(writer, container);
  } else if (type->kind == TV_MAP) {
    size_t map = tv_write_begin(writer, ONNX_TYPE_MAP_TYPE);
    tv_write_int(writer, ONNX_MAP_KEY_TYPE, type->key_dtype);
    content.kind = TV_TENSOR;
    tv_export_type(writer, ONNX_MAP_VALUE_TYPE, &content);
    tv_write_end(writer, map);
  } else {
    write_tensor_type(writer, type);
  }
  tv_write_end(writer, message);
}
