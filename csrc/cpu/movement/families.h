// This folder has the operators that move, select or make elements and do no arithmetic on them. Start with
// view.c, whose operators only change strides, and then pad.c, which is a typical kernel.
#pragma once

// clang-format off
#define TV_MOVEMENT_FAMILIES(X) \
  X(gather) \
  X(generator) \
  X(pad) \
  X(rearrange) \
  X(scatter) \
  X(selection) \
  X(sequence) \
  X(view)
// clang-format on
