// Softmax and LogSoftmax, in the input's own layout.
#include "cpu/kernels/families.h"
#include "cpu/kernels/real.h"
#include "cpu/kernels/slab.h"
#include "ops/movement.h"

// What a row costs apart from its elements, in simple operations.
enum { ROW_COST = 48 };

typedef struct softmax_plan {
  tv_slab slab;
  bool logarithm;
} softmax_plan;

static tv_status resize_softmax(tv_resize *resize) {
  softmax_plan *plan = resize->plan;
  const int axis = tv_node_axis(resize->node, resize->inputs[0]->rank);
  // Before opset 13, all later axes take part.
  plan->slab = tv_slab_around(resize->inputs[0], (resize->node->op->since < 13 ? UINT32_MAX : 1U) << axis);
  plan->logarithm = tv_op_is(resize->node->op, NULL, "LogSoftmax");
  tv_tensor_set_order(resize->outputs[0], plan->slab.order);
  tv_resize_may_overwrite(resize, 0, 0);
  return TV_OK;
}

static void softmax_strips(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const softmax_plan *plan = call->plan;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const tv_micro_normalize *functions = tv_normalize_functions(dtype);
  const tv_slab *slab = &plan->slab;
  const int64_t width = tv_micro_get()->width;
  if (dtype == TV_FLOAT32 && slab->inner == 1 && slab->length <= TV_SHORT_ROW_VECTORS * width &&
      slab->outer >= width) {
    functions->softmax_short_rows((const float *)call->inputs[0]->data + begin * slab->length,
                                  (float *)call->outputs[0]->data + begin * slab->length, end - begin,
                                  slab->length, plan->logarithm);
    return;
  }
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(slab, index);
    functions->softmax(tv_real_address(call->inputs[0]->data, dtype, strip.offset),
                       tv_real_address(call->outputs[0]->data, dtype, strip.offset),
                       (tv_columns){slab->length, strip.width, slab->inner}, plan->logarithm);
  }
}

static tv_status run_softmax(const tv_call *call) {
  const tv_slab *slab = &((const softmax_plan *)call->plan)->slab;
  tv_parallel_range(call->team, tv_slab_strip_count(slab), tv_slab_strip_size(slab) + ROW_COST,
                    softmax_strips, (void *)call);
  return TV_OK;
}

#define SOFTMAX(name)                                                                               \
  TV_REAL_KERNELS(.op = (name), .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(softmax_plan), \
                  .resize = resize_softmax, .run = run_softmax)

static const tv_kernel kernels[] = {SOFTMAX("Softmax"), SOFTMAX("LogSoftmax")};

TV_DEFINE_KERNELS(softmax, kernels);
