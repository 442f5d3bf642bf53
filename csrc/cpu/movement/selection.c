// Compress, NonZero and Unique: the size of the output depends on the values.
#include "ops/selection.h"

#include <inttypes.h>

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/ranking.h"
#include "tensor/strings.h"

// Reading or writing one item at a place of its own, in simple operations.
#define COST 4
// Compress and NonZero first count, and then find the positions of this many elements at a time.
#define PIECE 1024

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

static tv_status allocate_slices(const tv_call *call, slices cut, int64_t count) {
  tv_tensor shape = *call->inputs[0];
  shape.dims[tv_max(cut.axis, 0)] = count;
  return tv_call_allocate(call, 0, cut.axis < 0 ? 1 : shape.rank, shape.dims);
}

// Copies the slices at these positions into the first output, from its slice `done` on.
static void take_slices(const tv_call *call, slices cut, const int64_t *positions, int64_t count,
                        int64_t done, tv_pace *pace) {
  const tv_tensor *input = call->inputs[0];
  const tv_tensor *output = call->outputs[0];
  const int64_t bytes = cut.inner * (int64_t)tv_dtype_size(input->dtype);
  for (int64_t row = 0; row < cut.outer && bytes > 0 && count > 0; row++) {
    const char *source = (const char *)input->data + row * cut.length * bytes;
    char *target = (char *)output->data + (row * output->dims[tv_max(cut.axis, 0)] + done) * bytes;
    for (int64_t index = 0; index < count; index++, target += bytes) {
      if (!tv_paced_move(pace, target, source + positions[index] * bytes, (size_t)bytes)) {
        return;
      }
    }
  }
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

// Flags which of the PIECE elements from `first` on are not zero, and returns how many elements there were.
static int64_t flag_non_zeros(const tv_tensor *input, int64_t first, uint8_t out_flags[2 * PIECE]) {
  const int64_t count = tv_min(PIECE, tv_tensor_count(input) - first);
  const void *elements = (const char *)input->data + (size_t)first * tv_dtype_size(input->dtype);
  if (input->dtype == TV_STRING) {
    for (int64_t index = 0; index < count; index++) {
      out_flags[index] = tv_string_length(((const tv_string *const *)elements)[index]) > 0;
    }
    return count;
  }
  const int64_t parts = part_count(input->dtype);
  tv_dtype_convert(count * parts, part_dtype(input->dtype), elements, 1, TV_BOOL, out_flags, 1);
  for (int64_t index = 0; parts == 2 && index < count; index++) {
    out_flags[index] = out_flags[2 * index] | out_flags[2 * index + 1];
  }
  return count;
}

static int64_t count_non_zeros(const tv_tensor *input, tv_pace *pace) {
  int64_t found = 0;
  for (int64_t first = 0; first < tv_tensor_count(input) && !tv_pace_stops(pace, PIECE); first += PIECE) {
    uint8_t flags[2 * PIECE];
    const int64_t count = flag_non_zeros(input, first, flags);
    memset(flags + count, 0, (size_t)(PIECE - count));
    uint16_t in_piece = 0;
    for (int index = 0; index < PIECE; index++) {
      in_piece += flags[index] != 0;
    }
    found += in_piece;
  }
  return found;
}

// Lists at most `most` positions within a piece, and returns their number.
static int64_t find_non_zeros(const tv_tensor *input, int64_t first, int64_t most,
                              int64_t out_positions[PIECE]) {
  uint8_t flags[2 * PIECE];
  const int64_t count = flag_non_zeros(input, first, flags);
  int64_t found = 0;
  for (int64_t index = 0; index < count; index++) {
    out_positions[found] = first + index;
    found += flags[index] != 0;
  }
  return tv_min(found, most);
}

// A caller may write into a fed array between the two passes, and then part of the output is unwritten.
static tv_status check_all_found(const tv_call *call, int64_t found, int64_t counted) {
  TV_TRY(tv_team_outcome(call->team));
  return found == counted ? TV_OK : tv_fail(TV_RUN_ERROR, "its input changed during the run");
}

static tv_status run_compress(const tv_call *call) {
  const tv_tensor *condition = call->inputs[1];
  const slices cut = slices_of(call->node, call->inputs[0]);
  tv_pace pace = {.team = call->team};
  const int64_t count = count_non_zeros(condition, &pace);
  TV_TRY(allocate_slices(call, cut, count));
  int64_t done = 0;
  for (int64_t first = 0; first < condition->dims[0] && !tv_pace_stops(&pace, PIECE); first += PIECE) {
    int64_t positions[PIECE];
    const int64_t found = find_non_zeros(condition, first, count - done, positions);
    if (found > 0 && positions[found - 1] >= cut.length) {
      return tv_fail(TV_RUN_ERROR,
                     "the condition is true at %" PRId64 ", but there are only %" PRId64 " to choose from",
                     positions[found - 1], cut.length);
    }
    take_slices(call, cut, positions, found, done, &pace);
    done += found;
  }
  return check_all_found(call, done, count);
}

// Takes one axis's coordinates out of the positions.
static void split_off(int64_t *positions, int64_t count, int64_t stride, int64_t *out_coordinates) {
  if (stride == 1) {
    memcpy(out_coordinates, positions, (size_t)count * sizeof *positions);
    memset(positions, 0, (size_t)count * sizeof *positions);
    return;
  }
  // Neighbours mostly share their coordinate, which saves the division.
  int64_t coordinate = 0;
  for (int64_t index = 0; index < count; index++) {
    if ((uint64_t)(positions[index] - coordinate * stride) >= (uint64_t)stride) {
      coordinate = positions[index] / stride;
    }
    out_coordinates[index] = coordinate;
    positions[index] -= coordinate * stride;
  }
}

static tv_status run_non_zero(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  tv_pace pace = {.team = call->team};
  const int64_t count = count_non_zeros(input, &pace);
  TV_TRY(tv_call_allocate(call, 0, 2, (const int64_t[]){input->rank, count}));
  int64_t done = 0;
  for (int64_t first = 0; first < tv_tensor_count(input) && !tv_pace_stops(&pace, PIECE); first += PIECE) {
    int64_t positions[PIECE];
    const int64_t found = find_non_zeros(input, first, count - done, positions);
    for (int axis = 0; axis < input->rank && found > 0; axis++) {
      split_off(positions, found, tv_dims_product(input->dims, axis + 1, input->rank),
                (int64_t *)call->outputs[0]->data + axis * count + done);
    }
    done += found;
  }
  return check_all_found(call, done, count);
}

// Unique gives every element a key, sorts the slices by their last key, then by the one before, and so on,
// and finds equal slices side by side. Of many narrow elements, it sorts only the first with each bit
// pattern.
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

// The bit patterns of a flat input, in the order in which they first appear.
typedef struct census {
  int64_t count;
  int64_t *numbers;  // For each possible pattern: its place in these lists plus one, or 0.
  int64_t *positions;
  int64_t *repeats;
} census;

// The number of possible patterns, if a census is worth taking, and otherwise 0.
static int64_t pattern_count(const tv_node *node, const tv_tensor *input) {
  const size_t size = tv_dtype_size(input->dtype);
  const int64_t patterns = size <= sizeof(uint16_t) ? (int64_t)1 << (8 * size) : 0;
  return tv_tensor_count(input) > patterns && tv_tensor_count(input) == slices_of(node, input).length
             ? patterns
             : 0;
}

static int64_t pattern_at(const tv_tensor *input, bool is_byte, int64_t index) {
  return is_byte ? ((const uint8_t *)input->data)[index] : ((const uint16_t *)input->data)[index];
}

static census take_census(const tv_tensor *input, int64_t patterns, int64_t *memory, tv_pace *pace) {
  census found = {0, memory, memory + patterns, memory + 2 * patterns};
  const bool is_byte = tv_dtype_size(input->dtype) == 1;
  memset(memory, 0, 3 * (size_t)patterns * sizeof *memory);
  TV_FOR_PIECES (first, length, tv_tensor_count(input), COST, pace) {
    for (int64_t index = first; index < first + length; index++) {
      int64_t *number = &found.numbers[pattern_at(input, is_byte, index)];
      if (*number == 0) {
        found.positions[found.count] = index;
        *number = ++found.count;
      }
      found.repeats[*number - 1]++;
    }
  }
  return found;
}

static tv_status resize_unique(tv_resize *resize) {
  const tv_tensor *input = resize->inputs[0];
  const size_t patterns = (size_t)pattern_count(resize->node, input);
  const size_t keys = patterns > 0 ? patterns : (size_t)(tv_tensor_count(input) * part_count(input->dtype));
  const size_t length = patterns > 0 ? patterns : (size_t)slices_of(resize->node, input).length;
  resize->scratch_bytes =
      (3 * patterns + 2 * keys) * sizeof(uint64_t) + length * (2 * sizeof(tv_ranked) + 3 * sizeof(int64_t));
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
                  items != NULL ? (size_t)count * sizeof *items : 0);
  }
  return TV_OK;
}

static void make_keys(const tv_tensor *input, const census *sample, const unique_job *job) {
  const int64_t key_count = job->cut.outer * job->cut.length * job->cut.inner;
  const tv_dtype dtype = part_dtype(input->dtype);
  if (input->dtype == TV_STRING) {
    key_strings((string_list)input->data, key_count, job->keys + key_count, job->keys, job->pace);
    return;
  }
  for (int64_t index = 0; index < sample->count; index++) {
    tv_ranking_keys(dtype,
                    (const char *)input->data + (size_t)sample->positions[index] * tv_dtype_size(dtype), 1, 1,
                    job->keys + index);
  }
  TV_FOR_PIECES (first, keys, sample->count > 0 ? 0 : key_count, 1, job->pace) {
    tv_ranking_keys(dtype, (const char *)input->data + (size_t)first * tv_dtype_size(dtype), 1, keys,
                    job->keys + first);
  }
}

// Turns the groups of patterns into groups of elements, and gives the inverse.
static tv_status expand_census(const tv_call *call, const census *sample, const unique_job *job,
                               int64_t groups) {
  const tv_tensor *input = call->inputs[0];
  const int64_t count = tv_tensor_count(input);
  const bool is_byte = tv_dtype_size(input->dtype) == 1;
  for (int64_t group = 0; group < groups; group++) {
    job->firsts[group] = sample->positions[job->firsts[group]];
    job->counts[group] = 0;
  }
  for (int64_t index = 0; index < sample->count; index++) {
    job->counts[job->groups[index]] += sample->repeats[index];
  }
  if (tv_call_output(call, TV_UNIQUE_INVERSE) == NULL) {
    return TV_OK;
  }
  TV_TRY(tv_call_allocate(call, TV_UNIQUE_INVERSE, 1, &count));
  int64_t *inverse = call->outputs[TV_UNIQUE_INVERSE]->data;
  for (int64_t index = 0; index < count && !tv_pace_stops(job->pace, COST); index++) {
    // A caller may have written a new pattern meanwhile.
    inverse[index] = job->groups[tv_max(sample->numbers[pattern_at(input, is_byte, index)] - 1, 0)];
  }
  return TV_OK;
}

static tv_status run_unique(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const slices cut = slices_of(call->node, input);
  const int64_t patterns = pattern_count(call->node, input);
  tv_pace pace = {.team = call->team};
  const census sample = patterns > 0 ? take_census(input, patterns, call->scratch, &pace) : (census){0};
  const int64_t length = patterns > 0 ? sample.count : cut.length;
  unique_job job = {.cut = {cut.axis, cut.outer, length, cut.inner * part_count(input->dtype)},
                    .pace = &pace};
  int64_t count = 0;
  if (length > 0) {
    job.keys = (uint64_t *)call->scratch + 3 * patterns;
    job.items = (tv_ranked *)(job.keys + 2 * job.cut.outer * length * job.cut.inner);
    job.spare = job.items + length;
    job.firsts = (int64_t *)(job.spare + length);
    job.counts = job.firsts + length;
    job.groups = job.counts + length;
    make_keys(input, &sample, &job);
    sort_slices(&job);
    count = number_groups(&job, tv_node_int(call->node, "sorted") != 0);
  }
  TV_TRY(tv_team_outcome(call->team));
  TV_TRY(sample.count > 0 ? expand_census(call, &sample, &job, count)
                          : give_list(call, TV_UNIQUE_INVERSE, job.groups, length));
  TV_TRY(give_list(call, TV_UNIQUE_FIRSTS, job.firsts, count));
  TV_TRY(give_list(call, TV_UNIQUE_COUNTS, job.counts, count));
  if (tv_call_output(call, TV_UNIQUE_VALUES)) {
    TV_TRY(allocate_slices(call, cut, count));
    take_slices(call, cut, job.firsts, count, 0, &pace);
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Compress", .run = run_compress},
    {.op = "NonZero", .run = run_non_zero},
    {.op = "Unique", .resize = resize_unique, .run = run_unique},
};

TV_DEFINE_KERNELS(selection, kernels);
