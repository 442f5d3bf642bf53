// The two matrix products of an attention panel. A is read element by element, with any strides.
#pragma once

#include "cpu/micro/attention_mask_body.h"

enum {
  ATTENTION_ROWS = TV_VEC_REGISTERS / 4,
  ATTENTION_VECTORS = 3,
  ATTENTION_LANES = ATTENTION_VECTORS * TV_VEC_WIDTH,
};

// C = A B, or C * rescale + A B. The rows of B and C are ATTENTION_LANES apart, and C has whole tiles.
typedef struct attention_product {
  const float *a;
  int64_t row_stride;
  int64_t step_stride;
  int64_t rows;
  int64_t steps;
  const float *b;
  float *c;
  const float *rescale;  // or NULL
  // Optional, for float32. Each tile fetches one cache line of each of as many rows as it has steps: of these
  // values, and after them of these keys.
  const tv_attention_head *head;
  const void *next_values;
  const void *next_keys;
  // Each float of A and B is two bfloat16. Without `rescale`, C = A B * scale.
  bool in_pairs;
  float scale;
} attention_product;

typedef struct attention_prefetch {
  uintptr_t address;
  uintptr_t step;
} attention_prefetch;

TV_INLINE attention_prefetch attention_plan_prefetch(const attention_product *product, int64_t row) {
  const tv_attention_head *head = product->head;
  const int64_t column = row / ATTENTION_ROWS * ATTENTION_LINE_FLOATS;
  const int64_t key_column =
      column - (product->rows + ATTENTION_LINE_FLOATS - 1) / ATTENTION_LINE_FLOATS * ATTENTION_LINE_FLOATS;
  if (head == NULL || key_column >= head->depth) {
    return (attention_prefetch){(uintptr_t)product->b, 0};
  }
  return key_column < 0 ? (attention_prefetch){(uintptr_t)product->next_values + column * sizeof(float),
                                               head->values.stride}
                        : (attention_prefetch){(uintptr_t)product->next_keys + key_column * sizeof(float),
                                               head->keys.stride};
}

TV_INLINE void attention_tile(const attention_product *product, int64_t row, int vectors, bool in_pairs) {
  attention_prefetch prefetch = attention_plan_prefetch(product, row);
  const float *a[ATTENTION_ROWS];
  tv_vec sums[ATTENTION_ROWS][ATTENTION_VECTORS];
  float *c = product->c + row * ATTENTION_LANES;
  TV_UNROLL
  for (int64_t r = 0; r < ATTENTION_ROWS; r++) {
    a[r] = product->a + tv_min(row + r, product->rows - 1) * product->row_stride;
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      sums[r][v] = tv_vec_zero();
    }
  }
  const int64_t step_stride = product->step_stride;
  const float *end = product->b + product->steps * ATTENTION_LANES;
  int64_t offset = 0;
  for (const float *b = product->b; b != end; b += ATTENTION_LANES) {
    tv_prefetch(prefetch.address);
    prefetch.address += prefetch.step;
    tv_vec lanes[ATTENTION_VECTORS];
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      lanes[v] = tv_vec_load(b + v * TV_VEC_WIDTH);
    }
    TV_UNROLL
    for (int r = 0; r < ATTENTION_ROWS; r++) {
      const tv_vec value = tv_vec_broadcast(a[r][offset]);
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[r][v] = in_pairs ? tv_vec_fma_bfloat16_pairs(value, lanes[v], sums[r][v])
                              : tv_vec_fma(value, lanes[v], sums[r][v]);
      }
    }
    offset += step_stride;
    TV_OPAQUE(offset);
  }
  const float *rescale = product->rescale;
  const tv_vec scale = tv_vec_broadcast(product->scale);
  TV_UNROLL
  for (int64_t i = 0; i < (int64_t)ATTENTION_ROWS * vectors; i++) {
    float *target = c + i / vectors * ATTENTION_LANES + i % vectors * TV_VEC_WIDTH;
    tv_vec sum = sums[i / vectors][i % vectors];
    if (rescale != NULL) {
      sum = tv_vec_fma(tv_vec_load(target), tv_vec_load(rescale + i % vectors * TV_VEC_WIDTH), sum);
    } else if (in_pairs) {
      sum = tv_vec_mul(sum, scale);
    }
    tv_vec_store(target, sum);
  }
}

TV_NOINLINE void attention_multiply(const attention_product *product, int64_t vectors) {
  TV_UNROLL
  for (int count = 1; count <= ATTENTION_VECTORS; count++) {
    for (int64_t row = 0; count == vectors && row < product->rows; row += ATTENTION_ROWS) {
      if (TV_VEC_BFLOAT16_PAIRS && product->in_pairs) {
        attention_tile(product, row, count, true);
      } else {
        attention_tile(product, row, count, false);
      }
    }
  }
}
