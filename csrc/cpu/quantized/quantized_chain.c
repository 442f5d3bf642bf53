// QuantizedConvChain. cpu/conv/chain.h plans it and moves the bands; this file computes each stage's part.
#include "cpu/common/family.h"
#include "cpu/conv/conv_chain.h"
#include "cpu/micro/quantize.h"
#include "cpu/quantized/quantized_operands.h"

typedef struct chain_state {
  tv_quantized_operands links[TV_CHAIN_MAX_LINKS];
} chain_state;

typedef struct chain_plan {
  tv_chain chain;
  tv_gemm products[TV_CHAIN_MAX_LINKS];       // without their addresses, but for the weights
  tv_integer_conv convs[TV_CHAIN_MAX_LINKS];  // of the links that have a window
} chain_plan;

static tv_status prepare_chain(tv_prepare *prepare) {
  chain_state *state = prepare->state;
  const tv_node *node = prepare->node;
  const int64_t *positions = tv_node_ints(node, "positions").items;
  const tv_quantized_sum *sums = (const tv_quantized_sum *)tv_node_floats(node, "sums").items;
  for (int index = 0; index < tv_chain_link_count(node); index++) {
    tv_quantized_operands *link = &state->links[index];
    for (int role = 0; role < TV_QUANTIZED_ROLE_COUNT; role++) {
      link->positions[role] = (int)*positions++;
    }
    const tv_chain_link described = tv_chain_link_at(node, index);
    if (described.kind != TV_CHAIN_LINK_MAX_POOL) {
      link->weights = tv_prepare_take(prepare, link->positions[TV_QUANTIZED_W]);
      tv_quantized_settle(link, node, described.epilogue, sums[index]);
    }
  }
  return TV_OK;
}

static tv_status plan_pointwise(tv_resize *resize, const tv_quantized_operands *link, const tv_tensor *x,
                                tv_stage *stage, tv_gemm *gemm) {
  const tv_gemm_matrix b = tv_gemm_strided(link->weights->tensor.dtype, NULL, 1, stage->inputs);
  gemm->rows = tv_tensor_count(x) / stage->inputs;
  gemm->columns = stage->outputs;
  gemm->depth = stage->inputs;
  gemm->a = (tv_rows){TV_UINT8, NULL, {stage->inputs, NULL}};
  gemm->kernel = tv_gemm_choose_int8(1, gemm->depth, gemm->columns);
  const tv_int8_filter filter = tv_int8_filter_of(gemm->kernel, &b, gemm->depth, gemm->columns);
  stage->weight_bytes = (int64_t)tv_quantized_packed_bytes(&filter, false);
  stage->scratch_bytes = (int64_t)tv_gemm_plan(gemm);
  return tv_quantized_pack(resize, link, &filter, false, gemm);
}

static tv_status plan_window(tv_resize *resize, const tv_quantized_operands *link, const tv_tensor *x,
                             const tv_window *window, tv_stage *stage, tv_gemm *gemm) {
  tv_integer_conv *conv = &((chain_plan *)resize->plan)->convs[stage->link];
  *conv = tv_integer_conv_describe(x, resize->inputs[link->positions[TV_QUANTIZED_W]],
                                   stage->kind == TV_STAGE_DEPTHWISE ? stage->outputs : 1);
  conv->window = *window;
  conv->keeps_axes = true;
  TV_TRY(tv_integer_conv_settle(conv, gemm, resize->region));
  stage->weight_bytes = (int64_t)tv_quantized_packed_bytes(&conv->filter, conv->depthwise);
  stage->scratch_bytes = (int64_t)conv->scratch_bytes;
  return tv_quantized_pack(resize, link, &conv->filter, conv->depthwise, gemm);
}

// Moves `image` on to the link's result.
static tv_status plan_link(tv_resize *resize, int index, tv_tensor *image, tv_stage *out_stage) {
  const tv_quantized_operands *link = &((const chain_state *)resize->state)->links[index];
  const tv_tensor x = *image;
  tv_window window;
  TV_TRY(tv_chain_describe_link(resize, index, &x, TV_UINT8, out_stage, &window, image));
  if (out_stage->kind == TV_STAGE_MAX_POOL) {
    out_stage->scratch_bytes =
        tv_min(out_stage->down.kernel, out_stage->down.input) * (int64_t)sizeof(int64_t);
    return TV_OK;
  }
  tv_gemm *gemm = &((chain_plan *)resize->plan)->products[index];
  *gemm =
      (tv_gemm){.c = {.dtype = TV_UINT8}, .epilogue = &link->epilogue, .quantization = &link->quantization};
  TV_TRY(out_stage->kind == TV_STAGE_POINTWISE ? plan_pointwise(resize, link, &x, out_stage, gemm)
                                               : plan_window(resize, link, &x, &window, out_stage, gemm));
  out_stage->rate = gemm->kernel->rate;
  out_stage->is_unsplit = gemm->kernel->step > TV_GEMM_INT8_STEP;
  return TV_OK;
}

static tv_status resize_chain(tv_resize *resize) {
  chain_plan *plan = resize->plan;
  tv_tensor *x = resize->inputs[TV_CHAIN_DATA];
  if (tv_tensor_count(resize->outputs[TV_CHAIN_RESULT]) == 0) {
    return TV_OK;
  }
  if (tv_chain_link_at(resize->node, 0).kind == TV_CHAIN_LINK_DENSE) {
    tv_integer_conv_require_readable(x, false);
  } else {
    tv_chain_require_lines(x);
  }
  if (resize->inputs[TV_CHAIN_RESIDUAL] != NULL) {
    tv_tensor_set_order(resize->inputs[TV_CHAIN_RESIDUAL], tv_order_channels_last(4));
  }
  tv_tensor_set_order(resize->outputs[TV_CHAIN_RESULT], tv_order_channels_last(4));
  tv_stage stages[TV_CHAIN_MAX_LINKS];
  tv_tensor image = *x;
  const int count = tv_chain_link_count(resize->node);
  resize->flops = 0;
  for (int index = 0; index < count; index++) {
    TV_TRY(plan_link(resize, index, &image, &stages[index]));
    stages[index].is_residual = index + 1 == tv_node_int(resize->node, "shortcut");
  }
  resize->algorithm = tv_gemm_find_int8()->name;
  return tv_chain_plan_step(resize, stages, count, &plan->chain);
}

// A line's outputs whose windows lie wholly inside go together.
static void pool_line(const tv_stage_part *part, tv_byte_windows *windows, uint8_t *y) {
  const tv_conv_axis *along = &part->stage->along;
  const int64_t room = along->input + along->pad - along->kernel;
  for (int64_t output = 0; output < along->output; output += windows->outputs) {
    const int64_t start = output * along->stride - along->pad;
    const int64_t first = tv_max(start, 0);
    windows->taps = tv_min(start + along->kernel, along->input) - first;
    windows->outputs =
        windows->taps == along->kernel ? tv_min(room / along->stride + 1, along->output) - output : 1;
    windows->x = (const uint8_t *)part->x.data + first * part->x.stride;
    windows->y = y + output * part->y.stride;
    tv_micro_get()->quantize->largest(windows);
  }
}

static void pool(const tv_stage_part *part, tv_team *team) {
  const tv_stage *stage = part->stage;
  int64_t *lines = (int64_t *)part->scratch;
  tv_byte_windows windows = {.lines = lines,
                             .tap_step = part->x.stride,
                             .output_step = stage->along.stride * part->x.stride,
                             .channels = tv_span_length(part->channels),
                             .y_stride = part->y.stride};
  tv_pace pace = {.team = team};
  for (int64_t line = part->lines.first; line < part->lines.end; line++) {
    const tv_span reach = tv_stage_reach(stage, (tv_span){line, line + 1});
    windows.line_count = tv_span_length(reach);
    if (tv_pace_stops(&pace, windows.line_count * stage->along.output * stage->along.kernel)) {
      return;
    }
    for (int64_t index = 0; index < windows.line_count; index++) {
      lines[index] = (reach.first + index - part->first_input) * stage->along.input * part->x.stride;
    }
    pool_line(part, &windows,
              (uint8_t *)part->y.data + (line - part->lines.first) * stage->along.output * part->y.stride);
  }
}

typedef struct chain_job {
  const tv_call *call;
  tv_gemm_quantization quantizations[TV_CHAIN_MAX_LINKS];
} chain_job;

static void run_part(const void *context, const tv_stage_part *part) {
  const chain_job *job = context;
  const chain_plan *plan = job->call->plan;
  const tv_stage *stage = part->stage;
  if (stage->kind == TV_STAGE_MAX_POOL) {
    pool(part, job->call->team);
    return;
  }
  const tv_quantized_operands *link = &((const chain_state *)job->call->state)->links[stage->link];
  tv_gemm gemm = plan->products[stage->link];
  gemm.c = (tv_rows){TV_UINT8, part->y.data, {part->y.stride, NULL}};
  gemm.c_first_column = part->channels.first;
  gemm.bias = tv_quantized_data(link, job->call, TV_QUANTIZED_BIAS);
  gemm.residual = (tv_rows){part->residual.dtype, part->residual.data, {part->residual.stride, NULL}};
  gemm.quantization = &job->quantizations[stage->link];
  gemm.team = job->call->team;
  gemm.scratch = part->scratch;
  if (stage->kind != TV_STAGE_POINTWISE) {
    tv_integer_conv_run_band(
        &plan->convs[stage->link], gemm,
        &(tv_integer_band){part->lines, part->channels, part->x.data, part->first_input, part->x.stride});
    return;
  }
  gemm.rows = tv_span_length(part->lines) * stage->along.output;
  gemm.a = tv_rows_from((tv_rows){TV_UINT8, part->x.data, {part->x.stride, NULL}},
                        (part->lines.first - part->first_input) * stage->along.input, 0);
  tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, part->channels);
}

static tv_status run_chain(const tv_call *call) {
  const chain_state *state = call->state;
  chain_job job;
  job.call = call;
  for (int index = 0; index < TV_CHAIN_MAX_LINKS; index++) {
    if (state->links[index].weights != NULL) {
      job.quantizations[index] = tv_quantized_gather(&state->links[index], call);
    }
  }
  tv_chain_operands operands = tv_chain_operands_of(call);
  operands.run_on_bytes = run_part;
  operands.context = &job;
  tv_chain_run(&((const chain_plan *)call->plan)->chain, &operands);
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "QuantizedConvChain",
     .domain = TV_DOMAIN,
     .strided_inputs = 1U << TV_CHAIN_DATA | 1U << TV_CHAIN_RESIDUAL,
     .state_size = sizeof(chain_state),
     .plan_size = sizeof(chain_plan),
     .prepare = prepare_chain,
     .resize = resize_chain,
     .run = run_chain},
};

TV_DEFINE_KERNELS(quantized_chain, kernels);
