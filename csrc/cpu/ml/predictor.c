#include "cpu/ml/predictor.h"

#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/movement.h"
#include "cpu/common/vocabulary.h"
#include "ops/ml.h"

// To SOFTMAX_ZERO, as in ONNX Runtime, a score this small is a zero.
#define NEGLIGIBLE_SCORE 1e-7
// Transforming one, in simple operations.
#define SCORE_COST 8

tv_status tv_predictor_numbers(const tv_prepare *prepare, const char *name, int64_t count, bool optional,
                               tv_dtype dtype, tv_region *region, void *out_numbers) {
  const tv_attribute *attribute = tv_ml_list(prepare->node, name);
  if ((attribute || !optional) && (tv_ml_count(attribute) != count || tv_ml_dtype(attribute) == TV_STRING)) {
    return tv_fail(TV_MODEL_ERROR, "attribute '%s' has %" PRId64 " items, but must have %" PRId64 " numbers",
                   name, tv_ml_count(attribute), count);
  }
  TV_TRY(tv_memory_check((size_t)count * tv_dtype_size(dtype)));
  void *numbers = tv_region_allocate(region, (size_t)count, tv_dtype_size(dtype));
  if (!numbers) {
    return tv_out_of_memory();
  }
  memcpy(out_numbers, (const void *)&numbers, sizeof numbers);
  if (attribute) {
    tv_tensor list;
    TV_TRY(tv_prepare_list(prepare, attribute, &list));
    tv_dtype_convert(count, list.dtype, list.data, 1, dtype, numbers, 1);
  }
  return TV_OK;
}

tv_status tv_predictor_prepare(tv_prepare *prepare) {
  static const char *const names[] = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
  tv_predictor *predictor = prepare->state;
  const tv_attribute *transform = tv_node_attribute(prepare->node, "post_transform");
  for (int kind = 0; kind < (int)TV_COUNT_OF(names); kind++) {
    if (transform->type == TV_ATTRIBUTE_INT ? transform->integer == kind
                                            : strcmp(transform->text, names[kind]) == 0) {
      predictor->transform = (tv_post_transform)kind;
    }
  }
  predictor->width = tv_ml_score_count(prepare->node);
  predictor->dtype = tv_node_input(prepare->node, 0)->fact.type.dtype == TV_FLOAT32 ? TV_FLOAT32 : TV_FLOAT64;
  return tv_prepare_list(prepare, tv_ml_list(prepare->node, "classlabels_"), &predictor->labels);
}

static int64_t feature_count(const tv_tensor *input) {
  return input->dims[input->rank - 1];
}

static int64_t row_count(const tv_tensor *input) {
  return input->rank == 1 ? 1 : input->dims[0];
}

// A worker's scratch holds the model's work, and then a block's scores, classes and converted features.
static size_t work_bytes(const tv_predictor *predictor) {
  return (size_t)tv_round_up((int64_t)predictor->work_bytes, TV_ALIGNMENT);
}

tv_status tv_predictor_resize(tv_resize *resize) {
  const tv_predictor *predictor = resize->state;
  const tv_tensor *input = resize->inputs[0];
  const int64_t features = feature_count(input);
  if (features < predictor->features ||
      (features > predictor->features && !predictor->ignores_more_features)) {
    return tv_fail(TV_SHAPE_ERROR, "the input is %s, but the model reads %" PRId64 " features",
                   tv_tensor_phrase(input).text, predictor->features);
  }
  const int64_t row_items = predictor->width + 1 + (input->dtype == predictor->dtype ? 0 : features);
  resize->worker_scratch_bytes =
      work_bytes(predictor) +
      (size_t)(tv_min(row_count(input), TV_PREDICTOR_ROWS) * row_items) * sizeof(double);
  return TV_OK;
}

static void apply_softmax(double *scores, int64_t count, bool keeps_zeros) {
  double largest = scores[0];
  for (int64_t index = 1; index < count; index++) {
    largest = scores[index] > largest ? scores[index] : largest;
  }
  double sum = 0;
  for (int64_t index = 0; index < count; index++) {
    scores[index] = keeps_zeros && fabs(scores[index]) <= NEGLIGIBLE_SCORE ? 0 : exp(scores[index] - largest);
    sum += scores[index];
  }
  for (int64_t index = 0; index < count && sum != 0; index++) {
    scores[index] /= sum;
  }
}

// By Winitzki's approximation of the inverse error function, which is what the operators' reference computes.
static double probit(double probability) {
  const double a = 0.147;
  const double x = 2 * probability - 1;
  const double logarithm = log((1 - x) * (1 + x));
  const double middle = 2 / (M_PI * a) + logarithm / 2;
  return copysign(M_SQRT2 * sqrt(sqrt(middle * middle - logarithm / a) - middle), x);
}

static void transform_scores(tv_post_transform transform, double *scores, int64_t count) {
  if (transform == TV_SOFTMAX_TRANSFORM || transform == TV_SOFTMAX_ZERO_TRANSFORM) {
    apply_softmax(scores, count, transform == TV_SOFTMAX_ZERO_TRANSFORM);
  } else if (transform != TV_NO_TRANSFORM) {
    for (int64_t index = 0; index < count; index++) {
      scores[index] =
          transform == TV_PROBIT_TRANSFORM ? probit(scores[index]) : 1 / (1 + exp(-scores[index]));
    }
  }
}

// In float32, where votes that should tie do, though each weight was rounded.
static int64_t highest(const double *scores, int64_t count) {
  int64_t best = 0;
  for (int64_t index = 1; index < count; index++) {
    best = (float)scores[index] > (float)scores[best] ? index : best;
  }
  return best;
}

static void finish_block(const tv_call *call, const tv_prediction *block, int64_t first) {
  const tv_predictor *predictor = call->state;
  const int64_t width = predictor->width;
  const bool classifies = predictor->labels.dims[0] > 0;
  const int64_t size = classifies ? (int64_t)tv_dtype_size(predictor->labels.dtype) : 0;
  for (int64_t row = 0; row < block->rows && classifies && tv_call_output(call, 0); row++) {
    const int64_t best =
        block->classes[row] < 0 ? highest(block->scores + row * width, width) : block->classes[row];
    tv_move_block((char *)call->outputs[0]->data + (first + row) * size,
                  (const char *)predictor->labels.data + best * size, (size_t)size);
  }
  const tv_tensor *scores = tv_call_output(call, classifies);
  if (scores) {
    for (int64_t row = 0; row < block->rows && !tv_pace_stops(block->pace, SCORE_COST * width); row++) {
      transform_scores(predictor->transform, block->scores + row * width, width);
    }
    tv_paced_convert(block->pace, block->rows * width, TV_FLOAT64, block->scores, 1, scores->dtype,
                     (char *)scores->data + (size_t)(first * width) * tv_dtype_size(scores->dtype), 1);
  }
}

// Few rows still make a block for each thread. No score depends on its block.
static int64_t block_rows(const tv_call *call) {
  return tv_clamp(tv_divide_up(row_count(call->inputs[0]), tv_team_size(call->team)), 1, TV_PREDICTOR_ROWS);
}

static void predict_blocks(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const tv_predictor *predictor = call->state;
  const tv_tensor *input = call->inputs[0];
  const int64_t rows = block_rows(call);
  tv_pace pace = {.team = call->team};
  for (int64_t first = begin * rows; first < end * rows && !tv_pace_stops(&pace, 0); first += rows) {
    tv_prediction block = {.rows = tv_min(rows, row_count(input) - first),
                           .features = feature_count(input),
                           .work = tv_call_worker_scratch(call, worker),
                           .pace = &pace};
    block.x = (const char *)input->data + (size_t)(first * block.features) * tv_dtype_size(input->dtype);
    block.scores = (double *)((char *)block.work + work_bytes(predictor));
    block.classes = (int64_t *)(block.scores + block.rows * predictor->width);
    if (input->dtype != predictor->dtype) {
      tv_paced_convert(&pace, block.rows * block.features, input->dtype, block.x, 1, predictor->dtype,
                       block.classes + block.rows, 1);
      block.x = block.classes + block.rows;
    }
    tv_paced_zero(&pace, block.scores, (size_t)(block.rows * predictor->width) * sizeof *block.scores);
    memset(block.classes, -1, (size_t)block.rows * sizeof *block.classes);
    predictor->score(predictor, &block);
    finish_block(call, &block, first);
  }
}

tv_status tv_predictor_run(const tv_call *call) {
  const tv_predictor *predictor = call->state;
  tv_parallel_range(call->team, tv_divide_up(row_count(call->inputs[0]), block_rows(call)),
                    block_rows(call) * (predictor->row_cost + SCORE_COST * predictor->width), predict_blocks,
                    (void *)call);
  return TV_OK;
}
