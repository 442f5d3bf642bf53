// The classifiers and regressors of ai.onnx.ml. Their kernels check the lists of parameters, as they read
// them.
#include <inttypes.h>

#include "ops/ml.h"
#include "ops/registry.h"

int64_t tv_ml_score_count(const tv_node *node) {
  const int64_t classes = tv_ml_count(tv_ml_list(node, "classlabels_"));
  if (classes == 0) {
    const char *name = tv_op_attribute(node->op, "targets") ? "targets" : "n_targets";
    return tv_node_attribute(node, name) ? tv_node_int(node, name) : 1;
  }
  // Support vectors without probabilities give one score for each pair of classes.
  const bool by_pairs = tv_ml_list(node, "vectors_per_class") && !tv_ml_list(node, "prob_a");
  return by_pairs && classes > 2 && classes <= INT32_MAX ? classes * (classes - 1) / 2 : classes;
}

static tv_status infer_model(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  TV_TRY(tv_infer_check_rank(infer, 0, 1, 2));
  const tv_dim rows = input->rank == 1 ? tv_dim_of(1) : tv_shape_dim(input, 0);
  const bool classifies = tv_port_count(infer->node->op->outputs) == 2;
  if (classifies) {
    const tv_attribute *labels = NULL;
    TV_TRY(tv_ml_require_list(infer->node, "classlabels_", &labels));
    infer->outputs[0].type.dtype = tv_ml_dtype(labels);
    *tv_infer_output_shape(infer, 0) = (tv_shape){1, {rows}};
  }
  const int64_t scores = tv_ml_score_count(infer->node);
  if (scores < 1 || scores > INT32_MAX) {
    return tv_fail(TV_MODEL_ERROR, "there would be %" PRId64 " scores for each row", scores);
  }
  if (infer->output_count > classifies) {
    *tv_infer_output_shape(infer, classifies) = (tv_shape){2, {rows, tv_dim_of(scores)}};
  }
  return TV_OK;
}

#define MODEL \
  .inputs = TV_PORTS(TV_PORT("X", TV_ML_NUMBERS, 'T', 0)), .flags = TV_OP_SENSITIVE, .infer = infer_model
#define REGRESSOR MODEL, .outputs = TV_PORTS(TV_PORT("Y", TV_ONLY(TV_FLOAT32), 0, 0))
#define CLASSIFIER \
  MODEL, .outputs = TV_PORTS(TV_PORT("Y", TV_ML_LABELS, 'L', 0), TV_PORT("Z", TV_ONLY(TV_FLOAT32), 0, 0))

// clang-format off
#define TRANSFORM {TV_TEXT("post_transform", "NONE"), .choices = "NONE|SOFTMAX|LOGISTIC|SOFTMAX_ZERO|PROBIT"}
#define LABELS(integers) {TV_MAYBE("classlabels_" integers, INTS)}, {TV_MAYBE("classlabels_strings", STRINGS)}
#define SUPPORT_VECTORS \
  TRANSFORM, {TV_MAYBE("coefficients", FLOATS)}, {TV_MAYBE("kernel_params", FLOATS)}, \
  {TV_TEXT("kernel_type", "LINEAR"), .choices = "LINEAR|POLY|RBF|SIGMOID"}, {TV_MAYBE("rho", FLOATS)}, \
  {TV_MAYBE("support_vectors", FLOATS)}
#define REALS(name) {TV_MAYBE(name, FLOATS)}, {TV_MAYBE(name "_as_tensor", TENSOR), .since = 3}
#define TREES(leaf) \
  TRANSFORM, REALS("base_values"), REALS("nodes_hitrates"), REALS("nodes_values"), REALS(leaf "_weights"), \
  {TV_MAYBE("nodes_falsenodeids", INTS)}, {TV_MAYBE("nodes_featureids", INTS)}, \
  {TV_MAYBE("nodes_missing_value_tracks_true", INTS)}, {TV_MAYBE("nodes_modes", STRINGS)}, \
  {TV_MAYBE("nodes_nodeids", INTS)}, {TV_MAYBE("nodes_treeids", INTS)}, {TV_MAYBE("nodes_truenodeids", INTS)}, \
  {TV_MAYBE(leaf "_ids", INTS)}, {TV_MAYBE(leaf "_nodeids", INTS)}, {TV_MAYBE(leaf "_treeids", INTS)}
// clang-format on

static const tv_op ops[] = {
    {TV_ML_OP("LinearClassifier", 1), .summary = "Classifies rows by linear scores.", CLASSIFIER,
     .attributes = TV_ATTRIBUTES(TRANSFORM, LABELS("ints"), {TV_REQUIRED("coefficients", FLOATS)},
                                 {TV_MAYBE("intercepts", FLOATS)}, {TV_INT("multi_class", 0)})},
    {TV_ML_OP("LinearRegressor", 1), .summary = "Predicts linear functions of each row.", REGRESSOR,
     .attributes = TV_ATTRIBUTES(TRANSFORM, {TV_MAYBE("coefficients", FLOATS)},
                                 {TV_MAYBE("intercepts", FLOATS)}, {TV_INT("targets", 1)})},
    {TV_ML_OP("SVMClassifier", 1), .summary = "Classifies rows with a support vector machine.", CLASSIFIER,
     .attributes = TV_ATTRIBUTES(SUPPORT_VECTORS, LABELS("ints"), {TV_MAYBE("prob_a", FLOATS)},
                                 {TV_MAYBE("prob_b", FLOATS)}, {TV_MAYBE("vectors_per_class", INTS)})},
    {TV_ML_OP("SVMRegressor", 1),
     .summary = "Predicts a value, or finds outliers, with a support vector machine.", REGRESSOR,
     .attributes = TV_ATTRIBUTES(SUPPORT_VECTORS, {TV_INT("n_supports", 0)}, {TV_INT("one_class", 0)})},
    {TV_ML_OP("TreeEnsembleClassifier", 1), .summary = "Classifies rows with decision trees.", CLASSIFIER,
     .attributes = TV_ATTRIBUTES(TREES("class"), LABELS("int64s"))},
    {TV_ML_OP("TreeEnsembleRegressor", 1), .summary = "Predicts values with decision trees.", REGRESSOR,
     .attributes = TV_ATTRIBUTES(TREES("target"), {TV_MAYBE("n_targets", INT)},
                                 {TV_TEXT("aggregate_function", "SUM"), .choices = "AVERAGE|SUM|MIN|MAX"})},
    {TV_ML_OP("TreeEnsemble", 5),
     .summary = "Predicts values with decision trees that may test for membership.",
     .inputs = TV_PORTS(TV_PORT("X", TV_IEEE_FLOATS, 'T', 0)),
     .outputs = TV_PORTS(TV_PORT("Y", TV_IEEE_FLOATS, 'T', 0)), .flags = TV_OP_SENSITIVE,
     .infer = infer_model,
     .attributes = TV_ATTRIBUTES(
         {TV_INT("aggregate_function", 1), .choices = "0|1|2|3"}, {TV_REQUIRED("leaf_targetids", INTS)},
         {TV_REQUIRED("leaf_weights", TENSOR)}, {TV_MAYBE("membership_values", TENSOR)},
         {TV_MAYBE("n_targets", INT)}, {TV_REQUIRED("nodes_falseleafs", INTS)},
         {TV_REQUIRED("nodes_falsenodeids", INTS)}, {TV_REQUIRED("nodes_featureids", INTS)},
         {TV_MAYBE("nodes_hitrates", TENSOR)}, {TV_MAYBE("nodes_missing_value_tracks_true", INTS)},
         {TV_REQUIRED("nodes_modes", TENSOR)}, {TV_REQUIRED("nodes_splits", TENSOR)},
         {TV_REQUIRED("nodes_trueleafs", INTS)}, {TV_REQUIRED("nodes_truenodeids", INTS)},
         {TV_INT("post_transform", 0), .choices = "0|1|2|3|4"}, {TV_REQUIRED("tree_roots", INTS)})},
};

TV_DEFINE_OPS(ml_models, ops);
