// Building text for messages and printouts.
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// Text of any length. Zero-initialise it. Appending never reports failure: check `failed` once at the end.
typedef struct tv_text {
  char *bytes;  // Terminated; NULL while empty.
  size_t length;
  size_t capacity;
  bool failed;
} tv_text;

void tv_text_append(tv_text *text, const char *format, ...) TV_PRINTF(2);
void tv_text_append_list(tv_text *text, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));
const char *tv_text_get(const tv_text *text);  // Never NULL.
void tv_text_free(tv_text *text);

// A few words returned by value, cut with "..." if need be, to use within one expression:
//   tv_fail(TV_SHAPE_ERROR, "axes %s repeat", tv_ints_phrase(axes, count).text)
typedef struct tv_phrase {
  char text[240];
} tv_phrase;

// These two are snprintf and strtod, with a decimal point whatever the process's locale.
tv_phrase tv_phrase_format(const char *format, ...) TV_PRINTF(1);
double tv_read_number(const char *text, char **out_end);
// As Python prints a tuple: "(1, 3, 224)", "(5,)", "()".
tv_phrase tv_ints_phrase(const int64_t *values, int count);

// Finds what a mistyped name meant. Set `wanted`, offer every candidate, and append the phrase to the
// message: "; did you mean 'input'?", or nothing if none is near.
typedef struct tv_suggestion {
  const char *wanted;
  const char *best;
  size_t distance;
} tv_suggestion;

void tv_suggestion_offer(tv_suggestion *suggestion, const char *candidate);
tv_phrase tv_suggestion_phrase(const tv_suggestion *suggestion);
