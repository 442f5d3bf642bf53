// A language model whose next token is plain to see: it is the sum of all so far, modulo the vocabulary.
#pragma once

#include "api/support.h"

enum { VOCABULARY = 7 };

#define TOKENS(...) {(const int32_t[]){__VA_ARGS__}, COUNT_OF(int32_t, __VA_ARGS__)}
// The reply has exactly these new tokens.
#define SAYS(reply, ...) CHECK(says((reply), (tolva_tokens)TOKENS(__VA_ARGS__)))

static inline bool says(const tolva_reply *reply, tolva_tokens expected) {
  const tolva_tokens actual = tolva_reply_tokens(reply);
  return actual.count == expected.count &&
         memcmp(actual.ids, expected.ids, actual.count * sizeof(int32_t)) == 0;
}

// A token is an angle, and a logit is the cosine of the way from their sum to its own token. If the model is
// `turned`, its input `turn` joins that sum.
static inline message language_model_file(bool turned) {
  float angles[VOCABULARY];
  for (int token = 0; token < VOCABULARY; token++) {
    angles[token] = (float)(2 * M_PI * token / VOCABULARY);
  }
  message graph = {0};
  add_input(&graph, "input_ids", tensor_type(TOLVA_INT64, "batch count"));
  add_input(&graph, "past_key_values.0.key", tensor_type(TOLVA_FLOAT32, "batch length 1"));
  add_weights(&graph, "column", "7 1", angles);
  add_weights(&graph, "row", "7", angles);
  add_weights(&graph, "one", "1", (const float[]){1});
  add_node(&graph, "axes", "Cast", "one", "to", TOLVA_INT64);
  add_node(&graph, "new", "Gather", "column input_ids", NULL, 0);
  add_node(&graph, "present.0.key", "Concat", "past_key_values.0.key new", "axis", 1);
  add_node(&graph, "sum", "ReduceSum", "present.0.key axes", NULL, 0);
  if (turned) {
    add_input(&graph, "turn", tensor_type(TOLVA_FLOAT32, "batch 1 1"));
    add_node(&graph, "turned", "Add", "sum turn", NULL, 0);
  }
  add_node(&graph, "way", "Sub", turned ? "turned row" : "sum row", NULL, 0);
  add_node(&graph, "logits", "Cos", "way", NULL, 0);
  add_output(&graph, "logits");
  add_output(&graph, "present.0.key");
  return model_of(graph);
}
