// Collects tensors of one shape along a new first axis, for a loop that may not know how many will come.
#pragma once

#include "backend/kernel.h"

// Zero-initialise it and set `limit`. Release `rows` afterwards.
typedef struct tv_stack {
  tv_tensor rows;  // Dense; its first size is the capacity.
  int64_t count;
  int64_t limit;  // No more rows than this come.
  bool exact;     // So many are to be made room for at once.
} tv_stack;

// Gives the stack its shape if it has none yet.
TV_MUST_USE tv_status tv_stack_shape(tv_stack *stack, const tv_tensor *row, tv_allocator *allocator);
// Adds a row of that description, and gives its borrowed memory to write into.
TV_MUST_USE tv_status tv_stack_extend(tv_stack *stack, const tv_tensor *row, tv_allocator *allocator,
                                      tv_tensor *out_place);
// Adds a copy of the row. Strings go to the call's region.
TV_MUST_USE tv_status tv_stack_push(tv_stack *stack, const tv_tensor *row, const tv_call *call);
// The rows so far, in the stack's own storage, with their axis at `axis` and, if `reversed`, the last first.
tv_tensor tv_stack_view(const tv_stack *stack, int axis, bool reversed);

// The slice at `index` of that axis, borrowed.
tv_tensor tv_tensor_slice_at(const tv_tensor *tensor, int axis, int64_t index);
