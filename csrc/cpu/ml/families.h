// This folder has the operators of ai.onnx.ml, which scikit-learn's pipelines become: trees, linear models,
// support vector machines, and the encoding of features. Start with predictor.h, which all classifiers and
// regressors share.
#pragma once

// clang-format off
#define TV_ML_FAMILIES(X) \
  X(encoders) \
  X(features) \
  X(linear_svm) \
  X(trees)
// clang-format on
