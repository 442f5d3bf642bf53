#include "formats/onnx/outline.h"

#include "base/checked.h"
#include "formats/io/wire.h"
#include "formats/onnx/onnx.h"

// Reading ahead doubles between these, and starts again after each tensor that is left out.
enum { LEAST_READ_BYTES = 4096, MOST_READ_BYTES = 1 << 20 };
// What is nested deeper is read whole.
enum { MAX_DEPTH = 24 };

typedef enum content { OTHER, ELEMENTS, MODEL, FUNCTION, GRAPH, NODE, ATTRIBUTE, TENSOR } content;

// The ways from a model to its tensors' elements.
static const uint8_t FIELDS[][TV_FIELD_NUMBERS] = {
    [MODEL] = {[ONNX_MODEL_GRAPH] = GRAPH, [ONNX_MODEL_FUNCTIONS] = FUNCTION},
    [FUNCTION] = {[ONNX_FUNCTION_NODE] = NODE},
    [GRAPH] = {[ONNX_GRAPH_NODE] = NODE, [ONNX_GRAPH_INITIALIZER] = TENSOR},
    [NODE] = {[ONNX_NODE_ATTRIBUTE] = ATTRIBUTE},
    [ATTRIBUTE] = {[ONNX_ATTRIBUTE_T] = TENSOR, [ONNX_ATTRIBUTE_G] = GRAPH},
    [TENSOR] = {[ONNX_TENSOR_RAW_DATA] = ELEMENTS,
                [ONNX_TENSOR_FLOAT_DATA] = ELEMENTS,
                [ONNX_TENSOR_DOUBLE_DATA] = ELEMENTS,
                [ONNX_TENSOR_INT32_DATA] = ELEMENTS,
                [ONNX_TENSOR_INT64_DATA] = ELEMENTS,
                [ONNX_TENSOR_UINT64_DATA] = ELEMENTS},
};

typedef struct reader {
  const tv_file *file;
  char *outline;
  size_t done;  // All before this has been read or left out.
  size_t ahead;
} reader;

static tv_status read_up_to(reader *self, size_t end) {
  const size_t size = tv_file_size(self->file);
  if (end <= self->done || self->done == size) {
    return TV_OK;
  }
  const size_t start = self->done;
  self->done = (size_t)tv_min(tv_max((int64_t)end, (int64_t)(start + self->ahead)), (int64_t)size);
  self->ahead = (size_t)tv_min(2 * (int64_t)self->ahead, MOST_READ_BYTES);
  return tv_file_copy(self->file, start, self->done - start, self->outline + start);
}

static size_t offset_of(const reader *self, const char *byte) {
  return (size_t)(byte - self->outline);
}

static tv_status read_content(reader *self, content kind, tv_bytes bytes, int depth) {
  const size_t end = offset_of(self, bytes.data) + bytes.size;
  if (kind == ELEMENTS && end > self->done) {
    self->done = end;
    self->ahead = LEAST_READ_BYTES;
  }
  if (kind == OTHER || depth > MAX_DEPTH) {
    return read_up_to(self, end);
  }
  while (end > self->done) {
    TV_TRY(read_up_to(self, offset_of(self, bytes.data) + TV_MAX_FIELD_HEAD_BYTES));
    uint64_t number = 0;
    tv_field field;
    if (!tv_field_next(&bytes, &number, &field)) {
      // No parser gets past this field, so the rest of its message is left out.
      return read_content(self, ELEMENTS, bytes, depth);
    }
    if (field.type == TV_WIRE_BYTES) {
      TV_TRY(read_content(self, number < TV_FIELD_NUMBERS ? FIELDS[kind][number] : OTHER, field.bytes,
                          depth + 1));
    }
  }
  return TV_OK;
}

tv_status tv_outline_read(const tv_file *file, size_t begin, size_t end, tv_blob **out_outline) {
  TV_TRY(tv_blob_allocate_sparse(tv_file_size(file), out_outline));
  reader self = {.file = file, .outline = (*out_outline)->data, .ahead = LEAST_READ_BYTES};
  tv_status status = read_up_to(&self, LEAST_READ_BYTES);
  status = status ? status : read_content(&self, MODEL, (tv_bytes){self.outline + begin, end - begin}, 0);
  if (status) {
    tv_blob_release(*out_outline);
    *out_outline = NULL;
  }
  return status;
}
