// Chooses a product's kernel, and the sizes of its blocks.
#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/gemm/block.h"
#include "cpu/gemm/rounded.h"

enum {
  // Shares of the second-level cache.
  PANELS_PER_CACHE = 8,       // the current panel and the next take a quarter
  BLOCKS_PER_CACHE = 3,       // a block of A takes a third; the rest is for C, and for imperfect replacement
  CHUNKS_PER_CACHE = 4,       // a chunk of B leaves the rest to A
  INT8_BLOCKS_PER_CACHE = 6,  // its results may take four times as much
  MIN_BLOCK_ROWS = 24,
  MIN_CHUNK_BYTES = 256,  // of each row of B, which may come from main memory
  // A widened block takes at most this share of its operand's own memory, or what so many tiles of it would.
  WIDENED_PER_OPERAND = 4,
  LEAST_WIDENED_TILES = 24,
  TINY_MULTIPLIES = 64,  // fewer take less time than setting up a tile
  MOST_DOT_ROWS = 2,
};

// To decode a vector of strips into a panel, and to load it again under a tile that is too low.
static const double DECODING_CYCLES = 3.5;

bool tv_gemm_reads_in_place(const tv_gemm *gemm) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const tv_gemm_matrix *b = &gemm->b;
  if (b->layout == TV_GEMM_STRIPS) {
    return kernel->layout == TV_GEMM_STRIPS;
  }
  // Under so few rows, packing would cost as much as multiplying.
  const bool suits_panels = gemm->rows <= tv_gemm_row_unit(kernel) && kernel->step == 1 &&
                            b->column_stride == 1 && gemm->columns % kernel->lanes == 0;
  return b->dtype == kernel->b && (kernel->layout == TV_GEMM_STRIDED || suits_panels);
}

// The bytes of A in each step.
static int64_t step_bytes(const tv_gemm_kernel *kernel) {
  return kernel->step * tv_real_size(kernel->a);
}

int64_t tv_gemm_chunk_columns(const tv_gemm *gemm) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t size = tv_real_size(kernel->b);
  const int64_t unit = tv_round_up(MIN_CHUNK_BYTES / size, kernel->panel_width);
  const int64_t fitting = (int64_t)tv_cpu_get()->l2_bytes / CHUNKS_PER_CACHE / size / tv_max(gemm->depth, 1);
  const bool widens = gemm->b.layout == TV_GEMM_STRIDED && gemm->b.dtype != kernel->b;
  const int64_t most =
      widens ? gemm->columns * tv_real_size(gemm->b.dtype) / size / WIDENED_PER_OPERAND : fitting;
  return tv_max(tv_min(fitting, most) / unit, 1) * unit;
}

int64_t tv_gemm_pass_depth(const tv_gemm *gemm) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  if (kernel->layout != TV_GEMM_PANELS || gemm->split_k > 1) {
    return gemm->depth;
  }
  const int64_t row_bytes = kernel->panel_width * step_bytes(kernel);
  return tv_max((int64_t)tv_cpu_get()->l2_bytes / PANELS_PER_CACHE / row_bytes, 1) * kernel->step;
}

static int64_t cached_rows(const tv_gemm *gemm) {
  const int64_t depth = tv_max(tv_min(gemm->depth, tv_gemm_pass_depth(gemm)), 1);
  const int64_t fitting =
      (int64_t)tv_cpu_get()->l2_bytes / BLOCKS_PER_CACHE / tv_real_size(gemm->kernel->a) / depth;
  return tv_clamp(fitting, MIN_BLOCK_ROWS, TV_GEMM_BLOCK_ROWS);
}

// The most rows of A that are packed at a time.
static int64_t packed_rows(const tv_gemm *gemm) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t unit = tv_gemm_row_unit(kernel);
  const int64_t own_rows =
      tv_max(gemm->rows / WIDENED_PER_OPERAND, (int64_t)LEAST_WIDENED_TILES * kernel->tile_rows);
  const int64_t most = own_rows * tv_real_size(gemm->a.dtype) / tv_real_size(kernel->a);
  return tv_max(tv_min(cached_rows(gemm) * 3 / 2, most) / unit, 1) * unit;
}

// Each block works out all columns' terms again, so they are as high as the cache allows. The windows of a
// convolution overlap, and its caller has already cut them into bands that fit.
static int64_t int8_rows(const tv_gemm *gemm) {
  const int64_t fitting = gemm->segments != NULL ? TV_GEMM_MAX_INT8_ROWS
                                                 : (int64_t)tv_cpu_get()->l2_bytes / INT8_BLOCKS_PER_CACHE /
                                                       tv_max(gemm->depth, 1);
  const int64_t unit = tv_gemm_row_unit(gemm->kernel);
  return tv_max(tv_clamp(fitting, MIN_BLOCK_ROWS, TV_GEMM_MAX_INT8_ROWS) / unit, 1) * unit;
}

int64_t tv_gemm_block_count(const tv_gemm *gemm, int64_t rows) {
  if (rows <= tv_gemm_row_unit(gemm->kernel)) {
    return 1;
  }
  if (gemm->quantization != NULL) {
    return tv_divide_up(rows, int8_rows(gemm));
  }
  if (tv_gemm_packs_a(gemm)) {
    return tv_divide_up(rows, packed_rows(gemm));
  }
  // Under split-K all of B is one small panel, so only a buffer of sums limits a block.
  if (gemm->split_k > 1) {
    const bool is_buffered = gemm->c.dtype != TV_FLOAT32 || tv_is_narrow(gemm->residual.dtype);
    return is_buffered ? tv_divide_up(rows, TV_GEMM_BLOCK_ROWS) : 1;
  }
  const int64_t block_rows = cached_rows(gemm);
  return tv_max((rows + block_rows / 2) / block_rows, 1);
}

static int64_t packed_depth(const tv_gemm *gemm) {
  return tv_gemm_is_deep(gemm) ? TV_GEMM_DEEP_STEPS : gemm->depth;
}

int64_t tv_gemm_b_room(const tv_gemm *gemm) {
  if (!tv_gemm_packs_b(gemm)) {
    return 0;
  }
  const int64_t columns = tv_gemm_is_deep(gemm) ? TV_GEMM_DEEP_COLUMNS : tv_gemm_chunk_columns(gemm);
  return tv_round_up(tv_gemm_packed_bytes(gemm->kernel, packed_depth(gemm), tv_min(columns, gemm->columns)),
                     TV_ALIGNMENT);
}

int64_t tv_gemm_packed_a_stride(const tv_gemm *gemm, int64_t depth) {
  return gemm->kernel->pack_a != NULL ? tv_block_prepared_count(&gemm->b.blocks)
                                      : tv_round_up(depth, gemm->kernel->step);
}

int64_t tv_gemm_a_room(const tv_gemm *gemm) {
  if (!tv_gemm_packs_a(gemm)) {
    return 0;
  }
  const int64_t most_rows = gemm->quantization != NULL ? int8_rows(gemm)
                            : tv_gemm_is_deep(gemm)    ? TV_GEMM_BLOCK_ROWS
                                                       : packed_rows(gemm);
  const int64_t rows = tv_min(gemm->rows, most_rows) + (gemm->kernel->pack_a != NULL);
  return tv_round_up(rows * tv_gemm_packed_a_stride(gemm, packed_depth(gemm)) * tv_real_size(gemm->kernel->a),
                     TV_ALIGNMENT);
}

// A few rows multiply the codes as they stream by. For more, it is cheaper to decode them once.
static const tv_gemm_kernel *choose_for_strips(const tv_gemm *gemm) {
  if (gemm->a.dtype == TV_INT8) {
    return tv_gemm_find_rounded(&gemm->b.blocks);
  }
  const tv_gemm_kernel *streaming =
      tv_gemm_find(TV_FLOAT32, gemm->b.blocks.bits == 4 ? TV_INT4 : TV_INT8, TV_GEMM_STRIPS);
  const tv_gemm_kernel *decoding = tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS);
  const double rows = (double)gemm->rows;
  return rows / streaming->rate < rows / decoding->rate + DECODING_CYCLES / decoding->lanes ? streaming
                                                                                            : decoding;
}

// Where B is packed on every run, a narrow form would save nothing.
static const tv_gemm_kernel *choose_for_strided(const tv_gemm *gemm) {
  if (gemm->quantization != NULL) {
    return tv_gemm_find_int8();
  }
  const tv_dtype wide = tv_gemm_sum_dtype(gemm->c.dtype);
  const double multiplies = (double)gemm->rows * (double)gemm->columns * (double)tv_max(gemm->depth, 1);
  // Columns of 64 bits would be packed an element at a time, which takes longer than a few dot products.
  const bool has_dense_columns = wide != TV_FLOAT32 && gemm->b.dtype == wide && gemm->b.row_stride == 1 &&
                                 gemm->depth >= TV_GEMM_LEAST_DOT_DEPTH;
  if (multiplies <= TINY_MULTIPLIES || (has_dense_columns && gemm->rows <= MOST_DOT_ROWS)) {
    return tv_gemm_find(wide, wide, TV_GEMM_STRIDED);
  }
  tv_gemm trial = *gemm;
  trial.kernel = tv_gemm_choose(wide, gemm->b.dtype, gemm->depth, gemm->columns);
  return tv_gemm_reads_in_place(&trial) ? trial.kernel
                                        : tv_gemm_choose(wide, wide, gemm->depth, gemm->columns);
}

size_t tv_gemm_plan(tv_gemm *gemm) {
  if (gemm->b.layout != TV_GEMM_PANELS) {
    gemm->kernel = gemm->b.layout == TV_GEMM_STRIPS ? choose_for_strips(gemm) : choose_for_strided(gemm);
  }
  return (size_t)(tv_gemm_b_room(gemm) + tv_gemm_a_room(gemm));
}

void tv_gemm_plan_step(tv_resize *resize, tv_gemm *gemm) {
  const size_t bytes = tv_gemm_plan(gemm);
  resize->worker_scratch_bytes = bytes > resize->worker_scratch_bytes ? bytes : resize->worker_scratch_bytes;
  if (gemm->b.layout == TV_GEMM_STRIPS && tv_gemm_packs_b(gemm)) {
    resize->algorithm = gemm->b.blocks.bits == 4 ? "int4 weights, widened" : "int8 weights, widened";
  } else if (gemm->b.layout != TV_GEMM_STRIDED || gemm->quantization != NULL) {
    resize->algorithm = gemm->kernel->name;
  }
}
