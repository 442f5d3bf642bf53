// The reductions that reduce.c leaves: in float64, or exactly in 64-bit integers, which wrap.
#include <math.h>

#include "cpu/kernels/reduce.h"

typedef enum operation { SUM, MEAN, PRODUCT, MAX, MIN, L1, SQUARES, L2, LP, LOG_SUM, LOG_SUM_EXP } operation;

typedef struct plain_plan {
  tv_slab slab;
  tv_dtype dtype;  // The node's own.
  double exponent;
} plain_plan;

static double extreme(bool largest, const double *x, int64_t length, int64_t stride) {
  double best = largest ? -INFINITY : INFINITY;
  for (int64_t i = 0; i < length; i++) {
    const double value = x[i * stride];
    best = isnan(value) || (largest ? value > best : value < best) ? value : best;
  }
  return best;
}

static double term(operation kind, double x, double parameter) {
  switch (kind) {
    case L1:
      return fabs(x);
    case SQUARES:
    case L2:
      return x * x;
    case LP:
      return pow(fabs(x), parameter);
    case LOG_SUM_EXP:
      return exp(x - parameter);
    default:
      return x;
  }
}

static double reduce_doubles(operation kind, const plain_plan *plan, const double *x) {
  const int64_t length = plan->slab.length;
  const int64_t stride = plan->slab.inner;
  if (kind == MAX || kind == MIN) {
    return extreme(kind == MAX, x, length, stride);
  }
  const double parameter = kind == LOG_SUM_EXP ? extreme(true, x, length, stride) : plan->exponent;
  if (!isfinite(parameter)) {
    return parameter;
  }
  double total = kind == PRODUCT ? 1 : 0;
  for (int64_t i = 0; i < length; i++) {
    total = kind == PRODUCT ? total * x[i * stride] : total + term(kind, x[i * stride], parameter);
  }
  switch (kind) {
    case MEAN:
      return total / (double)length;
    case L2:
      return sqrt(total);
    case LP:
      return pow(total, 1 / parameter);
    case LOG_SUM:
      return log(total);
    case LOG_SUM_EXP:
      return log(total) + parameter;
    default:
      return total;
  }
}

// Flipping the sign bit, and for a minimum all bits, makes every case the largest of unsigned numbers.
static uint64_t integer_extreme(bool largest, const plain_plan *plan, const uint64_t *x) {
  const bool is_signed = tv_dtype_is_signed(plan->dtype);
  const uint64_t highest = UINT64_MAX >> (64 - tv_dtype_bits(plan->dtype) + is_signed);
  const uint64_t lowest = is_signed ? ~highest : 0;
  const uint64_t flip = (is_signed ? (uint64_t)1 << 63 : 0) ^ (largest ? 0 : UINT64_MAX);
  uint64_t best = (largest ? lowest : highest) ^ flip;
  for (int64_t i = 0; i < plan->slab.length; i++) {
    const uint64_t key = x[i * plan->slab.inner] ^ flip;
    best = key > best ? key : best;
  }
  return best ^ flip;
}

static uint64_t reduce_integers(operation kind, const plain_plan *plan, const uint64_t *x) {
  if (kind == MAX || kind == MIN) {
    return integer_extreme(kind == MAX, plan, x);
  }
  const bool is_signed = tv_dtype_is_signed(plan->dtype);
  const int64_t length = plan->slab.length;
  uint64_t total = kind == PRODUCT;
  for (int64_t i = 0; i < length; i++) {
    const uint64_t value = x[i * plan->slab.inner];
    const bool negates = kind == L1 && is_signed && (int64_t)value < 0;
    total = kind == PRODUCT ? total * value
                            : total + (kind == SQUARES ? value * value
                                       : negates       ? -value
                                                       : value);
  }
  if (kind == MEAN && length > 0) {
    return is_signed ? (uint64_t)((int64_t)total / length) : total / (uint64_t)length;
  }
  return total;
}

static uint8_t reduce_bools(bool any, const tv_slab *slab, const uint8_t *x) {
  for (int64_t i = 0; i < slab->length; i++) {
    if ((x[i * slab->inner] != 0) == any) {
      return any;
    }
  }
  return !any;
}

static void reduce_strips(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const operation kind = *(const operation *)call->state;
  const plain_plan *plan = call->plan;
  const tv_dtype dtype = call->inputs[0]->dtype;
  const void *x = call->inputs[0]->data;
  void *y = call->outputs[0]->data;
  for (int64_t index = begin; index < end; index++) {
    const tv_slab_strip strip = tv_slab_strip_at(&plan->slab, index);
    for (int64_t column = 0; column < strip.width; column++) {
      const int64_t from = plan->slab.length > 0 ? strip.offset + column : 0;
      const int64_t to = strip.reduced + column;
      if (dtype == TV_FLOAT64) {
        ((double *)y)[to] = reduce_doubles(kind, plan, (const double *)x + from);
      } else if (dtype == TV_BOOL) {
        ((uint8_t *)y)[to] = reduce_bools(kind == MAX, &plan->slab, (const uint8_t *)x + from);
      } else {
        ((uint64_t *)y)[to] = reduce_integers(kind, plan, (const uint64_t *)x + from);
      }
    }
  }
}

static tv_status resize_plain(tv_resize *resize) {
  *(plain_plan *)resize->plan =
      (plain_plan){tv_reduce_lay_out(resize), tv_node_input(resize->node, 0)->fact.type.dtype,
                   (double)tv_node_int(resize->node, "p")};
  return TV_OK;
}

static tv_status run_plain(const tv_call *call) {
  const tv_slab *slab = &((const plain_plan *)call->plan)->slab;
  tv_parallel_range(call->team, tv_slab_strip_count(slab), 2 * tv_slab_strip_size(slab), reduce_strips,
                    (void *)call);
  return TV_OK;
}

static bool is_plain(const tv_node *node) {
  return !tv_reduce_is_tuned(node);
}

// clang-format off
#define PLAIN(op_name, kind, integer_dtype)                                                            \
  {.op = (op_name), .supports = is_plain, .floats_as = TV_FLOAT64, .integers_as = (integer_dtype),     \
   .strided_inputs = TV_ALL_INPUTS, .data = &(const operation){kind}, .state_size = sizeof(operation), \
   .plan_size = sizeof(plain_plan), .resize = resize_plain, .run = run_plain}
// clang-format on

static const tv_kernel kernels[] = {
    PLAIN("ReduceSum", SUM, TV_INT64),
    PLAIN("ReduceMean", MEAN, TV_INT64),
    PLAIN("ReduceProd", PRODUCT, TV_INT64),
    PLAIN("ReduceMax", MAX, TV_INT64),
    PLAIN("ReduceMin", MIN, TV_INT64),
    PLAIN("ReduceL1", L1, TV_INT64),
    PLAIN("ReduceSumSquare", SQUARES, TV_INT64),
    PLAIN("ReduceL2", L2, TV_FLOAT64),
    PLAIN("ReduceLogSum", LOG_SUM, TV_FLOAT64),
    PLAIN("ReduceLogSumExp", LOG_SUM_EXP, TV_FLOAT64),
    PLAIN("GlobalAveragePool", MEAN, TV_UNDEFINED),
    PLAIN("GlobalMaxPool", MAX, TV_UNDEFINED),
    PLAIN("GlobalLpPool", LP, TV_UNDEFINED),
};

TV_DEFINE_KERNELS(reduce_plain, kernels);
