// Element types. In memory each is what NumPy or ml_dtypes uses, so arrays cross into Python unconverted:
// a bool is one byte of 0 or 1, and a sub-byte element has a byte to itself, its bits low and the rest zero.
// A string element is a `const tv_string *`.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/text.h"

// The numbers are ONNX's.
typedef enum tv_dtype {
  TV_UNDEFINED = 0,
  TV_FLOAT32 = 1,
  TV_UINT8 = 2,
  TV_INT8 = 3,
  TV_UINT16 = 4,
  TV_INT16 = 5,
  TV_INT32 = 6,
  TV_INT64 = 7,
  TV_STRING = 8,
  TV_BOOL = 9,
  TV_FLOAT16 = 10,
  TV_FLOAT64 = 11,
  TV_UINT32 = 12,
  TV_UINT64 = 13,
  TV_COMPLEX64 = 14,
  TV_COMPLEX128 = 15,
  TV_BFLOAT16 = 16,
  TV_FLOAT8E4M3FN = 17,
  TV_FLOAT8E4M3FNUZ = 18,
  TV_FLOAT8E5M2 = 19,
  TV_FLOAT8E5M2FNUZ = 20,
  TV_UINT4 = 21,
  TV_INT4 = 22,
  TV_FLOAT4E2M1 = 23,
  TV_FLOAT8E8M0 = 24,
  TV_UINT2 = 25,
  TV_INT2 = 26,
  TV_FLOAT6E2M3 = 27,
  TV_FLOAT6E3M2 = 28,
  TV_DTYPE_COUNT,
} tv_dtype;

typedef uint64_t tv_dtypes;

#define TV_ONLY(dtype) ((tv_dtypes)1 << (dtype))
#define TV_IEEE_FLOATS (TV_ONLY(TV_FLOAT16) | TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_FLOAT64))
#define TV_FLOATS (TV_IEEE_FLOATS | TV_ONLY(TV_BFLOAT16))
// The floats that float32 holds exactly, and so the usual set of a kernel with `floats_as = TV_FLOAT32`.
#define TV_FLOATS_TO_32 (TV_FLOATS & ~TV_ONLY(TV_FLOAT64))
#define TV_FLOAT8S                                                                  \
  (TV_ONLY(TV_FLOAT8E4M3FN) | TV_ONLY(TV_FLOAT8E4M3FNUZ) | TV_ONLY(TV_FLOAT8E5M2) | \
   TV_ONLY(TV_FLOAT8E5M2FNUZ))
#define TV_INDICES (TV_ONLY(TV_INT32) | TV_ONLY(TV_INT64))
#define TV_SIGNED (TV_ONLY(TV_INT8) | TV_ONLY(TV_INT16) | TV_INDICES)
#define TV_UNSIGNED (TV_ONLY(TV_UINT8) | TV_ONLY(TV_UINT16) | TV_ONLY(TV_UINT32) | TV_ONLY(TV_UINT64))
#define TV_INTEGERS (TV_SIGNED | TV_UNSIGNED)
#define TV_NUMBERS (TV_INTEGERS | TV_FLOATS)
#define TV_COMPLEXES (TV_ONLY(TV_COMPLEX64) | TV_ONLY(TV_COMPLEX128))
// What ONNX calls "all tensor types": everything but the floats under 16 bits and the integers under 8.
#define TV_CLASSIC (TV_NUMBERS | TV_COMPLEXES | TV_ONLY(TV_BOOL) | TV_ONLY(TV_STRING))
#define TV_ANY (TV_ONLY(TV_DTYPE_COUNT) - 2)

static inline bool tv_dtypes_have(tv_dtypes set, tv_dtype dtype) {
  return (set >> dtype) & 1;
}

// The 16-bit floats, which are stored as such and widened to float32 for arithmetic.
static inline bool tv_is_narrow(tv_dtype dtype) {
  return dtype == TV_FLOAT16 || dtype == TV_BFLOAT16;
}

// Immutable. A tensor's strings belong to its storage, or else to the run that made them. NULL is "".
typedef struct tv_string {
  size_t length;
  char bytes[];  // Terminated as well.
} tv_string;

bool tv_dtype_is_valid(int64_t number);
size_t tv_dtype_size(tv_dtype dtype);      // Bytes in memory.
int tv_dtype_bits(tv_dtype dtype);         // Bits in a file.
bool tv_dtype_is_float(tv_dtype dtype);    // Of any width, but not complex.
bool tv_dtype_is_integer(tv_dtype dtype);  // Of any width, but not bool.
bool tv_dtype_is_signed(tv_dtype dtype);
// NumPy's or ml_dtypes' name, and "string".
const char *tv_dtype_name(tv_dtype dtype);
tv_dtype tv_dtype_from_name(const char *name);  // TV_UNDEFINED if there is none.
tv_phrase tv_dtypes_phrase(tv_dtypes set);

// Converts `count` numbers or bools as ONNX's Cast does without saturation: floats round once, to nearest
// even; integers wrap; a float that an integer cannot hold gives some value and no trap. Strides count
// elements.
void tv_dtype_convert(int64_t count, tv_dtype from, const void *source, int64_t source_stride, tv_dtype to,
                      void *target, int64_t target_stride);
