#include "cpu/signal/fft.h"

#include <math.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/paced.h"

// A pass of radix r costs r operations for each item; beyond this the convolution is cheaper.
#define LARGEST_RADIX 31
// In simple operations.
#define ROOT_COST 32
#define MULTIPLY_COST 4

static inline tv_complex add(tv_complex a, tv_complex b) {
  return (tv_complex){a.real + b.real, a.imaginary + b.imaginary};
}

static inline tv_complex subtract(tv_complex a, tv_complex b) {
  return (tv_complex){a.real - b.real, a.imaginary - b.imaginary};
}

static inline tv_complex multiply(tv_complex a, tv_complex b) {
  return (tv_complex){a.real * b.real - a.imaginary * b.imaginary,
                      a.real * b.imaginary + a.imaginary * b.real};
}

static inline tv_complex scale(tv_complex a, double factor) {
  return (tv_complex){a.real * factor, a.imaginary * factor};
}

static inline tv_complex times_i(tv_complex a) {
  return (tv_complex){-a.imaginary, a.real};
}

static inline tv_complex conjugate(tv_complex a) {
  return (tv_complex){a.real, -a.imaginary};
}

// e^(-2 pi i k / n), exact at the quarter turns.
static tv_complex root_of_unity(int64_t k, int64_t n) {
  const double angle = M_PI_2 * (double)(4 * k % n) / (double)n;
  tv_complex root = {cos(angle), sin(angle)};
  for (int64_t quarter = 0; quarter < 4 * k / n; quarter++) {
    root = times_i(root);
  }
  return conjugate(root);
}

// 0 if the length has no small factor.
static int64_t next_radix(int64_t length) {
  if (length % 4 == 0) {
    return 4;
  }
  for (int64_t radix = 2; radix <= LARGEST_RADIX; radix++) {
    if (length % radix == 0) {
      return radix;
    }
  }
  return 0;
}

static bool is_smooth(int64_t length) {
  while (length > 1 && next_radix(length) != 0) {
    length /= next_radix(length);
  }
  return length == 1;
}

// Each butterfly reads items `span` apart and writes items `stride` apart, the j-th times roots[j * turn].
typedef struct pass {
  const tv_complex *roots;
  int64_t span;
  int64_t stride;
} pass;

static inline void butterfly_2(const pass *p, const tv_complex *x, tv_complex *y, int64_t turn) {
  y[0] = add(x[0], x[p->span]);
  y[p->stride] = multiply(subtract(x[0], x[p->span]), p->roots[turn]);
}

static inline void butterfly_4(const pass *p, const tv_complex *x, tv_complex *y, int64_t turn) {
  const tv_complex even_sum = add(x[0], x[2 * p->span]);
  const tv_complex even_difference = subtract(x[0], x[2 * p->span]);
  const tv_complex odd_sum = add(x[p->span], x[3 * p->span]);
  const tv_complex odd_difference = times_i(subtract(x[p->span], x[3 * p->span]));
  y[0] = add(even_sum, odd_sum);
  y[p->stride] = multiply(subtract(even_difference, odd_difference), p->roots[turn]);
  y[2 * p->stride] = multiply(subtract(even_sum, odd_sum), p->roots[2 * turn]);
  y[3 * p->stride] = multiply(add(even_difference, odd_difference), p->roots[3 * turn]);
}

// Outputs j and radix - j share their cosines, and their sines up to the sign.
static inline void butterfly_odd(const pass *p, const tv_complex *x, tv_complex *y, int64_t turn,
                                 int64_t radix) {
  tv_complex sums[LARGEST_RADIX / 2 + 1];
  tv_complex differences[LARGEST_RADIX / 2 + 1];
  y[0] = x[0];
  for (int64_t k = 1; k <= radix / 2; k++) {
    sums[k] = add(x[k * p->span], x[(radix - k) * p->span]);
    differences[k] = subtract(x[k * p->span], x[(radix - k) * p->span]);
    y[0] = add(y[0], sums[k]);
  }
  for (int64_t j = 1; j <= radix / 2; j++) {
    tv_complex even = x[0];
    tv_complex odd = {0, 0};
    int64_t power = 0;
    for (int64_t k = 1; k <= radix / 2; k++) {
      power += power + j < radix ? j : j - radix;
      even = add(even, scale(sums[k], p->roots[power * p->span].real));
      odd = add(odd, scale(differences[k], p->roots[power * p->span].imaginary));
    }
    y[j * p->stride] = multiply(add(even, times_i(odd)), p->roots[j * turn]);
    y[(radix - j) * p->stride] = multiply(subtract(even, times_i(odd)), p->roots[(radix - j) * turn]);
  }
}

static void run_butterflies(const pass *p, int64_t radix, int64_t first, int64_t end,
                            const tv_complex *source, tv_complex *target) {
  for (int64_t turn = first - first % p->stride; turn < end; turn += p->stride) {
    const int64_t lanes = tv_min(p->stride, end - turn);
    for (int64_t lane = tv_max(first - turn, 0); lane < lanes; lane++) {
      const tv_complex *x = source + turn + lane;
      tv_complex *y = target + radix * turn + lane;
      if (radix == 4) {
        butterfly_4(p, x, y, turn);
      } else if (radix == 2) {
        butterfly_2(p, x, y, turn);
      } else {
        butterfly_odd(p, x, y, turn, radix);
      }
    }
  }
}

// The passes go back and forth between the two lists. Returns the one that holds the result.
static tv_complex *run_passes(const tv_fft *fft, tv_complex *source, tv_complex *target, tv_pace *pace) {
  for (int64_t stride = 1; stride < fft->padded;) {
    const int64_t radix = next_radix(fft->padded / stride);
    const pass p = {fft->roots, fft->padded / radix, stride};
    TV_FOR_PIECES (first, length, p.span, LARGEST_RADIX, pace) {
      run_butterflies(&p, radix, first, first + length, source, target);
    }
    tv_complex *written = target;
    target = source;
    source = written;
    stride *= radix;
  }
  return source;
}

// Since jk = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution with the chirp's conjugate, between
// two multiplications by the chirp.
static tv_status prepare_convolution(tv_fft *fft, tv_region *region, tv_pace *pace) {
  tv_complex *chirp = TV_REGION_NEW(region, tv_complex, fft->length);
  tv_complex *work = TV_REGION_NEW(region, tv_complex, 2 * fft->padded);
  if (!chirp || !work) {
    return tv_out_of_memory();
  }
  int64_t square = 0;
  for (int64_t k = 0; k < fft->length && !tv_pace_stops(pace, ROOT_COST); k++) {
    chirp[k] = root_of_unity(square, 2 * fft->length);
    square = (square + 2 * k + 1) % (2 * fft->length);
    work[k] = scale(conjugate(chirp[k]), 1 / (double)fft->padded);
    work[(fft->padded - k) % fft->padded] = work[k];
  }
  fft->chirp = chirp;
  fft->filter = run_passes(fft, work, work + fft->padded, pace);
  return TV_OK;
}

tv_status tv_fft_create(int64_t length, tv_region *region, tv_pace *pace, tv_fft *out_fft) {
  *out_fft = (tv_fft){.length = length, .padded = length};
  if (!is_smooth(length)) {
    out_fft->padded = 1;
    while (out_fft->padded < 2 * length - 1) {
      out_fft->padded *= 2;
    }
  }
  TV_TRY(tv_memory_check(4 * (size_t)out_fft->padded * sizeof(tv_complex)));
  tv_complex *roots = TV_REGION_NEW(region, tv_complex, out_fft->padded);
  if (!roots) {
    return tv_out_of_memory();
  }
  for (int64_t k = 0; k < out_fft->padded && !tv_pace_stops(pace, ROOT_COST); k++) {
    roots[k] = root_of_unity(k, out_fft->padded);
  }
  out_fft->roots = roots;
  return out_fft->padded == length ? TV_OK : prepare_convolution(out_fft, region, pace);
}

tv_complex *tv_fft_run(const tv_fft *fft, tv_complex *work, tv_pace *pace) {
  if (!fft->chirp) {
    return run_passes(fft, work, work + fft->padded, pace);
  }
  for (int64_t k = 0; k < fft->length && !tv_pace_stops(pace, MULTIPLY_COST); k++) {
    work[k] = multiply(work[k], fft->chirp[k]);
  }
  tv_paced_zero(pace, work + fft->length, (size_t)(fft->padded - fft->length) * sizeof *work);
  const tv_complex *spectrum = run_passes(fft, work, work + fft->padded, pace);
  // The inverse transform is the forward one between two conjugations.
  for (int64_t k = 0; k < fft->padded && !tv_pace_stops(pace, MULTIPLY_COST); k++) {
    work[k] = conjugate(multiply(spectrum[k], fft->filter[k]));
  }
  tv_complex *result = run_passes(fft, work, work + fft->padded, pace);
  for (int64_t k = 0; k < fft->length && !tv_pace_stops(pace, MULTIPLY_COST); k++) {
    result[k] = multiply(conjugate(result[k]), fft->chirp[k]);
  }
  return result;
}
