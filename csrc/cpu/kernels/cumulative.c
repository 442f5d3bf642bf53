// CumSum, CumProd and LogCumSumExp. Each result is the one before it, combined with one more element.
#include <math.h>

#include "base/checked.h"
#include "cpu/kernels/movement.h"

// Where the axis is not the last, this many neighbouring lines advance together.
#define LANES 1024

// `length` steps, `step` elements apart, of `lanes` neighbouring lines.
typedef void (*line_scanner)(const void *input, void *output, int64_t length, int64_t step, int64_t lanes);

// The compiler makes vectors of a loop of this fixed length.
#define BUNDLE 16

#define DEFINE_SCANNER(name, type, combine)                                                              \
  typedef type name##_number;                                                                            \
  __attribute__((noinline)) static void name##_step(const type *restrict before, const type *restrict x, \
                                                    name##_number *restrict y, int64_t lanes) {          \
    int64_t first = 0;                                                                                   \
    for (; first + BUNDLE <= lanes; first += BUNDLE) {                                                   \
      _Pragma("GCC unroll 4") for (int lane = 0; lane < BUNDLE; lane++) {                                \
        y[first + lane] = combine(before[first + lane], x[first + lane]);                                \
      }                                                                                                  \
    }                                                                                                    \
    for (; first < lanes; first++) {                                                                     \
      y[first] = combine(before[first], x[first]);                                                       \
    }                                                                                                    \
  }                                                                                                      \
  static void name(const void *input, void *output, int64_t length, int64_t step, int64_t lanes) {       \
    const type *x = input;                                                                               \
    name##_number *y = output;                                                                           \
    type total = y[0];                                                                                   \
    for (int64_t index = 1; index < length && lanes == 1; index++) {                                     \
      y[index * step] = total = combine(total, x[index * step]);                                         \
    }                                                                                                    \
    for (int64_t index = 1; index < length && lanes > 1; index++) {                                      \
      name##_step(y + (index - 1) * step, x + index * step, y + index * step, lanes);                    \
    }                                                                                                    \
  }

// Equal infinities must not be subtracted.
static double log_add_exp(double a, double b) {
  return a == b ? a + log(2) : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))

DEFINE_SCANNER(add_floats, float, ADD)
DEFINE_SCANNER(add_doubles, double, ADD)
DEFINE_SCANNER(add_integers, uint64_t, ADD)
DEFINE_SCANNER(multiply_floats, float, MULTIPLY)
DEFINE_SCANNER(multiply_doubles, double, MULTIPLY)
DEFINE_SCANNER(multiply_integers, uint64_t, MULTIPLY)
DEFINE_SCANNER(log_add_exp_doubles, double, log_add_exp)

typedef struct scan_rule {
  line_scanner scan;
  double neutral;
} scan_rule;

typedef struct scan_plan {
  int64_t outer;
  int64_t length;
  int64_t inner;
  bool exclusive;
  bool reverse;
} scan_plan;

static tv_status resize_scan(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  const int axis = (int)(tv_cumulative_axis(resize->infer).value + input->rank) % input->rank;
  *(scan_plan *)resize->plan = (scan_plan){
      .outer = tv_dims_product(input->dims, 0, axis),
      .length = input->dims[axis],
      .inner = tv_dims_product(input->dims, axis + 1, input->rank),
      .exclusive = tv_node_int(resize->node, "exclusive") != 0,
      .reverse = tv_node_int(resize->node, "reverse") != 0,
  };
  return TV_OK;
}

static void scan_lines(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const scan_rule *rule = call->state;
  const scan_plan *plan = call->plan;
  const tv_dtype dtype = call->outputs[0]->dtype;
  const int64_t size = (int64_t)tv_dtype_size(dtype);
  const int64_t groups = tv_divide_up(plan->inner, LANES);
  const int64_t step = plan->reverse ? -plan->inner : plan->inner;
  for (int64_t task = begin; task < end; task++) {
    const int64_t lane = task % groups * LANES;
    const int64_t lanes = tv_min(LANES, plan->inner - lane);
    const int64_t first =
        (task / groups * plan->length + (plan->reverse ? plan->length - 1 : 0)) * plan->inner;
    const char *input = (const char *)call->inputs[0]->data + (first + lane) * size;
    char *output = (char *)call->outputs[0]->data + (first + lane) * size;
    if (plan->exclusive) {
      tv_dtype_convert(lanes, TV_FLOAT64, &rule->neutral, 0, dtype, output, 1);
      if (plan->length == 1) {
        continue;
      }
      output += step * size;
    }
    tv_dtype_convert(lanes, dtype, input, 1, dtype, output, 1);
    rule->scan(input, output, plan->length - plan->exclusive, step, lanes);
  }
}

static tv_status run_scan(const tv_call *call) {
  const scan_plan *plan = call->plan;
  tv_parallel_range(call->team, plan->outer * tv_divide_up(plan->inner, LANES),
                    4 * plan->length * tv_min(plan->inner, LANES), scan_lines, (void *)call);
  return TV_OK;
}

#define SCAN(name, scanner, neutral)                                                           \
  .op = (name), .data = &(const scan_rule){scanner, neutral}, .state_size = sizeof(scan_rule), \
  .plan_size = sizeof(scan_plan), .resize = resize_scan, .run = run_scan

static const tv_kernel kernels[] = {
    {SCAN("CumSum", add_floats, 0), .dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32},
    {SCAN("CumSum", add_doubles, 0), .dtypes = TV_ONLY(TV_FLOAT64)},
    {SCAN("CumSum", add_integers, 0), .dtypes = TV_INTEGERS, .integers_as = TV_INT64},
    {SCAN("CumProd", multiply_floats, 1), .dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32},
    {SCAN("CumProd", multiply_doubles, 1), .dtypes = TV_ONLY(TV_FLOAT64)},
    {SCAN("CumProd", multiply_integers, 1), .dtypes = TV_INTEGERS, .integers_as = TV_INT64},
    {SCAN("LogCumSumExp", log_add_exp_doubles, -INFINITY), .floats_as = TV_FLOAT64},
};

TV_DEFINE_KERNELS(cumulative, kernels);
