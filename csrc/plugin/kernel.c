// Calls a plugin's inference and its kernels.
//
// The engine's kernels are immutable and shared by concurrent runs. A plugin's may keep state, so each node
// has a pool of instances, and a run takes one for as long as the step lasts.
#include <string.h>

#include "backend/user_kernels.h"
#include "base/lock.h"
#include "ops/custom.h"
#include "plugin/context.h"

tv_status tv_plugin_infer(tv_infer *infer) {
  const tv_plugin_op *op = (const tv_plugin_op *)infer->node->op;
  if (op->infer) {
    tolva_context context = {
        .code = TV_SHAPE_ERROR, .node = infer->node, .dims = infer->dims, .infer = infer};
    tolva_result result = tv_plugin_check(&context, tv_plugin_show_facts(&context, TV_UNDEFINED));
    TV_TRY(tv_plugin_finish(&context, result == TOLVA_OK ? op->infer(&context) : result, "infer"));
  } else {
    TV_TRY(tv_custom_infer_default(infer));
  }
  return tv_custom_infer_check(infer);
}

typedef struct instance {
  struct instance *next;
  void *data;
  bool sized;
  tolva_shape shapes[];  // Of the inputs that it was last resized for.
} instance;

typedef struct pool {
  tv_lock lock;
  instance *idle;
} pool;

static void destroy_instance(const tolva_kernel *kernel, instance *self) {
  if (kernel->free) {
    kernel->free(self->data);
  }
  tv_free(self);
}

static tv_status create_instance(const tv_user_state *state, const tv_node *node, instance **out_instance) {
  const tolva_kernel *kernel = state->context;
  instance *self = tv_allocate(1, sizeof *self + (size_t)node->input_count * sizeof(tolva_shape));
  if (!self) {
    return tv_out_of_memory();
  }
  tolva_context context = {.code = TV_MODEL_ERROR, .node = node};
  tolva_result result = tv_plugin_check(&context, tv_plugin_show_facts(&context, state->floats_as));
  if (result == TOLVA_OK && kernel->init) {
    result = kernel->init(&context, &self->data);
  }
  bool initialized = result == TOLVA_OK;
  if (initialized && kernel->prepare) {
    result = kernel->prepare(&context, self->data);
  }
  tv_status status = tv_plugin_finish(&context, result, initialized ? "prepare" : "init");
  if (!status) {
    *out_instance = self;
  } else if (initialized) {
    destroy_instance(kernel, self);
  } else {
    tv_free(self);
  }
  return status;
}

static tv_status prepare(tv_prepare *prepare) {
  tv_user_state *state = prepare->state;
  pool *instances = state->instance = TV_REGION_NEW(prepare->region, pool, 1);
  return instances ? create_instance(state, prepare->node, &instances->idle) : tv_out_of_memory();
}

static bool adopt_shapes(instance *self, const tolva_context *context) {
  bool changed = !self->sized;
  for (int index = 0; index < context->node->input_count; index++) {
    const tolva_shape *shape = context->inputs[index] ? &context->inputs[index]->shape : &self->shapes[index];
    if (shape->rank != self->shapes[index].rank ||
        memcmp(shape->dims, self->shapes[index].dims, sizeof shape->dims) != 0) {
      self->shapes[index] = *shape;
      changed = true;
    }
  }
  return changed;
}

static tv_status execute(const tolva_kernel *kernel, instance *self, const tv_call *call) {
  _Alignas(16) char buffer[2048];  // Enough for a few operands without the heap.
  tolva_context context = {.code = TV_RUN_ERROR,
                           .node = call->node,
                           .call = call,
                           .region = tv_region_over(buffer, sizeof buffer)};
  tolva_result result = tv_plugin_check(&context, tv_plugin_show_tensors(&context));
  if (result == TOLVA_OK && kernel->resize && adopt_shapes(self, &context)) {
    result = kernel->resize(&context, self->data);
    self->sized = result == TOLVA_OK && !context.status;
    if (!self->sized) {
      return tv_plugin_finish(&context, result, "resize");
    }
  }
  TV_TRY(tv_plugin_finish(&context, result == TOLVA_OK ? kernel->execute(&context, self->data) : result,
                          "execute"));
  for (int index = 0; index < call->output_count; index++) {
    if (call->outputs[index] && call->outputs[index]->rank == TV_UNKNOWN_RANK) {
      return tv_fail(TV_RUN_ERROR,
                     "inference left the shape of output %d unknown, so the kernel must call allocate_output",
                     index);
    }
  }
  return TV_OK;
}

static tv_status run(const tv_call *call) {
  const tv_user_state *state = call->state;
  pool *instances = state->instance;
  tv_lock_acquire(&instances->lock);
  instance *self = instances->idle;
  instances->idle = self ? self->next : NULL;
  tv_lock_release(&instances->lock);
  if (!self) {
    TV_TRY(create_instance(state, call->node, &self));
  }
  tv_status status = execute(state->context, self, call);
  tv_lock_acquire(&instances->lock);
  self->next = instances->idle;
  instances->idle = self;
  tv_lock_release(&instances->lock);
  return status;
}

static void release(void *memory) {
  const tv_user_state *state = memory;
  pool *instances = state->instance;
  while (instances && instances->idle) {
    instance *self = instances->idle;
    instances->idle = self->next;
    destroy_instance(state->context, self);
  }
}

const tv_kernel tv_plugin_kernel = {.name = "plugin", .prepare = prepare, .run = run, .release = release};
