#include <pthread.h>
#include <stdint.h>

#include "base/call_stack.h"
#include "check.h"

enum { SMALL_BYTES = 256 << 10, DEEP_BYTES = 2 << 20 };

typedef struct places {
  uintptr_t own;
  uintptr_t large;
  uintptr_t back;
  int rounds;
} places;

static bool are_near(uintptr_t a, uintptr_t b) {
  return (a > b ? a - b : b - a) < SMALL_BYTES;
}

static tv_status go_deep(void *context);

static tv_status come_back(void *context) {
  places *seen = context;
  seen->back = (uintptr_t)__builtin_frame_address(0);
  return ++seen->rounds < 3 ? tv_on_large_stack(go_deep, seen) : tv_fail(TV_STOPPED, "deep enough");
}

static tv_status go_deep(void *context) {
  places *seen = context;
  seen->large = (uintptr_t)__builtin_frame_address(0);
  volatile char filling[DEEP_BYTES];
  for (size_t index = 0; index < sizeof filling; index += 1024) {
    filling[index] = 1;
  }
  tv_status status = tv_on_own_stack(come_back, seen);
  CHECK_EQUAL(filling[0], 1);
  return status;
}

static void *work_on_a_small_stack(void *context) {
  places *seen = context;
  seen->own = (uintptr_t)__builtin_frame_address(0);
  tv_status status = tv_on_large_stack(go_deep, seen);
  CHECK_EQUAL(tv_status_code(status), TV_STOPPED);
  tv_status_free(status);
  return NULL;
}

static void test_a_small_thread_goes_back_and_forth_between_its_stack_and_large_ones(void) {
  pthread_attr_t attributes;
  pthread_t thread;
  places seen = {0};
  CHECK_EQUAL(pthread_attr_init(&attributes), 0);
  CHECK_EQUAL(pthread_attr_setstacksize(&attributes, SMALL_BYTES), 0);
  CHECK_EQUAL(pthread_create(&thread, &attributes, work_on_a_small_stack, &seen), 0);
  CHECK_EQUAL(pthread_join(thread, NULL), 0);
  CHECK_EQUAL(pthread_attr_destroy(&attributes), 0);
  CHECK_EQUAL(seen.rounds, 3);
  CHECK(are_near(seen.back, seen.own) && !are_near(seen.large, seen.own));
}

int main(void) {
  RUN(test_a_small_thread_goes_back_and_forth_between_its_stack_and_large_ones);
  return check_report();
}
