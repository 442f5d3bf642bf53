// Dimensions as Python expressions.
#include <inttypes.h>
#include <string.h>

#include "infershape/polynomial.h"

static void print_dim(tv_dim dim, tv_text *text);

// A file may name a size "past + 1", which needs brackets inside a larger expression.
static bool is_identifier(const char *name) {
  return strpbrk(name, " +-*/%,") == NULL;
}

static bool needs_brackets(tv_dim dim) {
  if (tv_dim_is_known(dim)) {
    return dim.value < 0;
  }
  tv_expression_kind kind = dim.expression->kind;
  return dim.value != 0 ||
         (kind == TV_EXPRESSION_SYMBOL ? !is_identifier(dim.expression->name)
                                       : kind != TV_EXPRESSION_MIN && kind != TV_EXPRESSION_MAX);
}

static void print_operand(tv_dim dim, tv_text *text) {
  bool brackets = needs_brackets(dim);
  tv_text_append(text, "%s", brackets ? "(" : "");
  print_dim(dim, text);
  tv_text_append(text, "%s", brackets ? ")" : "");
}

static void print_call(const char *function, const tv_expression *expression, const char *end,
                       tv_text *text) {
  for (int index = 0; index < expression->count; index++) {
    tv_text_append(text, "%s", index == 0 ? function : ", ");
    print_dim(expression->operands[index], text);
  }
  tv_text_append(text, "%s", end);
}

static void print_monomial(const tv_expression *monomial, tv_text *text) {
  switch (monomial->kind) {
    case TV_EXPRESSION_SYMBOL:
      tv_text_append(text, is_identifier(monomial->name) ? "%s" : "(%s)", monomial->name);
      break;
    case TV_EXPRESSION_MIN:
    case TV_EXPRESSION_MAX:
      print_call(monomial->kind == TV_EXPRESSION_MIN ? "min(" : "max(", monomial, ")", text);
      break;
    case TV_EXPRESSION_BROADCAST:
      print_call("max(", monomial, ")*", text);
      print_call("min(", monomial, ", 1)", text);
      break;
    default:
      for (int index = 0; index < monomial->count; index++) {
        if (index > 0) {
          tv_text_append(text, "%s", monomial->kind == TV_EXPRESSION_PRODUCT ? "*" : "//");
        }
        print_operand(monomial->operands[index], text);
      }
  }
}

static void print_term(tv_dim term, bool first, tv_text *text) {
  bool negative = term.value < 0;
  uint64_t magnitude = negative ? 0 - (uint64_t)term.value : (uint64_t)term.value;
  if (!first || negative) {
    tv_text_append(text, first ? "%c" : " %c ", negative ? '-' : '+');
  }
  if (term.expression == NULL || magnitude != 1) {
    tv_text_append(text, "%" PRIu64 "%s", magnitude, term.expression != NULL ? "*" : "");
  }
  if (tv_dim_has_kind(term, TV_EXPRESSION_QUOTIENT) && (magnitude != 1 || (first && negative))) {
    print_operand((tv_dim){term.expression, 0}, text);
  } else if (term.expression != NULL) {
    print_monomial(term.expression, text);
  }
}

// What is added comes before what is subtracted, and within each the constant comes last.
static void print_dim(tv_dim dim, tv_text *text) {
  const char *name = tv_dim_symbol_name(dim);
  if (name != NULL || tv_dim_is(dim, 0)) {
    tv_text_append(text, "%s", name != NULL ? name : "0");
    return;
  }
  tv_polynomial polynomial = tv_polynomial_of(dim);
  bool first = true;
  for (int negative = 0; negative <= 1; negative++) {
    for (int index = 0; index <= polynomial.count; index++) {
      tv_dim term = index < polynomial.count ? polynomial.terms[index] : tv_dim_of(polynomial.constant);
      if (negative ? term.value < 0 : term.value > 0) {
        print_term(term, first, text);
        first = false;
      }
    }
  }
}

void tv_dim_print(tv_dim dim, tv_text *text) {
  if (tv_dim_is_determined(dim)) {
    print_dim(dim, text);
  } else {
    tv_text_append(text, "?");
  }
}

tv_phrase tv_dim_phrase(tv_dim dim) {
  if (tv_dim_is_known(dim)) {
    return tv_phrase_format("%" PRId64, dim.value);
  }
  tv_text text = {0};
  tv_dim_print(dim, &text);
  tv_phrase phrase = tv_phrase_format("%s", text.failed ? "?" : tv_text_get(&text));
  tv_text_free(&text);
  return phrase;
}
