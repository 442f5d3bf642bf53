// Waiting for another thread, with no state in the kernel or the C library that a fork could leave broken.
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

// One turn of a spinning loop.
static inline void tv_wait_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Sleeps while `word` holds `value`. May return early.
static inline void tv_wait_while(atomic_uint *word, unsigned value) {
#ifdef __linux__
  (void)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
#else
  if (atomic_load(word) == value) {
    (void)nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
  }
#endif
}

// The same, but for no more than a few milliseconds.
static inline void tv_wait_briefly_while(atomic_uint *word, unsigned value) {
#ifdef __linux__
  (void)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, &(struct timespec){.tv_nsec = 5000000}, NULL, 0);
#else
  tv_wait_while(word, value);
#endif
}

// Call it after changing the word.
static inline void tv_wake_all(atomic_uint *word) {
#ifdef __linux__
  (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
#else
  (void)word;
#endif
}
