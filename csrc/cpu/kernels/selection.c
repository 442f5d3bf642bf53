// Compress, NonZero and Unique: the size of the output depends on the values.
#include "ops/selection.h"

#include <inttypes.h>

#include "base/checked.h"
#include "cpu/kernels/movement.h"
#include "cpu/kernels/ranking.h"
#include "tensor/strings.h"

// Reading or writing one item at a place of its own, in simple operations.
#define COST 4

// The input as (outer, length, inner), around the node's axis. Without an axis it is flat.
typedef struct slices {
  int axis;  // -1 if flat.
  int64_t outer;
  int64_t length;
  int64_t inner;
} slices;

static slices slices_of(const tv_node *node, const tv_tensor *input) {
  if (!tv_node_attribute(node, "axis")) {
    return (slices){-1, 1, tv_tensor_count(input), 1};
  }
  const int axis = tv_node_axis(node, input->rank);
  return (slices){axis, tv_dims_product(input->dims, 0, axis), input->dims[axis],
                  tv_dims_product(input->dims, axis + 1, input->rank)};
}

// Makes the first output of the slices at these positions.
static tv_status take_slices(const tv_call *call, const int64_t *positions, int64_t count) {
  const tv_tensor *input = call->inputs[0];
  const slices cut = slices_of(call->node, input);
  tv_tensor shape = *input;
  shape.dims[tv_max(cut.axis, 0)] = count;
  TV_TRY(tv_call_allocate(call, 0, cut.axis < 0 ? 1 : input->rank, shape.dims));
  const int64_t bytes = cut.inner * (int64_t)tv_dtype_size(input->dtype);
  char *target = call->outputs[0]->data;
  tv_pace pace = {.team = call->team};
  for (int64_t row = 0; row < cut.outer && bytes > 0 && count > 0; row++) {
    const char *source = (const char *)input->data + row * cut.length * bytes;
    for (int64_t index = 0; index < count; index++, target += bytes) {
      if (!tv_paced_move(&pace, target, source + positions[index] * bytes, (size_t)bytes)) {
        return TV_OK;
      }
    }
  }
  return TV_OK;
}

// `out_positions` has room for as many as there are flags.
static int64_t find_set_flags(const uint8_t *flags, int64_t count, int64_t *out_positions, tv_pace *pace) {
  int64_t found = 0;
  TV_FOR_PIECES (first, length, count, 1, pace) {
    for (int64_t index = first; index < first + length; index++) {
      out_positions[found] = index;
      found += flags[index] != 0;
    }
  }
  return found;
}

static tv_status resize_compress(tv_resize *resize) {
  resize->scratch_bytes = (size_t)resize->inputs[1]->dims[0] * sizeof(int64_t);
  return TV_OK;
}

static tv_status run_compress(const tv_call *call) {
  int64_t *positions = call->scratch;
  tv_pace pace = {.team = call->team};
  const int64_t count = find_set_flags(call->inputs[1]->data, call->inputs[1]->dims[0], positions, &pace);
  const int64_t length = slices_of(call->node, call->inputs[0]).length;
  if (count > 0 && positions[count - 1] >= length) {
    return tv_fail(TV_RUN_ERROR,
                   "the condition is true at %" PRId64 ", but there are only %" PRId64 " to choose from",
                   positions[count - 1], length);
  }
  return take_slices(call, positions, count);
}

// A complex number is two real ones.
static tv_dtype part_dtype(tv_dtype dtype) {
  if (dtype == TV_COMPLEX64) {
    return TV_FLOAT32;
  }
  return dtype == TV_COMPLEX128 ? TV_FLOAT64 : dtype;
}

static int64_t part_count(tv_dtype dtype) {
  return part_dtype(dtype) == dtype ? 1 : 2;
}

// `out_flags` has room for each part of each element.
static void flag_non_zeros(const tv_tensor *input, uint8_t *out_flags, tv_pace *pace) {
  const int64_t count = tv_tensor_count(input);
  if (input->dtype == TV_STRING) {
    for (int64_t index = 0; index < count && !tv_pace_stops(pace, COST); index++) {
      out_flags[index] = tv_string_length(((const tv_string *const *)input->data)[index]) > 0;
    }
    return;
  }
  const int64_t parts = part_count(input->dtype);
  tv_paced_convert(pace, count * parts, part_dtype(input->dtype), input->data, 1, TV_BOOL, out_flags, 1);
  for (int64_t index = 0; parts == 2 && index < count && !tv_pace_stops(pace, 1); index++) {
    out_flags[index] = out_flags[2 * index] | out_flags[2 * index + 1];
  }
}

static tv_status resize_non_zero(tv_resize *resize) {
  resize->scratch_bytes = (size_t)tv_tensor_count(resize->inputs[0]) * (sizeof(int64_t) + 2);
  return TV_OK;
}

static tv_status run_non_zero(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const int64_t total = tv_tensor_count(input);
  if (total == 0) {
    return tv_call_allocate(call, 0, 2, (const int64_t[]){input->rank, 0});
  }
  int64_t *positions = call->scratch;
  uint8_t *flags = (uint8_t *)(positions + total);
  tv_pace pace = {.team = call->team};
  flag_non_zeros(input, flags, &pace);
  const int64_t count = find_set_flags(flags, total, positions, &pace);
  TV_TRY(tv_call_allocate(call, 0, 2, (const int64_t[]){input->rank, count}));
  for (int axis = 0; axis < input->rank; axis++) {
    int64_t *coordinates = (int64_t *)call->outputs[0]->data + axis * count;
    const int64_t stride = tv_dims_product(input->dims, axis + 1, input->rank);
    if (stride <= 1) {
      tv_paced_copy(&pace, coordinates, positions, (size_t)count * sizeof *positions);
      tv_paced_zero(&pace, positions, (size_t)count * sizeof *positions);
      continue;
    }
    // Neighbours mostly share their coordinate, which saves the division.
    int64_t coordinate = 0;
    for (int64_t index = 0; index < count && !tv_pace_stops(&pace, 1); index++) {
      if ((uint64_t)(positions[index] - coordinate * stride) >= (uint64_t)stride) {
        coordinate = positions[index] / stride;
      }
      coordinates[index] = coordinate;
      positions[index] -= coordinate * stride;
    }
  }
  return TV_OK;
}

// Unique gives every element a key, sorts the slices by their last key, then by the one before, and so on,
// and finds equal slices side by side.
typedef struct unique_job {
  slices cut;  // With `inner` counting keys.
  uint64_t *keys;
  tv_ranked *items;
  tv_ranked *spare;
  int64_t *firsts;  // For each group of equal slices.
  int64_t *counts;
  int64_t *groups;  // For each slice.
  tv_pace *pace;
} unique_job;

static tv_status resize_unique(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  const size_t keys = (size_t)(tv_tensor_count(input) * part_count(input->dtype));
  const size_t length = (size_t)slices_of(resize->node, input).length;
  resize->scratch_bytes =
      2 * keys * sizeof(uint64_t) + length * (2 * sizeof(tv_ranked) + 3 * sizeof(int64_t));
  return TV_OK;
}

typedef const tv_string *const *string_list;

static int64_t string_cost(const tv_string *string) {
  return COST + (int64_t)tv_string_length(string);
}

// Merges each two neighbouring runs of `run` positions, which are sorted by their strings.
static void merge_runs(string_list strings, const uint64_t *source, int64_t count, int64_t run,
                       uint64_t *target, tv_pace *pace) {
  for (int64_t first = 0; first < count; first += 2 * run) {
    const int64_t middle = tv_min(first + run, count);
    const int64_t end = tv_min(middle + run, count);
    for (int64_t place = first, left = first, right = middle; place < end; place++) {
      const bool takes_left =
          right == end ||
          (left < middle && tv_string_compare(strings[source[left]], strings[source[right]]) <= 0);
      target[place] = source[takes_left ? left++ : right++];
      if (tv_pace_stops(pace, string_cost(strings[target[place]]))) {
        return;
      }
    }
  }
}

// A string's key is its rank. The sort is our own, since qsort cannot be interrupted.
static void key_strings(string_list strings, int64_t count, uint64_t *order, uint64_t *out_keys,
                        tv_pace *pace) {
  for (int64_t index = 0; index < count && !tv_pace_stops(pace, 1); index++) {
    order[index] = (uint64_t)index;
  }
  // Two passes at a time, so that the positions end where they began.
  for (int64_t run = 1; run < count && !tv_pace_stops(pace, 0); run *= 4) {
    merge_runs(strings, order, count, run, out_keys, pace);
    merge_runs(strings, out_keys, tv_pace_stops(pace, 0) ? 0 : count, 2 * run, order, pace);
  }
  uint64_t rank = 0;
  for (int64_t index = 0; index < count && !tv_pace_stops(pace, 0); index++) {
    pace->spent += string_cost(strings[order[index]]);
    rank += index > 0 && tv_string_compare(strings[order[index - 1]], strings[order[index]]) != 0;
    out_keys[order[index]] = rank;
  }
}

static uint64_t key_of(const unique_job *job, int64_t slice, int64_t row, int64_t item) {
  return job->keys[(row * job->cut.length + slice) * job->cut.inner + item];
}

static void sort_slices(const unique_job *job) {
  for (int64_t slice = 0; slice < job->cut.length && !tv_pace_stops(job->pace, 1); slice++) {
    job->items[slice].index = slice;
  }
  for (int64_t column = job->cut.outer * job->cut.inner - 1; column >= 0 && !tv_pace_stops(job->pace, COST);
       column--) {
    const int64_t row = column / job->cut.inner;
    const int64_t item = column % job->cut.inner;
    for (int64_t place = 0; place < job->cut.length && !tv_pace_stops(job->pace, COST); place++) {
      job->items[place].key = key_of(job, job->items[place].index, row, item);
    }
    tv_ranking_sort(job->items, job->spare, job->cut.length, job->pace);
  }
}

static bool same_slices(const unique_job *job, int64_t a, int64_t b) {
  for (int64_t row = 0; row < job->cut.outer && job->cut.inner > 0; row++) {
    for (int64_t item = 0; item < job->cut.inner; item++) {
      if (key_of(job, a, row, item) != key_of(job, b, row, item)) {
        return false;
      }
    }
  }
  return true;
}

// Numbers the groups in sorted order, or else in the order in which they first appear. Returns their count.
static int64_t number_groups(const unique_job *job, bool sorted) {
  // At first a slice's group is named by its first member, which the stable sort has put in front.
  const int64_t slice_cost = COST * (1 + job->cut.outer * job->cut.inner);
  int64_t leader = 0;
  for (int64_t place = 0; place < job->cut.length && !tv_pace_stops(job->pace, slice_cost); place++) {
    const int64_t slice = job->items[place].index;
    leader = place > 0 && same_slices(job, leader, slice) ? leader : slice;
    job->groups[slice] = leader;
  }
  int64_t count = 0;
  for (int64_t place = 0; place < job->cut.length && !tv_pace_stops(job->pace, COST); place++) {
    const int64_t slice = sorted ? job->items[place].index : place;
    if (job->groups[slice] == slice) {
      job->firsts[count] = slice;
      job->counts[count] = 0;
      job->groups[slice] = count++;
    } else {
      job->groups[slice] = job->groups[job->groups[slice]];
    }
    job->counts[job->groups[slice]]++;
  }
  return count;
}

static tv_status give_list(const tv_call *call, int output, const int64_t *items, int64_t count) {
  if (tv_call_output(call, output)) {
    TV_TRY(tv_call_allocate(call, output, 1, &count));
    tv_paced_copy(&(tv_pace){.team = call->team}, call->outputs[output]->data, items,
                  (size_t)count * sizeof *items);
  }
  return TV_OK;
}

static tv_status run_unique(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const int64_t key_count = tv_tensor_count(input) * part_count(input->dtype);
  tv_pace pace = {.team = call->team};
  unique_job job = {.cut = slices_of(call->node, input), .keys = call->scratch, .pace = &pace};
  const int64_t length = job.cut.length;
  int64_t count = 0;
  if (length > 0) {
    job.cut.inner *= part_count(input->dtype);
    job.items = (tv_ranked *)(job.keys + 2 * key_count);
    job.spare = job.items + length;
    job.firsts = (int64_t *)(job.spare + length);
    job.counts = job.firsts + length;
    job.groups = job.counts + length;
    if (input->dtype == TV_STRING) {
      key_strings((string_list)input->data, key_count, job.keys + key_count, job.keys, &pace);
    } else {
      const tv_dtype dtype = part_dtype(input->dtype);
      TV_FOR_PIECES (first, keys, key_count, 1, &pace) {
        tv_ranking_keys(dtype, (const char *)input->data + (size_t)first * tv_dtype_size(dtype), 1, keys,
                        job.keys + first);
      }
    }
    sort_slices(&job);
    count = number_groups(&job, tv_node_int(call->node, "sorted") != 0);
    TV_TRY(tv_team_outcome(call->team));
  }
  TV_TRY(give_list(call, TV_UNIQUE_FIRSTS, job.firsts, count));
  TV_TRY(give_list(call, TV_UNIQUE_INVERSE, job.groups, length));
  TV_TRY(give_list(call, TV_UNIQUE_COUNTS, job.counts, count));
  return tv_call_output(call, TV_UNIQUE_VALUES) ? take_slices(call, job.firsts, count) : TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Compress", .resize = resize_compress, .run = run_compress},
    {.op = "NonZero", .resize = resize_non_zero, .run = run_non_zero},
    {.op = "Unique", .resize = resize_unique, .run = run_unique},
};

TV_DEFINE_KERNELS(selection, kernels);
