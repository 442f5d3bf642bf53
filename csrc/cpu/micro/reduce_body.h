// The body of reduce.h.
#pragma once

#include <math.h>

#include "cpu/micro/reduce.h"
#include "cpu/micro/sum.h"
#include "cpu/simd/vec.h"

// Independent vectors in flight, to hide an addition's latency.
enum { REDUCE_CHAINS = 4 };
enum { REDUCE_LONGEST_CHAIN = 8 * TV_SUM_BLOCK };

// Calls `function` with `variable` as a constant first argument, so that each kind has a loop of its own.
#define REDUCE_SPECIALISE(variable, function, ...)                      \
  TV_UNROLL                                                             \
  for (int constant = 0; constant < TV_REDUCE_KIND_COUNT; constant++) { \
    if (constant == (int)(variable)) {                                  \
      function((tv_reduce_kind)constant, __VA_ARGS__);                  \
    }                                                                   \
  }

// The first `count` floats, and `fill` in the other lanes.
TV_INLINE tv_vec reduce_load_filled(const float *x, int64_t count, tv_vec fill) {
  const tv_mask inside = tv_vec_less(tv_vec_lanes(), tv_vec_broadcast((float)count));
  return tv_vec_select(inside, tv_vec_load_partial(x, (int)count), fill);
}

TV_INLINE bool reduce_is_sum(tv_reduce_kind kind) {
  return kind != TV_REDUCE_MAX && kind != TV_REDUCE_MIN;
}

TV_INLINE tv_vec reduce_identity(tv_reduce_kind kind) {
  return reduce_is_sum(kind) ? tv_vec_zero() : tv_vec_broadcast(kind == TV_REDUCE_MAX ? -INFINITY : INFINITY);
}

TV_INLINE tv_vec reduce_step(tv_reduce_kind kind, tv_vec total, tv_vec x) {
  switch (kind) {
    case TV_REDUCE_MAX:
      return tv_vec_max_nan(x, total);
    case TV_REDUCE_MIN:
      return tv_vec_min_nan(x, total);
    case TV_REDUCE_MAGNITUDES:
      return tv_vec_add(total, tv_vec_abs(x));
    case TV_REDUCE_SQUARES:
      return tv_vec_fma(x, x, total);
    default:
      return tv_vec_add(total, x);
  }
}

TV_INLINE float reduce_lanes(tv_reduce_kind kind, tv_vec total) {
  if (reduce_is_sum(kind)) {
    return tv_vec_sum(total);
  }
  // Zero where there is a number, even an infinite one.
  const float fault = tv_vec_sum(tv_vec_select(tv_vec_is_number(total), tv_vec_zero(), total));
  const float best = kind == TV_REDUCE_MAX ? tv_vec_max_lane(total) : -tv_vec_max_lane(tv_vec_neg(total));
  return fault == 0 ? best : fault;
}

TV_INLINE float reduce_row(tv_reduce_kind kind, const float *x, int64_t length) {
  const tv_reduce_kind merge = reduce_is_sum(kind) ? TV_REDUCE_SUM : kind;
  tv_vec total = reduce_identity(kind);
  int64_t i = 0;
  if (length >= REDUCE_CHAINS * TV_VEC_WIDTH) {
    tv_vec chains[REDUCE_CHAINS] = {total, total, total, total};
    for (; i + REDUCE_CHAINS * TV_VEC_WIDTH <= length; i += REDUCE_CHAINS * TV_VEC_WIDTH) {
      TV_UNROLL
      for (int chain = 0; chain < REDUCE_CHAINS; chain++) {
        chains[chain] = reduce_step(kind, chains[chain], tv_vec_load(x + i + chain * TV_VEC_WIDTH));
      }
    }
    total = reduce_step(merge, reduce_step(merge, chains[0], chains[1]),
                        reduce_step(merge, chains[2], chains[3]));
  }
  for (; i + TV_VEC_WIDTH <= length; i += TV_VEC_WIDTH) {
    total = reduce_step(kind, total, tv_vec_load(x + i));
  }
  if (i < length) {
    total = reduce_step(kind, total, reduce_load_filled(x + i, length - i, reduce_identity(kind)));
  }
  return reduce_lanes(kind, total);
}

TV_INLINE void reduce_each_row(tv_reduce_kind kind, const float *x, int64_t rows, int64_t length, float scale,
                               float *y) {
  for (int64_t row = 0; row < rows; row++) {
    y[row] = scale * reduce_row(kind, x + row * length, length);
  }
}

static void reduce_rows(tv_reduce_kind kind, const float *x, int64_t rows, int64_t length, float scale,
                        float *y){REDUCE_SPECIALISE(kind, reduce_each_row, x, rows, length, scale, y)}

// So many vectors of one output, the last of which has `count` floats, or is whole.
TV_INLINE void reduce_window(tv_reduce_kind kind, int vectors, const tv_reduce_windows *windows,
                             tv_reduce_taps taps, int64_t count, float *y) {
  tv_vec totals[REDUCE_CHAINS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    totals[v] = reduce_identity(kind);
  }
  for (int64_t line = 0; line < windows->line_count; line++) {
    const int64_t start = windows->lines[line] + taps.offset;
    for (int64_t tap = 0; tap < taps.count; tap++) {
      const float *x = windows->x + start + tap * windows->step;
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        totals[v] = reduce_step(
            kind, totals[v], tv_vec_load_up_to(x + v * TV_VEC_WIDTH, v + 1 < vectors ? TV_VEC_WIDTH : count));
      }
    }
  }
  const tv_vec scale = tv_vec_broadcast(windows->scale * taps.scale);
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    tv_vec_store_up_to(y + v * TV_VEC_WIDTH, tv_vec_mul(totals[v], scale),
                       v + 1 < vectors ? TV_VEC_WIDTH : count);
  }
}

// One output, whose window is too large for one chain of additions.
TV_NOINLINE void reduce_large_window(const tv_reduce_windows *windows, tv_reduce_taps taps, float *y) {
  for (int64_t i = 0; i < windows->width; i += TV_VEC_WIDTH) {
    tv_vec total = tv_vec_zero();
    tv_vec block = tv_vec_zero();
    int64_t terms = 0;
    for (int64_t line = 0; line < windows->line_count; line++) {
      const float *x = windows->x + windows->lines[line] + taps.offset + i;
      for (int64_t tap = 0; tap < taps.count; tap++) {
        block =
            reduce_step(windows->kind, block, tv_vec_load_up_to(x + tap * windows->step, windows->width - i));
        if (++terms % TV_SUM_BLOCK == 0) {
          block = tv_vec_carry(&total, block);
        }
      }
    }
    const tv_vec scale = tv_vec_broadcast(windows->scale * taps.scale);
    tv_vec_store_up_to(y + i, tv_vec_mul(tv_vec_add(total, block), scale), windows->width - i);
  }
}

TV_INLINE void reduce_each_window(tv_reduce_kind kind, const tv_reduce_windows *windows) {
  const int64_t several = (int64_t)REDUCE_CHAINS * TV_VEC_WIDTH;
  const int64_t pair = (int64_t)2 * TV_VEC_WIDTH;
  for (int64_t output = 0; output < windows->output_count; output++) {
    float *y = windows->y + output * (windows->width + windows->y_gap);
    tv_reduce_taps taps = windows->taps[output];
    if (reduce_is_sum(kind) && windows->line_count * taps.count > REDUCE_LONGEST_CHAIN) {
      reduce_large_window(windows, taps, y);
      continue;
    }
    int64_t left = windows->width;
    for (; left >= several; left -= several, y += several, taps.offset += several) {
      reduce_window(kind, REDUCE_CHAINS, windows, taps, TV_VEC_WIDTH, y);
    }
    for (; left > TV_VEC_WIDTH; left -= pair, y += pair, taps.offset += pair) {
      reduce_window(kind, 2, windows, taps, left - TV_VEC_WIDTH, y);
    }
    if (left > 0) {
      reduce_window(kind, 1, windows, taps, left, y);
    }
  }
}

static void reduce_windows(const tv_reduce_windows *given) {
  const tv_reduce_windows windows = *given;  // A copy, which the stores cannot alias.
  REDUCE_SPECIALISE(windows.kind, reduce_each_window, &windows)
}

TV_INLINE void reduce_blend_taps(tv_reduce_blend blend, int64_t taps) {
  const float *x = blend.x;
  float *y = blend.y;
  const int64_t *offsets = blend.offsets;
  const double *weights = blend.weights;
  for (int64_t output = 0; output < blend.output_count;
       output++, offsets += taps, weights += taps, y += blend.width + blend.y_gap) {
    if (blend.width == 1) {
      double sum = weights[0] * x[offsets[0]];
      for (int64_t tap = 1; tap < taps; tap++) {
        sum += weights[tap] * x[offsets[tap]];
      }
      *y = (float)sum;
      continue;
    }
    const tv_vec first = tv_vec_broadcast((float)weights[0]);
    const tv_vec second = tv_vec_broadcast((float)weights[taps > 1]);
    for (int64_t i = 0; i < blend.width; i += TV_VEC_WIDTH) {
      const int64_t count = blend.width - i;
      tv_vec sum = tv_vec_mul(first, tv_vec_load_up_to(x + offsets[0] + i, count));
      for (int64_t tap = 1; tap < taps; tap++) {
        const tv_vec weight = tap == 1 ? second : tv_vec_broadcast((float)weights[tap]);
        sum = tv_vec_fma(weight, tv_vec_load_up_to(x + offsets[tap] + i, count), sum);
      }
      tv_vec_store_up_to(y + i, sum, count);
    }
  }
}

static void reduce_blend(const tv_reduce_blend *blend) {
  if (blend->tap_count == 2) {
    reduce_blend_taps(*blend, 2);
  } else {
    reduce_blend_taps(*blend, blend->tap_count);
  }
}

static int64_t reduce_find(const float *x, int64_t length, float value, bool last) {
  const tv_vec wanted = tv_vec_broadcast(value);
  int64_t passed = 0;
  while (
      !isnan(value) && passed + TV_VEC_WIDTH <= length &&
      !tv_vec_any(tv_vec_equal(tv_vec_load(x + (last ? length - passed - TV_VEC_WIDTH : passed)), wanted))) {
    passed += TV_VEC_WIDTH;
  }
  for (; passed < length - 1; passed++) {
    const float element = x[last ? length - 1 - passed : passed];
    if (element == value || isnan(element)) {
      break;
    }
  }
  return last ? length - 1 - passed : passed;
}

static void reduce_locate(const float *x, int64_t length, int64_t stride, int64_t width, bool smallest,
                          bool last, int64_t *out_places) {
  const tv_vec sign = tv_vec_broadcast(smallest ? -1 : 1);
  for (int64_t done = 0; done < width; done += TV_VEC_WIDTH) {
    tv_vec best = tv_vec_broadcast(-INFINITY);
    tv_vec places = tv_vec_broadcast(last ? (float)(length - 1) : 0);
    for (int64_t turn = 0; turn < length; turn++) {
      const int64_t row = last ? length - 1 - turn : turn;
      const tv_vec value = tv_vec_mul(tv_vec_load_up_to(x + row * stride + done, width - done), sign);
      const tv_vec moved =
          tv_vec_select(tv_vec_less_equal(value, best), places, tv_vec_broadcast((float)row));
      places = tv_vec_select(tv_vec_is_number(best), moved, places);
      best = tv_vec_max_nan(value, best);
    }
    float found[TV_VEC_WIDTH];
    tv_vec_store(found, places);
    for (int lane = 0; lane < TV_VEC_WIDTH && done + lane < width; lane++) {
      out_places[done + lane] = (int64_t)found[lane];
    }
  }
}

static const tv_micro_reduce reduce_table = {.rows = reduce_rows,
                                             .windows = reduce_windows,
                                             .blend = reduce_blend,
                                             .find = reduce_find,
                                             .locate = reduce_locate};
