// Regular expressions in RE2's syntax, without Unicode's named classes (\p).
//
// A pattern becomes a program for a machine that follows all alternatives at once (Thompson's), so matching
// takes time in proportion to the text times the program, whatever the pattern.
#pragma once

#include <stdint.h>

#include "base/array.h"
#include "base/threads.h"

typedef enum tv_regex_code {
  TV_REGEX_CHARACTER,  // Takes one code point of the `count` ranges from `first` on.
  TV_REGEX_FORK,       // Goes on both at the next instruction and `first` further.
  TV_REGEX_JUMP,       // Goes on `first` further.
  TV_REGEX_ASSERT,  // Goes on if the place is of the kind `first`: one of "AzbB" as escaped, or of "^$" for
                    // lines.
} tv_regex_code;

typedef struct tv_regex_instruction {
  tv_regex_code code;
  int32_t first;
  int32_t count;
  bool negated;
  bool ignores_case;
} tv_regex_instruction;

typedef struct tv_regex_range {
  int32_t low;
  int32_t high;
} tv_regex_range;

// To run off the end of the program is to match.
typedef struct tv_regex {
  TV_ARRAY(tv_regex_instruction) program;
  TV_ARRAY(tv_regex_range) ranges;
} tv_regex;

TV_MUST_USE tv_status tv_regex_compile(const char *pattern, size_t length, tv_region *region,
                                       tv_regex *out_regex);

size_t tv_regex_scratch_bytes(const tv_regex *regex);
// The end of the longest match that starts at `start`, within the text from `begin` to `end`; NULL if there
// is none. If the pace stops, the answer means nothing.
const char *tv_regex_match(const tv_regex *regex, const char *begin, const char *start, const char *end,
                           void *scratch, tv_pace *pace);
