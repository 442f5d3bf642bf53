// What concerns the whole process, and errors.
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "api/api.h"
#include "base/log.h"
#include "plugin/load.h"

// The engine's numbers are handed out as they are.
#define SAME(public, own) _Static_assert((int)(public) == (int)(own), #public " is " #own)
SAME(TOLVA_ERROR_MODEL, TV_MODEL_ERROR);
SAME(TOLVA_ERROR_SHAPE, TV_SHAPE_ERROR);
SAME(TOLVA_ERROR_INPUT, TV_INPUT_ERROR);
SAME(TOLVA_ERROR_CONFIG, TV_CONFIG_ERROR);
SAME(TOLVA_ERROR_UNSUPPORTED, TV_UNSUPPORTED);
SAME(TOLVA_ERROR_DEVICE, TV_DEVICE_ERROR);
SAME(TOLVA_ERROR_RUN, TV_RUN_ERROR);
SAME(TOLVA_ERROR_STOPPED, TV_STOPPED);
SAME(TOLVA_ERROR_LIMIT, TV_LIMIT_ERROR);
SAME(TOLVA_ERROR_SYSTEM, TV_OS_ERROR);
SAME(TOLVA_LOG_DEBUG, TV_LOG_DEBUG);
SAME(TOLVA_LOG_INFO, TV_LOG_INFO);
SAME(TOLVA_LOG_WARNING, TV_LOG_WARNING);
SAME(TOLVA_KIND_TENSOR, TV_TENSOR);
SAME(TOLVA_KIND_SEQUENCE, TV_SEQUENCE);
SAME(TOLVA_KIND_MAP, TV_MAP);
SAME(TOLVA_KIND_NOTHING, TV_NOTHING);
SAME(TOLVA_TEXT, TV_STRING);
SAME(TOLVA_MAX_RANK, TV_MAX_RANK);
SAME(TOLVA_UNKNOWN, TV_UNKNOWN_RANK);

const char *tolva_version(void) {
  return TOLVA_VERSION;
}

typedef void (*logger_function)(int32_t level, const char *message);

static _Atomic(logger_function) current_logger;

typedef struct log_record {
  tv_log_level level;
  const char *message;
} log_record;

static tv_status call_logger(void *context) {
  const log_record *record = context;
  const logger_function logger = atomic_load(&current_logger);
  if (logger) {
    logger(record->level, record->message);
  }
  return TV_OK;
}

static void forward_log(tv_log_level level, const char *message) {
  tv_status_free(tv_on_own_stack(call_logger, &(log_record){level, message}));
}

void tolva_set_logger(logger_function logger) {
  atomic_store(&current_logger, logger);
  tv_log_set_sink(logger ? forward_log : NULL);
}

tolva_error *tolva_load_plugin(const char *path) {
  TV_REQUIRE(path);
  if (access(path, R_OK) != 0) {
    return tv_fail_os(errno, path);
  }
  // Without a slash, the system's loader would search its own folders for that name.
  tv_text spelling = {0};
  tv_text_append(&spelling, "%s%s", strchr(path, '/') ? "" : "./", path);
  tv_text names = {0};
  tv_status status = spelling.failed ? tv_out_of_memory() : tv_plugin_load(tv_text_get(&spelling), &names);
  tv_text_free(&names);
  tv_text_free(&spelling);
  return tv_status_context(status, "plugin '%s'", path);
}

tolva_code tolva_error_code(const tolva_error *error) {
  return tv_status_code((tv_status)error);
}

const char *tolva_error_message(const tolva_error *error) {
  return tv_status_message((tv_status)error);
}

void tolva_error_release(tolva_error *error) {
  tv_status_free(error);
}
