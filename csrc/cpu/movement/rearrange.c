// Trilu, ReverseSequence, DepthToSpace and SpaceToDepth.
#include <inttypes.h>

#include "base/checked.h"
#include "cpu/common/movement.h"

typedef struct triangle {
  const char *input;
  char *output;
  int64_t rows;
  int64_t columns;
  int64_t element_size;
  int64_t diagonal;
  bool upper;
  tv_team *team;
} triangle;

static void keep_triangle(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const triangle *job = context;
  const int64_t bytes = job->columns * job->element_size;
  tv_pace pace = {.team = job->team};
  for (int64_t line = begin; line < end; line++) {
    const int64_t border = line % job->rows + job->diagonal + !job->upper;
    const size_t left = (size_t)(tv_clamp(border, 0, job->columns) * job->element_size);
    const size_t right = (size_t)bytes - left;
    const char *source = job->input + line * bytes;
    char *target = job->output + line * bytes;
    if (job->upper) {
      tv_paced_zero(&pace, target, left);
      tv_paced_copy(&pace, target + left, source + left, right);
    } else {
      tv_paced_copy(&pace, target, source, left);
      tv_paced_zero(&pace, target + left, right);
    }
  }
}

static tv_status run_trilu(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const tv_tensor *shift = tv_call_input(call, 1);
  triangle job = {
      .input = input->data,
      .output = call->outputs[0]->data,
      .rows = input->dims[input->rank - 2],
      .columns = input->dims[input->rank - 1],
      .element_size = (int64_t)tv_dtype_size(input->dtype),
      .diagonal = shift ? tv_clamp(tv_tensor_get_int(shift, 0), -TV_MAX_ELEMENTS, TV_MAX_ELEMENTS) : 0,
      .upper = tv_node_int(call->node, "upper") != 0,
      .team = call->team,
  };
  tv_parallel_range(call->team, tv_tensor_count(input) / job.columns, job.columns, keep_triangle, &job);
  return TV_OK;
}

static tv_status run_reverse_sequence(const tv_call *call) {
  const int batch_axis = (int)tv_node_int(call->node, "batch_axis");
  const int time_axis = 1 - batch_axis;
  const int64_t steps = call->inputs[0]->dims[time_axis];
  const int64_t entries = call->inputs[0]->dims[batch_axis];
  const int64_t cost = TV_COPY_COST + tv_tensor_count(call->inputs[0]) / entries;
  tv_pace pace = {.team = call->team};
  for (int64_t entry = 0; entry < entries && !tv_pace_stops(&pace, cost); entry++) {
    const int64_t length = tv_tensor_get_int(call->inputs[1], entry);
    if (length < 0 || length > steps) {
      return tv_fail(TV_RUN_ERROR,
                     "sequence %" PRId64 " has length %" PRId64 ", but there are %" PRId64 " steps", entry,
                     length, steps);
    }
    const tv_tensor source = tv_narrowed(call->inputs[0], batch_axis, entry, 1);
    const tv_tensor target = tv_narrowed(call->outputs[0], batch_axis, entry, 1);
    tv_tensor from = tv_narrowed(&source, time_axis, length - 1, length);
    tv_tensor to = tv_narrowed(&target, time_axis, 0, length);
    from.strides[time_axis] *= -1;
    tv_tensor_copy(&from, &to, call->team);
    from = tv_narrowed(&source, time_axis, length, steps - length);
    to = tv_narrowed(&target, time_axis, length, steps - length);
    tv_tensor_copy(&from, &to, call->team);
  }
  return TV_OK;
}

enum { BLOCK_ROW = 3, BLOCK_COLUMN = 5, SHORT_ROW = 4 };

// An image that is channels-last stays so.
static tv_status resize_blocks(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  if (input->dims[1] > 1 && input->strides[1] == 1 && !tv_tensor_is_dense(input)) {
    tv_tensor_set_order(resize->outputs[0], tv_order_channels_last(4));
  }
  return TV_OK;
}

// Both images can be seen as (N, C, H, block row, W, block column), and then a copy turns one into the other.
static void see_in_blocks(const tv_node *node, tv_tensor *deep, tv_tensor *wide) {
  const int64_t side = tv_node_int(node, "blocksize");
  const int64_t channels = wide->dims[1];
  const bool blocks_first = tv_node_text_is(node, "mode", "DCR");
  const int64_t channel_stride = deep->strides[1] * (blocks_first ? 1 : side * side);
  const int64_t block_stride = deep->strides[1] * (blocks_first ? channels : 1);
  const int64_t dims[] = {deep->dims[0], channels, deep->dims[2], side, deep->dims[3], side};
  const int64_t deep_strides[] = {deep->strides[0],    channel_stride,   deep->strides[2],
                                  block_stride * side, deep->strides[3], block_stride};
  const int64_t wide_strides[] = {wide->strides[0], wide->strides[1],        wide->strides[2] * side,
                                  wide->strides[2], wide->strides[3] * side, wide->strides[3]};
  deep->rank = wide->rank = 6;
  memcpy(deep->dims, dims, sizeof dims);
  memcpy(wide->dims, dims, sizeof dims);
  memcpy(deep->strides, deep_strides, sizeof deep_strides);
  memcpy(wide->strides, wide_strides, sizeof wide_strides);
}

static tv_status run_blocks(const tv_call *call) {
  tv_tensor input = *call->inputs[0];
  tv_tensor output = *call->outputs[0];
  if (input.dims[1] > output.dims[1]) {
    see_in_blocks(call->node, &input, &output);
  } else {
    see_in_blocks(call->node, &output, &input);
  }
  // Where a block's short rows would be innermost, each of its columns gets a copy of its own.
  const int64_t side = input.dims[BLOCK_ROW];
  if (side > SHORT_ROW || (output.strides[BLOCK_COLUMN] != 1 && input.strides[BLOCK_COLUMN] != 1)) {
    tv_tensor_copy(&input, &output, call->team);
    return TV_OK;
  }
  for (int64_t column = 0; column < side; column++) {
    const tv_tensor source = tv_narrowed(&input, BLOCK_COLUMN, column, 1);
    const tv_tensor target = tv_narrowed(&output, BLOCK_COLUMN, column, 1);
    tv_tensor_copy(&source, &target, call->team);
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Trilu", .run = run_trilu},
    {.op = "ReverseSequence", .strided_inputs = TV_ALL_INPUTS, .run = run_reverse_sequence},
    {.op = "DepthToSpace", .strided_inputs = TV_ALL_INPUTS, .resize = resize_blocks, .run = run_blocks},
    {.op = "SpaceToDepth", .strided_inputs = TV_ALL_INPUTS, .resize = resize_blocks, .run = run_blocks},
};

TV_DEFINE_KERNELS(rearrange, kernels);
