// Model-local functions. A call is replaced by the function's nodes, which are named "<call>/<node>".
#include "formats/onnx/import.h"
#include "ops/registry.h"

typedef struct call {
  const tv_scope *caller;
  const tv_message *node;
  const tv_message *function;
  tv_scope scope;
  tv_scope defaults;  // The empty scope in which the attributes' defaults are written.
  tv_map arguments;
  tv_map results;
} call;

// The lengths in front keep the three parts apart.
static tv_status function_key(tv_importer *importer, tv_bytes domain, tv_bytes name, tv_bytes overload,
                              const char **out_key) {
  tv_phrase lengths = tv_phrase_format("%zu %zu ", domain.size, name.size);
  TV_TRY(tv_import_name(importer, lengths.text, domain, out_key));
  TV_TRY(tv_import_name(importer, *out_key, name, out_key));
  return tv_import_name(importer, *out_key, overload, out_key);
}

static tv_status import_function(tv_importer *importer, tv_bytes bytes) {
  tv_local_function *function = TV_REGION_NEW(&importer->scratch, tv_local_function, 1);
  if (!function) {
    return tv_out_of_memory();
  }
  TV_TRY(TV_ARRAY_PUSH_IN(&importer->scratch, &importer->function_list, function));
  const tv_message *message = &function->message;
  TV_TRY(tv_message_parse(bytes, "a function", &function->message));
  TV_TRY(tv_import_opsets(importer, message, ONNX_FUNCTION_OPSET_IMPORT, &function->opsets));
  tv_bytes name = tv_message_bytes(message, ONNX_FUNCTION_NAME);
  const char *key = NULL;
  TV_TRY(function_key(importer, tv_import_domain(message, ONNX_FUNCTION_DOMAIN), name,
                      tv_message_bytes(message, ONNX_FUNCTION_OVERLOAD), &key));
  if (tv_map_get_name(&importer->functions, key)) {
    return tv_fail(TV_MODEL_ERROR, "the function '%.*s' is defined twice", TV_SHOW(name));
  }
  return tv_map_put_name(&importer->functions, key, function);
}

tv_status tv_import_functions(tv_importer *importer, const tv_message *model) {
  for (tv_cursor entry = tv_message_each(model, ONNX_MODEL_FUNCTIONS); tv_cursor_next(&entry);) {
    TV_TRY(import_function(importer, entry.field.bytes));
  }
  return TV_OK;
}

tv_status tv_import_callee(tv_importer *importer, const tv_message *node, tv_local_function **out_function) {
  *out_function = NULL;
  if (importer->function_list.count > 0) {
    const char *key = NULL;
    TV_TRY(function_key(importer, tv_import_domain(node, ONNX_NODE_DOMAIN),
                        tv_message_bytes(node, ONNX_NODE_OP_TYPE), tv_message_bytes(node, ONNX_NODE_OVERLOAD),
                        &key));
    *out_function = tv_map_get_name(&importer->functions, key);
  }
  return TV_OK;
}

static tv_status bind_attributes(call *call, const tv_scope *scope, const tv_message *owner, int field) {
  for (tv_cursor entry = tv_message_each(owner, field); tv_cursor_next(&entry);) {
    tv_argument *argument = TV_REGION_NEW(&scope->importer->scratch, tv_argument, 1);
    if (!argument) {
      return tv_out_of_memory();
    }
    tv_bytes name;
    TV_TRY(tv_import_argument(scope, entry.field.bytes, &name, argument));
    if (argument->scope) {
      TV_TRY(tv_map_put(&call->arguments, name.data, name.size, argument));
    }
  }
  return TV_OK;
}

static tv_status check_count(const call *call, int node_field, int function_field, const char *what) {
  size_t given = tv_message_count(call->node, node_field);
  size_t declared = tv_message_count(call->function, function_field);
  if (given > declared) {
    return tv_fail(TV_MODEL_ERROR, "it has %zu %s, but the function has %zu", given, what, declared);
  }
  return TV_OK;
}

static tv_status bind_inputs(call *call) {
  TV_TRY(check_count(call, ONNX_NODE_INPUT, ONNX_FUNCTION_INPUT, "inputs"));
  tv_cursor actual = tv_message_each(call->node, ONNX_NODE_INPUT);
  for (tv_cursor formal = tv_message_each(call->function, ONNX_FUNCTION_INPUT); tv_cursor_next(&formal);) {
    tv_value *value = NULL;
    if (tv_cursor_next(&actual)) {
      TV_TRY(tv_scope_find(call->caller, actual.field.bytes, &value));
    }
    TV_TRY(tv_scope_bind(&call->scope, formal.field.bytes, value));
  }
  return TV_OK;
}

// Lets the function's node write straight into the caller's value.
static tv_status promise_result(call *call, tv_bytes formal, tv_value *actual) {
  return formal.size > 0 ? tv_map_put(&call->results, formal.data, formal.size, actual) : TV_OK;
}

// A result that is one of the function's inputs, or is listed twice, has no node of its own to write it.
static tv_status deliver_result(call *call, tv_bytes formal, tv_value *actual) {
  tv_value *value = NULL;
  TV_TRY(tv_scope_find(&call->scope, formal, &value));
  if (value == actual) {
    return TV_OK;
  }
  const int *opset = tv_map_get_name(&call->scope.importer->opsets, "");
  tv_node_spec spec = {.opset = opset ? *opset : TV_NEWEST_OPSET, .input_count = 1, .output_count = 1};
  spec.op = tv_registry_find(NULL, "Identity", spec.opset);
  if (!value || !spec.op) {
    return tv_fail(TV_MODEL_ERROR, "the function gives no value for '%s'", actual->name);
  }
  TV_TRY(tv_import_name(call->scope.importer, call->scope.prefix, tv_bytes_of("Identity"), &spec.name));
  TV_TRY(tv_import_name_node(&call->scope, spec.name, &spec.name));
  tv_node *node = NULL;
  TV_TRY(tv_graph_add_node(call->scope.draft->graph, &spec, &node));
  tv_node_set_input(node, 0, value);
  tv_node_set_output(node, 0, actual);
  return TV_OK;
}

static tv_status for_each_result(call *call, tv_status (*visit)(struct call *, tv_bytes, tv_value *)) {
  tv_cursor formal = tv_message_each(call->function, ONNX_FUNCTION_OUTPUT);
  tv_cursor actual = tv_message_each(call->node, ONNX_NODE_OUTPUT);
  while (tv_cursor_next(&formal) && tv_cursor_next(&actual)) {
    tv_value *value = tv_scope_local(call->caller, actual.field.bytes);
    if (value) {
      TV_TRY(visit(call, formal.field.bytes, value));
    }
  }
  return TV_OK;
}

static tv_status inline_call(call *call, const char *name, bool repeated) {
  tv_importer *importer = call->scope.importer;
  // The first copy of a function is paid for by the file's own size.
  TV_TRY(tv_import_charge(importer, repeated ? call->function->bytes.size * sizeof(int64_t) : 0));
  TV_TRY(tv_import_name(importer, name, tv_bytes_of("/"), &call->scope.prefix));
  TV_TRY(bind_attributes(call, &call->defaults, call->function, ONNX_FUNCTION_ATTRIBUTE_PROTO));
  TV_TRY(bind_attributes(call, call->caller, call->node, ONNX_NODE_ATTRIBUTE));
  TV_TRY(bind_inputs(call));
  TV_TRY(check_count(call, ONNX_NODE_OUTPUT, ONNX_FUNCTION_OUTPUT, "outputs"));
  TV_TRY(for_each_result(call, promise_result));
  TV_TRY(tv_import_nodes(&call->scope, call->function, ONNX_FUNCTION_NODE));
  return for_each_result(call, deliver_result);
}

tv_status tv_import_call(const tv_scope *caller, const tv_message *node, const char *name,
                         tv_local_function *function) {
  if (function->active) {
    return tv_fail(TV_MODEL_ERROR, "the function calls itself, and ONNX allows no recursion");
  }
  tv_importer *importer = caller->importer;
  TV_TRY(tv_import_descend(importer));
  call call = {.caller = caller, .node = node, .function = &function->message};
  call.defaults = (tv_scope){.importer = importer, .draft = caller->draft, .opsets = &function->opsets};
  call.scope = call.defaults;
  call.scope.arguments = &call.arguments;
  call.scope.results = &call.results;

  importer->calls++;
  function->active = true;
  tv_status status = inline_call(&call, name, function->called);
  function->called = true;
  function->active = false;
  importer->calls--;
  importer->nesting--;

  tv_map_free(&call.scope.values);
  tv_map_free(&call.arguments);
  tv_map_free(&call.results);
  return status;
}
