#include "tensor/dtype.h"

#include <string.h>

typedef enum family { OTHER, FLOATING, SIGNED_INTEGER, UNSIGNED_INTEGER } family;

static const struct {
  const char *name;
  int bits;
  family family;
} dtypes[TV_DTYPE_COUNT] = {
    [TV_UNDEFINED] = {"undefined", 0, OTHER},
    [TV_FLOAT32] = {"float32", 32, FLOATING},
    [TV_UINT8] = {"uint8", 8, UNSIGNED_INTEGER},
    [TV_INT8] = {"int8", 8, SIGNED_INTEGER},
    [TV_UINT16] = {"uint16", 16, UNSIGNED_INTEGER},
    [TV_INT16] = {"int16", 16, SIGNED_INTEGER},
    [TV_INT32] = {"int32", 32, SIGNED_INTEGER},
    [TV_INT64] = {"int64", 64, SIGNED_INTEGER},
    [TV_STRING] = {"string", 8 * sizeof(void *), OTHER},
    [TV_BOOL] = {"bool", 8, OTHER},
    [TV_FLOAT16] = {"float16", 16, FLOATING},
    [TV_FLOAT64] = {"float64", 64, FLOATING},
    [TV_UINT32] = {"uint32", 32, UNSIGNED_INTEGER},
    [TV_UINT64] = {"uint64", 64, UNSIGNED_INTEGER},
    [TV_COMPLEX64] = {"complex64", 64, OTHER},
    [TV_COMPLEX128] = {"complex128", 128, OTHER},
    [TV_BFLOAT16] = {"bfloat16", 16, FLOATING},
    [TV_FLOAT8E4M3FN] = {"float8_e4m3fn", 8, FLOATING},
    [TV_FLOAT8E4M3FNUZ] = {"float8_e4m3fnuz", 8, FLOATING},
    [TV_FLOAT8E5M2] = {"float8_e5m2", 8, FLOATING},
    [TV_FLOAT8E5M2FNUZ] = {"float8_e5m2fnuz", 8, FLOATING},
    [TV_UINT4] = {"uint4", 4, UNSIGNED_INTEGER},
    [TV_INT4] = {"int4", 4, SIGNED_INTEGER},
    [TV_FLOAT4E2M1] = {"float4_e2m1fn", 4, FLOATING},
    [TV_FLOAT8E8M0] = {"float8_e8m0fnu", 8, FLOATING},
    [TV_UINT2] = {"uint2", 2, UNSIGNED_INTEGER},
    [TV_INT2] = {"int2", 2, SIGNED_INTEGER},
    [TV_FLOAT6E2M3] = {"float6_e2m3fn", 6, FLOATING},
    [TV_FLOAT6E3M2] = {"float6_e3m2fn", 6, FLOATING},
};

bool tv_dtype_is_valid(int64_t number) {
  return number > TV_UNDEFINED && number < TV_DTYPE_COUNT;
}

static tv_dtype row_of(tv_dtype dtype) {
  return tv_dtype_is_valid(dtype) ? dtype : TV_UNDEFINED;
}

size_t tv_dtype_size(tv_dtype dtype) {
  return ((size_t)tv_dtype_bits(dtype) + 7) / 8;
}

int tv_dtype_bits(tv_dtype dtype) {
  return dtypes[row_of(dtype)].bits;
}

bool tv_dtype_is_float(tv_dtype dtype) {
  return dtypes[row_of(dtype)].family == FLOATING;
}

bool tv_dtype_is_integer(tv_dtype dtype) {
  family kind = dtypes[row_of(dtype)].family;
  return kind == SIGNED_INTEGER || kind == UNSIGNED_INTEGER;
}

bool tv_dtype_is_signed(tv_dtype dtype) {
  return dtypes[row_of(dtype)].family == SIGNED_INTEGER ||
         (tv_dtype_is_float(dtype) && dtype != TV_FLOAT8E8M0);
}

const char *tv_dtype_name(tv_dtype dtype) {
  return dtypes[row_of(dtype)].name;
}

tv_dtype tv_dtype_from_name(const char *name) {
  for (tv_dtype dtype = TV_FLOAT32; dtype < TV_DTYPE_COUNT; dtype++) {
    if (strcmp(name, dtypes[dtype].name) == 0) {
      return dtype;
    }
  }
  return TV_UNDEFINED;
}

tv_phrase tv_dtypes_phrase(tv_dtypes set) {
  set &= TV_ANY;
  if (set == 0 || set == TV_ANY) {
    return tv_phrase_format("%s type", set == 0 ? "no" : "any");
  }
  tv_phrase phrase = {""};
  for (tv_dtype dtype = TV_FLOAT32; dtype < TV_DTYPE_COUNT; dtype++) {
    if (tv_dtypes_have(set, dtype)) {
      const char *separator = set >> dtype == 1 ? " or " : ", ";
      phrase = tv_phrase_format("%s%s%s", phrase.text, phrase.text[0] ? separator : "", dtypes[dtype].name);
    }
  }
  return phrase;
}
