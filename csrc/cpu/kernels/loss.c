// NegativeLogLikelihoodLoss and SoftmaxCrossEntropyLoss.
#include "cpu/kernels/families.h"
#include "cpu/kernels/real.h"
#include "cpu/kernels/slab.h"

enum { LABELS_INPUT = 1, WEIGHTS_INPUT = 2 };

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
  return TV_OK;
}

static void *logarithms_of(const tv_call *call) {
  if (!takes_softmax(call->node)) {
    return call->inputs[0]->data;
  }
  return tv_call_output(call, 1) != NULL ? call->outputs[1]->data : call->scratch;
}

static void softmax_strips(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_slab *slab = call->plan;
  const tv_tensor *x = call->inputs[0];
  void *logarithms = logarithms_of(call);
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(slab, index);
    tv_normalize_functions(x->dtype)->softmax(tv_real_address(x->data, x->dtype, strip.offset),
                                              tv_real_address(logarithms, x->dtype, strip.offset),
                                              (tv_columns){slab->length, strip.width, slab->inner}, true);
  }
}

static tv_status run_loss(const tv_call *call) {
  const tv_slab *slab = call->plan;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const int64_t *labels = call->inputs[LABELS_INPUT]->data;
  const tv_tensor *weights = tv_call_input(call, WEIGHTS_INPUT);
  const tv_tensor *y = call->outputs[0];
  const tv_attribute *ignored = tv_node_attribute(call->node, "ignore_index");
  const bool reduces = !tv_node_text_is(call->node, "reduction", "none");
  const void *logarithms = logarithms_of(call);
  if (takes_softmax(call->node) && slab->length > 0) {
    tv_parallel_range(call->team, tv_slab_strip_count(slab), tv_slab_strip_size(slab), softmax_strips,
                      (void *)call);
  }
  double total = 0;
  double total_weight = 0;
  for (int64_t i = 0; y != NULL && i < slab->outer * slab->inner; i++) {
    double loss = 0;
    if (ignored == NULL || labels[i] != ignored->integer) {
      if (labels[i] < 0 || labels[i] >= slab->length) {
        return tv_fail(TV_RUN_ERROR, "a label is %lld, but there are %lld classes", (long long)labels[i],
                       (long long)slab->length);
      }
      const double weight = weights != NULL ? tv_real_load(weights->data, dtype, labels[i]) : 1;
      loss = -weight *
             tv_real_load(logarithms, dtype,
                          (i / slab->inner * slab->length + labels[i]) * slab->inner + i % slab->inner);
      total += loss;
      total_weight += weight;
    }
    if (!reduces) {
      tv_real_store(y->data, dtype, i, loss);
    }
  }
  if (y != NULL && reduces) {
    tv_real_store(y->data, dtype, 0,
                  tv_node_text_is(call->node, "reduction", "mean") ? total / total_weight : total);
  }
  return TV_OK;
}

#define LOSS(name)                                                                     \
  TV_REAL_KERNELS(.op = (name), .integers_as = TV_INT64, .plan_size = sizeof(tv_slab), \
                  .resize = resize_loss, .run = run_loss)

static const tv_kernel kernels[] = {LOSS("NegativeLogLikelihoodLoss"), LOSS("SoftmaxCrossEntropyLoss")};

TV_DEFINE_KERNELS(loss, kernels);
