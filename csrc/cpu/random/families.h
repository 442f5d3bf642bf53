// This folder has the operators that draw random numbers. Start with random.h, which makes the numbers the
// same on any number of threads.
#pragma once

// clang-format off
#define TV_RANDOM_FAMILIES(X) \
  X(random)
// clang-format on
