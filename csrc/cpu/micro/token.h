// The small steps that a transformer takes on one token's row.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Rotates `pairs` pairs of a row: (a, b) becomes (a cos - b sin, b cos + a sin).
typedef struct tv_rotation {
  int64_t pairs;
  bool interleaved;  // a pair is two neighbours, and not one element of each half
  int64_t b_offset;  // from the cosine and sine for a to those for b
} tv_rotation;

// Its rows are dense, and `stride` floats apart.
typedef struct tv_token_matrix {
  float *data;
  int64_t rows;
  int64_t columns;
  int64_t stride;
} tv_token_matrix;

typedef struct tv_micro_token {
  // In both, `y` may be `x`.
  void (*rotate)(const tv_rotation *rotation, const float *x, const float *cos, const float *sin, float *y);
  void (*multiply)(const float *x, const float *factors, float *y, int64_t count);
  // y = scale * (weights @ memory) + shift
  void (*combine)(tv_token_matrix memory, const float *weights, float scale, float shift, float *y);
  // memory = decay * memory + outer(key, value), with a decay for each row
  void (*remember)(tv_token_matrix memory, const float *decay, const float *key, const float *value);
} tv_micro_token;
