// ScatterElements, ScatterND and TensorScatter. The output starts as the data, in place where the engine
// allows it. Updates are then applied in their own order, on one thread, so repeated indices are no race.
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "cpu/kernels/indices.h"
#include "cpu/kernels/movement.h"

typedef enum reduction { REPLACE, ADD, MULTIPLY, MAXIMUM, MINIMUM, MEAN } reduction;

// At a place of its own, in simple operations.
#define UPDATE_COST 4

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
  int64_t block;     // Elements for each offset.
  mean_cell *cells;  // For MEAN, one for each output element.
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
      FOR_EACH_UPDATE(wrapping, *y *= u)                                                          \
    } else if (job->reduction == MAXIMUM) {                                                       \
      FOR_EACH_UPDATE(type, *y = u > *y || isnan((double)u) ? u : *y)                             \
    } else {                                                                                      \
      FOR_EACH_UPDATE(type, *y = u < *y || isnan((double)u) ? u : *y)                             \
    }                                                                                             \
  }

DEFINE_REDUCER(reduce_floats, float, float)
DEFINE_REDUCER(reduce_doubles, double, double)
DEFINE_REDUCER(reduce_signed, int64_t, uint64_t)
DEFINE_REDUCER(reduce_unsigned, uint64_t, uint64_t)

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
  if (dtype == TV_FLOAT32 || dtype == TV_FLOAT64) {
    cell->real += dtype == TV_FLOAT32 ? ((const float *)numbers)[index] : ((const double *)numbers)[index];
  } else if (dtype == TV_INT64) {
    cell->integer += ((const int64_t *)numbers)[index];
  } else {
    cell->integer += ((const uint64_t *)numbers)[index];
  }
  cell->count++;
}

static void finish_means(const scatter *job, int64_t count, tv_pace *pace) {
  for (int64_t index = 0; index < count && !tv_pace_stops(pace, UPDATE_COST); index++) {
    mean_cell *cell = &job->cells[index];
    if (cell->count == 0) {
      continue;
    }
    add_to_mean(job->dtype, cell, job->output, index);
    if (job->dtype == TV_FLOAT32) {
      ((float *)job->output)[index] = (float)(cell->real / (long double)cell->count);
    } else if (job->dtype == TV_FLOAT64) {
      ((double *)job->output)[index] = (double)(cell->real / (long double)cell->count);
    } else {
      ((uint64_t *)job->output)[index] =
          (uint64_t)(cell->integer / cell->count - (cell->integer % cell->count < 0));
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
  } else if (job->reduction == MEAN) {
    for (int64_t index = 0; index < count * job->block; index++) {
      add_to_mean(job->dtype, &job->cells[offsets[index / job->block] + index % job->block], job->updates,
                  position * job->block + index);
    }
  } else if (job->dtype == TV_FLOAT32 || job->dtype == TV_FLOAT64) {
    (job->dtype == TV_FLOAT32 ? reduce_floats : reduce_doubles)(job, position, count, offsets);
  } else if (job->dtype == TV_INT64 || job->dtype == TV_UINT64) {
    (job->dtype == TV_INT64 ? reduce_signed : reduce_unsigned)(job, position, count, offsets);
  } else {
    reduce_others(job, position, count, offsets);
  }
}

static size_t cell_bytes(const tv_node *node, const tv_tensor *output) {
  return reduction_of(node) == MEAN ? (size_t)tv_tensor_count(output) * sizeof(mean_cell) : 0;
}

static tv_status resize_in_place(tv_resize *resize) {
  tv_resize_may_overwrite(resize, 0, 0);
  resize->scratch_bytes = cell_bytes(resize->node, resize->outputs[0]);
  return TV_OK;
}

static tv_status resize_scatter_nd(tv_resize *resize) {
  TV_TRY(resize_in_place(resize));
  const tv_tuples tuples = tv_tuples_of_last_axis(resize->inputs[0], resize->inputs[1], 0);
  resize->scratch_bytes += (size_t)tuples.count * sizeof(int64_t);
  return TV_OK;
}

static void copy_unless_in_place(const tv_call *call) {
  if (call->inputs[0]->data != call->outputs[0]->data) {
    tv_tensor_copy(call->inputs[0], call->outputs[0], call->team);
  }
}

static scatter begin_scatter(const tv_call *call, int64_t block) {
  const tv_tensor *output = call->outputs[0];
  const scatter job = {
      .reduction = reduction_of(call->node),
      // As an int64, a uint64 keeps its bits but not its order.
      .dtype = call->node->outputs[0]->fact.type.dtype == TV_UINT64 ? TV_UINT64 : output->dtype,
      .output = output->data,
      .updates = call->inputs[2]->data,
      .block = block,
      .cells = call->scratch,
  };
  copy_unless_in_place(call);
  if (job.reduction == MEAN) {
    tv_paced_zero(&(tv_pace){.team = call->team}, job.cells, cell_bytes(call->node, output));
  }
  return job;
}

static tv_status run_scatter_elements(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  scatter job = begin_scatter(call, 1);
  TV_TRY(tv_team_outcome(call->team));
  tv_team alone = tv_team_of_one(call->team);
  tv_status status = tv_elements_locate(output, call->inputs[1], tv_node_axis(call->node, output->rank),
                                        &alone, apply_updates, &job);
  tv_team_disband(&alone);
  finish_means(&job, !status && job.reduction == MEAN ? tv_tensor_count(output) : 0,
               &(tv_pace){.team = call->team});
  return status;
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

static tv_status run_scatter_nd(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  const tv_tuples tuples = tv_tuples_of_last_axis(output, call->inputs[1], 0);
  scatter job = begin_scatter(call, tv_dims_product(output->dims, tuples.depth, output->rank));
  tv_pace pace = {.team = call->team};
  if (tuples.count > 0) {
    int64_t *offsets = (int64_t *)((char *)call->scratch + cell_bytes(call->node, output));
    TV_TRY(tv_tuples_locate(&tuples, offsets));
    TV_FOR_PIECES (first, length, tuples.count, UPDATE_COST * job.block, &pace) {
      if (length == 1) {
        apply_in_pieces(&job, first, offsets[first], &pace);
      } else {
        apply_updates(&job, first, length, offsets + first);
      }
    }
  }
  finish_means(&job, job.reduction == MEAN ? tv_tensor_count(output) : 0, &pace);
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

static bool replaces(const tv_node *node) {
  return reduction_of(node) == REPLACE;
}

#define ELEMENTS .resize = resize_in_place, .run = run_scatter_elements
#define SLICES .resize = resize_scatter_nd, .run = run_scatter_nd
#define NARROW_FLOATS .dtypes = TV_FLOATS_TO_32, .floats_as = TV_FLOAT32
#define INTEGERS .dtypes = TV_INTEGERS, .integers_as = TV_INT64

static const tv_kernel kernels[] = {
    {.op = "Scatter", ELEMENTS},
    {.op = "ScatterElements", .supports = replaces, ELEMENTS},
    {.op = "ScatterElements", NARROW_FLOATS, ELEMENTS},
    {.op = "ScatterElements", INTEGERS, ELEMENTS},
    {.op = "ScatterElements", ELEMENTS},
    {.op = "ScatterND", .supports = replaces, SLICES},
    {.op = "ScatterND", NARROW_FLOATS, SLICES},
    {.op = "ScatterND", INTEGERS, SLICES},
    {.op = "ScatterND", SLICES},
    {.op = "TensorScatter",
     .strided_inputs = TV_ALL_INPUTS,
     .resize = resize_in_place,
     .run = run_tensor_scatter},
};

TV_DEFINE_KERNELS(scatter, kernels);
