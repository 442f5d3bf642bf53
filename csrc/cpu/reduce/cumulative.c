// CumSum, CumProd and LogCumSumExp. Each result is the one before it, combined with one more element. A
// running total of floats is kept in float64.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"

enum {
  LANES = 1024,  // Where the axis is not the last, this many neighbouring lines advance together.
  BLOCK_ELEMENTS = 4 * LANES,
  BUNDLE = 16,  // The compiler makes vectors of a loop of this fixed length.
};

// `length` steps, `step` elements apart, of `lanes` neighbouring lines, which go on from their `totals`.
typedef void (*line_scanner)(const void *input, void *output, int64_t length, int64_t step, int64_t lanes,
                             void *totals);

#define DEFINE_SCANNER(name, type, wide, combine)                                                          \
  typedef type name##_number;                                                                              \
  typedef wide name##_total;                                                                               \
  __attribute__((noinline)) static void name##_step(name##_total *restrict totals, const type *restrict x, \
                                                    name##_number *restrict y, int64_t lanes) {            \
    int64_t first = 0;                                                                                     \
    for (; first + BUNDLE <= lanes; first += BUNDLE) {                                                     \
      _Pragma("GCC unroll 4") for (int lane = 0; lane < BUNDLE; lane++) {                                  \
        y[first + lane] = (type)(totals[first + lane] = combine(totals[first + lane], x[first + lane]));   \
      }                                                                                                    \
    }                                                                                                      \
    for (; first < lanes; first++) {                                                                       \
      y[first] = (type)(totals[first] = combine(totals[first], x[first]));                                 \
    }                                                                                                      \
  }                                                                                                        \
  static void name(const void *input, void *output, int64_t length, int64_t step, int64_t lanes,           \
                   void *totals) {                                                                         \
    const type *x = input;                                                                                 \
    name##_number *y = output;                                                                             \
    wide total = *(name##_total *)totals;                                                                  \
    for (int64_t index = 0; index < length && lanes == 1; index++) {                                       \
      y[index * step] = (type)(total = combine(total, x[index * step]));                                   \
    }                                                                                                      \
    *(name##_total *)totals = total;                                                                       \
    for (int64_t index = 0; index < length && lanes > 1; index++) {                                        \
      name##_step(totals, x + index * step, y + index * step, lanes);                                      \
    }                                                                                                      \
  }

// Equal infinities must not be subtracted.
static double log_add_exp(double a, double b) {
  return a == b ? a + log(2) : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))

DEFINE_SCANNER(add_floats, float, double, ADD)
DEFINE_SCANNER(add_doubles, double, double, ADD)
DEFINE_SCANNER(add_integers, uint64_t, uint64_t, ADD)
DEFINE_SCANNER(multiply_floats, float, double, MULTIPLY)
DEFINE_SCANNER(multiply_doubles, double, double, MULTIPLY)
DEFINE_SCANNER(multiply_integers, uint64_t, uint64_t, MULTIPLY)
DEFINE_SCANNER(log_add_exp_doubles, double, double, log_add_exp)

typedef struct scan_rule {
  line_scanner scan;
  tv_dtype dtype;  // Of the scanner's elements.
  double neutral;
} scan_rule;

typedef struct scan_plan {
  int64_t outer;
  int64_t length;
  int64_t inner;
  bool exclusive;
  bool reverse;
} scan_plan;

// A worker has a buffer for the input, one for the output, and then the totals.
static size_t buffer_bytes(const scan_rule *rule, const tv_tensor *input) {
  return tv_staging_bytes(input, rule->dtype, tv_min(tv_tensor_count(input), BLOCK_ELEMENTS));
}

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
  const int64_t lanes = tv_min(((const scan_plan *)resize->plan)->inner, LANES);
  resize->worker_scratch_bytes = 2 * buffer_bytes(resize->state, input) + (size_t)lanes * sizeof(double);
  return TV_OK;
}

// `origin` is the first element of the first line.
static void scan_group(const tv_call *call, int64_t origin, int64_t lanes, char *scratch, tv_pace *pace) {
  const scan_rule *rule = call->state;
  const scan_plan *plan = call->plan;
  const tv_tensor *output = call->outputs[0];
  const size_t bytes = buffer_bytes(rule, output);
  const tv_staging operands = {rule->dtype, scratch};
  const tv_staging results = {rule->dtype, scratch + bytes};
  void *totals = scratch + 2 * bytes;
  for (int64_t lane = 0; lane < lanes; lane++) {
    if (rule->dtype == TV_INT64) {
      ((int64_t *)totals)[lane] = (int64_t)rule->neutral;
    } else {
      ((double *)totals)[lane] = rule->neutral;
    }
  }
  if (plan->exclusive) {
    const int64_t first = origin + (plan->reverse ? plan->length - 1 : 0) * plan->inner;
    tv_dtype_convert(lanes, TV_FLOAT64, &(double){rule->neutral + 0.0}, 0, output->dtype,
                     tv_real_address(output->data, output->dtype, first), 1);
  }
  const int64_t steps = plan->length - plan->exclusive;
  const int64_t most = BLOCK_ELEMENTS / lanes;
  for (int64_t done = 0; done < steps && !tv_pace_stops(pace, 4 * tv_min(most, steps) * lanes);
       done += most) {
    const tv_columns block = {tv_min(most, steps - done), lanes, plan->inner};
    const int64_t from = origin + (plan->reverse ? plan->length - done - block.length : done) * plan->inner;
    const int64_t to = from + (plan->reverse ? -plan->inner : plan->inner) * plan->exclusive;
    const tv_staged x = tv_staging_read(operands, call->inputs[0], from, block);
    const tv_staged y = tv_staging_room(results, output, to, block);
    const int64_t first = plan->reverse ? (block.length - 1) * x.stride : 0;
    rule->scan(tv_real_address(x.data, rule->dtype, first), tv_real_address(y.data, rule->dtype, first),
               block.length, plan->reverse ? -x.stride : x.stride, lanes, totals);
    tv_staging_write(results, output, to, block);
  }
}

static void scan_lines(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const scan_plan *plan = call->plan;
  const int64_t groups = tv_divide_up(plan->inner, LANES);
  tv_pace pace = {.team = call->team};
  for (int64_t task = begin; task < end; task++) {
    const int64_t lane = task % groups * LANES;
    scan_group(call, task / groups * plan->length * plan->inner + lane, tv_min(LANES, plan->inner - lane),
               tv_call_worker_scratch(call, worker), &pace);
  }
}

static tv_status run_scan(const tv_call *call) {
  const scan_plan *plan = call->plan;
  tv_parallel_range(call->team, plan->outer * tv_divide_up(plan->inner, LANES),
                    4 * plan->length * tv_min(plan->inner, LANES), scan_lines, (void *)call);
  return TV_OK;
}

#define SCAN(name, scanner, dtype, neutral)                                                           \
  .op = (name), .data = &(const scan_rule){scanner, dtype, neutral}, .state_size = sizeof(scan_rule), \
  .plan_size = sizeof(scan_plan), .resize = resize_scan, .run = run_scan

// Adding to -0 changes nothing, not even the sign of a zero.
static const tv_kernel kernels[] = {
    {SCAN("CumSum", add_floats, TV_FLOAT32, -0.0), .dtypes = TV_FLOATS_TO_32},
    {SCAN("CumSum", add_doubles, TV_FLOAT64, -0.0), .dtypes = TV_ONLY(TV_FLOAT64)},
    {SCAN("CumSum", add_integers, TV_INT64, 0), .dtypes = TV_INTEGERS},
    {SCAN("CumProd", multiply_floats, TV_FLOAT32, 1), .dtypes = TV_FLOATS_TO_32},
    {SCAN("CumProd", multiply_doubles, TV_FLOAT64, 1), .dtypes = TV_ONLY(TV_FLOAT64)},
    {SCAN("CumProd", multiply_integers, TV_INT64, 1), .dtypes = TV_INTEGERS},
    {SCAN("LogCumSumExp", log_add_exp_doubles, TV_FLOAT64, -INFINITY)},
};

TV_DEFINE_KERNELS(cumulative, kernels);
