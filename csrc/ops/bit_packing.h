#pragma once

#include "graph/graph.h"

// Each `size` codes are the digits of one number in base `radix`, which is stored in `bits` bits.
typedef struct tv_code_groups {
  int64_t radix;
  int64_t size;
  int bits;
} tv_code_groups;

// Reads the attributes of a Pack or an Unpack.
TV_MUST_USE tv_status tv_code_groups_read(const tv_node *node, tv_code_groups *out_groups);
