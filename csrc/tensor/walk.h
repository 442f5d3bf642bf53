// The one strided loop. It walks several tensors together, row by row, after broadcasting them to the first,
// ordering the axes by the first one's strides and merging those that are contiguous in all. Dense tensors
// thus come as one long row, whatever their layout.
#pragma once

#include "tensor/tensor.h"

#define TV_WALK_MAX_OPERANDS 6

typedef struct tv_walk {
  int operand_count;
  int rank;  // At least 1. The last axis is the row.
  int64_t count;
  int64_t dims[TV_MAX_RANK];
  int64_t strides[TV_WALK_MAX_OPERANDS][TV_MAX_RANK];  // In elements.
  int64_t element_size[TV_WALK_MAX_OPERANDS];
} tv_walk;

// Reads no data, so a kernel can do it once, in `resize`.
void tv_walk_init(tv_walk *walk, const tv_tensor *const *operands, int operand_count);

// Gets `count` elements of each operand, starting at data[i] and strides[i] elements apart.
typedef void (*tv_walk_row)(void *context, int64_t count, void *const *data, const int64_t *strides);

// Covers the elements [begin, end) of the walk's own order.
void tv_walk_range(const tv_walk *walk, void *const *data, int64_t begin, int64_t end, tv_walk_row row,
                   void *context);
// Covers all, in parallel. `cost` is per element, as for tv_parallel_range.
void tv_walk_run(const tv_walk *walk, void *const *data, tv_team *team, int64_t cost, tv_walk_row row,
                 void *context);

// For callers to whom a call per row costs too much: several consecutive rows at once.
typedef struct tv_walk_block {
  int64_t rows;
  int64_t count;  // In each row.
  void *data[TV_WALK_MAX_OPERANDS];
  int64_t row_strides[TV_WALK_MAX_OPERANDS];
  int64_t strides[TV_WALK_MAX_OPERANDS];
} tv_walk_block;

typedef void (*tv_walk_visit)(void *context, const tv_walk_block *block);

void tv_walk_range_blocks(const tv_walk *walk, void *const *data, int64_t begin, int64_t end,
                          tv_walk_visit visit, void *context);
void tv_walk_run_blocks(const tv_walk *walk, void *const *data, tv_team *team, int64_t cost,
                        tv_walk_visit visit, void *context);
