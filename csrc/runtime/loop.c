// Loop and Scan.
//
// While the shapes stay the same a pass allocates nothing. The body's plan tells what it will give, so it
// writes each carried value into the memory of the pass before last, and each scan output into its row.
#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "ops/control.h"
#include "runtime/control.h"
#include "runtime/stacked_output.h"

typedef struct loop {
  const tv_call *call;
  const tv_body *body;
  tv_loop_counts counts;
  int first_result;  // Of the carried values: after a Loop's condition.
  tv_tensor *feed;
  tv_tensor *carried;  // Within the feed. These, and the scanned after them, own any storage that they have.
  tv_tensor *spares;
  tv_tensor *results;
  tv_tensor *foreseen;
  bool is_foreseen;  // For the feed's present shapes.
  tv_stack *stacks;
  uint8_t goes_on;
} loop;

static tv_status begin(const tv_call *call, tv_region *region, loop *state) {
  const tv_body *body = call->state;
  tv_loop_counts counts = tv_loop_count(call->node);
  *state = (loop){.call = call,
                  .body = body,
                  .counts = counts,
                  .first_result = body->output_count - counts.carried - counts.stacked};
  state->feed = TV_REGION_NEW(region, tv_tensor, body->input_count + counts.carried + 2 * body->output_count);
  state->stacks = TV_REGION_NEW(region, tv_stack, counts.stacked);
  if (!state->feed || !state->stacks) {
    return tv_out_of_memory();
  }
  state->spares = state->feed + body->input_count;
  state->carried = state->spares - call->node->capture_count - counts.scanned - counts.carried;
  state->results = state->spares + counts.carried;
  state->foreseen = state->results + body->output_count;
  tv_body_feed_captures(body, call->node, call->inputs, state->feed);
  return TV_OK;
}

static void clear(loop *state) {
  tv_release_all(state->carried, state->counts.carried + state->counts.scanned);
  tv_release_all(state->spares, state->counts.carried);
  tv_release_all(state->results, state->body->output_count);
  for (int index = 0; index < state->counts.stacked; index++) {
    tv_tensor_release(&state->stacks[index].rows);
  }
  state->is_foreseen = false;
}

static void start_with(loop *state, int index, const tv_tensor *value) {
  state->carried[index] = *value;
  tv_blob_retain(value->storage);
}

static void start_stacks(loop *state, int64_t limit, bool exact) {
  for (int index = 0; index < state->counts.stacked; index++) {
    state->stacks[index] = (tv_stack){.limit = limit, .exact = exact};
  }
}

static bool is_sized(const tv_tensor *foreseen) {
  return foreseen->rank != TV_UNKNOWN_RANK;
}

static tv_status provide_carried(const loop *state, const tv_tensor *foreseen, tv_tensor *spare,
                                 tv_tensor *result) {
  if (spare->kind == TV_TENSOR && spare->storage && atomic_load(&spare->storage->references) == 1 &&
      tv_tensor_same_shape(spare, foreseen)) {
    *result = *spare;
    spare->storage = NULL;
    return TV_OK;
  }
  tv_tensor_release(spare);
  *result = *foreseen;
  return is_sized(foreseen) ? tv_tensor_allocate(result, state->call->allocator) : TV_OK;
}

// Results that are left without data are allocated by the body.
static tv_status provide_results(loop *state) {
  if (!state->is_foreseen) {
    TV_TRY(tv_body_foresee(state->body, state->call->team, state->feed, state->foreseen, NULL));
    state->is_foreseen = true;
  }
  if (state->first_result && is_sized(state->foreseen) && tv_tensor_count(state->foreseen) == 1) {
    state->results[0] = state->foreseen[0];
    state->results[0].data = &state->goes_on;
  }
  int position = state->first_result;
  for (int index = 0; index < state->counts.carried; index++, position++) {
    TV_TRY(
        provide_carried(state, &state->foreseen[position], &state->spares[index], &state->results[position]));
  }
  for (int index = 0; index < state->counts.stacked; index++, position++) {
    if (is_sized(&state->foreseen[position])) {
      TV_TRY(tv_stack_extend(&state->stacks[index], &state->foreseen[position], state->call->allocator,
                             &state->results[position]));
    }
  }
  return TV_OK;
}

static tv_status read_scalar(const tv_tensor *tensor, const char *what, int64_t *value) {
  if (!tensor) {
    return TV_OK;
  }
  if (tv_tensor_count(tensor) != 1) {
    return tv_fail(TV_SHAPE_ERROR, "its %s is %s, but must have one element", what,
                   tv_tensor_phrase(tensor).text);
  }
  *value = tensor->dtype == TV_BOOL ? *(const uint8_t *)tensor->data : *(const int64_t *)tensor->data;
  return TV_OK;
}

static tv_status take_results(loop *state) {
  if (state->first_result) {
    int64_t condition = 0;
    TV_TRY(read_scalar(state->results, "body's condition", &condition));
    state->goes_on = condition != 0;
    tv_tensor_release(state->results);
  }
  tv_tensor *result = state->results + state->first_result;
  for (int index = 0; index < state->counts.carried; index++, result++) {
    state->is_foreseen &= tv_tensor_same_shape(result, &state->carried[index]);
    state->spares[index] = state->carried[index];
    state->carried[index] = *result;
    result->storage = NULL;
    result->data = NULL;
  }
  for (int index = 0; index < state->counts.stacked; index++, result++) {
    // A row that was written in place is borrowed.
    TV_TRY(result->storage ? tv_stack_push(&state->stacks[index], result, state->call) : TV_OK);
    tv_tensor_release(result);
  }
  return TV_OK;
}

static tv_status make_pass(loop *state, int64_t number) {
  TV_TRY(provide_results(state));
  tv_status status = tv_body_run(state->body, state->call, state->feed, state->results);
  if (status) {
    return tv_status_context(status, "pass %" PRId64, number);
  }
  TV_TRY(take_results(state));
  return tv_team_stops(state->call->team) ? tv_team_outcome(state->call->team) : TV_OK;
}

// After no pass at all, a scan output has the shape that a pass would have given it, with 0 for any size that
// cannot be told.
static tv_status shape_empty_stacks(loop *state) {
  if (state->counts.stacked == 0 || state->stacks[0].count > 0) {
    return TV_OK;
  }
  tv_status failure = tv_body_foresee(state->body, NULL, state->feed, state->foreseen, NULL);
  if (failure && tv_status_code(failure) == TV_LIMIT_ERROR) {
    return failure;
  }
  bool planned = !failure;
  tv_status_free(failure);
  const tv_graph *graph = tv_node_body(state->call->node, "body");
  for (int index = 0; index < state->counts.stacked; index++) {
    int position = state->first_result + state->counts.carried + index;
    const tv_type *type = &graph->outputs.items[position].value->fact.type;
    tv_tensor row = {.dtype = type->dtype, .rank = (int)tv_max(type->shape.rank, 0)};
    for (int axis = 0; axis < row.rank; axis++) {
      row.dims[axis] = tv_dim_is_known(type->shape.dims[axis]) ? type->shape.dims[axis].value : 0;
    }
    TV_TRY(tv_stack_shape(&state->stacks[index],
                          planned && is_sized(&state->foreseen[position]) ? &state->foreseen[position] : &row,
                          state->call->allocator));
  }
  return TV_OK;
}

static tv_status give_outputs(loop *state) {
  const tv_call *call = state->call;
  TV_TRY(shape_empty_stacks(state));
  for (int index = 0; index < state->counts.carried; index++) {
    TV_TRY(tv_call_give(call, index, &state->carried[index]));
  }
  for (int index = 0; index < state->counts.stacked; index++) {
    const tv_stack *stack = &state->stacks[index];
    int axis = 0;
    TV_TRY(
        tv_axis_normalize(tv_scan_setting(call->node, "scan_output_axes", index), stack->rows.rank, &axis));
    tv_tensor view = tv_stack_view(stack, axis, tv_scan_setting(call->node, "scan_output_directions", index));
    TV_TRY(tv_call_give(call, state->counts.carried + index, &view));
  }
  return TV_OK;
}

// The body's condition counts even where the node is given none: exporters write `break` that way.
static tv_status run_loop(loop *state, tv_region *region) {
  (void)region;
  const tv_call *call = state->call;
  int64_t limit = INT64_MAX;
  int64_t condition = 1;
  TV_TRY(read_scalar(tv_call_input(call, 0), "trip count", &limit));
  TV_TRY(read_scalar(tv_call_input(call, 1), "condition", &condition));
  start_stacks(state, tv_max(limit, 0), false);
  for (int index = 0; index < state->counts.carried; index++) {
    start_with(state, index, call->inputs[state->counts.fixed + index]);
  }
  int64_t number = 0;
  uint8_t holds = 1;
  const tv_graph *graph = tv_node_body(call->node, "body");
  for (int index = 0; index < state->counts.fixed; index++) {
    const tv_type *type = &graph->inputs.items[index]->fact.type;
    TV_TRY(tv_tensor_init(&state->feed[index], type->dtype, type->shape.rank, &(int64_t){1}));
    state->feed[index].data = index == 0 ? (void *)&number : &holds;
  }
  for (state->goes_on = condition != 0; state->goes_on && number < limit; number++) {
    TV_TRY(make_pass(state, number));
  }
  return give_outputs(state);
}

// A Scan's input, and how it is walked.
typedef struct track {
  tv_tensor tensor;
  int axis;
  bool reversed;
} track;

static tv_status check_length(int64_t size, int64_t *length) {
  if (*length >= 0 && size != *length) {
    return tv_fail(TV_SHAPE_ERROR, "its inputs must have one length, but have %" PRId64 " and %" PRId64,
                   *length, size);
  }
  *length = size;
  return TV_OK;
}

// A slice that is not dense goes through memory of its own.
static tv_status open_track(const loop *state, int index, const tv_tensor *input, track *opened,
                            int64_t *length) {
  const tv_node *node = state->call->node;
  opened->tensor = *input;
  opened->reversed =
      tv_scan_setting(node, state->counts.fixed ? "directions" : "scan_input_directions", index);
  TV_TRY(tv_axis_normalize(tv_scan_setting(node, "scan_input_axes", index), input->rank, &opened->axis));
  TV_TRY(check_length(input->dims[opened->axis], length));
  tv_tensor *slice = &state->carried[state->counts.carried + index];
  *slice = tv_tensor_slice_at(input, opened->axis, 0);
  bool dense = tv_tensor_is_dense(slice);
  tv_tensor_set_order(slice, tv_order_row_major());
  return dense ? TV_OK : tv_tensor_allocate(slice, state->call->allocator);
}

static tv_status walk_tracks(loop *state, const track *tracks, int64_t length) {
  for (int64_t number = 0; number < length; number++) {
    for (int index = 0; index < state->counts.scanned; index++) {
      const track *walked = &tracks[index];
      tv_tensor slice =
          tv_tensor_slice_at(&walked->tensor, walked->axis, walked->reversed ? length - 1 - number : number);
      tv_tensor *fed = &state->carried[state->counts.carried + index];
      if (fed->storage) {
        tv_tensor_copy(&slice, fed, state->call->team);
      } else {
        fed->data = slice.data;
      }
    }
    TV_TRY(tv_team_outcome(state->call->team));
    TV_TRY(make_pass(state, number));
  }
  return TV_OK;
}

// Starts a scan on the node's inputs or, before opset 9, on those of one item of the batch.
static tv_status start_scan(loop *state, int64_t item, track *tracks, int64_t *out_length) {
  const tv_loop_counts *counts = &state->counts;
  *out_length = -1;
  for (int index = 0; index < counts->carried + counts->scanned; index++) {
    const tv_tensor *given = state->call->inputs[counts->fixed + index];
    tv_tensor input = counts->fixed ? tv_tensor_slice_at(given, 0, item) : *given;
    if (index < counts->carried) {
      start_with(state, index, &input);
    } else {
      TV_TRY(
          open_track(state, index - counts->carried, &input, &tracks[index - counts->carried], out_length));
    }
  }
  start_stacks(state, *out_length, true);
  return TV_OK;
}

// Past an item's own length, its scan outputs are zeros.
static tv_status scan_item(loop *state, int64_t item, track *tracks, tv_stack *batches) {
  const tv_tensor *lengths = tv_call_input(state->call, 0);
  int64_t longest = 0;
  TV_TRY(start_scan(state, item, tracks, &longest));
  int64_t length = lengths ? tv_tensor_get_int(lengths, item) : longest;
  if (length < 0 || length > longest) {
    return tv_fail(TV_RUN_ERROR, "a sequence length is %" PRId64 ", but must be from 0 to %" PRId64, length,
                   longest);
  }
  TV_TRY(walk_tracks(state, tracks, length));
  TV_TRY(shape_empty_stacks(state));
  for (int index = 0; index < state->counts.carried; index++) {
    TV_TRY(tv_stack_push(&batches[index], &state->carried[index], state->call));
  }
  for (int index = 0; index < state->counts.stacked; index++) {
    const tv_tensor *rows = &state->stacks[index].rows;
    size_t written = longest > 0 ? tv_tensor_bytes(rows) / (size_t)longest * (size_t)length : 0;
    memset((char *)rows->data + written, 0, tv_tensor_bytes(rows) - written);
    TV_TRY(tv_stack_push(&batches[state->counts.carried + index], rows, state->call));
  }
  clear(state);
  return TV_OK;
}

static tv_status scan_batch(loop *state, track *tracks, tv_stack *batches) {
  const tv_call *call = state->call;
  int64_t size = call->inputs[0] ? tv_tensor_count(call->inputs[0]) : -1;
  for (int index = 1; index < call->input_count; index++) {
    TV_TRY(call->inputs[index]->rank > 0 ? check_length(call->inputs[index]->dims[0], &size)
                                         : tv_fail(TV_SHAPE_ERROR, "input %d has no batch axis", index));
  }
  if (size == 0) {
    return tv_fail(TV_UNSUPPORTED, "an empty batch needs opset 9 or later");
  }
  for (int index = 0; index < state->body->output_count; index++) {
    batches[index] = (tv_stack){.limit = size, .exact = true};
  }
  for (int64_t item = 0; item < size; item++) {
    TV_TRY(scan_item(state, item, tracks, batches));
  }
  for (int index = 0; index < state->body->output_count; index++) {
    TV_TRY(tv_call_give(call, index, &batches[index].rows));
  }
  return TV_OK;
}

static tv_status run_scan(loop *state, tv_region *region) {
  track *tracks = TV_REGION_NEW(region, track, state->counts.scanned);
  int batch_count = state->counts.fixed ? state->body->output_count : 0;
  tv_stack *batches = TV_REGION_NEW(region, tv_stack, batch_count);
  if (!tracks || !batches) {
    return tv_out_of_memory();
  }
  if (state->counts.fixed) {
    tv_status status = scan_batch(state, tracks, batches);
    for (int index = 0; index < batch_count; index++) {
      tv_tensor_release(&batches[index].rows);
    }
    return status;
  }
  int64_t length = 0;
  TV_TRY(start_scan(state, 0, tracks, &length));
  TV_TRY(walk_tracks(state, tracks, length));
  return give_outputs(state);
}

static tv_status run_with(const tv_call *call, tv_status (*run)(loop *state, tv_region *region)) {
  _Alignas(TV_ALIGNMENT) char buffer[TV_BODY_STACK_BYTES];
  tv_region region = tv_region_over(buffer, sizeof buffer);
  loop state;
  tv_status status = begin(call, &region, &state);
  if (!status) {
    status = run(&state, &region);
    clear(&state);
  }
  tv_region_free(&region);
  return status;
}

tv_status tv_run_loop(const tv_call *call) {
  return run_with(call, run_loop);
}

tv_status tv_run_scan(const tv_call *call) {
  return run_with(call, run_scan);
}
