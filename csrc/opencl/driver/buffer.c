// The last few buffers to be released are kept, so that a repeated run gets its arena back from them.
#include "opencl/driver/buffer.h"

// Where every buffer seems to start: not NULL, and never mapped.
#define ORIGIN ((char *)TV_ALIGNMENT)  // NOLINT(performance-no-int-to-ptr)
// A spare serves a request that is smaller by at most this share of it.
#define SLACK_SHIFT 2

typedef struct tv_cl_buffer {
  tv_blob blob;
  tv_cl_device *device;
  tv_cl_memory memory;
  bool reusable;
} tv_cl_buffer;

static void destroy_buffer(tv_cl_buffer *buffer) {
  if (buffer != NULL && buffer->device->generation == tv_fork_generation()) {
    tv_status_free(TV_CL(ReleaseMemObject, buffer->memory));  // Nobody is left to tell.
  }
  tv_free(buffer);
}

static void retire(tv_blob *blob) {
  tv_cl_buffer *buffer = (tv_cl_buffer *)blob;
  tv_cl_device *device = buffer->device;
  if (buffer->reusable) {
    tv_lock_acquire(&device->lock);
    tv_cl_buffer *evicted = device->spares[device->next_spare];
    device->spares[device->next_spare] = buffer;
    device->next_spare = (device->next_spare + 1) % TV_CL_SPARE_BUFFERS;
    tv_lock_release(&device->lock);
    buffer = evicted;
  }
  destroy_buffer(buffer);
}

static tv_cl_buffer *take_spare(tv_cl_device *device, size_t least, size_t most) {
  tv_cl_buffer *found = NULL;
  tv_lock_acquire(&device->lock);
  for (int index = 0; index < TV_CL_SPARE_BUFFERS && found == NULL; index++) {
    tv_cl_buffer *spare = device->spares[index];
    if (spare != NULL && spare->blob.size >= least && spare->blob.size <= most) {
      found = spare;
      device->spares[index] = NULL;
    }
  }
  tv_lock_release(&device->lock);
  return found;
}

static tv_status create_buffer(tv_cl_device *device, size_t bytes, void *contents, tv_blob **out_blob) {
  TV_TRY(tv_cl_device_check(device));
  if (bytes > device->max_buffer_bytes) {
    return tv_fail(TV_DEVICE_ERROR, "%zu bytes are needed in one piece, but OpenCL device '%s' allows %zu",
                   bytes, device->info.name.text, device->max_buffer_bytes);
  }
  tv_cl_buffer *buffer = tv_allocate(1, sizeof *buffer);
  if (buffer == NULL) {
    return tv_out_of_memory();
  }
  contents = bytes > 0 ? contents : NULL;
  const uint64_t flags = TV_CL_MEM_READ_WRITE | (contents != NULL ? TV_CL_MEM_COPY_HOST_PTR : 0);
  int32_t result = 0;
  buffer->memory = tv_cl.CreateBuffer(device->context, flags, bytes > 0 ? bytes : 1, contents, &result);
  if (result != TV_CL_SUCCESS) {
    tv_free(buffer);
    return tv_status_context(tv_cl_check(result, "CreateBuffer"), "allocating %zu bytes on the device",
                             bytes);
  }
  buffer->blob = (tv_blob){.references = 1, .data = ORIGIN, .size = bytes, .destroy = retire};
  buffer->device = device;
  buffer->reusable = contents == NULL;
  *out_blob = &buffer->blob;
  return TV_OK;
}

tv_status tv_cl_allocate(const tv_backend *backend, size_t bytes, tv_blob **out_blob) {
  tv_cl_device *device = tv_cl_device_of(backend);
  TV_TRY(tv_cl_device_check(device));
  tv_cl_buffer *spare = take_spare(device, bytes, bytes + (bytes >> SLACK_SHIFT));
  if (spare != NULL) {
    atomic_store(&spare->blob.references, 1);
    *out_blob = &spare->blob;
    return TV_OK;
  }
  // Smaller ones have been outgrown, as happens with every token of a decoder.
  while ((spare = take_spare(device, bytes / 2, bytes)) != NULL) {
    destroy_buffer(spare);
  }
  return create_buffer(device, bytes, NULL, out_blob);
}

tv_status tv_cl_upload(tv_cl_device *device, const tv_tensor *source, tv_tensor *out_tensor) {
  tv_blob *blob = NULL;
  TV_TRY(create_buffer(device, tv_tensor_bytes(source), source->data, &blob));
  *out_tensor = *source;
  out_tensor->storage = blob;
  out_tensor->data = ORIGIN;
  out_tensor->device = &device->backend;
  return TV_OK;
}

tv_cl_memory tv_cl_memory_of(const tv_tensor *tensor) {
  return ((const tv_cl_buffer *)tensor->storage)->memory;
}

size_t tv_cl_byte_offset(const tv_tensor *tensor) {
  return (size_t)((const char *)tensor->data - (const char *)tensor->storage->data);
}

tv_status tv_cl_write(const tv_tensor *target, const void *bytes) {
  const tv_cl_device *device = tv_cl_device_of(target->device);
  TV_TRY(tv_cl_device_check(device));
  return tv_cl_command_done(TV_CL(EnqueueWriteBuffer, device->queue, tv_cl_memory_of(target), true,
                                  tv_cl_byte_offset(target), tv_tensor_bytes(target), bytes, 0, NULL,
                                  tv_cl_command_event()));
}

tv_status tv_cl_read(const tv_tensor *source, void *bytes) {
  const tv_cl_device *device = tv_cl_device_of(source->device);
  TV_TRY(tv_cl_device_check(device));
  return tv_cl_command_done(TV_CL(EnqueueReadBuffer, device->queue, tv_cl_memory_of(source), true,
                                  tv_cl_byte_offset(source), tv_tensor_bytes(source), bytes, 0, NULL,
                                  tv_cl_command_event()));
}
