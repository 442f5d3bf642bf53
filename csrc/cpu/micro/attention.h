// Attention's microkernels: some queries of one head, against that head's keys and values.
//
//   scores = masks(softcap(scale Q K^T))      Y = softmax(scores) V
//
// Keys at either end that the masks hide from all the call's queries are never multiplied. A mask hides with
// a large negative number as often as with -inf, and a row that is hidden throughout then attends to every
// key. So the kernel skips on suspicion, checks afterwards that the skipped weights would have been zero, and
// starts again if they might not have been. Zero times a NaN is NaN, so it also looks at the keys and values
// that it would skip, and multiplies them all if any is huge or not finite.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu/micro/gemm.h"
#include "tensor/attention.h"
#include "tensor/dtype.h"

typedef struct tv_attention_mask {
  tv_mask_kind kind;
  bool adds_fill;        // to the score, instead of replacing it
  float fill;            // the score of a key that a boolean mask hides
  tv_dtype dtype;        // any real number for TV_MASK_ADD, or else bool
  const void *data;      // at the first query and the first key
  int64_t query_stride;  // in elements
  int64_t key_stride;    // 0 or 1
} tv_attention_mask;

// Some consecutive keys.
typedef struct tv_attention_keys {
  int64_t first;
  int64_t end;
} tv_attention_keys;

// What the masks do to a panel's queries. Heads that share their masks share this too.
typedef struct tv_attention_survey {
  tv_attention_keys visible;  // the masks hide the rest of the band from every query,
  float ceiling;              // with nothing higher than this
  tv_attention_keys clear;    // no mask changes a score of these
} tv_attention_survey;

// Dense rows of float32, float16 or bfloat16.
typedef struct tv_attention_rows {
  const void *data;
  int64_t stride;  // in bytes
  tv_dtype dtype;
} tv_attention_rows;

static inline const void *tv_attention_row(tv_attention_rows rows, int64_t index) {
  return (const char *)rows.data + index * rows.stride;
}

// Rows as integers, each with a scale. attention_integers.h makes and reads them.
typedef struct tv_attention_codes {
  uint32_t *words;
  float *scales;
} tv_attention_codes;

typedef struct tv_attention_head {
  int64_t query_count;
  int64_t first_key;  // those before it are not read
  int64_t key_count;
  int64_t depth;
  int64_t value_depth;
  // Only for a panel: the kernel whose `multiply_small` computes both products. If it reads pairs of
  // bfloat16, then Q, K and V are bfloat16 and both depths are whole vectors. Otherwise Q is float32.
  const tv_gemm_kernel *kernel;
  tv_attention_rows queries;
  tv_attention_rows keys;
  tv_attention_rows values;
  float *output;
  int64_t output_stride;  // in floats

  // Optional, and only for a panel: what computes both products instead, from the keys and values that it has
  // rounded.
  const struct tv_attention_products *integers;
  tv_attention_codes key_codes;
  tv_attention_codes value_codes;
  struct tv_attention_fetches *fetches;  // in place of the next four

  // What the next call will read, to be fetched meanwhile.
  const void *next_queries;
  int64_t next_query_count;
  const void *next_keys;
  const void *next_values;

  // Query i sees only the keys from band_first + i up to, but not including, band_end + i.
  int64_t band_first;
  int64_t band_end;
  bool band_adds;  // -inf to the scores outside it, instead of replacing them
  float scale;
  float softcap;  // 0 for none
  float sink;     // the score of one more key, whose value is zero; -inf for none
  int mask_count;
  tv_attention_mask masks[TV_ATTENTION_MAX_MASKS];  // applied in order
  tv_attention_guard guard;
} tv_attention_head;

enum {
  TV_ATTENTION_BLOCK_KEYS = 128,  // how many keys `attend_panel` scores at a time
  TV_ATTENTION_MAX_ROWS = 8,
  TV_ATTENTION_MAX_PARTS = 16,
};

// The softmax of a panel's queries, over the blocks of keys so far.
typedef struct tv_attention_softmax {
  float highest[TV_GEMM_MAX_COLUMNS];  // score
  float total[TV_GEMM_MAX_COLUMNS];    // of the weights, each relative to the highest
  float rescale[TV_GEMM_MAX_COLUMNS];  // what the last block has made of the weights before it
} tv_attention_softmax;

// One block of keys, for one panel. Its matrices have a row of `lanes` for each key or step of the depth.
typedef struct tv_attention_block {
  const tv_attention_head *head;
  int64_t lanes;
  int64_t first;
  int64_t count;
  bool starts;  // There are no sums yet.
  float *scores;
  float *sums;
  tv_attention_softmax *softmax;
} tv_attention_block;

// One query's result over a part of the keys.
typedef struct tv_attention_partial {
  float highest;              // score
  float total;                // of the weights, each relative to the highest
  float ceiling;              // on the scores of the keys that were skipped
  _Alignas(64) float sums[];  // of the weighted values, in whole vectors; then as many to work in
} tv_attention_partial;

typedef struct tv_micro_attention {
  tv_attention_survey (*survey)(const tv_attention_head *head);
  // For a head with all its queries, each of which has a key of the same index. Gives the tokens between the
  // padding at both ends, which the masks hide even from itself. Gives none unless the first and the last
  // both see them all, as in an encoder.
  tv_attention_keys (*find_tokens)(const tv_attention_head *head);
  // For as many queries as the kernel's `small_width`, or fewer. Its scratch memory is aligned, and holds
  // `small_width` floats for each of a block's keys, each step of the depth and two for each of the values'
  // depth, both rounded up to whole vectors. For 16-bit keys or values, it also holds a block of the deeper
  // ones as floats. `unchecked` starts as all of a head's keys, and spares its later panels a second look at
  // skipped ones.
  void (*attend_panel)(const tv_attention_head *head, const tv_attention_survey *survey,
                       tv_attention_keys *unchecked, float *scratch);
  // For `count` single queries that have the same keys and values. For each, its scratch memory holds a float
  // for each key, and a vector more.
  void (*attend_rows)(const tv_attention_head *heads, int count, bool skips, float *scratch,
                      tv_attention_partial *const *partials);
  // Writes a query's output from its parts. Returns false if that is wrong, because a skipped key may count.
  bool (*merge_row)(const tv_attention_head *head, tv_attention_partial *const *partials, int count);
} tv_micro_attention;
