// A parsed pattern; pattern.h has the syntax.
#pragma once

#include "base/region.h"
#include "base/status.h"

#define TV_CLAUSE_PARTS 8

typedef enum tv_clause_kind {
  TV_CLAUSE_ANYTHING,
  TV_CLAUSE_VALUE,
  TV_CLAUSE_CONSTANT,
  TV_CLAUSE_NUMBER,
  TV_CLAUSE_NODE,    // `parts` are its inputs.
  TV_CLAUSE_CHOICE,  // Of one of the `parts`.
} tv_clause_kind;

typedef struct tv_clause {
  tv_clause_kind kind;
  const char *name;  // Or NULL.
  const char *op;
  bool shared;
  bool commutes;
  double number;
  int part_count;
  const struct tv_clause *parts[TV_CLAUSE_PARTS];
} tv_clause;

TV_MUST_USE tv_status tv_clause_parse(const char *pattern, tv_region *region, const tv_clause **out_clause);
