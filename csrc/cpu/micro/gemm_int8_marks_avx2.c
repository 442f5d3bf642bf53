// Sorts the steps of a panel by the size of their weights, as gemm_int8.h describes.
#include <immintrin.h>
#include <string.h>

#include "base/checked.h"
#include "cpu/micro/gemm_int8.h"

enum {
  LANES = 8,
  MOST_VECTORS = 2,
  SAFE_SUM = 128,  // 255 times a larger sum of weights does not fit 16 bits
  PARTNERS = 16,   // that are tried for a step
};

// In each 16-bit lane of a step, the sum of the positive weights, and that of the negative ones' magnitudes.
typedef struct step_sizes {
  __m256i sums[2 * MOST_VECTORS];
} step_sizes;

static __m256i add_neighbours(__m256i bytes) {
  return _mm256_maddubs_epi16(bytes, _mm256_set1_epi8(1));
}

static step_sizes measure(const __m256i *weights, int64_t vectors) {
  step_sizes sizes = {0};
  for (int64_t v = 0; v < vectors; v++) {
    const __m256i bytes = _mm256_loadu_si256(weights + v);
    sizes.sums[2 * v] = add_neighbours(_mm256_max_epi8(bytes, _mm256_setzero_si256()));
    sizes.sums[2 * v + 1] = add_neighbours(_mm256_abs_epi8(_mm256_min_epi8(bytes, _mm256_setzero_si256())));
  }
  return sizes;
}

static bool fit_together(const step_sizes *a, const step_sizes *b) {
  __m256i largest = _mm256_setzero_si256();
  for (int i = 0; i < 2 * MOST_VECTORS; i++) {
    largest = _mm256_max_epi16(largest, _mm256_add_epi16(a->sums[i], b->sums[i]));
  }
  return _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(SAFE_SUM))) == 0;
}

// A large step's products fall short by 128 w for a positive weight, and by 127 w for a negative one.
static void add_corrections(const step_sizes *sizes, int64_t vectors, __m256i *corrections) {
  for (int64_t v = 0; v < vectors; v++) {
    const __m256i missing =
        _mm256_add_epi32(_mm256_madd_epi16(sizes->sums[2 * v], _mm256_set1_epi16(128)),
                         _mm256_madd_epi16(sizes->sums[2 * v + 1], _mm256_set1_epi16(-127)));
    _mm256_storeu_si256(corrections + v, _mm256_add_epi32(_mm256_loadu_si256(corrections + v), missing));
  }
}

static void mark_run(const __m256i *weights, int steps, int64_t vectors, uint8_t *marks,
                     __m256i *corrections) {
  static const step_sizes nothing;
  step_sizes sizes[TV_INT8_RUN_STEPS];
  int kinds[TV_INT8_RUN_STEPS];
  for (int step = 0; step < steps; step++) {
    sizes[step] = measure(weights + step * vectors, vectors);
    kinds[step] = fit_together(&sizes[step], &nothing) ? TV_INT8_SMALL : TV_INT8_LARGE;
    if (kinds[step] == TV_INT8_LARGE) {
      add_corrections(&sizes[step], vectors, corrections);
    }
  }
  for (int step = 0; step < steps; step++) {
    for (int other = step + 1; kinds[step] == TV_INT8_SMALL && other < steps && other <= step + PARTNERS;
         other++) {
      if (kinds[other] == TV_INT8_SMALL && fit_together(&sizes[step], &sizes[other])) {
        kinds[step] = kinds[other] = TV_INT8_PAIRED;
        *marks++ = (uint8_t)(TV_INT8_PAIRED + step);
        *marks++ = (uint8_t)(TV_INT8_PAIRED + other);
      }
    }
  }
  for (int kind = TV_INT8_SMALL; kind <= TV_INT8_LARGE; kind += TV_INT8_RUN_STEPS) {
    for (int step = 0; step < steps; step++) {
      if (kinds[step] == kind) {
        *marks++ = (uint8_t)(kind + step);
      }
    }
  }
}

void tv_gemm_int8_mark_avx2(int8_t *panel, int64_t segments, int64_t steps, int64_t lanes, uint8_t *marks) {
  const int64_t vectors = lanes / LANES;
  __m256i *corrections = (__m256i *)panel - vectors;
  memset(corrections, 0, (size_t)vectors * sizeof *corrections);
  for (int64_t segment = 0; segment < segments; segment++) {
    for (int64_t first = 0; first < steps; first += TV_INT8_RUN_STEPS) {
      const int64_t step = segment * steps + first;
      mark_run((const __m256i *)panel + step * vectors, (int)tv_min(steps - first, TV_INT8_RUN_STEPS),
               vectors, marks + step, corrections);
    }
  }
}
