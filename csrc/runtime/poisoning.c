#include "runtime/poisoning.h"

static void set_slot(const tv_frame *frame, int slot, bool open) {
  if (slot == TV_NO_SLOT || frame->plan->slots.items[slot].home != TV_IN_ARENA ||
      tv_tensor_count(&frame->tensors[slot]) == 0) {
    return;
  }
  const tv_tensor *tensor = &frame->tensors[slot];
  const int64_t size = (int64_t)tv_dtype_size(tensor->dtype);
  char *first = tensor->data;
  char *end = first + size;
  for (int axis = 0; axis < tensor->rank; axis++) {
    const int64_t reach = (tensor->dims[axis] - 1) * tensor->strides[axis] * size;
    first += reach < 0 ? reach : 0;
    end += reach > 0 ? reach : 0;
  }
  if (open) {  // NOLINT(bugprone-branch-clone): they are alike only without a sanitizer
    tv_unpoison(first, (size_t)(end - first));
  } else {
    tv_poison(first, (size_t)(end - first));
  }
}

static void set_copies(const tv_frame *frame, const tv_copy *copy, bool open) {
  for (; copy; copy = copy->next) {
    set_slot(frame, copy->source, open);
    set_slot(frame, copy->target, open);
  }
}

void tv_poison_steps(const tv_frame *frame, int first, int count, bool open) {
  const tv_plan *plan = frame->plan;
  for (int index = first; index < first + count; index++) {
    const tv_step *step = &plan->schedule->steps[index];
    const tv_action *action = &plan->actions[index];
    for (int operand = 0; operand < step->input_count + step->node->output_count; operand++) {
      set_slot(frame, plan->operands.items[action->values + operand], open);
      if (action->kind == TV_ACTION_RUN) {
        set_slot(frame, plan->operands.items[action->arguments + operand], open);
      }
    }
    set_copies(frame, action->copies_before, open);
    set_copies(frame, action->copies_after, open);
    set_slot(frame, action->kind == TV_ACTION_RUN ? action->scratch : TV_NO_SLOT, open);
  }
}
