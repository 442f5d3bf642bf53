// NegativeLogLikelihoodLoss and SoftmaxCrossEntropyLoss.
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/micro/sum.h"
#include "cpu/reduce/softmax.h"

enum { LABELS_INPUT = 1, WEIGHTS_INPUT = 2 };
enum { LABEL_COST = 16 };

static bool takes_softmax(const tv_node *node) {
  return tv_op_is(node->op, NULL, "SoftmaxCrossEntropyLoss");
}

static tv_status resize_loss(tv_resize *resize) {
  const tv_tensor *x = resize->inputs[0];
  *(tv_slab *)resize->plan =
      (tv_slab){.outer = x->dims[0], .length = x->dims[1], .inner = tv_dims_product(x->dims, 2, x->rank)};
  if (takes_softmax(resize->node) && (resize->output_count < 2 || resize->outputs[1] == NULL)) {
    resize->scratch_bytes = tv_tensor_bytes(x);
  }
  if (takes_softmax(resize->node)) {
    tv_softmax_resize(resize, resize->plan);
  }
  return TV_OK;
}

static void *logarithms_of(const tv_call *call) {
  if (!takes_softmax(call->node)) {
    return call->inputs[0]->data;
  }
  return tv_call_output(call, 1) != NULL ? call->outputs[1]->data : call->scratch;
}

static int64_t label_at(const tv_tensor *labels, int64_t index) {
  return labels->dtype == TV_INT64 ? ((const int64_t *)labels->data)[index]
                                   : ((const int32_t *)labels->data)[index];
}

static tv_status run_loss(const tv_call *call) {
  const tv_slab *slab = call->plan;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const tv_tensor *weights = tv_call_input(call, WEIGHTS_INPUT);
  const tv_tensor *y = call->outputs[0];
  const tv_attribute *ignored = tv_node_attribute(call->node, "ignore_index");
  const bool reduces = !tv_node_text_is(call->node, "reduction", "none");
  void *logarithms = logarithms_of(call);
  if (takes_softmax(call->node) && slab->length > 0) {
    tv_softmax_run(call, slab, true, &(tv_tensor){.dtype = dtype, .data = logarithms});
  }
  tv_sum total = {0};
  tv_sum total_weight = {0};
  tv_pace pace = {.team = call->team};
  for (int64_t i = 0; y != NULL && i < slab->outer * slab->inner && !tv_pace_stops(&pace, LABEL_COST); i++) {
    const int64_t label = label_at(call->inputs[LABELS_INPUT], i);
    double loss = 0;
    if (ignored == NULL || label != ignored->integer) {
      if (label < 0 || label >= slab->length) {
        return tv_fail(TV_RUN_ERROR, "a label is %lld, but there are %lld classes", (long long)label,
                       (long long)slab->length);
      }
      const double weight = weights != NULL ? tv_real_load(weights->data, dtype, label) : 1;
      loss = -weight * tv_real_load(logarithms, dtype,
                                    (i / slab->inner * slab->length + label) * slab->inner + i % slab->inner);
      tv_sum_add(&total, loss);
      tv_sum_add(&total_weight, weight);
    }
    if (!reduces) {
      tv_real_store(y->data, dtype, i, loss);
    }
  }
  if (y != NULL && reduces) {
    tv_real_store(y->data, dtype, 0,
                  tv_sum_value(total) /
                      (tv_node_text_is(call->node, "reduction", "mean") ? tv_sum_value(total_weight) : 1));
  }
  return TV_OK;
}

#define LOSS(name) {.op = (name), .plan_size = sizeof(tv_slab), .resize = resize_loss, .run = run_loss}

static const tv_kernel kernels[] = {LOSS("NegativeLogLikelihoodLoss"), LOSS("SoftmaxCrossEntropyLoss")};

TV_DEFINE_KERNELS(loss, kernels);
