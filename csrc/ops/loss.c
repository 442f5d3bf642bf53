// The losses of a classifier, for scores of (N, C, ...) and labels of (N, ...).
#include "graph/infer.h"
#include "ops/registry.h"

static tv_status infer_loss(tv_infer *infer) {
  const tv_shape *scores = tv_infer_shape(infer, 0);
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  for (int axis = 0; axis < scores->rank - 1; axis++) {
    TV_TRY(tv_infer_check_rank(infer, 1, scores->rank - 1, scores->rank - 1));
    TV_TRY(tv_infer_check_dim(infer, 1, axis, scores->dims[axis + (axis > 0)]));
  }
  TV_TRY(tv_infer_check_rank(infer, 2, 1, 1));
  TV_TRY(tv_infer_check_dim(infer, 2, 0, tv_shape_dim(scores, 1)));
  *tv_infer_output_shape(infer, 0) =
      tv_node_text_is(infer->node, "reduction", "none") ? *tv_infer_shape(infer, 1) : (tv_shape){.rank = 0};
  if (infer->output_count > 1) {
    *tv_infer_output_shape(infer, 1) = *scores;
  }
  return TV_OK;
}

// clang-format off
#define REAL(name, flags) TV_PORT(name, TV_FLOATS, 'T', flags)
#define LOSS .since = 12, .flags = TV_OP_SENSITIVE, .infer = infer_loss, \
  .attributes = TV_ATTRIBUTES({TV_MAYBE("ignore_index", INT)}, {TV_TEXT("reduction", "mean"), .choices = "none|sum|mean"})
// clang-format on

static const tv_op ops[] = {
    {.name = "NegativeLogLikelihoodLoss",
     LOSS,
     .summary = "Negates and weighs the log probability of each label.",
     .inputs = TV_PORTS(REAL("input", 0), TV_PORT("target", TV_INDICES, 'I', 0), REAL("weight", TV_OPTIONAL)),
     .outputs = TV_PORTS(REAL("loss", 0))},
    {.name = "SoftmaxCrossEntropyLoss",
     LOSS,
     .summary = "Takes LogSoftmax over the classes, and then NegativeLogLikelihoodLoss.",
     .inputs =
         TV_PORTS(REAL("scores", 0), TV_PORT("labels", TV_INDICES, 'I', 0), REAL("weights", TV_OPTIONAL)),
     .outputs = TV_PORTS(REAL("output", 0), REAL("log_prob", TV_OPTIONAL))},
};

TV_DEFINE_OPS(loss, ops);
