#include "cpu/gemm/rounded.h"

#include "cpu/common/convert.h"
#include "tensor/encoding.h"

enum {
  // A block of up to so many elements has a narrow enough range without a zero point of its own, and would
  // spend too much of its time and memory on one.
  MOST_SYMMETRIC = 64,
  WIDENED_COUNT = 16 * TV_MAX_WEIGHT_BLOCK,
  ELEMENTS_PER_OPERATION = 2,
};

tv_block_layout tv_gemm_layout_for_rounded(tv_block_layout layout) {
  layout.sums = layout.float_zeros = layout.block > MOST_SYMMETRIC || layout.float_zeros;
  return layout;
}

const tv_gemm_kernel *tv_gemm_find_rounded(const tv_block_layout *layout) {
  return tv_gemm_find(TV_INT8, layout->bits == 4 ? TV_INT4 : TV_INT8, TV_GEMM_STRIPS);
}

bool tv_gemm_rounding_pays(void) {
  return tv_gemm_find(TV_INT8, TV_INT8, TV_GEMM_STRIPS)->rate >
         tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS)->rate;
}

typedef struct rounding_job {
  const tv_block_layout *layout;
  tv_rows source;
  int8_t *target;
} rounding_job;

// A piece of a row at a time.
static void widen_and_round(const tv_gemm_kernel *kernel, tv_rows source, tv_rounding all) {
  float widened[WIDENED_COUNT];
  const int64_t most = WIDENED_COUNT / all.layout->block * all.layout->block;
  for (int64_t row = 0; row < all.rows; row++) {
    for (int64_t first = 0; first < all.end_column; first += most) {
      const int64_t end = tv_min(first + most, all.end_column);
      tv_cpu_convert(end - first, source.dtype, tv_rows_from(source, row, first).data, TV_FLOAT32, widened);
      kernel->round_a(&(tv_rounding){all.layout, 1, first, end, widened, 0,
                                     all.y + row * tv_rounded_row_bytes(all.layout)});
    }
  }
}

static void round_rows(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const rounding_job *job = context;
  const tv_gemm_kernel *kernel = tv_gemm_find_rounded(job->layout);
  const tv_rows source = tv_rows_from(job->source, begin, 0);
  const tv_rounding rounding = {.layout = job->layout,
                                .rows = end - begin,
                                .end_column = job->layout->depth,
                                .x = source.data,
                                .x_stride = source.map.stride,
                                .y = job->target + begin * tv_rounded_row_bytes(job->layout)};
  if (source.dtype == TV_FLOAT32) {
    kernel->round_a(&rounding);
  } else {
    widen_and_round(kernel, source, rounding);
  }
}

void tv_gemm_round(const tv_block_layout *layout, tv_rows source, int64_t rows, void *target, tv_team *team) {
  rounding_job job = {layout, source, target};
  tv_parallel_range(team, rows, layout->depth / ELEMENTS_PER_OPERATION + 1, round_rows, &job);
}

typedef struct band_job {
  const tv_gemm *gemm;
  tv_rows source;
  int64_t bands;
} band_job;

static void run_band(void *context, int64_t band, int worker) {
  const band_job *job = context;
  const tv_gemm *gemm = job->gemm;
  const tv_span rows = tv_span_part(gemm->rows, gemm->kernel->tile_rows, job->bands, band);
  round_rows(&(rounding_job){&gemm->b.blocks, job->source, (int8_t *)gemm->a.data}, rows.first, rows.end,
             worker);
  tv_gemm_run_part(gemm, rows, (tv_span){0, gemm->columns});
}

void tv_gemm_round_and_run(const tv_gemm *gemm, tv_rows source) {
  const int threads = tv_team_size(gemm->team);
  if (tv_gemm_keeps_rows(gemm->rows, threads)) {
    band_job job = {gemm, source, tv_gemm_band_count(gemm->rows, threads)};
    tv_parallel_for(gemm->team, job.bands, run_band, &job);
  } else {
    tv_gemm_round(&gemm->b.blocks, source, gemm->rows, (void *)gemm->a.data, gemm->team);
    tv_gemm_run(gemm, NULL);
  }
}
