// Arithmetic on sizes: a node's formula, evaluated on symbolic integers.
#include "ops/elementwise.h"
#include "ops/formula.h"

static bool is_at_least(tv_dim dim, int64_t bound) {
  return tv_dim_lower_bound(dim) >= bound;
}

static tv_dim verdict(bool certainly_true, bool certainly_false) {
  return certainly_true || certainly_false ? tv_dim_of(certainly_true) : tv_dim_unknown();
}

static bool is_below(tv_dims *dims, tv_dim x, tv_dim y) {
  return tv_dim_at_most(tv_dim_add(dims, x, tv_dim_of(1)), y);
}

static bool differ(tv_dims *dims, tv_dim x, tv_dim y) {
  return tv_dim_differ(x, y) || is_below(dims, x, y) || is_below(dims, y, x);
}

static tv_dim negate(tv_dims *dims, tv_dim x) {
  return tv_dim_subtract(dims, tv_dim_of(0), x);
}

// Rounds towards zero, which is a floor division only where the signs are known.
static tv_dim truncated_quotient(tv_dims *dims, tv_dim x, tv_dim y) {
  const bool x_negative = !is_at_least(x, 0);
  const bool y_negative = !is_at_least(y, 0);
  if ((x_negative && tv_dim_upper_bound(x) > 0) || (y_negative && tv_dim_upper_bound(y) > 0)) {
    return tv_dim_unknown();
  }
  const tv_dim magnitude =
      tv_dim_floor_divide(dims, x_negative ? negate(dims, x) : x, y_negative ? negate(dims, y) : y);
  return x_negative != y_negative ? negate(dims, magnitude) : magnitude;
}

static tv_dim left_over(tv_dims *dims, tv_dim x, tv_dim y, tv_dim quotient) {
  return tv_dim_subtract(dims, x, tv_dim_multiply(dims, quotient, y));
}

// A quotient such as n * m / m needs no step, but must fail where the divisor is 0. For those sizes the
// assumption breaks, and the compilation that assumes nothing knows too little to do without the step.
static bool may_divide_by(tv_dims *dims, tv_dim y) {
  const tv_dim one = tv_dim_of(1);
  if (differ(dims, y, tv_dim_of(0))) {
    return true;
  }
  if (tv_dim_is_known(y) || !tv_dim_is_determined(y)) {
    return false;
  }
  const tv_dim magnitude = is_at_least(y, 0) ? y : negate(dims, y);
  (void)tv_dim_assume_equal(dims, tv_dim_min(dims, magnitude, one), one);
  return true;
}

static tv_dim apply(tv_dims *dims, const tv_term *term, tv_dim x, tv_dim y, tv_dim z) {
  const tv_dim zero = tv_dim_of(0);
  const bool divides = term->function == TV_FUNCTION_DIV || term->function == TV_FUNCTION_MOD ||
                       term->function == TV_FUNCTION_FMOD;
  if (divides && !may_divide_by(dims, y)) {
    return tv_dim_unknown();
  }
  switch (term->function) {
    case TV_FUNCTION_COPY:
      return x;
    case TV_FUNCTION_ACTIVATION:
      return term->activation == TV_ACTIVATION_RELU ? tv_dim_max(dims, x, zero) : tv_dim_unknown();
    case TV_FUNCTION_NEG:
      return negate(dims, x);
    case TV_FUNCTION_ABS:
      return is_at_least(x, 0) ? x : tv_dim_max(dims, x, negate(dims, x));
    case TV_FUNCTION_IS_NONZERO:
      return verdict(differ(dims, x, zero), tv_dim_is(x, 0));
    case TV_FUNCTION_NOT:
      return verdict(tv_dim_is(x, 0), differ(dims, x, zero));
    case TV_FUNCTION_ADD:
      return tv_dim_add(dims, x, y);
    case TV_FUNCTION_SUB:
      return tv_dim_subtract(dims, x, y);
    case TV_FUNCTION_MUL:
      return tv_dim_multiply(dims, x, y);
    case TV_FUNCTION_DIV:
      return truncated_quotient(dims, x, y);
    case TV_FUNCTION_MOD:
      return left_over(dims, x, y, is_at_least(y, 0) ? tv_dim_floor_divide(dims, x, y) : tv_dim_unknown());
    case TV_FUNCTION_FMOD:
      return left_over(dims, x, y, truncated_quotient(dims, x, y));
    case TV_FUNCTION_MIN:
      return tv_dim_min(dims, x, y);
    case TV_FUNCTION_MAX:
      return tv_dim_max(dims, x, y);
    case TV_FUNCTION_EQUAL:
      return verdict(tv_dim_equal(x, y), differ(dims, x, y));
    case TV_FUNCTION_NOT_EQUAL:
      return verdict(differ(dims, x, y), tv_dim_equal(x, y));
    case TV_FUNCTION_LESS:
      return verdict(is_below(dims, x, y), tv_dim_at_most(y, x));
    case TV_FUNCTION_LESS_OR_EQUAL:
      return verdict(tv_dim_at_most(x, y), is_below(dims, y, x));
    case TV_FUNCTION_CLIP:
      return tv_dim_min(dims, tv_dim_max(dims, x, y), z);
    case TV_FUNCTION_WHERE:
      if (tv_dim_is_known(x)) {
        return x.value ? y : z;
      }
      return tv_dim_equal(y, z) ? y : tv_dim_unknown();
    default:
      return tv_dim_unknown();
  }
}

// The element of an input that broadcasting brings to the output's element `index`.
static tv_dim broadcast_element(const tv_fact *input, const tv_shape *output, int64_t index) {
  const tv_shape *shape = &input->type.shape;
  if (!tv_dtypes_have(TV_INTEGERS | TV_ONLY(TV_BOOL), input->type.dtype) || tv_fact_count(input) <= 0) {
    return tv_dim_unknown();
  }
  int64_t own = 0;
  int64_t stride = 1;
  for (int back = 1; back <= shape->rank && back <= output->rank; back++) {
    const int64_t size = shape->dims[shape->rank - back].value;
    own += size > 1 ? index % size * stride : 0;
    stride *= size;
    index /= output->dims[output->rank - back].value;
  }
  const tv_dim element = tv_fact_element(input, own);
  return input->type.dtype == TV_UINT64 && !is_at_least(element, 0) ? tv_dim_unknown() : element;
}

static bool find_formula(const tv_infer *infer, tv_formula *out_formula) {
  const tv_node *node = infer->node;
  if (tv_op_is(node->op, NULL, "Cast") || tv_op_is(node->op, NULL, "CastLike")) {
    const bool to_bool = infer->outputs[0].type.dtype == TV_BOOL;
    out_formula->input_count = 1;
    out_formula->term_count = 0;
    tv_formula_append(out_formula,
                      (tv_term){.function = to_bool ? TV_FUNCTION_IS_NONZERO : TV_FUNCTION_COPY});
    return true;
  }
  if (node->input_count > TV_FORMULA_MAX_INPUTS) {
    return false;
  }
  tv_formula_of_node(node, out_formula);
  return true;
}

void tv_track_elementwise(const tv_infer *infer, int output, tv_dim *out_elements) {
  const tv_fact *result = &infer->outputs[output];
  tv_formula formula;
  if (!find_formula(infer, &formula)) {
    return;
  }
  for (int64_t index = 0; index < tv_fact_count(result); index++) {
    tv_dim values[TV_FORMULA_MAX_VALUES] = {0};
    int count = 0;
    for (int input = 0; count < formula.input_count; input++) {
      if (infer->inputs[input]) {
        values[count++] = broadcast_element(infer->inputs[input], &result->type.shape, index);
      }
    }
    for (const tv_term *term = formula.terms; term < formula.terms + formula.term_count; term++) {
      const uint8_t *operands = term->operands;
      values[count++] =
          apply(infer->dims, term, values[operands[0]], values[operands[1]], values[operands[2]]);
    }
    // Only the types that exporters count sizes in are trusted not to wrap.
    if (tv_dim_is_known(values[count - 1]) || tv_dtypes_have(TV_INDICES, result->type.dtype)) {
      out_elements[index] = values[count - 1];
    }
  }
}
