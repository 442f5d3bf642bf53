// Assumed equalities. They form a union-find forest in which each expression points at a simpler dimension,
// so that a class of equal sizes has one representative, and contradictions with earlier ones are seen.
#include "infershape/expression.h"

void tv_dims_allow_assumptions(tv_dims *dims) {
  dims->allows_assumptions = true;
}

static bool is_assumed(tv_dim dim) {
  return !tv_dim_is_known(dim) && dim.expression->is_assumed;
}

tv_dim tv_dim_resolve(tv_dims *dims, tv_dim dim) {
  while (is_assumed(dim)) {
    tv_expression *expression = dims->expressions.items[dim.expression->id];
    if (is_assumed(expression->assumed)) {  // Halves the path.
      tv_dim further = tv_dim_offset(expression->assumed.expression->assumed, expression->assumed.value);
      expression->assumed = tv_dim_is_unknown(further) ? expression->assumed : further;
    }
    dim = tv_dim_offset(expression->assumed, dim.value);
  }
  return dim;
}

static bool is_simpler(tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) || tv_dim_is_known(b)) {
    return tv_dim_is_known(a);
  }
  if (a.expression->polynomial != b.expression->polynomial) {
    return a.expression->polynomial;
  }
  if (a.expression->size != b.expression->size) {
    return a.expression->size < b.expression->size;
  }
  return a.expression->id < b.expression->id;
}

bool tv_dim_can_assume_equal(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_equal(a, b)) {
    return true;
  }
  if (dims == NULL || !dims->allows_assumptions) {
    return false;
  }
  a = tv_dim_resolve(dims, a);
  b = tv_dim_resolve(dims, b);
  return tv_dim_is_determined(a) && tv_dim_is_determined(b) && !tv_dim_at_most(tv_dim_offset(a, 1), b) &&
         !tv_dim_at_most(tv_dim_offset(b, 1), a) && !tv_dim_differ(a, b);
}

bool tv_dim_assume_equal(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_equal(a, b) || !tv_dim_can_assume_equal(dims, a, b)) {
    return tv_dim_equal(a, b);
  }
  a = tv_dim_resolve(dims, a);
  b = tv_dim_resolve(dims, b);
  if (tv_dim_equal(a, b)) {
    return true;
  }
  tv_dim replaced = is_simpler(a, b) ? b : a;
  tv_dim assumed = tv_dim_subtract(dims, is_simpler(a, b) ? a : b, tv_dim_of(replaced.value));
  if (tv_dim_is_unknown(assumed)) {
    return false;
  }
  tv_expression *expression = dims->expressions.items[replaced.expression->id];
  expression->is_assumed = true;
  expression->assumed = assumed;
  return true;
}
