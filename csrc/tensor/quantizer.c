// Each lane of the loops below has a block of its own, so the compiler makes vectors of them.
#include "tensor/quantizer.h"

#include <math.h>

#include "base/cpu.h"
#include "tensor/half.h"

enum {
  LANES = 8,
  NARROWINGS = 6,                 // ranges that are tried for 4 bits, each a twentieth narrower
  LEAST_WIPED = 4,                // A sparse block can have a few tiny weights by chance.
  LINES_PER_LOPSIDED_BLOCK = 16,  // at least
};

// Stands in for the range of a block of zeros, so that it can be divided by.
static const float TINY = 1e-30F;
// Leaves room for the sums of weights times levels.
static const float LARGEST = 0x1p100F;
// A weight that is this much smaller than another in its block becomes zero, even with 8 bits.
static const float WIPED_OUT = 0x1p-10F;
// A block with such an outlier may have steps this many times as coarse as most blocks have.
static const float COARSEST = 128;

typedef float lanes[LANES];

typedef struct grid {
  lanes least;           // level, less the zero point
  lanes most;            // likewise
  lanes inverse_scale;   // picks the levels
  lanes scale;           // fits them best
  bool lopsided[LANES];  // an outlier wipes out most of the block's weights
} grid;

// What some blocks have to say about a weight as a whole.
typedef struct findings {
  int64_t lopsided;
  float coarsest;  // scale among those
} findings;

static inline float lesser(float a, float b) {
  return a < b ? a : b;
}

static inline float greater(float a, float b) {
  return a > b ? a : b;
}

static inline float either(bool condition, float yes, float no) {
  return tv_float_from_bits(tv_bits_select(condition, tv_float_to_bits(yes), tv_float_to_bits(no)));
}

static inline float nearest_whole(float x) {
  const float no_fraction = 0x1.8p23F;
  return x + no_fraction - no_fraction;
}

static inline float level_of(float weight, float inverse_scale, float least, float most) {
  return nearest_whole(lesser(greater(weight * inverse_scale, least), most));
}

// Returns whether all the weights are of a size that blocks can hold.
static bool inspect(lanes *weights, int64_t rows, const lanes low, const lanes high, bool *out_lopsided) {
  int32_t nonzero[LANES] = {0};
  int32_t wiped[LANES] = {0};
  int32_t ordinary[LANES] = {0};
  for (int64_t row = 0; row < rows; row++) {
    for (int lane = 0; lane < LANES; lane++) {
      const float size = fabsf(weights[row][lane]);
      nonzero[lane] += size > 0;
      wiped[lane] += (size > TINY) & (size < greater(high[lane], -low[lane]) * WIPED_OUT);
      ordinary[lane] += size < LARGEST;
    }
  }
  bool all = true;
  for (int lane = 0; lane < LANES; lane++) {
    all &= ordinary[lane] == rows;
    out_lopsided[lane] = wiped[lane] >= LEAST_WIPED && 2 * wiped[lane] > nonzero[lane];
  }
  return all;
}

// Tries the levels that span a share of each block's range, with the scale of least squares, and keeps them
// where they fit better.
static void try_levels(lanes *weights, int64_t rows, const lanes whole, float share, grid *restrict best,
                       float *restrict best_gain) {
  lanes inverse_scale;
  lanes products = {0};
  lanes squares = {0};
  for (int lane = 0; lane < LANES; lane++) {
    inverse_scale[lane] = whole[lane] / share;
  }
  for (int64_t row = 0; row < rows; row++) {
    for (int lane = 0; lane < LANES; lane++) {
      const float level =
          level_of(weights[row][lane], inverse_scale[lane], best->least[lane], best->most[lane]);
      products[lane] += weights[row][lane] * level;
      squares[lane] += level * level;
    }
  }
  for (int lane = 0; lane < LANES; lane++) {
    const float scale = products[lane] / (squares[lane] + TINY);
    // What the fit takes off the sum of squared weights, in units that cannot overflow.
    const float gain = products[lane] * whole[lane] * (scale * whole[lane]);
    const bool better = gain > best_gain[lane];
    best->inverse_scale[lane] = either(better, inverse_scale[lane], best->inverse_scale[lane]);
    best->scale[lane] = either(better, scale, best->scale[lane]);
    best_gain[lane] = greater(gain, best_gain[lane]);
  }
}

// Cutting off a block's extremes a little makes the steps finer for all its other weights.
static bool choose_grid(lanes *weights, int64_t rows, int bits, grid *out_grid) {
  const float top = (float)((1 << bits) - 1);
  lanes low = {0};
  lanes high = {0};
  for (int64_t row = 0; row < rows; row++) {
    for (int lane = 0; lane < LANES; lane++) {
      low[lane] = lesser(weights[row][lane], low[lane]);
      high[lane] = greater(weights[row][lane], high[lane]);
    }
  }
  *out_grid = (grid){0};
  if (!inspect(weights, rows, low, high, out_grid->lopsided)) {
    return false;
  }
  lanes whole;
  lanes best_gain = {0};
  for (int lane = 0; lane < LANES; lane++) {
    whole[lane] = top / (high[lane] - low[lane] + TINY);
    out_grid->least[lane] = nearest_whole(low[lane] * whole[lane]);
    out_grid->most[lane] = out_grid->least[lane] + top;
  }
  for (int attempt = 0; attempt < (bits == 4 ? NARROWINGS : 1); attempt++) {
    try_levels(weights, rows, whole, bits == 4 ? 1.05F - 0.05F * (float)attempt : 1, out_grid, best_gain);
  }
  return true;
}

static void find_levels(lanes *weights, int64_t rows, const grid *restrict chosen,
                        uint8_t *restrict out_levels) {
  for (int64_t row = 0; row < rows; row++) {
    int32_t levels[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      levels[lane] = (int32_t)(level_of(weights[row][lane], chosen->inverse_scale[lane], chosen->least[lane],
                                        chosen->most[lane]) -
                               chosen->least[lane]);
    }
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++) {
      out_levels[row * TV_TILE_LINES + lane] = (uint8_t)levels[lane];
    }
  }
}

static void gather(const float *weights, tv_encoding encoding, tv_tile_place place, lanes *out_tile) {
  const int64_t apart = tv_line_element(encoding, 1);
  weights += tv_line_element(encoding, place.line) + place.row * encoding.inner;
  if (apart == 1 && place.lines == LANES) {
    for (int64_t row = 0; row < place.rows; row++) {
      memcpy(out_tile[row], weights + row * encoding.inner, sizeof(lanes));
    }
    return;
  }
  // Spare lanes repeat the last line.
  const float *lines[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    lines[lane] = weights + tv_min(lane, place.lines - 1) * apart;
  }
  for (int64_t row = 0; row < place.rows; row++) {
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++) {
      out_tile[row][lane] = lines[lane][row * encoding.inner];
    }
  }
}

// For up to LANES lines. The levels go into a tile.
static bool quantize_lines(const float *weights, const tv_blocks *blocks, tv_tile_place place,
                           uint8_t *out_levels, findings *found) {
  const tv_encoding encoding = blocks->encoding;
  lanes tile[TV_MAX_WEIGHT_BLOCK];
  grid chosen;
  gather(weights, encoding, place, tile);
  if (!choose_grid(tile, place.rows, encoding.dtype == TV_INT4 ? 4 : 8, &chosen)) {
    return false;
  }
  find_levels(tile, place.rows, &chosen, out_levels);
  const int64_t first = tv_line_block(encoding, place.line, place.row);
  const int64_t apart = tv_line_block(encoding, 1, 0);
  for (int lane = 0; lane < place.lines; lane++) {
    tv_blocks_set_grid(blocks, first + lane * apart, chosen.scale[lane], (uint8_t)-chosen.least[lane]);
    if (chosen.lopsided[lane]) {
      *found = (findings){found->lopsided + 1, greater(found->coarsest, chosen.scale[lane])};
    }
  }
  return true;
}

// A band is a whole number of tiles: TV_TILE_LINES lines if each is dense, or else one block of every line.
typedef struct job {
  const float *weights;
  const tv_blocks *blocks;
  int64_t line_count;
  atomic_bool fits;
  tv_lock lock;
  findings found;
} job;

static bool quantize_bands(const job *work, int64_t begin, int64_t end, findings *found) {
  const tv_encoding encoding = work->blocks->encoding;
  const bool by_lines = encoding.inner == 1;
  tv_tile_place place = {.line = by_lines ? begin * TV_TILE_LINES : 0,
                         .row = by_lines ? 0 : begin * encoding.block};
  tv_tile_row levels[TV_MAX_WEIGHT_BLOCK];
  while (tv_blocks_next_tile(encoding, work->line_count, TV_TILE_LINES, &place) &&
         (by_lines ? place.line < end * TV_TILE_LINES : place.row < end * encoding.block)) {
    for (int64_t done = 0; done < place.lines; done += LANES) {
      const tv_tile_place part = {place.line + done, tv_min(LANES, place.lines - done), place.row,
                                  place.rows};
      if (!quantize_lines(work->weights, work->blocks, part, (uint8_t *)levels + done, found)) {
        return false;
      }
    }
    tv_blocks_write_tile(work->blocks, place, levels);
  }
  return true;
}

#ifdef __x86_64__
// The same operations on wider registers, and so the same levels.
__attribute__((target("avx2"), flatten)) static bool quantize_bands_with_avx2(const job *work, int64_t begin,
                                                                              int64_t end, findings *found) {
  return quantize_bands(work, begin, end, found);
}
#endif

static void run_bands(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  job *work = context;
  bool (*quantize)(const job *, int64_t, int64_t, findings *) = quantize_bands;
#ifdef __x86_64__
  quantize = tv_cpu_has(TV_CPU_AVX2) ? quantize_bands_with_avx2 : quantize;
#endif
  findings found = {0};
  if (atomic_load(&work->fits) && !quantize(work, begin, end, &found)) {
    atomic_store(&work->fits, false);
  }
  tv_lock_acquire(&work->lock);
  work->found =
      (findings){work->found.lopsided + found.lopsided, greater(work->found.coarsest, found.coarsest)};
  tv_lock_release(&work->lock);
}

// Training leaves a few lopsided blocks in many a layer, and what they lose is small beside its other
// weights. Many of them mean inputs of very different sizes, whose tiny weights count as much as the large
// ones.
static bool can_bear_lopsided(const job *work) {
  if (work->found.lopsided == 0) {
    return true;
  }
  const int64_t count = work->line_count * tv_blocks_per_line(work->blocks->encoding);
  int64_t much_finer = 0;
  for (int64_t block = 0; block < count; block++) {
    much_finer += tv_blocks_scale(work->blocks, block) * COARSEST < work->found.coarsest;
  }
  return work->found.lopsided * LINES_PER_LOPSIDED_BLOCK <= work->line_count && 2 * much_finer < count;
}

bool tv_quantize_blocks(const float *weights, int64_t count, const tv_blocks *blocks, tv_team *team) {
  enum { WEIGHT_COST = 8 };
  const tv_encoding encoding = blocks->encoding;
  job work = {.weights = weights, .blocks = blocks, .line_count = count / encoding.length, .fits = true};
  const int64_t bands =
      encoding.inner == 1 ? tv_divide_up(work.line_count, TV_TILE_LINES) : tv_blocks_per_line(encoding);
  // Tasks must share no byte, and a matrix of a stack may begin in the middle of one.
  const int64_t matrix = encoding.length * encoding.inner;
  const bool splits_bytes = encoding.inner > 1 && count > matrix && matrix % 2 != 0;
  tv_parallel_range(splits_bytes ? NULL : team, bands, count / bands * WEIGHT_COST, run_bands, &work);
  return atomic_load(&work.fits) && can_bear_lopsided(&work);
}
