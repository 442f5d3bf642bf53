// Integer arithmetic on sizes. Whatever comes from a model goes through the checked forms first.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// These return false on overflow.
static inline bool tv_checked_add(int64_t a, int64_t b, int64_t *out) {
  return !__builtin_add_overflow(a, b, out);
}

static inline bool tv_checked_multiply(int64_t a, int64_t b, int64_t *out) {
  return !__builtin_mul_overflow(a, b, out);
}

static inline int64_t tv_min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

static inline int64_t tv_max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

static inline int64_t tv_clamp(int64_t value, int64_t low, int64_t high) {
  return tv_min(tv_max(value, low), high);
}

// For a >= 0 and b > 0.
static inline int64_t tv_divide_up(int64_t a, int64_t b) {
  return a / b + (a % b != 0);
}

static inline int64_t tv_round_up(int64_t a, int64_t multiple) {
  return tv_divide_up(a, multiple) * multiple;
}
