#include "ops/custom.h"

#include <string.h>

#include "ops/registry.h"

// Entries are only ever put in front, so the list is read without a lock.
typedef struct entry {
  const tv_op *op;
  atomic_bool removed;
  struct entry *next;
} entry;

static _Atomic(entry *) newest;

static tv_status check_ports(const tv_port *ports, const char *side) {
  int count = tv_port_count(ports);
  for (int index = 0; index < count; index++) {
    if ((ports[index].flags & TV_VARIADIC) && index + 1 < count) {
      return tv_fail(TV_CONFIG_ERROR, "%s '%s' is dynamic, which only the last can be", side,
                     ports[index].name);
    }
    for (int earlier = 0; earlier < index; earlier++) {
      if (strcmp(ports[earlier].name, ports[index].name) == 0) {
        return tv_fail(TV_CONFIG_ERROR, "two %ss are named '%s'", side, ports[index].name);
      }
    }
  }
  return TV_OK;
}

static tv_status check(const tv_op *op) {
  if (strcmp(tv_op_domain(op), TV_DOMAIN) == 0) {
    return tv_fail(TV_CONFIG_ERROR, "the domain '" TV_DOMAIN "' is the engine's own");
  }
  if (tv_registry_is_built_in(op)) {
    return tv_fail(TV_CONFIG_ERROR,
                   "it is built in; register only a kernel to replace how it is computed, or "
                   "give yours another name or a domain");
  }
  if (tv_port_count(op->outputs) == 0) {
    return tv_fail(TV_CONFIG_ERROR, "it needs at least one output");
  }
  TV_TRY(check_ports(op->inputs, "input"));
  return check_ports(op->outputs, "output");
}

tv_status tv_custom_op_check(const tv_op *op) {
  return tv_status_context(check(op), "operator '%s'", op->name);
}

tv_status tv_custom_op_add(const tv_op *op) {
  TV_TRY(tv_custom_op_check(op));
  entry *added = tv_allocate(1, sizeof *added);
  if (added == NULL) {
    return tv_out_of_memory();
  }
  added->op = op;
  added->next = atomic_load(&newest);
  while (!atomic_compare_exchange_weak(&newest, &added->next, added)) {
  }
  return TV_OK;
}

static entry *find(const char *domain, const char *name) {
  entry *found = atomic_load(&newest);
  while (found != NULL && !tv_op_is(found->op, domain, name)) {
    found = found->next;
  }
  return found;
}

bool tv_custom_op_remove(const char *domain, const char *name) {
  entry *found = find(domain, name);
  return found != NULL && !atomic_exchange(&found->removed, true);
}

const tv_op *tv_custom_op_find(const char *domain, const char *name) {
  entry *found = find(domain, name);
  return found != NULL && !atomic_load(&found->removed) ? found->op : NULL;
}

tv_status tv_op_split_name(const char *full_name, tv_region *region, const char **out_domain,
                           const char **out_name) {
  const char *separator = full_name != NULL ? strstr(full_name, "::") : NULL;
  const char *name = separator != NULL ? separator + 2 : full_name;
  if (name == NULL || *name == '\0') {
    return tv_fail(TV_CONFIG_ERROR, "an operator needs a name, such as 'Foo' or 'com.acme::Foo'");
  }
  const char *domain = tv_region_text(region, full_name, separator ? (size_t)(separator - full_name) : 0);
  *out_name = tv_region_text(region, name, strlen(name));
  if (domain == NULL || *out_name == NULL) {
    return tv_out_of_memory();
  }
  *out_domain = *domain == '\0' || strcmp(domain, "ai.onnx") == 0 ? NULL : domain;
  return TV_OK;
}

tv_status tv_custom_infer_default(tv_infer *infer) {
  const tv_fact *first = NULL;
  for (int input = 0; input < infer->input_count && first == NULL; input++) {
    first = infer->inputs[input];
  }
  TV_TRY(tv_infer_broadcast(infer));
  for (int output = 0; first != NULL && output < infer->output_count; output++) {
    tv_type *type = &infer->outputs[output].type;
    type->dtype = type->dtype != TV_UNDEFINED ? type->dtype : first->type.dtype;
    type->format = type->shape.rank == first->type.shape.rank ? first->type.format : TV_AXES_ND;
  }
  return TV_OK;
}

static bool contradicts(const tv_type *now, const tv_type *before) {
  bool comparable = tv_shape_has_rank(&now->shape) && tv_shape_has_rank(&before->shape);
  bool differs =
      now->dtype != before->dtype && !(tv_dtype_is_float(now->dtype) && tv_dtype_is_float(before->dtype));
  differs |= comparable && now->shape.rank != before->shape.rank;
  for (int axis = 0; comparable && !differs && axis < now->shape.rank; axis++) {
    differs = tv_dim_differ(now->shape.dims[axis], before->shape.dims[axis]);
  }
  return differs;
}

static bool knows_input_dtypes(const tv_infer *infer) {
  for (int input = 0; input < infer->input_count; input++) {
    if (infer->inputs[input] != NULL && infer->inputs[input]->type.dtype == TV_UNDEFINED) {
      return false;
    }
  }
  return true;
}

tv_status tv_custom_infer_check(const tv_infer *infer) {
  for (int output = 0; output < infer->output_count; output++) {
    const tv_value *value = infer->node->outputs[output];
    const tv_port *port = tv_op_output(infer->node->op, output);
    const tv_type *type = &infer->outputs[output].type;
    if (value == NULL || (type->dtype == TV_UNDEFINED && !knows_input_dtypes(infer))) {
      continue;
    }
    if (type->dtype == TV_UNDEFINED) {
      return tv_fail(TV_MODEL_ERROR, "its inference gives output '%s' no dtype", port->name);
    }
    if (!tv_dtypes_have(port->dtypes, type->dtype)) {
      return tv_fail(TV_MODEL_ERROR, "its inference gives output '%s' dtype %s, but it may only be %s",
                     port->name, tv_dtype_name(type->dtype), tv_dtypes_phrase(port->dtypes).text);
    }
    if (infer->dims == NULL && contradicts(type, &value->fact.type)) {
      return tv_fail(TV_SHAPE_ERROR, "output '%s' is %s for these inputs, but was assumed to be %s",
                     port->name, tv_type_phrase(type).text, tv_type_phrase(&value->fact.type).text);
    }
  }
  return TV_OK;
}
