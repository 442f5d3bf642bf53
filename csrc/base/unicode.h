// Code points: UTF-8, white space and case. Case is Unicode's simple mapping, whatever the process's locale.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define TV_LAST_CODE_POINT 0x10ffff

// Reads one code point, at `*cursor` below `end`, and moves on. A stray byte b reads as 0xdc00 + b, as in
// Python's "surrogateescape", and is written back as it was.
int32_t tv_utf8_read(const char **cursor, const char *end);
// Whether no byte is stray.
bool tv_utf8_is_valid(const char *begin, const char *end);
// Returns the end of what was written.
char *tv_utf8_write(int32_t point, char *target);

// As Python's str.isspace.
bool tv_unicode_is_space(int32_t point);

// False if the C library has no UTF-8 locale. Then only ASCII letters change their case.
bool tv_unicode_knows_case(void);
int32_t tv_unicode_lower(int32_t point);
int32_t tv_unicode_upper(int32_t point);
