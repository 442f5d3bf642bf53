// Weights that are stored as blocks of 4-bit or 8-bit codes, rearranged into the strips of
// cpu/micro/blocks.h. Nothing is rounded on the way.
#pragma once

#include "cpu/micro/blocks.h"
#include "tensor/encoding.h"

int64_t tv_strips_bytes(const tv_block_layout *layout, int64_t columns);

// From encoded blocks, whose lines are the columns, into zeroed strips; and back, into blocks
// whose levels are zero.
void tv_strips_pack(const tv_block_layout *layout, int64_t columns, const tv_blocks *blocks, char *strips);
void tv_strips_unpack(const tv_block_layout *layout, int64_t columns, const char *strips,
                      const tv_blocks *blocks);

// For a packer of its own. The first writes one lane of a block's zeros. Once all else is in the strips, the
// second fills in their sums, if the layout has any.
void tv_strips_store_zero(const tv_block_layout *layout, char *zeros, int64_t lane, int zero);
void tv_strips_find_sums(const tv_block_layout *layout, int64_t columns, char *strips);
