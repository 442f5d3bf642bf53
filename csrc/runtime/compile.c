#include "runtime/compile.h"

#include "cpu/backend.h"
#include "passes/clean/clean.h"
#include "passes/decoding/decoding.h"
#include "passes/optimize.h"
#include "passes/precision/precision.h"
#include "passes/precision/rounded_source.h"
#include "runtime/control.h"

static const tv_kernel *find_kernel(const tv_node *node, const tv_backend **out_backend) {
  if (node->device) {
    *out_backend = node->device;
    return node->device->find_kernel(node->device, node);
  }
  *out_backend = &tv_cpu_backend;
  const tv_kernel *kernel = tv_user_kernel_find(node, tv_cpu_backend.name);
  kernel = kernel ? kernel : tv_control_kernel(node);
  return kernel ? kernel : tv_cpu_backend.find_kernel(&tv_cpu_backend, node);
}

static void name_input_sizes(tv_graph *graph, tv_speculation speculation) {
  for (size_t index = 0; index < graph->inputs.count; index++) {
    tv_type *type = &graph->inputs.items[index]->fact.type;
    // The sizes inside a sequence or an optional reach no plan.
    bool bindable = speculation == TV_SPECULATIVE && type->kind == TV_TENSOR && !type->optional;
    for (int axis = 0; axis < type->shape.rank; axis++) {
      tv_dim *dim = &type->shape.dims[axis];
      if (tv_dim_is_known(*dim) || (bindable && tv_dim_symbol_name(*dim))) {
        continue;
      }
      if (bindable) {
        const char *name = graph->inputs.items[index]->name;
        *dim = tv_dim_symbol(graph->dims, tv_phrase_format("input%zu[%d]:%s", index, axis, name).text);
      } else {
        *dim = type->kind == TV_TENSOR ? tv_dim_opaque(graph->dims) : tv_dim_unknown();
      }
    }
  }
}

// Some weights are packed only once shapes are known.
static tv_status expect_taken_weights(const tv_schedule *schedule) {
  for (int index = 0; index < schedule->step_count; index++) {
    const tv_step *step = &schedule->steps[index];
    for (int input = 0; input < step->input_count; input++) {
      if (tv_step_has_taken(step, input)) {
        TV_TRY(tv_weights_expect(schedule->setting.weights, step->node->inputs[input].value->constant));
      }
    }
  }
  return TV_OK;
}

static tv_status place_source_nodes(tv_graph *graph, const tv_compile_options *options) {
  tv_group_by_precision(graph);
  TV_TRY(tv_place_partitions(graph, options->devices));
  TV_TRY(options->optimize ? tv_clean_keeping_quantized(graph) : tv_graph_infer(graph));
  TV_TRY(options->optimize ? tv_lower_einsums(graph) : TV_OK);
  TV_TRY(tv_place_nodes(graph, options->devices));
  tv_place_precision(graph, options->devices);
  return TV_OK;
}

static tv_status run_passes(tv_graph *graph, const tv_compile_options *options, tv_speculation speculation) {
  name_input_sizes(graph, speculation);
  if (speculation == TV_SPECULATIVE && options->optimize) {
    tv_dims_allow_assumptions(graph->dims);
  }
  TV_TRY(options->decoding ? tv_choose_decoding_branch(graph, options->decoding) : TV_OK);
  TV_TRY(tv_user_kernels_bind(&options->user_kernels, graph));
  const bool has_devices = options->devices->count > 0;
  TV_TRY(has_devices ? place_source_nodes(graph, options) : TV_OK);
  tv_group_by_precision(graph);
  TV_TRY(options->optimize ? tv_optimize(graph) : tv_settle_types(graph));
  TV_TRY(options->decoding ? tv_adapt_to_decoding(graph, options->decoding) : TV_OK);
  TV_TRY(tv_trim_captures(graph));
  TV_TRY(has_devices ? tv_place_nodes(graph, options->devices) : TV_OK);
  TV_TRY(tv_place_explain(graph, options->devices));
  return tv_dims_status(graph->dims);
}

static tv_status run_speculative_passes(tv_graph *graph, const void *options) {
  return run_passes(graph, options, TV_SPECULATIVE);
}

tv_status tv_round_for_precision(const tv_compile_options *options, bool is_for_file, tv_graph **source) {
  return tv_round_source(&(tv_source_rounding){run_speculative_passes, options, is_for_file}, source);
}

static tv_status compile_copy(tv_graph *graph, const tv_compile_options *options, tv_speculation speculation,
                              tv_schedule **out_schedule) {
  TV_TRY(run_passes(graph, options, speculation));
  tv_schedule_options scheduling = {
      .setting = {.options = &options->kernels, .weights = options->weights, .compile = options},
      .find_kernel = find_kernel,
      .parallel = options->parallel,
      .threads = options->threads};
  TV_TRY(tv_schedule_create(graph, &scheduling, out_schedule));
  return expect_taken_weights(*out_schedule);
}

tv_status tv_compile(const tv_graph *source, const tv_compile_options *options, tv_speculation speculation,
                     tv_schedule **out_schedule) {
  tv_graph *graph = NULL;
  TV_TRY(tv_graph_clone(source, &graph));
  *out_schedule = NULL;
  tv_status status = compile_copy(graph, options, speculation, out_schedule);
  tv_graph_release(graph);
  if (status) {
    tv_schedule_destroy(*out_schedule);
    *out_schedule = NULL;
  }
  return status;
}
