#include "backend/delegate.h"

typedef struct partition_state {
  tv_delegate *delegate;  // Set once there is something to release.
  void *compiled;
} partition_state;

static tv_status prepare_partition(tv_prepare *prepare) {
  partition_state *state = prepare->state;
  tv_delegate *delegate = (tv_delegate *)prepare->backend;
  TV_TRY(delegate->functions->compile(delegate, tv_node_attribute(prepare->node, "body")->graph,
                                      &state->compiled));
  state->delegate = tv_delegate_retain(delegate);
  return TV_OK;
}

static tv_status run_partition(const tv_call *call) {
  const partition_state *state = call->state;
  return state->delegate->functions->run(state->delegate, state->compiled, call);
}

static void release_partition(void *context) {
  const partition_state *state = context;
  if (state->delegate != NULL) {
    state->delegate->functions->release(state->delegate, state->compiled);
    tv_delegate_release(state->delegate);
  }
}

static const tv_kernel *find_kernel(const tv_backend *backend, const tv_node *node) {
  static const tv_kernel PARTITION = {.op = "Partition",
                                      .domain = TV_DOMAIN,
                                      .name = "delegate",
                                      .state_size = sizeof(partition_state),
                                      .prepare = prepare_partition,
                                      .run = run_partition,
                                      .release = release_partition};
  return node->device == backend && tv_op_is(node->op, PARTITION.domain, PARTITION.op) ? &PARTITION : NULL;
}

void tv_delegate_init(tv_delegate *delegate, const char *name, const tv_delegate_functions *functions) {
  delegate->name = tv_phrase_format("%s", name);
  delegate->backend =
      (tv_backend){.name = delegate->name.text, .find_kernel = find_kernel, .copy = tv_tensor_copy};
  delegate->functions = functions;
  atomic_init(&delegate->references, 1);
}

tv_status tv_delegate_give(const tv_call *call, int output, const tv_tensor *value) {
  const tv_value *result = call->node->outputs[output];
  const tv_type *type = &result->fact.type;
  bool fits =
      value->dtype == type->dtype && (!tv_shape_has_rank(&type->shape) || value->rank == type->shape.rank);
  for (int axis = 0; fits && axis < type->shape.rank; axis++) {
    fits = !tv_dim_differ(type->shape.dims[axis], tv_dim_of(value->dims[axis]));
  }
  if (!fits) {
    return tv_fail(TV_RUN_ERROR, "delegate '%s' gave %s for '%s', which is %s", call->node->device->name,
                   tv_tensor_phrase(value).text, result->name, tv_type_phrase(type).text);
  }
  return tv_call_give(call, output, value);
}

tv_delegate *tv_delegate_retain(tv_delegate *delegate) {
  if (delegate != NULL) {
    atomic_fetch_add(&delegate->references, 1);
  }
  return delegate;
}

void tv_delegate_release(tv_delegate *delegate) {
  if (delegate != NULL && atomic_fetch_sub(&delegate->references, 1) == 1) {
    delegate->functions->destroy(delegate);
  }
}
