#pragma once

#include "tensor/constant.h"

struct tv_graph;

typedef enum tv_attribute_type {
  TV_ATTRIBUTE_INT = 1,
  TV_ATTRIBUTE_FLOAT,
  TV_ATTRIBUTE_STRING,
  TV_ATTRIBUTE_TENSOR,  // Sparse tensors are read as dense ones.
  TV_ATTRIBUTE_GRAPH,
  TV_ATTRIBUTE_TYPE,
  TV_ATTRIBUTE_INTS,
  TV_ATTRIBUTE_FLOATS,
  TV_ATTRIBUTE_STRINGS,
} tv_attribute_type;

typedef struct tv_attribute {
  const char *name;
  tv_attribute_type type;
  int64_t count;  // Of a list's items, or of a string's bytes.
  union {
    int64_t integer;
    float number;
    const char *text;  // Terminated.
    tv_constant *tensor;
    struct tv_graph *graph;
    const struct tv_type *value_type;
    const int64_t *integers;
    const float *numbers;
    const tv_string *const *strings;
  };
} tv_attribute;

// "a list of integers"
const char *tv_attribute_type_name(tv_attribute_type type);

typedef struct tv_ints {
  const int64_t *items;
  int64_t count;
} tv_ints;

typedef struct tv_floats {
  const float *items;
  int64_t count;
} tv_floats;
