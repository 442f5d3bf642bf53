// A parsed pattern; pattern.h has the syntax.
#pragma once

#include "base/region.h"
#include "base/status.h"

#define TV_TERM_PARTS 8

typedef enum tv_term_kind {
  TV_TERM_ANYTHING,
  TV_TERM_VALUE,
  TV_TERM_CONSTANT,
  TV_TERM_NUMBER,
  TV_TERM_NODE,    // `parts` are its inputs.
  TV_TERM_CHOICE,  // Of one of the `parts`.
} tv_term_kind;

typedef struct tv_term {
  tv_term_kind kind;
  const char *name;  // Or NULL.
  const char *op;
  bool shared;
  bool commutes;
  double number;
  int part_count;
  const struct tv_term *parts[TV_TERM_PARTS];
} tv_term;

TV_MUST_USE tv_status tv_term_parse(const char *pattern, tv_region *region, const tv_term **out_term);
