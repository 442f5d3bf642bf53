// This folder has the vectors of each instruction set, and functions on them (vec_math.h). Start with this
// file.
//
// A vector of floats, the same on every instruction set, so that a microkernel is written once.
//
// A table file (cpu/micro/micro_<isa>.c) includes its vec_<isa>.h first; everything else includes this file,
// which falls back on the portable vectors. Each vec_<isa>.h defines:
//
//   tv_vec, tv_mask            TV_VEC_WIDTH floats; one truth value a lane
//   tv_doubles                 half as many doubles, with the compiler's operators, and tv_doubles_fma
//   tv_words                   as many uint32_t as floats, with the compiler's operators
//   TV_VEC_REGISTERS           how many vectors fit in registers
//
//   zero() broadcast(x) first(v)
//   load(p) store(p, v)        need no alignment
//   keep(v)                    v, held in a register: the compiler may not load it again for each use
//   load_partial(p, n)         0 <= n <= width; reads only n floats and zeroes the other lanes
//   store_partial(p, v, n)     0 <= n <= width; writes only n floats
//   load_float16(p) load_bfloat16(p) load_int8(p)    widen TV_VEC_WIDTH elements, exactly
//   load_field(p, shift, mask)                       word >> shift & mask, as a float; mask < 2^24
//   load_uint8(p) load_int32(p)                      likewise; an int32 rounds to nearest even
//   store_bytes(p, v, n)                             the low byte of round(v) + n, for |v| below 2^22
//   store_float16(p, v) store_bfloat16(p, v)         round to nearest even; a NaN stays a NaN
//   add sub mul div sqrt abs neg                     as IEEE 754
//   fma(a, b, c)               a * b + c; rounded once, except on the portable vectors
//   min(a, b) max(a, b)        a NaN in b passes through; with a NaN in a alone, either operand may
//   round floor ceil           round breaks ties to even
//   less less_equal equal      give masks, false where an operand is NaN
//   select(mask, a, b)         a where the mask is true, else b
//   any(mask)
//   copysign(magnitude, sign)
//   shift_to_exponent(v)       moves the low nine bits of each lane into its sign and exponent
//   look_up(table, v)          in each lane, the lane of `table` that the low bits of v name: i for 2^23 + i
//   sum(v) max_lane(v)         across lanes, in a fixed order; max_lane may or may not ignore a NaN
//   broadcast_run(p, n)        repeats n floats; n is a constant 2, 4 or 8, and at most the width
//   add_neighbours(a, b)       a0 + a1, a2 + a3 and so on, and then the same of b
//   transpose(rows)            TV_VEC_WIDTH vectors, in place
//
//   tv_words_load_uint8(p)              widens TV_VEC_WIDTH bytes
//   tv_words_add_product(sums, x, w)    sums + x * w, for a widened byte and a weight that fits int16
//
// Where TV_VEC_BFLOAT16_PAIRS is defined, and the processor has AVX-512 BF16, there is also:
//
//   fma_bfloat16_pairs(a, b, c)  each lane of a and b holds two bfloat16; adds both products to c
//   make_bfloat16_pairs(a, b)    such lanes, rounded to nearest; ties go away from zero
//   store_bfloat16_natively(p, v)  as store_bfloat16, but a subnormal number becomes zero
//
// Where TV_VEC_EXTRAS is defined, there are 16 lanes, and these take one instruction each:
//
//   fraction(v)                v - floor(v); zero for an infinity
//   remainder(v)               v - round(v)
//   scale(v, e)                v * 2^floor(e), for any e
//
// Every other name starts with tv_vec_. What can be written in terms of those is below, and in vec_math.h.
#pragma once

#include <math.h>
#include <string.h>

#ifndef TV_VEC_WIDTH
#include "cpu/simd/vec_portable.h"
#endif

#ifndef TV_VEC_BFLOAT16_PAIRS
#define TV_VEC_BFLOAT16_PAIRS 0
#define tv_vec_fma_bfloat16_pairs(a, b, c) (c)
#define tv_vec_make_bfloat16_pairs(a, b) ((void)(b), (a))
#define tv_vec_store_bfloat16_natively(target, x) ((void)(target), (void)(x))
#endif

static inline tv_words tv_words_load(const void *source) {
  tv_words x;
  memcpy(&x, source, sizeof x);
  return x;
}

static inline void tv_words_store(void *target, tv_words x) {
  memcpy(target, &x, sizeof x);
}

// As store_bytes, for a constant 1, 2 or 4 vectors in a row, of numbers below 2^15. An instruction set that
// does better than one by one defines TV_VEC_PACKS_BYTES, and this function.
#ifndef TV_VEC_PACKS_BYTES
TV_INLINE void tv_vec_store_byte_run(uint8_t *target, const tv_vec *x, int count, int32_t offset) {
  TV_UNROLL
  for (int i = 0; i < count; i++) {
    tv_vec_store_bytes(target + i * TV_VEC_WIDTH, x[i], offset);
  }
}
#endif

// 0, 1, 2 and so on.
static inline tv_vec tv_vec_lanes(void) {
  static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return tv_vec_load(lanes);
}

static inline tv_mask tv_vec_is_number(tv_vec x) {
  return tv_vec_equal(x, x);
}

// The smaller operand, or NaN if either is NaN.
static inline tv_vec tv_vec_min_nan(tv_vec a, tv_vec b) {
  return tv_vec_select(tv_vec_is_number(a), tv_vec_min(a, b), a);
}

// The larger operand, or NaN if either is NaN.
static inline tv_vec tv_vec_max_nan(tv_vec a, tv_vec b) {
  return tv_vec_select(tv_vec_is_number(a), tv_vec_max(a, b), a);
}

// A NaN in x passes through. If low is above high the result is high, as in ONNX's Clip.
static inline tv_vec tv_vec_clamp(tv_vec x, tv_vec low, tv_vec high) {
  return tv_vec_min(high, tv_vec_max(low, x));
}

// Loads a whole vector, or only `count` floats if they are fewer.
TV_INLINE tv_vec tv_vec_load_up_to(const float *source, int64_t count) {
  return TV_LIKELY(count >= TV_VEC_WIDTH) ? tv_vec_load(source) : tv_vec_load_partial(source, (int)count);
}

// Stores a whole vector, or only `count` floats if they are fewer.
TV_INLINE void tv_vec_store_up_to(float *target, tv_vec x, int64_t count) {
  if (TV_LIKELY(count >= TV_VEC_WIDTH)) {
    tv_vec_store(target, x);
  } else {
    tv_vec_store_partial(target, x, (int)count);
  }
}

// Ends a block of a long sum: adds it to the total, and returns what the rounding lost, from which the next
// block starts.
TV_INLINE tv_vec tv_vec_carry(tv_vec *total, tv_vec block) {
  const tv_vec before = *total;
  *total = tv_vec_add(before, block);
  const tv_vec lost = tv_vec_sub(block, tv_vec_sub(*total, before));
  return tv_vec_select(tv_vec_less(tv_vec_abs(lost), tv_vec_broadcast(INFINITY)), lost, tv_vec_zero());
}

// Lane i is the sum of rows[i], which are lost.
TV_INLINE tv_vec tv_vec_sum_each(tv_vec rows[TV_VEC_WIDTH]) {
  tv_vec_transpose(rows);
  TV_UNROLL
  for (int i = TV_VEC_WIDTH - 1; i > 0; i--) {
    rows[i & (i - 1)] = tv_vec_add(rows[i & (i - 1)], rows[i]);
  }
  return rows[0];
}
