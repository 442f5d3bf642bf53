#include "base/log.h"

#include <stdatomic.h>

#include "base/text.h"

static _Atomic(tv_log_sink) current_sink;

void tv_log_set_sink(tv_log_sink sink) {
  atomic_store(&current_sink, sink);
}

void tv_log(tv_log_level level, const char *format, ...) {
  tv_log_sink sink = atomic_load(&current_sink);
  if (sink == NULL) {
    return;
  }
  tv_text message = {0};
  va_list arguments;
  va_start(arguments, format);
  tv_text_append_list(&message, format, arguments);
  va_end(arguments);
  if (!message.failed) {
    sink(level, tv_text_get(&message));
  }
  tv_text_free(&message);
}
