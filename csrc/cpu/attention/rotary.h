// Rotary position embeddings on tensors.
#pragma once

#include "cpu/micro/token.h"
#include "tensor/tensor.h"

// Rows of 16 bits are widened on the stack, so they may be no longer than this.
enum { TV_ROTARY_NARROW_DEPTH = 512 };

// Rotates the start of each row of `x`, in (batch, heads, length, depth), and copies the rest. All rows are
// dense, and `y` may be `x`. The angles are the rows of two dense tables that `positions` picks: int64 in
// (batch, length), or ones in their place. A position outside the tables is an error.
TV_MUST_USE tv_status tv_rotate_at(const tv_rotation *rotation, const tv_tensor *x, const tv_tensor *cos,
                                   const tv_tensor *sin, const tv_tensor *positions, const tv_tensor *y,
                                   tv_team *team);
