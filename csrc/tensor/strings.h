// Reading the elements of string tensors, among which NULL is the empty string.
#pragma once

#include <string.h>

#include "tensor/dtype.h"

static inline size_t tv_string_length(const tv_string *string) {
  return string ? string->length : 0;
}

static inline const char *tv_string_bytes(const tv_string *string) {
  return string ? string->bytes : "";
}

// By bytes, which for UTF-8 is by code points.
static inline int tv_string_compare(const tv_string *a, const tv_string *b) {
  const size_t a_length = tv_string_length(a);
  const size_t b_length = tv_string_length(b);
  const int order = memcmp(tv_string_bytes(a), tv_string_bytes(b), a_length < b_length ? a_length : b_length);
  return order != 0 ? order : (a_length > b_length) - (a_length < b_length);
}
