// The common reductions and global pools, in float32.
//
// A long reduction takes two stages: pieces of it, and then their results. The pieces depend on the shape
// alone. They give the threads work where there are few outputs, and keep the rounding error small.
#include "cpu/kernels/reduce.h"

#include <math.h>

#include "base/checked.h"
#include "cpu/micro/reduce.h"
#include "ops/reduce.h"

enum {
  ROW_PIECE = 8192,    // Elements of a dense row, which are spread over many lanes.
  COLUMN_PIECE = 256,  // Rows of a block of columns.
  // Elements that a vector instruction handles in the time of one simple operation, roughly.
  ELEMENTS_PER_OPERATION = 4,
};

typedef struct reduce_state {
  tv_reduce_kind kind;
  enum { AS_IT_IS, MEAN, ROOT, LOGARITHM } ending;
} reduce_state;

typedef struct reduce_plan {
  tv_slab slab;
  int64_t piece_length;
  int64_t pieces;
} reduce_plan;

// Reduces (outer, length, inner) to (outer, pieces, inner).
typedef struct stage {
  reduce_plan plan;
  tv_reduce_kind kind;
  float scale;
  const float *x;
  float *y;
} stage;

bool tv_reduce_is_tuned(const tv_node *node) {
  return tv_dtypes_have(TV_FLOATS_TO_32, tv_node_input(node, 0)->fact.type.dtype) &&
         !tv_op_is(node->op, NULL, "ReduceProd") && !tv_op_is(node->op, NULL, "ReduceLogSumExp") &&
         !tv_op_is(node->op, NULL, "GlobalLpPool");
}

tv_slab tv_reduce_lay_out(tv_resize *resize) {
  const uint32_t axes = tv_reduced_axes(resize->infer);
  const tv_slab slab = tv_slab_around(resize->inputs[0], axes);
  tv_slab_order_reduced(&slab, resize->inputs[0], axes, resize->outputs[0]);
  resize->flops = (double)tv_tensor_count(resize->inputs[0]);
  return slab;
}

static tv_status resize_reduce(tv_resize *resize) {
  reduce_plan *plan = resize->plan;
  plan->slab = tv_reduce_lay_out(resize);
  plan->piece_length = plan->slab.inner == 1 ? ROW_PIECE : COLUMN_PIECE;
  plan->pieces = tv_max(tv_divide_up(plan->slab.length, plan->piece_length), 1);
  if (plan->pieces > 1) {
    resize->scratch_bytes = (size_t)(plan->slab.outer * plan->pieces * plan->slab.inner) * sizeof(float);
  }
  return TV_OK;
}

// An item is one strip of one piece of one outer index.
static void reduce_items(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const stage *job = context;
  const tv_micro_reduce *micro = tv_micro_get()->reduce;
  const tv_slab *slab = &job->plan.slab;
  if (slab->inner == 1 && job->plan.pieces == 1) {
    micro->rows(job->kind, job->x + begin * slab->length, end - begin, slab->length, job->scale,
                job->y + begin);
    return;
  }
  const int64_t strips = tv_divide_up(slab->inner, TV_SLAB_STRIP_WIDTH);
  for (int64_t item = begin, taken = 0; item < end; item += taken) {
    const int64_t piece = item / strips;
    const int64_t column = item % strips * TV_SLAB_STRIP_WIDTH;
    const int64_t first = piece % job->plan.pieces * job->plan.piece_length;
    const int64_t line = (piece / job->plan.pieces * slab->length + first) * slab->inner + column;
    const tv_reduce_taps taps = {0, tv_min(job->plan.piece_length, slab->length - first), 1};
    float *y = job->y + piece * slab->inner + column;
    taken = tv_min(strips - item % strips, end - item);
    if (slab->inner == 1) {
      micro->rows(job->kind, job->x + line, 1, taps.count, job->scale, y);
    } else {
      const int64_t width = tv_min(taken * TV_SLAB_STRIP_WIDTH, slab->inner - column);
      micro->windows(
          &(tv_reduce_windows){job->kind, job->x, &line, 1, &taps, 1, slab->inner, width, job->scale, y, 0});
    }
  }
}

static void run_stage(stage *job, tv_team *team) {
  const reduce_plan *plan = &job->plan;
  tv_parallel_range(team, tv_slab_strip_count(&plan->slab) * plan->pieces,
                    tv_slab_strip_size(&plan->slab) / plan->pieces / ELEMENTS_PER_OPERATION + 4, reduce_items,
                    job);
}

static tv_status run_reduce(const tv_call *call) {
  const reduce_state *state = call->state;
  const reduce_plan *plan = call->plan;
  float *y = call->outputs[0]->data;
  stage job = {*plan, state->kind, 1, call->inputs[0]->data, plan->pieces > 1 ? call->scratch : y};
  run_stage(&job, call->team);
  if (plan->pieces > 1) {
    job.kind = state->kind == TV_REDUCE_MAX || state->kind == TV_REDUCE_MIN ? state->kind : TV_REDUCE_SUM;
    job.plan.slab.length = plan->pieces;
    job.plan.piece_length = plan->pieces;
    job.plan.pieces = 1;
    job.x = call->scratch;
    job.y = y;
    run_stage(&job, call->team);
  }
  const float length = (float)plan->slab.length;
  for (int64_t i = 0; state->ending != AS_IT_IS && i < plan->slab.outer * plan->slab.inner; i++) {
    y[i] = state->ending == MEAN ? y[i] / length : state->ending == ROOT ? sqrtf(y[i]) : logf(y[i]);
  }
  return TV_OK;
}

// clang-format off
#define REDUCE(name, kind, ending)                                                                     \
  {.op = (name), .supports = tv_reduce_is_tuned, .floats_as = TV_FLOAT32, .strided_inputs = TV_ALL_INPUTS, \
   .data = &(const reduce_state){kind, ending}, .state_size = sizeof(reduce_state),                    \
   .plan_size = sizeof(reduce_plan), .resize = resize_reduce, .run = run_reduce}
// clang-format on

static const tv_kernel kernels[] = {
    REDUCE("ReduceSum", TV_REDUCE_SUM, AS_IT_IS),     REDUCE("ReduceMean", TV_REDUCE_SUM, MEAN),
    REDUCE("ReduceLogSum", TV_REDUCE_SUM, LOGARITHM), REDUCE("ReduceMax", TV_REDUCE_MAX, AS_IT_IS),
    REDUCE("ReduceMin", TV_REDUCE_MIN, AS_IT_IS),     REDUCE("ReduceL1", TV_REDUCE_MAGNITUDES, AS_IT_IS),
    REDUCE("ReduceL2", TV_REDUCE_SQUARES, ROOT),      REDUCE("ReduceSumSquare", TV_REDUCE_SQUARES, AS_IT_IS),
    REDUCE("GlobalAveragePool", TV_REDUCE_SUM, MEAN), REDUCE("GlobalMaxPool", TV_REDUCE_MAX, AS_IT_IS),
};

TV_DEFINE_KERNELS(reduce, kernels);
