// Attention on tensors, for every operator that is a form of it. The scores are never stored, so memory grows
// only linearly with the lengths.
#pragma once

#include "backend/kernel.h"
#include "tensor/attention.h"

// For a window that does not end.
#define TV_NO_WINDOW (TV_MAX_ELEMENTS * 4)

typedef struct tv_score_mask {
  const tv_tensor *tensor;  // broadcasts to the scores, (..., heads, queries, keys)
  tv_mask_kind kind;
  float fill;
} tv_score_mask;

// How the queries of one batch entry stand among its keys.
typedef struct tv_key_extent {
  int64_t position;  // of the first query; at most TV_MAX_ELEMENTS either way
  int64_t count;     // of the keys that are not padding; may be outside the keys' length
} tv_key_extent;

// What can be stored of the scores: the numbers are ONNX's `qk_matmul_output_mode`.
typedef enum tv_score_stage {
  TV_SCORES_RAW,
  TV_SCORES_CAPPED,
  TV_SCORES_MASKED,
  TV_SCORES_WEIGHTS
} tv_score_stage;

typedef struct tv_attention_options {
  double scale;
  float softcap;         // 0 for none
  int64_t left_window;   // a query sees this many keys before its own position,
  int64_t right_window;  // and this many after it: 0 is causal
  tv_attention_guard guard;
  // As in ONNX's Attention: a bool mask or a window adds -inf to a score, which leaves a NaN there, and does
  // not replace it.
  bool hides_by_adding;
} tv_attention_options;

// From a node's scale, soft cap and windows, as ONNX's Attention names them.
tv_attention_options tv_attention_read_options(const tv_node *node, int64_t depth);

typedef struct tv_attention {
  // Each is (..., heads, length, depth) with a dense depth, and broadcasts to the output's leading axes.
  // Consecutive heads of queries share a head of keys, or of values, where those have fewer.
  const tv_tensor *query;
  const tv_tensor *key;
  const tv_tensor *value;
  const tv_tensor *output;
  tv_attention_options options;
  int mask_count;
  tv_score_mask masks[TV_ATTENTION_MAX_MASKS];
  tv_key_extent extent;
  const tv_key_extent *extents;  // optional: one for each batch entry, in place of `extent`
  const float *sinks;            // optional: for each head, the score of one more key whose value is zero
  const tv_tensor *scores;       // optional, dense, and only if plain
  tv_score_stage score_stage;
  bool may_pair;          // bfloat16 may be multiplied natively, which rounds the weights to it too
  bool may_round;         // the products may be of integers, as cpu/micro/attention_integers.h describes
  bool is_plain;          // for tv_attend_plain, which takes operands of any type
  size_t scratch_offset;  // as tv_attend_resize gave it
} tv_attention;

// Whether this processor has kernels for `may_round`, which must be false otherwise.
bool tv_attention_has_integers(void);
// Why so many queries take the floats all the same, whatever the keys, or NULL.
const char *tv_attention_queries_obstacle(int64_t queries);

// Sets the step's worker scratch and its count of operations, from the shapes of the four operands. Adds to
// the team's scratch, and returns where its own part starts.
size_t tv_attend_resize(tv_resize *resize, const tv_attention *attention);
// Asks for a copy of an input unless its last axis is dense.
void tv_resize_ask_dense_rows(tv_resize *resize, int input);
// Asks for a copy of a mask where attention would read that faster.
void tv_resize_accept_mask(tv_resize *resize, int input, bool plain);
// Puts the heads of each query side by side in the first output, where the projection that follows wants
// them.
void tv_resize_interleave_heads(const tv_resize *resize);

// Tiled, for operands of float32, float16 or bfloat16, each in its own type. The last axis of a mask is dense
// or broadcast.
void tv_attend(const tv_call *call, const tv_attention *attention);
// Straight from the definition, in float64.
void tv_attend_plain(const tv_call *call, const tv_attention *attention);

// Where one head of one batch entry starts in an operand or a mask, in elements. `head` counts through all
// the output's leading axes.
int64_t tv_attention_offset(const tv_attention *attention, const tv_tensor *tensor, int64_t head);
tv_key_extent tv_attention_extent(const tv_attention *attention, int64_t head);
// The keys before this one have left every query's window. Like padding, they and their values do not count.
int64_t tv_attention_first_key(const tv_attention *attention, tv_key_extent extent);

// (batch, length, heads * depth) seen as (batch, heads, length, depth). Rank 4 is returned as it is.
tv_tensor tv_heads_view(const tv_tensor *tensor, int64_t heads);
// Copies a cache to the start of a longer one, unless it lies there already, as in a stateful run.
void tv_cache_carry(const tv_tensor *past, const tv_tensor *present, tv_team *team);
