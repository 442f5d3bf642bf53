#include "base/allocator.h"
#include "base/array.h"
#include "base/map.h"
#include "base/text.h"
#include "check.h"

static bool is_limit_error(tv_status status) {
  const bool matches = status != TV_OK && tv_status_code(status) == TV_LIMIT_ERROR;
  tv_status_free(status);
  return matches;
}

static void test_sizes_that_overflow_are_refused(void) {
  tv_region region = {0};
  tv_blob *blob = NULL;
  CHECK(tv_allocate(SIZE_MAX / 2 + 2, 2) == NULL);
  CHECK(tv_allocate_aligned(SIZE_MAX) == NULL);
  CHECK(tv_pages_map(SIZE_MAX - 100) == NULL);
  CHECK(tv_region_allocate(&region, SIZE_MAX / 8 + 2, 8) == NULL);
  CHECK(tv_region_allocate(&region, SIZE_MAX - 3, 1) == NULL);
  CHECK(tv_region_text(&region, "", SIZE_MAX) == NULL);
  CHECK(is_limit_error(tv_blob_allocate(SIZE_MAX - 3, &blob)));
}

static void test_a_region_gives_zeroed_aligned_memory_that_does_not_overlap(void) {
  enum { COUNT = 300 };
  const int64_t blocks = tv_memory_live_blocks();
  _Alignas(16) char buffer[256];
  memset(buffer, 1, sizeof buffer);
  tv_region region = tv_region_over(buffer, sizeof buffer);
  unsigned char *pieces[COUNT];
  size_t sizes[COUNT];
  for (size_t index = 0; index < COUNT; index++) {
    sizes[index] = index * index * index % (index % 7 == 0 ? 70000 : 100);
    pieces[index] = tv_region_allocate(&region, sizes[index], 1);
    CHECK(pieces[index] != NULL && (uintptr_t)pieces[index] % 16 == 0);
    for (size_t byte = 0; byte < sizes[index]; byte++) {
      CHECK_EQUAL(pieces[index][byte], 0);
      pieces[index][byte] = (unsigned char)(index | 1);
    }
  }
  for (size_t index = 0; index < COUNT; index++) {
    for (size_t byte = 0; byte < sizes[index]; byte++) {
      CHECK_EQUAL(pieces[index][byte], (unsigned char)(index | 1));
    }
  }
  CHECK_TEXT(tv_region_format(&region, "%s %d", "node", 7), "node 7");
  CHECK_TEXT(tv_region_text(&region, "abc", 2), "ab");
  CHECK(tv_memory_live_blocks() > blocks);
  tv_region_free(&region);
  CHECK_EQUAL(tv_memory_live_blocks(), blocks);
}

static void test_containers_keep_their_contents_when_they_cannot_grow(void) {
  enum { COUNT = 2000 };
  static int keys[COUNT];
  TV_ARRAY(int) array = {0};
  tv_map map = {0};
  int failures = 0;
  for (int index = 0; index < COUNT; index++) {
    keys[index] = index * 256;
    tv_memory_fail_after(0);
    if (is_limit_error(TV_ARRAY_PUSH(&array, index))) {
      failures++;
      const tv_status again = TV_ARRAY_PUSH(&array, index);
      CHECK(again == TV_OK);
    }
    tv_memory_fail_after(0);
    if (is_limit_error(tv_map_put(&map, &keys[index], sizeof(int), &keys[index]))) {
      failures++;
      CHECK(tv_map_put(&map, &keys[index], sizeof(int), &keys[index]) == TV_OK);
    }
  }
  tv_memory_fail_after(-1);
  CHECK(failures > 4 && failures < 40);
  for (int index = 0; index < COUNT; index++) {
    CHECK_EQUAL(array.items[index], index);
    CHECK(tv_map_get(&map, &(int){index * 256}, sizeof(int)) == &keys[index]);
    CHECK(tv_map_get(&map, &(int){index * 256 + 1}, sizeof(int)) == NULL);
  }
  tv_free(array.items);
  tv_map_free(&map);
}

static void test_an_error_survives_a_lack_of_memory(void) {
  for (int count = 0; count < 4; count++) {
    tv_memory_fail_after(count);
    tv_status status = tv_status_context(tv_fail(TV_MODEL_ERROR, "%0300d", 1), "node %0300d", 2);
    const bool failed = tv_memory_fail_after(-1) < 0;
    CHECK(failed || strlen(tv_status_message(status)) == strlen("node : ") + 600);
    CHECK(tv_status_code(status) == TV_MODEL_ERROR || (failed && tv_status_code(status) == TV_LIMIT_ERROR));
    tv_status_free(status);
  }
}

static void test_a_lease_is_recycled_limited_and_may_outlive_its_allocator(void) {
  const int64_t blocks = tv_memory_live_blocks();
  tv_allocator *allocator = NULL;
  tv_blob *first = NULL;
  tv_blob *second = NULL;
  if (!CHECK(tv_allocator_create(10000, 0, &allocator) == TV_OK &&
             tv_allocator_lease(allocator, 6000, &first) == TV_OK)) {
    return;
  }
  const void *memory = first->data;
  CHECK(is_limit_error(tv_allocator_lease(allocator, 6000, &second)));
  tv_blob_release(first);
  CHECK(tv_allocator_lease(allocator, 5000, &second) == TV_OK && second->data == memory);
  CHECK_EQUAL(tv_allocator_get_usage(allocator).in_use, 5000);
  CHECK_EQUAL(tv_allocator_get_usage(allocator).peak, 6000);
  tv_allocator_release(allocator);
  memset(second->data, 1, second->size);
  tv_blob_release(second);
  CHECK_EQUAL(tv_memory_live_blocks(), blocks);
}

int main(void) {
  RUN(test_sizes_that_overflow_are_refused);
  RUN(test_a_region_gives_zeroed_aligned_memory_that_does_not_overlap);
  RUN(test_containers_keep_their_contents_when_they_cannot_grow);
  RUN(test_an_error_survives_a_lack_of_memory);
  RUN(test_a_lease_is_recycled_limited_and_may_outlive_its_allocator);
  return check_report();
}
