#include "backend/user_kernels.h"

#include <string.h>

#include "ops/registry.h"

// The order in which a kernel of another float type is looked for: first what loses nothing and costs least.
static const tv_dtype CASTS[] = {TV_FLOAT32, TV_FLOAT64, TV_FLOAT16, TV_BFLOAT16};
#define CAST_COUNT TV_COUNT_OF(CASTS)

typedef struct variant {
  tv_kernel kernel;
  tv_user_state state;
} variant;

typedef struct tv_user_kernel {
  const char *device;  // NULL marks a removal, which hides the operator's entries after it.
  const char *provider;
  variant plain;
  variant cast[CAST_COUNT];
  const struct tv_user_kernel *next;
  char names[];  // A removal's copies.
} entry;

static _Atomic(const entry *) newest;

static void publish(entry *added) {
  added->next = atomic_load(&newest);
  while (!atomic_compare_exchange_weak(&newest, &added->next, added)) {
  }
}

static void fill_variant(variant *target, const tv_kernel *kernel, void *context, tv_dtype floats_as) {
  target->state = (tv_user_state){.context = context, .floats_as = floats_as};
  target->kernel = *kernel;
  target->kernel.dtypes = kernel->dtypes != 0 ? kernel->dtypes : TV_ANY;
  target->kernel.floats_as = floats_as;
  target->kernel.state_size = sizeof target->state;
  target->kernel.data = &target->state;
}

tv_status tv_user_kernel_add(const tv_kernel *kernel, const char *device, const char *provider,
                             void *context) {
  entry *added = tv_allocate(1, sizeof *added);
  if (added == NULL) {
    return tv_out_of_memory();
  }
  added->device = device;
  added->provider = provider;
  fill_variant(&added->plain, kernel, context, TV_UNDEFINED);
  for (size_t index = 0; index < CAST_COUNT; index++) {
    fill_variant(&added->cast[index], kernel, context, CASTS[index]);
  }
  publish(added);
  return TV_OK;
}

// The operator's first entry from `from` on, or NULL if there is none before a removal.
static const entry *next_for(const entry *from, const tv_op *op) {
  while (from != NULL && !tv_op_is(op, from->plain.kernel.domain, from->plain.kernel.op)) {
    from = from->next;
  }
  return from != NULL && from->device != NULL ? from : NULL;
}

tv_status tv_user_kernels_remove(const char *domain, const char *name, bool *out_found) {
  tv_op op = {.domain = domain, .name = name};
  *out_found = next_for(atomic_load(&newest), &op) != NULL;
  if (!*out_found) {
    return TV_OK;
  }
  size_t name_bytes = strlen(name) + 1;
  size_t domain_bytes = strlen(tv_op_domain(&op)) + 1;
  entry *removal = tv_allocate(1, sizeof *removal + name_bytes + domain_bytes);
  if (removal == NULL) {
    return tv_out_of_memory();
  }
  removal->plain.kernel.op = memcpy(removal->names, name, name_bytes);
  removal->plain.kernel.domain = memcpy(removal->names + name_bytes, tv_op_domain(&op), domain_bytes);
  publish(removal);
  return TV_OK;
}

tv_user_kernels tv_user_kernels_now(const char *provider) {
  return (tv_user_kernels){atomic_load(&newest), provider != NULL && *provider != '\0' ? provider : NULL};
}

static bool is_removed(const tv_user_kernels *kernels, const entry *wanted) {
  const tv_op op = {.domain = wanted->plain.kernel.domain, .name = wanted->plain.kernel.op};
  const entry *item = next_for(kernels->newest, &op);
  while (item != NULL && item != wanted) {
    item = next_for(item->next, &op);
  }
  return item == NULL;
}

static tv_status check_provider(const tv_user_kernels *kernels) {
  tv_suggestion suggestion = {.wanted = kernels->provider};
  for (const entry *item = kernels->newest; item != NULL; item = item->next) {
    if (item->provider != NULL && !is_removed(kernels, item)) {
      if (strcmp(item->provider, kernels->provider) == 0) {
        return TV_OK;
      }
      tv_suggestion_offer(&suggestion, item->provider);
    }
  }
  return tv_fail(TV_CONFIG_ERROR, "no kernel is registered for the provider '%s'%s", kernels->provider,
                 tv_suggestion_phrase(&suggestion).text);
}

// The chosen provider's kernel comes before one without a provider. A NULL device is any.
static const entry *find(const tv_user_kernels *kernels, const tv_op *op, const char *device,
                         tv_dtype dtype) {
  const entry *general = NULL;
  for (const entry *item = next_for(kernels->newest, op); item != NULL; item = next_for(item->next, op)) {
    if (!tv_dtypes_have(item->plain.kernel.dtypes, dtype) || (device && strcmp(item->device, device) != 0)) {
      continue;
    }
    if (item->provider == NULL) {
      general = general != NULL ? general : item;
    } else if (kernels->provider != NULL && strcmp(item->provider, kernels->provider) == 0) {
      return item;
    }
  }
  return general;
}

// That of the first input or, without inputs, of the first output.
static tv_dtype leading_dtype(const tv_node *node) {
  const tv_value *value = NULL;
  for (int index = 0; value == NULL && index < node->input_count + node->output_count; index++) {
    value = index < node->input_count ? node->inputs[index].value : node->outputs[index - node->input_count];
  }
  return value != NULL ? value->fact.type.dtype : TV_UNDEFINED;
}

const tv_kernel *tv_user_kernel_find(const tv_node *node, const char *device) {
  if (node->user_kernels == NULL) {
    return NULL;
  }
  tv_dtype dtype = leading_dtype(node);
  const entry *exact = find(node->user_kernels, node->op, device, dtype);
  if (exact != NULL) {
    return &exact->plain.kernel;
  }
  bool castable = tv_dtypes_have(TV_FLOATS, dtype) && !tv_registry_is_built_in(node->op);
  for (size_t index = 0; castable && index < CAST_COUNT; index++) {
    const entry *other = find(node->user_kernels, node->op, device, CASTS[index]);
    if (other != NULL) {
      return &other->cast[index].kernel;
    }
  }
  return NULL;
}

static bool is_plain_tensor(const tv_value *value) {
  return value == NULL || (value->fact.type.kind == TV_TENSOR && !value->fact.type.optional);
}

// Precision may yet narrow the node to the dtype that was asked of it.
static bool is_replaced(const tv_user_kernels *kernels, const tv_node *node) {
  bool replaced =
      !tv_node_has_subgraphs(node) &&
      (find(kernels, node->op, NULL, leading_dtype(node)) != NULL ||
       (tv_dtype_is_float(node->precision) && find(kernels, node->op, NULL, node->precision) != NULL));
  for (int index = 0; replaced && index < node->input_count; index++) {
    replaced = is_plain_tensor(node->inputs[index].value);
  }
  for (int index = 0; replaced && index < node->output_count; index++) {
    replaced = is_plain_tensor(node->outputs[index]);
  }
  return replaced;
}

// Returns whether a built-in operator has a user's kernel, which only its dtype can decide on.
static bool seal(const tv_user_kernels *kernels, tv_graph *graph, bool inferred) {
  bool undecided = false;
  TV_FOR_EACH_NODE (node, graph) {
    bool built_in = tv_registry_is_built_in(node->op);
    bool candidate = built_in && next_for(kernels->newest, node->op) != NULL;
    undecided |= candidate;
    if (!built_in || (candidate && inferred && is_replaced(kernels, node))) {
      node->sealed = true;
      node->user_kernels = kernels;
    }
    for (size_t index = 0; index < node->attributes.count; index++) {
      if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
        undecided |= seal(kernels, node->attributes.items[index].graph, inferred);
      }
    }
  }
  return undecided;
}

tv_status tv_user_kernels_bind(const tv_user_kernels *kernels, tv_graph *graph) {
  TV_TRY(kernels->provider != NULL ? check_provider(kernels) : TV_OK);
  if (seal(kernels, graph, false)) {
    TV_TRY(tv_graph_infer(graph));
    seal(kernels, graph, true);
  }
  return TV_OK;
}
