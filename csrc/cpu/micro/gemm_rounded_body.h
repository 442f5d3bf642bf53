// The product kernels for the rows of rounded_rows.h times the strips of blocks.h, on integer instructions.
//
// A row of a strip is already what those instructions take: four codes of each column in a lane, or with 4
// bits eight, which a mask and a shift turn into two such rows. So nothing is packed at run time, and one
// kernel serves a single token as it does a long prompt, with the same bits. For each block,
//
//   sum of (a - a_zero)(b - b_zero) = sum of a b  -  b_zero * sum of a  -  a_zero * sum of (b - b_zero)
//
// All these are whole numbers below 2^24, and so exact as floats. The block then goes into the total with its
// two scales.
//
// The file that includes this has included its vectors, and defines:
//
//   ROUNDED_FAMILY, ROUNDED_NAME, INT8_FEATURES, INT8_RATE       for the description
//   int8_vec, INT8_TILE_ROWS, INT8_TILE_VECTORS, int8_add        as gemm_int8_body.h says
//
// Here `int8_add` gets the weights as its unsigned operand. If it would saturate on 8-bit ones, or takes no
// unsigned bytes, the file defines ROUNDED_SIGNED, and int8_add_signed for weights that are 128 lower.
// If that is slower, it also defines ROUNDED_SIGNED_RATE.
// If its multiply makes sums of 16 bits, it defines ROUNDED_HALVES, int8_add_halves, which adds to such sums,
// and int8_join_halves, which widens them. Under 4-bit weights that is needed only once in a while.
#pragma once

#include "base/memory.h"
#include "cpu/micro/gemm.h"
#include "cpu/micro/rounded_rows_body.h"

#ifndef ROUNDED_SIGNED
#define ROUNDED_SIGNED false
#define int8_add_signed int8_add
#endif
#ifndef ROUNDED_SIGNED_RATE
#define ROUNDED_SIGNED_RATE INT8_RATE
#endif
#ifndef ROUNDED_HALVES
#define ROUNDED_HALVES false
#define int8_add_halves int8_add
#define int8_join_halves(halves) (halves)
#endif

enum {
  ROUNDED_HALVES_DEPTH = 32,  // gives each half 16 products of up to 15 * 127
  ROUNDED_STEP = 4,
  ROUNDED_ROWS = INT8_TILE_ROWS & ~1,
  // Up to so many rows take the strips as they stream by, all at once. Their sums must fit the registers.
  ROUNDED_STREAMED_ROWS = ROUNDED_HALVES && TV_VEC_REGISTERS < 32 ? 4 : 8,

  ROUNDED_AHEAD_BYTES = 2 * TV_BLOCKS_AHEAD_BYTES,  // of all streams together
  ROUNDED_MOST_ROWS = 8,
  ROUNDED_PANEL = INT8_TILE_VECTORS * TV_VEC_WIDTH,
  ROUNDED_BAND = 4 * ROUNDED_ROWS,  // rows whose results are still in the first-level cache when it ends
};

typedef int8_vec rounded_sums[ROUNDED_MOST_ROWS][INT8_TILE_VECTORS];
// The sums fill the registers. Volatile keeps the compiler from loading anything else early, and spilling
// them.
typedef volatile tv_vec rounded_row[INT8_TILE_VECTORS];

// What the tiles of one call share.
typedef struct rounded_job {
  const tv_gemm_call *call;
  tv_block_layout layout;
  int64_t blocks;         // of a segment
  int64_t segment_bytes;  // of a strip
  int64_t strip_bytes;
  float low;  // of the epilogue, if that is a clamp
  float high;
  bool streams;
  uintptr_t ahead;  // how far it has prefetched
  uintptr_t ahead_step;
  // The bias, in each row. Tiles start from here, since stores of their own would queue behind the last
  // results.
  rounded_row *start;
} rounded_job;

// `part` is the half of each byte that holds 4-bit codes.
TV_INLINE void rounded_step(int rows, int vectors, int bits, int part, const int8_t *const *a, int64_t offset,
                            const char *b, int64_t strip_bytes, rounded_sums sums) {
  int8_vec codes[INT8_TILE_VECTORS];
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    codes[v] = (int8_vec)tv_words_load(b + v * strip_bytes);
    if (bits == 4) {
      codes[v] = codes[v] >> (4 * part) & 0x0F0F0F0FU;
    } else if (ROUNDED_SIGNED) {
      codes[v] ^= 0x80808080U;
    }
  }
  TV_UNROLL
  for (int row = 0; row < rows; row++) {
    uint32_t four = 0;
    memcpy(&four, a[row] + offset, sizeof four);
    const int8_vec spread = (int8_vec){0} + four;
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      // NOLINTNEXTLINE(bugprone-branch-clone): with VNNI the two are one instruction.
      sums[row][v] = bits == 4 ? int8_add_halves(sums[row][v], codes[v], spread)
                               : int8_add_signed(sums[row][v], codes[v], spread);
    }
  }
}

// Adds one block to what is `before`. Its header is at `b`, and its terms so far along each row of A.
TV_INLINE void rounded_rescale(int rows, int vectors, int bits, bool has_sums, const rounded_job *job,
                               const int8_t *const *a, int64_t offset, const char *b, rounded_sums sums,
                               rounded_row *before, rounded_row *totals) {
  const float middle = bits == 8 && ROUNDED_SIGNED ? 0 : (float)(1 << (bits - 1));
  TV_UNROLL
  for (int v = 0; v < vectors; v++) {
    const float *header = (const float *)(b + v * job->strip_bytes);
    TV_OPAQUE(offset);  // Each vector loads the rows' terms again, since no register is free to keep them.
    const tv_vec scales = tv_vec_load(header);
    const tv_vec zeros = tv_vec_add(has_sums ? tv_vec_load(header + TV_VEC_WIDTH)
                                             : tv_vec_load_int8((const int8_t *)(header + TV_VEC_WIDTH)),
                                    tv_vec_broadcast(middle));
    const tv_vec weight_sums = has_sums ? tv_vec_load(header + 2 * TV_VEC_WIDTH) : tv_vec_zero();
    TV_UNROLL
    for (int row = 0; row < rows; row++) {
      const tv_block_terms *terms = (const tv_block_terms *)(a[row] + offset);
      int32_t lanes[TV_VEC_WIDTH];
      memcpy(lanes, &sums[row][v], sizeof lanes);
      tv_vec sum = tv_vec_fma(zeros, tv_vec_broadcast(terms->minus_sum), tv_vec_load_int32(lanes));
      sum = has_sums ? tv_vec_fma(weight_sums, tv_vec_broadcast(terms->minus_zero), sum) : sum;
      totals[row][v] = tv_vec_fma(tv_vec_mul(sum, scales), tv_vec_broadcast(terms->scale), before[row][v]);
    }
  }
}

TV_INLINE void rounded_clear(int rows, int vectors, rounded_sums sums) {
  TV_UNROLL
  for (int index = 0; index < rows * vectors; index++) {
    sums[index / vectors][index % vectors] = (int8_vec){0};
  }
}

TV_INLINE void rounded_join(int rows, int vectors, rounded_sums halves, rounded_sums sums) {
  TV_UNROLL
  for (int index = 0; index < rows * vectors; index++) {
    sums[index / vectors][index % vectors] += int8_join_halves(halves[index / vectors][index % vectors]);
  }
}

// How many strips a streaming tile takes. More than two rows would wait for loading their own codes, unless
// those serve two.
TV_INLINE int rounded_streams(int rows) {
  return rows > 2 && TV_VEC_REGISTERS >= 32 && !ROUNDED_HALVES ? 2 : 1;
}

// One block of one tile. `b` and `offset` move past it.
TV_INLINE void rounded_block(int rows, int vectors, int bits, bool streams, int64_t length,
                             int64_t strip_bytes, const int8_t *const *a, int64_t *offset, const char **b,
                             uintptr_t *ahead, uintptr_t ahead_step, rounded_sums sums) {
  const int lines = rows == ROUNDED_ROWS && !streams ? 1 : vectors;
  const bool in_halves = bits == 4 && ROUNDED_HALVES;
  const int64_t end = *offset + length;
  do {
    const int64_t stop = in_halves ? tv_min(*offset + ROUNDED_HALVES_DEPTH, end) : end;
    rounded_sums halves;
    rounded_clear(rows, vectors, halves);
    do {
      TV_UNROLL
      for (int line = 0; line < lines; line++) {
        if (streams) {
          tv_prefetch_near((uintptr_t)*b + *ahead + (uintptr_t)(line * strip_bytes));
        } else {
          tv_prefetch(*ahead);
          *ahead += ahead_step;
        }
      }
      TV_UNROLL
      for (int part = 0; part < 8 / bits; part++) {
        rounded_step(rows, vectors, bits, part, a, *offset, *b, strip_bytes, in_halves ? halves : sums);
        *offset += ROUNDED_STEP;
        TV_OPAQUE(*b);  // The codes are loaded again, and not kept in registers that the sums need.
      }
      *b += sizeof(int8_vec);
      TV_OPAQUE(*ahead);
    } while (*offset < stop);
    rounded_join(in_halves ? rows : 0, vectors, halves, sums);
  } while (in_halves && *offset < end);
}

// A whole tile leaves time to fetch a line of the next panel in each step. A lower one waits for memory, and
// fetches more. A tile that streams fetches from further down each of its strips, and at their ends from the
// strips that it will take next. Its `ahead` is that distance.
TV_INLINE void rounded_segment(int rows, int vectors, int bits, bool has_sums, bool streams, rounded_job *job,
                               const int8_t *const *a, const char *b, rounded_row *before,
                               rounded_row *totals) {
  const int64_t length = job->layout.block;
  const int64_t strip_bytes = job->strip_bytes;
  const int64_t header_bytes = (int64_t)sizeof(tv_vec) * (has_sums ? 3 : 1) + (has_sums ? 0 : TV_VEC_WIDTH);
  const uintptr_t ahead_step = job->ahead_step;
  const uintptr_t turn = (uintptr_t)b + (uintptr_t)strip_bytes - ROUNDED_AHEAD_BYTES / vectors;
  uintptr_t ahead = job->ahead;
  int64_t terms = job->blocks * length;
  for (int64_t offset = 0, block = 0; block < job->blocks; block++, terms += sizeof(tv_block_terms)) {
    const char *header = b;
    rounded_sums sums;
    rounded_clear(rows, vectors, sums);
    if (streams) {
      ahead = ROUNDED_AHEAD_BYTES / vectors +
              ((uintptr_t)b >= turn ? (uintptr_t)((vectors - 1) * strip_bytes) : 0);
      TV_UNROLL
      for (int64_t index = 0; index < vectors * tv_divide_up(header_bytes, TV_ALIGNMENT); index++) {
        tv_prefetch_near((uintptr_t)(b + index % vectors * strip_bytes + index / vectors * TV_ALIGNMENT) +
                         ahead);
      }
    }
    b += header_bytes;
    rounded_block(rows, vectors, bits, streams, length, strip_bytes, a, &offset, &b, &ahead, ahead_step,
                  sums);
    rounded_rescale(rows, vectors, bits, has_sums, job, a, terms, header, sums, before, totals);
    before = totals;
  }
  job->ahead = ahead;
}

typedef void rounded_function(rounded_job *job, const int8_t *const *a, const char *b, rounded_row *before,
                              rounded_row *totals);

// Each form of each tile has the registers to itself. Lower tiles have 4, 2 or 1 rows, and narrower ones 2 or
// 1 vectors.
#define ROUNDED_FORMS(X, ...) \
  X(4, 0, __VA_ARGS__) X(4, 1, __VA_ARGS__) X(8, 0, __VA_ARGS__) X(8, 1, __VA_ARGS__)
#define ROUNDED_STREAMING(X, rows) ROUNDED_FORMS(X, 1, rows, 1) ROUNDED_FORMS(X, 1, rows, 2)
#define ROUNDED_WIDTHS(X, rows) \
  ROUNDED_FORMS(X, 0, rows, 1)  \
  ROUNDED_FORMS(X, 0, rows, 2) ROUNDED_FORMS(X, 0, rows, 4) ROUNDED_STREAMING(X, rows)
#define ROUNDED_TILES(X) \
  ROUNDED_WIDTHS(X, 1) ROUNDED_WIDTHS(X, 2) ROUNDED_WIDTHS(X, 4) ROUNDED_WIDTHS(X, 6) ROUNDED_STREAMING(X, 8)

#define ROUNDED_NAMED(bits, has_sums, streams, rows, vectors) \
  rounded_##rows##x##vectors##_##bits##_##has_sums##streams
#define ROUNDED_DEFINE(bits, has_sums, streams, rows, vectors)                                              \
  static void ROUNDED_NAMED(bits, has_sums, streams, rows, vectors)(                                        \
      rounded_job * job, const int8_t *const *a, const char *b, rounded_row *before, rounded_row *totals) { \
    if ((streams) ? (rows) <= ROUNDED_STREAMED_ROWS && (vectors) <= rounded_streams(rows)                   \
                  : (rows) <= ROUNDED_ROWS && (vectors) <= INT8_TILE_VECTORS) {                             \
      rounded_segment(rows, vectors, bits, has_sums, streams, job, a, b, before, totals);                   \
    }                                                                                                       \
  }
#define ROUNDED_LIST(bits, has_sums, streams, rows, vectors)   \
  [(bits) / 8][has_sums][streams][(rows) / 2][(vectors) / 2] = \
      ROUNDED_NAMED(bits, has_sums, streams, rows, vectors),

ROUNDED_TILES(ROUNDED_DEFINE)
static rounded_function *const ROUNDED_FUNCTIONS[2][2][2][5][3] = {ROUNDED_TILES(ROUNDED_LIST)};

// Where some rows of C or of the residual have that column. A tile is over so soon that it would wait for
// their memory, so they are fetched as it begins.
TV_INLINE void rounded_find_rows(int rows, int vectors, const float *data, tv_row_map map, int64_t first,
                                 float **out_rows) {
  for (int row = 0; row < rows; row++) {
    out_rows[row] = (float *)data + tv_row_map_at(map, first + row);
    TV_UNROLL
    for (int lane = 0; lane < vectors * TV_VEC_WIDTH; lane += TV_ALIGNMENT / sizeof(float)) {
      __builtin_prefetch(out_rows[row] + lane, 1);
    }
  }
}

// So many rows of the results, from that row and column on. `count` columns are wanted.
TV_INLINE void rounded_tile(int rows, int vectors, int count, rounded_job *job, int64_t first, int column) {
  const tv_gemm_call *call = job->call;
  const bool adds = call->residual != NULL;
  // An odd row is multiplied twice, which takes less time than a tile of its own.
  const int height = rows > 1 ? rows + rows % 2 : 1;
  float *c[ROUNDED_MOST_ROWS];
  float *residual[ROUNDED_MOST_ROWS];
  tv_vec totals[ROUNDED_MOST_ROWS][INT8_TILE_VECTORS];
  rounded_find_rows(rows, vectors, (const float *)call->c + column, call->c_rows, first, c);
  if (adds) {
    rounded_find_rows(rows, vectors, call->residual + column, call->residual_rows, first, residual);
  }
  for (int row = 0; call->accumulate && row < height; row++) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      totals[row][v] =
          tv_vec_load_up_to(c[tv_min(row, rows - 1)] + v * TV_VEC_WIDTH, count - v * TV_VEC_WIDTH);
    }
  }
  rounded_row *before = (rounded_row *)(call->accumulate ? totals[0] : &job->start[0][column / TV_VEC_WIDTH]);

  rounded_function *multiply =
      ROUNDED_FUNCTIONS[job->layout.bits / 8][job->layout.sums][job->streams][height / 2][vectors / 2];
  const char *b = (const char *)call->b + column / TV_VEC_WIDTH * job->strip_bytes;
  for (int64_t segment = 0; segment < call->segment_count; segment++, b += job->segment_bytes) {
    const int8_t *a[ROUNDED_MOST_ROWS];
    for (int row = 0; row < height; row++) {
      a[row] = (const int8_t *)call->a + tv_row_map_at(call->a_rows, first + tv_min(row, rows - 1)) +
               call->segments[segment];
    }
    multiply(job, a, b, before, totals);
    before = totals;
  }
  const tv_vec low = tv_vec_broadcast(job->low);
  const tv_vec high = tv_vec_broadcast(job->high);
  for (int row = 0; row < rows; row++) {
    TV_UNROLL
    for (int v = 0; v < vectors; v++) {
      const int lane = v * TV_VEC_WIDTH;
      const tv_vec total =
          adds ? tv_vec_add(before[row][v], tv_vec_load_up_to(residual[row] + lane, count - lane))
               : before[row][v];
      tv_vec_store_up_to(c[row] + lane, tv_vec_clamp(total, low, high), count - lane);
    }
  }
}

// A whole tile if the rows fill one, or else the highest that they do.
static int rounded_height(int64_t rows) {
  return rows >= ROUNDED_ROWS ? ROUNDED_ROWS : rows > 1 ? (int)rows & ~1 : 1;
}

// A few rows take the strips in the order in which they lie, which is how memory delivers them fastest.
static void rounded_stream(rounded_job *job) {
  const int rows = (int)job->call->rows;
  const int columns = job->call->columns;
  int column = 0;
  for (; rounded_streams(rows) > 1 && columns - column > TV_VEC_WIDTH; column += 2 * TV_VEC_WIDTH) {
    rounded_tile(rows, 2, columns - column, job, 0, column);
  }
  for (; column < columns; column += TV_VEC_WIDTH) {
    rounded_tile(rows, 1, columns - column, job, 0, column);
  }
}

static void rounded_band(rounded_job *job, int64_t first, int64_t end) {
  const int columns = job->call->columns;
  for (int rows = 0; first < end; first += rows) {
    rows = rounded_height(end - first);
    if (columns == ROUNDED_PANEL) {
      rounded_tile(rows, INT8_TILE_VECTORS, ROUNDED_PANEL, job, first, 0);
      continue;
    }
    int column = 0;
    for (; columns - column > TV_VEC_WIDTH; column += 2 * TV_VEC_WIDTH) {
      rounded_tile(rows, 2, columns - column, job, first, column);
    }
    if (column < columns) {
      rounded_tile(rows, 1, columns - column, job, first, column);
    }
  }
}

// Spreads what comes next evenly over the prefetches that all tiles will make.
static uintptr_t rounded_ahead_step(const rounded_job *job) {
  const tv_gemm_call *call = job->call;
  const int64_t lower_tiles = (call->rows % ROUNDED_ROWS > 1) + call->rows % 2;
  const int64_t turns = call->segment_count * job->blocks * job->layout.block * job->layout.bits / 32;
  const int64_t prefetches = (call->rows / ROUNDED_ROWS + lower_tiles * INT8_TILE_VECTORS) * turns;
  const int64_t bytes = call->next_bytes > 0 ? call->next_bytes : INT8_TILE_VECTORS * job->strip_bytes;
  return (uintptr_t)tv_min(tv_divide_up(bytes, tv_max(prefetches, 1)), TV_ALIGNMENT);
}

static void rounded_activate(const tv_gemm_call *call, int64_t first, int64_t end) {
  const int64_t together = call->c_rows.offsets == NULL ? end - first : 1;
  for (int64_t row = first; row < end; row += together) {
    tv_micro_get()->activation->epilogue(call->epilogue, (float *)call->c + tv_row_map_at(call->c_rows, row),
                                         together, call->columns, call->c_rows.stride);
  }
}

static void rounded_multiply(const tv_gemm_call *call) {
  const int64_t blocks = tv_block_count(call->blocks);
  rounded_row start[ROUNDED_MOST_ROWS];
  for (int v = 0, lane = 0; lane < call->columns; v++, lane += TV_VEC_WIDTH) {
    const tv_vec bias = call->bias != NULL
                            ? tv_vec_load_up_to((const float *)call->bias + lane, call->columns - lane)
                            : tv_vec_zero();
    for (int row = 0; row < tv_min(call->rows + 1, ROUNDED_MOST_ROWS); row++) {
      start[row][v] = bias;
    }
  }
  rounded_job job = {.call = call,
                     .start = start,
                     .layout = *call->blocks,
                     .blocks = blocks,
                     .segment_bytes = blocks * tv_block_bytes(call->blocks) * TV_VEC_WIDTH,
                     .strip_bytes = tv_block_strip_bytes(call->blocks, TV_VEC_WIDTH),
                     .low = -INFINITY,
                     .high = INFINITY,
                     .ahead = (uintptr_t)call->next_b};
  job.streams = call->rows <= ROUNDED_STREAMED_ROWS;
  job.ahead_step = job.streams ? 0 : rounded_ahead_step(&job);
  const bool activates = call->epilogue != NULL && !tv_epilogue_as_clamp(call->epilogue, &job.low, &job.high);
  for (int64_t first = 0; first < call->rows; first += ROUNDED_BAND) {
    const int64_t end = tv_min(first + ROUNDED_BAND, call->rows);
    if (job.streams) {
      rounded_stream(&job);
    } else {
      rounded_band(&job, first, end);
    }
    if (activates) {
      rounded_activate(call, first, end);
    }
  }
}

// Totals are floats, but their rounding is nothing beside that of the rows, so no chain is too long.
#define ROUNDED_KERNEL                                                                                \
  .features = INT8_FEATURES, .a = TV_INT8, .sums = TV_FLOAT32, .layout = TV_GEMM_STRIPS,              \
  .tile_rows = ROUNDED_ROWS, .streamed_rows = ROUNDED_STREAMED_ROWS, .lanes = TV_VEC_WIDTH,           \
  .panel_width = ROUNDED_PANEL, .widest_panel = ROUNDED_PANEL, .step = 1, .longest_chain = INT64_MAX, \
  .has_epilogue = true, .round_a = rounding_run, .multiply = rounded_multiply

static const tv_gemm_kernel rounded_kernels[] = {
    {ROUNDED_KERNEL, .name = "int8 x int4 " ROUNDED_NAME, .b = TV_INT4, .rate = INT8_RATE},
    {ROUNDED_KERNEL, .name = "int8 x int8 " ROUNDED_NAME, .b = TV_INT8, .rate = ROUNDED_SIGNED_RATE},
};

const tv_gemm_family ROUNDED_FAMILY = {rounded_kernels, TV_COUNT_OF(rounded_kernels)};
