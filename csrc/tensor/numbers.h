// What kind of numbers a weight holds. That decides whether its arithmetic can be rearranged.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Whether they are integers, or small integers times one factor, as in a box blur or Sobel's filter over 8.
// Their users count on sums that are exact. Zeros alone pass too. Other numbers are refused after a few.
bool tv_are_scaled_integers(const float *numbers, int64_t count);
