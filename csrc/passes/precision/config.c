// Parses the text of a config file, as people type it:
//
//   [execution_plan]
//   conv1=data_type:float16
//   "head/*" = fp32  # A comment.
//
// A node's name may hold any character, separators and comment marks among them. So a line is not split at a
// fixed place, but at the first separator that a valid value follows.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/unicode.h"
#include "passes/precision/rules.h"

typedef struct span {
  const char *begin;
  const char *end;
} span;

static size_t length_of(span text) {
  return (size_t)(text.end - text.begin);
}

static bool drop_prefix(span *text, const char *prefix) {
  const bool found =
      length_of(*text) >= strlen(prefix) && strncasecmp(text->begin, prefix, strlen(prefix)) == 0;
  text->begin += found ? strlen(prefix) : 0;
  return found;
}

static bool drop_suffix(span *text, const char *suffix) {
  const size_t length = strlen(suffix);
  const bool found = length_of(*text) >= length && memcmp(text->end - length, suffix, length) == 0;
  text->end -= found ? length : 0;
  return found;
}

static span trim(span text) {
  // The last are the end-of-file mark of DOS, and the no-break, zero-width, ideographic and byte-order
  // spaces.
  static const char *const blanks[] = {" ",        "\t",           "\f",           "\v",          "\x1A",
                                       "\xC2\xA0", "\xE2\x80\x8B", "\xE3\x80\x80", "\xEF\xBB\xBF"};
  for (size_t index = 0; index < TV_COUNT_OF(blanks);) {
    index = drop_prefix(&text, blanks[index]) || drop_suffix(&text, blanks[index]) ? 0 : index + 1;
  }
  return text;
}

static span unquote(span text) {
  static const char *const pairs[][2] = {{"\"", "\""}, {"'", "'"}, {"“", "”"}, {"‘", "’"}, {"„", "“"}};
  for (size_t index = 0; index < TV_COUNT_OF(pairs); index++) {
    span inner = text;
    if (drop_prefix(&inner, pairs[index][0]) && drop_suffix(&inner, pairs[index][1])) {
      return inner;
    }
  }
  return text;
}

static span without_comment(span text) {
  const char *end = text.begin;
  while (end < text.end && *end != '#' && *end != ';' && !(end[0] == '/' && end[1] == '/')) {
    end++;
  }
  return trim((span){text.begin, end});
}

static tv_phrase phrase_of(span text) {
  const size_t room = sizeof(tv_phrase);
  return tv_phrase_format("%.*s", (int)(length_of(text) < room ? length_of(text) : room), text.begin);
}

static tv_status parse_value(span text, tv_dtype *out_dtype) {
  text = without_comment(text);
  drop_suffix(&text, ",");
  text = trim(unquote(trim(text)));
  span rest = text;
  if (drop_prefix(&rest, "data_type") || drop_prefix(&rest, "data-type") || drop_prefix(&rest, "datatype")) {
    rest = trim(rest);
    text = drop_prefix(&rest, ":") ? trim(unquote(trim(rest))) : text;
  }
  return tv_precision_parse_dtype(phrase_of(text).text, out_dtype);
}

// The first separator that a valid value follows, or NULL. A value is short, which bounds each attempt.
static const char *find_separator(span line, char separator, tv_dtype *out_dtype) {
  for (const char *at = line.begin; at < line.end; at++) {
    if (*at == separator) {
      const char *end = line.end - at > (ptrdiff_t)sizeof(tv_phrase) ? at + sizeof(tv_phrase) : line.end;
      tv_status status = parse_value((span){at + 1, end}, out_dtype);
      if (!status) {
        return at;
      }
      tv_status_free(status);
    }
  }
  return NULL;
}

// Between double quotes, \xHH stands for a byte, so that a name may hold line breaks too.
static char *read_key(tv_region *region, span text) {
  const span inner = unquote(text);
  char *key = tv_region_text(region, inner.begin, length_of(inner));
  char *next = key;
  for (const char *at = key; key && *at; next++) {
    const bool escaped = inner.begin != text.begin && text.begin[0] == '"' && at[0] == '\\' && at[1] == 'x' &&
                         isxdigit((unsigned char)at[2]) && isxdigit((unsigned char)at[3]);
    *next = (char)(escaped ? strtol((char[]){at[2], at[3], '\0'}, NULL, 16) : *at);
    at += escaped ? 4 : 1;
  }
  if (key) {
    *next = '\0';
  }
  return key;
}

static tv_status refuse_line(span line) {
  const span meant = without_comment(line);
  const char *equals = memrchr(meant.begin, '=', length_of(meant));
  equals = equals ? equals : memrchr(line.begin, '=', length_of(line));
  tv_dtype dtype = TV_UNDEFINED;
  TV_TRY(equals ? parse_value((span){equals + 1, line.end}, &dtype) : TV_OK);
  return tv_fail(TV_CONFIG_ERROR, "expected NAME=data_type:float16, but found '%s'", phrase_of(line).text);
}

typedef struct parser {
  tv_precision_rules *rules;
  int line;
  bool in_plan;
} parser;

static tv_status enter_section(parser *state, span name) {
  span rest = name;
  const bool first_word = drop_prefix(&rest, "execution");
  rest.begin += rest.begin < rest.end && strchr("_- ", *rest.begin);
  state->in_plan = first_word && drop_prefix(&rest, "plan") && length_of(rest) == 0;
  if (state->in_plan) {
    return TV_OK;
  }
  tv_precision_rules *rules = state->rules;
  const char *warning = tv_region_format(
      &rules->region, "config, line %d: section [%s] is ignored; only [execution_plan] is read", state->line,
      phrase_of(name).text);
  return warning ? TV_ARRAY_PUSH_IN(&rules->region, &rules->warnings, warning) : tv_out_of_memory();
}

static tv_status parse_line(parser *state, span line) {
  if (memchr(line.begin, '\0', length_of(line)) || !tv_utf8_is_valid(line.begin, line.end)) {
    return tv_fail(TV_CONFIG_ERROR, "this is not UTF-8 text; save the file as UTF-8");
  }
  line = trim(line);
  if (length_of(without_comment(line)) == 0) {
    return TV_OK;
  }
  span section = without_comment(line);
  if (drop_prefix(&section, "[") && drop_suffix(&section, "]") &&
      !memchr(section.begin, '=', length_of(section))) {
    return enter_section(state, trim(unquote(trim(section))));
  }
  if (!state->in_plan) {
    return TV_OK;
  }
  tv_precision_rule rule = {.line = state->line};
  const char *separator = find_separator(line, '=', &rule.dtype);
  if (!separator && !memchr(line.begin, '=', length_of(without_comment(line)))) {
    separator = find_separator(line, ':', &rule.dtype);
  }
  const span key = trim((span){line.begin, separator ? separator : line.begin});
  if (length_of(key) == 0) {
    return refuse_line(line);
  }
  rule.key = read_key(&state->rules->region, key);
  return rule.key ? tv_precision_add_rule(state->rules, rule) : tv_out_of_memory();
}

tv_status tv_precision_parse_config(tv_precision_rules *rules, const char *text, size_t size) {
  // The copy is terminated, so looking one byte past a line is safe.
  const char *next = tv_region_text(&rules->region, text, size);
  if (!next) {
    return tv_out_of_memory();
  }
  // Rules that come before any section can mean nothing else.
  parser state = {.rules = rules, .in_plan = true};
  for (const char *limit = next + size; next < limit;) {
    const char *end = next;
    while (end < limit && *end != '\r' && *end != '\n') {
      end++;
    }
    state.line++;
    TV_TRY(tv_status_context(parse_line(&state, (span){next, end}), "config, line %d", state.line));
    // A CRLF file that was converted once more has two CRs before each LF.
    const char *feed = end + (end[0] == '\r') + (end[0] == '\r' && end[1] == '\r');
    next = *feed == '\n' ? feed + 1 : end + 1;
  }
  return TV_OK;
}
