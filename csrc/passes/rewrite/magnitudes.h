// When constants may be combined ahead of a run.
//
// A fusion may change the order of roundings, and may avoid an overflow. It must not cause an overflow or an
// underflow that the nodes would not have, nor drop a rounding that the graph is there to do.
#pragma once

#include "passes/rewrite/edit.h"
#include "tensor/numbers.h"

// Moving a larger factor across a sum could make terms overflow that would have cancelled.
#define TV_MAX_MOVED_FACTOR 0x1p24

typedef struct tv_contents {
  tv_magnitudes magnitudes;
  double leading;        // The first element.
  bool scaled_integers;  // Only known for float32.
} tv_contents;

static inline tv_contents tv_contents_of(double number) {
  return (tv_contents){tv_magnitudes_of(number), number, false};
}

// Loads the constant. NULL holds only zeros. Any other value, or a failure, which sticks to the edit, may
// hold anything.
tv_contents tv_value_contents(tv_edit *edit, const tv_value *value);

static inline tv_magnitudes tv_value_magnitudes(tv_edit *edit, const tv_value *value) {
  return tv_value_contents(edit, value).magnitudes;
}

// Whether (x * first) * second may become x * (first * second), in that dtype. `x * first` may be a sum.
bool tv_can_merge_factors(tv_magnitudes first, tv_magnitudes second, tv_dtype dtype);

// Whether an offset may move among the terms of a sum. Adding a large one, such as 1.5 * 2^23, is a way to
// round.
bool tv_can_move_offset(tv_magnitudes offset);
// Whether (x + first) + second may become x + (first + second), or the same with a subtraction. Not if one
// looks as if it were there to undo the other.
bool tv_can_merge_offsets(tv_contents first, tv_contents second, bool subtracts);
