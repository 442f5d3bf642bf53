#include <string.h>

#include "base/unicode.h"
#include "cpu/text/regex.h"

typedef struct machine {
  const tv_regex *regex;
  const char *begin;
  const char *end;
  const char **visits;  // For each instruction and the end: the last place at which it was reached.
  int32_t *pending;
  int32_t *waiting;  // The instructions that wait for the next code point.
  int32_t pending_count;
  int32_t waiting_count;
} machine;

static bool is_word(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

static bool holds(const machine *m, int32_t kind, const char *place) {
  if (kind == 'A' || kind == '^') {
    return place == m->begin || (kind == '^' && place[-1] == '\n');
  }
  if (kind == 'z' || kind == '$') {
    return place == m->end || (kind == '$' && *place == '\n');
  }
  const bool boundary = (place > m->begin && is_word(place[-1])) != (place < m->end && is_word(*place));
  return boundary == (kind == 'b');
}

static void reach(machine *m, int32_t index, const char *place) {
  if (m->visits[index] != place) {
    m->visits[index] = place;
    m->pending[m->pending_count++] = index;
  }
}

// Follows the pending instructions as far as they go without reading.
static void settle(machine *m, const char *place) {
  m->waiting_count = 0;
  while (m->pending_count > 0) {
    const int32_t index = m->pending[--m->pending_count];
    if ((size_t)index == m->regex->program.count) {
      continue;
    }
    const tv_regex_instruction *step = &m->regex->program.items[index];
    if (step->code == TV_REGEX_CHARACTER) {
      m->waiting[m->waiting_count++] = index;
    }
    if (step->code == TV_REGEX_FORK || step->code == TV_REGEX_JUMP) {
      reach(m, index + step->first, place);
    }
    if (step->code == TV_REGEX_FORK || (step->code == TV_REGEX_ASSERT && holds(m, step->first, place))) {
      reach(m, index + 1, place);
    }
  }
}

static bool in_ranges(const tv_regex *regex, const tv_regex_instruction *step, int32_t point) {
  for (int32_t index = step->first; index < step->first + step->count; index++) {
    if (point >= regex->ranges.items[index].low && point <= regex->ranges.items[index].high) {
      return true;
    }
  }
  return false;
}

static bool takes(const tv_regex *regex, const tv_regex_instruction *step, int32_t point) {
  const bool listed = in_ranges(regex, step, point) ||
                      (step->ignores_case && (in_ranges(regex, step, tv_unicode_lower(point)) ||
                                              in_ranges(regex, step, tv_unicode_upper(point))));
  return listed != step->negated;
}

size_t tv_regex_scratch_bytes(const tv_regex *regex) {
  return (regex->program.count + 1) * (sizeof(const char *) + 2 * sizeof(int32_t));
}

const char *tv_regex_match(const tv_regex *regex, const char *begin, const char *start, const char *end,
                           void *scratch, tv_pace *pace) {
  const size_t states = regex->program.count + 1;
  machine m = {.regex = regex, .begin = begin, .end = end, .visits = (const char **)scratch};
  m.pending = (int32_t *)(m.visits + states);
  m.waiting = m.pending + states;
  memset(scratch, 0, states * sizeof *m.visits);
  const char *place = start;
  reach(&m, 0, place);
  settle(&m, place);
  const int64_t step_cost = (int64_t)(states + regex->ranges.count);
  while (!tv_pace_stops(pace, step_cost) && m.waiting_count > 0 && place < end) {
    const int32_t point = tv_utf8_read(&place, end);
    for (int32_t index = 0; index < m.waiting_count; index++) {
      if (takes(regex, &regex->program.items[m.waiting[index]], point)) {
        reach(&m, m.waiting[index] + 1, place);
      }
    }
    settle(&m, place);
  }
  return m.visits[regex->program.count];
}
