// This folder reads and writes models. io/ has files and protobuf's wire format, container/ the .tolva file
// around a graph, contrib/ the operators of other domains, and onnx/ the importer and the exporter. Start
// with this file for reading, and with onnx/save.h for writing.
//
// A file is untrusted: whatever is wrong with it is an error that says what.
#pragma once

#include "graph/graph.h"

// Both give a sorted, verified graph whose types are yet to be inferred. Its large constants refer to the
// file, or to `bytes`, which is retained, until tv_graph_detach. Those of a `mapped` file always do.
// `pool` may be NULL; its threads help to read a .tolva file.
TV_MUST_USE tv_status tv_load_file(const char *path, bool mapped, tv_pool *pool, tv_graph **out_graph);
// `folder` is where external data lies, or NULL if there may be none.
TV_MUST_USE tv_status tv_load_bytes(tv_blob *bytes, const char *folder, tv_graph **out_graph);

// float32 weights that lie at `offset` in a file of any format, dense and little-endian. They are `stored_as`
// "float32" or in an encoding such as "bfloat16", which they keep. They refer to the file as a graph's
// constants do.
TV_MUST_USE tv_status tv_load_weights(const char *path, size_t offset, const tv_tensor *description,
                                      const char *stored_as, tv_constant **out_constant);
