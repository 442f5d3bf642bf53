// This folder turns ONNX's messages into a graph and back. Start with import_model.c for reading, which calls
// a file for each kind of message, and with save.c for writing. Weights stay in the file until a kernel packs
// them.
//
// This file has what the reader and the writer share: onnx.proto's numbers and sizes, and what we add to a
// file's metadata.
#pragma once

#include "base/checked.h"
#include "tensor/tensor.h"

// ModelProto
enum {
  ONNX_MODEL_IR_VERSION = 1,
  ONNX_MODEL_PRODUCER_NAME = 2,
  ONNX_MODEL_PRODUCER_VERSION = 3,
  ONNX_MODEL_DOMAIN = 4,
  ONNX_MODEL_MODEL_VERSION = 5,
  ONNX_MODEL_DOC_STRING = 6,
  ONNX_MODEL_GRAPH = 7,
  ONNX_MODEL_OPSET_IMPORT = 8,
  ONNX_MODEL_METADATA_PROPS = 14,
  ONNX_MODEL_FUNCTIONS = 25,
};

// OperatorSetIdProto
enum {
  ONNX_OPSET_DOMAIN = 1,
  ONNX_OPSET_VERSION = 2,
};

// StringStringEntryProto
enum {
  ONNX_ENTRY_KEY = 1,
  ONNX_ENTRY_VALUE = 2,
};

// GraphProto
enum {
  ONNX_GRAPH_NODE = 1,
  ONNX_GRAPH_NAME = 2,
  ONNX_GRAPH_INITIALIZER = 5,
  ONNX_GRAPH_DOC_STRING = 10,
  ONNX_GRAPH_INPUT = 11,
  ONNX_GRAPH_OUTPUT = 12,
  ONNX_GRAPH_SPARSE_INITIALIZER = 15,
};

// NodeProto
enum {
  ONNX_NODE_INPUT = 1,
  ONNX_NODE_OUTPUT = 2,
  ONNX_NODE_NAME = 3,
  ONNX_NODE_OP_TYPE = 4,
  ONNX_NODE_ATTRIBUTE = 5,
  ONNX_NODE_DOMAIN = 7,
  ONNX_NODE_OVERLOAD = 8,
  ONNX_NODE_METADATA_PROPS = 9,
};

// FunctionProto
enum {
  ONNX_FUNCTION_NAME = 1,
  ONNX_FUNCTION_INPUT = 4,
  ONNX_FUNCTION_OUTPUT = 5,
  ONNX_FUNCTION_NODE = 7,
  ONNX_FUNCTION_OPSET_IMPORT = 9,
  ONNX_FUNCTION_DOMAIN = 10,
  ONNX_FUNCTION_ATTRIBUTE_PROTO = 11,
  ONNX_FUNCTION_OVERLOAD = 13,
};

// AttributeProto
enum {
  ONNX_ATTRIBUTE_NAME = 1,
  ONNX_ATTRIBUTE_F = 2,
  ONNX_ATTRIBUTE_I = 3,
  ONNX_ATTRIBUTE_S = 4,
  ONNX_ATTRIBUTE_T = 5,
  ONNX_ATTRIBUTE_G = 6,
  ONNX_ATTRIBUTE_FLOATS = 7,
  ONNX_ATTRIBUTE_INTS = 8,
  ONNX_ATTRIBUTE_STRINGS = 9,
  ONNX_ATTRIBUTE_TP = 14,
  ONNX_ATTRIBUTE_TYPE = 20,
  ONNX_ATTRIBUTE_REF_ATTR_NAME = 21,
  ONNX_ATTRIBUTE_SPARSE_TENSOR = 22,
};

// TensorProto
enum {
  ONNX_TENSOR_DIMS = 1,
  ONNX_TENSOR_DATA_TYPE = 2,
  ONNX_TENSOR_SEGMENT = 3,
  ONNX_TENSOR_FLOAT_DATA = 4,
  ONNX_TENSOR_INT32_DATA = 5,
  ONNX_TENSOR_STRING_DATA = 6,
  ONNX_TENSOR_INT64_DATA = 7,
  ONNX_TENSOR_NAME = 8,
  ONNX_TENSOR_RAW_DATA = 9,
  ONNX_TENSOR_DOUBLE_DATA = 10,
  ONNX_TENSOR_UINT64_DATA = 11,
  ONNX_TENSOR_EXTERNAL_DATA = 13,
  ONNX_TENSOR_DATA_LOCATION = 14,
  ONNX_TENSOR_METADATA_PROPS = 16,
};

// SparseTensorProto
enum {
  ONNX_SPARSE_VALUES = 1,
  ONNX_SPARSE_INDICES = 2,
  ONNX_SPARSE_DIMS = 3,
};

// ValueInfoProto
enum {
  ONNX_VALUE_NAME = 1,
  ONNX_VALUE_TYPE = 2,
  ONNX_VALUE_METADATA_PROPS = 4,
};

// TypeProto
enum {
  ONNX_TYPE_TENSOR_TYPE = 1,
  ONNX_TYPE_SEQUENCE_TYPE = 4,
  ONNX_TYPE_MAP_TYPE = 5,
  ONNX_TYPE_OPAQUE_TYPE = 7,
  ONNX_TYPE_SPARSE_TENSOR_TYPE = 8,
  ONNX_TYPE_OPTIONAL_TYPE = 9,
};

// TypeProto.Tensor
enum {
  ONNX_TENSOR_TYPE_ELEM_TYPE = 1,
  ONNX_TENSOR_TYPE_SHAPE = 2,
};

// TypeProto.Sequence and TypeProto.Optional
enum {
  ONNX_CONTAINER_ELEM_TYPE = 1,
};

// TypeProto.Map
enum {
  ONNX_MAP_KEY_TYPE = 1,
  ONNX_MAP_VALUE_TYPE = 2,
};

// TensorShapeProto
enum {
  ONNX_SHAPE_DIM = 1,
};

// TensorShapeProto.Dimension
enum {
  ONNX_DIM_DIM_VALUE = 1,
  ONNX_DIM_DIM_PARAM = 2,
};

// AttributeProto.AttributeType
enum {
  ONNX_HOLDS_FLOAT = 1,
  ONNX_HOLDS_INT = 2,
  ONNX_HOLDS_STRING = 3,
  ONNX_HOLDS_TENSOR = 4,
  ONNX_HOLDS_GRAPH = 5,
  ONNX_HOLDS_FLOATS = 6,
  ONNX_HOLDS_INTS = 7,
  ONNX_HOLDS_STRINGS = 8,
  ONNX_HOLDS_SPARSE_TENSOR = 11,
  ONNX_HOLDS_TYPE_PROTO = 13,
};

// TensorProto.DataLocation
enum { ONNX_LOCATION_EXTERNAL = 1 };

// Before this IR version every initializer had to be listed as an input, and none could be fed.
enum { ONNX_IR_WITH_DEFAULTS = 4 };

// In a node's metadata, followed by a number: the name of a node that runs first.
#define TV_CONTROL_INPUT_KEY "tolva.control_input."
// In a node's metadata: the dtype that it was asked to compute in, by name or by a wider rule.
#define TV_NAMED_PRECISION_KEY "tolva.precision"
#define TV_BLANKET_PRECISION_KEY "tolva.precision_if_safe"
// In a .tolva file's own entries: the blanket precision of the nodes that have neither.
#define TV_USUAL_PRECISION_KEY "precision"
// Likewise for what `weights=` asks of it, where that is not what the header's TV_WEIGHTS_KEY says.
#define TV_NAMED_WEIGHTS_KEY "tolva.weights"
#define TV_BLANKET_WEIGHTS_KEY "tolva.weights_if_safe"
// In the metadata of a node that decodes a narrow weight, and is to become part of that weight again.
#define TV_DECODER_KEY "tolva.decodes_weight"
// In the metadata of an input or an initializer: the name of its format.
#define TV_FORMAT_KEY "tolva.format"
// A field that only a .tolva file has. In a node it is that node's opset. In the model it repeats, for each
// pair of the graph's header that ONNX has no place for.
#define TV_CONTAINER_FIELD 26

// Of an element in raw_data.
static inline int tv_onnx_bits(tv_dtype dtype) {
  return dtype == TV_BOOL ? 8 : tv_dtype_bits(dtype);
}

static inline size_t tv_onnx_bytes(const tv_tensor *description, int bits) {
  return (size_t)tv_divide_up(tv_tensor_count(description) * bits, 8);
}
