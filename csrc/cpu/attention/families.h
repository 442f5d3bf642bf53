// This folder has attention, and the operators that work on a transformer's heads beside it. Start with
// attend.h, on which every form of softmax attention stands, and then attention.c, which is the operator
// itself.
#pragma once

// clang-format off
#define TV_ATTENTION_FAMILIES(X) \
  X(attention) \
  X(causal_conv) \
  X(group_query) \
  X(linear_attention) \
  X(paged) \
  X(rotary)
// clang-format on
