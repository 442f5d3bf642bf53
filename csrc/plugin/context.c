// Contexts, and shapes and tensors between the engine's form and the plugin's.
#include "plugin/context.h"

#include <inttypes.h>
#include <string.h>

_Static_assert(TOLVA_MAX_RANK == TV_MAX_RANK && TOLVA_UNKNOWN == TV_UNKNOWN_RANK,
               "shapes are copied as they are");

// The size that stands for a context's first symbol. The others count down from it.
enum { FIRST_SYMBOL = TOLVA_UNKNOWN - 1 };

tolva_result tv_plugin_check(tolva_context *context, tv_status status) {
  if (context->status) {
    tv_status_free(status);
  } else {
    context->status = status;
  }
  return context->status ? TOLVA_FAILED : TOLVA_OK;
}

bool tv_plugin_require(tolva_context *context, bool allowed, const char *function, const char *callback) {
  if (!allowed) {
    tv_plugin_check(context, tv_fail(context->code, "the plugin calls %s outside '%s'", function, callback));
  }
  return allowed && !context->status;
}

tv_status tv_plugin_finish(tolva_context *context, tolva_result result, const char *callback) {
  for (size_t index = 0; index < context->held.count; index++) {
    tv_blob_release(context->held.items[index]);
  }
  tv_region_free(&context->region);
  if (result != TOLVA_OK && !context->status) {
    return tv_fail(context->code, "the plugin's '%s' failed without saying why", callback);
  }
  return context->status;
}

static tv_status show_dim(tolva_context *context, tv_dim dim, int64_t *out_size) {
  if (tv_dim_is_known(dim) || tv_dim_is_unknown(dim)) {
    *out_size = tv_dim_is_known(dim) ? dim.value : TOLVA_UNKNOWN;
    return TV_OK;
  }
  size_t index = 0;
  while (index < context->symbols.count && !tv_dim_equal(context->symbols.items[index], dim)) {
    index++;
  }
  *out_size = FIRST_SYMBOL - (int64_t)index;
  return index < context->symbols.count ? TV_OK : TV_ARRAY_PUSH_IN(&context->region, &context->symbols, dim);
}

tv_status tv_plugin_show_shape(tolva_context *context, const tv_shape *shape, tolva_shape *out_shape) {
  *out_shape = (tolva_shape){.rank = shape->rank};
  for (int axis = 0; axis < shape->rank; axis++) {
    TV_TRY(show_dim(context, shape->dims[axis], &out_shape->dims[axis]));
  }
  return TV_OK;
}

tv_status tv_plugin_read_shape(const tolva_context *context, const tolva_shape *shape, tv_shape *out_shape) {
  if (shape && shape->rank < TOLVA_UNKNOWN) {
    return tv_fail(TV_SHAPE_ERROR, "a shape cannot have rank %" PRId32, shape->rank);
  }
  TV_TRY(tv_shape_set_unknown(out_shape, shape ? shape->rank : TV_UNKNOWN_RANK));
  for (int axis = 0; shape && axis < shape->rank; axis++) {
    int64_t size = shape->dims[axis];
    if (size >= 0) {
      out_shape->dims[axis] = tv_dim_of(size);
    } else if (size <= FIRST_SYMBOL && size > FIRST_SYMBOL - (int64_t)context->symbols.count) {
      out_shape->dims[axis] = context->symbols.items[FIRST_SYMBOL - size];
    }
  }
  return TV_OK;
}

void tv_plugin_show_tensor(const tv_tensor *tensor, tolva_tensor *out_tensor) {
  bool sized = tensor->rank != TV_UNKNOWN_RANK;
  *out_tensor = (tolva_tensor){.size = sizeof *out_tensor,
                               .dtype = (tolva_dtype)tensor->dtype,
                               .shape = {.rank = tensor->rank},
                               .count = sized ? tv_tensor_count(tensor) : TOLVA_UNKNOWN,
                               .data = tensor->data};
  memcpy(out_tensor->shape.dims, tensor->dims, sized ? (size_t)tensor->rank * sizeof(int64_t) : 0);
}

tv_status tv_plugin_read_tensor(const tolva_tensor *given, tv_tensor *out_tensor) {
  tolva_tensor tensor;
  TV_TRY(tv_struct_read(given, &tensor, sizeof tensor));
  if (!tv_dtype_is_valid(tensor.dtype) || tensor.dtype == TV_STRING || tensor.shape.rank < 0 ||
      !tensor.data) {
    return tv_fail(TV_CONFIG_ERROR, "a plugin's tensor needs a numeric dtype, a shape and data");
  }
  TV_TRY(tv_tensor_init(out_tensor, (tv_dtype)tensor.dtype, tensor.shape.rank, tensor.shape.dims));
  out_tensor->data = tensor.data;
  return TV_OK;
}

// Makes the lists of inputs and outputs, which are one array, with an entry for each operand that is present.
static tv_status list_operands(tolva_context *context) {
  const tv_node *node = context->node;
  int count = node->input_count + node->output_count;
  tolva_tensor *tensors = TV_REGION_NEW(&context->region, tolva_tensor, count);
  context->inputs = TV_REGION_NEW(&context->region, tolva_tensor *, count);
  if (!tensors || !context->inputs) {
    return tv_out_of_memory();
  }
  context->outputs = context->inputs + node->input_count;
  for (int index = 0; index < count; index++) {
    const tv_value *value =
        index < node->input_count ? node->inputs[index].value : node->outputs[index - node->input_count];
    if (value && value->fact.type.dtype == TV_STRING) {
      return tv_fail(TV_UNSUPPORTED, "'%s' holds strings, which a plugin cannot take", value->name);
    }
    context->inputs[index] = value ? &tensors[index] : NULL;
  }
  return TV_OK;
}

static tv_status show_fact(tolva_context *context, const tv_fact *fact, tv_dtype floats_as,
                           tolva_tensor *out_tensor) {
  tv_dtype dtype = floats_as && tv_dtype_is_float(fact->type.dtype) ? floats_as : fact->type.dtype;
  bool readable = fact->data && dtype == fact->type.dtype && tv_tensor_is_dense(fact->data);
  *out_tensor = (tolva_tensor){.size = sizeof *out_tensor,
                               .dtype = (tolva_dtype)dtype,
                               .count = tv_fact_count(fact),
                               .data = readable ? fact->data->data : NULL};
  return tv_plugin_show_shape(context, &fact->type.shape, &out_tensor->shape);
}

tv_status tv_plugin_show_facts(tolva_context *context, tv_dtype floats_as) {
  const tv_node *node = context->node;
  const tv_infer *infer = context->infer;
  TV_TRY(list_operands(context));
  for (int index = 0; index < node->input_count; index++) {
    if (context->inputs[index]) {
      const tv_fact *fact = infer ? infer->inputs[index] : &node->inputs[index].value->fact;
      TV_TRY(show_fact(context, fact, floats_as, context->inputs[index]));
    }
  }
  for (int index = 0; index < node->output_count; index++) {
    if (context->outputs[index]) {
      const tv_fact *fact = infer ? &infer->outputs[index] : &node->outputs[index]->fact;
      TV_TRY(show_fact(context, fact, floats_as, context->outputs[index]));
    }
  }
  return TV_OK;
}

tv_status tv_plugin_show_tensors(tolva_context *context) {
  const tv_call *call = context->call;
  TV_TRY(list_operands(context));
  for (int index = 0; index < call->input_count + call->output_count; index++) {
    if (context->inputs[index]) {
      tv_plugin_show_tensor(
          index < call->input_count ? call->inputs[index] : call->outputs[index - call->input_count],
          context->inputs[index]);
    }
  }
  return TV_OK;
}
