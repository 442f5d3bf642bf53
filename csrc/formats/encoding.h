// Narrow storage for the large float32 weights of a .tolva file. It is the file's own affair: a reader gets
// float32 constants again, so the graph has no trace of it.
#pragma once

#include "formats/wire.h"
#include "graph/graph.h"

typedef struct tv_encoding {
  tv_dtype dtype;  // TV_FLOAT16, TV_BFLOAT16, TV_INT8 or TV_INT4; TV_UNDEFINED stores a tensor as it is.
  // For integers. Seen as (outer, length, inner), a tensor has one scale and one zero point for each `block`
  // along its length.
  int64_t block;
  int64_t length;
  int64_t inner;
} tv_encoding;

// What suits a constant, given the `dtype` and `block` that were asked for. Blocks run along the axis that a
// product sums, as the kernels' own do, so quantising again for them finds the same levels.
tv_encoding tv_encoding_choose(tv_encoding asked, const tv_value *constant);

tv_phrase tv_encoding_phrase(tv_encoding encoding);  // "float16", "int4 32 384 1536"
TV_MUST_USE tv_status tv_encoding_parse(tv_bytes text, const tv_tensor *description,
                                        tv_encoding *out_encoding);

size_t tv_encoding_bytes(tv_encoding encoding, const tv_tensor *description);
// Both tensors are dense float32, and the bytes are aligned for a float. Encoding refuses a value that it
// would turn into another kind, such as an infinity.
TV_MUST_USE tv_status tv_encode(tv_encoding encoding, const tv_tensor *source, void *bytes);
void tv_decode(tv_encoding encoding, const void *bytes, const tv_tensor *target);
