// Which nodes an OpenCL device takes, and opening one.
#include "cpu/backend.h"
#include "backend/user_kernels.h"
#include "opencl/kernels/tiling.h"
#include "opencl/opencl.h"

static const tv_kernel_family *const FAMILIES[] = {
#define TV_FAMILY(name) &tv_cl_##name##_kernels,
#include "opencl/kernels/families.def"
#undef TV_FAMILY
};

static bool can_hold(const tv_value *value) {
  const tv_type *type = &value->fact.type;
  return type->kind == TV_TENSOR && !type->optional && tv_dtypes_have(TV_CL_DTYPES, type->dtype) &&
         tv_shape_has_rank(&type->shape) && type->shape.rank <= TV_CL_MAX_RANK;
}

static bool can_hold_operands(const tv_node *node) {
  for (int input = 0; input < node->input_count; input++) {
    const tv_value *value = node->inputs[input].value;
    if (value != NULL && !(tv_op_input(node->op, input)->flags & TV_SHAPING) && !can_hold(value)) {
      return false;
    }
  }
  for (int output = 0; output < node->output_count; output++) {
    if (node->outputs[output] != NULL && !can_hold(node->outputs[output])) {
      return false;
    }
  }
  return !tv_node_has_subgraphs(node);
}

static const tv_kernel *find_kernel(const tv_backend *backend, const tv_node *node) {
  if (!can_hold_operands(node)) {
    return NULL;
  }
  if (node->sealed) {
    const tv_kernel *custom = tv_user_kernel_find(node, backend->name);
    return custom != NULL &&
                   (custom->floats_as == TV_UNDEFINED || tv_dtypes_have(TV_CL_FLOATS, custom->floats_as))
               ? custom
               : NULL;
  }
  // A view is only arithmetic on strides, which is the same in any memory.
  if (tv_node_is_view(node)) {
    return tv_cpu_backend.find_kernel(&tv_cpu_backend, node);
  }
  const tv_kernel *kernel = NULL;
  for (size_t index = 0; index < TV_COUNT_OF(FAMILIES) && kernel == NULL; index++) {
    kernel = tv_kernel_family_find(FAMILIES[index], node);
  }
  return kernel;
}

static const tv_device_memory MEMORY = {.allocate = tv_cl_allocate,
                                        .write = tv_cl_write,
                                        .read = tv_cl_read,
                                        .copy = tv_cl_copy,
                                        .wait = tv_cl_wait,
                                        .start_timing = tv_cl_start_timing,
                                        .stop_timing = tv_cl_stop_timing};

tv_status tv_opencl_open(int index, bool tune, const tv_backend **out_backend) {
  tv_cl_device *device = NULL;
  const tv_cl_kernel *copier = NULL;
  TV_TRY(tv_cl_device_connect(index, &device));
  TV_TRY(tv_cl_build(device, tv_cl_copy_source, TV_FLOAT32, "", &copier));
  tv_lock_acquire(&device->build_lock);
  if (device->copier == NULL) {
    device->backend = (tv_backend){.name = "opencl", .find_kernel = find_kernel, .memory = &MEMORY};
    device->tiling = tv_cl_default_tiling(device);
    device->copier = copier;
  }
  tv_lock_release(&device->build_lock);
  if (tune) {
    tv_cl_tiling tiling;
    TV_TRY(tv_cl_tune_tiling(device, &tiling));
    tv_lock_acquire(&device->build_lock);
    device->tiling = tiling;
    tv_lock_release(&device->build_lock);
  }
  *out_backend = &device->backend;
  return TV_OK;
}
