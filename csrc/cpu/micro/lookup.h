// Bytes through a table of 256. Vectors of floats are of no use here, so each instruction set has a file.
#pragma once

#include <stdint.h>

// y[i] = table[x[i]]. `y` may be `x`.
typedef void tv_look_up(const uint8_t *table, const uint8_t *x, int64_t count, uint8_t *y);

tv_look_up tv_look_up_portable, tv_look_up_avx2, tv_look_up_avx512, tv_look_up_neon;
