// TopK. Elements that beat the k-th best so far are collected; when enough have come together they are sorted
// and cut back to k, which raises the bar. On a long line nearly all elements are thus only compared once.
#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/ranking.h"

enum {
  PIECE = 32,  // Elements looked at between two chances to raise the bar.
  COST = 4,
  FEW = 16,  // Up to this k, the best are simply kept in order.
};

typedef struct top_k_plan {
  int64_t length;
  int64_t inner;
  int64_t k;
  int64_t enough;  // Candidates, for a sort to be worth it.
  bool largest;
} top_k_plan;

static tv_status resize_top_k(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  const int axis = tv_node_axis(resize->node, input->rank);
  const tv_attribute *largest = tv_node_attribute(resize->node, "largest");
  top_k_plan *plan = resize->plan;
  plan->length = input->dims[axis];
  plan->inner = tv_dims_product(input->dims, axis + 1, input->rank);
  plan->k = tv_infer_output_shape(resize->infer, 0)->dims[axis].value;
  plan->enough = tv_min(2 * plan->k + 2, plan->length);
  plan->largest = !largest || largest->integer != 0;
  resize->worker_scratch_bytes = 2 * (size_t)(plan->enough + PIECE) * sizeof(tv_ranked);
  return TV_OK;
}

// Whether any of a piece of floats might beat the bar. A NaN on either side might. The compiler vectorises
// it.
static bool might_beat(const float *values, float bar, bool largest) {
  const float sign = largest ? 1 : -1;
  int beaten = 0;
  for (int index = 0; index < PIECE; index++) {
    beaten |= !(values[index] * sign <= bar * sign);
  }
  return beaten;
}

// Returns how many are kept.
static int64_t keep_in_order(tv_ranked *best, int64_t kept, int64_t k, tv_ranked item) {
  if (kept == k && item.key >= best[k - 1].key) {
    return k;
  }
  int64_t place = tv_min(kept, k - 1);
  for (; place > 0 && best[place - 1].key > item.key; place--) {
    best[place] = best[place - 1];
  }
  best[place] = item;
  return tv_min(kept + 1, k);
}

static void rank_line(const top_k_plan *plan, tv_dtype dtype, const char *line, tv_ranked *best,
                      tv_pace *pace) {
  const int64_t step = plan->inner * (int64_t)tv_dtype_size(dtype);
  const uint64_t flip = plan->largest ? UINT64_MAX : 0;
  const float *floats = dtype == TV_FLOAT32 && plan->inner == 1 ? (const float *)line : NULL;
  tv_ranked bar = {0, -1};
  int64_t found = 0;
  for (int64_t first = 0; first < plan->length && !tv_pace_stops(pace, COST * PIECE); first += PIECE) {
    const int64_t count = tv_min(PIECE, plan->length - first);
    if (floats && bar.index >= 0 && count == PIECE &&
        !might_beat(floats + first, floats[bar.index], plan->largest)) {
      continue;
    }
    uint64_t keys[PIECE];
    tv_ranking_keys(dtype, line + first * step, plan->inner, count, keys);
    if (plan->k <= FEW) {
      for (int64_t index = 0; index < count; index++) {
        found = keep_in_order(best, found, plan->k, (tv_ranked){keys[index] ^ flip, first + index});
      }
      bar = best[found - 1];
      continue;
    }
    for (int64_t index = 0; index < count; index++) {
      best[found] = (tv_ranked){keys[index] ^ flip, first + index};
      found += bar.index < 0 || best[found].key < bar.key;
    }
    if (found >= plan->enough) {
      tv_ranking_sort(best, best + found, found, pace);
      found = plan->k;
      bar = best[found - 1];
    }
  }
  if (found > plan->k) {
    tv_ranking_sort(best, best + found, found, pace);
  }
}

static void rank_lines(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const top_k_plan *plan = call->plan;
  const tv_tensor *input = call->inputs[0];
  const int64_t size = (int64_t)tv_dtype_size(input->dtype);
  tv_ranked *best = tv_call_worker_scratch(call, worker);
  tv_pace pace = {.team = call->team};
  for (int64_t index = begin; index < end; index++) {
    const int64_t outer = index / plan->inner;
    const int64_t lane = index % plan->inner;
    const char *line = (const char *)input->data + (outer * plan->length * plan->inner + lane) * size;
    rank_line(plan, input->dtype, line, best, &pace);
    for (int64_t place = 0; place < plan->k; place++) {
      if (tv_pace_stops(&pace, COST)) {
        return;
      }
      const int64_t at = (outer * plan->k + place) * plan->inner + lane;
      if (tv_call_output(call, 0)) {
        tv_move_block((char *)call->outputs[0]->data + at * size,
                      line + best[place].index * plan->inner * size, (size_t)size);
      }
      if (tv_call_output(call, 1)) {
        ((int64_t *)call->outputs[1]->data)[at] = best[place].index;
      }
    }
  }
}

static tv_status run_top_k(const tv_call *call) {
  const top_k_plan *plan = call->plan;
  tv_parallel_range(call->team, tv_tensor_count(call->inputs[0]) / plan->length, COST * plan->length,
                    rank_lines, (void *)call);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "TopK", .plan_size = sizeof(top_k_plan), .resize = resize_top_k, .run = run_top_k},
};

TV_DEFINE_KERNELS(top_k, kernels);
