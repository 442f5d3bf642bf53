// Device memory, as blobs whose addresses are only offsets. See tv_device_memory.
#pragma once

#include "opencl/driver/device.h"

TV_MUST_USE tv_status tv_cl_allocate(const tv_backend *backend, size_t bytes, tv_blob **out_blob);
// A new buffer for a dense host tensor. Unlike a write, it does not wait for the queue.
TV_MUST_USE tv_status tv_cl_upload(tv_cl_device *device, const tv_tensor *source, tv_tensor *out_tensor);
TV_MUST_USE tv_status tv_cl_write(const tv_tensor *target, const void *bytes);
TV_MUST_USE tv_status tv_cl_read(const tv_tensor *source, void *bytes);

tv_cl_memory tv_cl_memory_of(const tv_tensor *tensor);
size_t tv_cl_byte_offset(const tv_tensor *tensor);
