#include "cpu/conv/im2col.h"

#include "base/memory.h"

enum { WEIGHTS_INPUT = 1, TASK_PIXELS = 24, ELEMENT_COST = 16 };

static int64_t group_bytes(const tv_gemm *gemm) {
  return tv_round_up(tv_gemm_packed_bytes(gemm->kernel, gemm->depth, gemm->columns), TV_ALIGNMENT);
}

void tv_im2col_resize(tv_resize *resize, tv_im2col *plan) {
  const tv_tensor *w = resize->inputs[WEIGHTS_INPUT];
  tv_tensor *y = resize->outputs[0];
  const tv_dtype sums = tv_gemm_sum_dtype(y->dtype);
  const int64_t depth = tv_dims_product(w->dims, 1, w->rank);
  const int64_t columns = w->dims[0] / plan->groups;
  plan->gemm = (tv_gemm){.kernel = tv_gemm_choose(sums, w->dtype, depth, columns),
                         .columns = columns,
                         .depth = depth,
                         .a = {sums, NULL, {depth, NULL}},
                         .c = {y->dtype, NULL, {y->dims[1], NULL}}};
  tv_tensor_set_order(y, tv_order_channels_last(y->rank));
  if (tv_node_input(resize->node, plan->bias_input) != NULL) {
    resize->inputs[plan->bias_input]->dtype = sums;
  }
  if (plan->residual_input >= 0 && tv_node_input(resize->node, plan->residual_input) != NULL) {
    tv_tensor_set_order(resize->inputs[plan->residual_input], tv_order_channels_last(y->rank));
  }
  resize->scratch_bytes = (size_t)(plan->groups * group_bytes(&plan->gemm));
  resize->worker_scratch_bytes = (size_t)(TASK_PIXELS * depth * tv_real_size(sums));
  resize->flops = 2 * (double)tv_tensor_count(y) * (double)depth;
}

static void pack_groups(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const tv_call *call = context;
  const tv_gemm *gemm = &((const tv_im2col *)call->plan)->gemm;
  const tv_tensor *w = call->inputs[WEIGHTS_INPUT];
  const tv_gemm_matrix b = tv_gemm_strided(w->dtype, w->data, 1, gemm->depth);
  for (int64_t group = begin; group < end; group++) {
    tv_gemm_pack(gemm->kernel, &b, (tv_span){0, gemm->depth},
                 (tv_span){group * gemm->columns, (group + 1) * gemm->columns},
                 tv_gemm_advance(call->scratch, group * group_bytes(gemm), TV_UINT8));
  }
}

static int64_t pixel_count(const tv_tensor *y) {
  return tv_tensor_count(y) / y->dims[1];
}

static void convolve_pixels(void *context, int64_t task, int worker) {
  const tv_call *call = context;
  const tv_im2col *plan = call->plan;
  const tv_tensor *y = call->outputs[0];
  const tv_tensor *bias = tv_call_input(call, plan->bias_input);
  const tv_tensor *residual = plan->residual_input >= 0 ? tv_call_input(call, plan->residual_input) : NULL;
  const int64_t first = task * TASK_PIXELS;
  tv_gemm gemm = plan->gemm;
  gemm.rows = tv_min(TASK_PIXELS, pixel_count(y) - first);
  gemm.a.data = gemm.depth > 0 ? tv_call_worker_scratch(call, worker) : NULL;
  gemm.epilogue = &plan->epilogue;
  gemm.team = call->team;
  tv_pace pace = {.team = call->team};
  for (int64_t group = 0; group < plan->groups; group++) {
    for (int64_t row = 0; row < gemm.rows; row++) {
      if (tv_pace_stops(&pace, ELEMENT_COST * (gemm.depth + 1))) {
        return;
      }
      plan->write_window(call, first + row, group,
                         tv_gemm_advance(gemm.a.data, row * gemm.depth, gemm.a.dtype));
    }
    const int64_t offset = first * y->dims[1] + group * gemm.columns;
    gemm.b.data = tv_gemm_advance(call->scratch, group * group_bytes(&gemm), TV_UINT8);
    gemm.c.data = tv_gemm_advance(y->data, offset, y->dtype);
    gemm.bias = bias != NULL ? tv_gemm_advance(bias->data, group * gemm.columns, bias->dtype) : NULL;
    if (residual != NULL) {
      gemm.residual =
          (tv_rows){residual->dtype, tv_gemm_advance(residual->data, offset, residual->dtype), gemm.c.map};
    }
    tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, (tv_span){0, gemm.columns});
  }
}

tv_status tv_im2col_run(const tv_call *call) {
  const tv_im2col *plan = call->plan;
  tv_parallel_range(call->team, plan->groups, plan->gemm.depth * plan->gemm.columns + 1, pack_groups,
                    (void *)call);
  tv_parallel_for(call->team, tv_divide_up(pixel_count(call->outputs[0]), TASK_PIXELS), convolve_pixels,
                  (void *)call);
  return TV_OK;
}
