// Convolutions.
#include "ops/conv.h"

#include "ops/fused.h"
#include "ops/registry.h"

// Weights are (outputs, inputs / group, ...), or transposed (inputs, outputs / group, ...).
tv_status tv_conv_infer(const tv_infer *infer, int weights, int bias, bool transposed) {
  const tv_shape *x = tv_infer_shape(infer, 0);
  const tv_shape *w = tv_infer_shape(infer, weights);
  const int64_t groups = tv_node_int(infer->node, "group");
  if (groups < 1 || groups > INT32_MAX) {
    return tv_fail(TV_MODEL_ERROR, "group is %lld, but must be from 1 to %d", (long long)groups, INT32_MAX);
  }
  TV_TRY(tv_infer_check_rank(infer, 0, 3, TV_MAX_RANK));
  TV_TRY(tv_infer_check_rank(infer, weights, 3, TV_MAX_RANK));
  const tv_dim whole = tv_shape_dim(w, 0);
  const tv_dim grouped = tv_dim_multiply(infer->dims, tv_shape_dim(w, 1), tv_dim_of(groups));
  if (tv_dim_is_known(whole) && whole.value % groups != 0) {
    return tv_fail(TV_SHAPE_ERROR, "weights of shape %s cannot be shared among %lld groups",
                   tv_shape_phrase(w).text, (long long)groups);
  }
  if (tv_dim_is_known(tv_shape_dim(w, 1)) && !tv_dim_is_known(grouped)) {
    return tv_fail(TV_SHAPE_ERROR, "weights of shape %s in %lld groups make too many channels",
                   tv_shape_phrase(w).text, (long long)groups);
  }
  const tv_dim inputs = transposed ? whole : grouped;
  const tv_dim outputs = transposed ? grouped : whole;
  if (tv_dim_differ(tv_shape_dim(x, 1), inputs)) {
    return tv_fail(TV_SHAPE_ERROR,
                   "the input %s has %s channels, but weights of shape %s with group %lld expect %s",
                   tv_shape_phrase(x).text, tv_dim_phrase(tv_shape_dim(x, 1)).text, tv_shape_phrase(w).text,
                   (long long)groups, tv_dim_phrase(inputs).text);
  }
  TV_TRY(tv_infer_check_rank(infer, bias, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, bias, 0, outputs));
  return tv_window_infer(infer, w, transposed, outputs, tv_infer_output_shape(infer, 0));
}

bool tv_conv_is_transposed(const tv_node *node) {
  return tv_op_attribute(node->op, "output_padding") != NULL;
}

static tv_status infer_conv(tv_infer *infer) {
  TV_TRY(tv_conv_infer(infer, TV_FUSED_WEIGHTS, TV_FUSED_BIAS, tv_conv_is_transposed(infer->node)));
  return tv_fused_check(infer);
}

// clang-format off
#define OPERAND(name, flags) TV_PORT(name, TV_FLOATS, 'T', flags)
#define INPUTS OPERAND("X", 0), OPERAND("W", 0), OPERAND("B", TV_OPTIONAL)
#define TRANSPOSED_ATTRIBUTES TV_CONV_ATTRIBUTES, {TV_MAYBE("output_padding", INTS)}, {TV_MAYBE("output_shape", INTS)}
// clang-format on

static const tv_op ops[] = {
    {.name = "Conv",
     .since = 1,
     .summary = "Convolves the spatial axes with a bank of filters, and adds a bias.",
     .flags = TV_OP_SPATIAL,
     .infer = infer_conv,
     .inputs = TV_PORTS(INPUTS),
     .outputs = TV_PORTS(OPERAND("Y", 0)),
     .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTES)},
    {.name = "ConvTranspose",
     .since = 1,
     .summary = "Spreads each input over a window of the output, as the gradient of Conv does.",
     .flags = TV_OP_SPATIAL,
     .infer = infer_conv,
     .inputs = TV_PORTS(INPUTS),
     .outputs = TV_PORTS(OPERAND("Y", 0)),
     .attributes = TV_ATTRIBUTES(TRANSPOSED_ATTRIBUTES)},
    {.name = "FusedConv",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "Conv, with a residual and an activation applied in the same pass.",
     .flags = TV_OP_SPATIAL,
     .infer = infer_conv,
     .inputs = TV_PORTS(INPUTS, OPERAND("Residual", TV_OPTIONAL)),
     .outputs = TV_PORTS(OPERAND("Y", 0)),
     .attributes = TV_ATTRIBUTES(TV_CONV_ATTRIBUTES, TV_FUSED_ATTRIBUTES)},
    {.name = "FusedConvTranspose",
     .domain = TV_DOMAIN,
     .since = 1,
     .summary = "ConvTranspose, with a residual and an activation applied in the same pass.",
     .flags = TV_OP_SPATIAL,
     .infer = infer_conv,
     .inputs = TV_PORTS(INPUTS, OPERAND("Residual", TV_OPTIONAL)),
     .outputs = TV_PORTS(OPERAND("Y", 0)),
     .attributes = TV_ATTRIBUTES(TRANSPOSED_ATTRIBUTES, TV_FUSED_ATTRIBUTES)},
};

TV_DEFINE_OPS(conv, ops);
