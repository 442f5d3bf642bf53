// Measures what no engine can beat: the rate of fused multiply-adds, and of reading memory.
//
// `limits THREADS` prints both, per second, as JSON. limits.py compiles it for one instruction set.
// It shares no code with the engine, so that a fault there cannot lower the bar.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

// Independent sums: enough to hide the latency of every pipe, and few enough to stay in registers.
#if defined(__aarch64__) || defined(__AVX512F__)
#define CHAINS 24
#else
#define CHAINS 12
#endif

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

enum {
  MAX_THREADS = 256,
  TRIALS = 12,
  FMA_STEPS = 1 << 22,
  STREAMS = 4,             // one sequential stream does not fill a core's queue of misses
  BUFFER_BYTES = 1 << 29,  // far more than a cache holds
  HUGE_PAGE_BYTES = 1 << 21,
};

typedef struct {
  const vector *memory;
  size_t count;
  volatile float sink;  // keeps the work from being optimised away
} share;

static void *multiply(void *argument) {
  share *own = argument;
  vector term = (vector){0} + own->sink;
  vector factor = term * 0.5F;
  vector sums[CHAINS];
  for (int chain = 0; chain < CHAINS; chain++) {
    sums[chain] = term + (float)chain;
  }
  for (int step = 0; step < FMA_STEPS; step++) {
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; chain++) {
      sums[chain] = sums[chain] * factor + term;
    }
  }
  for (int chain = 1; chain < CHAINS; chain++) {
    sums[0] += sums[chain];
  }
  own->sink = sums[0][0];
  return NULL;
}

static void *read_memory(void *argument) {
  share *own = argument;
  size_t length = own->count / STREAMS;
  vector sums[STREAMS] = {{0}};
  for (size_t index = 0; index < length; index++) {
#pragma GCC unroll 4
    for (size_t stream = 0; stream < STREAMS; stream++) {
      sums[stream] += own->memory[stream * length + index];
    }
  }
  for (int stream = 1; stream < STREAMS; stream++) {
    sums[0] += sums[stream];
  }
  own->sink = sums[0][0];
  return NULL;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// The shortest time in which all threads do `work` together, or 0 if a thread cannot be started.
static double best_seconds(void *(*work)(void *), share *shares, long threads) {
  double best = 0;
  for (int trial = 0; trial < TRIALS; trial++) {
    pthread_t handles[MAX_THREADS];
    long started = 0;
    double start = now();
    for (; started < threads; started++) {
      shares[started].sink = 1;
      if (pthread_create(&handles[started], NULL, work, &shares[started]) != 0) {
        break;
      }
    }
    for (long thread = 0; thread < started; thread++) {
      pthread_join(handles[thread], NULL);
    }
    if (started < threads) {
      return 0;
    }
    double seconds = now() - start;
    best = trial == 0 || seconds < best ? seconds : best;
  }
  return best;
}

static int fail(const char *message) {
  (void)fprintf(stderr, "limits: %s\n", message);
  return 1;
}

int main(int count, char **arguments) {
  long threads = count == 2 ? strtol(arguments[1], NULL, 10) : 0;
  if (threads < 1 || threads > MAX_THREADS) {
    return fail("give the number of threads, from 1 to 256");
  }
  vector *memory = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES);
  if (memory == NULL) {
    return fail("out of memory");
  }
#ifdef MADV_HUGEPAGE
  (void)madvise(memory, BUFFER_BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 0x3F, BUFFER_BYTES);  // untouched pages would all be one page of zeros

  share shares[MAX_THREADS];
  size_t each = BUFFER_BYTES / sizeof(vector) / (size_t)threads;
  for (long thread = 0; thread < threads; thread++) {
    shares[thread] = (share){.memory = memory + each * (size_t)thread, .count = each};
  }
  double multiplying = best_seconds(multiply, shares, threads);
  double reading = best_seconds(read_memory, shares, threads);
  free(memory);
  if (multiplying == 0 || reading == 0) {
    return fail("cannot start a thread");
  }
  double operations = 2.0 * FMA_STEPS * CHAINS * VECTOR_BYTES / sizeof(float) * (double)threads;
  printf("{\"flops\": %.0f, \"read_bytes\": %.0f}\n", operations / multiplying, BUFFER_BYTES / reading);
  return 0;
}
