// The CPU, which is always there and always the last resort.
#pragma once

#include "backend/backend.h"

extern const tv_backend tv_cpu_backend;
