// What the files of PagedAttention share.
#pragma once

#include "cpu/attention/attend.h"
#include "cpu/micro/pages.h"

typedef struct tv_paged_attention_job {
  const tv_call *call;
  const tv_page_layer *layer;
  // Its operands are (batch, heads, length, depth), and have only the new keys and values.
  tv_attention attention;
} tv_paged_attention_job;

// One sequence's part of a job, as attention over all its keys. It points into itself.
typedef struct tv_sequence_attention {
  tv_attention attention;
  tv_tensor query;
  tv_tensor key;  // These two have the shapes of the past and the new tokens together, but not the data.
  tv_tensor value;
  tv_tensor output;
  tv_tensor masks[TV_ATTENTION_MAX_MASKS];
} tv_sequence_attention;

// For the queries that share some heads of keys.
void tv_paged_describe(const tv_paged_attention_job *job, int64_t sequence, int64_t first_head, int64_t heads,
                       tv_sequence_attention *out_part);
tv_page_span tv_paged_span(const tv_paged_attention_job *job, int64_t sequence, int64_t head,
                           tv_attention_keys keys);
// Stores those of one head's new keys and values that fall within the span.
void tv_paged_store(const tv_paged_attention_job *job, int64_t sequence, int64_t head, tv_page_span span);

// For a few new tokens in each sequence. The first returns the scratch memory that the team needs.
size_t tv_paged_rows_bytes(const tv_tensor *output, int64_t shared_heads);
void tv_paged_attend_rows(const tv_paged_attention_job *job, char *scratch);
// For many.
TV_MUST_USE tv_status tv_paged_attend_panels(const tv_paged_attention_job *job);
