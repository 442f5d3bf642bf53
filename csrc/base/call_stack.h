// A call stack that is large enough, whatever the thread's own is.
//
// Kernels keep their tiles on the stack, nested bodies recurse, and a driver may bring a whole compiler. A
// thread that is short of room for that borrows a large stack for the length of the call. It stays the same
// thread, and the switch costs about as much as taking a lock.
#pragma once

#include "base/status.h"

typedef tv_status (*tv_work)(void *context);

TV_MUST_USE tv_status tv_on_large_stack(tv_work work, void *context);
// For a call back into code that knows where its thread's stack lies, as an interpreter with greenlets does.
TV_MUST_USE tv_status tv_on_own_stack(tv_work work, void *context);
