// Gather, Pad, Tile and Resize. The host works out, and checks, which coordinates each axis reads.
#include <string.h>

#include "base/checked.h"
#include "cpu/common/indices.h"
#include "cpu/image/resize_taps.h"
#include "opencl/kernels/common.h"
#include "ops/movement.h"

#define OUTSIDE (-1)
// Antialiasing a strong reduction blends more inputs than one work-item should.
#define MAX_TAP_PRODUCT (1 << 20)

enum { INDICES = 1, PAD_VALUE = 2 };

typedef struct resample_plan {
  tv_cl_resample_arguments arguments;
  tv_order order;  // Of the output, which the arguments' axes follow.
  TV_ARRAY(int32_t) tables;
} resample_plan;

static bool blends(const tv_node *node) {
  return (tv_op_is(node->op, NULL, "Resize") || tv_op_is(node->op, NULL, "Upsample")) &&
         !tv_node_text_is(node, "mode", "nearest");
}

static bool supports_resize(const tv_node *node) {
  return !blends(node) || tv_dtypes_have(TV_CL_FLOATS, tv_node_input(node, 0)->fact.type.dtype);
}

static tv_status prepare_resample(tv_prepare *prepare) {
  static const char *const ELEMENTS[] = {[1] = "uchar", [2] = "ushort", [4] = "uint", [8] = "ulong"};
  const char *element = ELEMENTS[tv_dtype_size(tv_node_input(prepare->node, 0)->fact.type.dtype)];
  return tv_cl_prepare(prepare, tv_cl_resample_source,
                       blends(prepare->node) ? "" : tv_phrase_format("#define ELEMENT %s\n", element).text);
}

// Starts with no tables. `y` has the rank of `x`.
static void begin_plan(resample_plan *plan, const tv_tensor *x, const tv_tensor *y, tv_order order) {
  tv_cl_resample_arguments *resample = &plan->arguments;
  plan->order = order;
  resample->space = (tv_cl_space){.count = (int)tv_tensor_count(y), .rank = y->rank};
  resample->tap_product = 1;
  for (int place = 0; place < y->rank; place++) {
    resample->space.dims[place] = (int)y->dims[order.axes[place]];
    resample->space.strides[0][place] = (int)x->strides[order.axes[place]];
    resample->tables[place] = -1;
  }
}

static tv_status begin_table(resample_plan *plan, int place, int64_t taps) {
  tv_cl_resample_arguments *resample = &plan->arguments;
  if (taps * resample->tap_product > MAX_TAP_PRODUCT) {
    return tv_fail(TV_DEVICE_ERROR, "each output blends more inputs than the OpenCL kernel takes");
  }
  resample->tables[place] = (int)plan->tables.count;
  resample->taps[place] = (int)taps;
  resample->tap_product *= (int)taps;
  return TV_OK;
}

static void begin_in_input_order(tv_resize *resize) {
  const tv_order order = tv_tensor_order(resize->inputs[0]);
  tv_tensor_set_order(resize->outputs[0], order);
  begin_plan(resize->plan, resize->inputs[0], resize->outputs[0], order);
}

static void set_fill(tv_resize *resize, const char *attribute, tv_dtype dtype) {
  const float value = tv_node_float(resize->node, attribute);
  int64_t bytes = 0;
  tv_dtype_convert(1, TV_FLOAT32, &value, 1, dtype, &bytes, 1);
  memcpy(((resample_plan *)resize->plan)->arguments.fill, &bytes, sizeof bytes);
}

// What a position reads, counted from the first of the `kept` elements that padding leaves of the input.
static int64_t padded_source(const tv_node *node, int64_t position, int64_t kept) {
  if (position >= 0 && position < kept) {
    return position;
  }
  if (tv_op_is(node->op, NULL, "Tile") || tv_node_text_is(node, "mode", "wrap")) {
    return (position % kept + kept) % kept;
  }
  if (tv_node_text_is(node, "mode", "reflect") && kept > 1) {
    const int64_t period = 2 * (kept - 1);
    const int64_t phase = (position % period + period) % period;
    return phase < kept ? phase : period - phase;
  }
  return tv_node_text_is(node, "mode", "constant") ? OUTSIDE : tv_clamp(position, 0, kept - 1);
}

static tv_status resize_pad(tv_resize *resize) {
  resample_plan *plan = resize->plan;
  const tv_tensor *x = resize->inputs[0];
  const tv_tensor *y = resize->outputs[0];
  int64_t before[TV_MAX_RANK];
  tv_leading_pads(resize->infer, before);
  begin_in_input_order(resize);
  set_fill(resize, "value", y->dtype);
  for (int place = 0; place < y->rank && tv_tensor_count(y) > 0; place++) {
    const int axis = plan->order.axes[place];
    if (before[axis] == 0 && y->dims[axis] == x->dims[axis]) {
      continue;
    }
    const int64_t first = tv_max(-before[axis], 0);
    const int64_t kept = tv_min(x->dims[axis], y->dims[axis] - before[axis]) - first;
    TV_TRY(begin_table(plan, place, 1));
    for (int64_t position = 0; position < y->dims[axis]; position++) {
      const int64_t source = padded_source(resize->node, position - before[axis] - first, kept);
      TV_TRY(
          TV_ARRAY_PUSH_IN(resize->region, &plan->tables, (int32_t)(source < 0 ? OUTSIDE : first + source)));
    }
  }
  return TV_OK;
}

static tv_status add_taps(tv_resize *resize, int place, const tv_resize_taps *taps) {
  resample_plan *plan = resize->plan;
  const int64_t entries = taps->outputs * taps->count;
  TV_TRY(begin_table(plan, place, taps->count));
  for (int64_t entry = 0; entry < entries; entry++) {
    const bool outside = taps->outside != NULL && taps->outside[entry / taps->count];
    TV_TRY(
        TV_ARRAY_PUSH_IN(resize->region, &plan->tables, outside ? OUTSIDE : (int32_t)taps->offsets[entry]));
  }
  for (int64_t entry = 0; taps->weights != NULL && entry < entries; entry++) {
    const float weight = (float)taps->weights[entry];
    int32_t bits = 0;
    memcpy(&bits, &weight, sizeof bits);
    TV_TRY(TV_ARRAY_PUSH_IN(resize->region, &plan->tables, bits));
  }
  return TV_OK;
}

static tv_status resize_resize(tv_resize *resize) {
  const resample_plan *plan = resize->plan;
  const tv_tensor *y = resize->outputs[0];
  begin_in_input_order(resize);
  if (tv_tensor_count(y) == 0) {
    return TV_OK;
  }
  set_fill(resize, "extrapolation_value", blends(resize->node) ? TV_FLOAT32 : y->dtype);
  tv_resize_axis axes[TV_MAX_RANK];
  tv_resize_axes(resize->infer, axes);
  for (int place = 0; place < y->rank; place++) {
    const tv_resize_axis *axis = &axes[plan->order.axes[place]];
    tv_resize_taps taps;
    if (!tv_resize_axis_is_identity(axis)) {
      TV_TRY(tv_resize_taps_make(resize->node, axis, 1, resize->region, resize->team, &taps));
      TV_TRY(add_taps(resize, place, &taps));
    }
  }
  return TV_OK;
}

static tv_status resize_gather(tv_resize *resize) {
  const tv_tensor *x = resize->inputs[0];
  const int axis = tv_node_axis(resize->node, x->rank);
  tv_tensor flat = *x;
  flat.dims[axis] = tv_tensor_count(resize->inputs[INDICES]);
  begin_plan(resize->plan, x, &flat, tv_order_row_major());
  return begin_table(resize->plan, axis, 1);
}

static tv_status launch(const tv_call *call, const tv_cl_resample_arguments *resample, int32_t *entries,
                        int64_t count) {
  const tv_cl_kernel *kernel = ((const tv_cl_state *)call->state)->kernel;
  const tv_tensor on_host = {.dtype = TV_INT32, .rank = 1, .data = entries, .dims = {count}, .strides = {1}};
  tv_tensor tables;
  TV_TRY(tv_cl_upload(kernel->device, &on_host, &tables));
  const tv_tensor *operands[] = {call->outputs[0], call->inputs[0], &tables};
  tv_status status = tv_cl_enqueue_items((tv_cl_launch){.kernel = kernel,
                                                        .arguments = resample,
                                                        .argument_bytes = sizeof *resample,
                                                        .operands = operands,
                                                        .operand_count = TV_COUNT_OF(operands)},
                                         tv_tensor_count(call->outputs[0]));
  tv_tensor_release(&tables);
  return status;
}

static tv_status run_planned(const tv_call *call) {
  const resample_plan *plan = call->plan;
  tv_cl_resample_arguments resample = plan->arguments;
  const tv_tensor *value = tv_op_is(call->node->op, NULL, "Pad") ? tv_call_input(call, PAD_VALUE) : NULL;
  if (value != NULL) {
    memcpy(resample.fill, value->data, tv_dtype_size(value->dtype));
  }
  return launch(call, &resample, plan->tables.items, (int64_t)plan->tables.count);
}

static tv_status gather_into(const tv_call *call, int64_t *coordinates, int32_t *narrow, int64_t count) {
  if (coordinates == NULL || narrow == NULL) {
    return tv_out_of_memory();
  }
  tv_tensor data = *call->inputs[0];
  const int axis = tv_node_axis(call->node, data.rank);
  data.strides[axis] = 1;
  TV_TRY(
      tv_tuples_locate(&(tv_tuples){&data, call->inputs[INDICES], axis, 1, count}, call->team, coordinates));
  tv_dtype_convert(count, TV_INT64, coordinates, 1, TV_INT32, narrow, 1);
  return launch(call, &((const resample_plan *)call->plan)->arguments, narrow, count);
}

static tv_status run_gather(const tv_call *call) {
  const int64_t count = tv_tensor_count(call->inputs[INDICES]);
  tv_region region = {0};
  tv_status status = gather_into(call, TV_REGION_NEW(&region, int64_t, count),
                                 TV_REGION_NEW(&region, int32_t, count), count);
  tv_region_free(&region);
  return status;
}

// clang-format off
#define RESAMPLE(operator)                                                                            \
  .op = (operator), .name = "resample", .strided_inputs = 1, .state_size = sizeof(tv_cl_state), \
  .plan_size = sizeof(resample_plan), .prepare = prepare_resample
// clang-format on

static const tv_kernel kernels[] = {
    {RESAMPLE("Gather"), .host_inputs = 1 << INDICES, .resize = resize_gather, .run = run_gather},
    {RESAMPLE("Pad"), .host_inputs = 1 << PAD_VALUE, .resize = resize_pad, .run = run_planned},
    {RESAMPLE("Tile"), .resize = resize_pad, .run = run_planned},
    {RESAMPLE("Resize"), .supports = supports_resize, .resize = resize_resize, .run = run_planned},
    {RESAMPLE("Upsample"), .supports = supports_resize, .resize = resize_resize, .run = run_planned},
};

TV_CL_DEFINE_KERNELS(resample, kernels);
