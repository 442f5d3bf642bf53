// This program is linked without a build id, as an application with libtolva.a in it may be.
#include "backend/packed_image.h"
#include "check.h"

static void test_a_build_that_cannot_be_told_from_others_writes_no_image(void) {
  FILE *stream = tmpfile();
  const float weights[4] = {0};
  tv_packed_form form = {.identity = 1, .packing = 2, .bytes = sizeof weights};
  CHECK(tv_packed_image_write(stream, "portable", &form, (const void *[]){weights}, 1));
  CHECK_EQUAL(ftell(stream), 0);
  (void)fclose(stream);
}

int main(void) {
  RUN(test_a_build_that_cannot_be_told_from_others_writes_no_image);
  return check_report();
}
