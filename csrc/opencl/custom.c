// Users' kernels. Their parameters are matched up by what the compiler reports of them: see docs/devices.md.
#include <string.h>

#include "backend/transfer.h"
#include "backend/user_kernels.h"
#include "opencl/driver/program.h"
#include "opencl/opencl.h"

#define MAX_NAME_BYTES 256

typedef struct parameter {
  int operand;                    // Among the inputs and then the outputs, for a pointer; or else -1.
  tv_dtype dtype;                 // Of a number.
  const tv_attribute *attribute;  // Its value, or NULL for the number of elements.
} parameter;

typedef struct built_kernel {
  const tv_cl_kernel *kernel;
  uint32_t parameter_count;
  parameter *parameters;
} built_kernel;

static tv_status read_number(const tv_node *node, tv_cl_entry entry, uint32_t index,
                             parameter *out_parameter) {
  static const struct {
    const char *name;
    tv_dtype dtype;
  } TYPES[] = {{"int", TV_INT32},
               {"uint", TV_UINT32},
               {"long", TV_INT64},
               {"ulong", TV_UINT64},
               {"float", TV_FLOAT32}};
  char name[MAX_NAME_BYTES];
  char type[MAX_NAME_BYTES];
  TV_TRY(TV_CL(GetKernelArgInfo, entry, index, TV_CL_KERNEL_ARG_NAME, sizeof name, name, NULL));
  TV_TRY(TV_CL(GetKernelArgInfo, entry, index, TV_CL_KERNEL_ARG_TYPE_NAME, sizeof type, type, NULL));
  *out_parameter = (parameter){.operand = -1, .attribute = tv_node_attribute(node, name)};
  for (size_t kind = 0; kind < TV_COUNT_OF(TYPES); kind++) {
    out_parameter->dtype = strcmp(type, TYPES[kind].name) == 0 ? TYPES[kind].dtype : out_parameter->dtype;
  }
  const tv_attribute *attribute = out_parameter->attribute;
  const bool has_value = attribute != NULL
                             ? attribute->type == TV_ATTRIBUTE_INT || attribute->type == TV_ATTRIBUTE_FLOAT
                             : out_parameter->dtype != TV_FLOAT32 && tv_op_attribute(node->op, name) == NULL;
  if (out_parameter->dtype == TV_UNDEFINED || !has_value) {
    return tv_fail(
        TV_CONFIG_ERROR,
        "the kernel's parameter '%s %s' must be a global pointer, a number that is named for one of the "
        "node's numeric attributes, or an integer for the count of elements",
        type, name);
  }
  return TV_OK;
}

static tv_status read_parameters(const tv_node *node, built_kernel *built) {
  tv_cl_entry entry = built->kernel->entry;
  int pointers = 0;
  for (uint32_t index = 0; index < built->parameter_count; index++) {
    uint32_t space = 0;
    TV_TRY(TV_CL(GetKernelArgInfo, entry, index, TV_CL_KERNEL_ARG_ADDRESS_QUALIFIER, sizeof space, &space,
                 NULL));
    if (space == TV_CL_KERNEL_ARG_ADDRESS_PRIVATE || space == TV_CL_KERNEL_ARG_ADDRESS_LOCAL) {
      TV_TRY(read_number(node, entry, index, &built->parameters[index]));
    } else {
      built->parameters[index].operand = pointers++;
    }
  }
  // A node may leave out its last inputs, which the kernel still has parameters for.
  const int inputs = pointers - node->output_count;
  if (inputs < node->input_count ||
      (inputs > node->input_count && tv_op_input(node->op, inputs - 1) == NULL)) {
    return tv_fail(TV_CONFIG_ERROR, "the kernel takes %d pointers, but the node has %d inputs and %d outputs",
                   pointers, node->input_count, node->output_count);
  }
  for (uint32_t index = 0; index < built->parameter_count; index++) {
    int *operand = &built->parameters[index].operand;
    if (*operand >= node->input_count) {
      *operand =
          *operand < inputs ? node->input_count + node->output_count : *operand - inputs + node->input_count;
    }
  }
  return TV_OK;
}

static tv_status prepare_custom(tv_prepare *prepare) {
  tv_user_state *state = prepare->state;
  const tv_opencl_source *source = state->context;
  built_kernel *built = state->instance = TV_REGION_NEW(prepare->region, built_kernel, 1);
  if (built == NULL) {
    return tv_out_of_memory();
  }
  TV_TRY(tv_cl_build_foreign(tv_cl_device_of(prepare->backend), source->text, source->entry, &built->kernel));
  TV_TRY(TV_CL(GetKernelInfo, built->kernel->entry, TV_CL_KERNEL_NUM_ARGS, sizeof built->parameter_count,
               &built->parameter_count, NULL));
  built->parameters = TV_REGION_NEW(prepare->region, parameter, built->parameter_count);
  return built->parameters != NULL ? read_parameters(prepare->node, built) : tv_out_of_memory();
}

static tv_status resize_custom(tv_resize *resize) {
  for (int output = 0; output < resize->output_count; output++) {
    const tv_tensor *result = resize->outputs[output];
    if (result != NULL ? result->rank == TV_UNKNOWN_RANK : output == 0) {
      return tv_fail(TV_SHAPE_ERROR, "an OpenCL kernel needs output %d, with a shape that inference gives",
                     output);
    }
  }
  return TV_OK;
}

static tv_status set_parameter(tv_cl_entry entry, uint32_t index, const parameter *wanted,
                               const tv_tensor *operands, int64_t count) {
  if (wanted->operand >= 0) {
    const tv_tensor *operand = &operands[wanted->operand];
    tv_cl_memory memory = operand->storage != NULL ? tv_cl_memory_of(operand) : NULL;
    return TV_CL(SetKernelArg, entry, index, sizeof(tv_cl_memory), (const void *)&memory);
  }
  const tv_attribute *attribute = wanted->attribute;
  int64_t bytes = 0;
  if (attribute != NULL && attribute->type == TV_ATTRIBUTE_FLOAT) {
    tv_dtype_convert(1, TV_FLOAT32, &attribute->number, 1, wanted->dtype, &bytes, 1);
  } else {
    tv_dtype_convert(1, TV_INT64, attribute != NULL ? &attribute->integer : &count, 1, wanted->dtype, &bytes,
                     1);
  }
  return TV_CL(SetKernelArg, entry, index, tv_dtype_size(wanted->dtype), &bytes);
}

static tv_status enqueue(const built_kernel *built, const tv_tensor *operands, size_t count) {
  tv_cl_device *device = built->kernel->device;
  tv_status status = TV_OK;
  tv_lock_acquire(&device->lock);
  for (uint32_t index = 0; status == TV_OK && index < built->parameter_count; index++) {
    status = set_parameter(built->kernel->entry, index, &built->parameters[index], operands, (int64_t)count);
  }
  if (status == TV_OK) {
    status = TV_CL(EnqueueNDRangeKernel, device->queue, built->kernel->entry, 1, NULL, &count, NULL, 0, NULL,
                   tv_cl_command_event());
  }
  tv_lock_release(&device->lock);
  return tv_cl_command_done(status);
}

// A user's kernel takes no offsets, so each operand gets a buffer of its own.
static tv_status run_on_copies(const tv_call *call, tv_tensor *copies) {
  const size_t count = (size_t)tv_tensor_count(call->outputs[0]);
  for (int index = 0; index < call->input_count + call->output_count; index++) {
    const bool is_input = index < call->input_count;
    const tv_tensor *operand = is_input ? call->inputs[index] : call->outputs[index - call->input_count];
    if (operand != NULL) {
      copies[index] = *operand;
      copies[index].storage = NULL;
      copies[index].device = call->node->device;
      TV_TRY(tv_transfer_allocate(&copies[index], NULL));
      TV_TRY(is_input ? tv_transfer(NULL, operand, &copies[index], NULL) : TV_OK);
    }
  }
  TV_TRY(count > 0 ? enqueue(((const tv_user_state *)call->state)->instance, copies, count) : TV_OK);
  for (int output = 0; output < call->output_count; output++) {
    if (call->outputs[output] != NULL) {
      TV_TRY(tv_transfer(NULL, &copies[call->input_count + output], call->outputs[output], NULL));
    }
  }
  return TV_OK;
}

static tv_status run_custom(const tv_call *call) {
  const int count = call->input_count + call->output_count + 1;  // The last stands for absent inputs.
  tv_tensor *copies = tv_allocate((size_t)count, sizeof *copies);
  if (copies == NULL) {
    return tv_out_of_memory();
  }
  tv_status status = run_on_copies(call, copies);
  for (int index = 0; index < count; index++) {
    tv_tensor_release(&copies[index]);
  }
  tv_free(copies);
  return status;
}

const tv_kernel tv_opencl_custom_kernel = {
    .name = "custom", .prepare = prepare_custom, .resize = resize_custom, .run = run_custom};
