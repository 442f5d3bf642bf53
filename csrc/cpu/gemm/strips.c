#include "cpu/gemm/strips.h"

#include <string.h>

#include "cpu/gemm/chunks.h"

enum {
  STREAMED_ROWS = 3,    // with more, widening the weights once is cheaper than decoding them for each row
  MAX_WIDTH = 16,       // of any table's vectors
  STRIPS_AT_ONCE = 64,  // are finished together
  SHARED_STRIPS = 4,
  WORD_BITS = 32,
};

int64_t tv_block_matrix_bytes(const tv_block_matrix *matrix) {
  const int64_t width = tv_micro_get()->width;
  return tv_divide_up(matrix->columns, width) * tv_block_strip_bytes(&matrix->layout, width);
}

_Static_assert((int)MAX_WIDTH <= (int)TV_TILE_LINES, "a tile of levels holds a strip's columns");

// Where the block of a tile lies in the strips.
static int64_t block_offset(const tv_block_layout *layout, int64_t width, tv_tile_place place) {
  return place.line / width * tv_block_strip_bytes(layout, width) +
         place.row / layout->block * tv_block_bytes(layout) * width;
}

static inline void join_levels(tv_tile_row *tile, int64_t rows, int bits, int64_t width, char *target) {
  for (int64_t row = 0; row < rows; target += width * (int64_t)sizeof(uint32_t)) {
    uint32_t words[TV_TILE_LINES] = {0};
    for (int place = 0; place < WORD_BITS; place += bits, row++) {
      for (int lane = 0; lane < TV_TILE_LINES; lane++) {
        words[lane] |= (uint32_t)tile[row][lane] << place;
      }
    }
    memcpy(target, words, (size_t)width * sizeof(uint32_t));
  }
}

void tv_block_matrix_pack(const tv_block_matrix *matrix, const tv_blocks *blocks, char *strips) {
  const tv_block_layout *layout = &matrix->layout;
  const int64_t width = tv_micro_get()->width;
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  for (tv_tile_place place = {0}; tv_blocks_next_tile(blocks->encoding, matrix->columns, width, &place);) {
    char *target = strips + block_offset(layout, width, place);
    int8_t *zeros = (int8_t *)target + width * (int64_t)sizeof(float);
    const int64_t first = tv_line_block(blocks->encoding, place.line, place.row);
    const int64_t apart = tv_line_block(blocks->encoding, 1, 0);
    for (int64_t lane = 0; lane < place.lines; lane++) {
      ((float *)target)[lane] = tv_blocks_scale(blocks, first + lane * apart);
      zeros[lane] = (int8_t)(blocks->zeros[first + lane * apart] - (1 << (layout->bits - 1)));
    }
    memset(tile, 0, (size_t)layout->block * sizeof *tile);
    tv_blocks_read_tile(blocks, place, tile);
    join_levels(tile, layout->block, (int)layout->bits, width, (char *)zeros + width);
  }
}

void tv_block_matrix_unpack(const tv_block_matrix *matrix, const char *strips, const tv_blocks *blocks) {
  const tv_block_layout *layout = &matrix->layout;
  const int64_t width = tv_micro_get()->width;
  const int64_t per_word = WORD_BITS / layout->bits;
  tv_tile_row tile[TV_MAX_WEIGHT_BLOCK];
  for (tv_tile_place place = {0}; tv_blocks_next_tile(blocks->encoding, matrix->columns, width, &place);) {
    const char *source = strips + block_offset(layout, width, place);
    const int8_t *zeros = (const int8_t *)source + width * (int64_t)sizeof(float);
    for (int64_t lane = 0; lane < place.lines; lane++) {
      tv_blocks_set_grid(blocks, tv_line_block(blocks->encoding, place.line + lane, place.row),
                         ((const float *)source)[lane], (uint8_t)(zeros[lane] + (1 << (layout->bits - 1))));
    }
    for (int64_t row = 0; row < place.rows; row++) {
      const uint32_t *words = (const uint32_t *)(zeros + width) + row / per_word * width;
      const int64_t shift = row % per_word * layout->bits;
      for (int64_t lane = 0; lane < place.lines; lane++) {
        tile[row][lane] = (uint8_t)((words[lane] >> shift) & ((1U << layout->bits) - 1));
      }
    }
    tv_blocks_write_tile(blocks, place, tile);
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
  if (gemm->epilogue != NULL && !tv_epilogue_is_none(gemm->epilogue)) {
    job->micro->activation->epilogue(gemm->epilogue, y, 1, count, count);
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
