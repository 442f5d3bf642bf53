// MaxPool and AveragePool on floats up to 32 bits, and MaxPool on bytes.
//
// The unit of work is one output row along the last axis, or a stretch of a long one. Its windows cover some
// lines of the input, the same for the whole row. Channels-last, the vectors run over the channels. In planes
// they run along the row: the lines are first reduced into one, which is then reduced against shifted copies
// of itself. Under a large window, channels-last lines are first reduced into one too.
#include "cpu/image/pool.h"

#include <math.h>

#include "base/checked.h"
#include "cpu/common/staging.h"
#include "cpu/micro/convert.h"
#include "cpu/micro/narrow.h"
#include "cpu/micro/quantize.h"
#include "cpu/micro/reduce.h"

// In planes, a stride wastes lanes. Past this, a copy to channels-last is faster.
enum { MAX_PLANAR_STRIDE = 4 };
// Reduced along their length together, as one long line; as many as stay in the cache.
enum { PLANAR_ROWS = 16, PLANAR_FLOATS = 1 << 15 };
// Reducing the lines first must save more than this many loads for each output.
enum { SEPARATED_TAPS = 10 };
// So many bytes make one simple operation.
enum { BYTE_CHUNK = 16 };
// Finding an output's taps, in simple operations.
enum { TAPS_COST = 16 };
// A long line is cut at multiples of this, which are whole vectors.
enum { LINE_UNIT = 256 };
// A row is cut where it has more outputs than this, or where its lines would widen to more floats.
enum { STRETCH_OUTPUTS = 1 << 12, STRETCH_FLOATS = 1 << 15 };

// Some consecutive outputs of each row, and the part of each line under them. These count pixels.
typedef struct stretch {
  int64_t first_output;
  int64_t outputs;
  int64_t first_input;
  int64_t inputs;
  int64_t pad_begin;
  const tv_reduce_taps *taps;  // For each output, from `first_input`.
} stretch;

typedef struct pool_plan {
  tv_pooling pooling;
  bool planar;
  bool separates;      // Channels-last too, the lines are first reduced into one.
  int64_t channels;    // That lie side by side.
  int64_t y_pitch;     // From one pixel of the output to the next.
  int64_t image_size;  // In elements, of a sample or a plane.
  int64_t line_count;  // At most.
  int64_t rows;
  int64_t padded_width;  // What a stretch's windows span.
  int64_t joined_rows;
  int64_t most_inputs;  // Of a stretch.
  int64_t stretch_count;
  stretch *stretches;
} pool_plan;

bool tv_pooling_is_tuned(const tv_node *node) {
  const tv_dtype dtype = tv_node_input(node, 0)->fact.type.dtype;
  return dtype != TV_FLOAT64 && tv_node_output(node, 1) == NULL && !tv_op_is(node->op, NULL, "LpPool");
}

tv_status tv_pooling_describe(tv_resize *resize, tv_pooling *out_pooling) {
  const tv_op *op = resize->node->op;
  out_pooling->kind = tv_op_is(op, NULL, "MaxPool")  ? TV_POOL_MAX
                      : tv_op_is(op, NULL, "LpPool") ? TV_POOL_NORM
                                                     : TV_POOL_AVERAGE;
  out_pooling->counts_pads = tv_node_int(resize->node, "count_include_pad") != 0;
  TV_TRY(tv_window_resolve(resize->node, resize->inputs[0], NULL, false, &out_pooling->window));
  resize->flops = (double)tv_tensor_count(resize->outputs[0]);
  for (int axis = 0; axis < out_pooling->window.rank; axis++) {
    resize->flops *= (double)out_pooling->window.axes[axis].kernel;
  }
  return TV_OK;
}

int64_t tv_pooling_divisor(const tv_pooling *pooling, int axis, int64_t output) {
  tv_window_axis counted = pooling->window.axes[axis];
  if (pooling->counts_pads) {
    counted.input += counted.pad_begin + counted.pad_end;
    counted.pad_begin = 0;
  }
  return tv_window_taps_at(&counted, output).count;
}

static float scale_at(const tv_pooling *pooling, int axis, int64_t output) {
  return pooling->kind == TV_POOL_AVERAGE ? 1 / (float)tv_pooling_divisor(pooling, axis, output) : 1;
}

static const tv_window_axis *last_axis(const pool_plan *plan) {
  return &plan->pooling.window.axes[plan->pooling.window.rank - 1];
}

// Enough channels to fill a vector repay a copy to channels-last, unless each has only one long row.
static void choose_layout(tv_resize *resize, pool_plan *plan) {
  tv_tensor *x = resize->inputs[0];
  const tv_window_axis *last = last_axis(plan);
  plan->padded_width = tv_max((last->output - 1) * last->stride + (last->kernel - 1) * last->dilation + 1,
                              last->pad_begin + last->input);
  plan->planar = x->dtype == TV_FLOAT32 && (x->dims[1] == 1 || x->strides[1] != 1) &&
                 (x->dims[1] < tv_micro_get()->width || x->rank == 3) && last->stride <= MAX_PLANAR_STRIDE &&
                 plan->padded_width <= 2 * last->input && last->input >= 2 * tv_micro_get()->width;
  // The windows that straddle two joined rows are wasted.
  const bool joins = last->output * last->stride * 4 >= plan->padded_width;
  plan->joined_rows = joins ? tv_clamp(PLANAR_FLOATS / tv_max(plan->padded_width, 1), 1, PLANAR_ROWS) : 1;
  const tv_order order = plan->planar ? tv_order_row_major() : tv_order_channels_last(x->rank);
  tv_tensor_set_order(x, order);
  tv_tensor_set_order(resize->outputs[0], order);
  plan->channels = plan->planar ? 1 : x->dims[1];
  plan->image_size = tv_dims_product(x->dims, 2, x->rank) * plan->channels;
}

static int64_t span_of(const tv_window_axis *axis, int64_t outputs) {
  return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

static tv_status list_taps(tv_resize *resize, const pool_plan *plan, stretch *part, tv_pace *pace) {
  tv_reduce_taps *list = TV_REGION_NEW(resize->region, tv_reduce_taps, part->outputs);
  if (list == NULL) {
    return tv_out_of_memory();
  }
  for (int64_t index = 0; index < part->outputs; index++) {
    TV_TRY(tv_pace_stops(pace, TAPS_COST) ? tv_team_outcome(resize->team) : TV_OK);
    const int64_t output = part->first_output + index;
    const tv_window_taps taps = tv_window_taps_at(last_axis(plan), output);
    list[index] =
        (tv_reduce_taps){taps.count > 0 ? (taps.position - part->first_input) * plan->channels : 0,
                         taps.count, scale_at(&plan->pooling, plan->pooling.window.rank - 1, output)};
  }
  part->taps = list;
  return TV_OK;
}

// A stretch moves on by at least a window, so that no input is read more than twice.
static int64_t stretch_length(const pool_plan *plan, bool narrow) {
  const tv_window_axis *last = last_axis(plan);
  const int64_t fitting =
      narrow ? STRETCH_FLOATS / plan->line_count / plan->channels / last->stride : STRETCH_OUTPUTS;
  return tv_min(tv_max(tv_min(fitting, STRETCH_OUTPUTS), span_of(last, 1) / last->stride + 1), last->output);
}

static tv_status cut_rows(tv_resize *resize, pool_plan *plan) {
  const tv_window_axis *last = last_axis(plan);
  const int64_t length = stretch_length(plan, tv_is_narrow(resize->inputs[0]->dtype));
  plan->stretch_count = tv_divide_up(last->output, length);
  plan->stretches = TV_REGION_NEW(resize->region, stretch, plan->stretch_count);
  if (plan->stretches == NULL) {
    return tv_out_of_memory();
  }
  const tv_reduce_taps *inner_taps = NULL;  // Stretches that touch no padding share them.
  tv_pace pace = {.team = resize->team};
  for (int64_t index = 0; index < plan->stretch_count; index++) {
    stretch *part = &plan->stretches[index];
    const int64_t outputs = tv_min(length, last->output - index * length);
    const int64_t start = index * length * last->stride - last->pad_begin;
    const int64_t span = span_of(last, outputs);
    const int64_t first = tv_clamp(start, 0, last->input);
    *part = (stretch){index * length,
                      outputs,
                      first,
                      tv_clamp(start + span, 0, last->input) - first,
                      tv_clamp(-start, 0, span),
                      inner_taps};
    if (inner_taps == NULL || part->inputs < span) {
      TV_TRY(list_taps(resize, plan, part, &pace));
    }
    inner_taps = part->inputs == span ? part->taps : NULL;
    plan->most_inputs = tv_max(plan->most_inputs, part->inputs);
  }
  if (plan->stretch_count > 1) {
    plan->padded_width = span_of(last, length);
    plan->joined_rows = 1;
  }
  return TV_OK;
}

static tv_status resize_pool(tv_resize *resize) {
  pool_plan *plan = resize->plan;
  TV_TRY(tv_pooling_describe(resize, &plan->pooling));
  if (tv_tensor_count(resize->outputs[0]) == 0) {
    return TV_OK;
  }
  choose_layout(resize, plan);
  const tv_window *window = &plan->pooling.window;
  const tv_window_axis *last = &window->axes[window->rank - 1];
  plan->rows = tv_tensor_count(resize->outputs[0]) / plan->channels / last->output;
  plan->line_count = 1;
  for (int axis = 0; axis < window->rank - 1; axis++) {
    plan->line_count *= tv_clamp(window->axes[axis].input, 1, window->axes[axis].kernel);
  }
  tv_staging_keep_input(resize, 0);
  resize->outputs[0]->dtype = resize->inputs[0]->dtype;
  TV_TRY(cut_rows(resize, plan));
  resize->worker_scratch_bytes =
      (size_t)plan->line_count * sizeof(int64_t) +
      (plan->planar ? 2 * (size_t)(plan->joined_rows * plan->padded_width) * sizeof(float) : 0);
  resize->worker_scratch_bytes +=
      tv_is_narrow(resize->inputs[0]->dtype)
          ? (size_t)((plan->line_count * plan->most_inputs + plan->stretches[0].outputs) * plan->channels) *
                sizeof(float)
          : 0;
  plan->separates = !plan->planar && resize->outputs[0]->dtype == TV_FLOAT32 &&
                    plan->line_count * (tv_min(last->kernel, last->input) - last->stride) > SEPARATED_TAPS;
  resize->worker_scratch_bytes +=
      plan->separates ? (size_t)(plan->most_inputs * plan->channels) * sizeof(float) : 0;
  const bool takes_gaps = !plan->planar && resize->outputs[0]->dtype == TV_FLOAT32;
  plan->y_pitch = takes_gaps ? tv_resize_allow_gaps(resize, 1) : plan->channels;
  return TV_OK;
}

// Lists the lines under a stretch of a row, and sets `line_count` and `scale`.
static void find_lines(const pool_plan *plan, int64_t row, const stretch *part, int64_t *lines,
                       tv_reduce_windows *windows) {
  const tv_window *window = &plan->pooling.window;
  int64_t stride = window->axes[window->rank - 1].input * plan->channels;
  int64_t count = 1;
  lines[0] = part->first_input * plan->channels;
  windows->scale = 1;
  for (int axis = window->rank - 2; axis >= 0; axis--) {
    const tv_window_axis *along = &window->axes[axis];
    const tv_window_taps taps = tv_window_taps_at(along, row % along->output);
    for (int64_t tap = taps.count - 1; tap >= 0; tap--) {
      for (int64_t line = 0; line < count; line++) {
        lines[tap * count + line] = lines[line] + (taps.position + tap * along->dilation) * stride;
      }
    }
    windows->scale *= scale_at(&plan->pooling, axis, row % along->output);
    count *= taps.count;
    stride *= along->input;
    row /= along->output;
  }
  for (int64_t line = 0; line < count; line++) {
    lines[line] += row * plan->image_size;
  }
  windows->line_count = count;
}

// As the microkernel, but in pieces. No window has more than `most_taps` taps along a line.
static void reduce_windows(const tv_reduce_windows *whole, int64_t most_taps, tv_pace *pace) {
  const tv_micro_reduce *micro = tv_micro_get()->reduce;
  const int64_t cost = tv_max(whole->line_count * most_taps, 1);
  tv_reduce_windows piece = *whole;
  if (whole->output_count == 1) {
    TV_FOR_PIECES (first, length, tv_divide_up(whole->width, LINE_UNIT), cost * LINE_UNIT, pace) {
      piece.x = whole->x + first * LINE_UNIT;
      piece.y = whole->y + first * LINE_UNIT;
      piece.width = tv_min(length * LINE_UNIT, whole->width - first * LINE_UNIT);
      micro->windows(&piece);
    }
    return;
  }
  TV_FOR_PIECES (first, length, whole->output_count, cost * whole->width, pace) {
    piece.taps = whole->taps + first;
    piece.y = whole->y + first * (whole->width + whole->y_gap);
    piece.output_count = length;
    micro->windows(&piece);
  }
}

static int64_t most_taps_of(const pool_plan *plan) {
  return tv_min(last_axis(plan)->kernel, last_axis(plan)->input);
}

// Points the windows at float32 copies of their lines, which are `length` long.
static void widen_lines(const tv_tensor *input, int64_t length, int64_t *lines, float *widened,
                        tv_reduce_windows *windows) {
  const tv_converter widen = tv_micro_get()->convert->find(input->dtype, TV_FLOAT32);
  for (int64_t line = 0; line < windows->line_count; line++) {
    widen(length, (const uint16_t *)input->data + lines[line], widened + line * length);
    lines[line] = line * length;
  }
  windows->x = widened;
}

static void pool_planar_rows(const tv_call *call, const stretch *part, int64_t begin, int64_t end, int worker,
                             tv_pace *pace) {
  const pool_plan *plan = call->plan;
  const tv_window_axis last = *last_axis(plan);
  const tv_reduce_kind kind = plan->pooling.kind == TV_POOL_MAX ? TV_REDUCE_MAX : TV_REDUCE_SUM;
  const int64_t width = plan->padded_width;
  const int64_t start = 0;
  int64_t *lines = tv_call_worker_scratch(call, worker);
  float *padded = (float *)(lines + plan->line_count);
  float *dense = padded + plan->joined_rows * width;
  const tv_tensor *output = call->outputs[0];
  const bool narrow = tv_is_narrow(output->dtype);
  float *widened = dense + plan->joined_rows * width;
  tv_reduce_windows down = {
      kind, call->inputs[0]->data, lines, 0, &(tv_reduce_taps){0, 1, 1}, 1, 0, part->inputs, 1, NULL, 0};
  TV_FOR_PIECES (first, length, tv_min(plan->joined_rows, end - begin) * width, 1, pace) {
    for (int64_t i = first; i < first + length; i++) {
      padded[i] = kind == TV_REDUCE_MAX ? -INFINITY : 0;
    }
  }
  for (int64_t first = begin; first < end && !tv_pace_stops(pace, 0); first += plan->joined_rows) {
    const int64_t rows = tv_min(plan->joined_rows, end - first);
    for (int64_t row = 0; row < rows; row++) {
      find_lines(plan, first + row, part, lines, &down);
      if (narrow) {
        widen_lines(call->inputs[0], part->inputs, lines, widened, &down);
      }
      down.y = padded + row * width + part->pad_begin;
      reduce_windows(&down, 1, pace);
    }
    const int64_t count = (rows - 1) * width + (part->outputs - 1) * last.stride + 1;
    reduce_windows(&(tv_reduce_windows){kind, padded, &start, 1, &(tv_reduce_taps){0, last.kernel, 1}, 1,
                                        last.dilation, count, 1, dense, 0},
                   last.kernel, pace);
    for (int64_t row = 0; row < rows; row++) {
      const int64_t offset = (first + row) * last.output + part->first_output;
      float *y = narrow ? widened : (float *)output->data + offset;
      TV_FOR_PIECES (done, length, part->outputs, 1, pace) {
        for (int64_t i = done; i < done + length; i++) {
          y[i] = dense[row * width + i * last.stride] * part->taps[i].scale;
        }
      }
      if (narrow) {
        tv_micro_get()->convert->find(TV_FLOAT32, output->dtype)(part->outputs, y,
                                                                 (uint16_t *)output->data + offset);
      }
    }
  }
}

// Outputs whose windows are alike, and evenly spaced, go together.
static void pool_bytes(const tv_reduce_windows *row, const tv_tensor *input, uint8_t *y, tv_pace *pace) {
  tv_byte_windows run = {.lines = row->lines,
                         .line_count = row->line_count,
                         .tap_step = row->step,
                         .channels = row->width,
                         .flip = input->dtype == TV_INT8 ? 0x80 : 0,
                         .y_stride = row->width};
  for (int64_t first = 0; first < row->output_count; first += run.outputs) {
    const tv_reduce_taps *taps = row->taps + first;
    const int64_t cost = tv_max(row->line_count * taps->count, 1) * tv_divide_up(row->width, BYTE_CHUNK);
    const int64_t most = tv_min(row->output_count - first, TV_PACE_COST / cost);
    run.output_step = most > 1 ? taps[1].offset - taps->offset : 0;
    run.outputs = 1;
    while (run.outputs < most && taps[run.outputs].count == taps->count &&
           taps[run.outputs].offset == taps->offset + run.outputs * run.output_step) {
      run.outputs++;
    }
    if (tv_pace_stops(pace, run.outputs * cost)) {
      return;
    }
    run.x = (const uint8_t *)input->data + taps->offset;
    run.taps = taps->count;
    run.y = y + first * row->width;
    tv_micro_get()->quantize->largest(&run);
  }
}

// The widened lines and the row's result follow `lines` in the scratch memory.
static void pool_halves(const pool_plan *plan, const stretch *part, tv_reduce_windows row, int64_t *lines,
                        const tv_tensor *input, uint16_t *y, tv_pace *pace) {
  const tv_micro *micro = tv_micro_get();
  const int64_t length = part->inputs * plan->channels;
  float *widened = (float *)(lines + plan->line_count);
  widen_lines(input, length, lines, widened, &row);
  row.y = widened + plan->line_count * length;
  reduce_windows(&row, most_taps_of(plan), pace);
  micro->convert->find(TV_FLOAT32, input->dtype)(row.output_count * row.width, row.y, y);
}

// The reduced line follows `lines` in the scratch memory.
static void pool_separately(const pool_plan *plan, const stretch *part, tv_reduce_windows row, int64_t *lines,
                            tv_pace *pace) {
  float *reduced = (float *)(lines + plan->line_count);
  reduce_windows(&(tv_reduce_windows){row.kind, row.x, lines, row.line_count, &(tv_reduce_taps){0, 1, 1}, 1,
                                      0, part->inputs * plan->channels, 1, reduced, 0},
                 1, pace);
  lines[0] = 0;
  row.x = reduced;
  row.line_count = 1;
  reduce_windows(&row, most_taps_of(plan), pace);
}

static void pool_rows(const tv_call *call, const stretch *part, int64_t begin, int64_t end, int worker,
                      tv_pace *pace) {
  const pool_plan *plan = call->plan;
  const tv_window_axis *last = last_axis(plan);
  int64_t *lines = tv_call_worker_scratch(call, worker);
  tv_reduce_windows windows = {.kind = plan->pooling.kind == TV_POOL_MAX ? TV_REDUCE_MAX : TV_REDUCE_SUM,
                               .x = call->inputs[0]->data,
                               .lines = lines,
                               .taps = part->taps,
                               .output_count = part->outputs,
                               .step = tv_min(last->dilation, last->input) * plan->channels,
                               .width = plan->channels,
                               .y_gap = plan->y_pitch - plan->channels};
  for (int64_t row = begin; row < end && !tv_pace_stops(pace, 0); row++) {
    const int64_t offset = (row * last->output + part->first_output) * plan->y_pitch;
    find_lines(plan, row, part, lines, &windows);
    if (call->inputs[0]->dtype == TV_FLOAT32) {
      windows.y = (float *)call->outputs[0]->data + offset;
      if (plan->separates) {
        pool_separately(plan, part, windows, lines, pace);
      } else {
        reduce_windows(&windows, most_taps_of(plan), pace);
      }
    } else if (tv_is_narrow(call->inputs[0]->dtype)) {
      pool_halves(plan, part, windows, lines, call->inputs[0], (uint16_t *)call->outputs[0]->data + offset,
                  pace);
    } else {
      pool_bytes(&windows, call->inputs[0], (uint8_t *)call->outputs[0]->data + offset, pace);
    }
  }
}

// The tasks run through all the rows for one stretch, and then for the next.
static void pool_stretches(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const pool_plan *plan = call->plan;
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin / plan->rows; index * plan->rows < end && !tv_pace_stops(&pace, 0); index++) {
    const int64_t start = index * plan->rows;
    (plan->planar ? pool_planar_rows : pool_rows)(call, &plan->stretches[index], tv_max(begin - start, 0),
                                                  tv_min(end - start, plan->rows), worker, &pace);
  }
}

static tv_status run_pool(const tv_call *call) {
  const pool_plan *plan = call->plan;
  tv_parallel_range(call->team, plan->stretch_count * plan->rows,
                    plan->stretches[0].outputs * plan->channels * tv_min(plan->line_count, TV_MAX_RANK),
                    pool_stretches, (void *)call);
  return TV_OK;
}

// clang-format off
#define POOL(name)                                                                                          \
  {.op = (name), .supports = tv_pooling_is_tuned, .floats_as = TV_FLOAT32, .strided_inputs = TV_ALL_INPUTS, \
   .plan_size = sizeof(pool_plan), .resize = resize_pool, .run = run_pool}
// clang-format on

static const tv_kernel kernels[] = {POOL("MaxPool"), POOL("AveragePool")};

TV_DEFINE_KERNELS(pool, kernels);
