// The bytes of a narrow weight, which are the same in memory and in a .tolva file.
//
// A float encoding is the tensor in that dtype. An integer one is all the scales (float32), all the zero
// points (a byte each), and then the levels in the tensor's own order, the first of two 4-bit ones in the low
// half. A weight is (level - zero) * scale.
#pragma once

#include <string.h>

#include "base/checked.h"
#include "tensor/constant.h"

enum {
  // The blocks that users may ask for, and that the kernels read, are multiples of the least.
  TV_MIN_WEIGHT_BLOCK = 8,
  TV_MAX_WEIGHT_BLOCK = 256,
  TV_INT8_WEIGHT_BLOCK = 64,
  TV_MIN_NARROWED_COUNT = 4096,  // Narrowing anything smaller saves nothing that could be measured.
};

// Reads what a user asks for: "float16", "bfloat16", "int8", "int4" or "int4:64". NULL and "float32" ask
// for nothing. The result has no `length` and `inner` yet.
TV_MUST_USE tv_status tv_encoding_parse_option(const char *text, tv_encoding *out_encoding);
// The shortest text that gives it.
tv_phrase tv_encoding_option_phrase(tv_encoding encoding);
// The one whose dtype has fewer significant bits, or else the first.
tv_encoding tv_encoding_coarser(tv_encoding first, tv_encoding second);

// As a file spells a tensor's encoding: "float16", "int4 32 384 1536".
tv_phrase tv_encoding_phrase(tv_encoding encoding);
TV_MUST_USE tv_status tv_encoding_parse(const char *text, const tv_tensor *description,
                                        tv_encoding *out_encoding);

// What holds a tensor in that encoding: floats of the same shape, or a vector of bytes.
TV_MUST_USE tv_status tv_encoding_describe(tv_encoding encoding, const tv_tensor *description,
                                           tv_tensor *out_stored);

// Whether a matrix is in integer blocks that run along this axis, 0 or 1.
bool tv_encoding_runs_along(tv_encoding encoding, int64_t rows, int64_t columns, int axis);

// The parts of an integer encoding. Blocks are numbered in the order (outer, block, inner).
typedef struct tv_blocks {
  tv_encoding encoding;
  char *scales;  // Not aligned.
  uint8_t *zeros;
  uint8_t *levels;
} tv_blocks;

// For a tensor of `count` elements.
tv_blocks tv_blocks_at(tv_encoding encoding, int64_t count, void *bytes);

// Writes `count` weights from the element `first` on. Both are multiples of `inner`.
void tv_blocks_decode(const tv_blocks *blocks, int64_t first, int64_t count, float *weights);

static inline int64_t tv_blocks_per_line(tv_encoding encoding) {
  return tv_divide_up(encoding.length, encoding.block);
}

// A line is the `length` elements along which blocks run, such as a row or a column of a matrix. Lines are
// numbered in the order (outer, inner). This gives a line's first element; the others follow `inner` apart.
static inline int64_t tv_line_element(tv_encoding encoding, int64_t line) {
  return encoding.inner == 1
             ? line * encoding.length
             : line / encoding.inner * encoding.length * encoding.inner + line % encoding.inner;
}

// The block that has the element `row` of a line.
static inline int64_t tv_line_block(tv_encoding encoding, int64_t line, int64_t row) {
  const int64_t outer = encoding.inner == 1 ? line : line / encoding.inner;
  return (outer * tv_blocks_per_line(encoding) + row / encoding.block) * encoding.inner +
         (line - outer * encoding.inner);
}

static inline float tv_blocks_scale(const tv_blocks *blocks, int64_t block) {
  float scale = 0;
  memcpy(&scale, blocks->scales + block * (int64_t)sizeof scale, sizeof scale);
  return scale;
}

static inline void tv_blocks_set_grid(const tv_blocks *blocks, int64_t block, float scale, uint8_t zero) {
  memcpy(blocks->scales + block * (int64_t)sizeof scale, &scale, sizeof scale);
  blocks->zeros[block] = zero;
}

// Levels move a tile at a time, a byte each: `rows` elements of each of `lines` lines. In a tile, the lines
// lie side by side.
enum { TV_TILE_LINES = 16 };
typedef uint8_t tv_tile_row[TV_TILE_LINES];

typedef struct tv_tile_place {
  int64_t line;
  int64_t lines;
  int64_t row;
  int64_t rows;
} tv_tile_place;

void tv_blocks_read_tile(const tv_blocks *blocks, tv_tile_place place, tv_tile_row *out_tile);
// The levels there must be zero.
void tv_blocks_write_tile(const tv_blocks *blocks, tv_tile_place place, tv_tile_row *tile);

// Steps through all of `line_count` lines, a block deep and `width` lines wide at most, in the order that
// suits the cache. A tile's lines are evenly spaced. Start with a zeroed place, or with only the line and the
// row at which a tile starts.
bool tv_blocks_next_tile(tv_encoding encoding, int64_t line_count, int64_t width, tv_tile_place *place);
