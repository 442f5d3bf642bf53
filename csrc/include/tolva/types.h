// What applications (tolva.h) and plugins (plugin.h) share. Include one of those, or both.
#ifndef TOLVA_TYPES_H
#define TOLVA_TYPES_H

#include <stddef.h>
#include <stdint.h>

// ONNX's numbers, of which the others are valid too. A bool is one byte of 0 or 1. An element of fewer than 8
// bits has a byte to itself, with its bits low and the rest zero.
typedef int32_t tolva_dtype;
enum {
  TOLVA_FLOAT32 = 1,
  TOLVA_UINT8 = 2,
  TOLVA_INT8 = 3,
  TOLVA_UINT16 = 4,
  TOLVA_INT16 = 5,
  TOLVA_INT32 = 6,
  TOLVA_INT64 = 7,
  TOLVA_TEXT = 8,  // ONNX's strings. Plugins cannot take or give them.
  TOLVA_BOOL = 9,
  TOLVA_FLOAT16 = 10,
  TOLVA_FLOAT64 = 11,
  TOLVA_UINT32 = 12,
  TOLVA_UINT64 = 13,
  TOLVA_BFLOAT16 = 16,
};

enum { TOLVA_MAX_RANK = 12, TOLVA_UNKNOWN = -1 };

// The rank and any size may be TOLVA_UNKNOWN. This struct never changes.
typedef struct tolva_shape {
  int32_t rank;
  int64_t dims[TOLVA_MAX_RANK];
} tolva_shape;

#endif
