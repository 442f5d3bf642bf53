// Small tools for kernels that move elements without reading them.
#pragma once

#include <string.h>

#include "cpu/common/family.h"
#include "cpu/common/paced.h"
#include "ops/movement.h"

// Setting up a tv_tensor_copy, in simple operations.
#define TV_COPY_COST 64

// Room for one element of any dtype. All zero bytes are 0, false or the empty string.
typedef struct tv_any_element {
  double words[2];
} tv_any_element;

// memcpy, without the call where the block is one common element.
static inline void tv_move_block(void *target, const void *source, size_t bytes) {
  if (bytes == sizeof(uint32_t)) {
    memcpy(target, source, sizeof(uint32_t));
  } else if (bytes == sizeof(uint64_t)) {
    memcpy(target, source, sizeof(uint64_t));
  } else if (bytes == sizeof(uint16_t)) {
    memcpy(target, source, sizeof(uint16_t));
  } else if (bytes == sizeof(uint8_t)) {
    memcpy(target, source, sizeof(uint8_t));
  } else {
    memcpy(target, source, bytes);
  }
}

// The same for a block of any size. Short blocks are the caller's to count.
static inline void tv_move_any_block(tv_pace *pace, void *target, const void *source, size_t bytes) {
  if (bytes > TV_PACE_COST) {
    tv_paced_copy(pace, target, source, bytes);
  } else {
    tv_move_block(target, source, bytes);
  }
}

// The same for any number of blocks. Tells whether to go on.
static inline bool tv_paced_move(tv_pace *pace, void *target, const void *source, size_t bytes) {
  tv_move_any_block(pace, target, source, bytes);
  return !tv_pace_stops(pace, (int64_t)bytes);
}

// A view of `count` positions of an axis, from `first` on.
static inline tv_tensor tv_narrowed(const tv_tensor *tensor, int axis, int64_t first, int64_t count) {
  tv_tensor view = *tensor;
  view.storage = NULL;
  view.dims[axis] = count;
  if (tv_tensor_count(&view) > 0) {
    view.data = (char *)view.data + first * view.strides[axis] * (int64_t)tv_dtype_size(view.dtype);
  }
  return view;
}

// Sets every element to the given one, or to zero if that is NULL.
static inline void tv_fill_with(const tv_tensor *target, const void *element, tv_team *team) {
  static const tv_any_element zero;
  tv_tensor source = *target;
  source.data = (void *)(element ? element : &zero);
  memset(source.strides, 0, sizeof source.strides);
  tv_tensor_copy(&source, target, team);
}

// Asks for an input in row-major order after all, from a kernel that declares it as strided.
static inline void tv_resize_ask_row_major(tv_resize *resize, int input) {
  if (!tv_tensor_is_dense(resize->inputs[input])) {
    tv_tensor_set_order(resize->inputs[input], tv_order_row_major());
  }
}
