// The library prints nothing. Messages go to a sink, which the Python layer connects to `logging`.
#pragma once

#include "base/status.h"

// The values are Python's.
typedef enum tv_log_level { TV_LOG_DEBUG = 10, TV_LOG_INFO = 20, TV_LOG_WARNING = 30 } tv_log_level;

typedef void (*tv_log_sink)(tv_log_level level, const char *message);

void tv_log_set_sink(tv_log_sink sink);
// The sink may take the GIL, so log only on a caller's thread, with no lock held, and not once per run.
void tv_log(tv_log_level level, const char *format, ...) TV_PRINTF(2);
