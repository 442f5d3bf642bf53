// A recursive-descent parser that emits instructions as it goes. Jumps are relative, so a repetition can move
// and copy what was emitted for its operand.
#include <string.h>

#include "base/unicode.h"
#include "cpu/text/regex.h"

enum {
  MOST_REPEATS = 1000,  // As in RE2.
  MOST_INSTRUCTIONS = 1 << 17,
  DEEPEST_GROUP = 100,
  UNBOUNDED = -1,
  // The flags of "(?ims)", in that order.
  IGNORES_CASE = 1,
  MULTILINE = 2,
  DOT_TAKES_NEWLINE = 4,
};

typedef struct parser {
  const char *cursor;  // The pattern is terminated, but may hold zeros.
  const char *end;
  tv_region *region;
  tv_regex *regex;
  int flags;
  int depth;
  bool quoting;  // Between \Q and \E.
} parser;

// Each class is its ranges' ends, rising.
static const struct {
  const char *name;
  const char *ends;
  size_t count;
} classes[] = {
// clang-format off
#define CLASS(name, ends) {name, ends, sizeof(ends) - 1}
    CLASS("d", "09"), CLASS("s", "\t\n\f\r  "), CLASS("w", "09AZ__az"),
    CLASS("alnum", "09AZaz"), CLASS("alpha", "AZaz"), CLASS("ascii", "\0\177"), CLASS("blank", "\t\t  "),
    CLASS("cntrl", "\0\37\177\177"), CLASS("digit", "09"), CLASS("graph", "!~"), CLASS("lower", "az"),
    CLASS("print", " ~"), CLASS("punct", "!/:@[`{~"), CLASS("space", "\t\r  "), CLASS("upper", "AZ"),
    CLASS("word", "09AZ__az"), CLASS("xdigit", "09AFaf"),
    // clang-format on
};

static tv_status refuse(const parser *p, const char *fault) {
  return tv_fail(TV_MODEL_ERROR, "%s, before '%.16s'", fault, p->cursor);
}

static bool accept(parser *p, const char *text) {
  const bool found = strncmp(p->cursor, text, strlen(text)) == 0;
  p->cursor += found ? strlen(text) : 0;
  return found;
}

static bool is_one_of(char c, const char *set) {
  return c != '\0' && strchr(set, c);
}

static int32_t here(const parser *p) {
  return (int32_t)p->regex->program.count;
}

static tv_status emit(parser *p, tv_regex_instruction instruction) {
  if (here(p) == MOST_INSTRUCTIONS) {
    return tv_fail(TV_LIMIT_ERROR, "it needs more than %d instructions", MOST_INSTRUCTIONS);
  }
  return TV_ARRAY_PUSH_IN(p->region, &p->regex->program, instruction);
}

static tv_status emit_control(parser *p, tv_regex_code code, int32_t first) {
  return emit(p, (tv_regex_instruction){.code = code, .first = first});
}

// Puts a fork before the instructions from `start` on. It skips them, and `more`.
static tv_status make_optional(parser *p, int32_t start, int32_t more) {
  TV_TRY(emit_control(p, TV_REGEX_FORK, 0));
  tv_regex_instruction *first = p->regex->program.items + start;
  memmove(first + 1, first, (size_t)(here(p) - 1 - start) * sizeof *first);
  *first = (tv_regex_instruction){.code = TV_REGEX_FORK, .first = here(p) - start + more};
  return TV_OK;
}

static tv_status add_range(parser *p, int32_t low, int32_t high) {
  return TV_ARRAY_PUSH_IN(p->region, &p->regex->ranges, (tv_regex_range){low, high});
}

static tv_status add_class(parser *p, const char *name, size_t length, bool negated) {
  for (size_t index = 0; index < TV_COUNT_OF(classes); index++) {
    if (strlen(classes[index].name) != length || memcmp(classes[index].name, name, length) != 0) {
      continue;
    }
    const uint8_t *ends = (const uint8_t *)classes[index].ends;
    int32_t gap = 0;
    for (size_t at = 0; at < classes[index].count; at += 2) {
      TV_TRY(negated ? add_range(p, gap, ends[at] - 1) : add_range(p, ends[at], ends[at + 1]));
      gap = ends[at + 1] + 1;
    }
    return negated ? add_range(p, gap, TV_LAST_CODE_POINT) : TV_OK;
  }
  return refuse(p, "there is no such class");
}

// Reads up to `most` digits. -1 if there are none; a huge number comes out as just too large.
static int32_t read_number(parser *p, int base, int most) {
  int32_t number = -1;
  const char *digits = "0123456789abcdef";
  for (; most > 0; most--, p->cursor++) {
    const char *digit = memchr(digits, tv_unicode_lower((uint8_t)*p->cursor & 0x7f), (size_t)base);
    if (!digit || (uint8_t)*p->cursor > 0x7f) {
      break;
    }
    number =
        number > TV_LAST_CODE_POINT ? number : (number < 0 ? 0 : number * base) + (int32_t)(digit - digits);
  }
  return number;
}

static tv_status read_point(parser *p, int32_t *out_point) {
  if (p->cursor == p->end) {
    return refuse(p, "a class is not closed");
  }
  if (p->quoting || !accept(p, "\\")) {
    *out_point = tv_utf8_read(&p->cursor, p->end);
    return TV_OK;
  }
  const char c = *p->cursor;
  const char *letters = "afnrtv";
  *out_point = -1;
  if (accept(p, "x{")) {
    const int32_t point = read_number(p, 16, INT32_MAX);
    *out_point = accept(p, "}") && point <= TV_LAST_CODE_POINT ? point : -1;
  } else if (accept(p, "x")) {
    const char *start = p->cursor;
    const int32_t point = read_number(p, 16, 2);
    *out_point = p->cursor == start + 2 ? point : -1;
  } else if (c == '0' || (is_one_of(c, "1234567") && is_one_of(p->cursor[1], "01234567"))) {
    *out_point = read_number(p, 8, 3);
  } else if (is_one_of(c, letters)) {
    *out_point = (uint8_t)"\a\f\n\r\t\v"[strchr(letters, *p->cursor++) - letters];
  } else if (is_one_of(c, " !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~")) {
    *out_point = (uint8_t)*p->cursor++;
  } else if (is_one_of(c, "pPC")) {
    return tv_fail(TV_UNSUPPORTED, "the class \\%c is not supported; list the characters in brackets", c);
  }
  return *out_point < 0 ? refuse(p, "an escape is invalid") : TV_OK;
}

// Adds a character or an escaped class; in brackets also a range or a named class.
static tv_status parse_item(parser *p, bool in_brackets) {
  if (!p->quoting && p->cursor[0] == '\\' && is_one_of(p->cursor[1], "dswDSW")) {
    const char name = (char)tv_unicode_lower(p->cursor[1]);
    p->cursor += 2;
    return add_class(p, &name, 1, name != p->cursor[-1]);
  }
  const char *close = in_brackets && strncmp(p->cursor, "[:", 2) == 0 ? strstr(p->cursor + 2, ":]") : NULL;
  if (close) {
    const bool negated = p->cursor[2] == '^';
    const char *name = p->cursor + 2 + negated;
    p->cursor = close + 2;
    return add_class(p, name, (size_t)(close - name), negated);
  }
  int32_t low = 0;
  TV_TRY(read_point(p, &low));
  int32_t high = low;
  if (in_brackets && p->cursor[0] == '-' && p->cursor[1] != ']') {
    p->cursor++;
    TV_TRY(read_point(p, &high));
  }
  return high < low ? refuse(p, "a range runs backwards") : add_range(p, low, high);
}

static tv_status parse_character(parser *p) {
  tv_regex_instruction step = {.code = TV_REGEX_CHARACTER,
                               .first = (int32_t)p->regex->ranges.count,
                               .ignores_case = p->flags & IGNORES_CASE};
  if (!p->quoting && accept(p, ".")) {
    step.negated = true;
    TV_TRY(p->flags & DOT_TAKES_NEWLINE ? TV_OK : add_range(p, '\n', '\n'));
  } else if (!p->quoting && accept(p, "[")) {
    step.negated = accept(p, "^");
    do {
      TV_TRY(parse_item(p, true));
    } while (!accept(p, "]"));
  } else {
    TV_TRY(parse_item(p, false));
  }
  p->quoting = p->quoting && !accept(p, "\\E");
  step.count = (int32_t)p->regex->ranges.count - step.first;
  return emit(p, step);
}

static tv_status parse_alternatives(parser *p);

// After the parenthesis. Flags without a colon hold for the rest of the enclosing group.
static tv_status parse_group(parser *p) {  // NOLINT(misc-no-recursion): DEEPEST_GROUP bounds it.
  const int outer_flags = p->flags;
  if (accept(p, "?P<") || accept(p, "?<")) {
    const size_t length =
        strspn(p->cursor, "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ");
    p->cursor += length;
    if (length == 0 || !accept(p, ">")) {
      return refuse(p, "a group's name is invalid (and RE2 cannot look behind)");
    }
  } else if (accept(p, "?")) {
    const char *names = "imsU";
    for (bool clears = false; is_one_of(*p->cursor, "imsU-"); p->cursor++) {
      clears = clears || *p->cursor == '-';
      const int flag = *p->cursor == '-' ? 0 : 1 << (strchr(names, *p->cursor) - names);
      p->flags = clears ? p->flags & ~flag : p->flags | flag;
    }
    if (accept(p, ")")) {
      return TV_OK;
    }
    if (!accept(p, ":")) {
      return refuse(p, "a group's flags are invalid (and RE2 cannot look ahead)");
    }
  }
  if (++p->depth > DEEPEST_GROUP) {
    return tv_fail(TV_LIMIT_ERROR, "its groups nest more than %d deep", DEEPEST_GROUP);
  }
  TV_TRY(parse_alternatives(p));
  p->depth--;
  p->flags = outer_flags;
  return accept(p, ")") ? TV_OK : refuse(p, "a group is not closed");
}

// Reads *, +, ? or a count in braces. Other braces are ordinary characters.
static bool read_repetition(parser *p, int32_t *out_least, int32_t *out_most) {
  const char *start = p->cursor;
  if (p->quoting) {
    return false;
  }
  if (is_one_of(*start, "*+?")) {
    *out_least = *start == '+';
    *out_most = *p->cursor++ == '?' ? 1 : UNBOUNDED;
    return true;
  }
  *out_least = accept(p, "{") ? read_number(p, 10, INT32_MAX) : -1;
  *out_most = *out_least >= 0 && accept(p, ",") ? read_number(p, 10, INT32_MAX) : *out_least;
  if (*out_least >= 0 && accept(p, "}")) {
    return true;
  }
  p->cursor = start;
  return false;
}

static tv_status repeat(parser *p, int32_t start, int32_t least, int32_t most) {
  if (least > MOST_REPEATS || most > MOST_REPEATS || (most != UNBOUNDED && most < least)) {
    return refuse(p, "a count of repetitions is invalid");
  }
  const int32_t length = here(p) - start;
  if (most == 0) {
    p->regex->program.count = (size_t)start;
    return TV_OK;
  }
  const int32_t copies = most == UNBOUNDED ? least : most;
  int32_t original = start;
  if (least == 0) {
    TV_TRY(make_optional(p, original++, most == UNBOUNDED));
  }
  for (int32_t copy = 1; copy < copies; copy++) {
    TV_TRY(copy >= least ? emit_control(p, TV_REGEX_FORK, length + 1) : TV_OK);
    for (int32_t index = 0; index < length; index++) {
      TV_TRY(emit(p, p->regex->program.items[original + index]));
    }
  }
  return most == UNBOUNDED ? emit_control(p, TV_REGEX_FORK, -length) : TV_OK;
}

static tv_status parse_atom(parser *p) {  // NOLINT(misc-no-recursion)
  int32_t count = 0;
  if (p->quoting) {
    return parse_character(p);
  }
  if (read_repetition(p, &count, &count)) {
    return refuse(p, "there is nothing to repeat");
  }
  if (accept(p, "(")) {
    return parse_group(p);
  }
  if (accept(p, "^")) {
    return emit_control(p, TV_REGEX_ASSERT, p->flags & MULTILINE ? '^' : 'A');
  }
  if (accept(p, "$")) {
    return emit_control(p, TV_REGEX_ASSERT, p->flags & MULTILINE ? '$' : 'z');
  }
  if (accept(p, "\\A") || accept(p, "\\z") || accept(p, "\\b") || accept(p, "\\B")) {
    return emit_control(p, TV_REGEX_ASSERT, p->cursor[-1]);
  }
  if (accept(p, "\\Q")) {
    p->quoting = !accept(p, "\\E");
    return TV_OK;
  }
  return parse_character(p);
}

static tv_status parse_alternatives(parser *p) {  // NOLINT(misc-no-recursion)
  int32_t exit = -1;  // The jump that ends the alternative before. It leads to the next one's, and so out.
  for (bool more = true; more;) {
    const int32_t alternative = here(p);
    while (p->cursor < p->end && (p->quoting || !is_one_of(*p->cursor, "|)"))) {
      const int32_t start = here(p);
      int32_t least = 0;
      int32_t most = 0;
      TV_TRY(parse_atom(p));
      if (read_repetition(p, &least, &most)) {
        accept(p, "?");  // Laziness does not change which texts match.
        TV_TRY(repeat(p, start, least, most));
      }
    }
    more = accept(p, "|");
    TV_TRY(more ? make_optional(p, alternative, 1) : TV_OK);
    if (exit >= 0) {
      p->regex->program.items[exit].first = here(p) - exit;
    }
    exit = here(p);
    TV_TRY(more ? emit_control(p, TV_REGEX_JUMP, 0) : TV_OK);
  }
  return TV_OK;
}

tv_status tv_regex_compile(const char *pattern, size_t length, tv_region *region, tv_regex *out_regex) {
  *out_regex = (tv_regex){0};
  parser p = {.cursor = pattern, .end = pattern + length, .region = region, .regex = out_regex};
  tv_status status =
      length > INT32_MAX / 8 ? tv_fail(TV_LIMIT_ERROR, "it is too long") : parse_alternatives(&p);
  if (status == TV_OK && p.cursor < p.end) {
    status = refuse(&p, "a parenthesis closes no group");
  }
  return tv_status_context(status, "pattern '%.100s'", pattern);
}
