// This folder has what any program needs, and knows nothing of tensors: errors, memory (memory.h and
// region.h), containers, the thread pool (threads.h), and what the processor and the system offer (cpu.h).
// Start with this file, since nearly every function returns its type.
//
// Errors are values. NULL is success; anything else is an error that its holder must return, or free.
//
// A message names the values at fault and, where known, the fix. It starts in lower case and has no full
// stop, because callers put context in front of it on the way up: "node 'fc' (Gemm): A has 3 columns...".
#pragma once

#include <stdbool.h>

#define TV_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define TV_MUST_USE __attribute__((warn_unused_result))

// One code for each exception class of the Python API.
typedef enum tv_code {
  TV_MODEL_ERROR = 1,  // The graph or its file is invalid.
  TV_SHAPE_ERROR,      // Sizes that cannot work together.
  TV_INPUT_ERROR,      // A feed or an argument does not fit.
  TV_CONFIG_ERROR,
  TV_UNSUPPORTED,  // Valid, but beyond this engine.
  TV_DEVICE_ERROR,
  TV_RUN_ERROR,  // A value met while running, such as an index out of range.
  TV_STOPPED,
  TV_LIMIT_ERROR,    // Out of memory, or past a stated limit.
  TV_OS_ERROR,       // Carries an errno and a path; a missing file is ENOENT.
  TV_FOREIGN_ERROR,  // A callback failed, and the payload holds its exception.
} tv_code;

// Applications get the same object, as tolva.h's tolva_error.
typedef struct tolva_error *tv_status;

#define TV_OK ((tv_status)0)

#define TV_TRY(expression)                   \
  do {                                       \
    tv_status tv_try_status_ = (expression); \
    if (tv_try_status_ != TV_OK) {           \
      return tv_try_status_;                 \
    }                                        \
  } while (0)

#define TV_NEVER_OK __attribute__((returns_nonnull, warn_unused_result, cold))

// The constructors cannot fail: without memory they return tv_out_of_memory(), which allocates nothing.
TV_NEVER_OK tv_status tv_fail(tv_code code, const char *format, ...) TV_PRINTF(2);
TV_NEVER_OK tv_status tv_fail_os(int error_number, const char *path);
TV_NEVER_OK tv_status tv_fail_foreign(void *payload, void (*release)(void *payload));
TV_NEVER_OK tv_status tv_out_of_memory(void);

// Puts "<text>: " before the message. Success passes through.
TV_MUST_USE tv_status tv_status_context(tv_status status, const char *format, ...) TV_PRINTF(2);
// Changes the code where it is `from`. Success passes through.
TV_MUST_USE tv_status tv_status_recode(tv_status status, tv_code from, tv_code to);
// Takes over the payload. An error that has one already keeps that.
TV_MUST_USE tv_status tv_status_attach(tv_status status, void *payload, void (*release)(void *payload));
// Records the name of the node that an error is about, in place of any earlier one. Success passes through.
TV_MUST_USE tv_status tv_status_set_node(tv_status status, const char *name);

tv_code tv_status_code(tv_status status);
// May hold any bytes from a model: escape it before showing it.
const char *tv_status_message(tv_status status);
const char *tv_status_node(tv_status status);  // NULL if it is about none.
// These two are for TV_OS_ERROR.
int tv_status_errno(tv_status status);
const char *tv_status_path(tv_status status);
// The payload, if it came with this `release`, which thus tells its type; or else NULL.
void *tv_status_payload(tv_status status, void (*release)(void *payload));
void tv_status_free(tv_status status);
