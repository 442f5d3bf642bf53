// Gather from an encoded table of embeddings, which decodes only the rows that it picks.
#pragma once

#include "backend/kernel.h"

typedef struct tv_embedding {
  tv_encoding encoding;
  const tv_tensor *rows;  // as stored; NULL if the node is no such lookup
} tv_embedding;

// Takes the node's first input, if that is an encoded matrix and the node picks rows.
TV_MUST_USE tv_status tv_embedding_prepare(tv_prepare *prepare, tv_embedding *out_embedding);
void tv_embedding_resize(tv_resize *resize);
TV_MUST_USE tv_status tv_embedding_run(const tv_call *call, const tv_embedding *embedding);
