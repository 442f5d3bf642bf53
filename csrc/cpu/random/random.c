#include "cpu/random/random.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/map.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"

enum {
  PIECE = 256,  // Numbers are drawn as doubles, this many at a time. Even, since normal ones come in pairs.
  COST = 16,
};

tv_status tv_random_prepare(tv_prepare *prepare, tv_random_source *out_source) {
  const tv_attribute *seed = tv_node_attribute(prepare->node, "seed");
  out_source->seeded = seed != NULL;
  if (seed) {
    const double value = seed->type == TV_ATTRIBUTE_INT ? (double)seed->integer : seed->number;
    out_source->seed = tv_hash(0, &value, sizeof value);
  }
  out_source->runs = TV_REGION_NEW(prepare->region, atomic_uint_fast64_t, 1);
  return out_source->runs ? TV_OK : tv_out_of_memory();
}

uint64_t tv_random_next_stream(const tv_random_source *source) {
  uint64_t seed = source->seed;
  if (!source->seeded) {
    // Taken anew for each run, so that forked workers part ways.
    const uint64_t circumstances[] = {(uint64_t)(tv_clock_now() * 1e9), (uint64_t)getpid(),
                                      (uintptr_t)source->runs};
    seed = tv_hash(0, circumstances, sizeof circumstances);
  }
  return tv_random_bits(seed, atomic_fetch_add(source->runs, 1));
}

typedef struct draw {
  const tv_call *call;
  uint64_t stream;
  double offset;
  double scale;
  void (*fill)(const struct draw *job, int64_t first, int64_t count, double *values);
} draw;

static int precision_of(tv_dtype dtype) {
  if (tv_is_narrow(dtype)) {
    return dtype == TV_FLOAT16 ? 11 : 8;
  }
  return dtype == TV_FLOAT32 ? 24 : 53;
}

// Only as many bits as the output holds, or rounding would now and then reach the upper end.
static void fill_uniform(const draw *job, int64_t first, int64_t count, double *values) {
  const int precision = precision_of(job->call->outputs[0]->dtype);
  const double step = ldexp(job->scale, -precision);
  for (int64_t index = 0; index < count; index++) {
    const uint64_t bits = tv_random_bits(job->stream, (uint64_t)(first + index));
    values[index] = job->offset + step * (double)(int64_t)(bits >> (64 - precision));
  }
}

// Marsaglia's polar method. Each pair has a stream of its own, since it may need several attempts.
static void fill_normal(const draw *job, int64_t first, int64_t count, double *values) {
  for (int64_t index = 0; index < count; index += 2) {
    const uint64_t stream = tv_random_bits(job->stream, (uint64_t)(first + index));
    double x = 0;
    double y = 0;
    double square = 0;
    for (int64_t attempt = 0; square >= 1 || square == 0; attempt += 2) {
      x = 2 * tv_random_unit(stream, attempt) - 1;
      y = 2 * tv_random_unit(stream, attempt + 1) - 1;
      square = x * x + y * y;
    }
    const double factor = job->scale * sqrt(-2 * log(square) / square);
    values[index] = job->offset + factor * x;
    values[index + 1] = job->offset + factor * y;
  }
}

static void fill_bernoulli(const draw *job, int64_t first, int64_t count, double *values) {
  const tv_tensor *input = job->call->inputs[0];
  tv_dtype_convert(count, input->dtype,
                   (const char *)input->data + (size_t)first * tv_dtype_size(input->dtype), 1, TV_FLOAT64,
                   values, 1);
  for (int64_t index = 0; index < count; index++) {
    values[index] = tv_random_unit(job->stream, first + index) < values[index];
  }
}

static void draw_pieces(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const draw *job = context;
  const tv_tensor *output = job->call->outputs[0];
  for (int64_t first = begin * PIECE; first < end * PIECE; first += PIECE) {
    const int64_t count = tv_min(PIECE, tv_tensor_count(output) - first);
    double values[PIECE];
    job->fill(job, first, count, values);
    tv_dtype_convert(count, TV_FLOAT64, values, 1, output->dtype,
                     (char *)output->data + (size_t)first * tv_dtype_size(output->dtype), 1);
  }
}

static tv_status draw_all(const tv_call *call, draw job) {
  job.call = call;
  job.stream = tv_random_next_stream(call->state);
  tv_parallel_range(call->team, tv_divide_up(tv_tensor_count(call->outputs[0]), PIECE), (int64_t)COST * PIECE,
                    draw_pieces, &job);
  return TV_OK;
}

static tv_status run_uniform(const tv_call *call) {
  const double low = tv_node_float(call->node, "low");
  return draw_all(
      call, (draw){.offset = low, .scale = tv_node_float(call->node, "high") - low, .fill = fill_uniform});
}

static tv_status run_normal(const tv_call *call) {
  return draw_all(call, (draw){.offset = tv_node_float(call->node, "mean"),
                               .scale = tv_node_float(call->node, "scale"),
                               .fill = fill_normal});
}

static tv_status run_bernoulli(const tv_call *call) {
  return draw_all(call, (draw){.fill = fill_bernoulli});
}

// Of many classes, the running sum of the weights is kept only at the end of each group.
enum { MOST_KEPT_SUMS = 1 << 15, CLASS_GROUP = 16 };

static int64_t group_size(int64_t classes) {
  return classes > MOST_KEPT_SUMS ? CLASS_GROUP : 1;
}

static tv_status resize_multinomial(tv_resize *resize) {
  const int64_t classes = resize->inputs[0]->dims[1];
  resize->scratch_bytes = (size_t)tv_divide_up(classes, group_size(classes)) * sizeof(double);
  return TV_OK;
}

typedef struct distribution {
  const void *logits;
  tv_dtype dtype;
  int64_t classes;
  double largest;
  double *sums;
} distribution;

static double weight_of(const distribution *row, int64_t index) {
  return exp(tv_real_load(row->logits, row->dtype, index) - row->largest);
}

static void accumulate_weights(distribution *row, tv_pace *pace) {
  row->largest = -INFINITY;
  for (int64_t index = 0; index < row->classes && !tv_pace_stops(pace, 1); index++) {
    const double logit = tv_real_load(row->logits, row->dtype, index);
    row->largest = logit > row->largest ? logit : row->largest;
  }
  const int shift = __builtin_ctzll((uint64_t)group_size(row->classes));
  double sum = 0;
  for (int64_t index = 0; index < row->classes && !tv_pace_stops(pace, COST); index++) {
    sum += weight_of(row, index);
    row->sums[index >> shift] = sum;
  }
}

static int64_t first_above(const double *sums, int64_t count, double value) {
  int64_t low = 0;
  int64_t high = count - 1;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (sums[middle] > value) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// The first class whose running sum is above the value.
static int64_t find_class(const distribution *row, double value) {
  const int64_t size = group_size(row->classes);
  const int64_t group = first_above(row->sums, tv_divide_up(row->classes, size), value);
  double sum = group > 0 ? row->sums[group - 1] : 0;
  int64_t index = group * size;
  while (index + 1 < tv_min((group + 1) * size, row->classes) && !((sum += weight_of(row, index)) > value)) {
    index++;
  }
  return index;
}

static tv_status run_multinomial(const tv_call *call) {
  const uint64_t stream = tv_random_next_stream(call->state);
  const int64_t classes = call->inputs[0]->dims[1];
  const int64_t samples = call->outputs[0]->dims[1];
  const tv_tensor *x = call->inputs[0];
  const tv_tensor *y = call->outputs[0];
  tv_pace pace = {.team = call->team};
  for (int64_t row = 0; row < call->inputs[0]->dims[0]; row++) {
    distribution weights = {tv_real_address(x->data, x->dtype, row * classes), x->dtype, classes, 0,
                            call->scratch};
    accumulate_weights(&weights, &pace);
    TV_TRY(tv_team_outcome(call->team));
    const double total = weights.sums[(classes - 1) / group_size(classes)];
    if (isnan(total)) {
      return tv_fail(TV_RUN_ERROR, "row %" PRId64 " is no distribution: it has a NaN, or no finite maximum",
                     row);
    }
    for (int64_t at = row * samples;
         at < (row + 1) * samples && !tv_pace_stops(&pace, COST * group_size(classes)); at++) {
      const int64_t chosen = find_class(&weights, tv_random_unit(stream, at) * total);
      if (y->dtype == TV_INT64) {
        ((int64_t *)y->data)[at] = chosen;
      } else {
        ((int32_t *)y->data)[at] = (int32_t)chosen;
      }
    }
  }
  return TV_OK;
}

static tv_status prepare_source(tv_prepare *prepare) {
  return tv_random_prepare(prepare, prepare->state);
}

#define RANDOM .state_size = sizeof(tv_random_source), .prepare = prepare_source

static const tv_kernel kernels[] = {
    {.op = "RandomUniform", RANDOM, .run = run_uniform},
    {.op = "RandomUniformLike", RANDOM, .run = run_uniform},
    {.op = "RandomNormal", RANDOM, .run = run_normal},
    {.op = "RandomNormalLike", RANDOM, .run = run_normal},
    {.op = "Bernoulli", RANDOM, .run = run_bernoulli},
    {.op = "Multinomial", RANDOM, .resize = resize_multinomial, .run = run_multinomial},
};

TV_DEFINE_KERNELS(random, kernels);
