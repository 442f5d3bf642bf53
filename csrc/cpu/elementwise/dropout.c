// Dropout. Outside training it is a view, with a mask of ones.
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/random/random.h"

enum { DATA, RATIO, TRAINING };

static tv_status prepare_dropout(tv_prepare *prepare) {
  return tv_random_prepare(prepare, prepare->state);
}

static bool is_never_training(const tv_node *node) {
  const tv_constant *training = tv_value_constant(tv_node_input(node, TRAINING));
  return !tv_node_input(node, TRAINING) || (training && tv_tensor_count(&training->tensor) == 1 &&
                                            tv_tensor_get_int(&training->tensor, 0) == 0);
}

static tv_status resize_view(tv_resize *resize) {
  if (resize->outputs[0]) {
    memcpy(resize->outputs[0]->strides, resize->inputs[DATA]->strides, sizeof resize->inputs[DATA]->strides);
    tv_resize_view(resize, 0, DATA, 0);
  }
  return TV_OK;
}

// Before opset 10 the mask has the data's dtype.
static tv_status keep_all(const tv_call *call) {
  const tv_tensor *mask = tv_call_output(call, 1);
  if (mask) {
    tv_any_element one;
    tv_dtype_convert(1, TV_BOOL, &(uint8_t){1}, 1, mask->dtype, &one, 1);
    tv_fill_with(mask, &one, call->team);
  }
  return TV_OK;
}

typedef struct drop_job {
  const tv_call *call;
  uint64_t stream;
  double ratio;
} drop_job;

static void drop(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const drop_job *job = context;
  const tv_tensor *input = job->call->inputs[DATA];
  const tv_tensor *output = tv_call_output(job->call, 0);
  const tv_tensor *mask = tv_call_output(job->call, 1);
  const double scale = 1 / (1 - job->ratio);
  for (int64_t i = begin; i < end; i++) {
    const bool kept = tv_random_unit(job->stream, i) >= job->ratio;
    if (output) {
      tv_real_store(output->data, output->dtype, i,
                    tv_real_load(input->data, input->dtype, i) * kept * scale);
    }
    if (mask) {
      ((uint8_t *)mask->data)[i] = kept;
    }
  }
}

static tv_status run_dropout(const tv_call *call) {
  enum { COST = 16 };
  const tv_tensor *ratio = tv_call_input(call, RATIO);
  drop_job job = {call, tv_random_next_stream(call->state), 0};
  if (tv_tensor_get_int(call->inputs[TRAINING], 0) != 0) {
    job.ratio = ratio ? tv_tensor_get_float(ratio, 0) : 0.5;
  }
  if (!(job.ratio >= 0 && job.ratio < 1)) {
    return tv_fail(TV_RUN_ERROR, "ratio is %g, but must be at least 0 and below 1", job.ratio);
  }
  tv_parallel_range(call->team, tv_tensor_count(call->inputs[DATA]), COST, drop, &job);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Dropout",
     .supports = is_never_training,
     .strided_inputs = TV_ALL_INPUTS,
     .resize = resize_view,
     .run = keep_all},
    {.op = "Dropout", .state_size = sizeof(tv_random_source), .prepare = prepare_dropout, .run = run_dropout},
};

TV_DEFINE_KERNELS(dropout, kernels);
