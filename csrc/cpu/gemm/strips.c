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

void tv_strips_store_zero(const tv_block_layout *layout, char *zeros, int64_t lane, int zero) {
  const int centred = zero - (1 << (layout->bits - 1));
  if (layout->float_zeros) {
    ((float *)zeros)[lane] = (float)centred;
  } else {
    ((int8_t *)zeros)[lane] = (int8_t)centred;
  }
}

static float load_zero(const tv_block_layout *layout, const char *zeros, int64_t lane) {
  const float centred =
      layout->float_zeros ? ((const float *)zeros)[lane] : (float)((const int8_t *)zeros)[lane];
  return centred + (float)(1 << (layout->bits - 1));
}

// Of the first `count` codes, since a file may fill up its last block with anything. Each half of a word
// gathers the codes that lie in it. Four lanes at a time make vector code at any width.
static void sum_codes(int64_t bits, int64_t count, const uint32_t *words, int64_t width, uint32_t *out_sums) {
  enum { LANES = 4 };
  const uint32_t low_nibbles = bits == 4 ? 0x0F0F0F0F : UINT32_MAX;
  for (int64_t first = 0; first < width; first += LANES) {
    uint32_t halves[LANES] = {0};
    for (int64_t row = 0, left = count * bits; left > 0; row++, left -= WORD_BITS) {
      const uint32_t counted = left >= WORD_BITS ? UINT32_MAX : (1U << left) - 1;
      for (int lane = 0; lane < LANES; lane++) {
        const uint32_t word = words[row * width + first + lane] & counted;
        const uint32_t bytes = (word & low_nibbles) + ((word & ~low_nibbles) >> 4);
        halves[lane] += (bytes & 0x00FF00FF) + (bytes >> 8 & 0x00FF00FF);
      }
    }
    for (int lane = 0; lane < LANES; lane++) {
      out_sums[first + lane] = (halves[lane] & UINT16_MAX) + (halves[lane] >> 16);
    }
  }
}

void tv_strips_find_sums(const tv_block_layout *layout, int64_t columns, char *strips) {
  const int64_t width = tv_micro_get()->width;
  const int64_t block_bytes = tv_block_bytes(layout) * width;
  const int64_t blocks = layout->sums ? tv_strips_bytes(layout, columns) / block_bytes : 0;
  for (int64_t index = 0; index < blocks; index++) {
    float *header = (float *)(strips + index * block_bytes);
    const int64_t count =
        tv_min(layout->block, layout->depth - index % tv_block_count(layout) * layout->block);
    uint32_t sums[MAX_WIDTH];
    sum_codes(layout->bits, count, (const uint32_t *)(header + 3 * width), width, sums);
    for (int64_t lane = 0; lane < width; lane++) {
      header[2 * width + lane] =
          (float)sums[lane] - (float)count * load_zero(layout, (const char *)(header + width), lane);
    }
  }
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
    char *zeros = target + width * (int64_t)sizeof(float);
    const int64_t first = tv_line_block(blocks->encoding, place.line, place.row);
    const int64_t apart = tv_line_block(blocks->encoding, 1, 0);
    for (int64_t lane = 0; lane < place.lines; lane++) {
      ((float *)target)[lane] = tv_blocks_scale(blocks, first + lane * apart);
      tv_strips_store_zero(layout, zeros, lane, blocks->zeros[first + lane * apart]);
    }
    memset(tile, 0, (size_t)layout->block * sizeof *tile);
    tv_blocks_read_tile(blocks, place, tile);
    join_levels(tile, layout->block, (int)layout->bits, width,
                target + tv_block_header_bytes(layout) * width);
  }
  tv_strips_find_sums(layout, columns, strips);
}

void tv_strips_unpack(const tv_block_layout *layout, int64_t columns, const char *strips,
                      const tv_blocks *blocks) {
  const int64_t width = tv_micro_get()->width;
  const int64_t per_word = WORD_BITS / layout->bits;
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  for (tv_tile_place place = {0}; tv_blocks_next_tile(blocks->encoding, columns, width, &place);) {
    const char *source = strips + block_offset(layout, width, place);
    const char *zeros = source + width * (int64_t)sizeof(float);
    for (int64_t lane = 0; lane < place.lines; lane++) {
      tv_blocks_set_grid(blocks, tv_line_block(blocks->encoding, place.line + lane, place.row),
                         ((const float *)source)[lane], (uint8_t)load_zero(layout, zeros, lane));
    }
    for (int64_t row = 0; row < place.rows; row++) {
      const uint32_t *words =
          (const uint32_t *)(source + tv_block_header_bytes(layout) * width) + row / per_word * width;
      const int64_t shift = row % per_word * layout->bits;
      for (int64_t lane = 0; lane < place.lines; lane++) {
        tile[row][lane] = (uint8_t)((words[lane] >> shift) & ((1U << layout->bits) - 1));
      }
    }
    tv_blocks_write_tile(blocks, place, tile);
  }
}
