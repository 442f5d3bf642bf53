// Runs of indices, and cutting them into parts.
#pragma once

#include "base/checked.h"

// The indices from `first` up to, but not including, `end`.
typedef struct tv_span {
  int64_t first;
  int64_t end;
} tv_span;

static inline int64_t tv_span_length(tv_span span) {
  return span.end - span.first;
}

// Part `index` of `count` things cut into `parts` nearly equal parts, at multiples of `unit`.
static inline tv_span tv_span_part(int64_t count, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = tv_divide_up(count, unit);
  const int64_t end = units * (index + 1) / parts * unit;
  return (tv_span){units * index / parts * unit, tv_min(end, count)};
}
