// BatchNormalization, InstanceNormalization, GroupNormalization and MeanVarianceNormalization.
//
// The input is seen as (samples, pixels, channels) if it is channels-last, or else as (samples, channels,
// pixels), and the pixels are cut into pieces that fit the cache. There are three stages: the moments of each
// piece; from those, merged in float64, one affine map for each channel; and the map applied to each piece.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/common/slab.h"
#include "cpu/micro/sum.h"

enum { SCALE_INPUT = 1, BIAS_INPUT, MEAN_INPUT, VARIANCE_INPUT };
enum { RUNNING_MEAN_OUTPUT = 1, RUNNING_VARIANCE_OUTPUT, SAVED_MEAN_OUTPUT, SAVED_VARIANCE_OUTPUT };

enum {
  PIECE_ELEMENTS = 8192,
  LEAST_PIECE_PIXELS = 32,  // So that a piece's moments stay small beside the piece.
  STAGED_CHANNELS = PIECE_ELEMENTS / LEAST_PIECE_PIXELS,
};

typedef enum source { STORED, OF_BATCH, OF_GROUP, OF_AXES } source;

typedef struct norm_plan {
  source statistics;
  bool channels_last;
  int64_t samples;
  int64_t channels;
  int64_t pixels;
  int64_t piece_pixels;
  int64_t pieces;
  int64_t group_size;         // Channels that share their statistics.
  int64_t parameter_sharers;  // Channels that share their scale and bias.
  int64_t map_count;          // One for each channel; and for each sample, unless they share them.
  double epsilon;
} norm_plan;

typedef struct norm_job {
  const tv_call *call;
  const norm_plan *plan;
  tv_dtype dtype;  // To compute in.
  double *means;   // Both are (samples, pieces, channels).
  double *squares;
  void *maps;  // All means, then all scales, then all shifts.
} norm_job;

typedef struct piece {
  int64_t offset;
  tv_columns columns;
  int64_t moment;
  int64_t map;
} piece;

static int64_t moment_count(const norm_plan *plan) {
  return plan->statistics == STORED ? 0 : plan->samples * plan->pieces * plan->channels;
}

static tv_status finish_plan(tv_resize *resize, norm_plan *plan) {
  plan->epsilon = tv_node_float(resize->node, "epsilon");
  plan->piece_pixels = plan->channels_last
                           ? tv_max(PIECE_ELEMENTS / tv_max(plan->channels, 1), LEAST_PIECE_PIXELS)
                           : PIECE_ELEMENTS;
  plan->pieces = tv_divide_up(plan->pixels, plan->piece_pixels);
  plan->map_count =
      plan->channels * (plan->statistics == STORED || plan->statistics == OF_BATCH ? 1 : plan->samples);
  resize->scratch_bytes = (size_t)(2 * moment_count(plan) + 3 * plan->map_count) * sizeof(double);
  const tv_tensor *x = resize->inputs[0];
  resize->worker_scratch_bytes =
      tv_staging_bytes(x, tv_real_dtype(x->dtype), tv_min(tv_tensor_count(x), PIECE_ELEMENTS));
  tv_resize_may_overwrite(resize, 0, 0);
  return TV_OK;
}

// The channels are the axes from 1 up to `end`.
static void lay_out(tv_resize *resize, int end, norm_plan *plan) {
  tv_tensor *x = resize->inputs[0];
  *plan = (norm_plan){.samples = x->dims[0],
                      .channels = tv_dims_product(x->dims, 1, end),
                      .pixels = tv_dims_product(x->dims, end, x->rank),
                      .group_size = 1,
                      .parameter_sharers = 1};
  const bool interleaved = end == 2 && x->dims[1] > 1 && x->strides[1] == 1;
  const tv_order order = interleaved ? tv_order_channels_last(x->rank) : tv_order_row_major();
  plan->channels_last = interleaved || plan->pixels == 1;
  tv_tensor_set_order(x, order);
  tv_tensor_set_order(resize->outputs[0], order);
}

static tv_status resize_batch_norm(tv_resize *resize) {
  norm_plan *plan = resize->plan;
  const int rank = resize->inputs[0]->rank;
  lay_out(resize, rank == 1 ? 1 : resize->inputs[SCALE_INPUT]->rank + 1, plan);
  bool training = tv_node_int(resize->node, "training_mode") != 0;
  for (int output = 1; output < resize->output_count; output++) {
    training |= resize->outputs[output] != NULL;  // Before opset 14, that is how a node says so.
  }
  plan->statistics = training ? OF_BATCH : STORED;
  if (plan->channels_last) {
    plan->pixels *= plan->samples;
    plan->samples = 1;
  }
  return finish_plan(resize, plan);
}

static tv_status resize_group_norm(tv_resize *resize) {
  norm_plan *plan = resize->plan;
  const int64_t groups = tv_node_int(resize->node, "num_groups");
  lay_out(resize, 2, plan);
  plan->statistics = OF_GROUP;
  plan->group_size = groups > 0 ? tv_max(plan->channels / groups, 1) : 1;
  plan->parameter_sharers = resize->node->op->since < 21 ? plan->group_size : 1;
  return finish_plan(resize, plan);
}

static tv_status resize_mean_variance(tv_resize *resize) {
  norm_plan *plan = resize->plan;
  const tv_ints axes = tv_node_ints(resize->node, "axes");
  uint32_t mask = UINT32_MAX;
  if (axes.count > 0) {
    TV_TRY(tv_axes_normalize(axes.items, (int)axes.count, resize->inputs[0]->rank, &mask));
  }
  const tv_slab slab = tv_slab_around(resize->inputs[0], mask);
  tv_tensor_set_order(resize->outputs[0], slab.order);
  *plan = (norm_plan){.statistics = OF_AXES,
                      .channels_last = slab.inner > 1,
                      .samples = slab.outer,
                      .channels = slab.inner,
                      .pixels = slab.length,
                      .group_size = 1};
  return finish_plan(resize, plan);
}

static int64_t piece_length(const norm_plan *plan, int64_t index) {
  return tv_min(plan->piece_pixels, plan->pixels - index * plan->piece_pixels);
}

static piece piece_at(const norm_plan *plan, int64_t item) {
  const int64_t index = item % plan->pieces;
  const int64_t plane = item / plan->pieces;
  const int64_t sample = plan->channels_last ? plane : plane / plan->channels;
  const int64_t channel = plan->channels_last ? 0 : plane % plan->channels;
  const int64_t width = plan->channels_last ? plan->channels : 1;
  return (piece){.offset = (plane * plan->pixels + index * plan->piece_pixels) * width,
                 .columns = {piece_length(plan, index), width, width},
                 .moment = (sample * plan->pieces + index) * plan->channels + channel,
                 .map = (sample * plan->channels + channel) % plan->map_count};
}

// The columns of a piece from `first` on that are taken at once.
static tv_columns columns_from(const norm_job *job, const piece *part, int64_t first) {
  tv_columns columns = part->columns;
  columns.width = job->call->inputs[0]->dtype == job->dtype ? columns.width
                                                            : tv_min(columns.width - first, STAGED_CHANNELS);
  return columns;
}

static void measure_pieces(void *context, int64_t begin, int64_t end, int worker) {
  const norm_job *job = context;
  const tv_staging stage = {job->dtype, tv_call_worker_scratch(job->call, worker)};
  for (int64_t item = begin; item < end; item++) {
    const piece part = piece_at(job->plan, item);
    for (int64_t first = 0; first < part.columns.width;) {
      const tv_columns columns = columns_from(job, &part, first);
      const tv_staged x = tv_staging_read(stage, job->call->inputs[0], part.offset + first, columns);
      tv_normalize_functions(job->dtype)
          ->moments(x.data, (tv_columns){columns.length, columns.width, x.stride},
                    job->means + part.moment + first, job->squares + part.moment + first);
      first += columns.width;
    }
  }
}

static void map_pieces(void *context, int64_t begin, int64_t end, int worker) {
  const norm_job *job = context;
  const tv_staging stage = {job->dtype, tv_call_worker_scratch(job->call, worker)};
  const tv_tensor *y = job->call->outputs[0];
  const int64_t count = job->plan->map_count;
  for (int64_t item = begin; item < end; item++) {
    const piece part = piece_at(job->plan, item);
    for (int64_t first = 0; first < part.columns.width;) {
      const tv_column_affine map = {tv_real_address(job->maps, job->dtype, part.map + first),
                                    tv_real_address(job->maps, job->dtype, count + part.map + first),
                                    tv_real_address(job->maps, job->dtype, 2 * count + part.map + first)};
      const tv_columns columns = columns_from(job, &part, first);
      const tv_staged x = tv_staging_read(stage, job->call->inputs[0], part.offset + first, columns);
      tv_normalize_functions(job->dtype)
          ->affine(x.data, tv_staging_room(stage, y, part.offset + first, columns).data,
                   (tv_columns){columns.length, columns.width, x.stride}, &map);
      tv_staging_write(stage, y, part.offset + first, columns);
      first += columns.width;
    }
  }
}

typedef struct moments {
  double mean;
  double variance;
} moments;

// Of the group that starts at that channel, over `samples` samples from `sample` on.
static moments merge_pieces(const norm_job *job, int64_t sample, int64_t samples, int64_t channel) {
  const norm_plan *plan = job->plan;
  tv_moments all = {0};
  for (int64_t current = sample; current < sample + samples; current++) {
    for (int64_t index = 0; index < plan->pieces; index++) {
      const double length = (double)piece_length(plan, index);
      const int64_t first = (current * plan->pieces + index) * plan->channels + channel;
      for (int64_t moment = first; moment < first + plan->group_size; moment++) {
        tv_moments_add(&all, length, job->means[moment], job->squares[moment]);
      }
    }
  }
  return (moments){tv_moments_mean(&all), tv_moments_variance(&all)};
}

static double parameter(const norm_job *job, int input, int64_t channel) {
  return tv_real_load(job->call->inputs[input]->data, job->call->inputs[input]->dtype, channel);
}

static void report_training(const norm_job *job, int64_t channel, moments batch) {
  const double momentum = tv_node_float(job->call->node, "momentum");
  const double values[] = {
      [RUNNING_MEAN_OUTPUT] = parameter(job, MEAN_INPUT, channel) * momentum + batch.mean * (1 - momentum),
      [RUNNING_VARIANCE_OUTPUT] =
          parameter(job, VARIANCE_INPUT, channel) * momentum + batch.variance * (1 - momentum),
      [SAVED_MEAN_OUTPUT] = batch.mean,
      [SAVED_VARIANCE_OUTPUT] = batch.variance};
  for (int output = RUNNING_MEAN_OUTPUT; output <= SAVED_VARIANCE_OUTPUT; output++) {
    if (tv_call_output(job->call, output) != NULL) {
      tv_real_store(job->call->outputs[output]->data, job->call->outputs[output]->dtype, channel,
                    values[output]);
    }
  }
}

static void make_maps(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const norm_job *job = context;
  const norm_plan *plan = job->plan;
  for (int64_t first = begin * plan->group_size; first < end * plan->group_size; first += plan->group_size) {
    const int64_t channel = first % plan->channels;
    moments group;
    if (plan->statistics == STORED) {
      group = (moments){parameter(job, MEAN_INPUT, channel), parameter(job, VARIANCE_INPUT, channel)};
    } else if (plan->statistics == OF_BATCH) {
      group = merge_pieces(job, 0, plan->samples, channel);
      report_training(job, channel, group);
    } else {
      group = merge_pieces(job, first / plan->channels, 1, channel);
    }
    const bool plain = plan->statistics == OF_AXES;
    const double deviation =
        plain ? sqrt(group.variance) + plan->epsilon : sqrt(group.variance + plan->epsilon);
    for (int64_t member = 0; member < plan->group_size; member++) {
      const int64_t own = plan->parameter_sharers > 1 ? channel / plan->parameter_sharers : channel + member;
      const int64_t map = first + member;
      tv_real_store(job->maps, job->dtype, map, group.mean);
      tv_real_store(job->maps, job->dtype, plan->map_count + map,
                    (plain ? 1 : parameter(job, SCALE_INPUT, own)) / deviation);
      tv_real_store(job->maps, job->dtype, 2 * plan->map_count + map,
                    plain ? 0 : parameter(job, BIAS_INPUT, own));
    }
  }
}

static tv_status run_norm(const tv_call *call) {
  const norm_plan *plan = call->plan;
  double *scratch = call->scratch;
  const int64_t measured = moment_count(plan);
  norm_job job = {
      call, plan, tv_real_dtype(call->inputs[0]->dtype), scratch, scratch + measured, scratch + 2 * measured};
  const int64_t items = plan->samples * plan->pieces * (plan->channels_last ? 1 : plan->channels);
  const int64_t cost = tv_tensor_count(call->inputs[0]) / tv_max(items, 1);
  const int64_t groups = plan->map_count / plan->group_size;
  if (plan->statistics != STORED) {
    tv_parallel_range(call->team, items, cost, measure_pieces, &job);
  }
  tv_parallel_range(call->team, groups, 8 * (measured / tv_max(groups, 1) + 2), make_maps, &job);
  tv_parallel_range(call->team, items, cost, map_pieces, &job);
  return TV_OK;
}

#define NORM(name, function) \
  {.op = (name), .strided_inputs = 1, .plan_size = sizeof(norm_plan), .resize = (function), .run = run_norm}

static const tv_kernel kernels[] = {
    NORM("BatchNormalization", resize_batch_norm),
    NORM("InstanceNormalization", resize_group_norm),
    NORM("GroupNormalization", resize_group_norm),
    NORM("MeanVarianceNormalization", resize_mean_variance),
};

TV_DEFINE_KERNELS(channel_norm, kernels);
