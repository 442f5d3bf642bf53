// Resize and Upsample, in the input's own layout.
//
// The innermost axis that changes is the row; the axes inside it, such as the channels of a channels-last
// image, move as one block. For each output row, the lines of the input under it are blended into one line,
// which is then sampled. Sampling single elements is slow, so where planes grow the order is the other: each
// line is sampled once, and kept for the rows that blend it. Nearest sampling only copies, so it serves every
// dtype.
#include "base/checked.h"
#include "cpu/common/blend.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/image/resize_taps.h"

enum { MAX_KEPT_LINES = 4 };

typedef struct resize_axis {
  int64_t stride;       // The input's.
  tv_resize_taps taps;  // Without offsets if the axis does not change.
} resize_axis;

typedef struct resize_plan {
  int rank;  // The axes in the order of memory, up to and with the row.
  resize_axis axes[TV_MAX_RANK];
  int64_t block;
  int64_t pitch;        // From one block of the output to the next.
  int64_t line_length;  // In elements.
  int64_t line_count;   // Under one row.
  int64_t rows;
  bool keeps_lines;
  tv_dtype computed;
  tv_any_element extrapolation;
} resize_plan;

static bool is_nearest(const tv_node *node) {
  return tv_node_text_is(node, "mode", "nearest");
}

static void describe_values(const tv_resize *resize, resize_plan *plan) {
  const tv_dtype dtype = resize->outputs[0]->dtype;
  const float value = tv_node_float(resize->node, "extrapolation_value");
  if (dtype != TV_STRING) {
    const tv_dtype part = dtype == TV_COMPLEX64 ? TV_FLOAT32 : dtype == TV_COMPLEX128 ? TV_FLOAT64 : dtype;
    tv_dtype_convert(1, TV_FLOAT32, &value, 1, part, &plan->extrapolation, 1);
  }
  plan->computed =
      tv_dtypes_have(TV_FLOATS_TO_32, dtype) || tv_dtype_size(dtype) == 1 ? TV_FLOAT32 : TV_FLOAT64;
}

static tv_status resize_resize(tv_resize *resize) {
  resize_plan *plan = resize->plan;
  tv_tensor *x = resize->inputs[0];
  const int64_t count = tv_tensor_count(resize->outputs[0]);
  if (count == 0) {
    return TV_OK;
  }
  const tv_order order = tv_tensor_order(x);
  tv_tensor_set_order(x, order);
  tv_tensor_set_order(resize->outputs[0], order);
  tv_resize_axis given[TV_MAX_RANK];
  tv_resize_axes(resize->infer, given);
  plan->line_count = 1;
  for (int place = 0; place < x->rank; place++) {
    const tv_resize_axis *axis = &given[order.axes[place]];
    resize_axis *planned = &plan->axes[place];
    *planned = (resize_axis){x->strides[order.axes[place]], {.outputs = axis->output, .count = 1}};
    if (tv_resize_axis_is_identity(axis)) {
      continue;
    }
    if (plan->rank > 0 &&
        (!tv_checked_multiply(plan->line_count, plan->axes[plan->rank - 1].taps.count, &plan->line_count) ||
         plan->line_count > TV_MAX_ELEMENTS)) {
      return tv_out_of_memory();
    }
    TV_TRY(tv_resize_taps_make(resize->node, axis, planned->stride, resize->region, resize->team,
                               &planned->taps));
    plan->rank = place + 1;
    plan->block = planned->stride;
    plan->line_length = axis->input * plan->block;
    plan->rows = count / axis->output / plan->block;
  }
  if (plan->rank == 0) {
    tv_resize_view(resize, 0, 0, 0);
    return TV_OK;
  }
  describe_values(resize, plan);
  const bool writes_pixels = plan->rank == x->rank - 1 && plan->axes[plan->rank - 1].taps.outside == NULL;
  plan->pitch = writes_pixels ? tv_resize_allow_gaps(resize, order.axes[plan->rank]) : plan->block;
  plan->keeps_lines = plan->pitch == 1 && plan->line_count > 1 && plan->line_count <= MAX_KEPT_LINES &&
                      plan->rows * plan->line_length > tv_tensor_count(x);
  const int64_t blended = plan->keeps_lines      ? plan->line_count * (count / plan->rows)
                          : plan->line_count > 1 ? plan->line_length
                                                 : 0;
  resize->worker_scratch_bytes =
      (size_t)(2 * plan->line_count + (is_nearest(resize->node) ? 0 : blended)) * sizeof(double);
  return TV_OK;
}

// Lists the lines under a row, and their weights. Returns false if the row lies outside the input.
static bool find_lines(const resize_plan *plan, int64_t row, int64_t *lines, double *weights) {
  int64_t count = 1;
  lines[0] = 0;
  weights[0] = 1;
  for (int place = plan->rank - 2; place >= 0; place--) {
    const tv_resize_taps *taps = &plan->axes[place].taps;
    const int64_t output = row % taps->outputs;
    row /= taps->outputs;
    if (taps->outside != NULL && taps->outside[output]) {
      return false;
    }
    for (int64_t tap = taps->count - 1; tap >= 0; tap--) {
      const int64_t entry = output * taps->count + tap;
      const int64_t offset = taps->offsets != NULL ? taps->offsets[entry] : output * plan->axes[place].stride;
      const double weight = taps->weights != NULL ? taps->weights[entry] : 1;
      for (int64_t line = 0; line < count; line++) {
        lines[tap * count + line] = lines[line] + offset;
        weights[tap * count + line] = weights[line] * weight;
      }
    }
    count *= taps->count;
  }
  return true;
}

static tv_blend_types types_of(const resize_plan *plan, tv_dtype from, tv_dtype to) {
  return (tv_blend_types){from, plan->computed, to, true};
}

static void sample_line(const resize_plan *plan, tv_blend_types types, const void *line, void *y,
                        tv_pace *pace) {
  const tv_resize_taps *taps = &plan->axes[plan->rank - 1].taps;
  tv_paced_blend(pace, types,
                 &(tv_reduce_blend){line, taps->offsets, taps->weights, taps->count, taps->outputs,
                                    plan->block, y, plan->pitch - plan->block});
}

static int64_t place_among(const int64_t *lines, int64_t count, int64_t line) {
  int64_t place = 0;
  while (place < count && lines[place] != line) {
    place++;
  }
  return place;
}

// `kept` says which line of the input each of the `sampled` lines is.
static void blend_kept_lines(const resize_plan *plan, const tv_tensor *x, const int64_t *lines,
                             const double *weights, int64_t *kept, void *sampled, void *y, tv_pace *pace) {
  const int64_t count = plan->line_count;
  const int64_t length = plan->axes[plan->rank - 1].taps.outputs;
  int64_t offsets[MAX_KEPT_LINES];
  for (int64_t index = 0; index < count; index++) {
    int64_t place = place_among(kept, count, lines[index]);
    if (place == count) {
      for (place = 0; place_among(lines, count, kept[place]) < count;) {
        place++;
      }
      kept[place] = lines[index];
      sample_line(plan, types_of(plan, x->dtype, plan->computed),
                  tv_real_address(x->data, x->dtype, lines[index]),
                  tv_real_address(sampled, plan->computed, place * length), pace);
    }
    offsets[index] = place * length;
  }
  tv_paced_blend(pace, types_of(plan, plan->computed, x->dtype),
                 &(tv_reduce_blend){sampled, offsets, weights, count, 1, length, y, 0});
}

static void blend_row(const resize_plan *plan, const tv_tensor *x, const int64_t *lines, double *weights,
                      int64_t *kept, void *y, tv_pace *pace) {
  void *blended = weights + plan->line_count;
  if (plan->keeps_lines) {
    blend_kept_lines(plan, x, lines, weights, kept, blended, y, pace);
  } else if (plan->line_count > 1) {
    tv_paced_blend(
        pace, types_of(plan, x->dtype, plan->computed),
        &(tv_reduce_blend){x->data, lines, weights, plan->line_count, 1, plan->line_length, blended, 0});
    sample_line(plan, types_of(plan, plan->computed, x->dtype), blended, y, pace);
  } else {
    sample_line(plan, types_of(plan, x->dtype, x->dtype), tv_real_address(x->data, x->dtype, lines[0]), y,
                pace);
  }
}

static void copy_row(const resize_plan *plan, const char *line, size_t size, char *y, tv_pace *pace) {
  const tv_resize_taps *taps = &plan->axes[plan->rank - 1].taps;
  const int64_t *offsets = taps->offsets;
  const size_t bytes = (size_t)plan->block * size;
  const size_t pitch = (size_t)plan->pitch * size;
  TV_FOR_PIECES (first, length, taps->outputs, plan->block, pace) {
    const size_t end = (size_t)(first + length);
    if (pitch == sizeof(float) && size == pitch) {
      for (size_t output = (size_t)first; output < end; output++) {
        memcpy(y + output * sizeof(float), line + (size_t)offsets[output] * sizeof(float), sizeof(float));
      }
      continue;
    }
    for (size_t output = (size_t)first; output < end; output++) {
      tv_move_any_block(pace, y + output * pitch, line + (size_t)offsets[output] * size, bytes);
    }
  }
}

static void resize_rows(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const resize_plan *plan = call->plan;
  const tv_tensor *x = call->inputs[0];
  const tv_resize_taps *taps = &plan->axes[plan->rank - 1].taps;
  const size_t size = tv_dtype_size(x->dtype);
  const size_t row_bytes = (size_t)(taps->outputs * plan->pitch) * size;
  int64_t *lines = tv_call_worker_scratch(call, worker);
  double *weights = (double *)(lines + plan->line_count);
  int64_t previous_line = -1;
  int64_t kept[MAX_KEPT_LINES] = {-1, -1, -1, -1};
  tv_pace pace = {.team = call->team};
  for (int64_t row = begin; row < end && !tv_pace_stops(&pace, plan->line_count); row++) {
    char *y = (char *)call->outputs[0]->data + (size_t)row * row_bytes;
    const bool inside = find_lines(plan, row, lines, weights);
    if (inside && taps->weights != NULL) {
      blend_row(plan, x, lines, weights, kept, y, &pace);
    } else if (inside && lines[0] == previous_line && plan->pitch == plan->block) {
      tv_paced_copy(&pace, y, y - row_bytes, row_bytes);
    } else if (inside) {
      copy_row(plan, (const char *)x->data + (size_t)lines[0] * size, size, y, &pace);
    }
    previous_line = inside ? lines[0] : -1;
    for (int64_t output = 0; taps->outside != NULL && output < taps->outputs && !tv_pace_stops(&pace, 1);
         output++) {
      const int64_t outside = !inside || taps->outside[output] ? plan->block : 0;
      for (int64_t i = 0; i < outside && !tv_pace_stops(&pace, 1); i++) {
        tv_move_block(y + (size_t)(output * plan->block + i) * size, &plan->extrapolation, size);
      }
    }
  }
}

static tv_status run_resize(const tv_call *call) {
  const resize_plan *plan = call->plan;
  const int64_t cost = tv_tensor_count(call->outputs[0]) / plan->rows + plan->line_length;
  tv_parallel_range(call->team, plan->rows, cost, resize_rows, (void *)call);
  return TV_OK;
}

// clang-format off
#define COMMON(name) \
  .op = (name), .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(resize_plan), .resize = resize_resize, .run = run_resize
#define RESIZE(name) {COMMON(name), .supports = is_nearest}, {COMMON(name), .dtypes = TV_NUMBERS}
// clang-format on

static const tv_kernel kernels[] = {RESIZE("Resize"), RESIZE("Upsample")};

TV_DEFINE_KERNELS(resize, kernels);
