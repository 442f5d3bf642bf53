// Layers that carry a state along a sequence.
#include "ops/recurrent.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

#include "ops/registry.h"

tv_cell tv_recurrent_cell(const tv_node *node) {
  return tv_op_is(node->op, NULL, "LSTM")  ? TV_CELL_LSTM
         : tv_op_is(node->op, NULL, "GRU") ? TV_CELL_GRU
                                           : TV_CELL_PLAIN;
}

static int direction_count(const tv_node *node) {
  return tv_node_text_is(node, "direction", "bidirectional") ? 2 : 1;
}

static const struct {
  const char *name;
  int parameters;
  float alpha;
  float beta;
  bool lacks_defaults;  // ONNX Runtime takes zeros for these, and other engines do not.
} gate_kinds[TV_GATE_KIND_COUNT] = {
    {"Sigmoid", 0, 0, 0, false},
    {"Tanh", 0, 0, 0, false},
    {"Relu", 0, 0, 0, false},
    {"LeakyRelu", 1, 0.01F, 0, false},
    {"HardSigmoid", 2, 0.2F, 0.5F, false},
    {"Affine", 2, .lacks_defaults = true},
    {"ThresholdedRelu", 1, .lacks_defaults = true},
    {"ScaledTanh", 2, .lacks_defaults = true},
    {"Elu", 1, 1, 0, false},
    {"Softsign", 0, 0, 0, false},
    {"Softplus", 0, 0, 0, false},
};

static tv_status find_gate_kind(const tv_string *name, tv_gate_kind *out_kind) {
  for (int kind = 0; name != NULL && kind < TV_GATE_KIND_COUNT; kind++) {
    if (strcasecmp(name->bytes, gate_kinds[kind].name) == 0) {
      *out_kind = (tv_gate_kind)kind;
      return TV_OK;
    }
  }
  return tv_fail(TV_MODEL_ERROR, "activations names the unknown function '%.40s'",
                 name != NULL ? name->bytes : "");
}

// The functions that take a parameter use up its list in turn.
static float next_parameter(tv_floats *list, bool takes, float fallback) {
  if (!takes || list->count == 0) {
    return fallback;
  }
  list->count--;
  return *list->items++;
}

tv_status tv_recurrent_functions(const tv_node *node, tv_gate_functions *out_functions) {
  const tv_cell cell = tv_recurrent_cell(node);
  const int each = cell == TV_CELL_PLAIN ? 1 : (int)cell - 1;
  const int wanted = each * direction_count(node);
  const tv_attribute *names = tv_node_attribute(node, "activations");
  const int64_t given = names != NULL ? names->count : 0;
  tv_floats alphas = tv_node_floats(node, "activation_alpha");
  tv_floats betas = tv_node_floats(node, "activation_beta");
  if (given != 0 && given != wanted && given != 2 * each) {
    return tv_fail(TV_MODEL_ERROR, "activations has %" PRId64 " items, but needs %d", given, wanted);
  }
  for (int index = 0; index < wanted; index++) {
    tv_gate_kind kind = index % each == 0 && cell != TV_CELL_PLAIN ? TV_GATE_SIGMOID : TV_GATE_TANH;
    if (given != 0) {
      TV_TRY(find_gate_kind(names->strings[index], &kind));
    }
    if (gate_kinds[kind].lacks_defaults &&
        (alphas.count == 0 || (betas.count == 0 && gate_kinds[kind].parameters > 1))) {
      return tv_fail(TV_MODEL_ERROR, "the activation %s needs its value in activation_%s",
                     gate_kinds[kind].name, alphas.count == 0 ? "alpha" : "beta");
    }
    const float alpha = next_parameter(&alphas, gate_kinds[kind].parameters > 0, gate_kinds[kind].alpha);
    const float beta = next_parameter(&betas, gate_kinds[kind].parameters > 1, gate_kinds[kind].beta);
    out_functions->of[index / each][index % each] = (tv_gate_function){kind, alpha, beta};
  }
  return TV_OK;
}

static tv_status check_shape(const tv_infer *infer, int input, const tv_shape *expected) {
  TV_TRY(tv_infer_check_rank(infer, input, expected->rank, expected->rank));
  for (int axis = 0; axis < expected->rank; axis++) {
    TV_TRY(tv_infer_check_dim(infer, input, axis, expected->dims[axis]));
  }
  return TV_OK;
}

float tv_recurrent_clip(const tv_node *node) {
  const tv_attribute *clip = tv_node_attribute(node, "clip");
  return clip != NULL && clip->number > 0 ? clip->number : INFINITY;
}

static tv_status infer_recurrent(tv_infer *infer) {
  const tv_shape *x = tv_infer_shape(infer, TV_RECURRENT_X);
  const bool batch_first = tv_node_int(infer->node, "layout") != 0;
  const tv_attribute *stated = tv_node_attribute(infer->node, "hidden_size");
  const tv_dim hidden =
      stated != NULL ? tv_dim_of(stated->integer) : tv_shape_dim(tv_infer_shape(infer, TV_RECURRENT_R), 2);
  if (tv_dim_is_known(hidden) && (hidden.value < 1 || hidden.value > INT32_MAX)) {
    return tv_fail(TV_MODEL_ERROR, "the hidden size is %" PRId64 ", but must be from 1 to %d", hidden.value,
                   INT32_MAX);
  }
  const tv_dim directions = tv_dim_of(direction_count(infer->node));
  const tv_dim steps = tv_shape_dim(x, batch_first ? 1 : 0);
  const tv_dim batch = tv_shape_dim(x, batch_first ? 0 : 1);
  const tv_dim gates = tv_dim_multiply(infer->dims, hidden, tv_dim_of(tv_recurrent_cell(infer->node)));
  const tv_shape state = {3, {batch_first ? batch : directions, batch_first ? directions : batch, hidden}};
  tv_gate_functions functions;
  TV_TRY(tv_recurrent_functions(infer->node, &functions));
  TV_TRY(tv_infer_check_rank(infer, TV_RECURRENT_X, 3, 3));
  TV_TRY(check_shape(infer, TV_RECURRENT_W, &(tv_shape){3, {directions, gates, tv_shape_dim(x, 2)}}));
  TV_TRY(check_shape(infer, TV_RECURRENT_R, &(tv_shape){3, {directions, gates, hidden}}));
  TV_TRY(check_shape(infer, TV_RECURRENT_B,
                     &(tv_shape){2, {directions, tv_dim_add(infer->dims, gates, gates)}}));
  TV_TRY(check_shape(infer, TV_RECURRENT_LENGTHS, &(tv_shape){1, {batch}}));
  TV_TRY(check_shape(infer, TV_RECURRENT_H, &state));
  TV_TRY(check_shape(infer, TV_RECURRENT_C, &state));
  TV_TRY(check_shape(infer, TV_RECURRENT_PEEPHOLES,
                     &(tv_shape){2, {directions, tv_dim_multiply(infer->dims, hidden, tv_dim_of(3))}}));
  const tv_shape all = batch_first ? (tv_shape){4, {batch, steps, directions, hidden}}
                                   : (tv_shape){4, {steps, directions, batch, hidden}};
  for (int output = 0; output < infer->output_count; output++) {
    *tv_infer_output_shape(infer, output) = output == 0 ? all : state;
  }
  return TV_OK;
}

// clang-format off
#define REAL(name) TV_PORT(name, TV_FLOATS, 'T', 0)
#define MAYBE(name) TV_PORT(name, TV_FLOATS, 'T', TV_OPTIONAL)
#define INPUTS \
  REAL("X"), REAL("W"), REAL("R"), MAYBE("B"), TV_PORT("sequence_lens", TV_ONLY(TV_INT32), 0, TV_OPTIONAL), MAYBE("initial_h")
#define ATTRIBUTES                                                                                            \
  {TV_MAYBE("activation_alpha", FLOATS)}, {TV_MAYBE("activation_beta", FLOATS)}, \
  {TV_MAYBE("clip", FLOAT)}, {TV_TEXT("direction", "forward"), .choices = "forward|reverse|bidirectional"},   \
  {TV_MAYBE("hidden_size", INT)}, {TV_INT("layout", 0), .choices = "0|1", .since = 14}
// clang-format on

static const tv_string tanh_name = {4, {"Tanh"}};
static const tv_string *const two_tanhs[] = {&tanh_name, &tanh_name};

static const tv_op ops[] = {
    {.name = "RNN",
     .since = 7,
     .summary = "Runs a layer of plain recurrent cells along a sequence.",
     .inputs = TV_PORTS(INPUTS),
     .outputs = TV_PORTS(MAYBE("Y"), MAYBE("Y_h")),
     .attributes = TV_ATTRIBUTES(
         ATTRIBUTES,
         {.value = {.name = "activations", .type = TV_ATTRIBUTE_STRINGS, .count = 2, .strings = two_tanhs},
          .has_default = true}),
     .infer = infer_recurrent},
    {.name = "GRU",
     .since = 7,
     .summary = "Runs a layer of gated recurrent units along a sequence.",
     .inputs = TV_PORTS(INPUTS),
     .outputs = TV_PORTS(MAYBE("Y"), MAYBE("Y_h")),
     .attributes =
         TV_ATTRIBUTES(ATTRIBUTES, {TV_MAYBE("activations", STRINGS)}, {TV_INT("linear_before_reset", 0)}),
     .infer = infer_recurrent},
    {.name = "LSTM",
     .since = 7,
     .summary = "Runs a layer of long short-term memory cells along a sequence.",
     .inputs = TV_PORTS(INPUTS, MAYBE("initial_c"), MAYBE("P")),
     .outputs = TV_PORTS(MAYBE("Y"), MAYBE("Y_h"), MAYBE("Y_c")),
     .attributes = TV_ATTRIBUTES(ATTRIBUTES, {TV_MAYBE("activations", STRINGS)}, {TV_INT("input_forget", 0)}),
     .infer = infer_recurrent},
};

TV_DEFINE_OPS(recurrent, ops);
