// The microkernels for the tiles of tensor/kv_pages.h.
#pragma once

#include "cpu/micro/attention.h"
#include "tensor/kv_pages.h"

// Some keys of one head of one sequence.
typedef struct tv_page_span {
  const tv_page_layer *layer;
  char *const *pages;
  int64_t offset;  // of the head's tile in each page
  tv_attention_keys keys;
} tv_page_span;

static inline char *tv_page_span_tile(const tv_page_span *span, int64_t key) {
  return span->pages[key / TV_PAGE_TOKENS] + span->offset;
}

typedef struct tv_micro_pages {
  // These two take float32 rows, from that of the span's first key on. `load` starts at a whole page.
  void (*store)(const tv_page_span *span, tv_attention_rows keys, tv_attention_rows values);
  void (*load)(const tv_page_span *span, tv_attention_rows keys, tv_attention_rows values);
  // As `attend_rows` of attention.h, for up to TV_ATTENTION_MAX_ROWS single queries, with the span's keys and
  // values in place of the heads' own. `next` is the tile to fetch during the last one.
  void (*attend)(const tv_page_span *span, const tv_attention_head *heads, int count, const char *next,
                 tv_attention_partial *const *partials);
} tv_micro_pages;
