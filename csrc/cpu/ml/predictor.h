// What all classifiers and regressors of ai.onnx.ml do alike. A model only scores a block of rows; the rest
// is here: sharing the blocks among threads, transforming the scores, and choosing the labels.
#pragma once

#include "backend/kernel.h"

#define TV_PREDICTOR_ROWS 64

typedef struct tv_prediction {
  int64_t rows;  // At most TV_PREDICTOR_ROWS.
  int64_t features;
  const void *x;     // Dense, in the predictor's dtype.
  double *scores;    // `width` for each row; zeroed.
  int64_t *classes;  // For each row; -1 at first, which means the class with the highest score.
  void *work;
  tv_pace *pace;  // If it stops, the scores may be left unfinished.
} tv_prediction;

// ONNX's numbers.
typedef enum tv_post_transform {
  TV_NO_TRANSFORM,
  TV_SOFTMAX_TRANSFORM,
  TV_LOGISTIC_TRANSFORM,
  TV_SOFTMAX_ZERO_TRANSFORM,
  TV_PROBIT_TRANSFORM,
} tv_post_transform;

// The first member of the kernel's state.
typedef struct tv_predictor {
  int64_t width;
  tv_post_transform transform;
  tv_tensor labels;  // Empty for a regressor.
  tv_dtype dtype;    // float32 if the input is, or else float64.
  // The model's own `prepare` sets the rest.
  void (*score)(const void *state, const tv_prediction *block);
  int64_t features;
  bool ignores_more_features;
  int64_t row_cost;  // As for tv_parallel_range.
  size_t work_bytes;
} tv_predictor;

TV_MUST_USE tv_status tv_predictor_prepare(tv_prepare *prepare);
TV_MUST_USE tv_status tv_predictor_resize(tv_resize *resize);
TV_MUST_USE tv_status tv_predictor_run(const tv_call *call);

#define TV_PREDICTOR_KERNEL(name, state, preparer) \
  {.op = (name),                                   \
   .domain = TV_ML_DOMAIN,                         \
   .state_size = sizeof(state),                    \
   .prepare = (preparer),                          \
   .resize = tv_predictor_resize,                  \
   .run = tv_predictor_run}

// A list attribute of `count` numbers, converted to `dtype` in `region`. If it is `optional` and absent,
// zeros.
TV_MUST_USE tv_status tv_predictor_numbers(const tv_prepare *prepare, const char *name, int64_t count,
                                           bool optional, tv_dtype dtype, tv_region *region,
                                           void *out_numbers);
