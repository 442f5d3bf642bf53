// The config parser, and the matching of its rules against a graph's nodes. What is not UTF-8 must be
// refused.
#include <stdlib.h>

#include "base/unicode.h"
#include "exercise.h"
#include "ops/registry.h"
#include "passes/precision/rules.h"

static tv_status create_graph(tv_graph **out_graph) {
  static const char *const NODES[][2] = {{"conv1", "Conv"},
                                         {"head/fc", "Gemm"},
                                         {"a=b [c]#2", "Softmax"},
                                         {"\xe5\xb1\x82/aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "Relu"}};
  TV_TRY(tv_graph_create("graph", NULL, out_graph));
  for (size_t index = 0; index < TV_COUNT_OF(NODES); index++) {
    const tv_node_spec spec = {.name = NODES[index][0],
                               .op = tv_registry_find(NULL, NODES[index][1], TV_NEWEST_OPSET),
                               .opset = TV_NEWEST_OPSET};
    tv_node *node = NULL;
    TV_TRY(tv_graph_add_node(*out_graph, &spec, &node));
  }
  return TV_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static tv_graph *graph;
  if (!graph && create_graph(&graph) != TV_OK) {
    abort();
  }
  tv_precision_rules rules = {0};
  const char *text = (const char *)data;
  tv_status status = tv_precision_parse_config(&rules, text, size);
  if (!status && size > 0 && !tv_utf8_is_valid(text, text + size)) {
    abort();
  }
  tv_status_free(status ? status : tv_precision_apply(&rules, graph));
  tv_region_free(&rules.region);
  return 0;
}
