// RotaryEmbedding and FusedRotary. The walk runs over rows, each operand without its last axis.
#include "cpu/attention/rotary.h"

#include <inttypes.h>

#include "base/checked.h"
#include "cpu/attention/attend.h"
#include "cpu/common/convert.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/micro/micro.h"
#include "tensor/walk.h"

enum { X, COS, SIN, POSITIONS };

typedef struct rotary_job {
  const tv_rotation *rotation;
  int64_t depth;
  const tv_tensor *operands[SIN + 1];
  const tv_tensor *y;
} rotary_job;

// A row of an operand as float32: where it lies, or else in `buffer`.
static const float *widened(const rotary_job *job, int operand, const void *row, float *buffer) {
  const tv_dtype dtype = job->operands[operand]->dtype;
  if (dtype == TV_FLOAT32) {
    return row;
  }
  tv_cpu_convert(operand == X ? job->depth : job->rotation->pairs + job->rotation->b_offset, dtype, row,
                 TV_FLOAT32, buffer);
  return buffer;
}

static void rotate_row(const rotary_job *job, const void *source, const void *cos, const void *sin,
                       void *target) {
  float buffers[SIN + 1][TV_ROTARY_NARROW_DEPTH];
  const int64_t rotated = 2 * job->rotation->pairs;
  const float *x = widened(job, X, source, buffers[X]);
  float *y = job->y->dtype == TV_FLOAT32 ? target : buffers[X];
  tv_micro_get()->token->rotate(job->rotation, x, widened(job, COS, cos, buffers[COS]),
                                widened(job, SIN, sin, buffers[SIN]), y);
  if (x != y && rotated < job->depth) {
    memcpy(y + rotated, x + rotated, (size_t)(job->depth - rotated) * sizeof(float));
  }
  if (y != target) {
    tv_cpu_convert(job->depth, TV_FLOAT32, y, job->y->dtype, target);
  }
}

static void rotate_rows(void *context, int64_t count, void *const *data, const int64_t *strides) {
  const rotary_job *job = context;
  for (int64_t row = 0; row < count; row++) {
    rotate_row(job, tv_real_address(data[1], job->operands[X]->dtype, row * strides[1]),
               tv_real_address(data[2], job->operands[COS]->dtype, row * strides[2]),
               tv_real_address(data[3], job->operands[SIN]->dtype, row * strides[3]),
               tv_real_address(data[0], job->y->dtype, row * strides[0]));
  }
}

static void rotate_rows_at(void *context, int64_t count, void *const *data, const int64_t *strides) {
  const rotary_job *job = context;
  const tv_tensor *cos = job->operands[COS];
  const tv_tensor *sin = job->operands[SIN];
  for (int64_t row = 0; row < count; row++) {
    // Checked before, but a caller could change a fed array meanwhile.
    const int64_t position =
        tv_clamp(((const int64_t *)data[2])[row * strides[2]], -cos->dims[0], cos->dims[0] - 1);
    const int64_t offset = (position < 0 ? position + cos->dims[0] : position) * cos->dims[1];
    rotate_row(job, tv_real_address(data[1], job->operands[X]->dtype, row * strides[1]),
               tv_real_address(cos->data, cos->dtype, offset), tv_real_address(sin->data, sin->dtype, offset),
               tv_real_address(data[0], job->y->dtype, row * strides[0]));
  }
}

static tv_tensor row_starts(const tv_tensor *tensor) {
  tv_tensor starts = *tensor;
  starts.rank--;
  return starts;
}

// Makes (batch, length, ...) broadcast against (batch, heads, length, ...).
static tv_tensor with_head_axis(const tv_tensor *tensor) {
  tv_tensor view = *tensor;
  for (int axis = view.rank++; axis > 1; axis--) {
    view.dims[axis] = view.dims[axis - 1];
    view.strides[axis] = view.strides[axis - 1];
  }
  view.dims[1] = 1;
  return view;
}

// The other axes broadcast to those of `y`.
static void rotate(const tv_rotation *rotation, const tv_tensor *x, const tv_tensor *cos,
                   const tv_tensor *sin, const tv_tensor *y, tv_team *team) {
  const tv_tensor rows[] = {row_starts(y), row_starts(x), row_starts(cos), row_starts(sin)};
  rotary_job job = {rotation, y->dims[y->rank - 1], {x, cos, sin}, y};
  tv_walk walk;
  tv_walk_init(&walk, (const tv_tensor *[]){&rows[0], &rows[1], &rows[2], &rows[3]}, 4);
  tv_walk_run(&walk, (void *[]){y->data, x->data, cos->data, sin->data}, team, job.depth, rotate_rows, &job);
}

tv_status tv_rotate_at(const tv_rotation *rotation, const tv_tensor *x, const tv_tensor *cos,
                       const tv_tensor *sin, const tv_tensor *positions, const tv_tensor *y, tv_team *team) {
  tv_pace pace = {.team = team};
  for (int64_t index = 0; index < tv_tensor_count(positions) && !tv_pace_stops(&pace, 1); index++) {
    const int64_t position = tv_tensor_get_int(positions, index);
    if (position < -cos->dims[0] || position >= cos->dims[0]) {
      return tv_fail(TV_RUN_ERROR,
                     "position %" PRId64 " is outside cos_cache and sin_cache, which have %" PRId64 " rows",
                     position, cos->dims[0]);
    }
  }
  const tv_tensor rows[] = {row_starts(y), row_starts(x), with_head_axis(positions)};
  rotary_job job = {rotation, y->dims[y->rank - 1], {x, cos, sin}, y};
  tv_walk walk;
  tv_walk_init(&walk, (const tv_tensor *[]){&rows[0], &rows[1], &rows[2]}, 3);
  tv_walk_run(&walk, (void *[]){y->data, x->data, positions->data}, team, job.depth, rotate_rows_at, &job);
  return TV_OK;
}

static void keep_narrow(tv_resize *resize, int64_t depth) {
  for (int input = X; input <= SIN && depth <= TV_ROTARY_NARROW_DEPTH; input++) {
    tv_staging_keep_input(resize, input);
  }
  if (resize->inputs[X]->dtype != TV_FLOAT32) {
    tv_staging_keep_output(resize, 0);
  }
}

static tv_status resize_rotary(tv_resize *resize) {
  tv_resize_ask_dense_rows(resize, X);
  const tv_tensor *cos = resize->inputs[COS];
  *(tv_rotation *)resize->plan =
      (tv_rotation){cos->dims[cos->rank - 1], tv_node_int(resize->node, "interleaved") != 0, 0};
  keep_narrow(resize, tv_heads_view(resize->inputs[X], tv_node_int(resize->node, "num_heads")).dims[3]);
  tv_resize_may_overwrite(resize, 0, X);
  return TV_OK;
}

static tv_status run_rotary(const tv_call *call) {
  const int64_t heads = tv_node_int(call->node, "num_heads");
  const tv_tensor x = tv_heads_view(call->inputs[X], heads);
  const tv_tensor y = tv_heads_view(call->outputs[0], heads);
  if (tv_call_input(call, POSITIONS) != NULL) {
    return tv_rotate_at(call->plan, &x, call->inputs[COS], call->inputs[SIN], call->inputs[POSITIONS], &y,
                        call->team);
  }
  const tv_tensor cos = with_head_axis(call->inputs[COS]);
  const tv_tensor sin = with_head_axis(call->inputs[SIN]);
  rotate(call->plan, &x, &cos, &sin, &y, call->team);
  return TV_OK;
}

static tv_status resize_fused_rotary(tv_resize *resize) {
  for (int input = X; input <= SIN; input++) {
    tv_resize_ask_dense_rows(resize, input);
  }
  const int64_t pairs = resize->outputs[0]->dims[resize->outputs[0]->rank - 1] / 2;
  *(tv_rotation *)resize->plan = (tv_rotation){pairs, false, pairs};
  keep_narrow(resize, 2 * pairs);
  return TV_OK;
}

static tv_status run_fused_rotary(const tv_call *call) {
  rotate(call->plan, call->inputs[X], call->inputs[COS], call->inputs[SIN], call->outputs[0], call->team);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "RotaryEmbedding",
     .floats_as = TV_FLOAT32,
     .strided_inputs = 1U << X,
     .plan_size = sizeof(tv_rotation),
     .resize = resize_rotary,
     .run = run_rotary},
    {.op = "FusedRotary",
     .domain = TV_DOMAIN,
     .floats_as = TV_FLOAT32,
     .strided_inputs = TV_ALL_INPUTS,
     .plan_size = sizeof(tv_rotation),
     .resize = resize_fused_rotary,
     .run = run_fused_rotary},
};

TV_DEFINE_KERNELS(rotary, kernels);
