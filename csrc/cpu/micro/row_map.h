// Addressing that serves a matrix and a box of pixels alike.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Where the rows of a matrix start, in elements from its base: at offsets[i], or without offsets at i *
// stride.
typedef struct tv_row_map {
  int64_t stride;
  const int64_t *offsets;
} tv_row_map;

static inline int64_t tv_row_map_at(tv_row_map map, int64_t row) {
  return map.offsets != NULL ? map.offsets[row] : row * map.stride;
}

// A stride for rows of so many floats. An odd number of cache lines spreads the rows over a cache's sets.
static inline int64_t tv_spread_stride(int64_t floats) {
  const int64_t line_floats = 16;
  return ((floats + line_floats - 1) / line_floats | 1) * line_floats;
}
