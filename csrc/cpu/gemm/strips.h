// Weights that are stored as blocks of 4-bit or 8-bit codes, rearranged into the strips of
// cpu/micro/blocks.h. Nothing is rounded on the way.
#pragma once

#include "cpu/micro/blocks.h"
#include "tensor/encoding.h"

int64_t tv_strips_bytes(const tv_block_layout *layout, int64_t columns);

// For float activations. The encoding is one that tv_encoding_runs_along accepts.
tv_block_layout tv_strips_layout(tv_encoding encoding);

// The other way: the blocks of `count` weights that are `stored` in an encoding with that `inner`.
tv_blocks tv_strips_source(const tv_block_layout *layout, int64_t inner, int64_t count, void *stored);

// The lines of an encoding that some strips hold at one of their taps. Column c is the line
// first + c % run * step + c / run * run_step.
typedef struct tv_strip_lines {
  int64_t columns;
  int64_t tap;
  int64_t first;
  int64_t step;
  int64_t run;
  int64_t run_step;
} tv_strip_lines;

static inline tv_strip_lines tv_strip_lines_from(int64_t first, int64_t columns) {
  return (tv_strip_lines){.columns = columns, .first = first, .step = 1, .run = columns};
}

// From encoded blocks into zeroed strips; and back, into blocks whose levels are zero.
void tv_strips_pack(const tv_block_layout *layout, tv_strip_lines lines, const tv_blocks *blocks,
                    char *strips);
void tv_strips_unpack(const tv_block_layout *layout, tv_strip_lines lines, const char *strips,
                      const tv_blocks *blocks);

// For a packer of its own. The first writes one lane of a block's zeros. Once all else is in the strips, the
// second fills in their sums, if the layout has any.
void tv_strips_store_zero(const tv_block_layout *layout, char *zeros, int64_t lane, int zero);
void tv_strips_find_sums(const tv_block_layout *layout, int64_t columns, char *strips);
