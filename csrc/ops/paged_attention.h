// PagedAttention: appends its keys and values to the pages of the run's sequences (tensor/kv_pages.h), and
// attends to all that those hold. Only passes/decoding/ makes it.
#pragma once

// The first three are (batch, heads, length, depth), or (batch, length, heads * depth).
enum {
  TV_PAGED_QUERY,
  TV_PAGED_KEY,
  TV_PAGED_VALUE,
  TV_PAGED_COS,  // With these two tables, it rotates the queries and the keys by their positions.
  TV_PAGED_SIN,
  TV_PAGED_SINKS,
  TV_PAGED_MASKS,  // They reach over the longest past and the new tokens.
};

// No file can name it.
extern const struct tv_op tv_paged_attention;
