#include "cpu/common/indices.h"

#include <inttypes.h>
#include <stdatomic.h>

#include "base/checked.h"

// Offsets are handed on in pieces of this many, which stay in the first-level cache.
#define PIECE 512
// The whole team copies for a piece of tuples, so those are longer, and stay in the second-level cache.
#define TUPLE_PIECE 32768
// Reading, checking and following one index, in simple operations.
#define INDEX_COST 4

static inline int64_t read_index(const void *indices, bool wide, int64_t position) {
  return wide ? ((const int64_t *)indices)[position] : ((const int32_t *)indices)[position];
}

// Counts a negative index from the end. What is out of range comes out at `size` or above.
static inline uint64_t wrap_index(int64_t index, int64_t size) {
  return (uint64_t)(index < 0 ? index + size : index);
}

static tv_status refuse_index(int64_t index, const tv_tensor *data, int axis) {
  return tv_fail(TV_RUN_ERROR, "index %" PRId64 " is out of range for axis %d of shape %s", index, axis,
                 tv_ints_phrase(data->dims, data->rank).text);
}

tv_status tv_tuples_locate(const tv_tuples *tuples, tv_team *team, int64_t *out_offsets) {
  const tv_tensor *data = tuples->data;
  const bool wide = tuples->indices->dtype == TV_INT64;
  int64_t position = 0;
  tv_pace pace = {.team = team};
  for (int64_t tuple = 0; tuple < tuples->count && !tv_pace_stops(&pace, INDEX_COST); tuple++) {
    int64_t offset = 0;
    for (int axis = tuples->first_axis; axis < tuples->first_axis + tuples->depth; axis++) {
      const int64_t index = read_index(tuples->indices->data, wide, position++);
      const uint64_t coordinate = wrap_index(index, data->dims[axis]);
      if (coordinate >= (uint64_t)data->dims[axis]) {
        return refuse_index(index, data, axis);
      }
      offset += (int64_t)coordinate * data->strides[axis];
    }
    out_offsets[tuple] = offset;
  }
  return tv_team_outcome(team);
}

tv_status tv_tuples_visit(const tv_tuples *tuples, tv_team *team, int64_t *scratch, tv_offsets_task task,
                          void *context) {
  tv_tensor indices = *tuples->indices;
  tv_tuples piece = *tuples;
  piece.indices = &indices;
  for (int64_t first = 0; first < tuples->count; first += piece.count) {
    indices.data =
        (char *)tuples->indices->data + (size_t)(first * tuples->depth) * tv_dtype_size(indices.dtype);
    piece.count = tv_min(tuples->count - first, TUPLE_PIECE);
    TV_TRY(tv_tuples_locate(&piece, team, scratch));
    if (task != NULL) {
      task(context, first, piece.count, scratch);
    }
  }
  return TV_OK;
}

size_t tv_tuples_scratch_bytes(int64_t count) {
  return (size_t)tv_min(count, TUPLE_PIECE) * sizeof(int64_t);
}

tv_tuples tv_tuples_of_last_axis(const tv_tensor *data, const tv_tensor *indices, int batch_rank) {
  const int last = indices->rank - 1;
  return (tv_tuples){data, indices, batch_rank, (int)indices->dims[last],
                     tv_dims_product(indices->dims, 0, last)};
}

typedef struct element_search {
  const tv_tensor *data;
  const tv_tensor *indices;
  int axis;
  tv_offsets_task task;
  void *context;
  atomic_bool failed;
} element_search;

// Where a row of the indices starts in the data, leaving out the indexed axis.
static int64_t row_offset(const element_search *search, int64_t row) {
  int64_t offset = 0;
  for (int axis = search->indices->rank - 2; axis >= 0 && row > 0; axis--) {
    if (axis != search->axis) {
      offset += row % search->indices->dims[axis] * search->data->strides[axis];
    }
    row /= search->indices->dims[axis];
  }
  return offset;
}

typedef struct element_row {
  const void *indices;
  int64_t position;
  int64_t size;  // Of the indexed axis.
  int64_t base;
  int64_t step;
  int64_t stride;
} element_row;

static inline __attribute__((always_inline)) bool locate_row(element_row row, bool wide, int64_t count,
                                                             int64_t *out_offsets) {
#pragma GCC unroll 4
  for (int64_t item = 0; item < count; item++, row.base += row.step) {
    int64_t index = read_index(row.indices, wide, row.position + item);
    if (__builtin_expect((uint64_t)index >= (uint64_t)row.size, 0)) {
      if (wrap_index(index, row.size) >= (uint64_t)row.size) {
        return false;
      }
      index += row.size;
    }
    out_offsets[item] = row.base + index * row.stride;
  }
  return true;
}

static void locate_elements(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  element_search *search = context;
  const int last = search->indices->rank - 1;
  const void *indices = search->indices->data;
  const bool wide = search->indices->dtype == TV_INT64;
  const int64_t width = search->indices->dims[last];
  const int64_t size = search->data->dims[search->axis];
  const int64_t stride = search->data->strides[search->axis];
  const int64_t step = search->axis == last ? 0 : search->data->strides[last];
  int64_t offsets[PIECE];
  for (int64_t position = begin; position < end;) {
    const int64_t column = position % width;
    const int64_t count = tv_min(tv_min(PIECE, width - column), end - position);
    const int64_t base = row_offset(search, position / width) + column * step;
    const element_row row = {indices, position, size, base, step, stride};
    if (!(wide ? locate_row(row, true, count, offsets) : locate_row(row, false, count, offsets))) {
      atomic_store(&search->failed, true);
      return;
    }
    search->task(search->context, position, count, offsets);
    position += count;
  }
}

tv_status tv_elements_locate(const tv_tensor *data, const tv_tensor *indices, int axis, tv_team *team,
                             tv_offsets_task task, void *context) {
  element_search search = {data, indices, axis, task, context, false};
  const int64_t count = tv_tensor_count(indices);
  tv_parallel_range(team, count, INDEX_COST, locate_elements, &search);
  if (!atomic_load(&search.failed)) {
    return TV_OK;
  }
  // The message names the first index at fault, whichever thread met one.
  int64_t index = 0;
  for (int64_t position = 0; position < count; position++) {
    index = read_index(indices->data, indices->dtype == TV_INT64, position);
    if (wrap_index(index, data->dims[axis]) >= (uint64_t)data->dims[axis]) {
      break;
    }
  }
  return refuse_index(index, data, axis);
}
