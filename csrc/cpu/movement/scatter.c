// ScatterElements, ScatterND and TensorScatter. The output starts as the data, in place where the engine
// allows it. Updates are then applied in their own order, on one thread, so repeated indices are no race.
//
// Means, and 16-bit floats, are tallied in wider cells. Those cover a window of the output, no larger in
// bytes than the inputs are, and the updates pass by once for each window.
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "cpu/common/indices.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"

typedef enum reduction { REPLACE, ADD, MULTIPLY, MAXIMUM, MINIMUM, MEAN } reduction;

// At a place of its own, in simple operations.
#define UPDATE_COST 4
#define LEAST_WINDOW 4096

// Wide enough that a sum of any number of doubles, or of 64-bit integers, does not overflow.
__extension__ typedef __int128 wide_integer;

typedef struct mean_cell {
  union {
    long double real;
    wide_integer integer;
  };
  int64_t count;
} mean_cell;

typedef struct scatter {
  reduction reduction;
  tv_dtype dtype;
  char *output;
  const char *updates;
  int64_t block;  // Elements for each offset.
  void *cells;    // NULL, or a mean_cell or a float for each element of the window.
  int64_t window_first;
  int64_t window_length;
  tv_team *team;
} scatter;

static reduction reduction_of(const tv_node *node) {
  static const char *const names[] = {"none", "add", "mul", "max", "min", "mean"};
  for (reduction kind = ADD; kind <= MEAN; kind++) {
    if (tv_node_text_is(node, "reduction", names[kind])) {
      return kind;
    }
  }
  return REPLACE;
}

// Runs the statement for each update `u` and the element `*y` that it meets.
#define FOR_EACH_UPDATE(type, statement)                                                       \
  for (int64_t index = 0; index < count; index++) {                                            \
    for (int64_t item = 0; item < job->block; item++) {                                        \
      typedef type number;                                                                     \
      const number u = ((const number *)job->updates)[(position + index) * job->block + item]; \
      number *y = (number *)job->output + offsets[index] + item;                               \
      statement;                                                                               \
    }                                                                                          \
  }

// Integers add and multiply as `wrapping`, their unsigned twin. A NaN wins a comparison.
#define DEFINE_REDUCER(name, type, wrapping)                                                      \
  static void name(const scatter *job, int64_t position, int64_t count, const int64_t *offsets) { \
    if (job->reduction == ADD) {                                                                  \
      FOR_EACH_UPDATE(wrapping, *y += u)                                                          \
    } else if (job->reduction == MULTIPLY) {                                                      \
      FOR_EACH_UPDATE(wrapping, *y = (number)(1U * *y * u))                                       \
    } else if (job->reduction == MAXIMUM) {                                                       \
      FOR_EACH_UPDATE(type, *y = u > *y || isnan((double)u) ? u : *y)                             \
    } else {                                                                                      \
      FOR_EACH_UPDATE(type, *y = u < *y || isnan((double)u) ? u : *y)                             \
    }                                                                                             \
  }

DEFINE_REDUCER(reduce_floats, float, float)
DEFINE_REDUCER(reduce_doubles, double, double)
DEFINE_REDUCER(reduce_int8, int8_t, uint8_t)
DEFINE_REDUCER(reduce_uint8, uint8_t, uint8_t)
DEFINE_REDUCER(reduce_int16, int16_t, uint16_t)
DEFINE_REDUCER(reduce_uint16, uint16_t, uint16_t)
DEFINE_REDUCER(reduce_int32, int32_t, uint32_t)
DEFINE_REDUCER(reduce_uint32, uint32_t, uint32_t)
DEFINE_REDUCER(reduce_int64, int64_t, uint64_t)
DEFINE_REDUCER(reduce_uint64, uint64_t, uint64_t)

static void (*const REDUCERS[TV_DTYPE_COUNT])(const scatter *, int64_t, int64_t, const int64_t *) = {
    [TV_FLOAT32] = reduce_floats, [TV_FLOAT64] = reduce_doubles, [TV_INT8] = reduce_int8,
    [TV_UINT8] = reduce_uint8,    [TV_INT16] = reduce_int16,     [TV_UINT16] = reduce_uint16,
    [TV_INT32] = reduce_int32,    [TV_UINT32] = reduce_uint32,   [TV_INT64] = reduce_int64,
    [TV_UINT64] = reduce_uint64};

static void reduce_others(const scatter *job, int64_t position, int64_t count, const int64_t *offsets) {
  const bool grows = job->reduction == ADD || job->reduction == MAXIMUM;
  if (job->dtype == TV_BOOL) {
    FOR_EACH_UPDATE(uint8_t, *y = grows ? *y | u : *y & u)
  } else if (job->dtype == TV_COMPLEX64) {
    FOR_EACH_UPDATE(float _Complex, *y = grows ? *y + u : *y * u)
  } else {
    FOR_EACH_UPDATE(double _Complex, *y = grows ? *y + u : *y * u)
  }
}

static void add_to_mean(tv_dtype dtype, mean_cell *cell, const void *numbers, int64_t index) {
  if (tv_dtype_is_float(dtype)) {
    cell->real += tv_real_load(numbers, dtype, index);
  } else if (dtype == TV_INT64) {
    cell->integer += ((const int64_t *)numbers)[index];
  } else if (dtype == TV_UINT64) {
    cell->integer += ((const uint64_t *)numbers)[index];
  } else {
    cell->integer += (int64_t)tv_real_load(numbers, dtype, index);
  }
  cell->count++;
}

static void tally_updates(const scatter *job, int64_t position, int64_t count, const int64_t *offsets) {
  for (int64_t index = 0; index < count; index++) {
    const int64_t start = offsets[index] - job->window_first;
    for (int64_t item = tv_max(-start, 0); item < tv_min(job->block, job->window_length - start); item++) {
      const int64_t update = (position + index) * job->block + item;
      if (job->reduction == MEAN) {
        add_to_mean(job->dtype, (mean_cell *)job->cells + start + item, job->updates, update);
        continue;
      }
      const float value = (float)tv_real_load(job->updates, job->dtype, update);
      const scatter one = {
          .reduction = job->reduction, .output = job->cells, .updates = (const char *)&value, .block = 1};
      reduce_floats(&one, 0, 1, &(int64_t){start + item});
    }
  }
}

static void open_window(const scatter *job, tv_pace *pace) {
  if (job->cells == NULL) {
    return;
  }
  if (job->reduction == MEAN) {
    tv_paced_zero(pace, job->cells, (size_t)job->window_length * sizeof(mean_cell));
  } else {
    tv_paced_convert(pace, job->window_length, job->dtype,
                     tv_real_address(job->output, job->dtype, job->window_first), 1, TV_FLOAT32, job->cells,
                     1);
  }
}

static void close_window(const scatter *job, tv_pace *pace) {
  if (job->cells == NULL) {
    return;
  }
  void *output = tv_real_address(job->output, job->dtype, job->window_first);
  if (job->reduction != MEAN) {
    tv_paced_convert(pace, job->window_length, TV_FLOAT32, job->cells, 1, job->dtype, output, 1);
  }
  for (int64_t index = 0;
       job->reduction == MEAN && index < job->window_length && !tv_pace_stops(pace, UPDATE_COST); index++) {
    mean_cell *cell = (mean_cell *)job->cells + index;
    if (cell->count == 0) {
      continue;
    }
    add_to_mean(job->dtype, cell, output, index);
    if (tv_dtype_is_float(job->dtype)) {
      tv_real_store(output, job->dtype, index, (double)(cell->real / (long double)cell->count));
    } else {
      const uint64_t mean = (uint64_t)(cell->integer / cell->count - (cell->integer % cell->count < 0));
      tv_dtype_convert(1, TV_UINT64, &mean, 1, job->dtype, tv_real_address(output, job->dtype, index), 1);
    }
  }
}

static void apply_updates(void *context, int64_t position, int64_t count, const int64_t *offsets) {
  const scatter *job = context;
  if (job->reduction == REPLACE) {
    const int64_t size = (int64_t)tv_dtype_size(job->dtype);
    const int64_t bytes = job->block * size;
    for (int64_t index = 0; index < count; index++) {
      tv_move_block(job->output + offsets[index] * size, job->updates + (position + index) * bytes,
                    (size_t)bytes);
    }
  } else if (job->cells != NULL) {
    tally_updates(job, position, count, offsets);
  } else if (REDUCERS[job->dtype] != NULL) {
    REDUCERS[job->dtype](job, position, count, offsets);
  } else {
    reduce_others(job, position, count, offsets);
  }
}

typedef struct scatter_plan {
  int64_t window_length;
  size_t cell_bytes;  // Of all cells.
} scatter_plan;

static tv_status resize_in_place(tv_resize *resize) {
  tv_resize_may_overwrite(resize, 0, 0);
  return TV_OK;
}

static tv_status resize_scatter(tv_resize *resize) {
  scatter_plan *plan = resize->plan;
  const tv_tensor *output = resize->outputs[0];
  const reduction kind = reduction_of(resize->node);
  const bool is_narrow = tv_dtype_is_float(output->dtype) && tv_dtype_size(output->dtype) < sizeof(float);
  const size_t cell = kind == MEAN ? sizeof(mean_cell) : kind != REPLACE && is_narrow ? sizeof(float) : 0;
  plan->window_length = tv_tensor_count(output);
  if (cell > 0) {
    const size_t room =
        (tv_tensor_bytes(output) + tv_tensor_bytes(resize->inputs[1]) + tv_tensor_bytes(resize->inputs[2])) /
        2;
    plan->window_length = tv_min(plan->window_length, tv_max((int64_t)(room / cell), LEAST_WINDOW));
  }
  plan->cell_bytes = (size_t)tv_round_up(plan->window_length * (int64_t)cell, sizeof(int64_t));
  resize->scratch_bytes = plan->cell_bytes;
  return resize_in_place(resize);
}

static tv_status resize_scatter_nd(tv_resize *resize) {
  TV_TRY(resize_scatter(resize));
  const tv_tuples tuples = tv_tuples_of_last_axis(resize->inputs[0], resize->inputs[1], 0);
  resize->scratch_bytes += tv_tuples_scratch_bytes(tuples.count);
  return TV_OK;
}

static void copy_unless_in_place(const tv_call *call) {
  if (call->inputs[0]->data != call->outputs[0]->data) {
    tv_tensor_copy(call->inputs[0], call->outputs[0], call->team);
  }
}

static scatter begin_scatter(const tv_call *call, int64_t block) {
  copy_unless_in_place(call);
  return (scatter){.reduction = reduction_of(call->node),
                   .dtype = call->outputs[0]->dtype,
                   .output = call->outputs[0]->data,
                   .updates = call->inputs[2]->data,
                   .block = block,
                   .cells = ((const scatter_plan *)call->plan)->cell_bytes > 0 ? call->scratch : NULL,
                   .team = call->team};
}

// Stores the window's results, if there was one, and opens the next. False after the last.
static bool next_window(const tv_call *call, scatter *job, tv_pace *pace) {
  close_window(job, pace);
  job->window_first += job->window_length;
  job->window_length = tv_min(((const scatter_plan *)call->plan)->window_length,
                              tv_tensor_count(call->outputs[0]) - job->window_first);
  open_window(job, pace);
  return job->window_length > 0 && !tv_team_stops(call->team);
}

static tv_status run_scatter_elements(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  scatter job = begin_scatter(call, 1);
  tv_pace pace = {.team = call->team};
  while (next_window(call, &job, &pace)) {
    tv_team alone = tv_team_of_one(call->team);
    tv_status status = tv_elements_locate(output, call->inputs[1], tv_node_axis(call->node, output->rank),
                                          &alone, apply_updates, &job);
    tv_team_disband(&alone);
    TV_TRY(status);
  }
  return TV_OK;
}

// Applies one update of many elements a piece at a time.
static void apply_in_pieces(const scatter *whole, int64_t position, int64_t offset, tv_pace *pace) {
  scatter piece = *whole;
  TV_FOR_PIECES (first, length, whole->block, UPDATE_COST, pace) {
    piece.updates = whole->updates + (size_t)(position * whole->block + first) * tv_dtype_size(whole->dtype);
    piece.block = length;
    apply_updates(&piece, 0, 1, &(int64_t){offset + first});
  }
}

static void apply_blocks(void *context, int64_t position, int64_t count, const int64_t *offsets) {
  scatter *job = context;
  tv_pace pace = {.team = job->team};
  TV_FOR_PIECES (first, length, count, UPDATE_COST * job->block, &pace) {
    if (length == 1) {
      apply_in_pieces(job, position + first, offsets[first], &pace);
    } else {
      apply_updates(job, position + first, length, offsets + first);
    }
  }
}

static tv_status run_scatter_nd(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  const tv_tuples tuples = tv_tuples_of_last_axis(output, call->inputs[1], 0);
  scatter job = begin_scatter(call, tv_dims_product(output->dims, tuples.depth, output->rank));
  tv_pace pace = {.team = call->team};
  if (tuples.count == 0) {
    return TV_OK;
  }
  int64_t *offsets = (int64_t *)((char *)call->scratch + ((const scatter_plan *)call->plan)->cell_bytes);
  // Data that is updated in place may be a state, which a bad index must leave as it was.
  if (call->inputs[0]->data == output->data &&
      tv_tuples_scratch_bytes(tuples.count) < (size_t)tuples.count * sizeof *offsets) {
    TV_TRY(tv_tuples_visit(&tuples, call->team, offsets, NULL, NULL));
  }
  while (next_window(call, &job, &pace)) {
    TV_TRY(tv_tuples_visit(&tuples, call->team, offsets, apply_blocks, &job));
  }
  return TV_OK;
}

static void write_steps(const tv_tensor *update, int64_t from, const tv_tensor *cache, int64_t to, int axis,
                        int64_t count, tv_team *team) {
  const tv_tensor source = tv_narrowed(update, axis, from, count);
  const tv_tensor target = tv_narrowed(cache, axis, to, count);
  tv_tensor_copy(&source, &target, team);
}

static tv_status run_tensor_scatter(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  const tv_tensor *starts = tv_call_input(call, 2);
  const int axis = tv_node_axis(call->node, output->rank);
  const int64_t capacity = output->dims[axis];
  const int64_t length = call->inputs[1]->dims[axis];
  const bool circular = tv_node_text_is(call->node, "mode", "circular");
  copy_unless_in_place(call);
  const int64_t cost = TV_COPY_COST + tv_tensor_count(call->inputs[1]) / output->dims[0];
  tv_pace pace = {.team = call->team};
  for (int64_t entry = 0; entry < output->dims[0] && !tv_pace_stops(&pace, cost); entry++) {
    int64_t start = starts ? tv_tensor_get_int(starts, entry) : 0;
    if (circular) {
      start = (start % capacity + capacity) % capacity;
    } else if (start < 0 || start > capacity - length) {
      return tv_fail(TV_RUN_ERROR,
                     "%" PRId64 " steps from write index %" PRId64
                     " on do not fit a cache of length %" PRId64,
                     length, start, capacity);
    }
    const tv_tensor update = tv_narrowed(call->inputs[1], 0, entry, 1);
    const tv_tensor cache = tv_narrowed(output, 0, entry, 1);
    const int64_t before_end = tv_min(length, capacity - start);
    write_steps(&update, 0, &cache, start, axis, before_end, call->team);
    write_steps(&update, before_end, &cache, 0, axis, length - before_end, call->team);
  }
  return TV_OK;
}

#define SCATTER(name) .op = (name), .plan_size = sizeof(scatter_plan)

static const tv_kernel kernels[] = {
    {SCATTER("Scatter"), .resize = resize_scatter, .run = run_scatter_elements},
    {SCATTER("ScatterElements"), .resize = resize_scatter, .run = run_scatter_elements},
    {SCATTER("ScatterND"), .resize = resize_scatter_nd, .run = run_scatter_nd},
    {.op = "TensorScatter",
     .strided_inputs = TV_ALL_INPUTS,
     .resize = resize_in_place,
     .run = run_tensor_scatter},
};

TV_DEFINE_KERNELS(scatter, kernels);
