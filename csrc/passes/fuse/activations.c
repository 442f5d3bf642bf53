// Activations as exporters spell them out. Doubles are left alone: the fused forms are only as exact as
// floats.
#include <math.h>

#include "passes/fuse/fuse.h"
#include "passes/rewrite/pattern.h"

// Files write 1/6 with as few as six digits.
#define SIXTH_TOLERANCE 4e-7

static bool replace_by(const tv_match *match, tv_edit *edit, tv_draft draft) {
  draft.inputs[0] = tv_match_value(match, "x");
  if (!tv_dtypes_have(TV_FLOATS_TO_32, tv_value_dtype(draft.inputs[0]))) {
    return false;
  }
  tv_edit_replace_root(edit, tv_edit_add(edit, &draft));
  return true;
}

static bool fuse_gelu(const tv_match *match, tv_edit *edit) {
  return replace_by(match, edit, (tv_draft){.op = "Gelu"});
}

static bool fuse_tanh_gelu(const tv_match *match, tv_edit *edit) {
  return replace_by(match, edit,
                    (tv_draft){.op = "Gelu", .attributes = {TV_SET_TEXT("approximate", "tanh")}});
}

static bool fuse_swish(const tv_match *match, tv_edit *edit) {
  const tv_value *factor = tv_match_value(match, "alpha");
  double alpha = 1;
  if (factor != NULL &&
      (!tv_value_number(factor, &alpha) ||
       !tv_shape_equal(tv_value_shape(tv_match_value(match, "x")), tv_value_shape(edit->root->outputs[0])))) {
    return false;
  }
  return replace_by(match, edit,
                    (tv_draft){.op = "Swish", .attributes = {TV_SET_FLOAT("alpha", (float)alpha)}});
}

static bool fuse_hard_sigmoid(const tv_match *match, tv_edit *edit) {
  return replace_by(match, edit,
                    (tv_draft){.op = "HardSigmoid",
                               .attributes = {TV_SET_FLOAT("alpha", 1.0F / 6), TV_SET_FLOAT("beta", 0.5F)}});
}

static bool fuse_hard_swish(const tv_match *match, tv_edit *edit) {
  const tv_node *gate = tv_match_node(match, "gate");
  if (gate != NULL && !(fabs(tv_node_float(gate, "alpha") - 1.0 / 6) <= SIXTH_TOLERANCE &&
                        tv_node_float(gate, "beta") == 0.5F)) {
    return false;
  }
  return replace_by(match, edit, (tv_draft){.op = "HardSwish"});
}

static bool fuse_mish(const tv_match *match, tv_edit *edit) {
  return replace_by(match, edit, (tv_draft){.op = "Mish"});
}

#define ERF_GATE "Add(Erf(Div(x, 1.41421356) | Mul(x, 0.70710678)), 1)"
#define CUBIC_TERM "Mul(Pow(x, 3), 0.044715) | Mul(Mul(x, x), x, 0.044715) | Mul(Mul(x, 0.044715), x, x)"
#define TANH_ARGUMENT      \
  "Mul(Add(x, " CUBIC_TERM \
  "), 0.79788456)"         \
  "| Mul(x, 0.79788456, Add(Mul(x, x, 0.044715), 1))"
#define TANH_GATE "Add(Tanh(" TANH_ARGUMENT "), 1)"
#define HALF_OF(gate) "Mul(x, 0.5, " gate ") | Mul(Div(x, 2), " gate ") | Mul(x, Div(" gate ", 2))"
#define RELU6_GATE "Clip(Add(x, 3), 0, 6)"

static const tv_fusion FUSIONS[] = {
    {HALF_OF(ERF_GATE), fuse_gelu},
    {HALF_OF(TANH_GATE), fuse_tanh_gelu},
    {"Mul(x, Sigmoid(Mul?(x, #alpha)))", fuse_swish},
    {"Div(Mul(x, " RELU6_GATE "), 6) | Mul(x, " RELU6_GATE ", 0.16666667)", fuse_hard_swish},
    {"Mul(x, gate=HardSigmoid(x))", fuse_hard_swish},
    {"Div(" RELU6_GATE ", 6) | Mul(" RELU6_GATE ", 0.16666667)", fuse_hard_sigmoid},
    {"Mul(x, Tanh(Softplus(x)))", fuse_mish},
};

tv_status tv_fuse_activations(tv_graph *graph) {
  return tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS));
}
