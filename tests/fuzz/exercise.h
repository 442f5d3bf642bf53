// What the fuzzers do with a model. Any error is a fine answer; a crash, a leak or a hang is not.
#pragma once

#include "graph/graph.h"

// libFuzzer's entry point, which each fuzz_*.c defines.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// A copy that ends where its memory does, so that reading one byte too far is caught.
tv_blob *fuzz_copy(const uint8_t *data, size_t size);
// NULL if the bytes are refused. Takes over the blob.
tv_graph *fuzz_load(tv_blob *bytes);
// Infers a copy's types, and writes it as ONNX. What is written must load again.
void fuzz_inspect(const tv_graph *graph);
// Builds the graph in a few ways that `choice` picks from, and runs each. An input is fed its default if it
// has one, so the file decides indices and shapes at run time too.
void fuzz_run(tv_graph *graph, uint64_t choice);
