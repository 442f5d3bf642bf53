// MaxUnpool and Col2Im, which spread their input over an image of zeros.
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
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

// Integers wrap, so they add up in their own type. A plane of 16-bit floats is summed in float32.
static tv_dtype sum_dtype(tv_dtype dtype) {
  return tv_dtype_is_float(dtype) ? tv_real_dtype(dtype) : dtype;
}

static tv_status resize_col2im(tv_resize *resize) {
  const tv_tensor *y = resize->outputs[0];
  resize->worker_scratch_bytes =
      tv_staging_bytes(y, sum_dtype(y->dtype), tv_dims_product(y->dims, 2, y->rank));
  tv_col2im_window(resize->infer, resize->plan);
  return TV_OK;
}

#define ADD_RUN(type)                                          \
  for (int64_t i = 0; i < count; i++) {                        \
    ((type *)y)[to + i * step] += ((const type *)x)[from + i]; \
  }

static void add_integers(size_t size, const void *x, int64_t from, int64_t count, void *y, int64_t to,
                         int64_t step) {
  if (size == sizeof(uint8_t)) {
    ADD_RUN(uint8_t)
  } else if (size == sizeof(uint16_t)) {
    ADD_RUN(uint16_t)
  } else if (size == sizeof(uint32_t)) {
    ADD_RUN(uint32_t)
  } else {
    ADD_RUN(uint64_t)
  }
}

static void add_run(const tv_tensor *input, int64_t from, int64_t count, void *y, int64_t to, int64_t step) {
  typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
  const tv_dtype dtype = input->dtype;
  const void *x = input->data;
  if (dtype != TV_FLOAT32 && tv_dtype_is_integer(dtype)) {
    add_integers(tv_dtype_size(dtype), x, from, count, y, to, step);
    return;
  }
  const tv_dtype wide = tv_real_dtype(dtype);
  int64_t i = 0;
  for (; dtype == TV_FLOAT32 && step == 1 && i + 4 <= count; i += 4) {
    *(four *)((float *)y + to + i) += *(const four *)((const float *)x + from + i);
  }
  for (; i < count; i++) {
    const int64_t place = to + i * step;
    tv_real_store(y, wide, place, tv_real_load(y, wide, place) + tv_real_load(x, dtype, from + i));
  }
}

// Adds one tap of every window from `axis` inwards. `taps` has that tap's place on each axis.
static void add_tap(const tv_call *call, const int64_t *taps, int axis, int64_t from, void *plane,
                    int64_t to) {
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
    add_run(call->inputs[0], from, inside.count, plane, to, along->stride);
    return;
  }
  for (int64_t i = 0; i < inside.count; i++) {
    add_tap(call, taps, axis + 1, from + i, plane, to + i * along->stride);
  }
}

static void fold_planes(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const tv_window *window = call->plan;
  const tv_tensor *y = call->outputs[0];
  const int64_t tap_count = call->inputs[0]->dims[1] / y->dims[1];
  const tv_columns run = tv_dense_run(tv_dims_product(y->dims, 2, y->rank));
  const tv_staging staging = {sum_dtype(y->dtype), tv_call_worker_scratch(call, worker)};
  tv_pace pace = {.team = call->team};
  for (int64_t plane = begin; plane < end && !tv_pace_stops(&pace, run.length); plane++) {
    void *sums = tv_staging_read(staging, y, plane * run.length, run).data;
    for (int64_t tap = 0; tap < tap_count && !tv_pace_stops(&pace, COST * call->inputs[0]->dims[2]); tap++) {
      int64_t taps[TV_MAX_SPATIAL_RANK] = {0};
      for (int64_t axis = window->rank - 1, rest = tap; axis >= 0; rest /= window->axes[axis--].kernel) {
        taps[axis] = rest % window->axes[axis].kernel;
      }
      add_tap(call, taps, 0, plane * tap_count + tap, sums, 0);
    }
    tv_staging_write(staging, y, plane * run.length, run);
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

static const tv_kernel kernels[] = {
    {.op = "MaxUnpool", .run = run_unpool},
    {.op = "Col2Im",
     .dtypes = TV_NUMBERS,
     .plan_size = sizeof(tv_window),
     .resize = resize_col2im,
     .run = run_col2im},
};

TV_DEFINE_KERNELS(unpool, kernels);
