// ArgMax, ArgMin and Hardmax. A NaN beats every number, as in NumPy.
#include <string.h>

#include "cpu/kernels/families.h"
#include "cpu/kernels/real.h"
#include "cpu/kernels/slab.h"
#include "cpu/micro/reduce.h"
#include "ops/movement.h"

// A shorter row is searched faster element by element.
enum { LEAST_VECTOR_ROW = 12 };

typedef struct search_plan {
  tv_slab slab;
  bool smallest;
  bool last;
  bool is_unsigned;
} search_plan;

// An unsigned number that orders as the element does, or the reverse, with a NaN above all.
static inline uint64_t key_of(const search_plan *plan, const tv_tensor *x, int64_t index) {
  const uint64_t sign = (uint64_t)1 << 63;
  const uint64_t reverse = plan->smallest ? UINT64_MAX : 0;
  if (x->dtype == TV_INT64) {
    return ((const uint64_t *)x->data)[index] ^ (plan->is_unsigned ? 0 : sign) ^ reverse;
  }
  const double value = tv_real_load(x->data, x->dtype, index) + 0.0;  // The sum turns -0 into 0.
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? UINT64_MAX : bits ^ (-(bits >> 63) | sign) ^ reverse;
}

static void search_strip(const search_plan *plan, const tv_tensor *x, tv_slab_strip strip,
                         int64_t *out_places) {
  const int64_t length = plan->slab.length;
  if (x->dtype == TV_FLOAT32 && plan->slab.inner == 1 && length >= LEAST_VECTOR_ROW) {
    const tv_micro_reduce *micro = tv_micro_get()->reduce;
    const float *row = (const float *)x->data + strip.offset;
    float best = 0;
    micro->rows(plan->smallest ? TV_REDUCE_MIN : TV_REDUCE_MAX, row, 1, length, 1, &best);
    *out_places = micro->find(row, length, best, plan->last);
    return;
  }
  if (x->dtype == TV_FLOAT32 && plan->slab.inner > 1 && length <= TV_REDUCE_MAX_PLACES) {
    tv_micro_get()->reduce->locate((const float *)x->data + strip.offset, length, plan->slab.inner,
                                   strip.width, plan->smallest, plan->last, out_places);
    return;
  }
  uint64_t best[TV_SLAB_STRIP_WIDTH];
  for (int64_t column = 0; column < strip.width; column++) {
    best[column] = 0;
    out_places[column] = plan->last ? length - 1 : 0;
  }
  for (int64_t turn = 0; turn < length; turn++) {
    const int64_t place = plan->last ? length - 1 - turn : turn;
    for (int64_t column = 0; column < strip.width; column++) {
      const uint64_t key = key_of(plan, x, strip.offset + place * plan->slab.inner + column);
      const int64_t better = -(int64_t)(key > best[column]);  // A mask: a branch could not be predicted.
      out_places[column] ^= (out_places[column] ^ place) & better;
      best[column] = key > best[column] ? key : best[column];
    }
  }
}

static void search_strips(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const search_plan *plan = call->plan;
  const tv_tensor *y = call->outputs[0];
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(&plan->slab, index);
    if (y->dtype == TV_INT64) {
      search_strip(plan, call->inputs[0], strip, (int64_t *)y->data + strip.reduced);
      continue;
    }
    int64_t places[TV_SLAB_STRIP_WIDTH] = {0};
    search_strip(plan, call->inputs[0], strip, places);
    for (int64_t place = 0; place < plan->slab.length; place++) {
      for (int64_t column = 0; column < strip.width; column++) {
        tv_real_store(y->data, y->dtype, strip.offset + place * plan->slab.inner + column,
                      place == places[column]);
      }
    }
  }
}

static tv_status run_search(const tv_call *call) {
  const tv_slab *slab = &((const search_plan *)call->plan)->slab;
  tv_parallel_range(call->team, tv_slab_strip_count(slab), tv_slab_strip_size(slab), search_strips,
                    (void *)call);
  return TV_OK;
}

static tv_status resize_arg(tv_resize *resize) {
  search_plan *plan = resize->plan;
  tv_tensor *x = resize->inputs[0];
  const uint32_t axes = 1U << tv_node_axis(resize->node, x->rank);
  plan->slab = tv_slab_around(x, axes);
  plan->smallest = tv_op_is(resize->node->op, NULL, "ArgMin");
  plan->last = tv_node_int(resize->node, "select_last_index") != 0;
  plan->is_unsigned = !tv_dtype_is_signed(tv_node_input(resize->node, 0)->fact.type.dtype);
  tv_slab_order_reduced(&plan->slab, x, axes, resize->outputs[0]);
  resize->flops = (double)tv_tensor_count(x);
  return TV_OK;
}

static tv_status resize_hardmax(tv_resize *resize) {
  tv_tensor *x = resize->inputs[0];
  const int axis = tv_node_axis(resize->node, x->rank);
  ((search_plan *)resize->plan)->slab =
      tv_slab_around(x, (resize->node->op->since < 13 ? UINT32_MAX : 1U) << axis);
  return TV_OK;
}

#define SEARCH(name, function) \
  .op = (name), .plan_size = sizeof(search_plan), .resize = (function), .run = run_search
#define ARG(name) SEARCH(name, resize_arg), .strided_inputs = TV_ALL_INPUTS

static const tv_kernel kernels[] = {
    TV_REAL_KERNELS(ARG("ArgMax")),
    TV_REAL_KERNELS(ARG("ArgMin")),
    {ARG("ArgMax"), .dtypes = TV_INTEGERS, .integers_as = TV_INT64},
    {ARG("ArgMin"), .dtypes = TV_INTEGERS, .integers_as = TV_INT64},
    TV_REAL_KERNELS(SEARCH("Hardmax", resize_hardmax)),
};

TV_DEFINE_KERNELS(argmax, kernels);
