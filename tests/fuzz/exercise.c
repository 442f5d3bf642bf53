#include "exercise.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/checked.h"
#include "formats/load.h"
#include "formats/onnx/save.h"
#include "graph/infer.h"
#include "passes/precision/rules.h"
#include "runtime/model.h"
#include "tensor/encoding.h"

// A model may fairly ask for much memory and time. Giving it little keeps the fuzzer fast.
#define MEMORY_BYTES ((size_t)1 << 20)
#define RUN_TICKS (CLOCKS_PER_SEC / 20)

// The linker puts these in place of the engine's own.
size_t __wrap_tv_memory_limit(void) {  // NOLINT(bugprone-reserved-identifier)
  return MEMORY_BYTES;
}

tv_status __wrap_tv_memory_check(size_t bytes) {  // NOLINT(bugprone-reserved-identifier)
  return bytes <= MEMORY_BYTES ? TV_OK : tv_out_of_memory();
}

const char *__asan_default_options(void) {  // NOLINT(bugprone-reserved-identifier)
  return "allocator_may_return_null=1:max_allocation_size_mb=64:malloc_context_size=6:quarantine_size_mb=32";
}

static bool succeeded(tv_status status) {
  tv_status_free(status);
  return status == TV_OK;
}

tv_blob *fuzz_copy(const uint8_t *data, size_t size) {
  tv_blob *blob = NULL;
  if (!succeeded(tv_blob_allocate(size, &blob))) {
    abort();
  }
  memcpy(blob->data, data, size);
  return blob;
}

tv_graph *fuzz_load(tv_blob *bytes) {
  tv_graph *graph = NULL;
  tv_status_free(tv_load_bytes(bytes, NULL, &graph));
  tv_blob_release(bytes);
  return graph;
}

static void check_reload(tv_blob *saved) {
  tv_graph *graph = NULL;
  tv_status status = tv_load_bytes(saved, NULL, &graph);
  if (status && tv_status_code(status) != TV_LIMIT_ERROR) {
    (void)fprintf(stderr, "a saved model does not load: %s\n", tv_status_message(status));
    abort();
  }
  tv_status_free(status);
  tv_graph_release(graph);
}

void fuzz_inspect(const tv_graph *graph) {
  tv_graph *copy = NULL;
  if (succeeded(tv_graph_clone(graph, &copy))) {
    tv_status_free(tv_graph_infer(copy));
    tv_graph_release(copy);
  }
  tv_blob *saved = NULL;
  if (succeeded(tv_save_bytes(graph, false, &saved))) {
    check_reload(saved);
    tv_blob_release(saved);
  }
}

// Takes the next choice of `count` from the number.
static int choose(uint64_t *choice, int count) {
  const int chosen = (int)(*choice % (uint64_t)count);
  *choice = tv_max((int64_t)(*choice / (uint64_t)count), 1);
  return chosen;
}

static tv_status make_input(const tv_value *input, int64_t free_size, tv_tensor *out_tensor) {
  const tv_type *type = &input->fact.type;
  if (input->constant) {
    TV_TRY(tv_constant_load(input->constant, out_tensor));
  } else if (type->kind == TV_TENSOR && type->dtype != TV_UNDEFINED) {
    int64_t dims[TV_MAX_RANK];
    const int rank = (int)tv_max(type->shape.rank, 0);
    for (int axis = 0; axis < rank; axis++) {
      dims[axis] = tv_dim_is_known(type->shape.dims[axis]) ? type->shape.dims[axis].value : free_size;
    }
    TV_TRY(tv_tensor_init(out_tensor, type->dtype, rank, dims));
    TV_TRY(tv_tensor_allocate(out_tensor, NULL));
    memset(out_tensor->data, 0, tv_tensor_bytes(out_tensor));
  }
  const bool fits = type->kind == TV_TENSOR && out_tensor->data && out_tensor->dtype == type->dtype;
  return fits ? tv_input_check(input, out_tensor) : tv_fail(TV_INPUT_ERROR, "it cannot be fed");
}

static tv_status look_at_clock(void *deadline) {
  return clock() < *(clock_t *)deadline ? TV_OK : tv_fail(TV_STOPPED, "time is up");
}

static void run_once(const tv_variant *variant, int64_t free_size) {
  const size_t input_count = variant->graph->inputs.count;
  const size_t count = input_count + variant->graph->outputs.count;
  tv_tensor *tensors = tv_allocate(count, sizeof *tensors);
  bool ready = tensors != NULL;
  for (size_t index = 0; ready && index < input_count; index++) {
    ready = succeeded(make_input(variant->graph->inputs.items[index], free_size, &tensors[index]));
  }
  if (ready) {
    clock_t deadline = clock() + RUN_TICKS;
    tv_session session;
    tv_session_begin(&session, variant->model);
    session.team.poll = look_at_clock;
    session.team.poll_context = &deadline;
    tv_status_free(tv_program_run(variant->program, &session.run, tensors, tensors + input_count));
    tv_session_end(&session);
  }
  for (size_t index = 0; tensors && index < count; index++) {
    tv_tensor_release(&tensors[index]);
  }
  tv_free(tensors);
}

// The first `fed` inputs are fed, and the others are constants if they have a default.
static void build_and_run(tv_model *model, size_t fed, uint64_t *choice) {
  static const tv_shape ANY_RANK = {.rank = TV_UNKNOWN_RANK};
  const size_t count = model->source->inputs.count;
  tv_input_choice *inputs = tv_allocate(count, sizeof *inputs);
  const bool frees_shapes = choose(choice, 4) == 0;
  for (size_t index = 0; inputs && index < count && index < fed; index++) {
    const tv_value *input = model->source->inputs.items[index];
    const bool frees = frees_shapes && input->constant && input->fact.type.kind == TV_TENSOR;
    inputs[index] = (tv_input_choice){.fed = true, .shape = frees ? &ANY_RANK : NULL};
  }
  tv_variant *variant = NULL;
  if (inputs && succeeded(tv_variant_create(model, &(tv_variant_spec){.inputs = inputs}, &variant))) {
    run_once(variant, choose(choice, 4));
    tv_variant_release(variant);
  }
  tv_free(inputs);
}

// As if by name, so that the smallest products are rounded too.
static void ask_for_int8(tv_graph *graph) {
  TV_FOR_EACH_NODE (node, graph) {
    node->precision = TV_INT8;
    node->precision_named = true;
  }
}

void fuzz_run(tv_graph *graph, uint64_t choice) {
  static const char *const WEIGHTS[] = {NULL, NULL, NULL, NULL, NULL, "float16", "int8", "int4:16"};
  static tv_context *context;
  if (!context && !succeeded(tv_context_create(&(tv_context_options){.threads = 1}, &context))) {
    abort();
  }
  tv_compile_options options = {.optimize = choose(&choice, 8) > 0, .kernels.winograd = true};
  tv_encoding asked = {0};
  tv_status_free(tv_encoding_parse_option(WEIGHTS[choose(&choice, TV_COUNT_OF(WEIGHTS))], &asked));
  tv_precision_rule blanket = {.dtype = asked.dtype, .block = (int)asked.block};
  if (asked.dtype != TV_UNDEFINED) {
    tv_status_free(
        tv_weights_rules_apply(&(tv_precision_rules){.rules = {.items = &blanket, .count = 1}}, graph));
  }
  if (choose(&choice, 4) == 0) {
    ask_for_int8(graph);
  }
  tv_model *model = NULL;
  if (succeeded(tv_model_create(graph, context, &options, &model))) {
    build_and_run(model, SIZE_MAX, &choice);
    build_and_run(model, choose(&choice, 4) > 0, &choice);
    tv_model_release(model);
  }
}
