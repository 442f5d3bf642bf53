#include "backend/delegate.h"

typedef struct partition_state {
  tv_delegate *delegate;  // Set once there is something to release.
  void *compiled;
} partition_state;

static tv_status prepare_partition(tv_prepare *prepare) {
  partition_state *state = prepare->state;
  tv_delegate *delegate = (tv_delegate *)prepare->backend;
  TV_TRY(delegate->functions->compile(delegate, prepare->node, &state->compiled));
  state->delegate = tv_delegate_retain(delegate);
  return TV_OK;
}

static tv_status check_output(const tv_call *call, int output) {
  const tv_value *result = call->node->outputs[output];
  const tv_shape *shape = &result->fact.type.shape;
  const tv_tensor *given = call->outputs[output];
  bool fits = given->rank != TV_UNKNOWN_RANK && (!tv_shape_has_rank(shape) || given->rank == shape->rank);
  for (int axis = 0; fits && axis < shape->rank; axis++) {
    fits = !tv_dim_differ(shape->dims[axis], tv_dim_of(given->dims[axis]));
  }
  return fits ? TV_OK
              : tv_fail(TV_RUN_ERROR, "delegate '%s' gave %s for '%s', which is %s", call->node->device->name,
                        given->rank != TV_UNKNOWN_RANK ? tv_tensor_phrase(given).text : "nothing",
                        result->name, tv_type_phrase(&result->fact.type).text);
}

static tv_status run_partition(const tv_call *call) {
  const partition_state *state = call->state;
  TV_TRY(state->delegate->functions->run(state->delegate, state->compiled, call));
  for (int output = 0; output < call->output_count; output++) {
    TV_TRY(check_output(call, output));
  }
  return TV_OK;
}

static void release_partition(void *context) {
  const partition_state *state = context;
  if (state->delegate != NULL) {
    state->delegate->functions->release(state->delegate, state->compiled);
    tv_delegate_release(state->delegate);
  }
}

#define PARTITION(alone)                  \
  {.op = "Partition",                     \
   .domain = TV_DOMAIN,                   \
   .name = "delegate",                    \
   .runs_alone = (alone),                 \
   .state_size = sizeof(partition_state), \
   .prepare = prepare_partition,          \
   .run = run_partition,                  \
   .release = release_partition}

static const tv_kernel *find_kernel(const tv_backend *backend, const tv_node *node) {
  static const tv_kernel KERNELS[] = {PARTITION(false), PARTITION(true)};
  const tv_kernel *kernel = &KERNELS[((const tv_delegate *)backend)->functions->runs_alone];
  return node->device == backend && tv_op_is(node->op, kernel->domain, kernel->op) ? kernel : NULL;
}

void tv_delegate_init(tv_delegate *delegate, const char *name, const tv_delegate_functions *functions) {
  delegate->name = tv_phrase_format("%s", name);
  delegate->backend =
      (tv_backend){.name = delegate->name.text, .find_kernel = find_kernel, .copy = tv_tensor_copy};
  delegate->functions = functions;
  atomic_init(&delegate->references, 1);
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
