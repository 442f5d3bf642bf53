// Tiled attention, in floats and in integers, against the definition in float64.
#include "../micro_check.h"
#include "base/checked.h"
#include "base/memory.h"
#include "cpu/attention/attend.h"

enum { HEADS = 2 };

typedef enum masking { UNMASKED, CAUSAL, CAUSAL_TENSOR, PADDED, MASKING_COUNT } masking;

typedef struct problem {
  int64_t queries;
  int64_t keys;
  int64_t depth;
  int64_t value_depth;
  masking masking;
  float spread;  // of the scores, roughly
} problem;

static tv_tensor random_tensor(int64_t heads, int64_t rows, int64_t columns) {
  tv_tensor tensor;
  CHECK(tv_tensor_init(&tensor, TV_FLOAT32, 3, (int64_t[]){heads, rows, columns}) == TV_OK);
  tensor.data = random_floats(heads * rows * columns);
  return tensor;
}

static void fill_mask(const problem *p, float *mask) {
  for (int64_t at = 0; at < p->queries * p->keys; at++) {
    const int64_t key = at % p->keys;
    const bool is_hidden =
        p->masking == PADDED ? key < p->keys / 5 || key > p->keys * 2 / 3 : key > at / p->keys;
    mask[at] = is_hidden ? -10000 : 0;
  }
}

// Leaves the scratch memory as tight as the kernel asks for, and full of NaN. Returns the algorithm.
static const char *run(const tv_attention *attention) {
  tv_resize resize = {0};
  (void)tv_attend_resize(&resize, attention);
  const size_t bytes = (size_t)tv_round_up((int64_t)resize.worker_scratch_bytes, TV_ALIGNMENT);
  const tv_call call = {.scratch = malloc(resize.scratch_bytes),
                        .worker_scratch = aligned_alloc(TV_ALIGNMENT, bytes),
                        .worker_scratch_stride = bytes};
  memset(call.worker_scratch, 0xFF, bytes);
  tv_attend(&call, attention);
  free(call.scratch);
  free(call.worker_scratch);
  CHECK(resize.not_int8 == NULL);
  return resize.algorithm;
}

static double distance(const float *actual, const double *expected, int64_t count) {
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < count; i++) {
    errors += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    squares += expected[i] * expected[i];
  }
  return sqrt(errors / squares);
}

static double *by_definition(const problem *p, const tv_attention *attention) {
  const float *queries = attention->query->data;
  const float *keys = attention->key->data;
  const float *values = attention->value->data;
  const float *mask = attention->masks[0].tensor->data;
  double *results = calloc((size_t)(HEADS * p->queries * p->value_depth), sizeof(double));
  for (int64_t row = 0; row < HEADS * p->queries; row++) {
    double *result = results + row * p->value_depth;
    double total = 0;
    for (int64_t key = 0; key < p->keys; key++) {
      double score = p->masking == UNMASKED ? 0 : mask[row % p->queries * p->keys + key];
      for (int64_t i = 0; i < p->depth; i++) {
        score += attention->options.scale * queries[row * p->depth + i] * keys[key * p->depth + i];
      }
      const double weight = exp(score);
      total += weight;
      for (int64_t i = 0; i < p->value_depth; i++) {
        result[i] += weight * values[key * p->value_depth + i];
      }
    }
    for (int64_t i = 0; i < p->value_depth; i++) {
      result[i] /= total;
    }
  }
  return results;
}

// Both heads of queries share one of keys and values.
static void check_problem(problem p) {
  check_context("%d queries, %d keys, depths %d and %d, masking %d, spread %g", (int)p.queries, (int)p.keys,
                (int)p.depth, (int)p.value_depth, p.masking, p.spread);
  const tv_tensor tensors[] = {random_tensor(HEADS, p.queries, p.depth), random_tensor(1, p.keys, p.depth),
                               random_tensor(1, p.keys, p.value_depth),
                               random_tensor(HEADS, p.queries, p.value_depth),
                               random_tensor(1, p.queries, p.keys)};
  fill_mask(&p, tensors[4].data);
  tv_attention attention = {
      .query = &tensors[0],
      .key = &tensors[1],
      .value = &tensors[2],
      .output = &tensors[3],
      .options = {3 * p.spread / sqrt((double)p.depth), 0, TV_NO_WINDOW,
                  p.masking == CAUSAL ? 0 : TV_NO_WINDOW},
      .mask_count = p.masking == CAUSAL_TENSOR || p.masking == PADDED,
      .masks = {{&tensors[4], TV_MASK_ADD, 0}},
      .extent = {0, p.keys},
  };
  double *expected = by_definition(&p, &attention);
  const int64_t count = tv_tensor_count(attention.output);
  CHECK_TEXT(run(&attention), "tiled attention");
  CHECK_NEAR(distance(attention.output->data, expected, count), 0, 1e-5);
  attention.may_round = tv_attention_has_integers();
  CHECK(attention.may_round == tv_cpu_has(TV_CPU_AVX2));
  const char *algorithm = run(&attention);
  // Without bytes, the coarse exponentials make most of the error.
  const double tolerance = strstr(algorithm, "int8") ? 0.015 : strstr(algorithm, "int16") ? 0.002 : 1e-5;
  CHECK_NEAR(distance(attention.output->data, expected, count), 0, tolerance);
  free(expected);
  for (size_t index = 0; index < TV_COUNT_OF(tensors); index++) {
    free(tensors[index].data);
  }
}

static void test_lengths_around_panels_and_blocks(void) {
  static const int64_t lengths[][2] = {{6, 1}, {6, 6}, {17, 17}, {33, 128}, {49, 49}, {20, 270}, {137, 137}};
  for (size_t index = 0; index < TV_COUNT_OF(lengths); index++) {
    for (masking kind = UNMASKED; kind < MASKING_COUNT; kind++) {
      check_problem((problem){lengths[index][0], lengths[index][1], 32, 32, kind, 1});
    }
  }
}

// Scores of a low spread are computed from bytes, which would be too coarse for the others.
static void test_depths_with_small_and_large_scores(void) {
  static const int64_t depths[][2] = {{1, 9}, {3, 1}, {16, 17}, {33, 8}, {64, 64}, {70, 35}};
  for (size_t index = 0; index < TV_COUNT_OF(depths); index++) {
    check_problem((problem){21, 21, depths[index][0], depths[index][1], UNMASKED, 1});
    check_problem((problem){21, 21, depths[index][0], depths[index][1], UNMASKED, 30});
  }
}

static void run_tests(void) {
  RUN(test_lengths_around_panels_and_blocks);
  RUN(test_depths_with_small_and_large_scores);
}

int main(void) {
  return check_every_table(run_tests);
}
