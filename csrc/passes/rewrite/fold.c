// A large result is not computed but described: its recipe holds a private copy of the node, which runs
// whenever a kernel wants to pack the result. So scaling or transposing weights costs no lasting memory.
#include "passes/rewrite/fold.h"

#include <math.h>

#include "backend/step.h"
#include "base/map.h"
#include "cpu/backend.h"
#include "ops/formula.h"
#include "passes/rewrite/equivalence.h"
#include "passes/rewrite/fold_encoded.h"
#include "passes/rewrite/fold_parts.h"
#include "passes/rewrite/query.h"
#include "tensor/strings.h"

// A recipe recomputes its inputs each time, so these two bound the work behind any one constant.
#define MAX_RECIPE_DEPTH 5
#define MAX_RECIPE_INPUTS 4
// A broadcast is free at run time, and then read from cache. Folded, it is worth no more than this.
#define MAX_EXPANDED_BYTES ((size_t)1 << 20)
// A build cannot be interrupted, so the work of folding comes out of the allowance too, at these rates.
#define LOADED_BYTES_PER_BYTE 8
#define FLOPS_PER_BYTE 256
// A result's text is about as long as the inputs' together, and is copied on its way into a constant.
#define TEXT_COPIES 8
// A recipe's work is not counted, so it must be about that of a copy. The product of two thin matrices is.
#define MAX_RECIPE_PRODUCT_DEPTH 256

typedef struct evaluation {
  tv_region region;  // Also holds the outputs' strings.
  tv_step_setting setting;
  tv_step step;
  double flops;
  double max_flops;  // Past this there are no outputs.
  int output_count;
  tv_tensor *outputs;
} evaluation;

static tv_status evaluate(const tv_node *node, evaluation *work) {
  static const tv_kernel_options EXACT = {.winograd = false};
  work->setting = (tv_step_setting){.options = &EXACT, .region = &work->region};
  const tv_tensor **inputs = TV_REGION_NEW(&work->region, const tv_tensor *, node->input_count);
  work->outputs = TV_REGION_NEW(&work->region, tv_tensor, node->output_count);
  if (inputs == NULL || work->outputs == NULL) {
    return tv_out_of_memory();
  }
  work->output_count = node->output_count;
  TV_TRY(tv_weights_create(false, &work->setting.weights));
  const tv_kernel *kernel = tv_cpu_backend.find_kernel(&tv_cpu_backend, node);
  TV_TRY(tv_step_prepare(&work->step, node, &tv_cpu_backend, kernel, &work->setting));
  for (int input = 0; input < node->input_count; input++) {
    inputs[input] = work->step.constants[input].tensor;
  }
  tv_fit fit;
  TV_TRY(tv_step_fit(&work->step, inputs, &work->region, &work->region, &fit));
  work->flops = fit.flops;
  if (work->flops > work->max_flops) {
    return TV_OK;
  }
  return tv_step_execute(&work->step, &fit, inputs, &(tv_workplace){.strings = &work->region}, work->outputs);
}

static void end_evaluation(evaluation *work) {
  for (int output = 0; output < work->output_count; output++) {
    tv_tensor_release(&work->outputs[output]);
  }
  tv_step_release(&work->step);
  tv_weights_release(work->setting.weights);
  tv_region_free(&work->region);
}

static uint64_t identity_of_contents(const tv_tensor *tensor) {
  if (tv_tensor_bytes(tensor) > TV_SMALL_CONSTANT_BYTES || tensor->dtype == TV_STRING) {
    return 0;
  }
  return tv_tensor_hash(tensor);
}

static tv_status adopt(tv_graph *graph, tv_value *value, tv_constant *constant) {
  tv_status status = tv_graph_set_constant(graph, value, constant);
  tv_constant_release(constant);
  return status;
}

// An `identity` of 0 asks for a unique one.
static tv_status create_constant(const tv_tensor *tensor, uint64_t identity, tv_constant **out_constant) {
  TV_TRY(tv_constant_create(tensor, identity, out_constant));
  const uint64_t by_contents = identity_of_contents(&(*out_constant)->tensor);
  if (by_contents != 0) {
    (*out_constant)->identity = by_contents;
  }
  return TV_OK;
}

tv_status tv_fold_store(tv_graph *graph, tv_value *value, const tv_tensor *tensor) {
  tv_constant *constant = NULL;
  TV_TRY(create_constant(tensor, 0, &constant));
  return adopt(graph, value, constant);
}

tv_status tv_fold_elements(tv_graph *graph, tv_value *value) {
  int64_t known[TV_MAX_TRACKED];
  int64_t converted[TV_MAX_TRACKED];
  const int64_t count = tv_fact_count(&value->fact);
  for (int index = 0; index < count; index++) {
    if (!tv_dim_is_known(value->fact.elements[index])) {
      return TV_OK;
    }
    known[index] = value->fact.elements[index].value;
  }
  tv_tensor tensor;
  TV_TRY(tv_value_describe(value, &tensor));
  tv_dtype_convert(count, TV_INT64, known, 1, tensor.dtype, converted, 1);
  tensor.data = converted;
  return tv_fold_store(graph, value, &tensor);
}

static bool is_settled(const tv_value *value) {
  const tv_fact *fact = &value->fact;
  for (int64_t index = 0; fact->elements != NULL && index < tv_fact_count(fact); index++) {
    if (!tv_dim_is_determined(fact->elements[index])) {
      return false;
    }
  }
  return fact->elements != NULL;
}

static bool has_settled_outputs(const tv_node *node) {
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output] != NULL && !is_settled(node->outputs[output])) {
      return false;
    }
  }
  return true;
}

static tv_status settle(tv_node *node) {
  tv_graph_remove_node(node->graph, node);
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output] != NULL) {
      TV_TRY(tv_fold_elements(node->graph, node->outputs[output]));
    }
  }
  return TV_OK;
}

static tv_status load_result(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  (void)description;
  const tv_node *node = ((const tv_graph *)context)->first;
  evaluation work = {.max_flops = INFINITY};
  tv_status status = evaluate(node, &work);
  if (status == TV_OK) {
    status = tv_tensor_keep(&work.outputs[0], NULL, out_tensor);
  }
  end_evaluation(&work);
  return tv_node_context(node, status);
}

static void release_graph(void *context) {
  tv_graph_release(context);
}

static tv_status copy_node(const tv_node *node, tv_graph *graph) {
  const tv_node_spec spec = {.name = node->name,
                             .op = node->op,
                             .opset = node->opset,
                             .input_count = node->input_count,
                             .output_count = 1};
  tv_node *copy = NULL;
  tv_value *value = NULL;
  TV_TRY(tv_graph_add_node(graph, &spec, &copy));
  TV_TRY(tv_node_copy_attributes(copy, node));
  for (int input = 0; input < node->input_count; input++) {
    const tv_value *original = node->inputs[input].value;
    if (original != NULL) {
      TV_TRY(tv_graph_add_value(graph, original->name, &value));
      TV_TRY(tv_graph_set_constant(graph, value, original->constant));
      tv_node_set_input(copy, input, value);
    }
  }
  TV_TRY(tv_graph_add_value(graph, node->outputs[0]->name, &value));
  value->fact.type = node->outputs[0]->fact.type;
  tv_node_set_output(copy, 0, value);
  return TV_OK;
}

static uint64_t identity_of_result(const tv_node *node, int output) {
  uint64_t identity = tv_hash(tv_node_hash_operation(node), &output, sizeof output);
  for (int input = 0; input < node->input_count; input++) {
    const tv_constant *constant = tv_value_constant(node->inputs[input].value);
    identity = tv_hash(identity, constant != NULL ? &constant->identity : &identity, sizeof identity);
  }
  return identity;
}

static tv_status fold_lazily(tv_node *node, int depth) {
  tv_value *result = node->outputs[0];
  tv_tensor description;
  tv_graph *private_graph = NULL;
  TV_TRY(tv_value_describe(result, &description));
  TV_TRY(tv_graph_create(node->name, NULL, &private_graph));
  tv_recipe_part *parts = TV_REGION_NEW(&private_graph->region, tv_recipe_part, node->input_count);
  tv_status status = parts != NULL ? copy_node(node, private_graph) : tv_out_of_memory();
  if (status != TV_OK) {
    tv_graph_release(private_graph);
    return status;
  }
  const tv_recipe recipe = {.load = load_result,
                            .release = release_graph,
                            .context = private_graph,
                            .depth = depth,
                            .parts = parts,
                            .part_count = tv_fold_find_parts(node, &description, parts)};
  tv_constant *constant = NULL;
  TV_TRY(tv_constant_create_lazy(&description, recipe, identity_of_result(node, 0), &constant));
  tv_graph_remove_node(node->graph, node);
  return adopt(node->graph, result, constant);
}

static tv_status store_results(tv_node *node, const tv_tensor *results) {
  const uint64_t first_identity = identity_of_result(node, 0);
  tv_graph_remove_node(node->graph, node);
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output] != NULL) {
      tv_constant *constant = NULL;
      TV_TRY(create_constant(&results[output], first_identity + (uint64_t)output, &constant));
      TV_TRY(adopt(node->graph, node->outputs[output], constant));
    }
  }
  return TV_OK;
}

static tv_status fold_now(tv_node *node, size_t *allowance) {
  evaluation work = {.max_flops = (double)*allowance * FLOPS_PER_BYTE};
  tv_status status = evaluate(node, &work);
  if (status == TV_OK && work.flops <= work.max_flops) {
    // How long strings are is known only now.
    const bool makes_strings = node->output_count > 0 && work.outputs[0].dtype == TV_STRING;
    const size_t cost = (size_t)(work.flops / FLOPS_PER_BYTE) + (makes_strings ? work.region.reserved : 0);
    *allowance -= cost < *allowance ? cost : *allowance;
    status = store_results(node, work.outputs);
  } else if (status != TV_OK &&
             (tv_status_code(status) == TV_RUN_ERROR || tv_status_code(status) == TV_SHAPE_ERROR)) {
    tv_status_free(status);
    status = TV_OK;
  }
  end_evaluation(&work);
  return tv_node_context(node, status);
}

typedef struct operands {
  size_t input_bytes;
  size_t loaded_bytes;  // With what their recipes load in turn, roughly.
  size_t text_bytes;    // Of the inputs' strings.
  size_t output_bytes;
  int depth;  // That a recipe for the result would have.
  bool has_strings;
} operands;

static size_t count_text(const tv_tensor *tensor) {
  const tv_string *const *strings = tensor->dtype == TV_STRING ? tensor->data : NULL;
  size_t bytes = 0;
  for (int64_t index = 0; strings != NULL && index < tv_tensor_count(tensor); index++) {
    bytes += tv_string_length(strings[index]);
  }
  return bytes;
}

static bool has_constant_inputs(const tv_node *node, operands *sizes) {
  for (int input = 0; input < node->input_count; input++) {
    const tv_value *value = node->inputs[input].value;
    const tv_constant *constant = tv_value_constant(value);
    if (value != NULL && constant == NULL) {
      return false;
    }
    if (constant != NULL) {
      sizes->input_bytes += tv_tensor_bytes(&constant->tensor);
      sizes->loaded_bytes += tv_tensor_bytes(&constant->tensor) * (size_t)(1 + constant->recipe.depth);
      sizes->text_bytes += count_text(&constant->tensor);
      sizes->depth = constant->recipe.depth >= sizes->depth ? constant->recipe.depth + 1 : sizes->depth;
    }
  }
  return true;
}

// An output whose size depends on data is at most a few times its inputs', so small inputs make it safe.
static bool has_bounded_outputs(const tv_node *node, operands *sizes) {
  for (int output = 0; output < node->output_count; output++) {
    const tv_fact *fact = node->outputs[output] != NULL ? &node->outputs[output]->fact : NULL;
    if (fact == NULL) {
      continue;
    }
    const int64_t count = tv_fact_count(fact);
    const bool bounded = count >= 0
                             ? count <= TV_MAX_ELEMENTS
                             : tv_node_is(node, "NonZero") && sizes->input_bytes <= TV_SMALL_CONSTANT_BYTES;
    if (fact->type.kind != TV_TENSOR || fact->type.optional || !bounded) {
      return false;
    }
    sizes->output_bytes += count > 0 ? (size_t)count * tv_dtype_size(fact->type.dtype) : 0;
    sizes->has_strings |= fact->type.dtype == TV_STRING;
  }
  return true;
}

static bool takes_little_work(const tv_node *node) {
  if (tv_node_is(node, "MatMul")) {
    return tv_shape_dim(tv_value_shape(tv_node_input(node, 0)), -1).value <= MAX_RECIPE_PRODUCT_DEPTH;
  }
  const bool sums = (node->op->flags & (TV_OP_SPATIAL | TV_OP_SENSITIVE)) || tv_node_is(node, "Gemm") ||
                    tv_node_is(node, "MatMulInteger") || tv_node_is(node, "QLinearMatMul");
  return !sums || (node->op->flags & TV_OP_ELEMENTWISE);
}

static tv_status fold_constants(tv_node *node, size_t *allowance) {
  operands sizes = {0};
  if (!has_constant_inputs(node, &sizes) || !has_bounded_outputs(node, &sizes) ||
      tv_cpu_backend.find_kernel(&tv_cpu_backend, node) == NULL) {
    return TV_OK;
  }
  // A recipe must not fail, as a division by zero would: the node may be in a branch that no run takes.
  const bool lazy = node->output_count == 1 && sizes.output_bytes > TV_SMALL_CONSTANT_BYTES &&
                    !sizes.has_strings && sizes.depth <= MAX_RECIPE_DEPTH &&
                    node->input_count <= MAX_RECIPE_INPUTS && takes_little_work(node) &&
                    !tv_node_divides_integers(node);
  // A lazy result takes its inputs' place. Any other stays in memory beside them.
  const size_t replaced = lazy ? sizes.input_bytes : 0;
  const size_t growth = sizes.output_bytes > replaced ? sizes.output_bytes - replaced : 0;
  const size_t cost =
      growth + sizes.text_bytes * TEXT_COPIES + (lazy ? 0 : sizes.loaded_bytes / LOADED_BYTES_PER_BYTE);
  if (cost > *allowance || (growth > MAX_EXPANDED_BYTES && tv_node_is(node, "Expand"))) {
    return TV_OK;
  }
  *allowance -= cost;
  return lazy ? fold_lazily(node, sizes.depth) : fold_now(node, allowance);
}

tv_status tv_fold(tv_node *node, size_t *allowance) {
  if (!tv_node_is_plain(node) || (node->op->flags & TV_OP_RANDOM) || tv_node_has_subgraphs(node)) {
    return TV_OK;
  }
  const tv_attribute *value = tv_node_is(node, "Constant") ? tv_node_attribute(node, "value") : NULL;
  if (value != NULL && node->outputs[0] != NULL) {
    tv_graph_remove_node(node->graph, node);
    return tv_graph_set_constant(node->graph, node->outputs[0], value->tensor);
  }
  TV_TRY(node->graph->before_fold != NULL ? node->graph->before_fold(node->graph->listener, node) : TV_OK);
  TV_TRY(tv_fold_encoded(node));
  if (node->removed) {
    return TV_OK;
  }
  return has_settled_outputs(node) ? settle(node) : fold_constants(node, allowance);
}
