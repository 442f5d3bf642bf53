// Opens a plugin and collects what it registers. All of that takes effect together, once its `load` succeeds.
#include "plugin/load.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <string.h>

#include "backend/user_kernels.h"
#include "ops/custom.h"
#include "plugin/context.h"

typedef struct pending_kernel {
  tv_kernel kernel;
  tolva_kernel *given;
} pending_kernel;

typedef struct tv_plugin_loader {
  struct tv_plugin_loader *earlier;
  tv_region region;
  TV_ARRAY(tv_plugin_op *) ops;
  TV_ARRAY(pending_kernel) kernels;
  TV_ARRAY(tv_adapter) adapters;
  TV_ARRAY(tv_plugin_delegate *) delegates;
  TV_ARRAY(tv_constant *) defaults;
} loader;

// What a plugin has registered stays for good. This list owns it, so that an application's leak checker finds
// nothing lost.
static _Atomic(loader *) newest;

static const char *copy_text(tv_region *region, const char *text) {
  return tv_region_text(region, text ? text : "", text ? strlen(text) : 0);
}

// From "x y mask? rest*".
static tv_status read_ports(tv_region *region, const char *text, const uint64_t *dtypes,
                            const tv_port **out_ports) {
  TV_ARRAY(tv_port) ports = {0};
  for (text = text ? text + strspn(text, " ") : ""; *text; text += strspn(text, " ")) {
    size_t length = strcspn(text, " ");
    tv_port port = {.dtypes = TV_ANY & ~TV_ONLY(TV_STRING)};
    port.dtypes &= dtypes && dtypes[ports.count] ? dtypes[ports.count] : TV_ANY;
    port.flags |= text[length - 1] == '?' ? TV_OPTIONAL : 0;
    port.flags |= text[length - 1] == '*' ? TV_OPTIONAL | TV_VARIADIC : 0;
    port.name = tv_region_text(region, text, length - (port.flags != 0));
    TV_TRY(port.name ? TV_ARRAY_PUSH_IN(region, &ports, port) : tv_out_of_memory());
    text += length;
  }
  TV_TRY(TV_ARRAY_PUSH_IN(region, &ports, (tv_port){0}));
  *out_ports = ports.items;
  return TV_OK;
}

static tv_status read_specs(loader *self, const tolva_op *given, const tv_attribute_spec **out_specs) {
  int count = given->attribute_count > 0 ? given->attribute_count : 0;
  tv_attribute_spec *specs = TV_REGION_NEW(&self->region, tv_attribute_spec, (size_t)count + 1);
  if (!specs) {
    return tv_out_of_memory();
  }
  for (int index = 0; index < count; index++) {
    TV_TRY(TV_ARRAY_PUSH_IN(&self->region, &self->defaults, NULL));
    TV_TRY(tv_plugin_read_attribute(given->attributes, index, &self->region, &specs[index]));
    if (specs[index].value.type == TV_ATTRIBUTE_TENSOR) {
      self->defaults.items[self->defaults.count - 1] = specs[index].value.tensor;
    }
  }
  *out_specs = specs;
  return TV_OK;
}

static tv_status add_op(loader *self, const tolva_op *op) {
  tolva_op given;
  TV_TRY(tv_struct_read(op, &given, sizeof given));
  tv_plugin_op *made = TV_REGION_NEW(&self->region, tv_plugin_op, 1);
  const char *summary = copy_text(&self->region, given.summary);
  if (!made || !summary) {
    return tv_out_of_memory();
  }
  *made = (tv_plugin_op){{.since = 1, .summary = summary, .infer = tv_plugin_infer}, given.infer};
  TV_TRY(tv_op_split_name(given.name, &self->region, &made->op.domain, &made->op.name));
  TV_TRY(read_ports(&self->region, given.inputs, given.input_dtypes, &made->op.inputs));
  TV_TRY(read_ports(&self->region, given.outputs, NULL, &made->op.outputs));
  TV_TRY(tv_status_context(read_specs(self, &given, &made->op.attributes), "operator '%s'", given.name));
  TV_TRY(tv_custom_op_check(&made->op));
  return TV_ARRAY_PUSH_IN(&self->region, &self->ops, made);
}

static tv_status add_kernel(loader *self, const tolva_kernel *kernel) {
  pending_kernel made = {tv_plugin_kernel, TV_REGION_NEW(&self->region, tolva_kernel, 1)};
  if (!made.given) {
    return tv_out_of_memory();
  }
  TV_TRY(tv_struct_read(kernel, made.given, sizeof *made.given));
  TV_TRY(tv_op_split_name(made.given->op, &self->region, &made.kernel.domain, &made.kernel.op));
  if (!made.given->execute) {
    return tv_fail(TV_CONFIG_ERROR, "the kernel for '%s' has no 'execute'", made.given->op);
  }
  made.kernel.dtypes = made.given->dtypes;
  if (made.given->provider) {
    made.given->provider = copy_text(&self->region, made.given->provider);
    TV_TRY(made.given->provider ? TV_OK : tv_out_of_memory());
  }
  return TV_ARRAY_PUSH_IN(&self->region, &self->kernels, made);
}

static tv_status add_adapter(loader *self, const tolva_adapter *adapter) {
  tolva_adapter given;
  TV_TRY(tv_struct_read(adapter, &given, sizeof given));
  tv_plugin_adapter *context = TV_REGION_NEW(&self->region, tv_plugin_adapter, 1);
  if (!context) {
    return tv_out_of_memory();
  }
  context->adapt = given.adapt;
  tv_adapter made = {{.since = given.first_opset, .until = given.last_opset}, tv_plugin_adapt, context};
  TV_TRY(tv_op_split_name(given.origin, &self->region, &made.origin.domain, &made.origin.name));
  if (given.target) {
    TV_TRY(tv_op_split_name(given.target, &self->region, &context->target.domain, &context->target.name));
  } else if (!given.adapt) {
    return tv_fail(TV_CONFIG_ERROR, "the adapter for '%s' needs a 'target' or an 'adapt'", given.origin);
  }
  return TV_ARRAY_PUSH_IN(&self->region, &self->adapters, made);
}

static tv_status add_delegate(loader *self, const tolva_delegate *delegate) {
  tv_plugin_delegate *made = TV_REGION_NEW(&self->region, tv_plugin_delegate, 1);
  TV_TRY(made ? tv_plugin_delegate_init(made, delegate) : tv_out_of_memory());
  return TV_ARRAY_PUSH_IN(&self->region, &self->delegates, made);
}

tolva_result tv_plugin_register_op(tolva_context *context, const tolva_op *op) {
  bool allowed = tv_plugin_require(context, context->loader != NULL, "register_op", "load");
  return allowed ? tv_plugin_check(context, add_op(context->loader, op)) : TOLVA_FAILED;
}

tolva_result tv_plugin_register_kernel(tolva_context *context, const tolva_kernel *kernel) {
  bool allowed = tv_plugin_require(context, context->loader != NULL, "register_kernel", "load");
  return allowed ? tv_plugin_check(context, add_kernel(context->loader, kernel)) : TOLVA_FAILED;
}

tolva_result tv_plugin_register_adapter(tolva_context *context, const tolva_adapter *adapter) {
  bool allowed = tv_plugin_require(context, context->loader != NULL, "register_adapter", "load");
  return allowed ? tv_plugin_check(context, add_adapter(context->loader, adapter)) : TOLVA_FAILED;
}

tolva_result tv_plugin_register_delegate(tolva_context *context, const tolva_delegate *delegate) {
  bool allowed = tv_plugin_require(context, context->loader != NULL, "register_delegate", "load");
  return allowed ? tv_plugin_check(context, add_delegate(context->loader, delegate)) : TOLVA_FAILED;
}

static void list_name(tv_text *names, const char *domain, const char *name) {
  tv_text_append(names, "%s%s%s\n", domain ? domain : "", domain ? "::" : "", name);
}

static tv_status commit(const loader *self, tv_text *names) {
  for (size_t index = 0; index < self->ops.count; index++) {
    const tv_op *op = &self->ops.items[index]->op;
    TV_TRY(tv_custom_op_add(op));
    list_name(names, op->domain, op->name);
  }
  for (size_t index = 0; index < self->kernels.count; index++) {
    const pending_kernel *item = &self->kernels.items[index];
    TV_TRY(tv_user_kernel_add(&item->kernel, "cpu", item->given->provider, item->given));
    list_name(names, item->kernel.domain, item->kernel.op);
  }
  for (size_t index = 0; index < self->adapters.count; index++) {
    const tv_adapter *adapter = &self->adapters.items[index];
    TV_TRY(tv_adapter_register(adapter, NULL));
    list_name(names, adapter->origin.domain, adapter->origin.name);
  }
  for (size_t index = 0; index < self->delegates.count; index++) {
    tv_plugin_delegate_publish(self->delegates.items[index]);
    list_name(names, NULL, self->delegates.items[index]->base.backend.name);
  }
  return names->failed ? tv_out_of_memory() : TV_OK;
}

static tv_status run_load(void *library, loader *self) {
  const tolva_plugin *plugin = dlsym(library, "tolva_plugin_entry");
  if (!plugin) {
    return tv_fail(TV_CONFIG_ERROR, "it is not a plugin: it lacks the symbol that TOLVA_PLUGIN(...) defines");
  }
  if (plugin->abi_version > TOLVA_ABI_VERSION) {
    return tv_fail(TV_UNSUPPORTED,
                   "it was built for ABI version %" PRId32
                   ", but this tolva has version %d; upgrade tolva, or "
                   "build the plugin against this one's header",
                   plugin->abi_version, TOLVA_ABI_VERSION);
  }
  tolva_plugin entry;
  TV_TRY(tv_struct_read(plugin, &entry, sizeof entry));
  tolva_context context = {.code = TV_CONFIG_ERROR, .loader = self};
  return tv_plugin_finish(&context, entry.load ? entry.load(&tv_plugin_host, &context) : TOLVA_FAILED,
                          "load");
}

static void discard(loader *self) {
  if (self) {
    for (size_t index = 0; index < self->defaults.count; index++) {
      tv_constant_release(self->defaults.items[index]);
    }
    tv_region_free(&self->region);
    tv_free(self);
  }
}

tv_status tv_plugin_load(const char *path, tv_text *names) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    return tv_fail(TV_CONFIG_ERROR, "it cannot be loaded: %s", dlerror());  // NOLINT(concurrency-mt-unsafe)
  }
  loader *self = tv_allocate(1, sizeof *self);
  tv_status status = self ? run_load(library, self) : tv_out_of_memory();
  if (!status) {
    self->earlier = atomic_exchange(&newest, self);
    return commit(self, names);
  }
  discard(self);
  dlclose(library);
  return status;
}
