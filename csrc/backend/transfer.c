// Only dense bytes cross between memories. Any change of layout or dtype is a further copy on one side.
#include "backend/transfer.h"

tv_status tv_transfer_allocate(tv_tensor *tensor, tv_allocator *allocator) {
  const tv_backend *device = tensor->device;
  if (device == NULL) {
    return tv_tensor_allocate(tensor, allocator);
  }
  TV_TRY(device->memory->allocate(device, tv_tensor_bytes(tensor), &tensor->storage));
  tensor->data = tensor->storage->data;
  return TV_OK;
}

static bool is_compact(const tv_tensor *tensor) {
  return tv_tensor_has_order(tensor, tv_tensor_order(tensor));
}

// Goes by way of a compact tensor on `device`, which has the dtype and the order of `like`.
static tv_status transfer_through(const tv_backend *device, const tv_tensor *like, const tv_tensor *source,
                                  const tv_tensor *target, tv_team *team) {
  tv_tensor between;
  TV_TRY(tv_tensor_init(&between, like->dtype, like->rank, like->dims));
  tv_tensor_set_order(&between, tv_tensor_order(like));
  between.device = device;
  TV_TRY(tv_transfer_allocate(&between, NULL));
  tv_status status = tv_transfer(NULL, source, &between, team);
  if (status == TV_OK) {
    status = tv_transfer(NULL, &between, target, team);
  }
  tv_tensor_release(&between);
  return status;
}

static tv_status cross(const tv_tensor *source, const tv_tensor *target, tv_team *team) {
  const tv_tensor *remote = source->device != NULL ? source : target;
  const tv_tensor *other = remote == source ? target : source;
  if (!is_compact(remote)) {
    return transfer_through(remote->device, remote, source, target, team);
  }
  if (other->device != NULL || other->dtype != remote->dtype || !tv_tensor_same_layout(remote, other)) {
    return transfer_through(NULL, remote, source, target, team);
  }
  const tv_device_memory *memory = remote->device->memory;
  // Reading and writing wait for the device too, but nothing interrupts them.
  TV_TRY(team != NULL ? memory->wait(remote->device, team) : TV_OK);
  return remote == source ? memory->read(source, target->data) : memory->write(target, source->data);
}

tv_status tv_transfer(const tv_backend *backend, const tv_tensor *source, const tv_tensor *target,
                      tv_team *team) {
  if (source->device == NULL && target->device == NULL) {
    (backend != NULL && backend->copy != NULL ? backend->copy : tv_tensor_copy)(source, target, team);
    return TV_OK;
  }
  if (tv_tensor_count(target) == 0) {
    return TV_OK;
  }
  return source->device == target->device ? source->device->memory->copy(source, target)
                                          : cross(source, target, team);
}
