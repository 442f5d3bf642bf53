#include "runtime/custom.h"

#include "backend/user_kernels.h"
#include "formats/contrib/adapter.h"
#include "ops/custom.h"

static bool concerns(const tv_adapter *adapter, const void *key) {
  const tv_adapter_target *target = adapter->context;
  return tv_op_is(key, adapter->origin.domain, adapter->origin.name) ||
         (target->name != NULL && tv_op_is(key, target->domain, target->name));
}

tv_status tv_unregister(const char *full_name, bool *out_found) {
  tv_region region = {0};
  tv_op op = {0};
  tv_status status = tv_op_split_name(full_name, &region, &op.domain, &op.name);
  if (!status) {
    status = tv_user_kernels_remove(op.domain, op.name, out_found);
  }
  if (!status) {
    *out_found |= tv_custom_op_remove(op.domain, op.name);
    *out_found |= tv_adapter_unregister(concerns, &op) > 0;
  }
  tv_region_free(&region);
  return status;
}
