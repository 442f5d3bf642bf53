// What is known of a value before it is computed.
#pragma once

#include "infershape/shape.h"

typedef struct tv_type {
  tv_kind kind;  // Never TV_NOTHING: see `optional`.
  bool optional;
  tv_dtype dtype;      // Of a tensor, of a sequence's tensors, or of a map's values.
  tv_dtype key_dtype;  // Set for a map, and for a sequence of maps.
  tv_axis_labels format;
  tv_shape shape;  // Of a tensor, or what a sequence's tensors have in common.
} tv_type;

// Inference follows the elements of integer and bool tensors up to this many: enough for a list of pads.
#define TV_MAX_TRACKED ((int64_t)2 * TV_MAX_RANK)

typedef struct tv_fact {
  tv_type type;
  const tv_tensor *data;   // The contents, with any strides, if they are known and in memory.
  const tv_dim *elements;  // Otherwise perhaps symbolic contents, row-major; some may be unknown.
} tv_fact;

// Describes a value at run time. The fact borrows the tensor, and has data if that has.
void tv_fact_from_tensor(tv_fact *fact, const tv_tensor *tensor);
// The number of elements if the shape is static, or else -1.
int64_t tv_fact_count(const tv_fact *fact);
// An element of an integer or bool tensor, from its data or its symbolic contents; unknown if neither tells.
tv_dim tv_fact_element(const tv_fact *fact, int64_t index);
// "float32 (batch, 3)", "sequence of int64"
tv_phrase tv_type_phrase(const tv_type *type);
