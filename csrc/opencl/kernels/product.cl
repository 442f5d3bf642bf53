// Matrix products and convolutions, as one implicit product: a row of A is an output pixel, and its depth
// runs over the window's taps and then the channels. A matrix is an image with a window of one tap.
//
// A work-item keeps ROWS vectors of COLUMNS sums in registers. With a DEPTH, its group first brings that many
// columns of A and rows of B into local memory, with neighbouring work-items reading neighbouring addresses.
// Without one, it reads global memory itself, which suits CPUs, and products that use each weight only once.
// Every tiling adds in the same order, and ends its blocks at the same steps, so all give the same bits.

#define VECTOR JOIN(float, COLUMNS)
#define TILE_ROWS (GROUP_ROWS * ROWS)
#define TILE_COLUMNS (GROUP_COLUMNS * COLUMNS)
#define GROUP_SIZE (GROUP_ROWS * GROUP_COLUMNS)
#define OUTSIDE INT_MIN
#define BLOCK_STEPS 512  // A multiple of every DEPTH.

// A block is a piece of a tap, or several shallow taps. This ends one if it ends with this step.
#define END_STEP(tap, end)                                                                            \
  if ((end) < product.depth ? (end) % BLOCK_STEPS == 0                                                \
                            : ((tap) + 1) % max(BLOCK_STEPS / product.depth, 1) == 0) {               \
    _Pragma("unroll") for (int row = 0; row < ROWS; row++) {                                          \
      CARRY(VECTOR, totals[row], sums[row]);                                                          \
    }                                                                                                 \
  }

#if defined(STORES_HALF) || defined(HALF_WEIGHTS)
#define WEIGHT half
#define LOAD_WEIGHT(pointer) vload_half(0, pointer)
#define LOAD_VECTOR(pointer) JOIN(vload_half, COLUMNS)(0, pointer)
#else
#define WEIGHT float
#define LOAD_WEIGHT(pointer) (*(pointer))
#define LOAD_VECTOR(pointer) JOIN(vload, COLUMNS)(0, pointer)
#endif

enum { Y, A, B, BIAS, RESIDUAL, OPERAND_COUNT };

inline VECTOR load_columns(global const WEIGHT *row, int column, int columns) {
  if (column + COLUMNS <= columns) {
    return LOAD_VECTOR(row + column);
  }
  float lanes[COLUMNS];
  for (int lane = 0; lane < COLUMNS; lane++) {
    lanes[lane] = column + lane < columns ? LOAD_WEIGHT(row + column + lane) : 0;
  }
  return JOIN(vload, COLUMNS)(0, lanes);
}

// Where in A one tap of one row starts, or OUTSIDE.
inline int tap_offset(const tv_cl_product_arguments *product, int row, int tap) {
  pixel place = output_pixel(&product->window, row);
  bool inside = row < product->rows;
  for (int axis = TV_CL_SPATIAL_RANK - 1; axis >= 0; axis--) {
    const tv_cl_window_axis *window = &product->window.axes[axis];
    const int reach = tap % window->taps * window->dilation - window->pad_begin;
    tap /= window->taps;
#ifdef TRANSPOSED
    inside &= (place.at[axis] - reach) % window->stride == 0;
    place.at[axis] = (place.at[axis] - reach) / window->stride;
#else
    place.at[axis] = place.at[axis] * window->stride + reach;
#endif
    inside &= place.at[axis] >= 0 && place.at[axis] < window->input;
  }
  return inside ? pixel_offset(&product->a, place) : OUTSIDE;
}

kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void run(
    tv_cl_product_arguments product, OPERAND(STORED, y), OPERAND(const STORED, a), OPERAND(const WEIGHT, b),
    OPERAND(const STORED, bias), OPERAND(const STORED, residual)) {
  const int item = get_local_id(0);
  const int row_tiles = (product.rows + TILE_ROWS - 1) / TILE_ROWS;
  const int column_tiles = (product.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
  const int tile = get_group_id(0);
  const int tile_row = tile % row_tiles * TILE_ROWS;
  const int tile_column = tile / row_tiles % column_tiles * TILE_COLUMNS;
  const int own_row = item / GROUP_COLUMNS * ROWS;
  const int own_column = item % GROUP_COLUMNS * COLUMNS;
  const int column = tile_column + own_column;
  int at[] = {y_start, a_start, b_start, bias_start, residual_start};
  locate(&product.stack, tile / row_tiles / column_tiles, at, OPERAND_COUNT);
  a += at[A];

  VECTOR sums[ROWS];
  VECTOR totals[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    sums[row] = 0;
    totals[row] = 0;
  }

#if DEPTH > 0
  local int offsets[TILE_ROWS];
  local float a_tile[DEPTH][TILE_ROWS + 1];  // The spare column spreads a row's stores over the banks.
  local VECTOR b_tile[DEPTH][GROUP_COLUMNS];
  for (int tap = 0; tap < product.window.taps; tap++) {
    global const WEIGHT *weights = b + at[B] + tap * product.b_tap_stride;
    for (int row = item; row < TILE_ROWS; row += GROUP_SIZE) {
      offsets[row] = tap_offset(&product, tile_row + row, tap);
    }
    for (int first = 0; first < product.depth; first += DEPTH) {
      barrier(CLK_LOCAL_MEM_FENCE);
      for (int index = item; index < TILE_ROWS * DEPTH; index += GROUP_SIZE) {
        const int offset = offsets[index / DEPTH];
        const int k = first + index % DEPTH;
        a_tile[index % DEPTH][index / DEPTH] =
            offset != OUTSIDE && k < product.depth ? LOAD(a, offset + k * product.a.channel) : 0;
      }
      for (int index = item; index < GROUP_COLUMNS * DEPTH; index += GROUP_SIZE) {
        const int k = first + index / GROUP_COLUMNS;
        const int from = tile_column + index % GROUP_COLUMNS * COLUMNS;
        b_tile[index / GROUP_COLUMNS][index % GROUP_COLUMNS] =
            k < product.depth ? load_columns(weights + k * product.b_depth_stride, from, product.columns) : 0;
      }
      barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
      for (int k = 0; k < DEPTH; k++) {
        const VECTOR factors = b_tile[k][own_column / COLUMNS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
          sums[row] += a_tile[k][own_row + row] * factors;
        }
      }
      END_STEP(tap, first + DEPTH)
    }
  }
#else
  for (int tap = 0; tap < product.window.taps && column < product.columns; tap++) {
    global const WEIGHT *weights = b + at[B] + tap * product.b_tap_stride;
    int offsets[ROWS];
    bool all_inside = column + COLUMNS <= product.columns;
    bool any_inside = false;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      offsets[row] = tap_offset(&product, tile_row + own_row + row, tap);
      all_inside &= offsets[row] != OUTSIDE;
      any_inside |= offsets[row] != OUTSIDE;
    }
    for (int first = 0; first < product.depth; first += BLOCK_STEPS) {
      const int end = min(first + BLOCK_STEPS, product.depth);
      for (int k = first; all_inside && k < end; k++) {
        const VECTOR factors = LOAD_VECTOR(weights + k * product.b_depth_stride + column);
        global const STORED *channel = a + k * product.a.channel;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
          sums[row] += LOAD(channel, offsets[row]) * factors;
        }
      }
      for (int k = first; any_inside && !all_inside && k < end; k++) {
        const VECTOR factors = load_columns(weights + k * product.b_depth_stride, column, product.columns);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
          sums[row] += (offsets[row] != OUTSIDE ? LOAD(a, offsets[row] + k * product.a.channel) : 0) * factors;
        }
      }
      END_STEP(tap, end)
    }
  }
#endif

  float results[ROWS][COLUMNS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    JOIN(vstore, COLUMNS)(totals[row] + sums[row], 0, results[row]);
  }
  for (int row = 0; row < ROWS && tile_row + own_row + row < product.rows; row++) {
    const pixel place = output_pixel(&product.window, tile_row + own_row + row);
    const int y_row = at[Y] + pixel_offset(&product.y, place);
    const int residual_row = at[RESIDUAL] + pixel_offset(&product.residual, place);
    for (int lane = 0; lane < COLUMNS && column + lane < product.columns; lane++) {
      float sum = results[row][lane];
      sum += bias_start >= 0 ? LOAD(bias, at[BIAS] + column + lane) : 0;
      sum += residual_start >= 0 ? LOAD(residual, residual_row + (column + lane) * product.residual.channel) : 0;
      STORE(y, y_row + column + lane, epilogue(&product.epilogue, sum));
    }
  }
}
