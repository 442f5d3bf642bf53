// Minima, maxima and broadcasts: the operations that pick one of their operands. Each keeps a sorted set of
// candidates, from which it drops those that can be proved never to win.
#include <string.h>

#include "base/checked.h"
#include "infershape/polynomial.h"

// How many atoms a proof may open. A slice of a slice takes four; the work grows exponentially.
#define PROOF_DEPTH 5
// How many cases one proof may look at in all.
#define PROOF_STEPS 64

static bool prove_not_negative(const tv_polynomial *claim, int depth, int *steps);

// Whether the claim holds only if it holds with each of the term's operands in its place.
static bool needs_every_operand(tv_dim term) {
  tv_expression_kind kind = term.expression->kind;
  return kind == TV_EXPRESSION_BROADCAST || kind == (term.value > 0 ? TV_EXPRESSION_MIN : TV_EXPRESSION_MAX);
}

static bool prove_by_cases(const tv_polynomial *claim, tv_dim term, int depth, int *steps) {
  bool every = needs_every_operand(term);
  for (int index = 0; index < term.expression->count; index++) {
    tv_polynomial instance = *claim;
    tv_polynomial_add_term(&instance, term.expression, -term.value);
    tv_polynomial_add_dim(&instance, term.expression->operands[index], term.value);
    if (prove_not_negative(&instance, depth - 1, steps) != every) {
      return !every;
    }
  }
  return every;
}

// k*(x//k) lies in [x - k + 1, x], and an integer is not negative if k times it is above -k.
static bool prove_by_quotient(const tv_polynomial *claim, tv_dim term, int depth, int *steps) {
  const tv_dim *operands = term.expression->operands;
  int64_t divisor = operands[1].value;
  tv_polynomial rest = *claim;
  tv_polynomial_add_term(&rest, term.expression, -term.value);
  tv_polynomial scaled = {.constant = divisor - 1};
  tv_polynomial_add_scaled(&scaled, &rest, divisor);
  tv_polynomial_add_dim(&scaled, tv_dim_offset(operands[0], term.value > 0 ? 1 - divisor : 0), term.value);
  return prove_not_negative(&scaled, depth - 1, steps);
}

static bool prove_not_negative(const tv_polynomial *claim, int depth, int *steps) {
  if (claim->lost || --*steps < 0) {
    return false;
  }
  tv_interval bounds = tv_sum_bounds(claim->terms, claim->count, claim->constant);
  if (bounds.lower >= 0 || bounds.upper < 0 || depth == 0) {
    return bounds.lower >= 0;
  }
  // Splitting into cases that must all hold loses nothing, so it comes first.
  for (int index = 0; index < claim->count; index++) {
    if (claim->terms[index].value == INT64_MIN) {
      return false;
    }
    if (needs_every_operand(claim->terms[index])) {
      return prove_by_cases(claim, claim->terms[index], depth, steps);
    }
  }
  for (int index = 0; index < claim->count; index++) {
    tv_dim term = claim->terms[index];
    if (tv_dim_has_kind(term, TV_EXPRESSION_MIN) || tv_dim_has_kind(term, TV_EXPRESSION_MAX)) {
      return prove_by_cases(claim, term, depth, steps);
    }
    if (tv_dim_has_kind(term, TV_EXPRESSION_QUOTIENT) && tv_dim_is_known(term.expression->operands[1])) {
      return prove_by_quotient(claim, term, depth, steps);
    }
  }
  return false;
}

bool tv_dim_at_most(tv_dim a, tv_dim b) {
  if (tv_dim_upper_bound(a) <= tv_dim_lower_bound(b)) {
    return true;
  }
  tv_polynomial difference = tv_polynomial_of(b);
  tv_polynomial_add_dim(&difference, a, -1);
  int steps = PROOF_STEPS;
  return prove_not_negative(&difference, PROOF_DEPTH, &steps);
}

// Whether the operation gives `a` whenever it is applied to `a` and `b`.
static bool wins(tv_dims *dims, tv_expression_kind kind, tv_dim a, tv_dim b) {
  if (kind != TV_EXPRESSION_BROADCAST) {
    return kind == TV_EXPRESSION_MIN ? tv_dim_at_most(a, b) : tv_dim_at_most(b, a);
  }
  // `a` loses only by being 1 while `b` is not.
  return tv_dim_equal(a, b) || tv_dim_lower_bound(a) > 1 ||
         (tv_dim_at_most(b, a) && tv_dim_at_most(tv_dim_min(dims, a, tv_dim_of(1)), b));
}

typedef struct candidates {
  tv_expression_kind kind;
  int count;
  tv_dim items[2 * TV_MAX_OPERANDS];
} candidates;

// Lists a dimension, or the operands of one that is already of this kind.
static void add_candidates(candidates *set, tv_dim dim) {
  bool opens = tv_dim_has_kind(dim, set->kind) && (set->kind != TV_EXPRESSION_BROADCAST || dim.value == 0);
  for (int index = 0; index < (opens ? dim.expression->count : 1); index++) {
    tv_dim item = opens ? tv_dim_offset(dim.expression->operands[index], dim.value) : dim;
    int place = set->count++;
    for (; place > 0 && tv_dim_compare(set->items[place - 1], item) > 0; place--) {
      set->items[place] = set->items[place - 1];
    }
    set->items[place] = item;
  }
}

static void drop_losers(tv_dims *dims, candidates *set) {
  for (int index = set->count - 1; index >= 0; index--) {
    for (int other = 0; other < set->count; other++) {
      if (other != index && wins(dims, set->kind, set->items[other], set->items[index])) {
        set->count--;
        memmove(set->items + index, set->items + index + 1, (size_t)(set->count - index) * sizeof(tv_dim));
        break;
      }
    }
  }
}

static tv_dim pick(tv_dims *dims, tv_expression_kind kind, tv_dim a, tv_dim b) {
  if (tv_dim_is_unknown(a) || tv_dim_is_unknown(b)) {
    return tv_dim_unknown();
  }
  candidates set = {.kind = kind};
  add_candidates(&set, a);
  add_candidates(&set, b);
  drop_losers(dims, &set);
  if (set.count == 1) {
    return set.items[0];
  }
  // min(a + 1, b + 1) is min(a, b) + 1.
  int64_t offset = kind == TV_EXPRESSION_BROADCAST ? 0 : set.items[0].value;
  for (int index = 0; index < set.count; index++) {
    set.items[index] = tv_dim_subtract(dims, set.items[index], tv_dim_of(offset));
  }
  return tv_dim_offset(tv_expression_intern(dims, kind, set.items, set.count), offset);
}

tv_dim tv_dim_min(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) && tv_dim_is_known(b)) {
    return tv_dim_of(tv_min(a.value, b.value));
  }
  if (tv_dim_is(a, INT64_MAX) || tv_dim_is(b, INT64_MAX)) {
    return tv_dim_is_known(a) ? b : a;
  }
  return pick(dims, TV_EXPRESSION_MIN, a, b);
}

tv_dim tv_dim_max(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a) && tv_dim_is_known(b)) {
    return tv_dim_of(tv_max(a.value, b.value));
  }
  return pick(dims, TV_EXPRESSION_MAX, a, b);
}

tv_dim tv_dim_broadcast(tv_dims *dims, tv_dim a, tv_dim b) {
  if (tv_dim_is_known(a)) {
    return a.value == 1 ? b : a;
  }
  if (tv_dim_is_known(b)) {
    return b.value == 1 ? a : b;
  }
  if (tv_dim_equal(a, b)) {
    return a;
  }
  if (tv_dim_assume_equal(dims, a, b)) {
    return tv_dim_resolve(dims, a);
  }
  return pick(dims, TV_EXPRESSION_BROADCAST, a, b);
}
