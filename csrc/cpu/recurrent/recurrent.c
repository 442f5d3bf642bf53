// LSTM, GRU and RNN.
//
// The input's share of every gate at every step is one large product, made first. Then the sequences advance
// step by step. Directions, and slices of a batch, are independent and go to different threads; a lone
// sequence has the threads share each step's product instead.
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/convert.h"
#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/common/staging.h"
#include "cpu/gemm/gemm.h"
#include "cpu/recurrent/recurrent_cell.h"

// A smaller slice of the batch would wait for the weights, rather than multiply.
enum { LEAST_SLICE = 4 };
// Of a step of one sequence, apart from its gates, in simple operations.
enum { STEP_COST = 64 };

// A direction's W or R. A GRU's third gate of R is a matrix of its own; otherwise the second one is empty.
typedef struct matrices {
  int64_t gemm_kernel;  // Its index.
  int64_t directions;
  int64_t depth;
  int64_t columns[2];
} matrices;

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
  matrices weights[2];
  const tv_gemm_kernel *kernels[2];
  const void *packed[2];
  // Offsets in the scratch memory. Each area has a part for each direction.
  size_t packed_offsets[2];
  size_t bias_offset;
  size_t inputs_offset;
  size_t gates_offset;
  size_t h_offset;
  size_t c_offset;
} recurrent_plan;

static size_t packed_offset(const tv_gemm_kernel *kernel, const matrices *weights, int64_t direction,
                            int part) {
  int64_t bytes[2];
  for (int index = 0; index < 2; index++) {
    bytes[index] = tv_round_up(
        tv_max(tv_gemm_packed_bytes(kernel, weights->depth, weights->columns[index]), 1), TV_ALIGNMENT);
  }
  return (size_t)((direction + part) * bytes[0] + direction * bytes[1]);
}

static void pack_matrices(const tv_tensor *source, const void *parameters, void *target) {
  const matrices *weights = parameters;
  const tv_gemm_kernel *kernel = tv_gemm_kernel_at(weights->gemm_kernel);
  const tv_gemm_matrix b = tv_gemm_strided(source->dtype, source->data, 1, weights->depth);
  tv_span columns = {0, 0};
  for (int64_t direction = 0; direction < weights->directions; direction++) {
    for (int part = 0; part < 2; part++) {
      columns = (tv_span){columns.end, columns.end + weights->columns[part]};
      tv_gemm_pack(kernel, &b, (tv_span){0, weights->depth}, columns,
                   (char *)target + packed_offset(kernel, weights, direction, part));
    }
  }
}

// So many rows times W, or times a part of R, without addresses. The results lie among those of all gates.
static tv_gemm describe_product(const recurrent_plan *plan, int which, int part, int64_t rows,
                                tv_dtype x_dtype) {
  const matrices *weights = &plan->weights[which];
  return (tv_gemm){.kernel = plan->kernels[which],
                   .rows = rows,
                   .columns = weights->columns[part],
                   .depth = weights->depth,
                   .a = {x_dtype, NULL, {weights->depth, NULL}},
                   .c = {plan->dtype, NULL, {plan->width, NULL}}};
}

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

static size_t reserve(tv_resize *resize, size_t bytes) {
  const size_t offset = resize->scratch_bytes;
  resize->scratch_bytes += (size_t)tv_round_up((int64_t)bytes, TV_ALIGNMENT);
  return offset;
}

static tv_status resize_recurrent(tv_resize *resize) {
  const recurrent_state *state = resize->state;
  recurrent_plan *plan = resize->plan;
  const tv_tensor *x = resize->inputs[TV_RECURRENT_X];
  const tv_tensor *r = resize->inputs[TV_RECURRENT_R];
  const tv_dtype dtype = x->dtype;
  const int64_t directions = r->dims[0];
  const int64_t apart = state->cell == TV_CELL_GRU ? r->dims[2] : 0;
  *plan = (recurrent_plan){.dtype = dtype,
                           .steps = x->dims[state->batch_first ? 1 : 0],
                           .batch = x->dims[state->batch_first ? 0 : 1],
                           .hidden = r->dims[2],
                           .width = r->dims[1],
                           .weights = {{0, directions, x->dims[2], {r->dims[1], 0}},
                                       {0, directions, r->dims[2], {r->dims[1] - apart, apart}}}};
  tv_tensor all_gates;
  TV_TRY(
      tv_tensor_init(&all_gates, dtype, 4, (int64_t[]){directions, plan->steps, plan->batch, plan->width}));
  for (int which = 0; which < 2; which++) {
    matrices *weights = &plan->weights[which];
    if (state->constants[which] == NULL) {
      tv_staging_keep_input(resize, TV_RECURRENT_W + which);
    }
    const tv_dtype stored =
        state->constants[which] != NULL ? dtype : resize->inputs[TV_RECURRENT_W + which]->dtype;
    plan->kernels[which] = tv_gemm_find(dtype, stored, TV_GEMM_PANELS);
    weights->gemm_kernel = tv_gemm_kernel_index(plan->kernels[which]);
    const tv_packing packing = {pack_matrices,
                                weights,
                                sizeof *weights,
                                dtype,
                                packed_offset(plan->kernels[which], weights, directions, 0),
                                .moves_as = dtype};
    if (state->constants[which] != NULL) {
      TV_TRY(tv_weights_pack(resize->weights, state->constants[which], &packing, &plan->packed[which]));
    } else {
      plan->packed_offsets[which] = reserve(resize, packing.bytes);
    }
  }
  tv_staging_keep_input(resize, TV_RECURRENT_X);
  tv_staging_keep_output(resize, 0);
  tv_gemm projection = describe_product(plan, 0, 0, plan->steps * plan->batch, x->dtype);
  resize->worker_scratch_bytes = tv_gemm_plan(&projection);
  const size_t size = (size_t)directions * tv_dtype_size(dtype);
  plan->bias_offset = reserve(resize, (size_t)plan->width * size);
  plan->inputs_offset = reserve(resize, tv_tensor_bytes(&all_gates));
  plan->gates_offset = reserve(resize, (size_t)(plan->batch * plan->width) * size);
  plan->h_offset = reserve(resize, (size_t)(plan->batch * plan->hidden) * size);
  plan->c_offset = reserve(resize, (size_t)(plan->batch * plan->hidden) * size);
  resize->flops = 2 * (double)tv_tensor_count(&all_gates) * (double)(x->dims[2] + plan->hidden);
  return TV_OK;
}

typedef struct recurrent_job {
  const tv_call *call;
  const recurrent_state *state;
  const recurrent_plan *plan;
  tv_dtype dtype;
  const char *packed[2];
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

// Both biases go in here, except the one that a GRU's reset gate is to multiply.
static void project_inputs(const recurrent_job *job, int64_t direction) {
  const recurrent_plan *plan = job->plan;
  const void *given = input_at(job, TV_RECURRENT_B, direction * 2 * plan->width);
  void *bias = given != NULL ? scratch_at(job, plan->bias_offset, direction * plan->width) : NULL;
  const int64_t joined = job->state->resets_late ? plan->weights[1].columns[0] : plan->width;
  for (int64_t i = 0; given != NULL && i < plan->width; i++) {
    tv_real_store(bias, job->dtype, i,
                  tv_real_load(given, job->dtype, i) +
                      (i < joined ? tv_real_load(given, job->dtype, plan->width + i) : 0));
  }
  const tv_tensor *x = job->call->inputs[TV_RECURRENT_X];
  tv_gemm gemm = describe_product(plan, 0, 0, plan->steps * plan->batch, x->dtype);
  gemm.a.data = x->data;
  gemm.b.data = job->packed[0] + packed_offset(gemm.kernel, &plan->weights[0], direction, 0);
  gemm.c.data = scratch_at(job, plan->inputs_offset, direction * gemm.rows * plan->width);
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
} slice;

static void multiply_state(const recurrent_job *job, const slice *part, int matrix_part, size_t state_offset,
                           const void *bias) {
  const recurrent_plan *plan = job->plan;
  const int64_t row = part->direction * plan->batch + part->first;
  tv_gemm gemm = describe_product(plan, 1, matrix_part, part->end - part->first, plan->dtype);
  gemm.a.data = scratch_at(job, state_offset, row * plan->hidden);
  gemm.b.data = job->packed[1] + packed_offset(gemm.kernel, &plan->weights[1], part->direction, matrix_part);
  gemm.c.data =
      scratch_at(job, plan->gates_offset, row * plan->width + matrix_part * plan->weights[1].columns[0]);
  gemm.bias = bias;
  gemm.team = part->pace->team;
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

static void run_slice(const recurrent_job *job, int64_t task, tv_team *team) {
  const recurrent_plan *plan = job->plan;
  const int64_t index = task % job->slices;
  tv_pace pace = {.team = team};
  slice part = {task / job->slices,
                plan->batch * index / job->slices,
                plan->batch * (index + 1) / job->slices,
                0,
                job->state->setting,
                &pace};
  part.setting.dtype = job->dtype;
  part.setting.hidden = plan->hidden;
  part.setting.functions = job->state->functions.of[part.direction];
  part.setting.peepholes = input_at(job, TV_RECURRENT_PEEPHOLES, part.direction * 3 * plan->hidden);
  for (; part.step < plan->steps && !tv_pace_stops(&pace, plan->width * plan->hidden); part.step++) {
    advance(job, &part);
  }
}

static void run_slice_alone(void *context, int64_t task, int worker) {
  (void)worker;
  const recurrent_job *job = context;
  tv_team alone = tv_team_of_one(job->call->team);
  run_slice(job, task, &alone);
  tv_team_disband(&alone);
}

// Reads the first states, or writes the last. An empty sequence ends with zeros.
static void exchange_states(const recurrent_job *job, bool reads) {
  const recurrent_plan *plan = job->plan;
  const int64_t directions = plan->weights[0].directions;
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
  const int64_t directions = plan->weights[0].directions;
  recurrent_job job = {.call = call,
                       .state = call->state,
                       .plan = plan,
                       .dtype = plan->dtype,
                       .lengths = lengths != NULL ? lengths->data : NULL};
  for (int64_t sequence = 0; job.lengths != NULL && sequence < plan->batch; sequence++) {
    if (job.lengths[sequence] < 0 || job.lengths[sequence] > plan->steps) {
      return tv_fail(TV_RUN_ERROR, "sequence_lens has the value %d, but there are %lld steps",
                     job.lengths[sequence], (long long)plan->steps);
    }
  }
  for (int which = 0; which < 2; which++) {
    char *fresh = (char *)call->scratch + plan->packed_offsets[which];
    if (plan->packed[which] == NULL) {
      pack_matrices(call->inputs[TV_RECURRENT_W + which], &plan->weights[which], fresh);
    }
    job.packed[which] = plan->packed[which] != NULL ? plan->packed[which] : fresh;
  }
  for (int64_t direction = 0; direction < directions; direction++) {
    project_inputs(&job, direction);
  }
  exchange_states(&job, true);
  job.slices = tv_clamp(plan->batch / LEAST_SLICE, 1, tv_divide_up(tv_team_size(call->team), directions));
  if (directions * job.slices == 1) {
    run_slice(&job, 0, call->team);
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
