// Copying is every transpose, change of layout, concatenation and slice that could not stay a view.
//
// The loops are written once over an element's size, which is a constant by the time that they are inlined.
// They use the compiler's 16-byte vectors, which every target has; wider ones gain little against memory.
#include "tensor/copy.h"

#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "tensor/walk.h"

#define SPECIALISED static inline __attribute__((always_inline))

enum {
  VECTOR = 16,
  // From this many bytes on, memcpy's wider vectors pay for the call.
  LONG_ROW = 256,
  // A transposition reads this many bytes of each source line at once, and this many bytes to a tile.
  TILE_DEPTH = 2 * TV_ALIGNMENT,
  TILE_BYTES = 8192,
};

typedef uint8_t lanes8 __attribute__((vector_size(VECTOR)));
typedef uint16_t lanes16 __attribute__((vector_size(VECTOR)));
typedef uint32_t lanes32 __attribute__((vector_size(VECTOR)));
typedef uint64_t lanes64 __attribute__((vector_size(VECTOR)));

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) ((lanes8)__builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__))
#else
#define SHUFFLE(type, a, b, ...) ((lanes8)__builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__}))
#endif

// Interleaves the elements of two vectors into two.
SPECIALISED void interleave(int64_t size, lanes8 a, lanes8 b, lanes8 *out_pair) {
  if (size == 1) {
    out_pair[0] = SHUFFLE(lanes8, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    out_pair[1] = SHUFFLE(lanes8, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  } else if (size == 2) {
    out_pair[0] = SHUFFLE(lanes16, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    out_pair[1] = SHUFFLE(lanes16, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
  } else if (size == 4) {
    out_pair[0] = SHUFFLE(lanes32, a, b, 0, 4, 1, 5);
    out_pair[1] = SHUFFLE(lanes32, a, b, 2, 6, 3, 7);
  } else {
    out_pair[0] = SHUFFLE(lanes64, a, b, 0, 2);
    out_pair[1] = SHUFFLE(lanes64, a, b, 1, 3);
  }
}

// Transposes a square of one vector's side, by log2(side) perfect shuffles. The steps are in bytes.
SPECIALISED void transpose_square(int64_t size, const char *source, int64_t source_step, char *target,
                                  int64_t target_step) {
  const int64_t side = VECTOR / size;
  lanes8 lines[2][VECTOR];
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; i++) {
    memcpy(&lines[0][i], source + i * source_step, VECTOR);
  }
  const int rounds = __builtin_ctzll((uint64_t)side);
#pragma GCC unroll 4
  for (int round = 0; round < rounds; round++) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < side / 2; i++) {
      interleave(size, lines[round % 2][i], lines[round % 2][i + side / 2], &lines[1 - round % 2][2 * i]);
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; i++) {
    memcpy(target + i * target_step, &lines[rounds % 2][i], VECTOR);
  }
}

// Both sides are at least a square's. The last squares move back to overlap the ones before.
SPECIALISED void transpose(int64_t rows, int64_t count, int64_t size, const char *source, int64_t source_step,
                           char *target, int64_t target_step) {
  const int64_t side = VECTOR / size;
  for (int64_t next_row = 0; next_row < rows; next_row += side) {
    int64_t row = tv_min(next_row, rows - side);
    for (int64_t next = 0; next < count; next += side) {
      int64_t column = tv_min(next, count - side);
      transpose_square(size, source + column * source_step + row * size, source_step,
                       target + row * target_step + column * size, target_step);
    }
  }
}

// Copies at least one vector, or fills with the one at `source` if the step is 0.
SPECIALISED void copy_vectors(int64_t bytes, const char *source, int64_t step, char *target) {
  for (int64_t at = 0; at < bytes - VECTOR; at += VECTOR) {
    memcpy(target + at, source + at * step, VECTOR);
  }
  memcpy(target + bytes - VECTOR, source + (bytes - VECTOR) * step, VECTOR);
}

// Takes every second or third of some 4-byte elements, four at a time, and returns how many it took. The two
// loads end at elements that are taken, so nothing outside the source is read.
SPECIALISED int64_t thin_out(int64_t count, int64_t stride, const char *source, char *target) {
  const int64_t size = sizeof(uint32_t);
  int64_t done = 0;
  for (; done + 4 <= count; done += 4) {
    lanes8 head;
    lanes8 tail;
    memcpy(&head, source + done * stride * size, VECTOR);
    memcpy(&tail, source + ((done + 3) * stride - 3) * size, VECTOR);
    const lanes8 taken =
        stride == 2 ? SHUFFLE(lanes32, head, tail, 0, 2, 5, 7) : SHUFFLE(lanes32, head, tail, 0, 3, 4, 7);
    memcpy(target + done * size, &taken, VECTOR);
  }
  return done;
}

SPECIALISED void copy_row(int64_t count, int64_t size, const char *source, int64_t source_stride,
                          char *target, int64_t target_stride) {
  int64_t bytes = count * size;
  bool by_vector = target_stride == 1 && bytes >= VECTOR;
  if (by_vector && source_stride == 1 && bytes >= LONG_ROW) {
    memcpy(target, source, (size_t)bytes);
  } else if (by_vector && source_stride == 1) {
    copy_vectors(bytes, source, 1, target);
  } else if (by_vector && source_stride == 0) {
    char pattern[VECTOR];
#pragma GCC unroll 16
    for (int64_t at = 0; at < VECTOR; at += size) {
      memcpy(pattern + at, source, (size_t)size);
    }
    copy_vectors(bytes, pattern, 0, target);
  } else {
    int64_t done = 0;
    if (by_vector && size == sizeof(uint32_t) && (source_stride == 2 || source_stride == 3)) {
      done = source_stride == 2 ? thin_out(count, 2, source, target) : thin_out(count, 3, source, target);
    }
#pragma GCC unroll 4
    for (int64_t i = done; i < count; i++) {
      memcpy(target + i * target_stride * size, source + i * source_stride * size, (size_t)size);
    }
  }
}

SPECIALISED void copy_rows(int64_t rows, int64_t count, int64_t size, const char *source,
                           tv_copy_strides from, char *target, tv_copy_strides to) {
  if (size < VECTOR && from.row == 1 && from.element != 0 && to.element == 1 &&
      tv_min(rows, count) * size >= VECTOR) {
    transpose(rows, count, size, source, from.element * size, target, to.row * size);
    return;
  }
  // Rows of a few elements, such as the colours of a pixel, are better copied column by column.
  if (count * size < VECTOR && rows > count && rows * count * size <= TILE_BYTES) {
    int64_t columns = count;
    count = rows;
    rows = columns;
    from = (tv_copy_strides){from.element, from.row};
    to = (tv_copy_strides){to.element, to.row};
  }
  for (int64_t row = 0; row < rows; row++) {
    copy_row(count, size, source + row * from.row * size, from.element, target + row * to.row * size,
             to.element);
  }
}

void tv_copy_rows(int64_t rows, int64_t count, size_t size, const void *source,
                  tv_copy_strides source_strides, void *target, tv_copy_strides target_strides) {
  switch (size) {
    case 1:
      copy_rows(rows, count, 1, source, source_strides, target, target_strides);
      break;
    case 2:
      copy_rows(rows, count, 2, source, source_strides, target, target_strides);
      break;
    case 4:
      copy_rows(rows, count, 4, source, source_strides, target, target_strides);
      break;
    case 8:
      copy_rows(rows, count, 8, source, source_strides, target, target_strides);
      break;
    case VECTOR:
      copy_rows(rows, count, VECTOR, source, source_strides, target, target_strides);
      break;
    default:
      break;
  }
}

void tv_copy_row(int64_t count, size_t size, const void *source, int64_t source_stride, void *target,
                 int64_t target_stride) {
  tv_copy_rows(1, count, size, source, (tv_copy_strides){0, source_stride}, target,
               (tv_copy_strides){0, target_stride});
}

enum { TARGET, SOURCE };

typedef struct copy_job {
  tv_walk walk;
  void *data[2];
  tv_dtype dtypes[2];
  // Of a tiled copy.
  int row_axis;
  int64_t tile[TV_MAX_RANK];
  int64_t tiles[TV_MAX_RANK];
} copy_job;

static void copy_block(void *context, const tv_walk_block *block) {
  const copy_job *job = context;
  const int64_t *sizes = job->walk.element_size;
  if (job->dtypes[SOURCE] == job->dtypes[TARGET]) {
    tv_copy_rows(block->rows, block->count, (size_t)sizes[SOURCE], block->data[SOURCE],
                 (tv_copy_strides){block->row_strides[SOURCE], block->strides[SOURCE]}, block->data[TARGET],
                 (tv_copy_strides){block->row_strides[TARGET], block->strides[TARGET]});
    return;
  }
  // Each conversion has a set-up to pay for, so it goes along the longer side.
  bool across = block->rows > block->count && block->count < VECTOR;
  const int64_t *outer = across ? block->strides : block->row_strides;
  const int64_t *inner = across ? block->row_strides : block->strides;
  for (int64_t line = 0; line < (across ? block->count : block->rows); line++) {
    const char *source = (const char *)block->data[SOURCE] + line * outer[SOURCE] * sizes[SOURCE];
    char *target = (char *)block->data[TARGET] + line * outer[TARGET] * sizes[TARGET];
    tv_dtype_convert(across ? block->rows : block->count, job->dtypes[SOURCE], source, inner[SOURCE],
                     job->dtypes[TARGET], target, inner[TARGET]);
  }
}

static void copy_tiles(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const copy_job *job = context;
  const tv_walk *walk = &job->walk;
  int last = walk->rank - 1;
  for (int64_t tile = begin; tile < end; tile++) {
    int64_t start[TV_MAX_RANK] = {0};
    int64_t offsets[2] = {0};
    int64_t rest = tile;
    for (int axis = last; axis >= 0; axis--) {
      start[axis] = rest % job->tiles[axis] * job->tile[axis];
      rest /= job->tiles[axis];
      offsets[TARGET] += start[axis] * walk->strides[TARGET][axis];
      offsets[SOURCE] += start[axis] * walk->strides[SOURCE][axis];
    }
    tv_walk_block block;
    block.rows = tv_min(job->tile[job->row_axis], walk->dims[job->row_axis] - start[job->row_axis]);
    block.count = tv_min(job->tile[last], walk->dims[last] - start[last]);
    for (int i = TARGET; i <= SOURCE; i++) {
      block.data[i] = (char *)job->data[i] + offsets[i] * walk->element_size[i];
      block.row_strides[i] = walk->strides[i][job->row_axis];
      block.strides[i] = walk->strides[i][last];
    }
    copy_block(context, &block);
  }
}

// The axis along which the source is read best. If it is not the target's, the copy is a transposition.
static int innermost_source_axis(const tv_walk *walk) {
  const int64_t *strides = walk->strides[SOURCE];
  int best = walk->rank - 1;
  for (int axis = best - 1; axis >= 0; axis--) {
    if (strides[axis] != 0 && llabs(strides[axis]) < llabs(strides[best])) {
      best = axis;
    }
  }
  return best;
}

// Where the two axes that suit memory best have only a few elements, each would be a block of its own. A
// longer axis then makes the rows. -1 if there is no need, or no such axis.
static int find_longer_axis(const tv_walk *walk, int row_axis) {
  const int last = walk->rank - 1;
  const int second = row_axis < last ? row_axis : last - 1;
  for (int axis = last - 1; axis >= 0 && walk->dims[last] * walk->dims[second] < VECTOR; axis--) {
    if (walk->dims[axis] >= VECTOR / 2) {
      return axis;
    }
  }
  return -1;
}

static void copy_by_tiles(copy_job *job, tv_team *team) {
  const tv_walk *walk = &job->walk;
  int last = walk->rank - 1;
  int64_t area = TILE_BYTES / walk->element_size[SOURCE];
  int64_t rows = tv_max(TILE_DEPTH / walk->element_size[SOURCE], area / walk->dims[last] / VECTOR * VECTOR);
  rows = tv_min(rows, walk->dims[job->row_axis]);
  int64_t columns = tv_min(tv_max(area / rows / VECTOR, 1) * VECTOR, walk->dims[last]);
  int64_t tile_count = 1;
  for (int axis = 0; axis <= last; axis++) {
    job->tile[axis] = axis == job->row_axis ? rows : 1;
    job->tile[last] = columns;
    job->tiles[axis] = tv_divide_up(walk->dims[axis], job->tile[axis]);
    tile_count *= job->tiles[axis];
  }
  tv_parallel_range(team, tile_count, 2 * rows * columns, copy_tiles, job);
}

void tv_tensor_copy(const tv_tensor *source, const tv_tensor *target, tv_team *team) {
  copy_job job;
  tv_walk_init(&job.walk, (const tv_tensor *[]){target, source}, 2);
  job.data[TARGET] = target->data;
  job.data[SOURCE] = source->data;
  job.dtypes[TARGET] = target->dtype;
  job.dtypes[SOURCE] = source->dtype;
  job.row_axis = innermost_source_axis(&job.walk);
  const int longer = find_longer_axis(&job.walk, job.row_axis);
  job.row_axis = longer >= 0 ? longer : job.row_axis;
  if (job.row_axis == job.walk.rank - 1) {
    tv_walk_run_blocks(&job.walk, job.data, team, 1, copy_block, &job);
  } else {
    copy_by_tiles(&job, team);
  }
}
