// The ONNX reader, on any bytes; then inference and the writer, on what it accepts.
#include "exercise.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  tv_graph *graph = fuzz_load(fuzz_copy(data, size));
  if (graph) {
    fuzz_inspect(graph);
    tv_graph_release(graph);
  }
  return 0;
}
