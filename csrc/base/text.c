#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"

static bool reserve(tv_text *text, size_t extra) {
  size_t needed = text->length + extra + 1;
  if (needed <= text->capacity) {
    return true;
  }
  size_t capacity = needed + text->capacity;
  char *bytes = tv_reallocate(text->bytes, capacity, 1);
  if (bytes == NULL) {
    return false;
  }
  text->bytes = bytes;
  text->capacity = capacity;
  return true;
}

void tv_text_append_list(tv_text *text, const char *format, va_list arguments) {
  va_list trial;
  va_copy(trial, arguments);
  int length = vsnprintf(NULL, 0, format, trial);
  va_end(trial);
  if (text->failed || length < 0 || !reserve(text, (size_t)length)) {
    text->failed = true;
    return;
  }
  (void)vsnprintf(text->bytes + text->length, (size_t)length + 1, format, arguments);
  text->length += (size_t)length;
}

void tv_text_append(tv_text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  tv_text_append_list(text, format, arguments);
  va_end(arguments);
}

const char *tv_text_get(const tv_text *text) {
  return text->bytes != NULL ? text->bytes : "";
}

void tv_text_free(tv_text *text) {
  tv_free(text->bytes);
  *text = (tv_text){0};
}

static locale_t plain_locale;

static void open_plain_locale(void) {
  plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

// The host program's locale may have a decimal comma. Returns the one to go back to.
static locale_t use_plain_locale(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)pthread_once(&once, open_plain_locale);
  return uselocale(plain_locale);
}

double tv_read_number(const char *text, char **out_end) {
  locale_t saved = use_plain_locale();
  const double number = strtod(text, out_end);
  uselocale(saved);
  return number;
}

tv_phrase tv_phrase_format(const char *format, ...) {
  tv_phrase phrase;
  va_list arguments;
  va_start(arguments, format);
  locale_t saved = use_plain_locale();
  int length = vsnprintf(phrase.text, sizeof phrase.text, format, arguments);
  uselocale(saved);
  va_end(arguments);
  if (length < 0) {
    phrase.text[0] = '\0';
  } else if ((size_t)length >= sizeof phrase.text) {
    size_t end = sizeof phrase.text - sizeof "...";
    // Do not cut a UTF-8 character in two.
    while (end > 0 && ((unsigned char)phrase.text[end] & 0xC0) == 0x80) {
      end--;
    }
    memcpy(phrase.text + end, "...", sizeof "...");
  }
  return phrase;
}

tv_phrase tv_ints_phrase(const int64_t *values, int count) {
  tv_phrase items = {""};
  int shown = (int)tv_min(count, sizeof items.text);
  for (int i = 0; i < shown; i++) {
    items = tv_phrase_format("%s%s%" PRId64, items.text, i > 0 ? ", " : "", values[i]);
  }
  return tv_phrase_format("(%s%s)", items.text, count == 1 ? "," : "");
}

// Longer names are not typed by hand, and comparing them takes quadratic time.
enum { MAX_SUGGESTED_LENGTH = 127 };

static bool same_letter(char a, char b) {
  return tolower((unsigned char)a) == tolower((unsigned char)b);
}

// Counts insertions, deletions, replacements and swaps of neighbours, whatever the case.
static int64_t edit_distance(const char *a, int a_length, const char *b, int b_length) {
  int64_t rows[3][MAX_SUGGESTED_LENGTH + 1] = {{0}};
  for (int i = 0; i <= a_length; i++) {
    int64_t *row = rows[i % 3];
    const int64_t *above = rows[(i + 2) % 3];
    const int64_t *two_above = rows[(i + 1) % 3];
    for (int j = 0; j <= b_length; j++) {
      if (i == 0 || j == 0) {
        row[j] = i + j;
        continue;
      }
      row[j] = tv_min(tv_min(above[j], row[j - 1]) + 1, above[j - 1] + !same_letter(a[i - 1], b[j - 1]));
      if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1])) {
        row[j] = tv_min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return rows[a_length % 3][b_length];
}

void tv_suggestion_offer(tv_suggestion *suggestion, const char *candidate) {
  size_t wanted_length = strlen(suggestion->wanted);
  size_t length = candidate != NULL ? strlen(candidate) : 0;
  if (length == 0 || length > MAX_SUGGESTED_LENGTH || wanted_length > MAX_SUGGESTED_LENGTH) {
    return;
  }
  size_t distance = (size_t)edit_distance(suggestion->wanted, (int)wanted_length, candidate, (int)length);
  // Near means that at most a third differs, or that a part of some length is all that was typed.
  bool near = distance * 3 <= (length > wanted_length ? length : wanted_length) ||
              (wanted_length >= 3 && strstr(candidate, suggestion->wanted) != NULL);
  if (near && (suggestion->best == NULL || distance < suggestion->distance)) {
    suggestion->best = candidate;
    suggestion->distance = distance;
  }
}

tv_phrase tv_suggestion_phrase(const tv_suggestion *suggestion) {
  if (suggestion->best == NULL) {
    return (tv_phrase){""};
  }
  return tv_phrase_format("; did you mean '%s'?", suggestion->best);
}
