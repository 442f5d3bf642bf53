#include "cpu/gemm/strips.h"

#include <string.h>

#include "base/checked.h"
#include "cpu/micro/micro.h"

enum {
  MAX_WIDTH = 16,  // of any table's vectors
  WORD_BITS = 32,
};

int64_t tv_strips_bytes(const tv_block_layout *layout, int64_t columns) {
  return tv_block_strip_bytes(layout, tv_round_up(columns, tv_micro_get()->width));
}

_Static_assert((int)MAX_WIDTH <= (int)TV_TILE_LINES, "a tile of levels holds a strip's columns");

// Where the block of a tile lies in the strips.
static int64_t block_offset(const tv_block_layout *layout, int64_t width, tv_tile_place place) {
  return place.line / width * tv_block_strip_bytes(layout, width) +
         place.row / layout->block * tv_block_bytes(layout) * width;
}

static inline void join_levels(tv_tile_row *tile, int64_t rows, int bits, int64_t width, char *target) {
  for (int64_t row = 0; row < rows; target += width * (int64_t)sizeof(uint32_t)) {
    uint32_t words[TV_TILE_LINES] = {0};
    for (int place = 0; place < WORD_BITS; place += bits, row++) {
      for (int lane = 0; lane < TV_TILE_LINES; lane++) {
        words[lane] |= (uint32_t)tile[row][lane] << place;
      }
    }
    memcpy(target, words, (size_t)width * sizeof(uint32_t));
  }
}

void tv_strips_pack(const tv_block_layout *layout, int64_t columns, const tv_blocks *blocks, char *strips) {
  const int64_t width = tv_micro_get()->width;
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  for (tv_tile_place place = {0}; tv_blocks_next_tile(blocks->encoding, columns, width, &place);) {
    char *target = strips + block_offset(layout, width, place);
    int8_t *zeros = (int8_t *)target + width * (int64_t)sizeof(float);
    const int64_t first = tv_line_block(blocks->encoding, place.line, place.row);
    const int64_t apart = tv_line_block(blocks->encoding, 1, 0);
    for (int64_t lane = 0; lane < place.lines; lane++) {
      ((float *)target)[lane] = tv_blocks_scale(blocks, first + lane * apart);
      zeros[lane] = (int8_t)(blocks->zeros[first + lane * apart] - (1 << (layout->bits - 1)));
    }
    memset(tile, 0, (size_t)layout->block * sizeof *tile);
    tv_blocks_read_tile(blocks, place, tile);
    join_levels(tile, layout->block, (int)layout->bits, width, (char *)zeros + width);
  }
}

void tv_strips_unpack(const tv_block_layout *layout, int64_t columns, const char *strips,
                      const tv_blocks *blocks) {
  const int64_t width = tv_micro_get()->width;
  const int64_t per_word = WORD_BITS / layout->bits;
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  for (tv_tile_place place = {0}; tv_blocks_next_tile(blocks->encoding, columns, width, &place);) {
    const char *source = strips + block_offset(layout, width, place);
    const int8_t *zeros = (const int8_t *)source + width * (int64_t)sizeof(float);
    for (int64_t lane = 0; lane < place.lines; lane++) {
      tv_blocks_set_grid(blocks, tv_line_block(blocks->encoding, place.line + lane, place.row),
                         ((const float *)source)[lane], (uint8_t)(zeros[lane] + (1 << (layout->bits - 1))));
    }
    for (int64_t row = 0; row < place.rows; row++) {
      const uint32_t *words = (const uint32_t *)(zeros + width) + row / per_word * width;
      const int64_t shift = row % per_word * layout->bits;
      for (int64_t lane = 0; lane < place.lines; lane++) {
        tile[row][lane] = (uint8_t)((words[lane] >> shift) & ((1U << layout->bits) - 1));
      }
    }
    tv_blocks_write_tile(blocks, place, tile);
  }
}
