// Gather from a table of embeddings that is stored narrower than its dtype.
//
// A lookup reads a few rows, so bits beyond eight cost memory but no time, and an error in an embedding
// reaches every layer. So a table stays in int8 where other weights go down to int4.
#pragma once

#include "backend/kernel.h"

typedef struct tv_embedding {
  tv_dtype dtype;  // as stored; TV_UNDEFINED if the node is no such lookup
  const char *rows;
} tv_embedding;

// Takes and packs the node's first input, if it is a matrix to be narrowed and the node picks rows.
TV_MUST_USE tv_status tv_embedding_prepare(tv_prepare *prepare, tv_embedding *out_embedding);
void tv_embedding_resize(tv_resize *resize);
TV_MUST_USE tv_status tv_embedding_run(const tv_call *call, const tv_embedding *embedding);
