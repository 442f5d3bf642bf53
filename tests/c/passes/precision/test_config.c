#include "check.h"
#include "passes/precision/rules.h"

static void test_the_text_ends_at_its_size(void) {
  tv_precision_rules rules = {0};
  const char text[] =
      "\xEF\xBB\xBF[execution_plan]\r\ngr\xC3\xB6\xC3\x9F"
      "e=half\xFF";
  CHECK(tv_precision_parse_config(&rules, text, strlen(text) - 1) == TV_OK);
  if (CHECK_EQUAL(rules.rules.count, 1)) {
    CHECK_TEXT(rules.rules.items[0].key, "größe");
    CHECK_EQUAL(rules.rules.items[0].dtype, TV_FLOAT16);
    CHECK_EQUAL(rules.rules.items[0].line, 2);
  }
  tv_region_free(&rules.region);
}

static void check_refused(const char *text, size_t size, int line) {
  tv_precision_rules rules = {0};
  tv_status status = tv_precision_parse_config(&rules, text, size);
  if (CHECK(status != TV_OK)) {
    CHECK_EQUAL(tv_status_code(status), TV_CONFIG_ERROR);
    CHECK_TEXT(
        tv_status_message(status),
        tv_phrase_format("config, line %d: this is not UTF-8 text; save the file as UTF-8", line).text);
  }
  tv_status_free(status);
  tv_region_free(&rules.region);
}

#define CHECK_REFUSED(literal, line) check_refused(literal, sizeof(literal) - 1, line)

static void test_other_encodings_are_refused_with_their_line(void) {
  CHECK_REFUSED("a=half\r\n\r\n# Gr\xF6\xDF\n", 3);  // Windows-1252
  CHECK_REFUSED("\xFF\xFEx\0=\0", 1);                // UTF-16
  CHECK_REFUSED("x\0=\0", 1);                        // UTF-16 without a byte-order mark
  CHECK_REFUSED("a=half\r\xC0\xAF=half", 2);         // An overlong form
  CHECK_REFUSED("\n\xED\xA0\x80=half", 2);           // A surrogate
  CHECK_REFUSED("\n\n# \xE5\xB1", 3);                // A character cut short
}

int main(void) {
  RUN(test_the_text_ends_at_its_size);
  RUN(test_other_encodings_are_refused_with_their_line);
  return check_report();
}
