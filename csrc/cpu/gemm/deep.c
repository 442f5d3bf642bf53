// Products too deep for one chain of multiply-adds. A tile of results is summed over some steps of the depth
// at a time, from zero, and those sums are added more precisely. They start at fixed steps, so the results do
// not depend on how a product is cut into parts.
#include <string.h>

#include "base/memory.h"
#include "cpu/gemm/block.h"
#include "cpu/micro/sum.h"

enum {
  // Of a tile's sums. Their totals take twice that.
  TILE_BYTES = TV_GEMM_BLOCK_ROWS * TV_GEMM_MAX_COLUMNS * sizeof(float),
  BUNDLE = 16,    // the compiler makes vectors of a loop of this fixed length
  SUM_COST = 16,  // of one sum over some steps, in a pace's simple operations
};

_Static_assert(TILE_BYTES / sizeof(double) % BUNDLE == 0, "a tile's last bundle may be added whole");

typedef union tile {
  _Alignas(TV_ALIGNMENT) struct {
    float sums[TILE_BYTES / sizeof(float)];
    double totals[TILE_BYTES / sizeof(float)];
  } floats;
  struct {
    double sums[TILE_BYTES / sizeof(double)];
    tv_sum totals[TILE_BYTES / sizeof(double)];
  } doubles;
  struct {
    uint64_t sums[TILE_BYTES / sizeof(double)];
    uint64_t totals[TILE_BYTES / sizeof(double)];
  } integers;
} tile;

static void add_to_totals(tile *work, tv_dtype dtype, int64_t count) {
  for (int64_t first = 0; dtype == TV_FLOAT32 && first < count; first += BUNDLE) {
    for (int64_t i = 0; i < BUNDLE; i++) {
      work->floats.totals[first + i] += work->floats.sums[first + i];
    }
  }
  for (int64_t i = 0; dtype == TV_FLOAT64 && i < count; i++) {
    tv_sum_add(&work->doubles.totals[i], work->doubles.sums[i]);
  }
  for (int64_t i = 0; dtype == TV_INT64 && i < count; i++) {
    work->integers.totals[i] += work->integers.sums[i];
  }
}

static void round_totals(tile *work, tv_dtype dtype, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    if (dtype == TV_FLOAT32) {
      work->floats.sums[i] = (float)work->floats.totals[i];
    } else if (dtype == TV_FLOAT64) {
      work->doubles.sums[i] = tv_sum_value(work->doubles.totals[i]);
    } else {
      work->integers.sums[i] = work->integers.totals[i];
    }
  }
}

// The steps that are summed together are some whole segments, or a piece of a long one.
static int64_t end_of_steps(const tv_gemm *gemm, int64_t step) {
  const int64_t length = gemm->segments != NULL ? gemm->depth / gemm->segment_count : gemm->depth;
  return length <= TV_GEMM_DEEP_STEPS ? tv_min(step + TV_GEMM_DEEP_STEPS / length * length, gemm->depth)
                                      : tv_min(step + TV_GEMM_DEEP_STEPS, (step / length + 1) * length);
}

static void run_tile(const tv_gemm *gemm, tv_span rows, tv_span columns, tv_pace *pace) {
  const tv_dtype dtype = gemm->kernel->sums;
  const tv_gemm_block results = tv_gemm_cut_block(gemm, rows, columns);
  const int64_t count = tv_round_up(results.rows * tv_span_length(columns), BUNDLE);
  tile work;
  memset(&work, 0, (size_t)(count * tv_real_size(dtype)));
  memset((char *)&work + TILE_BYTES, 0, (size_t)(2 * count * tv_real_size(dtype)));
  tv_gemm_block block = {.rows = results.rows,
                         .columns = columns,
                         .max_depth = gemm->depth,
                         .c = {dtype, &work, {tv_span_length(columns), NULL}},
                         .bias = gemm->bias};
  for (; block.steps.end < gemm->depth; block.bias = NULL) {
    if (tv_pace_stops(pace, count * SUM_COST + results.rows * TV_GEMM_DEEP_STEPS)) {
      return;
    }
    block.steps = (tv_span){block.steps.end, end_of_steps(gemm, block.steps.end)};
    const tv_gemm_view b = tv_gemm_take_b(gemm, block.steps, columns);
    block.a = tv_gemm_take_a(gemm, rows, block.steps);
    block.a_first_step = tv_gemm_packs_a(gemm) ? block.steps.first : 0;
    block.b = &b;
    block.next_b =
        block.steps.end < b.steps.end ? tv_gemm_locate(gemm, &b, columns.first, block.steps.end) : b.data;
    tv_gemm_multiply(gemm, &block);
    add_to_totals(&work, dtype, count);
  }
  round_totals(&work, dtype, count);
  tv_gemm_deliver(&results, dtype, &work);
}

void tv_gemm_run_deep(const tv_gemm *gemm, tv_span rows, tv_span columns) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t capacity = TILE_BYTES / tv_real_size(kernel->sums);
  const int64_t height =
      tv_min(tv_min(capacity / kernel->widest_panel, TV_GEMM_BLOCK_ROWS), tv_span_length(rows));
  // As wide as the rows leave room for. A tile ends where a panel does.
  const int64_t widest = tv_min(capacity / height, TV_GEMM_DEEP_COLUMNS);
  tv_pace pace = {.team = gemm->team};
  for (int64_t column = columns.first, end = 0; column < columns.end; column = end) {
    end = column + widest < columns.end ? tv_gemm_panel_around(kernel, gemm->columns, column + widest).first
                                        : columns.end;
    for (int64_t first = rows.first; first < rows.end && !tv_pace_stops(&pace, 0); first += height) {
      run_tile(gemm, (tv_span){first, tv_min(first + height, rows.end)}, (tv_span){column, end}, &pace);
    }
  }
}
