// MaxUnpool and Col2Im, which spread their input over an image of zeros.
#include "cpu/kernels/movement.h"
#include "cpu/kernels/real.h"
#include "ops/sampling.h"

// Of one element of the input, in simple operations.
#define COST 4

// Where indices repeat, the last one wins.
static tv_status run_unpool(const tv_call *call) {
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  const int64_t *indices = call->inputs[1]->data;
  const int64_t count = tv_tensor_count(x);
  const int64_t places = tv_tensor_count(y);
  const size_t size = tv_dtype_size(x->dtype);
  tv_fill_with(y, NULL, call->team);
  tv_pace pace = {.team = call->team};
  for (int64_t i = 0; i < count && !tv_pace_stops(&pace, COST); i++) {
    if (indices[i] < 0 || indices[i] >= places) {
      return tv_fail(TV_RUN_ERROR, "index %lld is outside the output, %s", (long long)indices[i],
                     tv_tensor_phrase(y).text);
    }
    tv_move_block((char *)y->data + (size_t)indices[i] * size, (const char *)x->data + (size_t)i * size,
                  size);
  }
  return TV_OK;
}

static tv_status resize_col2im(tv_resize *resize) {
  tv_col2im_window(resize->infer, resize->plan);
  return TV_OK;
}

static void add_run(const tv_call *call, int64_t from, int64_t count, int64_t to, int64_t step) {
  typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
  const tv_dtype dtype = call->inputs[0]->dtype;
  const void *x = call->inputs[0]->data;
  void *y = call->outputs[0]->data;
  int64_t i = 0;
  for (; dtype == TV_FLOAT32 && step == 1 && i + 4 <= count; i += 4) {
    *(four *)((float *)y + to + i) += *(const four *)((const float *)x + from + i);
  }
  for (; i < count; i++) {
    const int64_t place = to + i * step;
    if (dtype == TV_INT64) {
      ((uint64_t *)y)[place] += ((const uint64_t *)x)[from + i];
    } else {
      tv_real_store(y, dtype, place, tv_real_load(y, dtype, place) + tv_real_load(x, dtype, from + i));
    }
  }
}

// Adds one tap of every window from `axis` inwards. `taps` has that tap's place on each axis.
static void add_tap(const tv_call *call, const int64_t *taps, int axis, int64_t from, int64_t to) {
  const tv_window *window = call->plan;
  const tv_window_axis *along = &window->axes[axis];
  // One tap of all windows lies as all taps of one window do, with stride and dilation swapped.
  const tv_window_axis swapped = {.input = along->input,
                                  .kernel = along->output,
                                  .stride = along->dilation,
                                  .dilation = along->stride,
                                  .pad_begin = along->pad_begin};
  const tv_window_taps inside = tv_window_taps_at(&swapped, taps[axis]);
  from = from * along->output + inside.first;
  to = to * along->input + inside.position;
  if (axis == window->rank - 1) {
    add_run(call, from, inside.count, to, along->stride);
    return;
  }
  for (int64_t i = 0; i < inside.count; i++) {
    add_tap(call, taps, axis + 1, from + i, to + i * along->stride);
  }
}

static void fold_planes(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_window *window = call->plan;
  const int64_t tap_count = call->inputs[0]->dims[1] / call->outputs[0]->dims[1];
  tv_pace pace = {.team = call->team};
  for (int64_t row = begin * tap_count;
       row < end * tap_count && !tv_pace_stops(&pace, COST * call->inputs[0]->dims[2]); row++) {
    int64_t taps[TV_MAX_SPATIAL_RANK] = {0};
    int64_t plane = row;
    for (int axis = window->rank - 1; axis >= 0; axis--) {
      taps[axis] = plane % window->axes[axis].kernel;
      plane /= window->axes[axis].kernel;
    }
    add_tap(call, taps, 0, row, plane);
  }
}

static tv_status run_col2im(const tv_call *call) {
  const tv_tensor *y = call->outputs[0];
  const int64_t planes = y->dims[0] * y->dims[1];
  tv_fill_with(y, NULL, call->team);
  if (tv_tensor_count(call->inputs[0]) > 0) {
    tv_parallel_range(call->team, planes, COST * tv_tensor_count(call->inputs[0]) / planes, fold_planes,
                      (void *)call);
  }
  return TV_OK;
}

#define COL2IM .op = "Col2Im", .plan_size = sizeof(tv_window), .resize = resize_col2im, .run = run_col2im

static const tv_kernel kernels[] = {
    {.op = "MaxUnpool", .run = run_unpool},
    TV_REAL_KERNELS(COL2IM),
    {COL2IM, .dtypes = TV_INTEGERS, .integers_as = TV_INT64},
};

TV_DEFINE_KERNELS(unpool, kernels);
