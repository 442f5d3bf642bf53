// Operators whose output elements each depend on the inputs' at one place. formula.c says what they compute.
#include "ops/elementwise.h"

#include <float.h>

#include "ops/formula.h"
#include "ops/movement.h"
#include "ops/registry.h"

static tv_status infer_clip(tv_infer *infer) {
  TV_TRY(tv_infer_check_scalar(infer, 1));
  TV_TRY(tv_infer_check_scalar(infer, 2));
  return tv_infer_same(infer);
}

static tv_status infer_prelu(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  const tv_shape *slope = tv_infer_shape(infer, 1);
  bool fits = !tv_shape_has_rank(input) || slope->rank <= input->rank;
  for (int back = 1; fits && back <= slope->rank; back++) {
    const tv_dim size = tv_shape_dim(slope, -back);
    fits = !tv_dim_differ(size, tv_dim_of(1)) || !tv_dim_differ(size, tv_shape_dim(input, -back));
  }
  if (!fits) {
    return tv_fail(TV_SHAPE_ERROR, "slope has shape %s, which does not broadcast to the input's, %s",
                   tv_shape_phrase(slope).text, tv_shape_phrase(input).text);
  }
  return tv_infer_same(infer);
}

static tv_status infer_gated(tv_infer *infer) {
  const tv_shape *gate = tv_infer_shape(infer, 0);
  if (tv_shape_has_rank(gate)) {
    TV_TRY(tv_infer_check_rank(infer, 1, gate->rank, gate->rank));
  }
  for (int axis = 0; axis < gate->rank; axis++) {
    TV_TRY(tv_infer_check_dim(infer, 1, axis, gate->dims[axis]));
  }
  return tv_infer_broadcast(infer);
}

static tv_status infer_fused(tv_infer *infer) {
  tv_formula formula;
  TV_TRY(tv_formula_read(infer->node, "terms", "parameters", infer->input_count, &formula));
  TV_TRY(tv_infer_dtype_attribute(infer, "to", TV_FLOAT32));
  return tv_infer_broadcast(infer);
}

#define BOOL TV_ONLY(TV_BOOL)
#define SIGNED_NUMBERS (TV_SIGNED | TV_FLOATS)

#define ELEMENTWISE(op, opset, text, more_flags) \
  .name = (op), .since = (opset), .summary = (text), .flags = TV_OP_ELEMENTWISE | (more_flags)
#define OP(op, opset, text) ELEMENTWISE(op, opset, text, 0), .track = tv_track_elementwise
#define SENSITIVE_OP(op, opset, text) ELEMENTWISE(op, opset, text, TV_OP_SENSITIVE)

#define UNARY(input, output, dtypes)                                                                        \
  .inputs = TV_PORTS(TV_PORT(input, dtypes, 'T', 0)), .outputs = TV_PORTS(TV_PORT(output, dtypes, 'T', 0)), \
  .infer = tv_infer_same
// ONNX names the ports of its functions of one float in two ways.
#define X_TO_Y UNARY("X", "Y", TV_FLOATS)
#define INPUT_TO_OUTPUT UNARY("input", "output", TV_FLOATS)

#define PAIR(first, second, dtypes) \
  .inputs = TV_PORTS(TV_PORT(first, dtypes, 'T', 0), TV_PORT(second, dtypes, 'T', 0))
#define RESULT(output, dtypes) .outputs = TV_PORTS(TV_PORT(output, dtypes, 'T', 0))
#define BINARY(dtypes) PAIR("A", "B", dtypes), RESULT("C", dtypes), .infer = tv_infer_broadcast
#define COMPARISON(dtypes) \
  PAIR("A", "B", dtypes), .outputs = TV_PORTS(TV_PORT("C", BOOL, 0, 0)), .infer = tv_infer_broadcast
#define FOLD(output, dtypes)                                                               \
  .inputs = TV_PORTS(TV_PORT("data_0", dtypes, 'T', TV_VARIADIC)), RESULT(output, dtypes), \
  .infer = tv_infer_broadcast
#define FLOAT_TEST                                                  \
  .inputs = TV_PORTS(TV_PORT("X", TV_FLOATS | TV_FLOAT8S, 'T', 0)), \
  .outputs = TV_PORTS(TV_PORT("Y", BOOL, 0, 0)), .infer = tv_infer_same
#define GATED PAIR("A", "B", TV_FLOATS), RESULT("Y", TV_FLOATS), .infer = infer_gated

#define ALPHA(fallback) .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", fallback)})
#define APPROXIMATE .attributes = TV_ATTRIBUTES({TV_TEXT("approximate", "none"), .choices = "none|tanh"})

static const char clip_summary[] = "Limits each element to an interval.";
static const char erf_summary[] = "The error function.";

static const tv_op ops[] = {
    {OP("Add", 7, "Adds two tensors."), BINARY(TV_NUMBERS)},
    {OP("Sub", 7, "Subtracts B from A."), BINARY(TV_NUMBERS)},
    {OP("Mul", 7, "Multiplies two tensors element by element."), BINARY(TV_NUMBERS)},
    {OP("Div", 7, "Divides A by B; integers round towards zero."), BINARY(TV_NUMBERS)},
    {OP("Mod", 10, "The remainder of A divided by B, with the sign of B or, under fmod, of A."),
     BINARY(TV_NUMBERS), .attributes = TV_ATTRIBUTES({TV_INT("fmod", 0), .choices = "0|1"})},
    {SENSITIVE_OP("Pow", 7, "Raises X to the power Y."),
     .inputs = TV_PORTS(TV_PORT("X", TV_FLOATS | TV_INDICES, 'T', 0), TV_PORT("Y", TV_NUMBERS, 'E', 0)),
     RESULT("Z", TV_FLOATS | TV_INDICES), .infer = tv_infer_broadcast},
    {OP("Min", 6, "The least of the inputs at each place."), FOLD("min", TV_NUMBERS)},
    {OP("Max", 6, "The greatest of the inputs at each place."), FOLD("max", TV_NUMBERS)},
    {OP("Sum", 6, "The sum of the inputs at each place."), FOLD("sum", TV_FLOATS)},
    {OP("Mean", 6, "The mean of the inputs at each place."), FOLD("mean", TV_FLOATS)},
    {OP("Clip", 6, clip_summary), UNARY("input", "output", TV_IEEE_FLOATS),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("min", -FLT_MAX)}, {TV_FLOAT("max", FLT_MAX)})},
    {OP("Clip", 11, clip_summary),
     .inputs = TV_PORTS(TV_PORT("input", TV_NUMBERS, 'T', 0), TV_PORT("min", TV_NUMBERS, 'T', TV_OPTIONAL),
                        TV_PORT("max", TV_NUMBERS, 'T', TV_OPTIONAL)),
     RESULT("output", TV_NUMBERS), .infer = infer_clip},

    {OP("Neg", 6, "Changes the sign."), UNARY("X", "Y", SIGNED_NUMBERS)},
    {OP("Abs", 6, "The absolute value."), UNARY("X", "Y", TV_NUMBERS)},
    {OP("Sign", 9, "-1, 0 or 1, by the sign."), UNARY("input", "output", TV_NUMBERS)},
    {OP("Floor", 6, "Rounds down."), X_TO_Y},
    {OP("Ceil", 6, "Rounds up."), X_TO_Y},
    {OP("Round", 11, "Rounds to the nearest whole number, and halves to the even one."), X_TO_Y},
    {SENSITIVE_OP("Reciprocal", 6, "One divided by the input."), X_TO_Y},
    {SENSITIVE_OP("Sqrt", 6, "The square root."), X_TO_Y},
    {SENSITIVE_OP("Exp", 6, "The exponential."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Expm1", 29, "exp(x) - 1, accurate near zero."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Log", 6, "The natural logarithm."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Log1p", 29, "log(1 + x), accurate near zero."), INPUT_TO_OUTPUT},
    {OP("Erf", 9, erf_summary), UNARY("input", "output", TV_INTEGERS | TV_IEEE_FLOATS)},
    {OP("Erf", 13, erf_summary), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Sin", 7, "The sine."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Cos", 7, "The cosine."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Tan", 7, "The tangent."), INPUT_TO_OUTPUT},
    {OP("Asin", 7, "The inverse sine."), INPUT_TO_OUTPUT},
    {OP("Acos", 7, "The inverse cosine."), INPUT_TO_OUTPUT},
    {OP("Atan", 7, "The inverse tangent."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Sinh", 9, "The hyperbolic sine."), INPUT_TO_OUTPUT},
    {SENSITIVE_OP("Cosh", 9, "The hyperbolic cosine."), INPUT_TO_OUTPUT},
    {OP("Tanh", 6, "The hyperbolic tangent."), INPUT_TO_OUTPUT},
    {OP("Asinh", 9, "The inverse hyperbolic sine."), INPUT_TO_OUTPUT},
    {OP("Acosh", 9, "The inverse hyperbolic cosine."), INPUT_TO_OUTPUT},
    {OP("Atanh", 9, "The inverse hyperbolic tangent."), INPUT_TO_OUTPUT},

    {OP("Relu", 6, "max(x, 0)."), UNARY("X", "Y", SIGNED_NUMBERS)},
    {OP("LeakyRelu", 6, "Multiplies negative elements by alpha."), X_TO_Y, ALPHA(0.01F)},
    {OP("PRelu", 7, "Multiplies negative elements by a slope."),
     PAIR("X", "slope", TV_FLOATS | TV_INDICES | TV_ONLY(TV_UINT32) | TV_ONLY(TV_UINT64)),
     RESULT("Y", TV_FLOATS | TV_INDICES | TV_ONLY(TV_UINT32) | TV_ONLY(TV_UINT64)), .infer = infer_prelu},
    {OP("ThresholdedRelu", 10, "Keeps the elements above alpha, and zeroes the rest."), X_TO_Y, ALPHA(1)},
    {OP("Elu", 6, "alpha * (exp(x) - 1) below zero, and x above."), X_TO_Y, ALPHA(1)},
    {OP("Selu", 6, "Elu, times gamma."), X_TO_Y,
     .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", 1.67326319F)}, {TV_FLOAT("gamma", 1.05070102F)})},
    {OP("Celu", 12, "alpha * (exp(x / alpha) - 1) below zero, and x above."), X_TO_Y, ALPHA(1)},
    {OP("Sigmoid", 6, "1 / (1 + exp(-x))."), X_TO_Y},
    {OP("HardSigmoid", 6, "alpha * x + beta, limited to [0, 1]."), X_TO_Y,
     .attributes = TV_ATTRIBUTES({TV_FLOAT("alpha", 0.2F)}, {TV_FLOAT("beta", 0.5F)})},
    {OP("HardSwish", 14, "x times the hard sigmoid of x, with alpha 1/6 and beta 1/2."), X_TO_Y},
    {OP("Swish", 24, "x * sigmoid(alpha * x)."), X_TO_Y, ALPHA(1)},
    {OP("Softplus", 1, "log(1 + exp(x))."), X_TO_Y},
    {OP("Softsign", 1, "x / (1 + |x|)."), INPUT_TO_OUTPUT},
    {OP("Mish", 18, "x * tanh(softplus(x))."), X_TO_Y},
    {OP("Gelu", 20, "x times the normal distribution function of x."), X_TO_Y, APPROXIMATE},
    {OP("Shrink", 9, "Zeroes the elements within lambd of zero, and moves the rest towards it by bias."),
     UNARY("input", "output", TV_INTEGERS | TV_IEEE_FLOATS),
     .attributes = TV_ATTRIBUTES({TV_FLOAT("bias", 0)}, {TV_FLOAT("lambd", 0.5F)})},
    {OP("SwiGLU", 28, "Swish(A) * B."), GATED, ALPHA(1)},
    {OP("GeGLU", 29, "Gelu(A) * B."), GATED, APPROXIMATE},

    {OP("Equal", 7, "Whether A equals B."), COMPARISON(TV_NUMBERS | BOOL | TV_ONLY(TV_STRING))},
    {OP("Less", 7, "Whether A is less than B."), COMPARISON(TV_NUMBERS)},
    {OP("Greater", 7, "Whether A is greater than B."), COMPARISON(TV_NUMBERS)},
    {OP("LessOrEqual", 12, "Whether A is at most B."), COMPARISON(TV_NUMBERS)},
    {OP("GreaterOrEqual", 12, "Whether A is at least B."), COMPARISON(TV_NUMBERS)},
    {OP("IsNaN", 9, "Whether an element is not a number."), FLOAT_TEST},
    {OP("IsInf", 10, "Whether an element is infinite."), FLOAT_TEST,
     .attributes = TV_ATTRIBUTES({TV_INT("detect_negative", 1)}, {TV_INT("detect_positive", 1)})},
    {OP("Not", 1, "Logical negation."), UNARY("X", "Y", BOOL)},
    {OP("And", 7, "Whether both are true."), COMPARISON(BOOL)},
    {OP("Or", 7, "Whether either is true."), COMPARISON(BOOL)},
    {OP("Xor", 7, "Whether exactly one is true."), COMPARISON(BOOL)},
    {OP("Where", 9, "Takes X where the condition holds, and Y elsewhere."),
     .inputs = TV_PORTS(TV_PORT("condition", BOOL, 'B', 0), TV_PORT("X", TV_CLASSIC, 'T', 0),
                        TV_PORT("Y", TV_CLASSIC, 'T', 0)),
     RESULT("output", TV_CLASSIC), .infer = tv_infer_broadcast},

    {OP("BitwiseNot", 18, "Flips every bit."), UNARY("X", "Y", TV_INTEGERS)},
    {OP("BitwiseAnd", 18, "The bits that both have."), BINARY(TV_INTEGERS)},
    {OP("BitwiseOr", 18, "The bits that either has."), BINARY(TV_INTEGERS)},
    {OP("BitwiseXor", 18, "The bits that exactly one has."), BINARY(TV_INTEGERS)},
    {OP("BitShift", 11, "Shifts the bits of X by Y places."), PAIR("X", "Y", TV_INTEGERS),
     RESULT("Z", TV_INTEGERS), .infer = tv_infer_broadcast,
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("direction", STRING), .choices = "LEFT|RIGHT"})},

    {ELEMENTWISE("FusedElementwise", 1, "A chain of elementwise operators, computed in one pass.", 0),
     .domain = TV_DOMAIN, .inputs = TV_PORTS(TV_PORT("inputs", TV_NUMBERS | BOOL, 0, TV_VARIADIC)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_FORMULA_RESULT_DTYPES, 0, 0)), .infer = infer_fused,
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("terms", INTS)}, {TV_REQUIRED("parameters", FLOATS)},
                                 {TV_MAYBE("to", INT)})},
};

TV_DEFINE_OPS(elementwise, ops);
