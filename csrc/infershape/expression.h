// The inside of a symbolic dimension; private to this folder.
//
// Expressions come in three levels. An atom is a symbol, or an operation that polynomials cannot express. A
// monomial is an atom or a product of atoms. A sum is a list of monomials with coefficients. Operands are
// sorted by structure, so the normal form is the same in every table.
#pragma once

#include <stdatomic.h>

#include "base/array.h"
#include "base/map.h"
#include "infershape/dim.h"

// These bound the work, the recursion and the printed length of anything done to one expression.
#define TV_MAX_OPERANDS 16
#define TV_MAX_EXPRESSION_SIZE 160

typedef enum tv_expression_kind {
  TV_EXPRESSION_UNKNOWN,
  TV_EXPRESSION_SYMBOL,
  TV_EXPRESSION_OPAQUE,    // Its one operand is a serial number.
  TV_EXPRESSION_QUOTIENT,  // Rounded down.
  TV_EXPRESSION_MIN,
  TV_EXPRESSION_MAX,
  TV_EXPRESSION_BROADCAST,
  TV_EXPRESSION_PRODUCT,
  TV_EXPRESSION_SUM,  // Each operand's `value` is a coefficient, not an addend.
} tv_expression_kind;

// INT64_MIN and INT64_MAX stand for the infinities.
typedef struct tv_interval {
  int64_t lower;
  int64_t upper;
} tv_interval;

struct tv_expression {
  tv_expression_kind kind;
  int count;
  const tv_dim *operands;
  const char *name;
  size_t id;  // Its place in the table, after all of its operands.
  int size;   // Of its tree.
  bool determined;
  bool polynomial;  // Made of symbols, sums and products alone.
  tv_interval bounds;
  bool is_assumed;
  tv_dim assumed;  // A simpler dimension that it is assumed to equal.
};

struct tv_dims {
  atomic_long references;
  tv_region region;
  TV_ARRAY(tv_expression *) expressions;
  tv_map symbols;
  tv_map operations;
  bool allows_assumptions;
  bool out_of_memory;
};

// The one expression with these operands, which must be in normal form; a constant if its bounds meet.
tv_dim tv_expression_intern(tv_dims *dims, tv_expression_kind kind, const tv_dim *operands, int count);

// A total order. On monomials it is by degree, then by factors, and so survives multiplication.
int tv_expression_compare(const tv_expression *a, const tv_expression *b);

tv_interval tv_dim_bounds(tv_dim dim);
tv_interval tv_sum_bounds(const tv_dim *terms, int count, int64_t constant);
tv_interval tv_expression_bounds(tv_expression_kind kind, const tv_dim *operands, int count);

// What the table's assumptions make of a dimension: the simplest that it is taken to equal.
tv_dim tv_dim_resolve(tv_dims *dims, tv_dim dim);

static inline bool tv_dim_has_kind(tv_dim dim, tv_expression_kind kind) {
  return dim.expression != NULL && dim.expression->kind == kind;
}

static inline tv_dim tv_dim_offset(tv_dim dim, int64_t offset) {
  bool lost = tv_dim_is_unknown(dim) || __builtin_add_overflow(dim.value, offset, &dim.value);
  return lost ? tv_dim_unknown() : dim;
}

// Returns false for a division by zero, or an overflow.
static inline bool tv_floor_divide(int64_t a, int64_t b, int64_t *out) {
  if (b == 0 || (a == INT64_MIN && b == -1)) {
    return false;
  }
  *out = a / b - (a % b != 0 && (a < 0) != (b < 0));
  return true;
}
