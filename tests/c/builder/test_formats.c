// A graph with formats goes through sorting, inference and cloning, whichever allocation fails.
#include "../check.h"
#include "builder/formats.h"
#include "ops/registry.h"

static tv_status add_node(tv_graph *graph, const char *type, const char *name, tv_node **out_node) {
  tv_node_spec spec = {.name = name,
                       .op = tv_registry_find(NULL, type, TV_NEWEST_OPSET),
                       .opset = TV_NEWEST_OPSET,
                       .input_count = 1,
                       .output_count = 1};
  tv_value *output = NULL;
  TV_TRY(tv_graph_add_value(graph, name, &output));
  TV_TRY(tv_graph_add_node(graph, &spec, out_node));
  tv_node_set_output(*out_node, 0, output);
  return TV_OK;
}

// x (n, 5, 6, 3) in NHWC -> `length` Relus -> GlobalMaxPool, with the nodes added from the last to the first.
static tv_status build(tv_graph *graph, int length) {
  tv_node *later = NULL;
  TV_TRY(add_node(graph, "GlobalMaxPool", "pool", &later));
  TV_TRY(tv_graph_add_output(graph, "y", later->outputs[0]));
  for (int index = 0; index < length; index++) {
    tv_node *node = NULL;
    TV_TRY(add_node(graph, "Relu", tv_phrase_format("relu%d", index).text, &node));
    tv_node_set_input(later, 0, node->outputs[0]);
    later = node;
  }
  tv_value *x = NULL;
  TV_TRY(tv_graph_add_value(graph, "x", &x));
  TV_TRY(tv_graph_add_input(graph, x));
  x->fact.type = (tv_type){.dtype = TV_FLOAT32, .format = TV_AXES_NHWC};
  tv_shape_set_known(&x->fact.type.shape, 4, (int64_t[]){1, 5, 6, 3});
  x->fact.type.shape.dims[0] = tv_dim_symbol(graph->dims, "n");
  tv_node_set_input(later, 0, x);
  TV_TRY(tv_graph_sort(graph));
  return tv_infer_with_formats(graph, NULL);
}

// The clone has lost what was inferred, so its shape shows that the Transpose is an ordinary node.
static tv_status build_and_clone(int length) {
  tv_graph *graph = NULL;
  tv_graph *clone = NULL;
  TV_TRY(tv_graph_create("chain", NULL, &graph));
  tv_status status = build(graph, length);
  status = status ? status : tv_graph_clone(graph, &clone);
  tv_graph_release(graph);
  status = status ? status : tv_graph_verify(clone);
  status = status ? status : tv_graph_infer(clone);
  if (!status) {
    const tv_shape *shape = &clone->outputs.items[0].value->fact.type.shape;
    CHECK_TEXT(tv_dim_symbol_name(shape->dims[0]), "n");
    CHECK(shape->rank == 4 && tv_dim_is(shape->dims[1], 3) && tv_dim_is(shape->dims[3], 1));
  }
  tv_graph_release(clone);
  return status;
}

static void test_a_deep_graph_needs_no_deep_stack(void) {
  CHECK(build_and_clone(100000) == TV_OK);
}

static void test_any_allocation_may_fail(void) {
  for (int64_t allowed = 0, left = -1; left < 0; allowed++) {
    tv_memory_fail_after(allowed);
    tv_status status = build_and_clone(200);
    left = tv_memory_fail_after(-1);
    CHECK(left < 0 ? status != TV_OK && tv_status_code(status) == TV_LIMIT_ERROR : status == TV_OK);
    tv_status_free(status);
  }
}

int main(void) {
  RUN(test_a_deep_graph_needs_no_deep_stack);
  RUN(test_any_allocation_may_fail);
  return check_report();
}
