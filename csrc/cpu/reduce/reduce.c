// The common reductions and global pools, in float32.
//
// A long reduction takes several rounds: pieces of it, then pieces of their results, until one is left. The
// pieces depend on the shape alone. They give the threads work where there are few outputs, and keep the
// rounding error small.
#include "cpu/reduce/reduce.h"

#include <math.h>

#include "base/checked.h"
#include "cpu/micro/reduce.h"
#include "ops/reduce.h"

// Elements that a vector instruction handles in the time of one simple operation, roughly.
enum { ELEMENTS_PER_OPERATION = 4 };

typedef enum ending { AS_IT_IS, MEAN, ROOT, LOGARITHM } ending;

typedef struct reduce_state {
  tv_reduce_kind kind;
  ending ending;
} reduce_state;

// Reduces (outer, length, inner) to (outer, pieces, inner).
typedef struct round_job {
  const tv_call *call;
  tv_slab slab;
  int64_t pieces;
  tv_reduce_kind kind;
  ending ending;
  const tv_tensor *x;
  const tv_tensor *y;
} round_job;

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

// A worker's buffer for results follows it.
static size_t input_buffer_bytes(const tv_slab *slab, const tv_tensor *x) {
  return tv_staging_bytes(x, TV_FLOAT32, tv_slab_block_size(slab));
}

static tv_status resize_reduce(tv_resize *resize) {
  tv_slab slab = *(tv_slab *)resize->plan = tv_reduce_lay_out(resize);
  // No block has more results than elements.
  resize->worker_scratch_bytes = 2 * input_buffer_bytes(&slab, resize->inputs[0]);
  while ((slab.length = tv_slab_piece_count(&slab)) > 1) {
    resize->scratch_bytes += (size_t)(slab.outer * slab.length * slab.inner) * sizeof(float);
  }
  return TV_OK;
}

static void finish(const round_job *job, tv_staging results, int64_t offset, int64_t count) {
  float *y = tv_staging_room(results, job->y, offset, tv_dense_run(count)).data;
  const float length = (float)((const tv_slab *)job->call->plan)->length;
  for (int64_t i = 0; job->ending != AS_IT_IS && i < count; i++) {
    y[i] = job->ending == MEAN ? y[i] / length : job->ending == ROOT ? sqrtf(y[i]) : logf(y[i]);
  }
  tv_staging_write(results, job->y, offset, tv_dense_run(count));
}

// An item is one strip of one piece of one outer index.
static void reduce_items(void *context, int64_t begin, int64_t end, int worker) {
  const round_job *job = context;
  const tv_micro_reduce *micro = tv_micro_get()->reduce;
  const tv_slab *slab = &job->slab;
  const bool staged = job->call->inputs[0]->dtype != TV_FLOAT32;
  const tv_staging operands = {TV_FLOAT32, tv_call_worker_scratch(job->call, worker)};
  const tv_staging results = {
      TV_FLOAT32, (char *)operands.buffer + input_buffer_bytes(job->call->plan, job->call->inputs[0])};
  const int64_t strips = tv_divide_up(slab->inner, TV_SLAB_STRIP_WIDTH);
  for (int64_t item = begin, taken = 0; item < end; item += taken) {
    const int64_t piece = item / strips;
    const int64_t column = item % strips * TV_SLAB_STRIP_WIDTH;
    const int64_t first = piece % job->pieces * tv_slab_piece_length(slab);
    const int64_t length = tv_min(tv_slab_piece_length(slab), slab->length - first);
    const int64_t source =
        length > 0 ? (piece / job->pieces * slab->length + first) * slab->inner + column : 0;
    const int64_t target = piece * slab->inner + column;
    float *y = tv_staging_room(results, job->y, target, tv_dense_run(1)).data;
    if (slab->inner == 1) {
      const int64_t most = staged ? tv_slab_block_size(job->call->plan) / tv_max(length, 1) : end;
      taken = job->pieces > 1 ? 1 : tv_min(most, end - item);
      const tv_staged x = tv_staging_read(operands, job->x, source, tv_dense_run(taken * length));
      micro->rows(job->kind, x.data, taken, length, 1, y);
      finish(job, results, target, taken);
    } else {
      taken = staged ? 1 : tv_min(strips - item % strips, end - item);
      const int64_t width = tv_min(taken * TV_SLAB_STRIP_WIDTH, slab->inner - column);
      const tv_staged x = tv_staging_read(operands, job->x, source, (tv_columns){length, width, slab->inner});
      micro->windows(&(tv_reduce_windows){job->kind, x.data, &(int64_t){0}, 1,
                                          &(tv_reduce_taps){0, length, 1}, 1, x.stride, width, 1, y, 0});
      finish(job, results, target, width);
    }
  }
}

static tv_status run_reduce(const tv_call *call) {
  const reduce_state *state = call->state;
  round_job job = {.call = call, .slab = *(const tv_slab *)call->plan, .kind = state->kind};
  tv_tensor x = *call->inputs[0];
  tv_tensor partial = {.dtype = TV_FLOAT32, .data = call->scratch};
  for (;;) {
    job.pieces = tv_slab_piece_count(&job.slab);
    job.ending = job.pieces > 1 ? AS_IT_IS : state->ending;
    job.x = &x;
    job.y = job.pieces > 1 ? &partial : call->outputs[0];
    tv_parallel_range(call->team, tv_slab_strip_count(&job.slab) * job.pieces,
                      tv_slab_strip_size(&job.slab) / job.pieces / ELEMENTS_PER_OPERATION + 4, reduce_items,
                      &job);
    if (job.pieces == 1) {
      return TV_OK;
    }
    job.kind = state->kind == TV_REDUCE_MAX || state->kind == TV_REDUCE_MIN ? state->kind : TV_REDUCE_SUM;
    job.slab.length = job.pieces;
    x = partial;
    partial.data = (float *)partial.data + job.slab.outer * job.pieces * job.slab.inner;
  }
}

// clang-format off
#define REDUCE(name, kind, ending)                                                                     \
  {.op = (name), .supports = tv_reduce_is_tuned, .strided_inputs = TV_ALL_INPUTS,               \
   .data = &(const reduce_state){kind, ending}, .state_size = sizeof(reduce_state),                    \
   .plan_size = sizeof(tv_slab)    , .resize = resize_reduce, .run = run_reduce}
// clang-format on

static const tv_kernel kernels[] = {
    REDUCE("ReduceSum", TV_REDUCE_SUM, AS_IT_IS),     REDUCE("ReduceMean", TV_REDUCE_SUM, MEAN),
    REDUCE("ReduceLogSum", TV_REDUCE_SUM, LOGARITHM), REDUCE("ReduceMax", TV_REDUCE_MAX, AS_IT_IS),
    REDUCE("ReduceMin", TV_REDUCE_MIN, AS_IT_IS),     REDUCE("ReduceL1", TV_REDUCE_MAGNITUDES, AS_IT_IS),
    REDUCE("ReduceL2", TV_REDUCE_SQUARES, ROOT),      REDUCE("ReduceSumSquare", TV_REDUCE_SQUARES, AS_IT_IS),
    REDUCE("GlobalAveragePool", TV_REDUCE_SUM, MEAN), REDUCE("GlobalMaxPool", TV_REDUCE_MAX, AS_IT_IS),
};

TV_DEFINE_KERNELS(reduce, kernels);
