// Symbolic integers, for sizes and for the small integer tensors that compute them.
//
// A dimension is an interned expression plus a constant. Expressions are kept in a normal form (a sum of
// products of symbols, floor divisions, minima, maxima and broadcasts), so `past + sequence` is the same
// dimension however it was reached, and comparing is two machine words. Symbols stand for sizes: they are
// never negative, and at most TV_MAX_ELEMENTS.
//
// Arithmetic cannot fail. Known operands never touch the table, which may then be NULL. An overflow, a
// division by zero or an expression past the size limit gives the unknown dimension; so does lack of memory,
// which tv_dims_status reports afterwards.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"
#include "base/text.h"

typedef struct tv_expression tv_expression;

typedef struct tv_dim {
  const tv_expression *expression;  // NULL if the value is known.
  int64_t value;                    // The value, or what is added to the expression.
} tv_dim;

// Owns expressions. Reference-counted; only one thread at a time may add to it.
typedef struct tv_dims tv_dims;

TV_MUST_USE tv_status tv_dims_create(tv_dims **out_dims);
tv_dims *tv_dims_retain(tv_dims *dims);
void tv_dims_release(tv_dims *dims);
TV_MUST_USE tv_status tv_dims_status(const tv_dims *dims);

extern const tv_expression tv_unknown_expression;

static inline tv_dim tv_dim_of(int64_t value) {
  return (tv_dim){NULL, value};
}

static inline tv_dim tv_dim_unknown(void) {
  return (tv_dim){&tv_unknown_expression, 0};
}

static inline bool tv_dim_is_known(tv_dim dim) {
  return dim.expression == NULL;
}

static inline bool tv_dim_is_unknown(tv_dim dim) {
  return dim.expression == &tv_unknown_expression;
}

static inline bool tv_dim_is(tv_dim dim, int64_t value) {
  return tv_dim_is_known(dim) && dim.value == value;
}

// Certainly equal, and certainly different. Both may be false.
static inline bool tv_dim_equal(tv_dim a, tv_dim b) {
  return a.expression == b.expression && a.value == b.value && !tv_dim_is_unknown(a);
}

static inline bool tv_dim_differ(tv_dim a, tv_dim b) {
  return a.expression == b.expression && a.value != b.value && !tv_dim_is_unknown(a);
}

// A total order by structure, with constants last. It also holds between dimensions of different tables.
int tv_dim_compare(tv_dim a, tv_dim b);

// A named size, to which a feed gives its value.
tv_dim tv_dim_symbol(tv_dims *dims, const char *name);
// A new nameless size that equals itself, but that nothing can evaluate: one that data decides, say.
tv_dim tv_dim_opaque(tv_dims *dims);
// Whether the symbols' values settle it: it has no unknown or opaque part.
bool tv_dim_is_determined(tv_dim dim);
// The name if it is one bare symbol, or else NULL.
const char *tv_dim_symbol_name(tv_dim dim);
// The same dimension in another table.
tv_dim tv_dim_import(tv_dims *dims, tv_dim dim);

tv_dim tv_dim_add(tv_dims *dims, tv_dim a, tv_dim b);
tv_dim tv_dim_subtract(tv_dims *dims, tv_dim a, tv_dim b);
tv_dim tv_dim_multiply(tv_dims *dims, tv_dim a, tv_dim b);
// Both cancel common factors, symbolic ones too: (batch * sequence * 384) / (batch * 32) is 12 * sequence.
tv_dim tv_dim_floor_divide(tv_dims *dims, tv_dim a, tv_dim b);
tv_dim tv_dim_ceil_divide(tv_dims *dims, tv_dim a, tv_dim b);
tv_dim tv_dim_min(tv_dims *dims, tv_dim a, tv_dim b);
tv_dim tv_dim_max(tv_dims *dims, tv_dim a, tv_dim b);
// The size that two sizes broadcast to, if they do: `b` where `a` is 1, and otherwise `a`.
tv_dim tv_dim_broadcast(tv_dims *dims, tv_dim a, tv_dim b);

// What the value certainly lies within; INT64_MIN and INT64_MAX where nothing is known.
int64_t tv_dim_lower_bound(tv_dim dim);
int64_t tv_dim_upper_bound(tv_dim dim);
// Whether a <= b can be proved, as for n//2 and n.
bool tv_dim_at_most(tv_dim a, tv_dim b);

// "past + sequence", "(height + 1)//2"; "?" if it is not determined.
void tv_dim_print(tv_dim dim, tv_text *text);
tv_phrase tv_dim_phrase(tv_dim dim);

// Assumptions. A table made for compiling may take as equal what it cannot prove so, and every shape plan
// then checks it. Such a table also assumes that two determined symbolic sizes that are broadcast together
// are equal. By default a table assumes nothing.
void tv_dims_allow_assumptions(tv_dims *dims);
// True if the two are certainly equal, or are from now on assumed to be. Only determined sizes can be.
bool tv_dim_assume_equal(tv_dims *dims, tv_dim a, tv_dim b);
// What that would answer, without assuming anything.
bool tv_dim_can_assume_equal(tv_dims *dims, tv_dim a, tv_dim b);

// Evaluation. `values` has tv_dims_count entries, one for each expression. These only read the table.
size_t tv_dims_count(const tv_dims *dims);
void tv_dims_unbind(const tv_dims *dims, int64_t *values);
// Gives a bare symbol its value, and returns false if it already has another. Ignores other dimensions.
bool tv_dim_bind(tv_dim dim, int64_t value, int64_t *values);
// Computes every expression from the bound symbols, and returns whether all assumptions hold.
bool tv_dims_evaluate(const tv_dims *dims, int64_t *values);
// Returns false if the dimension has no value: it is not determined, overflows or divides by zero.
bool tv_dim_evaluate(tv_dim dim, const int64_t *values, int64_t *out_value);
