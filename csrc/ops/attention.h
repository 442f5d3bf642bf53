// The ports of the attention operators, and the shape rules that they share.
#pragma once

#include "graph/infer.h"

// ONNX's Attention. The other forms start with the same three inputs and three outputs.
enum {
  TV_ATTENTION_QUERY,
  TV_ATTENTION_KEY,
  TV_ATTENTION_VALUE,
  TV_ATTENTION_MASK,  // FusedAttention's masks start here
  TV_ATTENTION_PAST_KEY,
  TV_ATTENTION_PAST_VALUE,
  TV_ATTENTION_LENGTHS,
};
enum { TV_ATTENTION_Y, TV_ATTENTION_PRESENT_KEY, TV_ATTENTION_PRESENT_VALUE, TV_ATTENTION_SCORES };

// ONNX's Attention, but its keys need not have the type of its queries. No file can name it.
extern const tv_op tv_attention_on_narrow_cache;

// The sizes of (batch, heads, length, depth).
typedef struct tv_heads_shape {
  tv_dim batch;
  tv_dim heads;
  tv_dim length;
  tv_dim depth;
} tv_heads_shape;

// Reads an input that is (batch, heads, length, depth), or (batch, length, heads * depth) with the number of
// heads in that attribute.
TV_MUST_USE tv_status tv_infer_heads(const tv_infer *infer, int input, const char *attribute,
                                     tv_heads_shape *out_shape);
// Refuses an input, if present, that certainly has another shape.
TV_MUST_USE tv_status tv_infer_check_shape(const tv_infer *infer, int input, const tv_shape *expected);
// Refuses an input, if present, whose axes certainly do not broadcast to these. The last `spared` ones may.
TV_MUST_USE tv_status tv_infer_check_broadcast(const tv_infer *infer, int input, const tv_shape *target,
                                               int spared);
// Refuses a count of heads that is not a multiple of `shared`, which must be positive.
TV_MUST_USE tv_status tv_check_head_groups(tv_dim heads, tv_dim shared);
// Does nothing if the node lists fewer outputs.
void tv_infer_set_output(tv_infer *infer, int output, const tv_shape *shape);
