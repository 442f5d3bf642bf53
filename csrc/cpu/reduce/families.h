// This folder has the operators that work along axes: reductions, softmax, normalisations, running sums,
// rankings and losses. Start with reduce.c. Most of them see their input as three axes, through
// cpu/common/slab.h.
#pragma once

// clang-format off
#define TV_REDUCE_FAMILIES(X) \
  X(argmax) \
  X(channel_norm) \
  X(cumulative) \
  X(layer_norm) \
  X(local_norm) \
  X(loss) \
  X(reduce) \
  X(reduce_plain) \
  X(softmax) \
  X(top_k)
// clang-format on
