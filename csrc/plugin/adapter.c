// Calls a plugin's adapters.
#include <inttypes.h>

#include "ops/custom.h"
#include "ops/registry.h"
#include "plugin/context.h"

typedef struct tv_plugin_adaptation {
  tv_expansion *to;
  TV_ARRAY(tv_value *) values;        // By tolva_value.
  TV_ARRAY(tv_attribute) attributes;  // For the target. They wait, so that the foreign ones stay readable.
} adaptation;

static bool is_adapting(tolva_context *context, const char *function) {
  return tv_plugin_require(context, context->adaptation != NULL, function, "adapt");
}

static tv_status find_op(const char *domain, const char *name, const tv_op **out_op, int *out_opset) {
  *out_op = tv_registry_find(domain, name, TV_NEWEST_OPSET);
  if (!*out_op) {
    return tv_fail(TV_UNSUPPORTED, "its adapter needs the unknown operator '%s'", name);
  }
  *out_opset = domain ? (*out_op)->since : TV_NEWEST_OPSET;
  return TV_OK;
}

static tv_status read_attribute(tolva_context *context, const tolva_attribute *list, int index,
                                tv_attribute *out_attribute) {
  tv_attribute_spec spec;
  TV_TRY(tv_plugin_read_attribute(list, index, &context->region, &spec));
  *out_attribute = spec.value;
  return spec.has_default ? TV_OK
                          : tv_fail(TV_MODEL_ERROR, "attribute '%s' is set without a value", spec.value.name);
}

static void release_attribute(const tv_attribute *attribute) {
  if (attribute->type == TV_ATTRIBUTE_TENSOR) {
    tv_constant_release(attribute->tensor);
  }
}

tolva_result tv_plugin_set_attribute(tolva_context *context, const tolva_attribute *given) {
  tv_attribute attribute = {0};
  if (!is_adapting(context, "set_attribute") ||
      tv_plugin_check(context, read_attribute(context, given, 0, &attribute)) != TOLVA_OK) {
    return TOLVA_FAILED;
  }
  tv_status status = TV_ARRAY_PUSH_IN(&context->region, &context->adaptation->attributes, attribute);
  if (status) {
    release_attribute(&attribute);
  }
  return tv_plugin_check(context, status);
}

static tv_status find_value(const adaptation *self, tolva_value number, tv_value **out_value) {
  if (number < TOLVA_NO_VALUE || number >= (int64_t)self->values.count) {
    return tv_fail(TV_MODEL_ERROR, "its adapter uses value %" PRId32 ", but there are only %zu", number,
                   self->values.count);
  }
  *out_value = number == TOLVA_NO_VALUE ? NULL : self->values.items[number];
  return TV_OK;
}

// Takes the error out of the expansion, where building leaves it.
static tv_status take_status(tv_expansion *to) {
  tv_status status = to->status;
  to->status = TV_OK;
  return status;
}

static tv_status emit(tolva_context *context, const char *full_name, const tolva_value *numbers,
                      int input_count, int output_count) {
  adaptation *self = context->adaptation;
  const char *domain = NULL;
  const char *name = NULL;
  const tv_op *op = NULL;
  int opset = 0;
  TV_TRY(tv_op_split_name(full_name, &context->region, &domain, &name));
  TV_TRY(find_op(domain, name, &op, &opset));
  if (input_count < 0 || output_count < 1) {
    return tv_fail(TV_MODEL_ERROR, "its adapter adds a node with %d inputs and %d outputs", input_count,
                   output_count);
  }
  tv_value **inputs = TV_REGION_NEW(&context->region, tv_value *, input_count);
  if (!inputs) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < input_count; index++) {
    TV_TRY(find_value(self, numbers[index], &inputs[index]));
  }
  tv_expand_node(self->to, op, opset, inputs, input_count, output_count);
  TV_TRY(take_status(self->to));
  for (int index = 0; index < output_count; index++) {
    TV_TRY(TV_ARRAY_PUSH_IN(&context->region, &self->values, tv_expand_result(self->to, index)));
  }
  return TV_OK;
}

tolva_value tv_plugin_add_node(tolva_context *context, const char *op, const tolva_value *inputs,
                               int32_t input_count, const tolva_attribute *attributes,
                               int32_t attribute_count, int32_t output_count) {
  if (!is_adapting(context, "add_node")) {
    return TOLVA_NO_VALUE;
  }
  tolva_value first = (tolva_value)context->adaptation->values.count;
  tv_status status = emit(context, op, inputs, input_count, output_count);
  for (int index = 0; !status && index < attribute_count; index++) {
    tv_attribute attribute = {0};
    status = read_attribute(context, attributes, index, &attribute);
    if (!status) {
      status = tv_node_set_attribute(context->adaptation->to->last, &attribute);
      release_attribute(&attribute);
    }
  }
  return tv_plugin_check(context, status) == TOLVA_OK ? first : TOLVA_NO_VALUE;
}

static tv_status add_constant(tolva_context *context, const tolva_tensor *given) {
  tv_tensor tensor;
  TV_TRY(tv_plugin_read_tensor(given, &tensor));
  tv_value *value = tv_expand_constant(context->adaptation->to, &tensor);
  TV_TRY(take_status(context->adaptation->to));
  return TV_ARRAY_PUSH_IN(&context->region, &context->adaptation->values, value);
}

tolva_value tv_plugin_add_constant(tolva_context *context, const tolva_tensor *tensor) {
  bool added = is_adapting(context, "add_constant") &&
               tv_plugin_check(context, add_constant(context, tensor)) == TOLVA_OK;
  return added ? (tolva_value)context->adaptation->values.count - 1 : TOLVA_NO_VALUE;
}

tolva_result tv_plugin_give_output(tolva_context *context, int32_t index, tolva_value number) {
  adaptation *self = context->adaptation;
  tv_value *value = NULL;
  if (!is_adapting(context, "give_output") ||
      tv_plugin_check(context, find_value(self, number, &value)) != TOLVA_OK) {
    return TOLVA_FAILED;
  }
  if (value && index >= 0) {
    tv_value *given = tv_expand_output(self->to, index, value);
    self->values.items[number] = number < context->node->input_count ? value : given;
  }
  return tv_plugin_check(context, take_status(self->to));
}

static tv_status retarget(const adaptation *self, const tv_plugin_adapter *adapter) {
  const tv_op *op = NULL;
  int opset = 0;
  TV_TRY(find_op(adapter->target.domain, adapter->target.name, &op, &opset));
  tv_expand_rename(self->to, op, opset);
  if (adapter->adapt) {
    self->to->node->attributes.count = 0;
  }
  for (size_t index = 0; index < self->attributes.count; index++) {
    TV_TRY(tv_node_set_attribute(self->to->node, &self->attributes.items[index]));
  }
  return TV_OK;
}

tv_status tv_plugin_adapt(tv_expansion *to) {
  const tv_plugin_adapter *adapter = to->context;
  adaptation self = {.to = to};
  tolva_context context = {
      .code = TV_MODEL_ERROR, .node = to->node, .dims = to->node->graph->dims, .adaptation = &self};
  tolva_result result = tv_plugin_check(&context, tv_plugin_show_facts(&context, TV_UNDEFINED));
  for (int index = 0; result == TOLVA_OK && index < to->node->input_count; index++) {
    result = tv_plugin_check(&context,
                             TV_ARRAY_PUSH_IN(&context.region, &self.values, tv_expand_input(to, index)));
  }
  if (result == TOLVA_OK && adapter->adapt) {
    result = adapter->adapt(&context);
  }
  if (result == TOLVA_OK && !context.status && adapter->target.name) {
    result = tv_plugin_check(&context, retarget(&self, adapter));
  }
  for (size_t index = 0; index < self.attributes.count; index++) {
    release_attribute(&self.attributes.items[index]);
  }
  return tv_plugin_finish(&context, result, "adapt");
}
