// Pad, CenterCropPad and Tile, which is padding in wrap mode.
//
// What is kept of the input is copied into the output, and that region then grows to its full size one axis
// at a time, innermost first. Each margin is a few strided copies from the output itself, so corners come
// out right, and the later copies are long and contiguous.
#include "base/checked.h"
#include "cpu/common/movement.h"

typedef enum pad_mode { CONSTANT, EDGE, REFLECT, WRAP } pad_mode;

typedef struct pad_plan {
  pad_mode mode;
  tv_order order;
  int64_t before[TV_MAX_RANK];
  tv_any_element value;
} pad_plan;

static pad_mode mode_of(const tv_node *node) {
  if (tv_op_is(node->op, NULL, "Tile") || tv_node_text_is(node, "mode", "wrap")) {
    return WRAP;
  }
  if (tv_node_text_is(node, "mode", "reflect")) {
    return REFLECT;
  }
  return tv_node_text_is(node, "mode", "edge") ? EDGE : CONSTANT;
}

static tv_status resize_pad(tv_resize *resize) {
  pad_plan *plan = resize->plan;
  plan->mode = mode_of(resize->node);
  plan->order = tv_tensor_order(resize->inputs[0]);
  tv_tensor_set_order(resize->outputs[0], plan->order);
  tv_leading_pads(resize->infer, plan->before);
  const tv_attribute *value = tv_node_attribute(resize->node, "value");
  if (value) {
    tv_dtype_convert(1, TV_FLOAT32, &value->number, 1, resize->outputs[0]->dtype, &plan->value, 1);
  }
  return TV_OK;
}

// One axis of a region of the output, of which the positions [begin, end) are written.
typedef struct growth {
  const tv_tensor *region;
  int axis;
  int64_t begin;
  int64_t end;
  tv_team *team;
} growth;

// Writes `count` positions from `target` on, reading from `source` on in steps of 1, 0 or -1.
static void copy_positions(const growth *line, int64_t target, int64_t count, int64_t source, int64_t step) {
  if (count > 0) {
    const tv_tensor to = tv_narrowed(line->region, line->axis, target, count);
    tv_tensor from = tv_narrowed(line->region, line->axis, source, count);
    from.strides[line->axis] *= step;
    tv_tensor_copy(&from, &to, line->team);
  }
}

static void mirror_once(growth *line) {
  const int64_t reach = line->end - line->begin - 1;
  const int64_t before = tv_min(line->begin, reach);
  const int64_t after = tv_min(line->region->dims[line->axis] - line->end, reach);
  copy_positions(line, line->begin - before, before, line->begin + before, -1);
  copy_positions(line, line->end, after, line->end - 2, -1);
  line->begin -= before;
  line->end += after;
}

// Each copy takes as many whole periods as are written, so the written part doubles.
static void repeat_period(growth *line, int64_t period) {
  const int64_t size = line->region->dims[line->axis];
  while (line->begin > 0) {
    const int64_t shift = (line->end - line->begin) / period * period;
    const int64_t count = tv_min(line->begin, shift);
    line->begin -= count;
    copy_positions(line, line->begin, count, line->begin + shift, 1);
  }
  while (line->end < size) {
    const int64_t shift = line->end / period * period;
    const int64_t count = tv_min(size - line->end, shift);
    copy_positions(line, line->end, count, line->end - shift, 1);
    line->end += count;
  }
}

static void grow(growth *line, pad_mode mode, const void *value) {
  const int64_t kept = line->end - line->begin;
  const int64_t after = line->region->dims[line->axis] - line->end;
  if (mode == CONSTANT) {
    const tv_tensor head = tv_narrowed(line->region, line->axis, 0, line->begin);
    const tv_tensor tail = tv_narrowed(line->region, line->axis, line->end, after);
    tv_fill_with(&head, value, line->team);
    tv_fill_with(&tail, value, line->team);
  } else if (mode == EDGE || kept == 1) {
    copy_positions(line, 0, line->begin, line->begin, 0);
    copy_positions(line, line->end, after, line->end - 1, 0);
  } else if (mode == REFLECT) {
    mirror_once(line);
    repeat_period(line, 2 * (kept - 1));
  } else {
    repeat_period(line, kept);
  }
}

static tv_status run_pad(const tv_call *call) {
  const pad_plan *plan = call->plan;
  const tv_tensor *output = call->outputs[0];
  const tv_tensor *given = tv_call_input(call, 2);
  const void *value = given ? given->data : &plan->value;
  tv_tensor kept = *call->inputs[0];
  tv_tensor region = *output;
  for (int axis = 0; axis < output->rank; axis++) {
    const int64_t cut = tv_max(-plan->before[axis], 0);
    const int64_t first = tv_max(plan->before[axis], 0);
    const int64_t count = tv_min(kept.dims[axis] - cut, output->dims[axis] - first);
    if (count <= 0) {
      tv_fill_with(output, value, call->team);
      return TV_OK;
    }
    kept = tv_narrowed(&kept, axis, cut, count);
    region = tv_narrowed(&region, axis, first, count);
  }
  tv_tensor_copy(&kept, &region, call->team);

  for (int depth = output->rank - 1; depth >= 0; depth--) {
    const int axis = plan->order.axes[depth];
    if (kept.dims[axis] < output->dims[axis]) {
      const int64_t first = tv_max(plan->before[axis], 0);
      region = tv_narrowed(&region, axis, -first, output->dims[axis]);
      growth line = {&region, axis, first, first + kept.dims[axis], call->team};
      grow(&line, plan->mode, value);
    }
  }
  return TV_OK;
}

#define PAD_KERNEL(name)            \
  {.op = (name),                    \
   .strided_inputs = TV_ALL_INPUTS, \
   .plan_size = sizeof(pad_plan),   \
   .resize = resize_pad,            \
   .run = run_pad}

static const tv_kernel kernels[] = {PAD_KERNEL("Pad"), PAD_KERNEL("CenterCropPad"), PAD_KERNEL("Tile")};

TV_DEFINE_KERNELS(pad, kernels);
