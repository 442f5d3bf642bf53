// QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear and ByteLookup.
//
// The input is seen as (outer, length, inner) around the quantised axis. Between float32 and bytes, runs that
// share one scale go to the microkernels. All else is converted a piece at a time.
#include "cpu/quantized/quantize.h"

#include <math.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/convert.h"
#include "cpu/common/family.h"
#include "cpu/micro/normalize.h"
#include "ops/movement.h"
#include "tensor/minifloat.h"

enum { SCALE_INPUT = 1, ZERO_POINT_INPUT = 2 };
enum { SCALE_OUTPUT = 1, ZERO_POINT_OUTPUT = 2 };
enum { PIECE = 512, PLAIN_COST = 8 };

typedef struct quantize_plan {
  bool quantizes;
  bool saturates;
  bool on_vectors;
  tv_dtype precision;  // Of the division.
  int64_t length;
  int64_t inner;
  int64_t block;  // 0 unless the parameters have the input's rank.
} quantize_plan;

// Elements whose parameters are `step` apart, from `parameter` on.
typedef struct run {
  int64_t count;
  int64_t parameter;
  int64_t step;
} run;

static bool is_byte(tv_dtype dtype) {
  return dtype == TV_INT8 || dtype == TV_UINT8;
}

static bool varies(const tv_resize *resize, int input) {
  return input < resize->input_count && resize->inputs[input] != NULL &&
         tv_tensor_count(resize->inputs[input]) != 1;
}

static tv_dtype division_dtype(const tv_resize *resize) {
  const tv_dtype asked = (tv_dtype)tv_node_int(resize->node, "precision");
  const tv_dtype x = resize->inputs[0]->dtype;
  if (asked != TV_UNDEFINED) {
    return asked;
  }
  return x == TV_INT32 ? TV_FLOAT64 : x == resize->inputs[SCALE_INPUT]->dtype ? x : TV_FLOAT32;
}

static void keep_layout(tv_resize *resize) {
  const tv_order order = tv_tensor_order(resize->inputs[0]);
  tv_tensor_set_order(resize->inputs[0], order);
  if (resize->outputs[0] != NULL) {
    tv_tensor_set_order(resize->outputs[0], order);
  }
}

static tv_status resize_quantize(tv_resize *resize) {
  quantize_plan *plan = resize->plan;
  tv_tensor *x = resize->inputs[0];
  const tv_dtype y = resize->outputs[0]->dtype;
  *plan = (quantize_plan){.quantizes = tv_op_is(resize->node->op, NULL, "QuantizeLinear"),
                          .saturates = tv_node_int(resize->node, "saturate") != 0,
                          .precision = division_dtype(resize),
                          .length = 1,
                          .inner = tv_tensor_count(x)};
  if (varies(resize, SCALE_INPUT) || varies(resize, ZERO_POINT_INPUT)) {
    const int axis = tv_node_axis(resize->node, x->rank);
    tv_tensor_set_order(x, tv_order_row_major());
    plan->length = x->dims[axis];
    plan->inner = tv_dims_product(x->dims, axis + 1, x->rank);
    plan->block = tv_node_int(resize->node, "block_size");
  } else {
    keep_layout(resize);
  }
  plan->on_vectors = plan->quantizes
                         ? x->dtype == TV_FLOAT32 && plan->precision == TV_FLOAT32 && tv_dtype_is_integer(y)
                         : is_byte(x->dtype) && y == TV_FLOAT32;
  return TV_OK;
}

static run run_at(const quantize_plan *plan, int64_t index) {
  const int64_t column = index % plan->inner;
  const int64_t position = index / plan->inner % plan->length;
  if (plan->block == 0) {
    return plan->inner > 1 ? (run){plan->inner - column, position, 0}
                           : (run){plan->length - position, position, 1};
  }
  const int64_t block =
      index / plan->inner / plan->length * tv_divide_up(plan->length, plan->block) + position / plan->block;
  if (plan->inner > 1) {
    return (run){plan->inner - column, block * plan->inner + column, 1};
  }
  return (run){tv_min(plan->block - position % plan->block, plan->length - position), block, 0};
}

static void *element_at(const tv_tensor *tensor, int64_t index) {
  return (char *)tensor->data + (size_t)index * tv_dtype_size(tensor->dtype);
}

// Converts to float32 or to float64.
static void load_parameters(const tv_tensor *tensor, run part, int64_t count, tv_dtype dtype,
                            void *out_values) {
  static const uint8_t zero = 0;
  const bool single = tensor == NULL || tv_tensor_count(tensor) == 1;
  tv_dtype_convert(count, tensor != NULL ? tensor->dtype : TV_UINT8,
                   tensor != NULL ? element_at(tensor, single ? 0 : part.parameter) : &zero,
                   single ? 0 : part.step, dtype, out_values, 1);
}

static void round_to(tv_dtype dtype, double *values, int64_t count) {
  double narrow[PIECE];
  tv_dtype_convert(count, TV_FLOAT64, values, 1, dtype, narrow, 1);
  tv_dtype_convert(count, dtype, narrow, 1, TV_FLOAT64, values, 1);
}

void tv_quantized_store(double *steps, const double *zero_points, int64_t count, bool saturates,
                        tv_dtype dtype, void *target) {
  if (tv_dtype_is_integer(dtype)) {
    const tv_byte_range range = tv_quantized_range(dtype, 0);
    for (int64_t i = 0; i < count; i++) {
      const double stored = rint(steps[i]) + zero_points[i];
      steps[i] = stored > range.high ? range.high : stored > range.low ? stored : range.low;
    }
  } else {
    const double largest = saturates ? tv_minifloat_largest(dtype) : INFINITY;
    // A zero point of 0 turns -0 into 0, as the definition has it for all but the float8 types.
    const bool keeps_sign = tv_dtypes_have(TV_FLOAT8S, dtype);
    for (int64_t i = 0; i < count; i++) {
      const double stored = keeps_sign && zero_points[i] == 0 ? steps[i] : steps[i] + zero_points[i];
      steps[i] = fabs(stored) > largest ? copysign(largest, stored) : stored;
    }
  }
  tv_dtype_convert(count, TV_FLOAT64, steps, 1, dtype, target, 1);
}

static void dequantize_piece(const tv_call *call, int64_t index, run part) {
  static const float zeros[PIECE];
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  const int64_t width = part.step == 0 ? 1 : part.count;
  float values[PIECE];
  float scales[PIECE];
  float zero_points[PIECE];
  float *target = y->dtype == TV_FLOAT32 ? element_at(y, index) : values;
  tv_cpu_convert(part.count, x->dtype, element_at(x, index), TV_FLOAT32, target);
  load_parameters(call->inputs[SCALE_INPUT], part, width, TV_FLOAT32, scales);
  load_parameters(tv_call_input(call, ZERO_POINT_INPUT), part, width, TV_FLOAT32, zero_points);
  tv_micro_get()->normalize->affine(target, target, (tv_columns){part.count / width, width, width},
                                    &(tv_column_affine){zero_points, scales, zeros});
  if (target == values) {
    tv_dtype_convert(part.count, TV_FLOAT32, values, 1, y->dtype, element_at(y, index), 1);
  }
}

static void quantize_piece(const tv_call *call, int64_t index, run part) {
  const quantize_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  double values[PIECE];
  double scales[PIECE];
  double zero_points[PIECE];
  tv_dtype_convert(part.count, x->dtype, element_at(x, index), 1, TV_FLOAT64, values, 1);
  load_parameters(call->inputs[SCALE_INPUT], part, part.count, TV_FLOAT64, scales);
  load_parameters(tv_call_input(call, ZERO_POINT_INPUT), part, part.count, TV_FLOAT64, zero_points);
  round_to(plan->precision, values, part.count);
  round_to(plan->precision, scales, part.count);
  for (int64_t i = 0; i < part.count; i++) {
    values[i] /= scales[i];
  }
  round_to(plan->precision, values, part.count);
  tv_quantized_store(values, zero_points, part.count, plan->saturates, y->dtype, element_at(y, index));
}

// To integers of other widths than a byte's.
static void quantize_through_steps(const float *x, int64_t count, float scale, const tv_byte_range *range,
                                   tv_dtype dtype, char *y) {
  float stored[PIECE];
  for (int64_t done = 0; done < count; done += PIECE) {
    tv_micro_get()->quantize->round(x + done, tv_min(count - done, PIECE), scale, range, stored);
    tv_cpu_convert(tv_min(count - done, PIECE), TV_FLOAT32, stored, dtype,
                   y + (size_t)done * tv_dtype_size(dtype));
  }
}

static void convert_on_vectors(const tv_call *call, int64_t index, run part) {
  const tv_micro_quantize *micro = tv_micro_get()->quantize;
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  double scale = 0;
  double zero_point = 0;
  load_parameters(call->inputs[SCALE_INPUT], part, 1, TV_FLOAT64, &scale);
  load_parameters(tv_call_input(call, ZERO_POINT_INPUT), part, 1, TV_FLOAT64, &zero_point);
  if (x->dtype == TV_FLOAT32) {
    const tv_byte_range range = tv_quantized_range(y->dtype, (int32_t)zero_point);
    if (is_byte(y->dtype)) {
      micro->quantize(element_at(x, index), part.count, (float)scale, &range, element_at(y, index));
    } else {
      quantize_through_steps(element_at(x, index), part.count, (float)scale, &range, y->dtype,
                             element_at(y, index));
    }
  } else {
    micro->dequantize(element_at(x, index), x->dtype == TV_INT8, part.count, (float)scale, (float)zero_point,
                      element_at(y, index));
  }
}

static void convert_range(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const quantize_plan *plan = call->plan;
  for (int64_t index = begin; index < end;) {
    run part = run_at(plan, index);
    const bool on_vectors = plan->on_vectors && part.step == 0;
    part.count = tv_min(part.count, on_vectors ? end - index : tv_min(end - index, PIECE));
    (on_vectors        ? convert_on_vectors
     : plan->quantizes ? quantize_piece
                       : dequantize_piece)(call, index, part);
    index += part.count;
  }
}

static tv_status run_quantize(const tv_call *call) {
  const quantize_plan *plan = call->plan;
  tv_parallel_range(call->team, tv_tensor_count(call->inputs[0]), plan->on_vectors ? 1 : PLAIN_COST,
                    convert_range, (void *)call);
  return TV_OK;
}

typedef struct dynamic_job {
  const tv_call *call;
  float scale;
  tv_byte_range range;
} dynamic_job;

static tv_status resize_dynamic(tv_resize *resize) {
  keep_layout(resize);
  resize->worker_scratch_bytes = 2 * sizeof(float);
  return TV_OK;
}

static void bound_range(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  tv_micro_get()->quantize->extend_bounds(element_at(call->inputs[0], begin), end - begin,
                                          tv_call_worker_scratch(call, worker));
}

static void quantize_range(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const dynamic_job *job = context;
  tv_micro_get()->quantize->quantize(element_at(job->call->inputs[0], begin), end - begin, job->scale,
                                     &job->range, element_at(job->call->outputs[0], begin));
}

static tv_status run_dynamic(const tv_call *call) {
  const int64_t count = tv_tensor_count(call->inputs[0]);
  for (int worker = 0; worker < tv_team_size(call->team); worker++) {
    float *bounds = tv_call_worker_scratch(call, worker);
    bounds[0] = 0;
    bounds[1] = 0;
  }
  tv_parallel_range(call->team, count, 1, bound_range, (void *)call);
  float low = 0;
  float high = 0;
  for (int worker = 0; worker < tv_team_size(call->team); worker++) {
    const float *bounds = tv_call_worker_scratch(call, worker);
    low = fminf(low, bounds[0]);
    high = fmaxf(high, bounds[1]);
  }
  dynamic_job job = {.call = call, .scale = high > low ? (high - low) / UINT8_MAX : 1};
  job.range = tv_quantized_range(TV_UINT8, (int32_t)rintf(fminf(fmaxf(-low / job.scale, 0), UINT8_MAX)));
  if (tv_call_output(call, 0) != NULL) {
    tv_parallel_range(call->team, count, 1, quantize_range, &job);
  }
  if (tv_call_output(call, SCALE_OUTPUT) != NULL) {
    *(float *)call->outputs[SCALE_OUTPUT]->data = job.scale;
  }
  if (tv_call_output(call, ZERO_POINT_OUTPUT) != NULL) {
    *(uint8_t *)call->outputs[ZERO_POINT_OUTPUT]->data = (uint8_t)job.range.zero_point;
  }
  return TV_OK;
}

static tv_status resize_lookup(tv_resize *resize) {
  keep_layout(resize);
  tv_resize_may_overwrite(resize, 0, 0);
  return TV_OK;
}

static void look_up_lines(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const int64_t first = begin * TV_ALIGNMENT;
  tv_micro_get()->look_up(call->inputs[1]->data, element_at(call->inputs[0], first),
                          tv_min(end * TV_ALIGNMENT, tv_tensor_count(call->inputs[0])) - first,
                          element_at(call->outputs[0], first));
}

static tv_status run_lookup(const tv_call *call) {
  enum { LINE_COST = 16 };
  tv_parallel_range(call->team, tv_divide_up(tv_tensor_count(call->inputs[0]), TV_ALIGNMENT), LINE_COST,
                    look_up_lines, (void *)call);
  return TV_OK;
}

#define LINEAR(name)                   \
  {.op = (name),                       \
   .strided_inputs = 1,                \
   .plan_size = sizeof(quantize_plan), \
   .resize = resize_quantize,          \
   .run = run_quantize}

static const tv_kernel kernels[] = {
    LINEAR("QuantizeLinear"),
    LINEAR("DequantizeLinear"),
    {.op = "ByteLookup",
     .domain = TV_DOMAIN,
     .strided_inputs = 1,
     .resize = resize_lookup,
     .run = run_lookup},
    {.op = "DynamicQuantizeLinear", .strided_inputs = 1, .resize = resize_dynamic, .run = run_dynamic},
};

TV_DEFINE_KERNELS(quantize, kernels);
