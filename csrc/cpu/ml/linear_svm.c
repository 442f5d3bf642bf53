// Linear models and support vector machines. Both compare each row with a list of vectors: a linear model's
// are its weights, and the comparisons its scores; a machine's are its support vectors, whose likenesses it
// weighs.
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/family.h"
#include "cpu/gemm/gemm.h"
#include "cpu/ml/predictor.h"
#include "ops/ml.h"

// LIBSVM's constants, which the fitted probabilities rely on.
#define LEAST_PROBABILITY 1e-7
#define COUPLING_TOLERANCE 0.005
#define COUPLING_ROUNDS 100
// The pairs of classes, and their squares, stay small.
#define MOST_CLASSES 4096
// Distances are summed in this many parts, which the compiler makes one vector.
#define LANES 8
// An exponential or a power, in simple operations.
#define LIKENESS_COST 16

typedef enum likeness { DOT, POLYNOMIAL, SIGMOID, RADIAL } likeness;

typedef struct vector_model {
  tv_predictor predictor;
  likeness likeness;
  double *parameters;  // gamma, coef0 and degree.
  int64_t count;
  // The vectors, in the predictor's dtype: as they are for distances, and otherwise packed as the B of a
  // product.
  void *vectors;
  tv_gemm dots;
  double *biases;
  bool shares_bias;
  bool gives_sign;
  bool scores_probability;  // A lone score s stands for (1 - s, s), and not for (-s, s).
  // Only with support vectors.
  double *weights;
  int64_t classes;
  int64_t *starts;  // Of each class's vectors.
  double *slopes;   // With `shifts`, the sigmoid that makes a pair's score a probability; or NULL.
  double *shifts;
} vector_model;

#define DEFINE_DISTANCE(name, type)                                                                     \
  static double name(const type *a, const type *b, int64_t count) {                                     \
    type sums[LANES] = {0};                                                                             \
    int64_t first = 0;                                                                                  \
    for (; first + LANES <= count; first += LANES) {                                                    \
      for (int lane = 0; lane < LANES; lane++) {                                                        \
        sums[lane] += (a[first + lane] - b[first + lane]) * (a[first + lane] - b[first + lane]);        \
      }                                                                                                 \
    }                                                                                                   \
    double sum = (sums[0] + sums[4]) + (sums[1] + sums[5]) + (sums[2] + sums[6]) + (sums[3] + sums[7]); \
    for (; first < count; first++) {                                                                    \
      sum += (a[first] - b[first]) * (a[first] - b[first]);                                             \
    }                                                                                                   \
    return sum;                                                                                         \
  }

DEFINE_DISTANCE(float_distance, float)
DEFINE_DISTANCE(double_distance, double)

// The work area holds a block's dot products, and then doubles for one row.
static size_t row_offset(const vector_model *state) {
  return (size_t)(TV_PREDICTOR_ROWS * state->count) * sizeof(double);
}

static void compare_row(const vector_model *state, const tv_prediction *block, int64_t row, const void *dots,
                        double *out_likenesses) {
  const int64_t features = block->features;
  const bool floats = state->predictor.dtype == TV_FLOAT32;
  const double *p = state->parameters;
  for (int64_t index = 0; index < state->count && !tv_pace_stops(block->pace, LIKENESS_COST + features);
       index++) {
    double value = 0;
    if (state->likeness == RADIAL && floats) {
      value =
          expf((float)(-p[0] * float_distance((const float *)block->x + row * features,
                                              (const float *)state->vectors + index * features, features)));
    } else if (state->likeness == RADIAL) {
      value = exp(-p[0] * double_distance((const double *)block->x + row * features,
                                          (const double *)state->vectors + index * features, features));
    } else {
      const int64_t at = row * state->count + index;
      value = floats ? ((const float *)dots)[at] : ((const double *)dots)[at];
      value = state->likeness == POLYNOMIAL ? pow(p[0] * value + p[1], p[2]) : value;
      value = state->likeness == SIGMOID ? tanh(p[0] * value + p[1]) : value;
    }
    out_likenesses[index] = value;
  }
}

static double weigh(const double *weights, const double *values, int64_t begin, int64_t end) {
  double sum = 0;
  for (int64_t index = begin; index < end; index++) {
    sum += weights[index] * values[index];
  }
  return sum;
}

// Finds the probabilities p that fit those of all pairs best, by the second method of Wu, Lin and Weng
// (2004): it minimises p'Qp, one coordinate at a time.
static void couple_pairs(const double *q, int64_t classes, double *p, double *qp, tv_pace *pace) {
  for (int64_t i = 0; i < classes; i++) {
    p[i] = 1 / (double)classes;
  }
  for (int round = 0; round < COUPLING_ROUNDS && !tv_pace_stops(pace, classes * classes); round++) {
    for (int64_t i = 0; i < classes; i++) {
      qp[i] = weigh(q + i * classes, p, 0, classes);
    }
    double pqp = weigh(p, qp, 0, classes);
    double error = 0;
    for (int64_t i = 0; i < classes; i++) {
      error = fmax(error, fabs(qp[i] - pqp));
    }
    if (error < COUPLING_TOLERANCE / (double)classes) {
      return;
    }
    for (int64_t i = 0; i < classes && !tv_pace_stops(pace, classes); i++) {
      const double change = (pqp - qp[i]) / q[i * classes + i];
      p[i] += change;
      pqp = (pqp + change * (change * q[i * classes + i] + 2 * qp[i])) / (1 + change) / (1 + change);
      for (int64_t j = 0; j < classes; j++) {
        qp[j] = (qp[j] + change * q[i * classes + j]) / (1 + change);
        p[j] /= 1 + change;
      }
    }
  }
}

// Each pair of classes has a score, and votes by its sign. Returns the class with most votes.
static int64_t vote(const vector_model *state, double *likenesses, double *scores, tv_pace *pace) {
  const int64_t classes = state->classes;
  const int64_t *starts = state->starts;
  double *votes = likenesses + state->count;
  double *q = votes + classes;
  for (int64_t index = 0; index < classes * (classes + 1); index++) {
    votes[index] = 0;
  }
  int64_t pair = 0;
  for (int64_t i = 0;
       i < classes &&
       !tv_pace_stops(pace, classes * (LIKENESS_COST + starts[i + 1] - starts[i]) + state->count);
       i++) {
    for (int64_t j = i + 1; j < classes; j++, pair++) {
      const double score =
          weigh(state->weights + (j - 1) * state->count, likenesses, starts[i], starts[i + 1]) +
          weigh(state->weights + i * state->count, likenesses, starts[j], starts[j + 1]) +
          state->biases[pair];
      votes[score > 0 ? i : j]++;
      if (!state->slopes) {
        scores[pair] = score;
        continue;
      }
      const double sigmoid = 1 / (1 + exp(score * state->slopes[pair] + state->shifts[pair]));
      const double first = fmin(fmax(sigmoid, LEAST_PROBABILITY), 1 - LEAST_PROBABILITY);
      q[i * classes + i] += (1 - first) * (1 - first);
      q[j * classes + j] += first * first;
      q[i * classes + j] = q[j * classes + i] = -first * (1 - first);
    }
  }
  int64_t winner = 0;
  for (int64_t i = 1; i < classes; i++) {
    winner = votes[i] > votes[winner] ? i : winner;
  }
  if (state->slopes) {
    couple_pairs(q, classes, scores, votes, pace);
  }
  return winner;
}

static void score_rows(const void *context, const tv_prediction *block) {
  const vector_model *state = context;
  const int64_t width = state->predictor.width;
  double *likenesses = (double *)((char *)block->work + row_offset(state));
  if (state->likeness != RADIAL) {
    tv_gemm gemm = state->dots;
    gemm.rows = block->rows;
    gemm.a.data = block->x;
    gemm.c.data = block->work;
    gemm.team = block->pace->team;
    tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, (tv_span){0, gemm.columns});
  }
  if (!state->weights) {
    tv_dtype_convert(block->rows * state->count, state->predictor.dtype, block->work, 1, TV_FLOAT64,
                     block->scores, width / state->count);
  }
  for (int64_t row = 0; row < block->rows && !tv_pace_stops(block->pace, state->count); row++) {
    double *scores = block->scores + row * width;
    if (state->starts) {
      compare_row(state, block, row, block->work, likenesses);
      block->classes[row] = vote(state, likenesses, scores, block->pace);
    } else if (state->weights) {
      compare_row(state, block, row, block->work, likenesses);
      scores[0] = weigh(state->weights, likenesses, 0, state->count) + state->biases[0];
    } else {
      for (int64_t index = 0; index < state->count; index++) {
        scores[index] += state->biases[state->shares_bias ? 0 : index];
      }
    }
    if (state->gives_sign) {
      scores[0] = scores[0] > 0 ? 1 : -1;
    }
    // Two classes with one score between them.
    if (width == 2 && (state->starts ? !state->slopes : state->count == 1)) {
      scores[1] = scores[0];
      block->classes[row] = state->scores_probability ? scores[1] > 0 : block->classes[row];
      scores[0] = state->scores_probability - scores[1];
    }
  }
}

static int64_t length_of(const tv_prepare *prepare, const char *name) {
  return tv_ml_count(tv_ml_list(prepare->node, name));
}

static tv_status read_reals(const tv_prepare *prepare, const char *name, int64_t count, bool optional,
                            double **out_numbers) {
  return tv_predictor_numbers(prepare, name, count, optional, TV_FLOAT64, prepare->region,
                              (void *)out_numbers);
}

static tv_status pack_vectors(const tv_prepare *prepare, const void *vectors) {
  vector_model *state = prepare->state;
  const tv_dtype dtype = state->predictor.dtype;
  const int64_t features = state->predictor.features;
  const tv_gemm_kernel *kernel = tv_gemm_choose(dtype, dtype, features, state->count);
  char *packed = TV_REGION_NEW(prepare->region, char,
                               tv_gemm_packed_bytes(kernel, features, state->count) + TV_ALIGNMENT);
  if (!packed) {
    return tv_out_of_memory();
  }
  packed += -(uintptr_t)packed % TV_ALIGNMENT;
  const tv_gemm_matrix b = tv_gemm_strided(dtype, vectors, 1, features);
  tv_gemm_pack(kernel, &b, (tv_span){0, features}, (tv_span){0, state->count}, packed);
  state->dots = (tv_gemm){.kernel = kernel,
                          .columns = state->count,
                          .depth = features,
                          .a = {dtype, NULL, {features, NULL}},
                          .b.data = packed,
                          .c = {dtype, NULL, {state->count, NULL}}};
  return TV_OK;
}

static tv_status read_vectors(const tv_prepare *prepare, const char *name, int64_t count) {
  vector_model *state = prepare->state;
  tv_predictor *predictor = &state->predictor;
  const int64_t length = length_of(prepare, name);
  if (count < 1 || length < count || length % count != 0) {
    return tv_fail(TV_MODEL_ERROR,
                   "attribute '%s' has %" PRId64 " items, which do not make %" PRId64 " vectors", name,
                   length, count);
  }
  state->count = count;
  predictor->score = score_rows;
  predictor->features = length / count;
  predictor->row_cost = length / LANES + count * (state->likeness == DOT ? 1 : LIKENESS_COST);
  predictor->work_bytes =
      row_offset(state) + (size_t)(count + state->classes * (state->classes + 1)) * sizeof(double);
  if (state->likeness == RADIAL) {
    return tv_predictor_numbers(prepare, name, length, false, predictor->dtype, prepare->region,
                                (void *)&state->vectors);
  }
  tv_region passing = {0};
  void *vectors = NULL;
  tv_status status =
      tv_predictor_numbers(prepare, name, length, false, predictor->dtype, &passing, (void *)&vectors);
  status = status ? status : pack_vectors(prepare, vectors);
  tv_region_free(&passing);
  return status;
}

static tv_status prepare_linear(tv_prepare *prepare) {
  vector_model *state = prepare->state;
  TV_TRY(tv_predictor_prepare(prepare));
  const bool lone = state->predictor.labels.dims[0] == 2 && length_of(prepare, "intercepts") == 1;
  state->scores_probability = lone && state->predictor.transform == TV_NO_TRANSFORM;
  TV_TRY(read_vectors(prepare, "coefficients", lone ? 1 : state->predictor.width));
  return read_reals(prepare, "intercepts", state->count, true, &state->biases);
}

static tv_status read_machine(const tv_prepare *prepare, int64_t supports, int64_t weight_rows,
                              int64_t biases) {
  static const char *const names[] = {"LINEAR", "POLY", "SIGMOID", "RBF"};
  vector_model *state = prepare->state;
  if (supports == 0) {
    state->shares_bias = true;
    TV_TRY(read_vectors(prepare, "coefficients", state->predictor.width));
    return read_reals(prepare, "rho", tv_max(length_of(prepare, "rho"), 1), true, &state->biases);
  }
  for (int kind = 0; kind < (int)TV_COUNT_OF(names); kind++) {
    state->likeness =
        tv_node_text_is(prepare->node, "kernel_type", names[kind]) ? (likeness)kind : state->likeness;
  }
  TV_TRY(read_vectors(prepare, "support_vectors", supports));
  TV_TRY(read_reals(prepare, "kernel_params", 3, true, &state->parameters));
  TV_TRY(read_reals(prepare, "coefficients", supports * weight_rows, false, &state->weights));
  return read_reals(prepare, "rho", biases, false, &state->biases);
}

static tv_status prepare_regressor(tv_prepare *prepare) {
  TV_TRY(tv_predictor_prepare(prepare));
  ((vector_model *)prepare->state)->gives_sign = tv_node_int(prepare->node, "one_class") != 0;
  return read_machine(prepare, tv_node_int(prepare->node, "n_supports"), 1, 1);
}

static tv_status prepare_classifier(tv_prepare *prepare) {
  vector_model *state = prepare->state;
  TV_TRY(tv_predictor_prepare(prepare));
  const tv_ints sizes = tv_node_ints(prepare->node, "vectors_per_class");
  if (sizes.count == 0) {
    return read_machine(prepare, 0, 0, 0);
  }
  state->classes = state->predictor.labels.dims[0];
  state->starts = TV_REGION_NEW(prepare->region, int64_t, sizes.count + 1);
  if (!state->starts) {
    return tv_out_of_memory();
  }
  bool fits = sizes.count == state->classes && sizes.count >= 2 && sizes.count <= MOST_CLASSES;
  for (int64_t index = 0; fits && index < sizes.count; index++) {
    fits = sizes.items[index] >= 0 && sizes.items[index] <= INT32_MAX;
    state->starts[index + 1] = state->starts[index] + (fits ? sizes.items[index] : 0);
  }
  if (!fits || state->starts[sizes.count] == 0) {
    return tv_fail(TV_MODEL_ERROR,
                   "vectors_per_class must count the vectors of each of 2 to %d classes; there are %" PRId64,
                   MOST_CLASSES, state->classes);
  }
  const int64_t pairs = state->classes * (state->classes - 1) / 2;
  if (length_of(prepare, "prob_a") > 0) {
    TV_TRY(read_reals(prepare, "prob_a", pairs, false, &state->slopes));
    TV_TRY(read_reals(prepare, "prob_b", pairs, false, &state->shifts));
  }
  return read_machine(prepare, state->starts[sizes.count], state->classes - 1, pairs);
}

// A float32 regression that nothing follows is one matrix product, straight into the output.
typedef struct plain_state {
  vector_model model;
  float *bias;
} plain_state;

static bool is_plain(const tv_node *node) {
  return tv_node_text_is(node, "post_transform", "NONE");
}

static tv_status prepare_plain(tv_prepare *prepare) {
  plain_state *state = prepare->state;
  TV_TRY(prepare_linear(prepare));
  return tv_predictor_numbers(prepare, "intercepts", state->model.count, true, TV_FLOAT32, prepare->region,
                              (void *)&state->bias);
}

static tv_status run_plain(const tv_call *call) {
  const plain_state *state = call->state;
  tv_gemm gemm = state->model.dots;
  gemm.rows = call->outputs[0]->dims[0];
  gemm.a.data = call->inputs[0]->data;
  gemm.c.data = call->outputs[0]->data;
  gemm.bias = state->bias;
  gemm.team = call->team;
  tv_gemm_run(&gemm, NULL);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "LinearRegressor",
     .domain = TV_ML_DOMAIN,
     .dtypes = TV_ONLY(TV_FLOAT32),
     .supports = is_plain,
     .state_size = sizeof(plain_state),
     .prepare = prepare_plain,
     .resize = tv_predictor_resize,
     .run = run_plain},
    TV_PREDICTOR_KERNEL("LinearClassifier", vector_model, prepare_linear),
    TV_PREDICTOR_KERNEL("LinearRegressor", vector_model, prepare_linear),
    TV_PREDICTOR_KERNEL("SVMClassifier", vector_model, prepare_classifier),
    TV_PREDICTOR_KERNEL("SVMRegressor", vector_model, prepare_regressor),
};

TV_DEFINE_KERNELS(linear_svm, kernels);
