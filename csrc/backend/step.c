#include "backend/step.h"

#include <string.h>

#include "base/checked.h"

// Far more than any machine has, yet safe to multiply by a number of threads.
#define MAX_SCRATCH_BYTES ((size_t)1 << 50)

static tv_dtype kernel_dtype(const tv_kernel *kernel, tv_dtype dtype) {
  if (kernel->floats_as && tv_dtype_is_float(dtype)) {
    return kernel->floats_as;
  }
  return kernel->integers_as && tv_dtype_is_integer(dtype) ? kernel->integers_as : dtype;
}

bool tv_step_input_is(const tv_step *step, int input, unsigned flags) {
  const tv_port *port = input < step->node->input_count ? tv_op_input(step->node->op, input) : NULL;
  return port && (port->flags & flags);
}

// In whose memory the kernel reads the input.
static const tv_backend *input_home(const tv_step *step, int input) {
  const tv_backend *home = tv_backend_home(step->backend);
  return home && !tv_step_input_is(step, input, TV_SHAPING) && !tv_kernel_reads_on_host(step->kernel, input)
             ? home
             : NULL;
}

static tv_status bind_constant(tv_step *step, int input, const tv_constant *constant) {
  tv_step_constant *bound = &step->constants[input];
  bound->tensor = &constant->tensor;
  if (tv_step_has_taken(step, input) || tv_step_input_is(step, input, TV_SHAPE_ONLY)) {
    return TV_OK;
  }
  tv_weights *weights = step->setting->weights;
  if (input_home(step, input)) {
    tv_order order =
        step->kernel->constant_order ? step->kernel->constant_order(step->node, input) : tv_order_row_major();
    return tv_weights_upload(weights, constant, step->backend, order, &bound->converted);
  }
  tv_dtype wanted = kernel_dtype(step->kernel, constant->tensor.dtype);
  if (wanted != constant->tensor.dtype && tv_tensor_bytes(&constant->tensor) > TV_SMALL_CONSTANT_BYTES &&
      !tv_step_input_is(step, input, TV_SHAPING)) {
    return tv_weights_get(weights, constant, wanted, &bound->converted);
  }
  return tv_weights_get(weights, constant, constant->tensor.dtype, &bound->tensor);
}

tv_status tv_step_prepare(tv_step *step, const tv_node *node, const tv_backend *backend,
                          const tv_kernel *kernel, const tv_step_setting *setting) {
  *step = (tv_step){.node = node,
                    .backend = backend,
                    .kernel = kernel,
                    .setting = setting,
                    .has_subgraphs = tv_node_has_subgraphs(node),
                    .input_count = node->input_count + node->capture_count};
  step->constants = TV_REGION_NEW(setting->region, tv_step_constant, step->input_count);
  step->state = step->constants ? tv_region_allocate(setting->region, 1, kernel->state_size) : NULL;
  if (!step->state) {
    return tv_out_of_memory();
  }
  if (kernel->data) {
    memcpy(step->state, kernel->data, kernel->state_size);
  }
  if (kernel->prepare) {
    tv_prepare prepare = {.node = node,
                          .backend = backend,
                          .options = setting->options,
                          .weights = setting->weights,
                          .region = setting->region,
                          .state = step->state,
                          .compile = setting->compile};
    TV_TRY(kernel->prepare(&prepare));
    step->taken = prepare.taken;
  }
  for (int input = 0; input < step->input_count; input++) {
    const tv_constant *constant = tv_value_constant(node->inputs[input].value);
    if (constant) {
      TV_TRY(bind_constant(step, input, constant));
    }
  }
  return TV_OK;
}

void tv_step_release(tv_step *step) {
  if (step->state && step->kernel->release) {
    step->kernel->release(step->state);
  }
  step->state = NULL;
}

static bool is_plain_tensor(const tv_type *type) {
  return type->kind == TV_TENSOR && !type->optional;
}

// Infers the outputs' facts from the real inputs. Bodies are not inferred again: their node's outputs keep
// their types, and get their shapes from the kernel.
static tv_status infer_step(const tv_step *step, const tv_tensor *const *inputs, tv_region *passing,
                            tv_infer *out_infer) {
  const tv_node *node = step->node;
  tv_fact *facts = TV_REGION_NEW(passing, tv_fact, step->input_count + node->output_count);
  const tv_fact **present = TV_REGION_NEW(passing, const tv_fact *, step->input_count);
  if (!facts || !present) {
    return tv_out_of_memory();
  }
  *out_infer = (tv_infer){.node = node,
                          .input_count = node->input_count,
                          .inputs = present,
                          .output_count = node->output_count,
                          .outputs = facts + step->input_count};
  for (int input = 0; input < step->input_count; input++) {
    if (!inputs[input]) {
      continue;
    }
    const tv_type *declared = &node->inputs[input].value->fact.type;
    if (inputs[input]->kind == TV_TENSOR) {
      tv_fact_from_tensor(&facts[input], inputs[input]);
      facts[input].type.optional = declared->optional;
    } else {
      facts[input].type = *declared;
      facts[input].type.shape.rank = TV_UNKNOWN_RANK;
    }
    present[input] = &facts[input];
  }
  for (int output = 0; output < node->output_count; output++) {
    out_infer->outputs[output].type.shape.rank = TV_UNKNOWN_RANK;
  }
  return step->has_subgraphs ? TV_OK : tv_infer_run(out_infer);
}

static void describe_input(const tv_step *step, int input, const tv_tensor *given, tv_tensor *out_wanted) {
  *out_wanted = step->constants[input].converted ? *step->constants[input].converted : *given;
  out_wanted->data = NULL;
  out_wanted->storage = NULL;
  if (given->kind != TV_TENSOR || tv_step_has_taken(step, input) ||
      tv_step_input_is(step, input, TV_SHAPE_ONLY)) {
    return;
  }
  bool strided = (step->kernel->strided_inputs >> tv_min(input, TV_LAST_INPUT_BIT)) & 1;
  tv_dtype wanted = kernel_dtype(step->kernel, given->dtype);
  const tv_backend *home = input_home(step, input);
  if (!strided || wanted != out_wanted->dtype || home != out_wanted->device) {
    tv_tensor_set_order(out_wanted, strided ? tv_tensor_order(given) : tv_order_row_major());
  }
  out_wanted->dtype = wanted;
  out_wanted->device = home;
}

static tv_status describe_output(const tv_step *step, const tv_type *declared, const tv_shape *shape,
                                 tv_tensor *out_tensor) {
  tv_dtype dtype =
      declared->kind == TV_TENSOR ? kernel_dtype(step->kernel, declared->dtype) : declared->dtype;
  if (!is_plain_tensor(declared) || !tv_shape_is_static(shape)) {
    *out_tensor = (tv_tensor){.kind = declared->kind, .dtype = dtype, .rank = TV_UNKNOWN_RANK};
    return TV_OK;
  }
  int64_t dims[TV_MAX_RANK];
  for (int axis = 0; axis < shape->rank; axis++) {
    dims[axis] = shape->dims[axis].value;
  }
  return tv_tensor_init(out_tensor, dtype, shape->rank, dims);
}

static tv_status describe_operands(const tv_step *step, const tv_tensor *const *inputs, const tv_infer *infer,
                                   tv_region *passing, tv_fit *fit) {
  const tv_node *node = step->node;
  int count = step->input_count + node->output_count;
  tv_tensor *tensors = TV_REGION_NEW(passing, tv_tensor, count);
  fit->inputs = TV_REGION_NEW(passing, tv_tensor *, count);
  fit->aliases = TV_REGION_NEW(passing, tv_output_alias, node->output_count);
  if (!tensors || !fit->inputs || !fit->aliases) {
    return tv_out_of_memory();
  }
  fit->outputs = fit->inputs + step->input_count;
  for (int input = 0; input < step->input_count; input++) {
    if (inputs[input]) {
      fit->inputs[input] = &tensors[input];
      describe_input(step, input, inputs[input], fit->inputs[input]);
    }
  }
  for (int output = 0; output < node->output_count; output++) {
    if (!node->outputs[output]) {
      continue;
    }
    tv_tensor *tensor = fit->outputs[output] = &tensors[step->input_count + output];
    TV_TRY(
        describe_output(step, &node->outputs[output]->fact.type, &infer->outputs[output].type.shape, tensor));
    tensor->device = tv_backend_home(step->backend);
    if (tensor->rank != TV_UNKNOWN_RANK) {
      fit->flops += (double)tv_tensor_count(tensor);
    }
  }
  return TV_OK;
}

static bool can_resize(const tv_step *step) {
  for (int input = 0; input < step->input_count; input++) {
    const tv_value *value = step->node->inputs[input].value;
    if (value && !is_plain_tensor(&value->fact.type)) {
      return false;
    }
  }
  return step->kernel->resize != NULL;
}

static tv_status resize_kernel(const tv_step *step, const tv_infer *infer, tv_weights *weights,
                               const tv_offer *offer, tv_team *team, tv_region *lasting, tv_fit *fit) {
  tv_resize resize = {.node = step->node,
                      .infer = infer,
                      .options = step->setting->options,
                      .weights = weights,
                      .region = lasting,
                      .team = team,
                      .state = step->state,
                      .plan = tv_region_allocate(lasting, 1, step->kernel->plan_size),
                      .input_count = step->node->input_count,
                      .inputs = fit->inputs,
                      .output_count = step->node->output_count,
                      .outputs = fit->outputs,
                      .offer = offer,
                      .aliases = fit->aliases,
                      .algorithm = fit->algorithm,
                      .flops = fit->flops};
  if (!resize.plan) {
    return tv_out_of_memory();
  }
  TV_TRY(step->kernel->resize(&resize));
  if (resize.scratch_bytes > MAX_SCRATCH_BYTES || resize.worker_scratch_bytes > MAX_SCRATCH_BYTES) {
    return tv_fail(TV_LIMIT_ERROR, "it needs more working memory than any machine has");
  }
  fit->plan = resize.plan;
  fit->scratch_bytes = (size_t)tv_round_up((int64_t)resize.scratch_bytes, TV_ALIGNMENT);
  fit->worker_scratch_bytes = (size_t)tv_round_up((int64_t)resize.worker_scratch_bytes, TV_ALIGNMENT);
  fit->algorithm = resize.algorithm;
  fit->not_int8 = resize.not_int8;
  fit->flops = resize.flops;
  return TV_OK;
}

tv_status tv_step_fit(const tv_step *step, const tv_tensor *const *inputs, tv_region *lasting,
                      tv_region *passing, tv_fit *out_fit) {
  return tv_step_fit_in_plan(step, inputs, step->setting->weights, NULL, NULL, lasting, passing, out_fit);
}

tv_status tv_step_fit_in_plan(const tv_step *step, const tv_tensor *const *inputs, tv_weights *weights,
                              const tv_offer *offer, tv_team *team, tv_region *lasting, tv_region *passing,
                              tv_fit *out_fit) {
  *out_fit = (tv_fit){.algorithm = step->kernel->name ? step->kernel->name : step->kernel->op};
  tv_infer infer;
  TV_TRY(infer_step(step, inputs, passing, &infer));
  TV_TRY(describe_operands(step, inputs, &infer, passing, out_fit));
  if (can_resize(step)) {
    TV_TRY(resize_kernel(step, &infer, weights, offer, team, lasting, out_fit));
  }
  out_fit->sized = true;
  for (int output = 0; output < step->node->output_count; output++) {
    out_fit->sized &= !out_fit->outputs[output] || out_fit->outputs[output]->rank != TV_UNKNOWN_RANK;
  }
  out_fit->idle = out_fit->sized;
  for (int output = 0; out_fit->idle && output < step->node->output_count; output++) {
    const tv_tensor *tensor = out_fit->outputs[output];
    out_fit->idle = !tensor || out_fit->aliases[output].mode == TV_VIEW || tv_tensor_count(tensor) == 0;
  }
  if (out_fit->idle) {
    out_fit->flops = 0;
  }
  return TV_OK;
}

bool tv_fit_accepts(const tv_fit *fit, int index, const tv_tensor *input) {
  const tv_tensor *wanted = fit->inputs[index];
  return input->kind != TV_TENSOR || (wanted->dtype == input->dtype && wanted->device == input->device &&
                                      tv_tensor_same_layout(wanted, input));
}
