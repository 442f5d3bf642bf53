// The product's microkernel for sums in float32. Each result is one chain of multiply-adds in the order of
// the depth, starting from its bias.
//
// A tile of results stays in registers for the whole depth. Each step loads one row of the panel, and
// broadcasts one value from each row of A. Six rows keep the row pointers in registers too, and the panel is
// as wide as the vector registers then allow. A panel may be one vector wider, under a tile of four rows, so
// that no product ends on a panel of a single vector, whose few sums could not hide the latency of a
// multiply-add. For that reason too, a product of only one vector takes a tile of eight rows.
#pragma once

#include <string.h>

#include "cpu/micro/activation_body.h"
#include "cpu/micro/gemm.h"
#include "cpu/micro/gemm_split_k_body.h"

enum {
  GEMM_ROWS = 6,
  GEMM_WIDE_ROWS = 4,
  GEMM_MAX_ROWS = 8,
  GEMM_VECTORS = TV_VEC_REGISTERS / 8,
  GEMM_WIDE_VECTORS = GEMM_VECTORS + 1,
  GEMM_TRIPLE = 3,
  GEMM_LINE_BYTES = 64,
  GEMM_STREAM_AHEAD_BYTES = 2048,  // enough lines in flight to cover the latency of memory
};

_Static_assert(GEMM_ROWS <= (int)TV_GEMM_MAX_TILE_ROWS &&
                   GEMM_WIDE_VECTORS * TV_VEC_WIDTH <= TV_GEMM_MAX_COLUMNS,
               "within the bounds of gemm.h");

// The kernels that this body serves differ only in what one step loads.
typedef enum gemm_format {
  GEMM_FLOAT32,
  GEMM_FLOAT16,   // B only, widened as it is read
  GEMM_BFLOAT16,  // likewise
  GEMM_PAIRS,     // each lane of A and of B has two bfloat16 of consecutive depth
} gemm_format;

TV_INLINE gemm_format gemm_format_of(const tv_gemm_kernel *kernel) {
  if (TV_LIKELY(kernel->b == TV_FLOAT32)) {
    return GEMM_FLOAT32;
  }
  return kernel->b == TV_FLOAT16 ? GEMM_FLOAT16 : kernel->step == 1 ? GEMM_BFLOAT16 : GEMM_PAIRS;
}

// Of a column of B, in one step.
TV_INLINE int64_t gemm_lane_bytes(gemm_format format) {
  return format == GEMM_FLOAT16 || format == GEMM_BFLOAT16 ? sizeof(uint16_t) : sizeof(float);
}

// Of an element of A.
TV_INLINE int64_t gemm_a_bytes(gemm_format format) {
  return format == GEMM_PAIRS ? sizeof(uint16_t) : sizeof(float);
}

TV_INLINE int64_t gemm_step_depth(gemm_format format) {
  return format == GEMM_PAIRS ? 2 : 1;
}

typedef tv_vec gemm_sums[GEMM_MAX_ROWS][GEMM_WIDE_VECTORS];

// What the tiles of one call share.
typedef struct gemm_state {
  const tv_gemm_call *call;
  uintptr_t prefetch;  // moves on with each step of depth, so that the tiles together cover the next panel
  uintptr_t prefetch_step;
  gemm_format format;
  int64_t b_step;  // in bytes
  bool triples;
  bool finishes;  // in registers
  activation_light light;
} gemm_state;

// Vector `v` of a row of `vectors` vectors, the last of which has `lanes` lanes.
TV_INLINE tv_vec gemm_load(const float *row, int64_t v, int vectors, int lanes) {
  return tv_vec_load_up_to(row + v * TV_VEC_WIDTH, v + 1 < vectors ? TV_VEC_WIDTH : lanes);
}

// Where a tile's rows start, for the price of one branch.
TV_INLINE void gemm_locate(tv_row_map map, int64_t row, int rows, int64_t *out_offsets) {
  if (map.offsets != NULL) {
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      out_offsets[r] = map.offsets[row + r];
    }
    return;
  }
  out_offsets[0] = row * map.stride;
  TV_UNROLL
  for (int r = 1; r < rows; r++) {
    out_offsets[r] = out_offsets[r - 1] + map.stride;
  }
}

TV_INLINE void gemm_start(const tv_gemm_call *call, gemm_sums sums, int64_t row, int rows, int vectors,
                          int lanes) {
  if (call->accumulate) {
    int64_t offsets[GEMM_MAX_ROWS];
    gemm_locate(call->c_rows, row, rows, offsets);
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      const float *c = (const float *)call->c + offsets[r];
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[r][v] = gemm_load(c, v, vectors, lanes);
      }
    }
    return;
  }
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    tv_vec bias = call->bias != NULL ? gemm_load(call->bias, v, vectors, lanes) : tv_vec_zero();
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      sums[r][v] = bias;
    }
  }
}

TV_INLINE tv_vec gemm_load_weights(const void *b, int64_t v, gemm_format format) {
  switch (format) {
    case GEMM_FLOAT16:
      return tv_vec_load_float16((const uint16_t *)b + v * TV_VEC_WIDTH);
    case GEMM_BFLOAT16:
      return tv_vec_load_bfloat16((const uint16_t *)b + v * TV_VEC_WIDTH);
    default:
      return tv_vec_load((const float *)b + v * TV_VEC_WIDTH);
  }
}

TV_INLINE void gemm_step(gemm_sums sums, const char *const *a, int64_t k, const void *b, int rows,
                         int vectors, gemm_format format) {
  tv_vec weights[GEMM_WIDE_VECTORS];
  TV_UNROLL
  for (int64_t v = 0; v < vectors; v++) {
    weights[v] = gemm_load_weights(b, v, format);
    weights[v] = rows > 1 ? tv_vec_keep(weights[v]) : weights[v];
  }
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    float lane;
    memcpy(&lane, a[r] + k * gemm_a_bytes(format), sizeof lane);
    const tv_vec value = tv_vec_broadcast(lane);
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      sums[r][v] = format == GEMM_PAIRS ? tv_vec_fma_bfloat16_pairs(value, weights[v], sums[r][v])
                                        : tv_vec_fma(value, weights[v], sums[r][v]);
    }
  }
}

TV_INLINE void gemm_sum_as(gemm_state *state, gemm_sums sums, const char *const *a, int rows, int vectors,
                           gemm_format format) {
  const tv_gemm_call *call = state->call;
  const char *b = call->b;
  uintptr_t prefetch = state->prefetch;
  for (int64_t segment = 0; segment < call->segment_count; segment++) {
    int64_t k = call->segments[segment];
    const int64_t end = k + call->segment_length;
    // Where a row of B is one cache line or less, the loop's own instructions count, and one prefetch serves
    // two rows.
    if (format == GEMM_FLOAT32 && rows > 3 && vectors * sizeof(tv_vec) <= GEMM_LINE_BYTES) {
      for (; k + 2 <= end; k += 2) {
        tv_prefetch(prefetch);
        prefetch += 2 * state->prefetch_step;
        gemm_step(sums, a, k, b, rows, vectors, format);
        gemm_step(sums, a, k + 1, b + state->b_step, rows, vectors, format);
        b += 2 * state->b_step;
      }
      if (k == end) {
        continue;
      }
    }
    do {
      tv_prefetch(prefetch);
      prefetch += state->prefetch_step;
      gemm_step(sums, a, k, b, rows, vectors, format);
      b += state->b_step;
      k += gemm_step_depth(format);
    } while (k != end);
  }
  state->prefetch = prefetch;
}

// The same for the lines of a 3x3 window over planes, which are too short to pay for a loop.
TV_INLINE void gemm_sum_triples(gemm_state *state, gemm_sums sums, const char *const *a, int rows,
                                int vectors) {
  const tv_gemm_call *call = state->call;
  const float *b = call->b;
  const int64_t *const end = call->segments + call->segment_count;
  for (const int64_t *segment = call->segments; segment != end; segment++) {
    TV_UNROLL
    for (int tap = 0; tap < GEMM_TRIPLE; tap++, b += (ptrdiff_t)vectors * TV_VEC_WIDTH) {
      gemm_step(sums, a, *segment + tap, b, rows, vectors, GEMM_FLOAT32);
    }
  }
}

// The formats differ only in this loop, and share the larger code around it.
TV_INLINE void gemm_sum(gemm_state *state, gemm_sums sums, int64_t row, int rows, int vectors) {
  const tv_gemm_call *call = state->call;
  int64_t offsets[GEMM_MAX_ROWS];
  gemm_locate(call->a_rows, row, rows, offsets);
  const int64_t a_bytes = TV_VEC_BFLOAT16_PAIRS ? gemm_a_bytes(state->format) : (int64_t)sizeof(float);
  const char *a[GEMM_MAX_ROWS];
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    a[r] = (const char *)call->a + offsets[r] * a_bytes;
  }
  if (rows >= GEMM_ROWS && vectors <= 2 && state->triples) {
    gemm_sum_triples(state, sums, a, rows, vectors);
  } else if (state->format == GEMM_FLOAT32) {
    gemm_sum_as(state, sums, a, rows, vectors, GEMM_FLOAT32);
  } else if (TV_VEC_BFLOAT16_PAIRS && state->format == GEMM_PAIRS) {
    gemm_sum_as(state, sums, a, rows, vectors, GEMM_PAIRS);
  } else if (state->format == GEMM_FLOAT16) {
    gemm_sum_as(state, sums, a, rows, vectors, GEMM_FLOAT16);
  } else {
    gemm_sum_as(state, sums, a, rows, vectors, GEMM_BFLOAT16);
  }
}

TV_INLINE void gemm_store(const gemm_state *state, gemm_sums sums, int64_t row, int rows, int vectors,
                          int lanes) {
  const tv_gemm_call *call = state->call;
  int64_t offsets[GEMM_MAX_ROWS];
  if (call->residual != NULL) {
    gemm_locate(call->residual_rows, row, rows, offsets);
    TV_UNROLL
    for (int r = 0; r < rows; r++) {
      const float *residual = call->residual + offsets[r];
      TV_UNROLL
      for (int v = 0; v < vectors; v++) {
        sums[r][v] = tv_vec_add(sums[r][v], gemm_load(residual, v, vectors, lanes));
      }
    }
  }
  if (state->light.gates) {
    TV_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
      sums[i / vectors][i % vectors] = activation_gate(state->light, sums[i / vectors][i % vectors]);
    }
  } else if (state->finishes) {
    TV_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
      sums[i / vectors][i % vectors] = activation_clamp(state->light, sums[i / vectors][i % vectors]);
    }
  }
  float *const base = call->c;
  gemm_locate(call->c_rows, row, rows, offsets);
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    float *c = base + offsets[r];
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v++) {
      tv_vec_store_up_to(c + v * TV_VEC_WIDTH, sums[r][v], v + 1 < vectors ? TV_VEC_WIDTH : lanes);
    }
  }
}

// A residual was made several layers ago, and its rows are too far apart for the processor to foresee.
TV_INLINE void gemm_prefetch_residual(const tv_gemm_call *call, int64_t row, int rows, int vectors) {
  int64_t offsets[GEMM_MAX_ROWS];
  gemm_locate(call->residual_rows, row, rows, offsets);
  TV_UNROLL
  for (int r = 0; r < rows; r++) {
    TV_UNROLL
    for (int64_t v = 0; v < vectors; v += GEMM_LINE_BYTES / sizeof(tv_vec)) {
      __builtin_prefetch(call->residual + offsets[r] + v * TV_VEC_WIDTH);
    }
  }
}

// Multiplies the rows from `row` to `end`, a whole number of tiles.
TV_INLINE void gemm_tiles(gemm_state *state, int64_t row, int64_t end, int rows, int vectors) {
  if (vectors > GEMM_WIDE_VECTORS || (vectors == GEMM_WIDE_VECTORS && rows > GEMM_WIDE_ROWS)) {
    return;  // no such tile with these registers
  }
  const int lanes = state->call->columns - (vectors - 1) * TV_VEC_WIDTH;
  for (; row < end; row += rows) {
    if (state->call->residual != NULL) {
      gemm_prefetch_residual(state->call, row, rows, vectors);
    }
    gemm_sums sums;
    gemm_start(state->call, sums, row, rows, vectors, lanes);
    gemm_sum(state, sums, row, rows, vectors);
    if (TV_LIKELY(lanes == TV_VEC_WIDTH)) {
      gemm_store(state, sums, row, rows, vectors, TV_VEC_WIDTH);
    } else {
      gemm_store(state, sums, row, rows, vectors, lanes);
    }
  }
}

#define GEMM_TILE(rows, vectors)                                                           \
  static void gemm_tiles_##rows##x##vectors(gemm_state *state, int64_t row, int64_t end) { \
    gemm_tiles(state, row, end, rows, vectors);                                            \
  }
#define GEMM_TILE_NAME(rows, vectors) gemm_tiles_##rows##x##vectors,
#define GEMM_EACH_HEIGHT(X, vectors) \
  X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)

GEMM_EACH_HEIGHT(GEMM_TILE, 1)
GEMM_TILE(7, 1)
GEMM_TILE(8, 1)
GEMM_EACH_HEIGHT(GEMM_TILE, 2)
GEMM_EACH_HEIGHT(GEMM_TILE, 3)
GEMM_EACH_HEIGHT(GEMM_TILE, 4)
GEMM_EACH_HEIGHT(GEMM_TILE, 5)

typedef void gemm_tiles_function(gemm_state *state, int64_t row, int64_t end);

static gemm_tiles_function *const gemm_tiles_by_size[][GEMM_MAX_ROWS] = {
    {GEMM_EACH_HEIGHT(GEMM_TILE_NAME, 1) gemm_tiles_7x1, gemm_tiles_8x1},
    {GEMM_EACH_HEIGHT(GEMM_TILE_NAME, 2)},
    {GEMM_EACH_HEIGHT(GEMM_TILE_NAME, 3)},
    {GEMM_EACH_HEIGHT(GEMM_TILE_NAME, 4)},
    {GEMM_EACH_HEIGHT(GEMM_TILE_NAME, 5)},
};

static void gemm_plan_prefetch(gemm_state *state, uint32_t tiles, uint32_t row_bytes) {
  if (state->call->next_bytes > 0) {
    state->prefetch = (uintptr_t)state->call->next_b;
    state->prefetch_step =
        tv_gemm_prefetch_step(state->call, tiles * state->call->segment_count * state->call->segment_length /
                                               gemm_step_depth(state->format));
    return;
  }
  if (tiles == 1) {
    // Nothing is read twice, so the panel is a stream: fetch a little ahead in it.
    state->prefetch = (uintptr_t)state->call->b + GEMM_STREAM_AHEAD_BYTES;
    state->prefetch_step = (uintptr_t)state->b_step;
    return;
  }
  uint32_t share = (row_bytes + tiles - 1) / tiles;
  state->prefetch = (uintptr_t)state->call->next_b;
  state->prefetch_step = share < GEMM_LINE_BYTES ? share : GEMM_LINE_BYTES;
}

static void gemm_multiply(const tv_gemm_call *call) {
  if (call->split_k > 1) {
    split_k_multiply(call);
    return;
  }
  const int vectors = (call->columns + TV_VEC_WIDTH - 1) / TV_VEC_WIDTH;
  const int64_t rows = call->rows;
  const int64_t height = vectors == GEMM_WIDE_VECTORS ? GEMM_WIDE_ROWS
                         : vectors == 1               ? GEMM_MAX_ROWS
                                                      : GEMM_ROWS;
  const int64_t tiles = (uint32_t)(rows + height - 1) / (uint32_t)height;
  const gemm_format format = gemm_format_of(call->kernel);
  const int64_t element_bytes = gemm_lane_bytes(format);
  gemm_state state = {.call = call, .format = format, .b_step = call->b_stride * element_bytes};
  state.finishes = call->epilogue != NULL && activation_as_light(call->epilogue, &state.light);
  state.triples = call->segment_length == GEMM_TRIPLE && format == GEMM_FLOAT32 &&
                  call->b_stride == (int64_t)vectors * TV_VEC_WIDTH;
  gemm_plan_prefetch(&state, (uint32_t)tiles, (uint32_t)(element_bytes * vectors * TV_VEC_WIDTH));

  // A very short tile waits on its own sums, so the last two tiles share what is left evenly.
  gemm_tiles_function *const *by_height = gemm_tiles_by_size[vectors - 1];
  int64_t row = 0;
  if (rows == tiles * height || tiles > 2) {
    row += (rows == tiles * height ? tiles : tiles - 2) * height;
    by_height[height - 1](&state, 0, row);
  }
  while (row < rows) {
    int64_t left = rows - row;
    int64_t count = left > height ? (left + 1) / 2 : left;
    by_height[count - 1](&state, row, row + count);
    row += count;
  }

  // Any other activation needs the registers for itself, and takes the results from the first-level cache.
  if (call->epilogue != NULL && !state.finishes) {
    activation_run(call->epilogue,
                   &(activation_block){call->c, call->c, call->c_rows, 0, rows, call->columns});
  }
}

TV_INLINE void gemm_stream_as(const tv_gemm_call *call, gemm_sums sums, int64_t panel_bytes, int streams,
                              gemm_format format) {
  const char *a = (const char *)call->a + tv_row_map_at(call->a_rows, 0) * gemm_a_bytes(format);
  const char *b = call->b;
  const int64_t b_step = call->b_stride * gemm_lane_bytes(format);
  // Fetching only some lines of a stream misleads the processor's own prefetcher. The loads of wide rows run
  // far enough ahead without help.
  const int64_t row_bytes = gemm_lane_bytes(format) * GEMM_VECTORS * TV_VEC_WIDTH;
  const int64_t fetched_bytes = row_bytes > (int64_t)2 * GEMM_LINE_BYTES ? 0 : row_bytes;
  for (int64_t segment = 0; segment < call->segment_count; segment++) {
    const int64_t end = call->segments[segment] + call->segment_length;
    for (int64_t k = call->segments[segment]; k != end; k += gemm_step_depth(format), b += b_step) {
      TV_UNROLL
      for (int stream = 0; stream < streams; stream++) {
        TV_UNROLL
        for (int64_t line = 0; line < fetched_bytes; line += GEMM_LINE_BYTES) {
          tv_prefetch((uintptr_t)(b + stream * panel_bytes) + GEMM_STREAM_AHEAD_BYTES + line);
        }
        gemm_step(sums + stream, &a, k, b + stream * panel_bytes, 1, GEMM_VECTORS, format);
      }
    }
  }
}

// The row is started and stored as a tile that has a row for each panel.
static void gemm_multiply_row(const tv_gemm_call *call, int64_t panel_bytes) {
  const int width = GEMM_VECTORS * TV_VEC_WIDTH;
  const gemm_format format = gemm_format_of(call->kernel);
  tv_gemm_call tile = {.c = (float *)call->c + tv_row_map_at(call->c_rows, 0),
                       .c_rows = {width, NULL},
                       .residual_rows = {width, NULL}};
  if (call->residual != NULL) {
    tile.residual = call->residual + tv_row_map_at(call->residual_rows, 0);
  }
  const tv_gemm_call start = {.c = call->accumulate ? tile.c : (float *)call->bias,
                              .c_rows = {width, NULL},
                              .accumulate = call->accumulate || call->bias != NULL};
  gemm_state state = {.call = &tile};
  state.finishes = call->epilogue != NULL && activation_as_light(call->epilogue, &state.light);
  TV_UNROLL
  for (int streams = 2; streams <= TV_GEMM_STREAMS; streams++) {
    if (streams * width != call->columns) {
      continue;
    }
    gemm_sums sums;
    gemm_start(&start, sums, 0, streams, GEMM_VECTORS, TV_VEC_WIDTH);
    if (format == GEMM_FLOAT32) {
      gemm_stream_as(call, sums, panel_bytes, streams, GEMM_FLOAT32);
    } else if (TV_VEC_BFLOAT16_PAIRS && format == GEMM_PAIRS) {
      gemm_stream_as(call, sums, panel_bytes, streams, GEMM_PAIRS);
    } else if (format == GEMM_FLOAT16) {
      gemm_stream_as(call, sums, panel_bytes, streams, GEMM_FLOAT16);
    } else {
      gemm_stream_as(call, sums, panel_bytes, streams, GEMM_BFLOAT16);
    }
    gemm_store(&state, sums, 0, streams, GEMM_VECTORS, TV_VEC_WIDTH);
  }
  if (call->epilogue != NULL && !state.finishes) {
    activation_epilogue(call->epilogue, tile.c, 1, call->columns, 0);
  }
}
