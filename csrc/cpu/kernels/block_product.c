#include "cpu/kernels/block_product.h"

#include <string.h>

#include "cpu/kernels/chunks.h"

enum {
  STREAMED_ROWS = 3,    // with more, widening the weights once is cheaper than decoding them for each row
  MAX_WIDTH = 16,       // of any table's vectors
  STRIPS_AT_ONCE = 64,  // are finished together
  SHARED_STRIPS = 4,
};

int64_t tv_block_matrix_bytes(const tv_block_matrix *matrix) {
  const int64_t width = tv_micro_get()->width;
  return tv_divide_up(matrix->columns, width) * tv_block_strip_bytes(&matrix->layout, width);
}

void tv_block_matrix_quantize(const tv_block_matrix *matrix, tv_matrix source, char *strips) {
  const tv_micro *micro = tv_micro_get();
  const tv_block_layout *layout = &matrix->layout;
  const int64_t strip_bytes = tv_block_strip_bytes(layout, micro->width);
  float weights[TV_MAX_WEIGHT_BLOCK * MAX_WIDTH];
  for (int64_t block = 0; block < tv_block_count(layout); block++) {
    const int64_t first = block * layout->block;
    const int64_t rows = tv_min(layout->block, layout->depth - first);
    char *target = strips + block * tv_block_bytes(layout) * micro->width;
    memset(weights, 0, sizeof weights);
    for (int64_t column = 0; column < matrix->columns; column += micro->width, target += strip_bytes) {
      micro->gemm->pack(source.data + first * source.row_stride + column * source.column_stride,
                        source.row_stride, source.column_stride, rows,
                        tv_min(micro->width, matrix->columns - column), weights, micro->width);
      micro->blocks->quantize(layout, weights, target);
    }
  }
}

static int64_t prepared_count(const tv_block_layout *layout) {
  return tv_block_count(layout) * (layout->block + 1);
}

void tv_block_product_resize(tv_resize *resize, const tv_block_matrix *matrix, int64_t rows) {
  const bool streams = rows <= STREAMED_ROWS;
  resize->worker_scratch_bytes = streams ? (size_t)(rows * prepared_count(&matrix->layout)) * sizeof(float)
                                         : tv_chunk_bytes(matrix->layout.depth, matrix->columns);
  if (matrix->layout.bits == 4) {
    resize->algorithm = streams ? "int4 weights, streamed" : "int4 weights, widened";
  } else {
    resize->algorithm = streams ? "int8 weights, streamed" : "int8 weights, widened";
  }
}

typedef struct block_job {
  const tv_call *call;
  const tv_micro *micro;
  const tv_block_matrix *matrix;
  const tv_gemm *gemm;
  int64_t strip_bytes;
  tv_gemm_split split;
} block_job;

static void finish_row(const block_job *job, int64_t row, tv_span columns, const float *sums) {
  const tv_gemm *gemm = job->gemm;
  const int64_t count = columns.end - columns.first;
  float *y = gemm->c + row * gemm->c_rows.stride + columns.first;
  const float *residual =
      gemm->residual != NULL ? gemm->residual + row * gemm->residual_rows.stride + columns.first : NULL;
  job->micro->blocks->deliver(sums, gemm->bias != NULL ? gemm->bias + columns.first : NULL, residual, y,
                              count);
  if (gemm->finish != NULL && !tv_finish_is_none(gemm->finish)) {
    job->micro->activation->finish(gemm->finish, y, 1, count, count);
  }
}

static void stream_part(void *context, int64_t part, int worker) {
  const block_job *job = context;
  const tv_block_layout *layout = &job->matrix->layout;
  const tv_gemm *gemm = job->gemm;
  const int64_t width = job->micro->width;
  const int64_t row_floats = prepared_count(layout);
  float *prepared = tv_call_worker_scratch(job->call, worker);
  for (int64_t row = 0; row < gemm->rows; row++) {
    job->micro->blocks->prepare(layout, gemm->a + row * gemm->a_rows.stride, prepared + row * row_floats);
  }
  const tv_span all = tv_span_part(gemm->columns, width, job->split.panel_parts, part);
  // Further rows find the strips in the cache, if those are few.
  const int64_t step = (gemm->rows > 1 ? SHARED_STRIPS : STRIPS_AT_ONCE) * width;
  for (int64_t first = all.first; first < all.end; first += step) {
    const tv_span columns = {first, tv_min(first + step, all.end)};
    for (int64_t row = 0; row < gemm->rows; row++) {
      float sums[STRIPS_AT_ONCE * MAX_WIDTH];
      job->micro->blocks->multiply(layout, prepared + row * row_floats,
                                   job->matrix->strips + first / width * job->strip_bytes,
                                   tv_divide_up(columns.end - first, width), sums);
      finish_row(job, row, columns, sums);
    }
  }
}

static void widen_chunk(const void *context, tv_span columns, float *packed) {
  const block_job *job = context;
  const int64_t width = job->micro->width;
  const int64_t count = columns.end - columns.first;
  const char *strip = job->matrix->strips + columns.first / width * job->strip_bytes;
  for (int64_t index = 0; index < tv_gemm_panel_count(job->micro, count); index++) {
    const tv_span panel = tv_gemm_panel_columns(job->micro, count, index);
    const int64_t stride = tv_round_up(panel.end - panel.first, width);
    for (int64_t offset = 0; offset < stride; offset += width, strip += job->strip_bytes) {
      job->micro->blocks->widen(&job->matrix->layout, strip, packed + panel.first * job->gemm->depth + offset,
                                stride);
    }
  }
}

static void widen_part(void *context, int64_t part, int worker) {
  const block_job *job = context;
  tv_chunks_multiply(job->gemm, tv_gemm_split_part(job->micro, job->gemm, job->split, part), widen_chunk, job,
                     tv_call_worker_scratch(job->call, worker));
}

void tv_block_product_run(const tv_call *call, const tv_block_matrix *matrix, const tv_gemm *gemm) {
  const tv_micro *micro = tv_micro_get();
  block_job job = {call, micro, matrix, gemm, tv_block_strip_bytes(&matrix->layout, micro->width), {1, 1}};
  const int threads = tv_team_size(call->team);
  if (gemm->rows <= STREAMED_ROWS) {
    job.split.panel_parts =
        tv_gemm_share_count(gemm->rows, (double)gemm->depth * (double)gemm->columns, threads);
    tv_parallel_for(call->team, job.split.panel_parts, stream_part, &job);
    return;
  }
  job.split = tv_gemm_split_choose(job.micro, gemm->rows, gemm->columns, gemm->depth, threads);
  tv_parallel_for(call->team, job.split.row_parts * job.split.panel_parts, widen_part, &job);
}
