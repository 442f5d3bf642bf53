// Giving dimensions their values. The table lists operands first, so one pass computes everything.
#include "base/checked.h"
#include "infershape/expression.h"

#define NO_VALUE INT64_MIN

void tv_dims_unbind(const tv_dims *dims, int64_t *values) {
  for (size_t id = 0; id < dims->expressions.count; id++) {
    values[id] = NO_VALUE;
  }
}

bool tv_dim_bind(tv_dim dim, int64_t value, int64_t *values) {
  if (tv_dim_symbol_name(dim) == NULL) {
    return true;
  }
  int64_t *slot = &values[dim.expression->id];
  if (*slot == NO_VALUE) {
    *slot = value;
  }
  return *slot == value;
}

bool tv_dim_evaluate(tv_dim dim, const int64_t *values, int64_t *out_value) {
  if (tv_dim_is_known(dim)) {
    *out_value = dim.value;
    return true;
  }
  return dim.expression->determined && values[dim.expression->id] != NO_VALUE &&
         tv_checked_add(values[dim.expression->id], dim.value, out_value);
}

static bool apply(tv_expression_kind kind, int64_t operand, int64_t *result) {
  switch (kind) {
    case TV_EXPRESSION_SUM:
      return tv_checked_add(*result, operand, result);
    case TV_EXPRESSION_PRODUCT:
      return tv_checked_multiply(*result, operand, result);
    case TV_EXPRESSION_QUOTIENT:
      return tv_floor_divide(*result, operand, result);
    case TV_EXPRESSION_MIN:
      *result = tv_min(*result, operand);
      return true;
    case TV_EXPRESSION_MAX:
      *result = tv_max(*result, operand);
      return true;
    default: {
      bool broadcasts = operand >= 0 && *result >= 0 && (*result == 1 || operand == 1 || *result == operand);
      *result = *result == 1 ? operand : *result;
      return broadcasts;
    }
  }
}

static int64_t compute(const tv_expression *expression, const int64_t *values) {
  bool is_sum = expression->kind == TV_EXPRESSION_SUM;
  int64_t result = NO_VALUE;
  for (int index = 0; index < expression->count; index++) {
    tv_dim operand = expression->operands[index];
    int64_t value = 0;
    if (!tv_dim_evaluate(is_sum ? (tv_dim){operand.expression, 0} : operand, values, &value) ||
        (is_sum && !tv_checked_multiply(value, operand.value, &value))) {
      return NO_VALUE;
    }
    if (index == 0) {
      result = value;
    } else if (!apply(expression->kind, value, &result)) {
      return NO_VALUE;
    }
  }
  return result;
}

bool tv_dims_evaluate(const tv_dims *dims, int64_t *values) {
  for (size_t id = 0; id < dims->expressions.count; id++) {
    const tv_expression *expression = dims->expressions.items[id];
    if (expression->kind != TV_EXPRESSION_SYMBOL && expression->determined) {
      values[id] = compute(expression, values);
    }
  }
  for (size_t id = 0; id < dims->expressions.count; id++) {
    const tv_expression *expression = dims->expressions.items[id];
    int64_t assumed = 0;
    if (expression->is_assumed &&
        (!tv_dim_evaluate(expression->assumed, values, &assumed) || assumed != values[id])) {
      return false;
    }
  }
  return true;
}
