// The encoding in which the nodes that read a constant want it, by their rules for weights and their
// precision.
#pragma once

#include "graph/graph.h"

// How some uses want a constant stored.
typedef struct tv_wish {
  enum { TV_INDIFFERENT, TV_AS_IT_IS, TV_NARROW } kind;
  tv_dtype dtype;
  int64_t block;
  uint32_t axes;  // A bit for each of the neighbouring axes along which blocks run.
  bool coarsens;  // Whether it also takes weights that are in integers already.
} tv_wish;

bool tv_wishes_are_equal(tv_wish a, tv_wish b);

// `weights` describes the constant, which has two axes or more.
tv_wish tv_wish_of_use(const tv_use *use, const tv_tensor *weights);
// What all the uses can share.
tv_wish tv_wish_of_value(const tv_value *value, const tv_tensor *weights);
