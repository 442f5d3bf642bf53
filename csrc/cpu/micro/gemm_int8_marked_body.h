// The part of gemm_int8_body.h that goes through the depth by its marks, as gemm_int8.h describes. It needs:
//
//   int8_add_paired(sums, a, first, second)    two steps of A, and their weights: loaded, and in memory
//   int8_magnitudes(b), int8_flips(b)          a large step's weights, taken apart
//   int8_add_large(sums, a, magnitudes, flips)
#pragma once

// Where a run of steps starts.
typedef struct int8_run {
  const uint8_t *a[INT8_TALL_ROWS];
  const int8_t *b;
  int64_t b_stride;
} int8_run;

TV_INLINE void int8_paired_steps(int8_shape shape, const int8_run *run, int64_t first, int64_t second,
                                 tv_words *sums) {
  tv_words weights[INT8_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < shape.vectors; v++) {
    weights[v] = tv_words_load(run->b + first * run->b_stride + v * sizeof(tv_words));
  }
  const int8_t *others = run->b + second * run->b_stride;
  TV_OPAQUE(others);
  TV_UNROLL
  for (int row = 0; row < shape.rows; row++, sums += shape.vectors) {
    const tv_words spread[] = {int8_load_a(shape, run->a[row] + first * INT8_STEP * shape.split),
                               int8_load_a(shape, run->a[row] + second * INT8_STEP * shape.split)};
    TV_UNROLL
    for (int v = 0; v < shape.vectors; v++) {
      sums[v] = int8_add_paired(sums[v], spread, weights[v], others + v * sizeof(tv_words));
    }
  }
}

TV_INLINE void int8_large_step(int8_shape shape, const int8_run *run, int64_t step, tv_words *sums) {
  tv_words magnitudes[INT8_TILE_VECTORS];
  tv_words flips[INT8_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < shape.vectors; v++) {
    const tv_words weights = tv_words_load(run->b + step * run->b_stride + v * sizeof(tv_words));
    magnitudes[v] = int8_magnitudes(weights);
    flips[v] = int8_flips(weights);
  }
  TV_UNROLL
  for (int row = 0; row < shape.rows; row++, sums += shape.vectors) {
    const tv_words spread = int8_load_a(shape, run->a[row] + step * INT8_STEP * shape.split);
    TV_UNROLL
    for (int v = 0; v < shape.vectors; v++) {
      sums[v] = int8_add_large(sums[v], spread, magnitudes[v], flips[v]);
    }
  }
}

// Adds the whole depth to the sums. Returns how far it has prefetched.
TV_INLINE uintptr_t int8_depth(int8_shape shape, const tv_gemm_call *call, const uint8_t *const *a,
                               uintptr_t ahead, uintptr_t ahead_step, tv_words *sums) {
  const int64_t step_bytes = (int64_t)INT8_STEP * shape.split;
  const int64_t steps = (int64_t)((uint64_t)call->segment_length / (uint64_t)step_bytes);
  const uint8_t *mark = call->marks;
  int8_run run = {.b = call->b, .b_stride = call->b_stride * step_bytes};
  TV_UNROLL
  for (int i = 0; i < shape.rows * shape.vectors; i++) {
    sums[i] += tv_words_load(run.b - run.b_stride + i % shape.vectors * sizeof(tv_words));
  }
  int64_t segment = 0;
  int64_t first = 0;
  do {
    const int64_t count = tv_min(steps - first, TV_INT8_RUN_STEPS);
    const uint8_t *end = mark + count;
    TV_UNROLL
    for (int row = 0; row < shape.rows; row++) {
      run.a[row] = a[row] + call->segments[segment] + first * step_bytes;
      TV_OPAQUE(run.a[row]);
    }
    for (; mark < end && *mark < TV_INT8_SMALL; mark += 2, ahead += 2 * ahead_step) {
      tv_prefetch(ahead);
      tv_prefetch(ahead + ahead_step);
      int8_paired_steps(shape, &run, mark[0], mark[1], sums);
    }
    for (; mark < end && *mark < TV_INT8_LARGE; mark++, ahead += ahead_step) {
      const int64_t step = (int64_t)*mark - TV_INT8_SMALL;
      tv_prefetch(ahead);
      int8_step(shape, run.a, step * step_bytes, run.b + step * run.b_stride, sums);
    }
    for (; mark < end; mark++, ahead += ahead_step) {
      tv_prefetch(ahead);
      TV_OPAQUE(ahead);
      int8_large_step(shape, &run, (int64_t)*mark - TV_INT8_LARGE, sums);
    }
    run.b += count * run.b_stride;
    first = first + count < steps ? first + count : 0;
    segment += first == 0;
  } while (segment < call->segment_count);
  return ahead;
}
