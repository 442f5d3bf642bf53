// GGUF's quantised blocks, as DequantizePacked names them. The formats that need large codebooks are left
// out.
#pragma once

#include <stdint.h>

typedef struct tv_block_format {
  const char *name;
  int elements;
  int bytes;
  float (*decode)(const uint8_t *block, int index);
} tv_block_format;

// NULL if there is none of that name.
const tv_block_format *tv_block_format_find(const char *name);
