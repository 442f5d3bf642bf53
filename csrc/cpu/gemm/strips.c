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

tv_block_layout tv_strips_layout(tv_encoding encoding) {
  return (tv_block_layout){.bits = tv_dtype_bits(encoding.dtype),
                           .block = tv_min(encoding.block, tv_round_up(encoding.length, TV_MIN_WEIGHT_BLOCK)),
                           .depth = encoding.length};
}

tv_blocks tv_strips_source(const tv_block_layout *layout, int64_t inner, int64_t count, void *stored) {
  const tv_encoding encoding = {layout->bits == 4 ? TV_INT4 : TV_INT8, layout->block, layout->depth, inner};
  return tv_blocks_at(encoding, count, stored);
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

// For one block of one strip, which has so many rows.
static void find_sums(const tv_block_layout *layout, int64_t rows, int64_t width, float *header) {
  uint32_t sums[MAX_WIDTH];
  sum_codes(layout->bits, rows, (const uint32_t *)(header + 3 * width), width, sums);
  for (int64_t lane = 0; lane < width; lane++) {
    header[2 * width + lane] =
        (float)sums[lane] - (float)rows * load_zero(layout, (const char *)(header + width), lane);
  }
}

void tv_strips_find_sums(const tv_block_layout *layout, int64_t columns, char *strips) {
  const int64_t width = tv_micro_get()->width;
  const int64_t block_bytes = tv_block_bytes(layout) * width;
  const int64_t blocks = layout->sums ? tv_strips_bytes(layout, columns) / block_bytes : 0;
  for (int64_t index = 0; index < blocks; index++) {
    const int64_t row = index % tv_block_count(layout) * layout->block;
    find_sums(layout, tv_min(layout->block, layout->depth - row), width,
              (float *)(strips + index * block_bytes));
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

// One block of one strip.
typedef struct patch {
  int64_t column;  // the first
  int64_t lanes;
  int64_t row;
  int64_t rows;
  int64_t offset;  // in the strips
} patch;

static int64_t patch_count(const tv_block_layout *layout, const tv_strip_lines *lines) {
  return tv_divide_up(lines->columns, tv_micro_get()->width) * tv_block_count(layout);
}

// They are counted in the order in which the encoding has their levels.
static patch find_patch(const tv_block_layout *layout, const tv_strip_lines *lines, tv_encoding encoding,
                        int64_t index) {
  const int64_t width = tv_micro_get()->width;
  const int64_t blocks = tv_block_count(layout);
  const int64_t strips = tv_divide_up(lines->columns, width);
  const int64_t strip = encoding.inner == 1 ? index / blocks : index % strips;
  const int64_t block = encoding.inner == 1 ? index % blocks : index / strips;
  return (patch){.column = strip * width,
                 .lanes = tv_min(width, lines->columns - strip * width),
                 .row = block * layout->block,
                 .rows = tv_min(layout->block, layout->depth - block * layout->block),
                 .offset = strip * tv_block_strip_bytes(layout, width) +
                           (lines->tap * blocks + block) * tv_block_bytes(layout) * width};
}

// From that lane on, as many of a patch's columns as are neighbours in the encoding.
static tv_tile_place find_tile(const tv_strip_lines *lines, tv_encoding encoding, const patch *whole,
                               int64_t lane) {
  const int64_t column = whole->column + lane;
  const int64_t line =
      lines->first + column % lines->run * lines->step + column / lines->run * lines->run_step;
  int64_t count = lines->step == 1 ? tv_min(whole->lanes - lane, lines->run - column % lines->run) : 1;
  count = encoding.inner > 1 ? tv_min(count, encoding.inner - line % encoding.inner) : count;
  return (tv_tile_place){line, count, whole->row, whole->rows};
}

static void pack_patch(const tv_block_layout *layout, const tv_strip_lines *lines, const tv_blocks *blocks,
                       const patch *whole, char *target) {
  const int64_t width = tv_micro_get()->width;
  const int64_t apart = tv_line_block(blocks->encoding, 1, 0);
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  memset(tile, 0, (size_t)layout->block * sizeof *tile);
  for (int64_t lane = 0; lane < whole->lanes;) {
    const tv_tile_place place = find_tile(lines, blocks->encoding, whole, lane);
    tv_blocks_read_tile(blocks, place, (tv_tile_row *)&tile[0][lane]);
    int64_t block = tv_line_block(blocks->encoding, place.line, place.row);
    for (const int64_t end = lane + place.lines; lane < end; lane++, block += apart) {
      ((float *)target)[lane] = tv_blocks_scale(blocks, block);
      tv_strips_store_zero(layout, target + width * (int64_t)sizeof(float), lane, blocks->zeros[block]);
    }
  }
  join_levels(tile, layout->block, (int)layout->bits, width, target + tv_block_header_bytes(layout) * width);
  if (layout->sums) {
    find_sums(layout, whole->rows, width, (float *)target);
  }
}

static void unpack_patch(const tv_block_layout *layout, const tv_strip_lines *lines, const char *source,
                         const patch *whole, const tv_blocks *blocks) {
  const int64_t width = tv_micro_get()->width;
  const int64_t apart = tv_line_block(blocks->encoding, 1, 0);
  const int64_t per_word = WORD_BITS / layout->bits;
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  for (int64_t row = 0; row < whole->rows; row++) {
    const uint32_t *words =
        (const uint32_t *)(source + tv_block_header_bytes(layout) * width) + row / per_word * width;
    const int64_t shift = row % per_word * layout->bits;
    for (int64_t lane = 0; lane < whole->lanes; lane++) {
      tile[row][lane] = (uint8_t)((words[lane] >> shift) & ((1U << layout->bits) - 1));
    }
  }
  for (int64_t lane = 0; lane < whole->lanes;) {
    const tv_tile_place place = find_tile(lines, blocks->encoding, whole, lane);
    tv_blocks_write_tile(blocks, place, (tv_tile_row *)&tile[0][lane]);
    int64_t block = tv_line_block(blocks->encoding, place.line, place.row);
    for (const int64_t end = lane + place.lines; lane < end; lane++, block += apart) {
      tv_blocks_set_grid(blocks, block, ((const float *)source)[lane],
                         (uint8_t)load_zero(layout, source + width * (int64_t)sizeof(float), lane));
    }
  }
}

void tv_strips_pack(const tv_block_layout *layout, tv_strip_lines lines, const tv_blocks *blocks,
                    char *strips) {
  for (int64_t index = 0, count = patch_count(layout, &lines); index < count; index++) {
    const patch each = find_patch(layout, &lines, blocks->encoding, index);
    pack_patch(layout, &lines, blocks, &each, strips + each.offset);
  }
}

void tv_strips_unpack(const tv_block_layout *layout, tv_strip_lines lines, const char *strips,
                      const tv_blocks *blocks) {
  for (int64_t index = 0, count = patch_count(layout, &lines); index < count; index++) {
    const patch each = find_patch(layout, &lines, blocks->encoding, index);
    unpack_patch(layout, &lines, strips + each.offset, &each, blocks);
  }
}
