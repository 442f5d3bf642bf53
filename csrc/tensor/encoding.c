#include "tensor/encoding.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"

// With these blocks a weight takes 8.6 and 5.25 bits, scale and zero point included.
static const tv_encoding OPTIONS[] = {{.dtype = TV_FLOAT16},
                                      {.dtype = TV_BFLOAT16},
                                      {.dtype = TV_INT8, .block = TV_INT8_WEIGHT_BLOCK},
                                      {.dtype = TV_INT4, .block = 32}};

static tv_status parse_block(const char *text, int64_t *out_block) {
  const bool is_number = *text != '\0' && strspn(text, "0123456789") == strlen(text);
  const long block = is_number ? strtol(text, NULL, 10) : 0;
  if (block < TV_MIN_WEIGHT_BLOCK || block > TV_MAX_WEIGHT_BLOCK || block % TV_MIN_WEIGHT_BLOCK != 0) {
    return tv_fail(TV_CONFIG_ERROR, "the block size of weights must be a multiple of %d up to %d, not '%s'",
                   TV_MIN_WEIGHT_BLOCK, TV_MAX_WEIGHT_BLOCK, text);
  }
  *out_block = block;
  return TV_OK;
}

tv_status tv_encoding_parse_option(const char *text, tv_encoding *out_encoding) {
  *out_encoding = (tv_encoding){0};
  if (text == NULL || strcmp(text, "float32") == 0) {
    return TV_OK;
  }
  for (size_t index = 0; index < TV_COUNT_OF(OPTIONS); index++) {
    const char *name = tv_dtype_name(OPTIONS[index].dtype);
    const size_t length = strlen(name);
    if (strncmp(text, name, length) == 0 &&
        (text[length] == '\0' || (text[length] == ':' && OPTIONS[index].block > 0))) {
      *out_encoding = OPTIONS[index];
      return text[length] == ':' ? parse_block(text + length + 1, &out_encoding->block) : TV_OK;
    }
  }
  return tv_fail(
      TV_CONFIG_ERROR,
      "weights must be 'float32', 'float16', 'bfloat16', 'int8' or 'int4', the last two perhaps with a "
      "block size as in 'int4:64', not '%s'",
      text);
}

tv_phrase tv_encoding_option_phrase(tv_encoding encoding) {
  for (size_t index = 0; index < TV_COUNT_OF(OPTIONS); index++) {
    if (OPTIONS[index].dtype == encoding.dtype) {
      const char *name = tv_dtype_name(encoding.dtype);
      return OPTIONS[index].block == encoding.block ? tv_phrase_format("%s", name)
                                                    : tv_phrase_format("%s:%" PRId64, name, encoding.block);
    }
  }
  return tv_phrase_format("float32");
}

static int coarseness(tv_dtype dtype) {
  return dtype == TV_INT4 ? 4 : dtype == TV_INT8 ? 3 : dtype == TV_BFLOAT16 ? 2 : dtype == TV_FLOAT16;
}

tv_encoding tv_encoding_coarser(tv_encoding first, tv_encoding second) {
  return coarseness(second.dtype) > coarseness(first.dtype) ? second : first;
}

tv_phrase tv_encoding_phrase(tv_encoding encoding) {
  const char *name = tv_dtype_name(encoding.dtype);
  return tv_dtype_is_float(encoding.dtype)
             ? tv_phrase_format("%s", name)
             : tv_phrase_format("%s %" PRId64 " %" PRId64 " %" PRId64, name, encoding.block, encoding.length,
                                encoding.inner);
}

tv_status tv_encoding_parse(const char *text, const tv_tensor *description, tv_encoding *out_encoding) {
  const int name_length = (int)strcspn(text, " ");
  const tv_dtype dtype = tv_dtype_from_name(tv_phrase_format("%.*s", name_length, text).text);
  *out_encoding = (tv_encoding){.dtype = dtype};
  if (tv_is_narrow(dtype) && description->dtype == TV_FLOAT32) {
    return TV_OK;
  }
  char *rest = NULL;
  out_encoding->block = strtoll(text + name_length, &rest, 10);
  out_encoding->length = strtoll(rest, &rest, 10);
  out_encoding->inner = strtoll(rest, &rest, 10);
  int64_t slab = 0;
  if ((dtype == TV_INT8 || dtype == TV_INT4) && tv_dtypes_have(TV_FLOATS_TO_32, description->dtype) &&
      out_encoding->block > 0 && out_encoding->block <= TV_MAX_ELEMENTS && out_encoding->length > 0 &&
      out_encoding->inner > 0 && tv_checked_multiply(out_encoding->length, out_encoding->inner, &slab) &&
      tv_tensor_count(description) % slab == 0) {
    return TV_OK;
  }
  return tv_fail(TV_MODEL_ERROR, "a tensor of %s cannot have the encoding '%s'",
                 tv_tensor_phrase(description).text, text);
}

static int64_t block_count(tv_encoding encoding, int64_t count) {
  return count / encoding.length * tv_blocks_per_line(encoding);
}

tv_status tv_encoding_describe(tv_encoding encoding, const tv_tensor *description, tv_tensor *out_stored) {
  if (tv_dtype_is_float(encoding.dtype)) {
    return tv_tensor_init(out_stored, encoding.dtype, description->rank, description->dims);
  }
  const int64_t count = tv_tensor_count(description);
  const int64_t bytes = block_count(encoding, count) * (int64_t)(sizeof(float) + 1) +
                        tv_divide_up(count * tv_dtype_bits(encoding.dtype), 8);
  return tv_tensor_init(out_stored, TV_UINT8, 1, &bytes);
}

bool tv_encoding_runs_along(tv_encoding encoding, int64_t rows, int64_t columns, int axis) {
  return encoding.block > 0 && encoding.block <= TV_MAX_WEIGHT_BLOCK &&
         encoding.block % TV_MIN_WEIGHT_BLOCK == 0 && encoding.length == (axis == 0 ? rows : columns) &&
         encoding.inner == (axis == 0 ? columns : 1);
}

tv_blocks tv_blocks_at(tv_encoding encoding, int64_t count, void *bytes) {
  uint8_t *zeros = (uint8_t *)bytes + block_count(encoding, count) * (int64_t)sizeof(float);
  return (tv_blocks){encoding, bytes, zeros, zeros + block_count(encoding, count)};
}

static inline uint8_t read_level(const uint8_t *levels, bool halves, int64_t index) {
  return halves ? (levels[index >> 1] >> ((index & 1) * 4)) & 15 : levels[index];
}

// A whole row of a tile has a known length, and so moves as a vector.
static inline void read_row(const uint8_t *restrict levels, bool halves, uint8_t *restrict row) {
  if (!halves) {
    memcpy(row, levels, TV_TILE_LINES);
    return;
  }
  for (int64_t pair = 0; pair < TV_TILE_LINES / 2; pair++) {
    row[2 * pair] = levels[pair] & 15;
    row[2 * pair + 1] = levels[pair] >> 4;
  }
}

static inline void write_row(const uint8_t *restrict row, bool halves, uint8_t *restrict levels) {
  if (!halves) {
    memcpy(levels, row, TV_TILE_LINES);
    return;
  }
  for (int64_t pair = 0; pair < TV_TILE_LINES / 2; pair++) {
    levels[pair] = (uint8_t)(row[2 * pair] | row[2 * pair + 1] << 4);
  }
}

// A run is `count` levels that follow each other from `first` on. In the tile they are `step` apart.
static inline void read_run(const tv_blocks *blocks, int64_t first, int64_t count, uint8_t *restrict tile,
                            int64_t step) {
  const uint8_t *levels = blocks->levels;
  const bool halves = blocks->encoding.dtype == TV_INT4;
  int64_t done = 0;
  if (step == 1 && count == TV_TILE_LINES && first % 2 == 0) {
    read_row(levels + (halves ? first / 2 : first), halves, tile);
    return;
  }
  for (; halves && first % 2 == 0 && done + 1 < count; done += 2) {
    const uint8_t pair = levels[(first + done) >> 1];
    tile[done * step] = pair & 15;
    tile[(done + 1) * step] = pair >> 4;
  }
  for (; done < count; done++) {
    tile[done * step] = read_level(levels, halves, first + done);
  }
}

static inline void write_run(const tv_blocks *blocks, int64_t first, int64_t count,
                             const uint8_t *restrict tile, int64_t step) {
  uint8_t *levels = blocks->levels;
  const bool halves = blocks->encoding.dtype == TV_INT4;
  int64_t done = 0;
  if (step == 1 && count == TV_TILE_LINES && first % 2 == 0) {
    write_row(tile, halves, levels + (halves ? first / 2 : first));
    return;
  }
  for (; halves && first % 2 == 0 && done + 1 < count; done += 2) {
    levels[(first + done) >> 1] = (uint8_t)(tile[done * step] | tile[(done + 1) * step] << 4);
  }
  for (; halves && done < count; done++) {
    levels[(first + done) >> 1] |= (uint8_t)(tile[done * step] << ((first + done) & 1) * 4);
  }
  for (; done < count; done++) {
    levels[first + done] = tile[done * step];
  }
}

void tv_blocks_read_tile(const tv_blocks *blocks, tv_tile_place place, tv_tile_row *out_tile) {
  const tv_encoding encoding = blocks->encoding;
  const int64_t first = tv_line_element(encoding, place.line) + place.row * encoding.inner;
  for (int64_t line = 0; encoding.inner == 1 && line < place.lines; line++) {
    read_run(blocks, first + line * encoding.length, place.rows, (uint8_t *)out_tile + line, TV_TILE_LINES);
  }
  for (int64_t row = 0; encoding.inner > 1 && row < place.rows; row++) {
    read_run(blocks, first + row * encoding.inner, place.lines, out_tile[row], 1);
  }
}

void tv_blocks_write_tile(const tv_blocks *blocks, tv_tile_place place, tv_tile_row *tile) {
  const tv_encoding encoding = blocks->encoding;
  const int64_t first = tv_line_element(encoding, place.line) + place.row * encoding.inner;
  for (int64_t line = 0; encoding.inner == 1 && line < place.lines; line++) {
    write_run(blocks, first + line * encoding.length, place.rows, (uint8_t *)tile + line, TV_TILE_LINES);
  }
  for (int64_t row = 0; encoding.inner > 1 && row < place.rows; row++) {
    write_run(blocks, first + row * encoding.inner, place.lines, tile[row], 1);
  }
}

bool tv_blocks_next_tile(tv_encoding encoding, int64_t line_count, int64_t width, tv_tile_place *place) {
  if (encoding.inner == 1) {
    place->row = (place->row + place->rows) % encoding.length;
    place->line += place->row == 0 ? place->lines : 0;
  } else {
    place->line = (place->line + place->lines) % line_count;
    place->row += place->line == 0 ? place->rows : 0;
    width = tv_min(width, encoding.inner - place->line % encoding.inner);
  }
  place->lines = tv_min(width, line_count - place->line);
  place->rows = tv_min(encoding.block, encoding.length - place->row);
  return place->lines > 0 && place->rows > 0;
}

enum {
  RUN = 16,        // A loop of a fixed length becomes vector code.
  MAX_PERIOD = 64  // enough for the taps of a filter
};

// `count` elements from `first` on, whose blocks are `step` apart: 0 or 1.
static inline void restore(tv_blocks blocks, bool halves, int64_t first, int64_t count, int64_t block,
                           int64_t step, float *restrict weights) {
  int64_t done = 0;
  for (; step == 0 && !halves && done + RUN <= count; done += RUN) {
    const float scale = tv_blocks_scale(&blocks, block);
    uint8_t levels[RUN];
    memcpy(levels, blocks.levels + first + done, RUN);
    for (int index = 0, zero = blocks.zeros[block]; index < RUN; index++) {
      weights[done + index] = (float)(levels[index] - zero) * scale;
    }
  }
  for (; done < count; done++, block += step) {
    weights[done] = (float)(read_level(blocks.levels, halves, first + done) - blocks.zeros[block]) *
                    tv_blocks_scale(&blocks, block);
  }
}

// `count` bytes that go round and round through the `period` blocks from `block` on. A single round would be
// too short for vectors.
static void restore_rounds(tv_blocks blocks, int64_t first, int64_t count, int64_t block, int period,
                           float *restrict weights) {
  float scales[MAX_PERIOD + RUN] = {0};
  float zeros[MAX_PERIOD + RUN] = {0};
  for (int index = 0; index < period + RUN; index++) {
    scales[index] = index < period ? tv_blocks_scale(&blocks, block + index) : scales[index - period];
    zeros[index] = index < period ? (float)blocks.zeros[block + index] : zeros[index - period];
  }
  const uint8_t *levels = blocks.levels + first;
  int phase = 0;
  for (const int advance = RUN % period; count >= RUN; count -= RUN, levels += RUN, weights += RUN) {
    for (int index = 0; index < RUN; index++) {
      weights[index] = ((float)levels[index] - zeros[phase + index]) * scales[phase + index];
    }
    phase += phase + advance < period ? advance : advance - period;
  }
  for (int index = 0; index < count; index++) {
    weights[index] = ((float)levels[index] - zeros[phase + index]) * scales[phase + index];
  }
}

void tv_blocks_decode(const tv_blocks *blocks, int64_t first, int64_t count, float *weights) {
  const tv_encoding encoding = blocks->encoding;
  const bool halves = encoding.dtype == TV_INT4;
  const int64_t end = (first + count) / encoding.inner;
  for (int64_t row = first / encoding.inner, rows = 0; row < end; row += rows) {
    const int64_t along = row % encoding.length;
    const int64_t block =
        (row / encoding.length * tv_blocks_per_line(encoding) + along / encoding.block) * encoding.inner;
    rows = tv_min(end - row, tv_min(encoding.block - along % encoding.block, encoding.length - along));
    if (encoding.inner == 1) {
      restore(*blocks, halves, row, rows, block, 0, weights);
    } else if (encoding.inner <= MAX_PERIOD && !halves) {
      restore_rounds(*blocks, row * encoding.inner, rows * encoding.inner, block, (int)encoding.inner,
                     weights);
    } else {
      rows = 1;
      restore(*blocks, halves, row * encoding.inner, encoding.inner, block, 1, weights);
    }
    weights += rows * encoding.inner;
  }
}
