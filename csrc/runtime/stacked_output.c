#include "runtime/stacked_output.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"

// A stack of unknown length starts with about this much room, and then doubles.
#define FIRST_BYTES 65536

tv_tensor tv_tensor_slice_at(const tv_tensor *tensor, int axis, int64_t index) {
  tv_tensor slice = *tensor;
  slice.storage = NULL;
  if (tv_tensor_count(tensor) > 0) {
    slice.data = (char *)tensor->data + index * tensor->strides[axis] * (int64_t)tv_dtype_size(tensor->dtype);
  }
  for (slice.rank--; axis < slice.rank; axis++) {
    slice.dims[axis] = slice.dims[axis + 1];
    slice.strides[axis] = slice.strides[axis + 1];
  }
  return slice;
}

static tv_status reallocate(tv_stack *stack, const tv_tensor *row, int64_t capacity,
                            tv_allocator *allocator) {
  int64_t dims[TV_MAX_RANK + 1] = {tv_min(capacity, stack->limit)};
  memcpy(dims + 1, row->dims, (size_t)row->rank * sizeof dims[0]);
  tv_tensor larger;
  TV_TRY(tv_tensor_init(&larger, row->dtype, row->rank + 1, dims));
  TV_TRY(tv_tensor_allocate(&larger, allocator));
  if (stack->count > 0) {
    memcpy(larger.data, stack->rows.data, tv_tensor_bytes(&stack->rows));
  }
  tv_tensor_release(&stack->rows);
  stack->rows = larger;
  return TV_OK;
}

tv_status tv_stack_shape(tv_stack *stack, const tv_tensor *row, tv_allocator *allocator) {
  if (stack->rows.storage) {
    return TV_OK;
  }
  int64_t capacity = stack->exact ? stack->limit : FIRST_BYTES / ((int64_t)tv_tensor_bytes(row) + 1) + 1;
  return reallocate(stack, row, capacity, allocator);
}

tv_status tv_stack_extend(tv_stack *stack, const tv_tensor *row, tv_allocator *allocator,
                          tv_tensor *out_place) {
  TV_TRY(tv_stack_shape(stack, row, allocator));
  const tv_tensor *rows = &stack->rows;
  if (row->rank != rows->rank - 1 ||
      memcmp(row->dims, rows->dims + 1, (size_t)row->rank * sizeof(int64_t)) != 0) {
    return tv_fail(TV_SHAPE_ERROR,
                   "a scan output must keep its shape, but it was %s and in pass %" PRId64 " is %s",
                   tv_ints_phrase(rows->dims + 1, rows->rank - 1).text, stack->count,
                   tv_ints_phrase(row->dims, row->rank).text);
  }
  if (stack->count == rows->dims[0]) {
    TV_TRY(reallocate(stack, row, 2 * stack->count, allocator));
  }
  *out_place = tv_tensor_slice_at(rows, 0, stack->count++);
  return TV_OK;
}

tv_status tv_stack_push(tv_stack *stack, const tv_tensor *row, const tv_call *call) {
  tv_tensor place;
  TV_TRY(tv_stack_extend(stack, row, call->allocator, &place));
  tv_tensor_copy(row, &place, call->team);
  return tv_call_adopt_strings(call, &place);
}

tv_tensor tv_stack_view(const tv_stack *stack, int axis, bool reversed) {
  tv_tensor view = stack->rows;
  int64_t stride = view.strides[0];
  if (reversed && stack->count > 0) {
    view.data = tv_tensor_slice_at(&view, 0, stack->count - 1).data;
    stride = -stride;
  }
  for (int before = 0; before < axis; before++) {
    view.dims[before] = view.dims[before + 1];
    view.strides[before] = view.strides[before + 1];
  }
  view.dims[axis] = stack->count;
  view.strides[axis] = stride;
  return view;
}
