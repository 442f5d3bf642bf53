// The table of functions that plugins call.
#include <inttypes.h>
#include <stdarg.h>

#include "plugin/context.h"

TV_PRINTF(2) static tolva_result fail(tolva_context *context, const char *format, ...) {
  tv_text text = {0};
  va_list arguments;
  va_start(arguments, format);
  tv_text_append_list(&text, format, arguments);
  va_end(arguments);
  tv_plugin_check(context, tv_fail(context->code, "%s", tv_text_get(&text)));
  tv_text_free(&text);
  return TOLVA_FAILED;
}

static int32_t input_count(tolva_context *context) {
  return context->node ? context->node->input_count : 0;
}

static int32_t output_count(tolva_context *context) {
  return context->node ? context->node->output_count : 0;
}

static const tolva_tensor *input(tolva_context *context, int32_t index) {
  return index >= 0 && index < input_count(context) ? context->inputs[index] : NULL;
}

static const tolva_tensor *output(tolva_context *context, int32_t index) {
  return index >= 0 && index < output_count(context) ? context->outputs[index] : NULL;
}

static tolva_result set_output(tolva_context *context, int32_t index, tolva_dtype dtype,
                               const tolva_shape *shape) {
  if (!tv_plugin_require(context, context->infer != NULL, "set_output", "infer")) {
    return TOLVA_FAILED;
  }
  if (index < 0 || !tv_op_output(context->node->op, index) || (dtype != 0 && !tv_dtype_is_valid(dtype))) {
    return fail(context, "the plugin cannot give output %" PRId32 " dtype %" PRId32, index, dtype);
  }
  if (index >= output_count(context)) {
    return TOLVA_OK;  // An optional output that this node leaves out.
  }
  tv_type *type = &context->infer->outputs[index].type;
  type->dtype = (tv_dtype)dtype;
  return tv_plugin_check(context, tv_plugin_read_shape(context, shape, &type->shape));
}

static tv_status broadcast_shapes(tolva_context *context, const tolva_shape *given, int32_t count,
                                  bool conservative, tolva_shape *out_shape) {
  tv_shape *shapes = TV_REGION_NEW(&context->region, tv_shape, count);
  const tv_shape **pointers = TV_REGION_NEW(&context->region, const tv_shape *, count);
  if (!shapes || !pointers) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < count; index++) {
    TV_TRY(tv_plugin_read_shape(context, &given[index], &shapes[index]));
    pointers[index] = &shapes[index];
    // Without a table to compute in, a symbol is only an unknown size.
    for (int axis = 0; !context->dims && axis < shapes[index].rank; axis++) {
      shapes[index].dims[axis] = given[index].dims[axis] < 0 ? tv_dim_unknown() : shapes[index].dims[axis];
    }
  }
  tv_shape result;
  TV_TRY(tv_shape_broadcast(context->dims, pointers, count, conservative, &result));
  return tv_plugin_show_shape(context, &result, out_shape);
}

static tolva_result broadcast(tolva_context *context, const tolva_shape *shapes, int32_t count,
                              int32_t conservative, tolva_shape *out_shape) {
  return tv_plugin_check(context, broadcast_shapes(context, shapes, count, conservative, out_shape));
}

static tolva_result reduce(tolva_context *context, const tolva_shape *given, const int64_t *axes,
                           int32_t axis_count, int32_t keep_dims, int32_t empty_means_none,
                           int32_t assumed_rank, tolva_shape *out_shape) {
  tv_reduction reduction = {axes, axis_count, keep_dims, empty_means_none, assumed_rank >= 0, assumed_rank};
  tv_shape shape;
  tv_status status = tv_plugin_read_shape(context, given, &shape);
  status = status ? status : tv_shape_reduce(&shape, &reduction, &shape);
  return tv_plugin_check(context, status ? status : tv_plugin_show_shape(context, &shape, out_shape));
}

static tolva_result expand_to_format(tolva_context *context, const tolva_shape *given, const char *name,
                                     tolva_shape *out_shape) {
  tv_axis_labels format;
  if (!name || !tv_axis_labels_from_name(name, &format)) {
    return fail(context, "unknown format '%s'", name ? name : "");
  }
  tv_shape shape;
  tv_status status = tv_plugin_read_shape(context, given, &shape);
  status = status ? status : tv_shape_expand_to_format(&shape, format, &shape);
  return tv_plugin_check(context, status ? status : tv_plugin_show_shape(context, &shape, out_shape));
}

static tv_status size_output(tolva_context *context, int32_t index, const tolva_shape *given) {
  tv_shape shape;
  TV_TRY(tv_plugin_read_shape(context, given, &shape));
  if (!output(context, index) || !given || !tv_shape_is_static(&shape)) {
    return tv_fail(TV_RUN_ERROR, "the plugin cannot give output %" PRId32 " shape %s", index,
                   tv_shape_phrase(&shape).text);
  }
  const tv_tensor *tensor = context->call->outputs[index];
  tv_shape inferred = context->node->outputs[index]->fact.type.shape;
  if (tensor->rank != TV_UNKNOWN_RANK) {
    tv_shape_set_known(&inferred, tensor->rank, tensor->dims);
  }
  bool agrees = !tv_shape_has_rank(&inferred) || inferred.rank == shape.rank;
  for (int axis = 0; agrees && axis < inferred.rank; axis++) {
    agrees = !tv_dim_differ(inferred.dims[axis], shape.dims[axis]);
  }
  if (!agrees) {
    return tv_fail(TV_RUN_ERROR, "the kernel gives output %" PRId32 " shape %s, but inference gave %s", index,
                   tv_shape_phrase(&shape).text, tv_shape_phrase(&inferred).text);
  }
  TV_TRY(tv_call_allocate(context->call, index, given->rank, given->dims));
  tv_plugin_show_tensor(tensor, context->outputs[index]);
  return TV_OK;
}

static const tolva_tensor *allocate_output(tolva_context *context, int32_t index, const tolva_shape *shape) {
  bool done = tv_plugin_require(context, context->call != NULL, "allocate_output", "execute") &&
              tv_plugin_check(context, size_output(context, index, shape)) == TOLVA_OK;
  return done ? context->outputs[index] : NULL;
}

static void *scratch(tolva_context *context, size_t bytes) {
  tv_blob *blob = NULL;
  tv_status status =
      tv_allocator_lease(context->call ? context->call->allocator : NULL, bytes ? bytes : 1, &blob);
  status = status ? status : TV_ARRAY_PUSH_IN(&context->region, &context->held, blob);
  if (status) {
    tv_blob_release(blob);
    tv_plugin_check(context, status);
    return NULL;
  }
  return blob->data;
}

static void parallel_for(tolva_context *context, int64_t count, tolva_task task, void *argument) {
  if (count > 0) {
    tv_parallel_for(context->call ? context->call->team : NULL, count, task, argument);
  }
}

static int32_t worker_count(tolva_context *context) {
  return tv_team_size(context->call ? context->call->team : NULL);
}

const tolva_host tv_plugin_host = {
    .size = sizeof(tolva_host),
    .abi_version = TOLVA_ABI_VERSION,
    .fail = fail,
    .register_op = tv_plugin_register_op,
    .register_kernel = tv_plugin_register_kernel,
    .register_adapter = tv_plugin_register_adapter,
    .input_count = input_count,
    .output_count = output_count,
    .input = input,
    .output = output,
    .attribute = tv_plugin_attribute,
    .set_output = set_output,
    .broadcast = broadcast,
    .reduce = reduce,
    .expand_to_format = expand_to_format,
    .allocate_output = allocate_output,
    .scratch = scratch,
    .parallel_for = parallel_for,
    .worker_count = worker_count,
    .set_attribute = tv_plugin_set_attribute,
    .add_node = tv_plugin_add_node,
    .add_constant = tv_plugin_add_constant,
    .give_output = tv_plugin_give_output,
    .register_delegate = tv_plugin_register_delegate,
    .op_type = tv_plugin_op_type,
    .next_node = tv_plugin_next_node,
    .input_value = tv_plugin_input_value,
    .output_value = tv_plugin_output_value,
    .partition_onnx = tv_plugin_partition_onnx,
};
