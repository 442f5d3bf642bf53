#include "runtime/context.h"

#include "base/memory.h"

tv_status tv_context_create(const tv_context_options *options, tv_context **out_context) {
  tv_context *context = tv_allocate(1, sizeof *context);
  if (!context) {
    return tv_out_of_memory();
  }
  atomic_init(&context->references, 1);
  context->threads = options->threads;
  context->parallel = options->parallel;
  context->allocator = tv_allocator_retain(options->allocator);
  context->provider = tv_phrase_format("%s", options->provider ? options->provider : "");
  context->devices = options->devices;
  tv_devices_retain(&context->devices);
  if (options->devices.absent) {
    context->absent = tv_phrase_format("%s", options->devices.absent);
    context->devices.absent = context->absent.text;
  }
  tv_status status = tv_pool_create(options->threads, options->cores, options->core_count, &context->pool);
  if (status) {
    tv_context_release(context);
    return status;
  }
  *out_context = context;
  return TV_OK;
}

tv_context *tv_context_retain(tv_context *context) {
  atomic_fetch_add(&context->references, 1);
  return context;
}

void tv_context_release(tv_context *context) {
  if (context && atomic_fetch_sub(&context->references, 1) == 1) {
    tv_pool_destroy(context->pool);
    tv_allocator_release(context->allocator);
    tv_devices_release(&context->devices);
    tv_free(context);
  }
}
