// Softmax and LogSoftmax, as ONNX's own function bodies spell them out.
#include "passes/fuse/fuse.h"
#include "passes/rewrite/pattern.h"

// The one axis, counted from 0, that a reduction takes and keeps; or else -1.
static int kept_axis(const tv_node *reduction) {
  const int rank = tv_value_shape(tv_node_input(reduction, 0))->rank;
  tv_known_ints axes;
  if (rank < 1 || tv_node_int(reduction, "keepdims") == 0 ||
      !tv_node_known_ints(reduction, 1, "axes", &axes) || axes.count != 1) {
    return -1;
  }
  return (int)(axes.items[0] + rank) % rank;
}

static bool fuse_softmax(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  const int axis = kept_axis(tv_match_node(match, "largest"));
  if (axis < 0 || axis != kept_axis(tv_match_node(match, "sum"))) {
    return false;
  }
  tv_edit_replace_root(edit, TV_ADD(edit, tv_node_is(edit->root, "Div") ? "Softmax" : "LogSoftmax", {x},
                                    {TV_SET_INT("axis", axis)}));
  return true;
}

#define SHIFTED "Sub(x, largest=ReduceMax(x))"

static const tv_fusion FUSIONS[] = {
    {"Div(powers=Exp(" SHIFTED "), sum=ReduceSum(powers))", fuse_softmax},
    {"Sub(shifted=" SHIFTED ", Log(sum=ReduceSum(Exp(shifted))))", fuse_softmax},
};

tv_status tv_fuse_softmax(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
