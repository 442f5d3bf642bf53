// Writing a graph as ONNX. The same graph always gives the same bytes.
//
// The graph must be sorted and verified, and is only read. Its nodes may speak different opsets: the file
// gets the lowest that expresses them all, older nodes are converted to it, and one that cannot be is a
// TV_UNSUPPORTED that says why. Control edges and formats go into metadata, from which load.h restores them.
#pragma once

#include "graph/graph.h"

// The most that protobuf, and so any other tool, reads.
#define TV_MAX_PROTOBUF_BYTES ((size_t)INT32_MAX)

// In ONNX, a model past TV_MAX_PROTOBUF_BYTES is a TV_LIMIT_ERROR. A .tolva file gets no packed weights.
TV_MUST_USE tv_status tv_save_bytes(const tv_graph *graph, bool as_container, tv_blob **out_bytes);
// Whatever happens, `path` holds either its old contents or the whole new model. If that would be larger than
// `max_bytes`, normally TV_MAX_PROTOBUF_BYTES, the weights go into a file beside it; see data_file.h.
TV_MUST_USE tv_status tv_save_file(const tv_graph *graph, const char *path, size_t max_bytes);
