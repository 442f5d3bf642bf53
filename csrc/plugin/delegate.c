// A plugin's delegate, and the host functions through which it reads a partition.
#include <string.h>

#include "formats/onnx/save.h"
#include "plugin/context.h"
#include "plugin/load.h"

// Like all registrations, these last for ever.
static _Atomic(tv_plugin_delegate *) newest;

static const tolva_delegate *given_of(const tv_delegate *delegate) {
  return &((const tv_plugin_delegate *)delegate)->given;
}

static tv_status choose(tv_delegate *delegate, const tv_graph *graph, bool *out_taken) {
  TV_FOR_EACH_NODE (node, graph) {
    tolva_context context = {.code = TV_DEVICE_ERROR, .node = node};
    tv_status shown = tv_plugin_show_facts(&context, TV_UNDEFINED);
    if (shown != TV_OK && tv_status_code(shown) == TV_UNSUPPORTED) {
      tv_status_free(shown);  // Strings, which no plugin takes.
    } else if (tv_plugin_check(&context, shown) == TOLVA_OK) {
      out_taken[node->id] = given_of(delegate)->supports(&context) != 0;
    }
    TV_TRY(tv_node_context(node, tv_plugin_finish(&context, TOLVA_OK, "supports")));
  }
  return TV_OK;
}

static tv_status compile(tv_delegate *delegate, const tv_node *partition, void **out_compiled) {
  const tolva_delegate *given = given_of(delegate);
  tolva_context context = {.code = TV_DEVICE_ERROR, .node = partition, .partition = partition};
  tolva_result result = tv_plugin_check(&context, tv_plugin_show_facts(&context, TV_UNDEFINED));
  result = result == TOLVA_OK ? given->compile(&context, out_compiled) : result;
  tv_status status = tv_plugin_finish(&context, result, "compile");
  if (status != TV_OK && result == TOLVA_OK && given->free != NULL) {
    given->free(*out_compiled);
  }
  return status;
}

static tv_status run(tv_delegate *delegate, void *compiled, const tv_call *call) {
  tolva_context context = {.code = TV_RUN_ERROR, .node = call->node, .call = call};
  const tolva_result result = tv_plugin_check(&context, tv_plugin_show_tensors(&context));
  return tv_plugin_finish(
      &context, result == TOLVA_OK ? given_of(delegate)->execute(&context, compiled) : result, "execute");
}

static void release(tv_delegate *delegate, void *compiled) {
  if (given_of(delegate)->free != NULL) {
    given_of(delegate)->free(compiled);
  }
}

tv_status tv_plugin_delegate_init(tv_plugin_delegate *delegate, const tolva_delegate *given) {
  static const tv_delegate_functions FUNCTIONS = {
      .choose = choose, .compile = compile, .run = run, .release = release};
  tolva_delegate *own = &delegate->given;
  TV_TRY(tv_struct_read(given, own, sizeof *own));
  if (own->name == NULL || own->supports == NULL || own->compile == NULL || own->execute == NULL) {
    return tv_fail(TV_CONFIG_ERROR, "a delegate needs a 'name', 'supports', 'compile' and 'execute'");
  }
  tv_delegate_init(&delegate->base, own->name, &FUNCTIONS);
  return TV_OK;
}

void tv_plugin_delegate_publish(tv_plugin_delegate *delegate) {
  delegate->next = atomic_load(&newest);
  while (!atomic_compare_exchange_weak(&newest, &delegate->next, delegate)) {
  }
}

tv_delegate *tv_plugin_find_delegate(const char *name) {
  tv_plugin_delegate *delegate = atomic_load(&newest);
  while (delegate != NULL && strcmp(delegate->base.backend.name, name) != 0) {
    delegate = delegate->next;
  }
  return delegate != NULL ? &delegate->base : NULL;
}

const char *tv_plugin_op_type(tolva_context *context) {
  const tv_op *op = context->node != NULL ? context->node->op : NULL;
  if (op == NULL || tv_op_domain(op)[0] == '\0') {
    return op != NULL ? op->name : "";
  }
  const char *name = tv_region_format(&context->region, "%s::%s", op->domain, op->name);
  return tv_plugin_check(context, name != NULL ? TV_OK : tv_out_of_memory()) == TOLVA_OK ? name : "";
}

static const tv_graph *body_for(tolva_context *context, const char *function) {
  const bool allowed = tv_plugin_require(context, context->partition != NULL, function, "compile");
  return allowed ? tv_partition_body(context->partition) : NULL;
}

static tv_status load_constants(tolva_context *context) {
  for (int index = 0; index < context->node->input_count; index++) {
    const tv_constant *constant = tv_value_constant(context->node->inputs[index].value);
    tv_tensor loaded;
    if (constant != NULL) {
      TV_TRY(TV_ARRAY_PUSH_IN(&context->region, &context->held, NULL));
      TV_TRY(tv_constant_load(constant, &loaded));
      context->held.items[context->held.count - 1] = loaded.storage;
      context->inputs[index]->data = loaded.data;
    }
  }
  return TV_OK;
}

int32_t tv_plugin_next_node(tolva_context *context) {
  const tv_graph *body = body_for(context, "next_node");
  if (body == NULL) {
    return 0;
  }
  const tv_node *next = context->node == context->partition ? body->first : context->node->next;
  context->node = next != NULL ? next : context->partition;
  return tv_plugin_check(context, tv_plugin_show_facts(context, TV_UNDEFINED)) == TOLVA_OK &&
         tv_plugin_check(context, load_constants(context)) == TOLVA_OK && next != NULL;
}

tolva_value tv_plugin_input_value(tolva_context *context, int32_t index) {
  const tv_graph *body = body_for(context, "input_value");
  if (body == NULL || index < 0 || index >= context->node->input_count) {
    return TOLVA_NO_VALUE;
  }
  const tv_value *value =
      context->node == context->partition ? body->inputs.items[index] : context->node->inputs[index].value;
  return value != NULL ? value->id : TOLVA_NO_VALUE;
}

tolva_value tv_plugin_output_value(tolva_context *context, int32_t index) {
  const tv_graph *body = body_for(context, "output_value");
  if (body == NULL || index < 0 || index >= context->node->output_count) {
    return TOLVA_NO_VALUE;
  }
  const tv_value *value =
      context->node == context->partition ? body->outputs.items[index].value : context->node->outputs[index];
  return value != NULL ? value->id : TOLVA_NO_VALUE;
}

const void *tv_plugin_partition_onnx(tolva_context *context, size_t *out_bytes) {
  const tv_graph *body = body_for(context, "partition_onnx");
  tv_status status = TV_ARRAY_PUSH_IN(&context->region, &context->held, NULL);
  if (tv_plugin_check(context, status) != TOLVA_OK || body == NULL) {
    return NULL;
  }
  tv_blob **bytes = &context->held.items[context->held.count - 1];
  if (tv_plugin_check(context, tv_save_bytes(body, false, bytes)) != TOLVA_OK) {
    return NULL;
  }
  *out_bytes = (*bytes)->size;
  return (*bytes)->data;
}
