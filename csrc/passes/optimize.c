#include "passes/optimize.h"

#include "graph/infer.h"

tv_status tv_optimize(tv_graph *graph) {
  return tv_graph_infer(graph);
}
