// Attention's two products in integers, which a panel of attention.h may call in place of the float kernel.
//
// Each query, key and value is rounded with a scale of its own, so no token disturbs the digits of another.
//
// Queries and keys get 16-bit codes: the error of a score grows with both, and is then exponentiated, so
// bytes would fail on the large keys of decoders. Their scale follows their Euclidean length, which keeps
// each product of two below 2^30 and wastes the fewest bits on that.
//
// The weighted sum is forgiving, and takes bytes where one instruction multiplies four. A value's scale goes
// into its weights, and those are rounded with a scale for each query and block of keys. The softmax's total
// comes from the weights before they are rounded.
#pragma once

#include "base/checked.h"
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
  } runs[4 + TV_ATTENTION_MAX_MASKS];
} tv_attention_fetches;

typedef struct tv_attention_integers {
  const char *name;  // as a plan shows it
  tv_cpu_features features;
  int keys_in_word;  // of the values' codes: 4 or 2

  // Fills the head's `key_codes` and `value_codes`, from its `first_key` on. They have room for whole vectors
  // of rows, and in each row for whole vectors of words. Returns false if an element is not finite, and then
  // the floats have to serve.
  bool (*round_head)(const tv_attention_head *head);
  // Writes a panel, in whole vectors of steps. The scales include the head's own, and are NaN for a query
  // that is not finite.
  void (*round_queries)(const tv_attention_head *head, tv_attention_codes queries);

  // scores = K Q^T. It may write some rows more, up to a whole group.
  void (*score)(const tv_attention_block *block, tv_attention_codes queries);
  // Takes the scores, which are lost, into the softmax and the sums.
  void (*sum)(const tv_attention_block *block);
} tv_attention_integers;

// The words that hold a query or a key.
static inline int64_t tv_attention_coded_steps(int64_t depth) {
  return tv_divide_up(depth, 2);
}
