// A prototype says whether its operator is sensitive. The rest depends on a node's neighbours, and is found
// by letting traits spread along the edges: a mask's -3e38 is a hazard all the way to the softmax that
// consumes it.
#include "passes/precision/hazards.h"

#include <string.h>

#include "base/memory.h"
#include "ops/fused.h"
#include "passes/rewrite/query.h"
#include "tensor/numbers.h"

enum {
  FROM_DATA = 1 << 0,
  FROM_SIZES = 1 << 1,
  HUGE_VALUES = 1 << 2,     // Comes from a constant near or past float16's largest number.
  EXTREME_VALUES = 1 << 3,  // The same for bfloat16, which rounds float32's largest to infinity.
  WIDE_RANGE = 1 << 4,      // May be far larger or smaller than ordinary activations.
  MUST_BE_EXACT = 1 << 5,   // Becomes an index, a size, an angle or an exponent.
  MEASURED = 1 << 6,
};

// Each list has a space on both sides of every name.
static const char MOVERS[] =
    " Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterND"
    " Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze ";
static const char WIDENERS[] =
    " Cosh CumProd CumSum Det DFT Exp Expm1 Pow Reciprocal ReduceL1 ReduceProd ReduceSum ReduceSumSquare Sinh"
    " STFT Tan ";
// Their results are moderate, whatever comes in.
static const char NORMALIZERS[] =
    " Attention Cos Erf FusedAttention GroupNormalization HardSigmoid InstanceNormalization "
    "LayerNormalization"
    " Log Log1p LpNormalization MeanVarianceNormalization RMSNormalization Sigmoid Sin Softmax Tanh ";

static bool is_among(const tv_node *node, const char *names) {
  return strstr(names, tv_phrase_format(" %s ", node->op->name).text) != NULL;
}

bool tv_node_only_moves(const tv_node *node) {
  const bool reduces = tv_node_attribute(node, "reduction") && !tv_node_text_is(node, "reduction", "none");
  return is_among(node, MOVERS) && !reduces;
}

// A learnt layer, which was trained on what it gets and gives ordinary activations. A product with a mere
// vector of constants is something else, such as positions times frequencies.
static bool has_weights(const tv_node *node) {
  const tv_constant *weights = tv_value_constant(tv_node_input(node, 1));
  const tv_tensor *tensor = weights ? &weights->tensor : NULL;
  if (!tensor || !tv_value_is_float(tv_node_input(node, 1)) || (node->op->flags & TV_OP_ELEMENTWISE) ||
      tv_node_only_moves(node)) {
    return false;
  }
  return tensor->rank > 2 || (tensor->rank == 2 && tensor->dims[0] > 1);
}

static bool needs_exact_input(const tv_node *node, int input) {
  const tv_port *port = tv_op_input(node->op, input);
  const tv_value *output = tv_node_output(node, 0);
  return (port && (port->flags & TV_SHAPING)) || is_among(node, " Cos Exp Sin ") ||
         (input == 1 && is_among(node, " GridSample RoiAlign ")) ||
         (is_among(node, " Cast ") && output && tv_dtype_is_integer(tv_value_dtype(output)));
}

static bool has_output_with(const tv_hazards *hazards, const tv_node *node, unsigned traits) {
  for (int output = 0; output < node->output_count; output++) {
    if (tv_value_is_float(node->outputs[output]) && (hazards->traits[node->outputs[output]->id] & traits)) {
      return true;
    }
  }
  return false;
}

tv_status tv_hazards_begin(const tv_graph *graph, tv_hazards *out_hazards) {
  out_hazards->value_count = graph->value_count;
  out_hazards->traits = tv_allocate((size_t)graph->value_count, 1);
  out_hazards->magnitudes = tv_allocate((size_t)graph->value_count, sizeof(float));
  if (!out_hazards->traits || !out_hazards->magnitudes) {
    return tv_out_of_memory();
  }
  for (const tv_node *node = graph->last; node; node = node->previous) {
    const bool passes_on = has_output_with(out_hazards, node, MUST_BE_EXACT) && !has_weights(node);
    for (int input = 0; input < node->input_count; input++) {
      const tv_value *value = node->inputs[input].value;
      if (tv_value_is_float(value) && (passes_on || needs_exact_input(node, input))) {
        out_hazards->traits[value->id] |= MUST_BE_EXACT;
      }
    }
  }
  return TV_OK;
}

void tv_hazards_end(tv_hazards *hazards) {
  tv_free(hazards->traits);
  tv_free(hazards->magnitudes);
}

// Without optimisation, a Constant node stays one.
static const tv_constant *constant_of(const tv_value *value) {
  const tv_attribute *given =
      tv_node_is(value->producer, "Constant") ? tv_node_attribute(value->producer, "value") : NULL;
  return given ? given->tensor : tv_value_constant(value);
}

// A constant is huge if adding two of its kind would overflow. If all of it is subnormal in float16, it is an
// epsilon or a scale, and meant for values of its own size.
static tv_status measure(tv_hazards *hazards, const tv_value *value) {
  const tv_constant *constant = constant_of(value);
  if (!constant || !tv_value_is_float(value) || (hazards->traits[value->id] & MEASURED)) {
    return TV_OK;
  }
  TV_TRY(tv_constant_largest_magnitude(constant, &hazards->magnitudes[value->id]));
  const float largest = hazards->magnitudes[value->id];
  hazards->traits[value->id] |= MEASURED | (largest >= 0x1p15F ? HUGE_VALUES : 0) |
                                (largest >= 0x1p126F ? EXTREME_VALUES : 0) |
                                (largest > 0 && largest < 0x1p-14F ? WIDE_RANGE : 0);
  return TV_OK;
}

tv_status tv_hazards_check_constant(tv_hazards *hazards, const tv_node *node, int input, tv_dtype dtype,
                                    bool *out_overflows) {
  enum { MAX_LINKS = 4 };
  const tv_value *value = tv_node_input(node, input);
  for (int link = 0; link < MAX_LINKS && value->producer &&
                     (tv_node_only_moves(value->producer) || tv_node_is_added_cast(value->producer));
       link++) {
    value = tv_node_input(value->producer, 0);
  }
  *out_overflows = false;
  if (value->id < hazards->value_count) {
    TV_TRY(measure(hazards, value));
    *out_overflows = tv_overflows(hazards->magnitudes[value->id], dtype);
  }
  return TV_OK;
}

static unsigned traits_of_input(const tv_hazards *hazards, const tv_node *node, int input) {
  const tv_value *value = node->inputs[input].value;
  const tv_port *port = input < node->input_count ? tv_op_input(node->op, input) : NULL;
  if (port && (port->flags & TV_SHAPE_ONLY)) {
    return FROM_SIZES;
  }
  // A table is data, even if positions pick its rows.
  if (value->is_input ||
      (value->constant && tv_tensor_bytes(&value->constant->tensor) > TV_SMALL_CONSTANT_BYTES)) {
    return FROM_DATA;
  }
  const bool symbolic = !value->producer && !value->constant;
  return symbolic ? FROM_SIZES : hazards->traits[value->id] & ~(MUST_BE_EXACT | MEASURED);
}

static bool widens_range(const tv_node *node) {
  const tv_value *first = tv_node_input(node, 0);
  if (is_among(node, " Cast CastLike ")) {
    return tv_dtype_is_integer(tv_value_dtype(first)) && tv_dtype_size(tv_value_dtype(first)) > 1;
  }
  return is_among(node, WIDENERS) || (is_among(node, " Mul ") && first == tv_node_input(node, 1));
}

static unsigned traits_of_results(const tv_node *node, unsigned incoming) {
  unsigned traits = incoming | (node->op->flags & TV_OP_RANDOM ? FROM_DATA : 0);
  if (is_among(node, NORMALIZERS) || !tv_value_is_float(tv_node_output(node, 0))) {
    return traits & (FROM_DATA | FROM_SIZES);
  }
  // A ratio is how a wide range usually ends: a sum by its count, or a vector by its norm.
  if (is_among(node, " Div ")) {
    traits &= ~WIDE_RANGE;
  }
  return traits | (widens_range(node) ? WIDE_RANGE : 0);
}

// A GlobalAveragePool in other words, which the convolution before it can compute on the way.
static bool pools_a_layer(const tv_node *node) {
  const tv_node *layer = is_among(node, " ReduceMean ") ? tv_node_input(node, 0)->producer : NULL;
  tv_known_ints axes;
  if (!layer || !is_among(layer, " Conv FusedConv ") || !tv_node_known_ints(node, 1, "axes", &axes)) {
    return false;
  }
  const int rank = tv_value_shape(tv_node_input(node, 0))->rank;
  bool spatial = axes.count > 0 && axes.count == rank - 2;
  for (int index = 0; spatial && index < axes.count; index++) {
    spatial = (axes.items[index] + rank) % rank >= 2;
  }
  return spatial;
}

// A transformer's layers each read a normalised copy of this, and add their results to it.
static bool is_running_sum(const tv_value *value) {
  bool normalised = false;
  bool added = false;
  for (const tv_use *use = value->uses; use; use = use->next) {
    normalised |= is_among(use->node, " LayerNormalization RMSNormalization ") && use == use->node->inputs;
    added |= is_among(use->node, " Add ") ||
             (is_among(use->node, " FusedMatMul ") && use - use->node->inputs == TV_FUSED_RESIDUAL);
  }
  return normalised && added;
}

static const char *find_reason(const tv_hazards *hazards, const tv_node *node, tv_dtype dtype,
                               unsigned incoming) {
  if ((node->op->flags & TV_OP_SENSITIVE) && !pools_a_layer(node)) {
    return "the operator is sensitive to rounding";
  }
  if (incoming & (dtype == TV_FLOAT16 ? HUGE_VALUES : EXTREME_VALUES)) {
    return "a huge constant reaches it, and could overflow";
  }
  if ((incoming & WIDE_RANGE) || widens_range(node)) {
    return "its values may be very large or very small";
  }
  if (has_output_with(hazards, node, MUST_BE_EXACT) && !has_weights(node)) {
    return "its result becomes an index, a size, an angle or an exponent";
  }
  if (dtype == TV_BFLOAT16 && is_among(node, " Add ") && is_running_sum(node->outputs[0])) {
    return "it is a running sum, whose rounding errors would add up";
  }
  return NULL;
}

tv_status tv_hazards_visit(tv_hazards *hazards, const tv_node *node, tv_dtype dtype,
                           const char **out_reason) {
  const bool learnt = has_weights(node);
  unsigned incoming = 0;
  for (int input = 0; input < node->input_count + node->capture_count; input++) {
    if (node->inputs[input].value) {
      // Weights may have to be read from their file, which is only worth it if they might be narrowed.
      const tv_constant *constant = constant_of(node->inputs[input].value);
      const bool small = constant && constant->tensor.data;
      TV_TRY(small || dtype != TV_UNDEFINED ? measure(hazards, node->inputs[input].value) : TV_OK);
      incoming |= traits_of_input(hazards, node, input) & ~(learnt && input != 1 ? WIDE_RANGE : 0);
    }
  }
  *out_reason = find_reason(hazards, node, dtype, incoming);
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output]) {
      hazards->traits[node->outputs[output]->id] |=
          traits_of_results(node, incoming & ~(learnt ? WIDE_RANGE : 0));
    }
  }
  return TV_OK;
}

bool tv_hazards_is_shape_arithmetic(const tv_hazards *hazards, const tv_node *node) {
  return has_output_with(hazards, node, FROM_SIZES) && !has_output_with(hazards, node, FROM_DATA);
}
