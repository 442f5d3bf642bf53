// What the kernels of the windowed pools share.
#pragma once

#include "cpu/common/family.h"
#include "ops/window.h"

typedef enum tv_pool_kind { TV_POOL_MAX, TV_POOL_AVERAGE, TV_POOL_NORM } tv_pool_kind;

typedef struct tv_pooling {
  tv_pool_kind kind;
  bool counts_pads;
  tv_window window;
} tv_pooling;

// Whether pool.c takes the node. Otherwise pool_plain.c does.
bool tv_pooling_is_tuned(const tv_node *node);

// Also sets the step's count of operations.
TV_MUST_USE tv_status tv_pooling_describe(tv_resize *resize, tv_pooling *out_pooling);

// What an average divides by, on one axis. Where ceil_mode takes a window past the padding, that part never
// counts.
int64_t tv_pooling_divisor(const tv_pooling *pooling, int axis, int64_t output);
