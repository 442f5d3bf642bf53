// Truncating a state undoes runs only if they did nothing but append. A recurrent value cannot go back, and a
// sliding window has lost the positions that it would need. So each run records what it did to each value.
#include <inttypes.h>

#include "base/checked.h"
#include "runtime/state.h"
#include "tensor/strings.h"
#include "tensor/walk.h"

// A change that no growth goes with lies at no length, so no truncation is sure to leave it in place.
#define AT_NO_LENGTH INT64_MAX

typedef struct comparison {
  tv_dtype dtype;
  bool differs;
} comparison;

static void compare_row(void *context, int64_t count, void *const *data, const int64_t *strides) {
  comparison *outcome = context;
  const int64_t size = (int64_t)tv_dtype_size(outcome->dtype);
  const int64_t step = outcome->dtype != TV_STRING && strides[0] == 1 && strides[1] == 1 ? count : 1;
  for (int64_t index = 0; index < count && !outcome->differs; index += step) {
    const void *a = (const char *)data[0] + index * strides[0] * size;
    const void *b = (const char *)data[1] + index * strides[1] * size;
    outcome->differs = outcome->dtype == TV_STRING ? tv_string_compare(*(const tv_string *const *)a,
                                                                       *(const tv_string *const *)b) != 0
                                                   : memcmp(a, b, (size_t)(step * size)) != 0;
  }
}

// Whether the value is what it was, perhaps with more appended.
static bool continues(const tv_carried *item, const tv_tensor *past) {
  tv_tensor start = item->value;
  if (start.rank != past->rank) {
    return false;
  }
  if (item->is_cache && (item->succession == TV_APPENDED || past->dims[item->axis] == 0)) {
    return true;
  }
  if (item->is_cache) {
    start.dims[item->axis] = tv_min(start.dims[item->axis], past->dims[item->axis]);
  }
  comparison outcome = {start.dtype, !tv_tensor_same_shape(&start, past)};
  if (!outcome.differs && start.data != past->data) {
    tv_walk walk;
    tv_walk_init(&walk, (const tv_tensor *[]){&start, past}, 2);
    tv_walk_range(&walk, (void *[]){start.data, past->data}, 0, walk.count, compare_row, &outcome);
  }
  return !outcome.differs;
}

static int64_t length_of(const tv_carried *item, const tv_tensor *value) {
  return value->data && item->axis < value->rank ? value->dims[item->axis] : 0;
}

void tv_state_record(tv_state *state, const tv_past *pasts) {
  bool has_caches = false;
  bool has_grown = false;
  int64_t before = 0;
  int64_t after = 0;
  for (size_t index = 0; index < state->count; index++) {
    const tv_carried *item = &state->items[index];
    has_caches |= item->is_cache;
    if (item->is_cache && length_of(item, &item->value) > length_of(item, pasts[index].value)) {
      has_grown = true;
      before = tv_max(before, length_of(item, pasts[index].value));
      after = tv_max(after, length_of(item, &item->value));
    }
  }
  const int64_t moment = has_grown ? after : AT_NO_LENGTH;
  for (size_t index = 0; has_caches && index < state->count; index++) {
    tv_carried *item = &state->items[index];
    const tv_past *past = &pasts[index];
    const bool is_continued = continues(item, past->value);
    if (item->is_cache) {
      item->was_rewritten = !is_continued || (item->was_rewritten && !past->was_fed);
      if (is_continued && has_grown && length_of(item, &item->value) == length_of(item, past->value)) {
        item->is_cache = false;
        item->changed_at = past->was_fed ? after : before;
      }
    } else if (tv_succession_keeps(item->succession) && (past->was_fed || (has_grown && before == 0))) {
      item->changed_at = 0;  // It was set before the first position.
    } else if (!is_continued || past->was_fed || item->changed_at == AT_NO_LENGTH) {
      item->changed_at = moment;
    }
  }
}

tv_status tv_state_assign(const tv_state *state, size_t index, const tv_tensor *value, tv_state **out_next) {
  tv_carried item = state->items[index];
  item.value = *value;
  if (item.is_cache) {
    // Only the graph can vouch that this is no window that has moved.
    item.was_rewritten = item.succession != TV_APPENDED && length_of(&item, value) > 0;
  } else {
    item.changed_at = tv_succession_keeps(item.succession) ? 0 : AT_NO_LENGTH;
  }
  return tv_state_restore(state, index, &item, out_next);
}

int64_t tv_state_length(const tv_state *state) {
  int64_t longest = 0;
  for (size_t index = 0; index < state->count; index++) {
    const tv_carried *item = &state->items[index];
    longest = tv_max(longest, item->is_cache ? length_of(item, &item->value) : 0);
  }
  return longest;
}

// `whole` is the length of the first cache.
static tv_status check_item(const tv_carried *item, int64_t whole, int64_t length) {
  if (!item->is_cache && item->changed_at > length) {
    return tv_fail(
        TV_INPUT_ERROR,
        "it has changed since the state had length %" PRId64
        ", and a recurrent value cannot be rewound; keep a copy from that point, or reset the state",
        length);
  }
  if (item->is_cache && length > 0 && item->was_rewritten) {
    return tv_fail(TV_INPUT_ERROR,
                   "its earlier positions have changed, as in a sliding window, or were assigned, so it "
                   "cannot be truncated; keep a copy from the point to go back to, or reset the state");
  }
  if (item->is_cache && length > 0 && length_of(item, &item->value) != whole) {
    return tv_fail(TV_INPUT_ERROR,
                   "it has length %" PRId64 " where another cache has %" PRId64
                   ", so they cannot be truncated together; keep a copy from the point to go back to, or "
                   "reset the state",
                   length_of(item, &item->value), whole);
  }
  return TV_OK;
}

tv_status tv_state_truncate(const tv_state *state, int64_t length, int *out_culprit, tv_state **out_next) {
  *out_culprit = -1;
  int64_t whole = -1;
  for (size_t index = 0; whole < 0 && index < state->count; index++) {
    const tv_carried *item = &state->items[index];
    whole = item->is_cache ? length_of(item, &item->value) : -1;
  }
  if (whole < 0) {
    return tv_fail(TV_INPUT_ERROR,
                   "nothing in this state grows, so it cannot be truncated; keep a copy, or reset the state");
  }
  if (length < 0 || length > tv_state_length(state)) {
    return tv_fail(TV_INPUT_ERROR, "the state has length %" PRId64 ", so it cannot be truncated to %" PRId64,
                   tv_state_length(state), length);
  }
  for (size_t index = 0; index < state->count; index++) {
    *out_culprit = (int)index;
    TV_TRY(check_item(&state->items[index], whole, length));
  }
  *out_culprit = -1;
  TV_TRY(tv_state_share(state, out_next));
  for (size_t index = 0; index < state->count; index++) {
    tv_carried *item = &(*out_next)->items[index];
    if (item->is_cache) {
      item->value.dims[item->axis] = length;
      item->was_rewritten = false;
    }
  }
  return TV_OK;
}
