// Softmax and LogSoftmax, in the input's own layout.
//
// Along a long axis, each piece gets its powers relative to its own largest value. The pieces' sums are
// merged in float64, and a second pass brings every piece to the common scale.
#include "cpu/reduce/softmax.h"

#include <math.h>

#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/micro/sum.h"
#include "ops/movement.h"

// What a row costs apart from its elements, in simple operations.
enum { ROW_COST = 48 };

typedef struct softmax_job {
  const tv_call *call;
  const tv_slab *slab;
  bool logarithm;
  const tv_tensor *x;
  const tv_tensor *y;
} softmax_job;

// The sums of a strip's pieces follow it in a worker's scratch memory.
static size_t buffer_bytes(const tv_slab *slab, const tv_tensor *x) {
  return tv_staging_bytes(x, tv_real_dtype(x->dtype), tv_slab_block_size(slab));
}

void tv_softmax_resize(tv_resize *resize, const tv_slab *slab) {
  const int64_t pieces = tv_slab_piece_count(slab);
  const int64_t sums = pieces > 1 ? pieces * tv_min(slab->inner, TV_SLAB_STRIP_WIDTH) : 0;
  resize->worker_scratch_bytes = buffer_bytes(slab, resize->inputs[0]) + (size_t)sums * sizeof(tv_power_sum);
}

static void take_whole_strips(const softmax_job *job, tv_staging stage, const tv_slab_block *block) {
  const tv_micro_normalize *functions = tv_normalize_functions(stage.dtype);
  const tv_slab *slab = job->slab;
  const int64_t width = tv_micro_get()->width;
  const tv_staged x = tv_staging_read(stage, job->x, block->offset, block->whole);
  const tv_staged y = tv_staging_room(stage, job->y, block->offset, block->whole);
  if (stage.dtype == TV_FLOAT32 && slab->inner == 1 && slab->length <= TV_SHORT_ROW_VECTORS * width &&
      slab->outer >= width) {
    functions->softmax_short_rows(x.data, y.data, block->strips, slab->length, job->logarithm);
  } else {
    for (int64_t strip = 0; strip < block->strips; strip++) {
      const int64_t first = strip * slab->length * x.stride;
      functions->softmax(tv_real_address(x.data, stage.dtype, first),
                         tv_real_address(y.data, stage.dtype, first),
                         (tv_columns){slab->length, block->whole.width, x.stride}, job->logarithm);
    }
  }
  tv_staging_write(stage, job->y, block->offset, block->whole);
}

static void take_powers(const softmax_job *job, tv_staging stage, const tv_slab_block *block,
                        tv_power_sum *out_sums) {
  const tv_staged x = tv_staging_read(stage, job->x, block->offset, block->whole);
  const tv_staged y = tv_staging_room(stage, job->y, block->offset, block->whole);
  tv_normalize_functions(stage.dtype)
      ->powers(x.data, y.data, (tv_columns){block->length, block->whole.width, x.stride}, job->logarithm,
               out_sums);
}

// Of one column, whose sums are `width` apart.
static tv_power_sum merge_pieces(const tv_power_sum *sums, int64_t pieces, int64_t width) {
  tv_power_sum all = {sums->largest, 0, 0};
  for (int64_t piece = 1; piece < pieces; piece++) {
    all.largest = fmax(all.largest, sums[piece * width].largest);
  }
  tv_sum rest = {0};
  for (int64_t piece = 0; piece < pieces; piece++) {
    const tv_power_sum own = sums[piece * width];
    const double factor = exp(own.largest - all.largest);
    all.peaks += factor == 1 ? own.peaks : 0;
    tv_sum_add(&rest, factor == 1 ? own.rest : (own.peaks + own.rest) * factor);
  }
  all.rest = tv_sum_value(rest);
  return all;
}

static void rescale_piece(const softmax_job *job, tv_staging stage, const tv_slab_block *block,
                          const tv_power_sum *own, const tv_power_sum *all) {
  tv_strip_reals zeros = {0};
  tv_strip_reals scales;
  tv_strip_reals shifts;
  for (int64_t column = 0; column < block->whole.width; column++) {
    const tv_power_sum sum = all[column];
    const double gap = own[column].largest - sum.largest;
    tv_real_store(&scales, stage.dtype, column, job->logarithm ? 1 : exp(gap) / (sum.peaks + sum.rest));
    tv_real_store(&shifts, stage.dtype, column, job->logarithm ? gap - log1p(sum.peaks - 1 + sum.rest) : 0);
  }
  const tv_staged y = tv_staging_room(stage, job->y, block->offset, block->whole);
  tv_normalize_functions(stage.dtype)
      ->affine(y.data, y.data, (tv_columns){block->length, block->whole.width, y.stride},
               &(tv_column_affine){&zeros, &scales, &shifts});
  tv_staging_write(stage, job->y, block->offset, block->whole);
}

static void take_long_strip(const softmax_job *job, tv_staging stage, int64_t strip) {
  const int64_t pieces = tv_slab_piece_count(job->slab);
  const int64_t width = tv_slab_strip_at(job->slab, strip).width;
  tv_power_sum *sums = (tv_power_sum *)((char *)stage.buffer + buffer_bytes(job->slab, job->x));
  for (tv_slab_walk walk = tv_slab_begin(job->slab, strip, strip + 1, job->call->team);
       tv_slab_next(&walk);) {
    take_powers(job, stage, &walk.block, sums + walk.block.piece * width);
  }
  if (tv_team_stops(job->call->team)) {
    return;
  }
  tv_power_sum all[TV_SLAB_STRIP_WIDTH];
  for (int64_t column = 0; column < width; column++) {
    all[column] = merge_pieces(sums + column, pieces, width);
  }
  for (tv_slab_walk walk = tv_slab_begin(job->slab, strip, strip + 1, job->call->team);
       tv_slab_next(&walk);) {
    tv_power_sum *own = sums + walk.block.piece * width;
    if (job->y->dtype != stage.dtype) {
      take_powers(job, stage, &walk.block, own);  // There was nowhere to keep them.
    }
    rescale_piece(job, stage, &walk.block, own, all);
  }
}

static void take_strips(void *context, int64_t begin, int64_t end, int worker) {
  const softmax_job *job = context;
  const tv_staging stage = {tv_real_dtype(job->x->dtype), tv_call_worker_scratch(job->call, worker)};
  if (tv_slab_piece_count(job->slab) > 1) {
    for (int64_t strip = begin; strip < end; strip++) {
      take_long_strip(job, stage, strip);
    }
    return;
  }
  for (tv_slab_walk walk = tv_slab_begin(job->slab, begin, end, job->call->team); tv_slab_next(&walk);) {
    take_whole_strips(job, stage, &walk.block);
  }
}

void tv_softmax_run(const tv_call *call, const tv_slab *slab, bool logarithm, const tv_tensor *y) {
  tv_parallel_range(call->team, tv_slab_strip_count(slab), tv_slab_strip_size(slab) + ROW_COST, take_strips,
                    &(softmax_job){call, slab, logarithm, call->inputs[0], y});
}

typedef struct softmax_plan {
  tv_slab slab;
  bool logarithm;
} softmax_plan;

static tv_status resize_softmax(tv_resize *resize) {
  softmax_plan *plan = resize->plan;
  const int axis = tv_node_axis(resize->node, resize->inputs[0]->rank);
  // Before opset 13, all later axes take part.
  plan->slab = tv_slab_around(resize->inputs[0], (resize->node->op->since < 13 ? UINT32_MAX : 1U) << axis);
  plan->logarithm = tv_op_is(resize->node->op, NULL, "LogSoftmax");
  tv_tensor_set_order(resize->outputs[0], plan->slab.order);
  tv_resize_may_overwrite(resize, 0, 0);
  tv_softmax_resize(resize, &plan->slab);
  return TV_OK;
}

static tv_status run_softmax(const tv_call *call) {
  const softmax_plan *plan = call->plan;
  tv_softmax_run(call, &plan->slab, plan->logarithm, call->outputs[0]);
  return TV_OK;
}

#define SOFTMAX(name)                 \
  {.op = (name),                      \
   .strided_inputs = TV_ALL_INPUTS,   \
   .plan_size = sizeof(softmax_plan), \
   .resize = resize_softmax,          \
   .run = run_softmax}

static const tv_kernel kernels[] = {SOFTMAX("Softmax"), SOFTMAX("LogSoftmax")};

TV_DEFINE_KERNELS(softmax, kernels);
