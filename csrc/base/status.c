#include "base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

struct tolva_error {
  tv_code code;
  int error_number;
  tv_text message;
  tv_text path;
  tv_text node;
  void *payload;
  void (*release)(void *payload);
};

// Shared by all threads, so nothing changes it.
static struct tolva_error out_of_memory = {.code = TV_LIMIT_ERROR, .message = {.bytes = "out of memory"}};

tv_status tv_out_of_memory(void) {
  return &out_of_memory;
}

tv_status tv_fail(tv_code code, const char *format, ...) {
  tv_status status = tv_allocate(1, sizeof *status);
  if (status == NULL) {
    return &out_of_memory;
  }
  status->code = code;
  va_list arguments;
  va_start(arguments, format);
  tv_text_append_list(&status->message, format, arguments);
  va_end(arguments);
  if (status->message.failed) {
    tv_status_free(status);
    return &out_of_memory;
  }
  return status;
}

tv_status tv_fail_os(int error_number, const char *path) {
  if (error_number == ENOMEM) {
    return tv_out_of_memory();
  }
  path = path != NULL ? path : "";
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the text is a constant for every number that the system gives.
  tv_status status = tv_fail(TV_OS_ERROR, "%s: %s", path, strerror(error_number));
  if (status == &out_of_memory) {
    return status;
  }
  status->error_number = error_number;
  tv_text_append(&status->path, "%s", path);
  if (status->path.failed) {
    tv_status_free(status);
    return &out_of_memory;
  }
  return status;
}

tv_status tv_fail_foreign(void *payload, void (*release)(void *payload)) {
  return tv_status_attach(tv_fail(TV_FOREIGN_ERROR, "a callback failed"), payload, release);
}

tv_status tv_status_attach(tv_status status, void *payload, void (*release)(void *payload)) {
  if (status != TV_OK && status != &out_of_memory && status->release == NULL) {
    status->payload = payload;
    status->release = release;
  } else if (release != NULL) {
    release(payload);
  }
  return status;
}

tv_status tv_status_context(tv_status status, const char *format, ...) {
  // An OS error has its path for context.
  if (status == TV_OK || status == &out_of_memory || status->code == TV_OS_ERROR) {
    return status;
  }
  tv_text longer = {0};
  va_list arguments;
  va_start(arguments, format);
  tv_text_append_list(&longer, format, arguments);
  va_end(arguments);
  tv_text_append(&longer, ": %s", tv_status_message(status));
  if (longer.failed) {
    tv_text_free(&longer);
    return status;
  }
  tv_text_free(&status->message);
  status->message = longer;
  return status;
}

tv_status tv_status_recode(tv_status status, tv_code from, tv_code to) {
  if (status != TV_OK && status != &out_of_memory && status->code == from) {
    status->code = to;
  }
  return status;
}

tv_status tv_status_set_node(tv_status status, const char *name) {
  if (status != TV_OK && status != &out_of_memory) {
    tv_text_free(&status->node);
    tv_text_append(&status->node, "%s", name);
  }
  return status;
}

tv_code tv_status_code(tv_status status) {
  return status != TV_OK ? status->code : 0;
}

const char *tv_status_message(tv_status status) {
  return status != TV_OK ? tv_text_get(&status->message) : "";
}

const char *tv_status_node(tv_status status) {
  return status != TV_OK ? status->node.bytes : NULL;
}

int tv_status_errno(tv_status status) {
  return status != TV_OK ? status->error_number : 0;
}

const char *tv_status_path(tv_status status) {
  return status != TV_OK ? tv_text_get(&status->path) : "";
}

void *tv_status_payload(tv_status status, void (*release)(void *payload)) {
  return status != TV_OK && status->release == release ? status->payload : NULL;
}

void tv_status_free(tv_status status) {
  if (status == TV_OK || status == &out_of_memory) {
    return;
  }
  if (status->release != NULL) {
    status->release(status->payload);
  }
  tv_text_free(&status->message);
  tv_text_free(&status->path);
  tv_text_free(&status->node);
  tv_free(status);
}
