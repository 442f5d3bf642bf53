// Weights that are stored as blocks of 4-bit or 8-bit codes, rearranged into the strips of
// cpu/micro/blocks.h. Nothing is rounded on the way, and the arithmetic on them is float32.
#pragma once

#include "cpu/micro/blocks.h"
#include "tensor/encoding.h"

int64_t tv_strips_bytes(const tv_block_layout *layout, int64_t columns);

// From encoded blocks, whose lines are the columns, into zeroed strips with int8 zeros; and back, into blocks
// whose levels are zero.
void tv_strips_pack(const tv_block_layout *layout, int64_t columns, const tv_blocks *blocks, char *strips);
void tv_strips_unpack(const tv_block_layout *layout, int64_t columns, const char *strips,
                      const tv_blocks *blocks);
