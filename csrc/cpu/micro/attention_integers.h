// Attention's two products in integers, which a panel of attention.h may call in place of the float kernel.
//
// Each query, key and value is rounded with a scale of its own, so no token disturbs the digits of another.
//
// The error of a score grows with both its query and its key, and is then exponentiated. So they get bytes
// only in a head where a bound on that error is low, and only if no padding and no later token of a decoder
// has a say in that. Otherwise they get 16-bit codes. The scale of those follows the Euclidean length, which
// keeps each product of two below 2^30 and wastes the fewest bits on that.
//
// The weighted sum is forgiving, and takes bytes where one instruction multiplies four. A value's scale goes
// into its weights, and those are rounded with a scale for each query and block of keys. The softmax's total
// comes from the weights before they are rounded.
#pragma once

#include "cpu/micro/attention.h"

enum {
  TV_ATTENTION_MAX_CODED_DEPTH = 4096,  // which leaves a typical code 10 bits
  TV_ATTENTION_KEY_GROUP = 8,           // a block starts at a multiple of this from the first coded key
};

// Rows that will be needed soon, which need not be readable. The products fetch them bit by bit, the last run
// first, since these kernels would otherwise wait for memory as long as they compute.
typedef struct tv_attention_fetches {
  int count;
  struct tv_attention_run {
    uintptr_t address;
    int64_t stride;  // in bytes
    int64_t bytes;   // of each row
    int64_t rows;
    bool is_written;
  } runs[4 + TV_ATTENTION_MAX_MASKS];
} tv_attention_fetches;

// The products of one head, for one form of its keys' codes.
typedef struct tv_attention_products {
  // Rounds a panel of floats in place. Its rows are whole vectors of steps, and include the head's scale. A
  // query that is not finite gets a scale of NaN. Returns a bound on a score, divided by the scale of its
  // key.
  float (*round_queries)(const tv_attention_head *head, int64_t lanes, tv_attention_codes queries);
  // scores = K Q^T. It may write some rows more, up to a whole group.
  void (*score)(const tv_attention_block *block, tv_attention_codes queries);
  // Takes the scores, which are lost, into the softmax and the sums.
  void (*sum)(const tv_attention_block *block);
} tv_attention_products;

typedef struct tv_attention_integers {
  const char *name;  // as a plan shows it
  tv_cpu_features features;
  int keys_in_word;  // of the values' codes: 4 or 2
  // Fills the head's `key_codes` and `value_codes`, from its `first_key` on. They have room for whole vectors
  // of rows, and in each row for whole vectors of words. The head has all its queries, and those of `tokens`
  // decide on bytes, if there are any. Returns NULL if a key or a value is not finite: the floats have to
  // serve.
  const tv_attention_products *(*round_head)(const tv_attention_head *head, tv_attention_keys tokens);
} tv_attention_integers;
