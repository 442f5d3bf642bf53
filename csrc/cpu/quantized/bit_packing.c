// Pack and Unpack. Both ask for the packed axis to be the innermost, and then a line of little-endian words
// is simply a line of bytes.
#include "ops/bit_packing.h"

#include "base/checked.h"
#include "cpu/common/movement.h"

// Dividing or shifting for one code, in simple operations.
#define COST 8

typedef struct packing_plan {
  tv_code_groups groups;
  bool packs;
  int64_t codes;  // In a line.
  int64_t bytes;
} packing_plan;

static tv_status resize_packing(tv_resize *resize) {
  packing_plan *plan = resize->plan;
  plan->packs = tv_op_is(resize->node->op, NULL, "Pack");
  tv_tensor *codes = plan->packs ? resize->inputs[0] : resize->outputs[0];
  tv_tensor *words = plan->packs ? resize->outputs[0] : resize->inputs[0];
  const int axis = tv_node_axis(resize->node, codes->rank);
  tv_order order = tv_order_row_major();
  for (int depth = axis; depth < codes->rank; depth++) {
    order.axes[depth] = depth + 1 < codes->rank ? depth + 1 : axis;
  }
  tv_tensor_set_order(codes, order);
  tv_tensor_set_order(words, order);
  plan->codes = codes->dims[axis];
  plan->bytes = words->dims[axis] * (int64_t)tv_dtype_size(words->dtype);
  return tv_code_groups_read(resize->node, &plan->groups);
}

static void pack_line(const packing_plan *plan, const uint8_t *codes, uint8_t *bytes, tv_pace *pace) {
  const tv_code_groups *groups = &plan->groups;
  tv_paced_zero(pace, bytes, (size_t)plan->bytes);
  int64_t bit = 0;
  for (int64_t first = 0; first < plan->codes && !tv_pace_stops(pace, COST * groups->size);
       first += groups->size, bit += groups->bits) {
    uint64_t number = 0;
    for (int64_t index = tv_min(first + groups->size, plan->codes) - 1; index >= first; index--) {
      number = number * (uint64_t)groups->radix + codes[index];
    }
    number &= ((uint64_t)1 << groups->bits) - 1;
    for (int64_t done = 0; done < groups->bits; done += 8 - (bit + done) % 8) {
      bytes[(bit + done) / 8] |= (uint8_t)(number >> done << (bit + done) % 8);
    }
  }
}

static void unpack_line(const packing_plan *plan, const uint8_t *bytes, uint8_t *codes, tv_pace *pace) {
  const tv_code_groups *groups = &plan->groups;
  int64_t bit = 0;
  for (int64_t first = 0; first < plan->codes && !tv_pace_stops(pace, COST * groups->size);
       first += groups->size, bit += groups->bits) {
    uint64_t number = 0;
    for (int64_t done = 0; done < groups->bits; done += 8 - (bit + done) % 8) {
      number |= (uint64_t)bytes[(bit + done) / 8] >> (bit + done) % 8 << done;
    }
    number &= ((uint64_t)1 << groups->bits) - 1;
    for (int64_t index = first; index < tv_min(first + groups->size, plan->codes); index++) {
      codes[index] = (uint8_t)(number % (uint64_t)groups->radix);
      number /= (uint64_t)groups->radix;
    }
  }
}

static void convert_lines(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const packing_plan *plan = call->plan;
  const uint8_t *input = call->inputs[0]->data;
  uint8_t *output = call->outputs[0]->data;
  tv_pace pace = {.team = call->team};
  for (int64_t line = begin; line < end; line++) {
    if (plan->packs) {
      pack_line(plan, input + line * plan->codes, output + line * plan->bytes, &pace);
    } else {
      unpack_line(plan, input + line * plan->bytes, output + line * plan->codes, &pace);
    }
  }
}

static tv_status run_packing(const tv_call *call) {
  const packing_plan *plan = call->plan;
  const int64_t lines = tv_tensor_count(plan->packs ? call->inputs[0] : call->outputs[0]) / plan->codes;
  tv_parallel_range(call->team, lines, COST * plan->codes, convert_lines, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Pack", .plan_size = sizeof(packing_plan), .resize = resize_packing, .run = run_packing},
    {.op = "Unpack", .plan_size = sizeof(packing_plan), .resize = resize_packing, .run = run_packing},
};

TV_DEFINE_KERNELS(bit_packing, kernels);
