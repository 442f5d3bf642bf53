// The ways in which attention's scores are masked and its weights guarded.
#pragma once

// A causal mask, a padding mask and a bias of positions.
#define TV_ATTENTION_MAX_MASKS 3

typedef enum tv_mask_kind {
  TV_MASK_ADD,   // score + mask
  TV_MASK_KEEP,  // mask ? score : fill
  TV_MASK_DROP,  // mask ? fill : score
  TV_MASK_KIND_COUNT,
} tv_mask_kind;

// Which rows of weights become zeros instead of NaNs.
typedef enum tv_attention_guard {
  TV_GUARD_NONE,
  TV_GUARD_EMPTY_ROWS,  // those whose scores are all -inf
  TV_GUARD_ALL,         // those with a NaN or +inf among their scores, too
} tv_attention_guard;
