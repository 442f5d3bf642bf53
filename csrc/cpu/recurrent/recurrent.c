// LSTM, GRU and RNN.
//
// The input's share of every gate at every step is one large product, made first. Then the sequences advance
// step by step. Directions, and slices of a batch, are independent and go to different threads; a lone
// sequence has the threads share each step's product instead. In int8, the input is rounded once, and the
// state before each step; the state itself stays in floats.
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/convert.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/common/scratch.h"
#include "cpu/common/staging.h"
#include "cpu/gemm/rounded.h"
#include "cpu/recurrent/recurrent_cell.h"
#include "cpu/recurrent/recurrent_weights.h"

// A smaller slice of the batch would wait for the weights, rather than multiply.
enum { LEAST_SLICE = 4 };
// Of a step of one sequence, apart from its gates, in simple operations.
enum { STEP_COST = 64 };

typedef struct recurrent_state {
  tv_constant *constants[2];  // W and R, or NULL where they are fed.
  tv_cell cell;
  tv_gate_functions functions;
  tv_cell_setting setting;
  bool reverses;
  bool batch_first;
  bool resets_late;
} recurrent_state;

typedef struct recurrent_plan {
  tv_dtype dtype;  // To compute in.
  int64_t steps;
  int64_t batch;
  int64_t hidden;
  int64_t width;  // Of all gates.
  tv_recurrent_weights weights[2];
  // Offsets in the scratch memory. Each area has a part for each direction.
  size_t packed_offsets[2];
  size_t rounded_offsets[2];  // The rows that W and R multiply in int8. The directions share the first.
  size_t bias_offset;
  size_t inputs_offset;
  size_t gates_offset;
  size_t h_offset;
  size_t c_offset;
} recurrent_plan;

static tv_status prepare_recurrent(tv_prepare *prepare) {
  const tv_node *node = prepare->node;
  recurrent_state *state = prepare->state;
  *state = (recurrent_state){
      .constants = {tv_prepare_take(prepare, TV_RECURRENT_W), tv_prepare_take(prepare, TV_RECURRENT_R)},
      .cell = tv_recurrent_cell(node),
      .setting = {.clip = tv_recurrent_clip(node), .couples_gates = tv_node_int(node, "input_forget") != 0},
      .reverses = tv_node_text_is(node, "direction", "reverse"),
      .batch_first = tv_node_int(node, "layout") != 0,
      .resets_late = tv_node_int(node, "linear_before_reset") != 0};
  return tv_recurrent_functions(node, &state->functions);
}

// Each of so many sets of rows is multiplied by W, or by R. The kernel is chosen for a whole set, so that it
// does not depend on how the threads cut a batch.
static tv_status plan_weights(tv_resize *resize, int which, tv_dtype a_dtype, int64_t rows, int64_t sets) {
  recurrent_plan *plan = resize->plan;
  tv_recurrent_weights *weights = &plan->weights[which];
  const tv_constant *constant = ((const recurrent_state *)resize->state)->constants[which];
  TV_TRY(tv_recurrent_weights_plan(resize, TV_RECURRENT_W + which, constant, a_dtype, plan->dtype, rows,
                                   weights));
  plan->packed_offsets[which] = tv_scratch_reserve(resize, constant == NULL ? weights->packed_bytes : 0);
  const int64_t row_bytes =
      tv_recurrent_weights_round(weights) ? tv_rounded_row_bytes(&weights->matrices.blocks) : 0;
  plan->rounded_offsets[which] = tv_scratch_reserve(resize, (size_t)(sets * rows * row_bytes));
  return TV_OK;
}

static tv_status resize_recurrent(tv_resize *resize) {
  const recurrent_state *state = resize->state;
  recurrent_plan *plan = resize->plan;
  const tv_tensor *x = resize->inputs[TV_RECURRENT_X];
  const tv_tensor *r = resize->inputs[TV_RECURRENT_R];
  const tv_dtype dtype = x->dtype;
  const int64_t directions = r->dims[0];
  const int64_t apart = state->cell == TV_CELL_GRU ? r->dims[2] : 0;
  *plan = (recurrent_plan){
      .dtype = dtype,
      .steps = x->dims[state->batch_first ? 1 : 0],
      .batch = x->dims[state->batch_first ? 0 : 1],
      .hidden = r->dims[2],
      .width = r->dims[1],
      .weights = {{.matrices = {directions, x->dims[2], .columns = {r->dims[1], 0}}},
                  {.matrices = {directions, r->dims[2], .columns = {r->dims[1] - apart, apart}}}}};
  tv_tensor all_gates;
  TV_TRY(
      tv_tensor_init(&all_gates, dtype, 4, (int64_t[]){directions, plan->steps, plan->batch, plan->width}));
  tv_staging_keep_input(resize, TV_RECURRENT_X);
  tv_staging_keep_output(resize, 0);
  // W comes last, so that the step is named for its kernel.
  TV_TRY(plan_weights(resize, 1, dtype, plan->batch, directions));
  TV_TRY(plan_weights(resize, 0, x->dtype, plan->steps * plan->batch, 1));
  const size_t size = (size_t)directions * tv_dtype_size(dtype);
  plan->bias_offset = tv_scratch_reserve(resize, (size_t)plan->width * size);
  plan->inputs_offset = tv_scratch_reserve(resize, tv_tensor_bytes(&all_gates));
  plan->gates_offset = tv_scratch_reserve(resize, (size_t)(plan->batch * plan->width) * size);
  plan->h_offset = tv_scratch_reserve(resize, (size_t)(plan->batch * plan->hidden) * size);
  plan->c_offset = tv_scratch_reserve(resize, (size_t)(plan->batch * plan->hidden) * size);
  resize->flops = 2 * (double)tv_tensor_count(&all_gates) * (double)(x->dims[2] + plan->hidden);
  return TV_OK;
}

typedef struct recurrent_job {
  const tv_call *call;
  const recurrent_state *state;
  const recurrent_plan *plan;
  tv_dtype dtype;
  tv_recurrent_weights weights[2];  // Packed, even if they are fed.
  const int32_t *lengths;
  int64_t slices;
} recurrent_job;

static void *scratch_at(const recurrent_job *job, size_t offset, int64_t index) {
  return tv_real_address((char *)job->call->scratch + offset, job->dtype, index);
}

static const void *input_at(const recurrent_job *job, int input, int64_t index) {
  const tv_tensor *tensor = tv_call_input(job->call, input);
  return tensor != NULL ? tv_real_address(tensor->data, job->dtype, index) : NULL;
}

static int64_t length_of(const recurrent_job *job, int64_t sequence) {
  return job->lengths != NULL ? job->lengths[sequence] : job->plan->steps;
}

// Dense rows of floats as the A of W or of R. If they are rounded, that is from row `first` of their area on.
static tv_rows take_rows(const recurrent_job *job, int which, tv_dtype dtype, const void *data, int64_t first,
                         int64_t rows, tv_team *team) {
  const tv_gate_matrices *matrices = &job->weights[which].matrices;
  const tv_rows given = {dtype, data, {matrices->depth, NULL}};
  if (!tv_recurrent_weights_round(&job->weights[which])) {
    return given;
  }
  char *rounded = (char *)job->call->scratch + job->plan->rounded_offsets[which] +
                  first * tv_rounded_row_bytes(&matrices->blocks);
  tv_gemm_round(&matrices->blocks, given, rows, rounded, team);
  return tv_rounded_rows(&matrices->blocks, rounded);
}

// Both biases go in here, except the one that a GRU's reset gate is to multiply.
static void project_inputs(const recurrent_job *job, int64_t direction, tv_rows x) {
  const recurrent_plan *plan = job->plan;
  const void *given = input_at(job, TV_RECURRENT_B, direction * 2 * plan->width);
  void *bias = given != NULL ? scratch_at(job, plan->bias_offset, direction * plan->width) : NULL;
  const int64_t joined = job->state->resets_late ? plan->weights[1].matrices.columns[0] : plan->width;
  for (int64_t i = 0; given != NULL && i < plan->width; i++) {
    tv_real_store(bias, job->dtype, i,
                  tv_real_load(given, job->dtype, i) +
                      (i < joined ? tv_real_load(given, job->dtype, plan->width + i) : 0));
  }
  const int64_t rows = plan->steps * plan->batch;
  tv_gemm gemm = tv_recurrent_product(&job->weights[0], direction, 0, x, rows,
                                      scratch_at(job, plan->inputs_offset, direction * rows * plan->width));
  gemm.bias = bias;
  tv_gemm_lend(&gemm, job->call);
  tv_gemm_run(&gemm, NULL);
}

// A slice of the batch, in one direction, at one step.
typedef struct slice {
  int64_t direction;
  int64_t first;
  int64_t end;
  int64_t step;
  tv_cell_setting setting;
  tv_pace *pace;  // Its team is for the step's products too.
  int worker;     // Whose scratch memory is the first of that team's.
} slice;

static void multiply_state(const recurrent_job *job, const slice *part, int matrix_part, size_t state_offset,
                           const void *bias) {
  const recurrent_plan *plan = job->plan;
  const int64_t row = part->direction * plan->batch + part->first;
  const int64_t rows = part->end - part->first;
  const tv_rows state = take_rows(job, 1, job->dtype, scratch_at(job, state_offset, row * plan->hidden), row,
                                  rows, part->pace->team);
  tv_gemm gemm = tv_recurrent_product(&job->weights[1], part->direction, matrix_part, state, rows,
                                      scratch_at(job, plan->gates_offset, row * plan->width));
  gemm.bias = bias;
  gemm.team = part->pace->team;
  gemm.scratch = job->call->worker_scratch != NULL ? tv_call_worker_scratch(job->call, part->worker) : NULL;
  gemm.scratch_stride = job->call->worker_scratch_stride;
  tv_gemm_run(&gemm, NULL);
}

// Past a sequence's end, its steps stand for the positions that get zeros.
static int64_t position_of(const recurrent_job *job, const slice *part, int64_t sequence) {
  const int64_t length = length_of(job, sequence);
  return (job->state->reverses || part->direction == 1) && part->step < length ? length - 1 - part->step
                                                                               : part->step;
}

static tv_cell_row row_of(const recurrent_job *job, const slice *part, int64_t sequence) {
  const recurrent_plan *plan = job->plan;
  const int64_t position = position_of(job, part, sequence);
  const int64_t input =
      job->state->batch_first ? sequence * plan->steps + position : position * plan->batch + sequence;
  const int64_t row = part->direction * plan->batch + sequence;
  return (tv_cell_row){scratch_at(job, plan->inputs_offset,
                                  (part->direction * plan->steps * plan->batch + input) * plan->width),
                       scratch_at(job, plan->gates_offset, row * plan->width),
                       scratch_at(job, plan->h_offset, row * plan->hidden),
                       scratch_at(job, plan->c_offset, row * plan->hidden)};
}

// `dtype` is the target's. `source` may be NULL, for zeros.
static void copy_state(const recurrent_job *job, tv_dtype dtype, void *target, const void *source) {
  const size_t bytes = (size_t)job->plan->hidden * tv_dtype_size(dtype);
  if (source == NULL) {
    memset(target, 0, bytes);
  } else if (dtype == job->dtype) {
    memcpy(target, source, bytes);
  } else {
    tv_cpu_convert(job->plan->hidden, job->dtype, source, dtype, target);
  }
}

static void advance(const recurrent_job *job, const slice *part) {
  const recurrent_state *state = job->state;
  const recurrent_plan *plan = job->plan;
  const tv_tensor *y = tv_call_output(job->call, 0);
  multiply_state(job, part, 0, plan->h_offset, NULL);
  if (state->cell == TV_CELL_GRU) {
    for (int64_t sequence = part->first; sequence < part->end && !tv_pace_stops(part->pace, plan->width);
         sequence++) {
      const tv_cell_row row = row_of(job, part, sequence);
      tv_cell_gru_gates(&part->setting, &row);
    }
    const void *bias = input_at(job, TV_RECURRENT_B, (part->direction + 1) * 2 * plan->width - plan->hidden);
    multiply_state(job, part, 1, state->resets_late ? plan->h_offset : plan->c_offset,
                   state->resets_late ? bias : NULL);
  }
  for (int64_t sequence = part->first;
       sequence < part->end && !tv_pace_stops(part->pace, STEP_COST + plan->width); sequence++) {
    const tv_cell_row row = row_of(job, part, sequence);
    const bool running = part->step < length_of(job, sequence);
    if (running && state->cell == TV_CELL_GRU) {
      tv_cell_gru_update(&part->setting, &row, state->resets_late);
    } else if (running) {
      (state->cell == TV_CELL_LSTM ? tv_cell_lstm : tv_cell_plain)(&part->setting, &row);
    }
    if (y != NULL) {
      const int64_t position = position_of(job, part, sequence);
      const int64_t *strides = y->strides;
      const int64_t place =
          state->batch_first ? sequence * strides[0] + position * strides[1] + part->direction * strides[2]
                             : position * strides[0] + part->direction * strides[1] + sequence * strides[2];
      copy_state(job, y->dtype, tv_real_address(y->data, y->dtype, place), running ? row.h : NULL);
    }
  }
}

static void run_slice(const recurrent_job *job, int64_t task, tv_team *team, int worker) {
  const recurrent_plan *plan = job->plan;
  const int64_t index = task % job->slices;
  tv_pace pace = {.team = team};
  slice part = {task / job->slices,
                plan->batch * index / job->slices,
                plan->batch * (index + 1) / job->slices,
                0,
                job->state->setting,
                &pace,
                worker};
  part.setting.dtype = job->dtype;
  part.setting.hidden = plan->hidden;
  part.setting.functions = job->state->functions.of[part.direction];
  part.setting.peepholes = input_at(job, TV_RECURRENT_PEEPHOLES, part.direction * 3 * plan->hidden);
  for (; part.step < plan->steps && !tv_pace_stops(&pace, plan->width * plan->hidden); part.step++) {
    advance(job, &part);
  }
}

static void run_slice_alone(void *context, int64_t task, int worker) {
  const recurrent_job *job = context;
  tv_team alone = tv_team_of_one(job->call->team);
  run_slice(job, task, &alone, worker);
  tv_team_disband(&alone);
}

// Reads the first states, or writes the last. An empty sequence ends with zeros.
static void exchange_states(const recurrent_job *job, bool reads) {
  const recurrent_plan *plan = job->plan;
  const int64_t directions = plan->weights[0].matrices.directions;
  tv_pace pace = {.team = job->call->team};
  for (int64_t row = 0; row < directions * plan->batch && !tv_pace_stops(&pace, plan->hidden); row++) {
    const int64_t sequence = row % plan->batch;
    const int64_t place =
        (job->state->batch_first ? sequence * directions + row / plan->batch : row) * plan->hidden;
    for (int which = 0; which < 2; which++) {
      void *own = scratch_at(job, which == 0 ? plan->h_offset : plan->c_offset, row * plan->hidden);
      const tv_tensor *last = tv_call_output(job->call, 1 + which);
      if (reads) {
        copy_state(job, job->dtype, own, input_at(job, TV_RECURRENT_H + which, place));
      } else if (last != NULL) {
        copy_state(job, job->dtype, tv_real_address(last->data, job->dtype, place),
                   length_of(job, sequence) > 0 ? own : NULL);
      }
    }
  }
}

static tv_status run_recurrent(const tv_call *call) {
  const recurrent_plan *plan = call->plan;
  const tv_tensor *lengths = tv_call_input(call, TV_RECURRENT_LENGTHS);
  const int64_t directions = plan->weights[0].matrices.directions;
  recurrent_job job = {.call = call,
                       .state = call->state,
                       .plan = plan,
                       .dtype = plan->dtype,
                       .weights = {plan->weights[0], plan->weights[1]},
                       .lengths = lengths != NULL ? lengths->data : NULL};
  for (int64_t sequence = 0; job.lengths != NULL && sequence < plan->batch; sequence++) {
    if (job.lengths[sequence] < 0 || job.lengths[sequence] > plan->steps) {
      return tv_fail(TV_RUN_ERROR, "sequence_lens has the value %d, but there are %lld steps",
                     job.lengths[sequence], (long long)plan->steps);
    }
  }
  for (int which = 0; which < 2; which++) {
    if (job.weights[which].packed == NULL) {
      char *fresh = (char *)call->scratch + plan->packed_offsets[which];
      tv_recurrent_weights_pack(&job.weights[which], call->inputs[TV_RECURRENT_W + which], fresh);
      job.weights[which].packed = fresh;
    }
  }
  const tv_tensor *x = call->inputs[TV_RECURRENT_X];
  const tv_rows inputs = take_rows(&job, 0, x->dtype, x->data, 0, plan->steps * plan->batch, call->team);
  for (int64_t direction = 0; direction < directions; direction++) {
    project_inputs(&job, direction, inputs);
  }
  exchange_states(&job, true);
  job.slices = tv_clamp(plan->batch / LEAST_SLICE, 1, tv_divide_up(tv_team_size(call->team), directions));
  if (directions * job.slices == 1) {
    run_slice(&job, 0, call->team, 0);
  } else {
    tv_parallel_for(call->team, directions * job.slices, run_slice_alone, &job);
  }
  exchange_states(&job, false);
  return TV_OK;
}

#define RECURRENT(name)                                                                                     \
  TV_REAL_KERNELS(.op = (name), .state_size = sizeof(recurrent_state), .plan_size = sizeof(recurrent_plan), \
                  .prepare = prepare_recurrent, .resize = resize_recurrent, .run = run_recurrent)

static const tv_kernel kernels[] = {RECURRENT("LSTM"), RECURRENT("GRU"), RECURRENT("RNN")};

TV_DEFINE_KERNELS(recurrent, kernels);
