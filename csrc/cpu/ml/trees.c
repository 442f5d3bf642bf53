// The tree ensembles. Several walks go down together, without branches: which way a test goes cannot be
// predicted, and while one walk waits for its node the others work. Each row adds its trees up in order.
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/family.h"
#include "cpu/ml/forest.h"
#include "cpu/ml/predictor.h"
#include "ops/ml.h"

enum {
  WALKS = 128,
  WALK_COST = 32,
};

// ONNX's numbers.
typedef enum aggregate { AVERAGE, SUM, MINIMUM, MAXIMUM } aggregate;

typedef struct tree_state {
  tv_predictor predictor;
  tv_forest forest;
  aggregate aggregate;
  double *base;
  bool tests_membership;
  // A classifier of two classes may score only one, and then means the second by it. -1 otherwise.
  int64_t lone_target;
  bool scores_probability;
} tree_state;

static bool is_member(const tv_forest *forest, int32_t node, double value) {
  for (int64_t entry = forest->starts[node]; entry < forest->starts[node + 1]; entry++) {
    if (forest->entries[entry].value == value) {
      return true;
    }
  }
  return false;
}

// Takes each walk, over the features at its offset, from its node down to a leaf. Those that have arrived
// drop out of `going`, so a round costs only as much as there are walks under way.
static inline __attribute__((always_inline)) void descend(const tv_forest *forest, const void *x,
                                                          bool doubles, bool tests_membership, int count,
                                                          const int64_t *offsets, int32_t *places,
                                                          tv_pace *pace) {
  const tv_tree_node *nodes = forest->nodes;
  int going[WALKS];
  for (int walk = 0; walk < count; walk++) {
    going[walk] = walk;
  }
  while (count > 0 && !tv_pace_stops(pace, count)) {
    for (int index = 0; index < count; index++) {
      const int walk = going[index];
      const tv_tree_node *node = &nodes[places[walk]];
      const int64_t at = offsets[walk] + node->feature;
      const double value = doubles ? ((const double *)x)[at] : ((const float *)x)[at];
      bool passes = node->test >> ((value <= node->threshold) + 2 * (value >= node->threshold)) & 1;
      if (tests_membership && (node->test & TV_MEMBERSHIP)) {
        pace->spent += forest->starts[places[walk] + 1] - forest->starts[places[walk]];
        passes = isnan(value) ? node->test & TV_UNORDERED : is_member(forest, places[walk], value);
      }
      places[walk] = node->next[passes];
    }
    // In the loop above, each load would wait to learn where the store before it goes.
    int kept = 0;
    for (int index = 0; index < count; index++) {
      const int walk = going[index];
      going[kept] = walk;
      kept += nodes[places[walk]].test != 0;
    }
    count = kept;
  }
}

static void add_leaf(const tree_state *state, int32_t leaf, double *scores) {
  const tv_forest *forest = &state->forest;
  const tv_tree_entry *entry = forest->entries + forest->starts[leaf];
  const tv_tree_entry *end = forest->entries + forest->starts[leaf + 1];
  if (state->aggregate <= SUM) {
    for (; entry < end; entry++) {
      scores[entry->target] += entry->value;
    }
  }
  for (; entry < end; entry++) {
    scores[entry->target] = (state->aggregate == MINIMUM ? fmin : fmax)(scores[entry->target], entry->value);
  }
}

static void finish_row(const tree_state *state, double *scores) {
  for (int64_t target = 0; target < state->predictor.width; target++) {
    if (state->aggregate == AVERAGE) {
      scores[target] /= (double)tv_max(state->forest.tree_count, 1);
    }
    scores[target] =
        (state->aggregate > SUM && isnan(scores[target]) ? 0 : scores[target]) + state->base[target];
  }
  if (state->lone_target >= 0) {
    scores[1] = scores[state->lone_target];
    scores[0] = state->scores_probability ? 1 - (double)(float)scores[1] : -scores[1];
  }
}

static void score_trees(const void *context, const tv_prediction *block) {
  const tree_state *state = context;
  const tv_forest *forest = &state->forest;
  const int64_t width = state->predictor.width;
  const bool doubles = state->predictor.dtype == TV_FLOAT64;
  // To fmin and fmax, a NaN is no value yet.
  for (int64_t index = 0; index < block->rows * width && state->aggregate > SUM; index++) {
    block->scores[index] = NAN;
  }
  int64_t tree = 0;
  int64_t row = 0;
  while (tree < forest->tree_count) {
    int64_t rows[WALKS];
    int64_t offsets[WALKS];
    int32_t places[WALKS];
    int count = 0;
    for (; count < WALKS && tree < forest->tree_count; count++) {
      places[count] = forest->roots[tree];
      rows[count] = row;
      offsets[count] = row * block->features;
      row = row + 1 < block->rows ? row + 1 : 0;
      tree += row == 0;
    }
    if (state->tests_membership || doubles) {
      descend(forest, block->x, doubles, state->tests_membership, count, offsets, places, block->pace);
    } else {
      descend(forest, block->x, false, false, count, offsets, places, block->pace);
    }
    if (tv_pace_stops(block->pace, count * width)) {
      return;
    }
    for (int walk = 0; walk < count; walk++) {
      add_leaf(state, places[walk], block->scores + rows[walk] * width);
    }
  }
  for (row = 0; row < block->rows; row++) {
    finish_row(state, block->scores + row * width);
  }
}

static aggregate aggregate_of(const tv_node *node) {
  static const char *const names[] = {"AVERAGE", "SUM", "MIN", "MAX"};
  const tv_attribute *given = tv_node_attribute(node, "aggregate_function");
  for (int kind = 0; given && kind < (int)TV_COUNT_OF(names); kind++) {
    if (given->type == TV_ATTRIBUTE_INT ? given->integer == kind : strcmp(given->text, names[kind]) == 0) {
      return (aggregate)kind;
    }
  }
  return SUM;
}

// A lone score is a probability if no weight is negative and nothing turns it into one; otherwise a margin.
static void find_lone_target(tree_state *state) {
  const tv_forest *forest = &state->forest;
  const int64_t count = forest->starts[forest->node_count];
  const tv_post_transform transform = state->predictor.transform;
  state->lone_target = state->predictor.labels.dims[0] == 2 && count > 0 ? forest->entries[0].target : -1;
  state->scores_probability = transform == TV_NO_TRANSFORM || transform == TV_PROBIT_TRANSFORM;
  for (const tv_tree_entry *entry = forest->entries; entry < forest->entries + count; entry++) {
    state->lone_target = entry->target == state->lone_target ? entry->target : -1;
    state->scores_probability = state->scores_probability && entry->value >= 0;
  }
}

// Most of a classifier's leaves vote for one class, and list the others with a weight of zero.
static void drop_zero_weights(tv_forest *forest) {
  int64_t kept = 0;
  for (int64_t node = 0, entry = 0; node < forest->node_count; node++) {
    for (; entry < forest->starts[node + 1]; entry++) {
      forest->entries[kept] = forest->entries[entry];
      kept += forest->nodes[node].test != 0 || forest->entries[entry].value != 0;
    }
    forest->starts[node + 1] = kept;
  }
}

static tv_status prepare_trees(tv_prepare *prepare) {
  tree_state *state = prepare->state;
  tv_predictor *predictor = &state->predictor;
  TV_TRY(tv_predictor_prepare(prepare));
  TV_TRY(tv_forest_read(prepare, predictor->width, &state->forest));
  predictor->score = score_trees;
  predictor->features = state->forest.features;
  predictor->ignores_more_features = true;
  predictor->row_cost = WALK_COST * state->forest.tree_count;
  state->aggregate = aggregate_of(prepare->node);
  state->tests_membership = tv_ml_list(prepare->node, "membership_values") != NULL;
  find_lone_target(state);
  if (state->aggregate <= SUM) {
    drop_zero_weights(&state->forest);
  }
  const tv_attribute *base = tv_ml_list(prepare->node, "base_values");
  if (predictor->labels.dims[0] != 2 || tv_ml_count(base) != 1) {
    return tv_predictor_numbers(prepare, "base_values", predictor->width, true, TV_FLOAT64, prepare->region,
                                (void *)&state->base);
  }
  const double *lone = NULL;
  TV_TRY(tv_predictor_numbers(prepare, "base_values", 1, false, TV_FLOAT64, prepare->region, (void *)&lone));
  state->base = tv_region_copy(prepare->region, (double[]){*lone, state->lone_target == 1 ? *lone : 0}, 2,
                               sizeof *lone);
  return state->base ? TV_OK : tv_out_of_memory();
}

static const tv_kernel kernels[] = {
    TV_PREDICTOR_KERNEL("TreeEnsemble", tree_state, prepare_trees),
    TV_PREDICTOR_KERNEL("TreeEnsembleClassifier", tree_state, prepare_trees),
    TV_PREDICTOR_KERNEL("TreeEnsembleRegressor", tree_state, prepare_trees),
};

TV_DEFINE_KERNELS(trees, kernels);
