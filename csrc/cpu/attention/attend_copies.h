// A thread's own copy of the keys and values of one head, which many panels then read. It is of two kinds.
//
// Heads that lie side by side have rows far apart, which fall into few of the caches' sets. Floats are
// therefore copied into rows of an odd number of lines. Attention that may round gets integers instead.
#pragma once

#include "cpu/attention/attend.h"
#include "cpu/micro/attention_integers.h"

typedef struct tv_head_copy tv_head_copy;

// For attention that may round: why the floats are to be multiplied, or NULL. Only the shape of one head
// counts.
const char *tv_attention_integers_obstacle(const tv_attention *attention);
// The fastest kernel of integers, or NULL if the floats are to be multiplied.
const tv_attention_integers *tv_attention_choose_integers(const tv_attention *attention);
// The size of a copy, or 0 if it would not pay. `kernel` is for the floats, and `integers` may be NULL.
size_t tv_head_copy_bytes(const tv_attention *attention, const tv_gemm_kernel *kernel,
                          const tv_attention_integers *integers);

void tv_head_copy_clear(tv_head_copy *copy);
// Fills the copy, unless it has this head already, and points the head at it. The head has all its queries.
// One that cannot be rounded is left as it is.
void tv_head_copy_use(tv_head_copy *copy, const tv_attention *attention,
                      const tv_attention_integers *integers, tv_attention_head *head);
