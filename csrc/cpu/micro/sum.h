// Long sums. Each addition rounds at the size of the total so far, so one chain of millions of terms loses
// most of its digits. Vector code adds a block of terms at a time (see tv_vec_carry), and plain loops over
// doubles keep what each addition loses.
#pragma once

#include <math.h>

enum { TV_SUM_BLOCK = 256 };

typedef struct tv_sum {
  double rounded;
  double lost;
} tv_sum;

// Knuth's two-sum. The next addition waits for only one of its operations, so it costs a loop little.
static inline void tv_sum_add(tv_sum *sum, double term) {
  const double rounded = sum->rounded + term;
  const double taken = rounded - sum->rounded;
  sum->lost += (sum->rounded - (rounded - taken)) + (term - taken);
  sum->rounded = rounded;
}

static inline double tv_sum_value(tv_sum sum) {
  return isfinite(sum.lost) ? sum.rounded + sum.lost : sum.rounded;
}

// The mean and variance of some pieces together. The sums are about the first piece's mean, so that a large
// offset does not swamp the variance.
typedef struct tv_moments {
  double count;
  double origin;
  tv_sum sum;
  tv_sum squares;
} tv_moments;

// `squares` is the sum of the piece's squared deviations from its own mean.
static inline void tv_moments_add(tv_moments *moments, double count, double mean, double squares) {
  moments->origin = moments->count > 0 ? moments->origin : mean;
  moments->count += count;
  mean -= moments->origin;
  tv_sum_add(&moments->sum, count * mean);
  tv_sum_add(&moments->squares, squares + count * mean * mean);
}

static inline double tv_moments_mean(const tv_moments *moments) {
  return moments->origin + tv_sum_value(moments->sum) / moments->count;
}

static inline double tv_moments_variance(const tv_moments *moments) {
  const double shift = tv_sum_value(moments->sum) / moments->count;
  const double variance = tv_sum_value(moments->squares) / moments->count - shift * shift;
  return variance < 0 ? 0 : variance;
}
