// The C tests' harness. A test program is
//
//   static void test_sums_are_exact(void) { CHECK(1 + 1 == 2); }
//   int main(void) { RUN(test_sums_are_exact); return check_report(); }
//
// A failed check prints its place and lets the test go on. Each macro yields whether its check held.
#pragma once

#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define RUN(test) check_run(#test, test)
#define CHECK(condition) check_that((condition), __FILE__, __LINE__, "%s", #condition)
#define CHECK_MESSAGE(condition, ...) check_that((condition), __FILE__, __LINE__, __VA_ARGS__)
#define CHECK_EQUAL(actual, expected) \
  check_equal((int64_t)(actual), (int64_t)(expected), __FILE__, __LINE__, #actual)
#define CHECK_TEXT(actual, expected) check_text((actual), (expected), __FILE__, __LINE__, #actual)
// Within an absolute tolerance. Equal infinities match, and so do two NaNs.
#define CHECK_NEAR(actual, expected, tolerance) \
  check_near((actual), (expected), (tolerance), __FILE__, __LINE__, #actual)

enum { CHECK_MAX_MESSAGES = 5 };  // a test; a loop that fails once usually fails thousands of times

static struct {
  int passed;
  int failed;
  int64_t failed_checks;  // in the running test
  const char *test;
  char context[200];
  uint64_t random;
} check_state;

// Says which case the following checks belong to, for their failure messages.
__attribute__((format(printf, 1, 2))) static inline void check_context(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(check_state.context, sizeof check_state.context, format, arguments);
  va_end(arguments);
}

__attribute__((format(printf, 4, 5))) static inline bool check_that(bool holds, const char *file, int line,
                                                                    const char *format, ...) {
  if (!holds && check_state.failed_checks++ < CHECK_MAX_MESSAGES) {
    printf("%s:%d: %s failed: ", file, line, check_state.test);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("  %s\n", check_state.context);
  }
  return holds;
}

static inline bool check_equal(int64_t actual, int64_t expected, const char *file, int line,
                               const char *what) {
  return check_that(actual == expected, file, line, "%s is %lld, not %lld", what, (long long)actual,
                    (long long)expected);
}

static inline bool check_text(const char *actual, const char *expected, const char *file, int line,
                              const char *what) {
  actual = actual != NULL ? actual : "(null)";
  return check_that(strcmp(actual, expected) == 0, file, line, "%s is \"%s\", not \"%s\"", what, actual,
                    expected);
}

static inline bool check_near(double actual, double expected, double tolerance, const char *file, int line,
                              const char *what) {
  bool near = isfinite(expected) ? fabs(actual - expected) <= tolerance
                                 : actual == expected || (isnan(actual) && isnan(expected));
  return near || check_that(false, file, line, "%s is %.9g, not %.9g", what, actual, expected);
}

// Uniform in [-1, 1). Every test sees the same sequence.
static inline float check_random(void) {
  check_state.random = check_state.random * 6364136223846793005U + 1442695040888963407U;
  return (float)(check_state.random >> 40) * 0x1p-23F - 1.0F;
}

static inline void check_run(const char *name, void (*test)(void)) {
  check_state.test = name;
  check_state.failed_checks = 0;
  check_state.context[0] = '\0';
  check_state.random = 1;
  test();
  check_state.passed += check_state.failed_checks == 0;
  check_state.failed += check_state.failed_checks != 0;
}

// Prints the last line, and returns the program's exit status.
static inline int check_report(void) {
  printf("%d passed, %d failed\n", check_state.passed, check_state.failed);
  return check_state.failed != 0;
}
