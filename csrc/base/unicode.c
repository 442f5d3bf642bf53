#include "base/unicode.h"

#include <locale.h>
#include <pthread.h>
#include <wctype.h>

#define STRAY_BYTES 0xdc00

// The smallest code point that needs that many bytes after its first.
static const int32_t smallest[] = {0, 0x80, 0x800, 0x10000};

int32_t tv_utf8_read(const char **cursor, const char *end) {
  const uint8_t *bytes = (const uint8_t *)(*cursor)++;
  if (bytes[0] < 0x80) {
    return bytes[0];
  }
  const int more = (bytes[0] >= 0xc0) + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
  bool valid = more > 0 && bytes[0] < 0xf8 && more <= end - *cursor;
  int32_t point = bytes[0] & (0x3f >> more);
  for (int index = 1; valid && index <= more; index++) {
    valid = (bytes[index] & 0xc0) == 0x80;
    point = point << 6 | (bytes[index] & 0x3f);
  }
  if (!valid || point < smallest[more] || point > TV_LAST_CODE_POINT || (point >= 0xd800 && point < 0xe000)) {
    return STRAY_BYTES + bytes[0];
  }
  *cursor += more;
  return point;
}

static bool is_stray(int32_t point) {
  return (point & ~0xff) == STRAY_BYTES;
}

bool tv_utf8_is_valid(const char *begin, const char *end) {
  while (begin < end) {
    if (is_stray(tv_utf8_read(&begin, end))) {
      return false;
    }
  }
  return true;
}

char *tv_utf8_write(int32_t point, char *target) {
  if (point < 0x80 || is_stray(point)) {
    *target = (char)point;
    return target + 1;
  }
  const int more = 1 + (point >= smallest[2]) + (point >= smallest[3]);
  *target++ = (char)(0xff80 >> more | point >> 6 * more);
  for (int index = more - 1; index >= 0; index--) {
    *target++ = (char)(0x80 | (point >> 6 * index & 0x3f));
  }
  return target;
}

bool tv_unicode_is_space(int32_t point) {
  return (point >= '\t' && point <= '\r') || (point >= 0x1c && point <= ' ') || point == 0x85 ||
         point == 0xa0 || point == 0x1680 || (point >= 0x2000 && point <= 0x200a) || point == 0x2028 ||
         point == 0x2029 || point == 0x202f || point == 0x205f || point == 0x3000;
}

// Opened once, and kept for the life of the process.
static locale_t utf8_locale;

static void open_locale(void) {
  utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
  if (!utf8_locale) {
    utf8_locale = newlocale(LC_CTYPE_MASK, "en_US.UTF-8", (locale_t)0);
  }
}

bool tv_unicode_knows_case(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_locale);
  return utf8_locale != (locale_t)0;
}

int32_t tv_unicode_lower(int32_t point) {
  if (point < 0x80 || !tv_unicode_knows_case()) {
    return point >= 'A' && point <= 'Z' ? point - 'A' + 'a' : point;
  }
  return (int32_t)towlower_l((wint_t)point, utf8_locale);
}

int32_t tv_unicode_upper(int32_t point) {
  if (point < 0x80 || !tv_unicode_knows_case()) {
    return point >= 'a' && point <= 'z' ? point - 'a' + 'A' : point;
  }
  return (int32_t)towupper_l((wint_t)point, utf8_locale);
}
