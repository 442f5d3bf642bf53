// Decides from its weights whether a filter may take Winograd's method.
//
// The guard on tiles knows one magnitude for each pixel. That speaks for every output channel only if each
// of them has weight on every tap and on every input channel, as trained filters do. A masked, pruned or
// identity filter has a smaller window than its shape says.
#include "cpu/conv/winograd.h"
#include "cpu/simd/vec.h"
#include "tensor/numbers.h"

enum {
  KERNELS_AT_ONCE = 8,  // whose taps are summed side by side
  // A few weights are zero by chance, above all in float16.
  FEW_ZEROS = 4,
  WEIGHTS_PER_ZERO = 8192,
};

// Between the strongest tap and the weakest. In ResNets they reach 9 and 56.
static const float MAX_OUTPUT_IMBALANCE = 32;
static const float MAX_INPUT_IMBALANCE = 256;
// A weight is faint below this part of what its output channel's scale and its input channel's share predict.
// Chance makes 0.3% of trained weights so, and dying channels up to 21% of an output's in ResNets.
static const float FAINT = 0x1p-8F;
static const float MAX_FAINT_SHARE = 1.0F / 3;
// Of the summed magnitudes of an output channel's weights. The guard passes no input from 2^64 on, so no
// product overflows.
static const float MAX_TOTAL = 0x1p40F;
static const float DEAD_TOTAL = 0x1p-100F;
// For float16: the transform at most doubles the sum of a kernel's weights, and may divide a typical one by
// 100.
static const float MAX_HALF_TOTAL = 0x1p14F;
static const float MIN_HALF_MEAN = 0x1p-10F;

int64_t tv_winograd_survey_bytes(const tv_conv_filter *filter) {
  const tv_conv_channels *channels = &filter->channels;
  const int64_t working = (channels->inputs + KERNELS_AT_ONCE) * tv_conv_taps(filter) + channels->outputs;
  return (int64_t)sizeof(tv_winograd_survey) +
         (channels->groups * channels->inputs + working) * (int64_t)sizeof(float);
}

static void add_magnitudes(float *sums, const float *weights, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec magnitudes = tv_vec_abs(tv_vec_load_up_to(weights + i, count - i));
    tv_vec_store_up_to(
        sums + i, tv_vec_fma(magnitudes, tv_vec_broadcast(factor), tv_vec_load_up_to(sums + i, count - i)),
        count - i);
  }
}

static int64_t count_zeros(const float *weights, int64_t count) {
  int64_t zeros = 0;
  int64_t i = 0;
  for (; i + KERNELS_AT_ONCE <= count; i += KERNELS_AT_ONCE) {
    int found = 0;
    for (int lane = 0; lane < KERNELS_AT_ONCE; lane++) {
      found += weights[i + lane] == 0;
    }
    zeros += found;
  }
  for (; i < count; i++) {
    zeros += weights[i] == 0;
  }
  return zeros;
}

static float count_below(const float *weights, const float *bounds, int64_t count, float factor) {
  tv_vec found = tv_vec_zero();
  for (int64_t i = 0; i < count; i += TV_VEC_WIDTH) {
    const tv_vec magnitudes = tv_vec_abs(tv_vec_load_up_to(weights + i, count - i));
    const tv_vec bound = tv_vec_mul(tv_vec_load_up_to(bounds + i, count - i), tv_vec_broadcast(factor));
    found =
        tv_vec_add(found, tv_vec_select(tv_vec_less(magnitudes, bound), tv_vec_broadcast(1), tv_vec_zero()));
  }
  return tv_vec_sum(found);
}

// Whether an output channel all but ignores many inputs that others read. Those could fill a hole in its own.
static bool has_narrow_output(const tv_conv_channels *channels, const float *weights, int64_t count,
                              const float *shares, const float *totals, int64_t live_outputs) {
  for (int64_t output = 0; output < channels->outputs; output++, weights += channels->w_output_stride) {
    if (totals[output] >= DEAD_TOTAL &&
        count_below(weights, shares, count, FAINT * totals[output] / (float)live_outputs) >
            MAX_FAINT_SHARE * (float)count) {
      return true;
    }
  }
  return false;
}

typedef struct tap_sums {
  float total;
  float weakest;
  float strongest;
} tap_sums;

static tap_sums compare_taps(const float *magnitudes, int64_t kernels, int64_t taps) {
  tap_sums sums = {0, INFINITY, 0};
  for (int64_t tap = 0; tap < taps; tap++) {
    float sum = 0;
    for (int64_t kernel = 0; kernel < kernels; kernel++) {
      sum += magnitudes[kernel * taps + tap];
    }
    sums = (tap_sums){sums.total + sum, fminf(sums.weakest, sum), fmaxf(sums.strongest, sum)};
  }
  return sums;
}

static tap_sums measure_output(const float *weights, int64_t count, int64_t taps, float *working) {
  const int64_t step = KERNELS_AT_ONCE * taps;
  memset(working, 0, (size_t)step * sizeof(float));
  for (int64_t first = 0; first < count; first += step) {
    add_magnitudes(working, weights + first, tv_min(step, count - first), 1);
  }
  return compare_taps(working, KERNELS_AT_ONCE, taps);
}

static bool survey_group(const tv_conv_filter *filter, bool is_coarse, const float *weights, float *shares,
                         float *out_importance, float *largest_total) {
  const tv_conv_channels *channels = &filter->channels;
  const int64_t taps = tv_conv_taps(filter);
  const int64_t count = channels->inputs * taps;
  float *totals = shares + count + KERNELS_AT_ONCE * taps;
  int64_t live_outputs = 0;
  int64_t zeros = 0;
  // Every output channel has the same say in the shares, whatever its scale.
  memset(shares, 0, (size_t)count * sizeof(float));
  for (int64_t output = 0; output < channels->outputs; output++) {
    const float *own = weights + output * channels->w_output_stride;
    const tap_sums sums = measure_output(own, count, taps, shares + count);
    totals[output] = sums.total;
    if (sums.total < DEAD_TOTAL) {
      continue;
    }
    if (!(sums.total <= MAX_TOTAL) || sums.strongest > MAX_OUTPUT_IMBALANCE * sums.weakest ||
        (!is_coarse && tv_are_scaled_integers(own, count))) {
      return false;
    }
    add_magnitudes(shares, own, count, 1 / sums.total);
    zeros += count_zeros(own, count);
    live_outputs++;
    *largest_total = fmaxf(*largest_total, sums.total);
  }
  float largest = 0;
  for (int64_t input = 0; input < channels->inputs; input++) {
    const tap_sums sums = compare_taps(shares + input * taps, 1, taps);
    if (sums.strongest > MAX_INPUT_IMBALANCE * sums.weakest) {
      return false;
    }
    zeros -= sums.total == 0 ? live_outputs * taps : 0;
    out_importance[input] = sums.total;
    largest = fmaxf(largest, sums.total);
  }
  for (int64_t input = 0; input < channels->inputs && largest > 0; input++) {
    const float share = out_importance[input] / largest;
    out_importance[input] = share * share;
  }
  return live_outputs > 0 && (is_coarse || zeros <= FEW_ZEROS + live_outputs * count / WEIGHTS_PER_ZERO) &&
         !has_narrow_output(channels, weights, count, shares, totals, live_outputs);
}

void tv_winograd_survey_filter(const tv_conv_filter *filter, bool is_coarse, const float *weights,
                               tv_winograd_survey *out_survey) {
  const tv_conv_channels *channels = &filter->channels;
  float *working = out_survey->importance + channels->groups * channels->inputs;
  out_survey->suits = out_survey->fits_halves = true;
  for (int64_t group = 0; group < channels->groups && out_survey->suits; group++) {
    float total = 0;
    out_survey->suits =
        survey_group(filter, is_coarse, weights + channels->w_offset + group * channels->w_group_stride,
                     working, out_survey->importance + group * channels->inputs, &total);
    out_survey->fits_halves &=
        total <= MAX_HALF_TOTAL && total >= MIN_HALF_MEAN * (float)(channels->inputs * tv_conv_taps(filter));
  }
}
