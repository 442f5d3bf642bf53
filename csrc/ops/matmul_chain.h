// MatMulChain: a product in int8, with the steps that make its input. They hand it on as rounded rows, so it
// is never stored in floats. Any line but the last may be missing:
//
//   X = norm(X) * Scale + Shift                   along the last axis
//   X = X * InnerFactors + InnerOffsets           as smoothing leaves it, and only before the next line
//   X = inner_activation(X InnerW + InnerBias)    if `gated`: that of the first half, times the second
//   X = X * Factors + Offsets
//   Y = activation(X W + Bias + Residual) * post_scale + post_shift
#pragma once

enum {
  TV_CHAINED_DATA,
  TV_CHAINED_WEIGHTS,
  TV_CHAINED_BIAS,
  TV_CHAINED_RESIDUAL,
  TV_CHAINED_FACTORS,
  TV_CHAINED_OFFSETS,
  TV_CHAINED_INNER_WEIGHTS,
  TV_CHAINED_INNER_BIAS,
  TV_CHAINED_INNER_FACTORS,
  TV_CHAINED_INNER_OFFSETS,
  TV_CHAINED_SCALE,
  TV_CHAINED_SHIFT,
  TV_CHAINED_INPUT_COUNT
};

// The second output, for a norm that has other readers too.
enum { TV_CHAINED_NORMALIZED = 1 };

enum {
  TV_CHAINED_LONGEST_NORM = 8192,  // Its row is summed in one piece.
  // The inner product is computed a few blocks at a time, and each must start at a whole vector.
  TV_CHAINED_COLUMN_UNIT = 16,
};
