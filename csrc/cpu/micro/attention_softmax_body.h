// The steps of a panel's softmax that floats and integers share. Each serves one vector of queries.
#pragma once

#include "cpu/micro/attention.h"
#include "cpu/simd/vec_math.h"

// Exponentials that are computed in step, since each is one long chain.
enum { ATTENTION_INTERLEAVED = TV_VEC_REGISTERS / 4 };

// tv_vec_exp_flushed for numbers that are not positive, to the base 2 and so in fewer steps. Coarse ones have
// nine good bits.
TV_INLINE void attention_exponentials(tv_vec x[ATTENTION_INTERLEAVED], bool coarse) {
  static const float quintic[] = {2.652935530e-03F, 1.934310350e-02F, 1.110146843e-01F,
                                  4.804448298e-01F, 1.386293954e+00F, 2.0F};
  static const float quadratic[] = {4.79728e-01F, 1.405884e+00F, 2.0F};
  const float *const twice_power = coarse ? quadratic : quintic;
  const size_t terms = (coarse ? sizeof quadratic : sizeof quintic) / sizeof(float);
  const tv_vec rounder = tv_vec_broadcast(0x1.8p23F + 126);
  const tv_vec log2_e = tv_vec_broadcast(1.442695041F);
  tv_vec biased[ATTENTION_INTERLEAVED];
  tv_vec fraction[ATTENTION_INTERLEAVED];
  TV_UNROLL
  for (int i = 0; i < ATTENTION_INTERLEAVED; i++) {
    x[i] = tv_vec_max(tv_vec_broadcast(-87.3F), x[i]);
    biased[i] = tv_vec_fma(x[i], log2_e, rounder);
  }
  TV_UNROLL
  for (int i = 0; i < ATTENTION_INTERLEAVED; i++) {
    fraction[i] = tv_vec_fma(x[i], log2_e, tv_vec_sub(rounder, biased[i]));
    x[i] = tv_vec_broadcast(twice_power[0]);
  }
  TV_UNROLL
  for (size_t power = 1; power < terms; power++) {
    TV_UNROLL
    for (int i = 0; i < ATTENTION_INTERLEAVED; i++) {
      x[i] = tv_vec_keep(tv_vec_fma(x[i], fraction[i], tv_vec_broadcast(twice_power[power])));
    }
  }
  TV_UNROLL
  for (int i = 0; i < ATTENTION_INTERLEAVED; i++) {
    x[i] = tv_vec_mul(x[i], tv_vec_shift_to_exponent(biased[i]));
  }
}

// Returns the highest scores up to the end of this block, which it fills up to whole groups of exponentials.
TV_INLINE tv_vec attention_find_highest(const tv_attention_block *block, int64_t lanes, int64_t lane) {
  float *const first = block->scores + lane;
  int64_t count = block->count;
  for (; count % ATTENTION_INTERLEAVED != 0; count++) {
    tv_vec_store(first + count * lanes, tv_vec_broadcast(-INFINITY));
  }
  tv_vec highest = tv_vec_load(block->softmax->highest + lane);
  for (const float *scores = first; scores != first + count * lanes;
       scores += ATTENTION_INTERLEAVED * lanes) {
    tv_vec group = tv_vec_load(scores);
    TV_UNROLL
    for (int64_t i = 1; i < ATTENTION_INTERLEAVED; i++) {
      group = tv_vec_max(group, tv_vec_load(scores + i * lanes));
    }
    highest = tv_vec_max(group, highest);
  }
  return highest;
}

// Takes in a block whose weights, relative to `highest`, come to `total`.
TV_INLINE void attention_count_block(tv_attention_softmax *softmax, int64_t lane, tv_vec highest,
                                     tv_vec total) {
  const tv_vec rescale = tv_vec_exp_flushed(tv_vec_sub(tv_vec_load(softmax->highest + lane), highest));
  tv_vec_store(softmax->highest + lane, highest);
  tv_vec_store(softmax->rescale + lane, rescale);
  tv_vec_store(softmax->total + lane, tv_vec_fma(tv_vec_load(softmax->total + lane), rescale, total));
}
