// A tensor seen as three dense axes, (outer, length, inner), for kernels that work along some of its axes.
//
// The view follows the tensor's order in memory, so a channels-last image reduced over its pixels is
// (N, H * W, C), and is not copied.
#pragma once

#include "base/checked.h"
#include "cpu/common/staging.h"

typedef struct tv_slab {
  int64_t outer;
  int64_t length;  // The chosen axes, together.
  int64_t inner;
  tv_order order;
} tv_slab;

// `axes` has a bit for each chosen axis. Gives `input`, a kernel's description, dense strides in which those
// axes lie next to each other; its own, if they will do.
tv_slab tv_slab_around(tv_tensor *input, uint32_t axes);

// Lays out, as (outer, inner), an output in which the chosen axes have size 1 or are gone.
void tv_slab_order_reduced(const tv_slab *slab, const tv_tensor *input, uint32_t axes, tv_tensor *output);

// Some neighbouring columns of one outer index: the unit of work.
typedef struct tv_slab_strip {
  int64_t offset;   // Of its first element.
  int64_t reduced;  // The same in an (outer, inner) output.
  int64_t width;
} tv_slab_strip;

// A few vectors, and whole cache lines.
enum { TV_SLAB_STRIP_WIDTH = 64 };

int64_t tv_slab_strip_count(const tv_slab *slab);
tv_slab_strip tv_slab_strip_at(const tv_slab *slab, int64_t index);
// The elements in a strip, at most.
int64_t tv_slab_strip_size(const tv_slab *slab);

// Room for a float or a double for each column of a strip.
typedef union tv_strip_reals {
  double wide[TV_SLAB_STRIP_WIDTH];
  float narrow[TV_SLAB_STRIP_WIDTH];
} tv_strip_reals;

// A long axis is cut into pieces that fit the cache, and that one chain of additions in each lane can sum.
enum { TV_SLAB_ROW_PIECE = 8192, TV_SLAB_COLUMN_PIECE = 256 };

static inline int64_t tv_slab_piece_length(const tv_slab *slab) {
  return slab->inner == 1 ? TV_SLAB_ROW_PIECE : TV_SLAB_COLUMN_PIECE;
}

static inline int64_t tv_slab_piece_count(const tv_slab *slab) {
  return tv_max(tv_divide_up(slab->length, tv_slab_piece_length(slab)), 1);
}

// What is staged at once: a piece of a strip, or several short strips that follow each other in memory.
typedef struct tv_slab_block {
  int64_t offset;  // These two are as in its first strip.
  int64_t reduced;
  int64_t strips;
  int64_t piece;
  int64_t length;    // Of each strip's part.
  tv_columns whole;  // Those parts, one below the other.
  bool is_last;      // Piece of its strips.
} tv_slab_block;

// The elements in a block, at most.
int64_t tv_slab_block_size(const tv_slab *slab);

// Goes through the blocks of some strips in order, until the run is interrupted:
//
//   for (tv_slab_walk walk = tv_slab_begin(slab, begin, end, team); tv_slab_next(&walk);) { ... walk.block
typedef struct tv_slab_walk {
  tv_slab_block block;
  const tv_slab *slab;
  int64_t strip;
  int64_t end;
  tv_pace pace;
} tv_slab_walk;

static inline tv_slab_walk tv_slab_begin(const tv_slab *slab, int64_t begin, int64_t end, tv_team *team) {
  return (tv_slab_walk){{.is_last = true}, slab, begin, end, {.team = team}};
}

bool tv_slab_next(tv_slab_walk *walk);
