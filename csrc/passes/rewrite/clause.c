// Recursive descent. Optional nodes and products of three become choices here, so the matcher knows neither.
#include "passes/rewrite/clause.h"

#include <string.h>

#include "base/memory.h"
#include "base/text.h"

#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"

typedef struct parser {
  const char *next;
  tv_region *region;
  bool malformed;
  bool out_of_memory;
  tv_clause spare;  // Stands in for new clauses once memory has run out.
} parser;

static tv_clause *parse_choice(parser *state);

static tv_clause *new_clause(parser *state, tv_clause clause) {
  tv_clause *made = tv_region_copy(state->region, &clause, 1, sizeof clause);
  state->out_of_memory |= made == NULL;
  return made != NULL ? made : &state->spare;
}

static void add_part(parser *state, tv_clause *clause, const tv_clause *part) {
  if (clause->part_count < TV_CLAUSE_PARTS) {
    clause->parts[clause->part_count++] = part;
  } else {
    state->malformed = true;
  }
}

static bool is_next(parser *state, const char *characters) {
  state->next += strspn(state->next, " ");
  return *state->next != '\0' && strchr(characters, *state->next) != NULL;
}

static bool take(parser *state, const char *characters) {
  const bool found = is_next(state, characters);
  state->next += found;
  return found;
}

static const char *parse_word(parser *state) {
  const size_t length = strspn(state->next, LOWER UPPER DIGITS "_");
  const char *word = tv_region_text(state->region, state->next, length);
  state->next += length;
  state->malformed |= length == 0;
  state->out_of_memory |= word == NULL;
  return word != NULL ? word : "";
}

static double parse_number(parser *state) {
  char *end = NULL;
  const double number = tv_read_number(state->next, &end);
  state->next = end;
  return number;
}

static bool commutes(const char *op) {
  static const char *const OPS[] = {"Add", "Mul", "Min", "Max", "And", "Or", "Equal"};
  for (size_t index = 0; index < TV_COUNT_OF(OPS); index++) {
    if (strcmp(op, OPS[index]) == 0) {
      return true;
    }
  }
  return false;
}

static tv_clause *associate(parser *state, const tv_clause *triple) {
  tv_clause choice = {.kind = TV_CLAUSE_CHOICE};
  for (int outside = 0; outside < 3; outside++) {
    tv_clause pair = *triple;
    pair.part_count = 2;
    pair.parts[0] = triple->parts[outside == 0 ? 1 : 0];
    pair.parts[1] = triple->parts[outside == 2 ? 1 : 2];
    pair.parts[0] = new_clause(state, pair);
    pair.parts[1] = triple->parts[outside];
    add_part(state, &choice, new_clause(state, pair));
  }
  return new_clause(state, choice);
}

static tv_clause *parse_node(parser *state) {
  tv_clause node = {.kind = TV_CLAUSE_NODE, .shared = take(state, "~")};
  node.op = parse_word(state);
  const bool optional = take(state, "?");
  if (take(state, "(")) {
    do {
      add_part(state, &node, parse_choice(state));
    } while (take(state, ","));
    state->malformed |= !take(state, ")");
  }
  node.commutes = node.part_count >= 2 && commutes(node.op);
  tv_clause *clause =
      node.commutes && node.part_count == 3 ? associate(state, &node) : new_clause(state, node);
  if (!optional) {
    return clause;
  }
  state->malformed |= node.part_count == 0;
  return new_clause(state,
                    (tv_clause){.kind = TV_CLAUSE_CHOICE, .part_count = 2, .parts = {clause, node.parts[0]}});
}

static tv_clause *parse_item(parser *state) {
  if (take(state, "(")) {
    tv_clause *inner = parse_choice(state);
    state->malformed |= !take(state, ")");
    return inner;
  }
  if (is_next(state, "~" UPPER)) {
    return parse_node(state);
  }
  if (is_next(state, "-" DIGITS)) {
    return new_clause(state, (tv_clause){.kind = TV_CLAUSE_NUMBER, .number = parse_number(state)});
  }
  if (take(state, "_")) {
    return new_clause(state, (tv_clause){.kind = TV_CLAUSE_ANYTHING});
  }
  tv_clause clause = {.kind = take(state, "#") ? TV_CLAUSE_CONSTANT : TV_CLAUSE_VALUE};
  clause.name = parse_word(state);
  if (take(state, "=")) {
    clause.kind = TV_CLAUSE_CHOICE;
    add_part(state, &clause, parse_item(state));
  }
  return new_clause(state, clause);
}

static tv_clause *parse_choice(parser *state) {
  tv_clause *first = parse_item(state);
  if (!is_next(state, "|")) {
    return first;
  }
  tv_clause choice = {.kind = TV_CLAUSE_CHOICE, .part_count = 1, .parts = {first}};
  while (take(state, "|")) {
    add_part(state, &choice, parse_item(state));
  }
  return new_clause(state, choice);
}

tv_status tv_clause_parse(const char *pattern, tv_region *region, const tv_clause **out_clause) {
  parser state = {.next = pattern, .region = region};
  *out_clause = parse_choice(&state);
  if (state.out_of_memory) {
    return tv_out_of_memory();
  }
  if (state.malformed || *state.next != '\0') {
    return tv_fail(TV_UNSUPPORTED, "the pattern '%s' is malformed near '%s'", pattern, state.next);
  }
  return TV_OK;
}
