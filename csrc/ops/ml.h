// What the operators of ai.onnx.ml share with each other, and with their kernels.
#pragma once

#include "graph/infer.h"

#define TV_ML_DOMAIN "ai.onnx.ml"
#define TV_ML_NUMBERS (TV_INDICES | TV_ONLY(TV_FLOAT32) | TV_ONLY(TV_FLOAT64))
#define TV_ML_LABELS (TV_ONLY(TV_INT64) | TV_ONLY(TV_STRING))

// Of the attributes whose names start with `prefix`, the first that holds anything; or NULL. These operators
// spell a list once for each dtype: "classlabels_strings", "classlabels_int64s".
const tv_attribute *tv_ml_list(const tv_node *node, const char *prefix);
// Both accept NULL.
int64_t tv_ml_count(const tv_attribute *list);
tv_dtype tv_ml_dtype(const tv_attribute *list);
// As tv_ml_list, but there must be one.
TV_MUST_USE tv_status tv_ml_require_list(const tv_node *node, const char *prefix,
                                         const tv_attribute **out_list);

// A LabelEncoder or a CategoryMapper as a table. NULL keys or values stand for 0, 1, 2...
typedef struct tv_ml_table {
  const tv_attribute *keys;
  const tv_attribute *values;
  const tv_attribute *fallback;
} tv_ml_table;

tv_ml_table tv_ml_table_of(const tv_node *node, tv_dtype input);

#define TV_ML_OP(op, opset) .name = (op), .domain = TV_ML_DOMAIN, .since = (opset)

// How many scores a classifier or a regressor gives for each row.
int64_t tv_ml_score_count(const tv_node *node);
