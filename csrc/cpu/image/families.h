// This folder has the operators on images other than convolutions: pooling, resizing, sampling, regions of
// interest and the suppression of boxes. Start with pool.c. Those that read between pixels share sampler.h.
#pragma once

// clang-format off
#define TV_IMAGE_FAMILIES(X) \
  X(grid_sample) \
  X(non_max_suppression) \
  X(pool) \
  X(pool_plain) \
  X(resize) \
  X(roi) \
  X(unpool)
// clang-format on
