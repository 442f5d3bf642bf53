// Each decoder spells out its block's layout: the numbers in it are byte offsets and field widths.
#include "tensor/block_format.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "tensor/half.h"

static float half_at(const uint8_t *bytes) {
  return tv_float16_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

// Fields of `bits` bits fill the lowest bits of `run` bytes, then the next bits of the same, and so on.
static int field(const uint8_t *bytes, int bits, int run, int index) {
  const int per_run = run * 8 / bits;
  return (bytes[index / per_run * run + index % run] >> (index % per_run / run * bits)) & ((1 << bits) - 1);
}

static float q4_0(const uint8_t *block, int index) {
  return half_at(block) * (float)(field(block + 2, 4, 16, index) - 8);
}

static float q4_1(const uint8_t *block, int index) {
  return half_at(block) * (float)field(block + 4, 4, 16, index) + half_at(block + 2);
}

static int five_bits(const uint8_t *bytes, int index) {
  return field(bytes, 1, 1, index) << 4 | field(bytes + 4, 4, 16, index);
}

static float q5_0(const uint8_t *block, int index) {
  return half_at(block) * (float)(five_bits(block + 2, index) - 16);
}

static float q5_1(const uint8_t *block, int index) {
  return half_at(block) * (float)five_bits(block + 4, index) + half_at(block + 2);
}

static float q8_0(const uint8_t *block, int index) {
  return half_at(block) * (float)(int8_t)block[2 + index];
}

static float q8_1(const uint8_t *block, int index) {
  return half_at(block) * (float)(int8_t)block[4 + index];
}

static float q2_k(const uint8_t *block, int index) {
  const int scales = block[index / 16];
  return half_at(block + 80) * (float)(scales & 15) * (float)field(block + 16, 2, 32, index) -
         half_at(block + 82) * (float)(scales >> 4);
}

static float q3_k(const uint8_t *block, int index) {
  const int scale = (field(block + 104, 2, 4, index / 16) << 4 | field(block + 96, 4, 8, index / 16)) - 32;
  return half_at(block + 108) * (float)scale *
         (float)((field(block, 1, 32, index) << 2 | field(block + 32, 2, 32, index)) - 4);
}

// Eight scales and eight minima of six bits share twelve bytes. The last four of each are in two pieces.
static float scale_k(const uint8_t *block, int index, int value) {
  const int part = index / 32;
  int factors[2];
  for (int which = 0; which < 2; which++) {
    const int byte = block[4 + 4 * which + part % 4];
    factors[which] = part < 4 ? byte & 63 : (byte >> 6) << 4 | field(block + 12, 4, 4, 4 * which + part % 4);
  }
  return half_at(block) * (float)factors[0] * (float)value - half_at(block + 2) * (float)factors[1];
}

static float q4_k(const uint8_t *block, int index) {
  return scale_k(block, index, field(block + 16, 4, 32, index));
}

static float q5_k(const uint8_t *block, int index) {
  return scale_k(block, index, field(block + 16, 1, 32, index) << 4 | field(block + 48, 4, 32, index));
}

static float q6_k(const uint8_t *block, int index) {
  const int value = (field(block + 128, 2, 32, index) << 4 | field(block, 4, 64, index)) - 32;
  return half_at(block + 208) * (float)(int8_t)block[192 + index / 16] * (float)value;
}

static float q8_k(const uint8_t *block, int index) {
  float scale = 0;
  memcpy(&scale, block, sizeof scale);
  return scale * (float)(int8_t)block[4 + index];
}

static const float NONLINEAR_LEVELS[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

static float iq4_nl(const uint8_t *block, int index) {
  return half_at(block) * NONLINEAR_LEVELS[field(block + 2, 4, 16, index)];
}

static float iq4_xs(const uint8_t *block, int index) {
  const int scale = (field(block + 2, 2, 1, index / 32) << 4 | field(block + 4, 4, 1, index / 32)) - 32;
  return half_at(block) * (float)scale * NONLINEAR_LEVELS[field(block + 8, 4, 16, index)];
}

static float mxfp4(const uint8_t *block, int index) {
  static const float doubled_levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return ldexpf(doubled_levels[field(block + 1, 4, 16, index)], block[0] - 128);
}

const tv_block_format *tv_block_format_find(const char *name) {
  static const tv_block_format formats[] = {
      {"gguf:q4_0", 32, 18, q4_0},     {"gguf:q4_1", 32, 20, q4_1},       {"gguf:q5_0", 32, 22, q5_0},
      {"gguf:q5_1", 32, 24, q5_1},     {"gguf:q8_0", 32, 34, q8_0},       {"gguf:q8_1", 32, 36, q8_1},
      {"gguf:q2_k", 256, 84, q2_k},    {"gguf:q3_k", 256, 110, q3_k},     {"gguf:q4_k", 256, 144, q4_k},
      {"gguf:q5_k", 256, 176, q5_k},   {"gguf:q6_k", 256, 210, q6_k},     {"gguf:q8_k", 256, 292, q8_k},
      {"gguf:iq4_nl", 32, 18, iq4_nl}, {"gguf:iq4_xs", 256, 136, iq4_xs}, {"gguf:mxfp4", 32, 17, mxfp4},
  };
  for (size_t index = 0; index < TV_COUNT_OF(formats); index++) {
    if (strcmp(name, formats[index].name) == 0) {
      return &formats[index];
    }
  }
  return NULL;
}
