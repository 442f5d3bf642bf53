// The discrete Fourier transform of any length in O(n log n), in doubles.
//
// A length with only small prime factors takes Stockham's algorithm, one pass for each factor. Any other is
// turned into a convolution of such a length, after Bluestein.
#pragma once

#include <stdint.h>

#include "base/region.h"
#include "base/threads.h"

typedef struct tv_complex {
  double real;
  double imaginary;
} tv_complex;

typedef struct tv_fft {
  int64_t length;
  int64_t padded;            // The length of the passes: `length`, or that of the convolution.
  const tv_complex *roots;   // Of unity: e^(-2 pi i k / padded).
  const tv_complex *chirp;   // For the convolution, or else NULL.
  const tv_complex *filter;  // The transform of the chirp's conjugate.
} tv_fft;

// If the pace stops, this and tv_fft_run leave numbers of no meaning.
TV_MUST_USE tv_status tv_fft_create(int64_t length, tv_region *region, tv_pace *pace, tv_fft *out_fft);

// Transforms the first `length` items of `work`, which has room for 2 * padded. Returns where in it the
// result is.
tv_complex *tv_fft_run(const tv_fft *fft, tv_complex *work, tv_pace *pace);
