#include "cpu/common/blend.h"

#include <math.h>

#include "base/checked.h"
#include "cpu/common/convert.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/micro/sum.h"

enum {
  CHUNK = 256,           // Results that are converted at once.
  LEAST_CONVERTED = 16,  // Fewer neighbouring elements are read one by one.
};

// Two chunks, of floats or of doubles.
typedef union chunks {
  double wide[2 * CHUNK];
  float narrow[2 * CHUNK];
} chunks;

// Sums in float64, with `dtype` for the results.
static void blend_elements(tv_dtype from, tv_dtype dtype, const tv_reduce_blend *blend) {
  for (int64_t output = 0; output < blend->output_count; output++) {
    for (int64_t i = 0; i < blend->width; i++) {
      double sum = 0;
      for (int64_t tap = output * blend->tap_count; tap < (output + 1) * blend->tap_count; tap++) {
        sum += blend->weights[tap] * tv_real_load(blend->x, from, blend->offsets[tap] + i);
      }
      tv_real_store(blend->y, dtype, output * (blend->width + blend->y_gap) + i, sum);
    }
  }
}

// A large cell of a RoiAlign, or a steep antialiasing Resize, has more taps than float32 can sum.
static void blend_as_is(tv_dtype dtype, const tv_reduce_blend *blend) {
  if (dtype == TV_FLOAT32 && blend->tap_count <= (int64_t)8 * TV_SUM_BLOCK) {
    tv_micro_get()->reduce->blend(blend);
  } else {
    blend_elements(dtype, dtype, blend);
  }
}

// Converts each tap in turn, and blends it with the sum so far.
static void blend_converting(tv_blend_types types, const tv_reduce_blend *blend) {
  static const int64_t offsets[] = {0, CHUNK};
  chunks operands;
  void *fresh = (char *)&operands + CHUNK * tv_dtype_size(types.computed);
  for (int64_t output = 0; output < blend->output_count; output++) {
    for (int64_t tap = 0; tap < blend->tap_count; tap++) {
      const int64_t entry = output * blend->tap_count + tap;
      const double weights[] = {1, blend->weights[entry]};
      const int64_t skipped = tap == 0;
      tv_cpu_convert(blend->width, types.from, tv_real_address(blend->x, types.from, blend->offsets[entry]),
                     types.computed, fresh);
      void *y = tap + 1 < blend->tap_count ? &operands
                                           : tv_real_address(blend->y, types.computed, output * blend->width);
      blend_as_is(types.computed, &(tv_reduce_blend){&operands, offsets + skipped, weights + skipped,
                                                     2 - skipped, 1, blend->width, y, 0});
    }
  }
}

static void round_to_integers(tv_blend_types types, void *values, int64_t count) {
  const double range = ldexp(1, tv_dtype_bits(types.to) - tv_dtype_is_signed(types.to));
  const double lowest = tv_dtype_is_signed(types.to) ? -range : 0;
  const double highest = floor(nextafter(range, 0));
  for (int64_t i = 0; i < count; i++) {
    const double value = rint(tv_real_load(values, types.computed, i));
    tv_real_store(values, types.computed, i, value > highest ? highest : value > lowest ? value : lowest);
  }
}

void tv_blend(tv_blend_types types, const tv_reduce_blend *blend) {
  if (types.from == types.computed && types.to == types.computed) {
    blend_as_is(types.computed, blend);
    return;
  }
  chunks results;
  const tv_staging staging = {types.computed, &results};
  const tv_tensor target = {.dtype = types.to, .data = blend->y};
  const int64_t pitch = blend->width + blend->y_gap;
  const int64_t together = blend->y_gap == 0 ? tv_max(CHUNK / tv_max(blend->width, 1), 1) : 1;
  for (int64_t output = 0; output < blend->output_count; output += together) {
    for (int64_t first = 0; first < blend->width; first += CHUNK) {
      tv_reduce_blend part = {.x = tv_real_address(blend->x, types.from, first),
                              .offsets = blend->offsets + output * blend->tap_count,
                              .weights = blend->weights + output * blend->tap_count,
                              .tap_count = blend->tap_count,
                              .output_count = tv_min(together, blend->output_count - output),
                              .width = tv_min(CHUNK, blend->width - first)};
      const tv_columns run = tv_dense_run(part.output_count * part.width);
      part.y = tv_staging_room(staging, &target, output * pitch + first, run).data;
      if (types.from == types.computed) {
        blend_as_is(types.computed, &part);
      } else if (part.width >= LEAST_CONVERTED && part.tap_count <= TV_SUM_BLOCK) {
        blend_converting(types, &part);
      } else {
        blend_elements(types.from, types.computed, &part);
      }
      if (types.rounds && tv_dtype_is_integer(types.to)) {
        round_to_integers(types, part.y, run.length);
      }
      tv_staging_write(staging, &target, output * pitch + first, run);
    }
  }
}

// A piece is some whole outputs, or part of a wide one.
void tv_paced_blend(tv_pace *pace, tv_blend_types types, const tv_reduce_blend *blend) {
  const int64_t taps = blend->tap_count;
  const int64_t pitch = blend->width + blend->y_gap;
  const int64_t widest = tv_max(TV_PACE_COST / taps / LEAST_CONVERTED * LEAST_CONVERTED, 1);
  for (int64_t first = 0; first < blend->width && !tv_pace_stops(pace, 0); first += widest) {
    const int64_t width = tv_min(widest, blend->width - first);
    TV_FOR_PIECES (output, count, blend->output_count, taps * width, pace) {
      tv_blend(types, &(tv_reduce_blend){
                          tv_real_address(blend->x, types.from, first), blend->offsets + output * taps,
                          blend->weights + output * taps, taps, count, width,
                          tv_real_address(blend->y, types.to, output * pitch + first), pitch - width});
    }
  }
}
