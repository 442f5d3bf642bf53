// The text of the files in opencl/kernels/ that devices compile.
#pragma once

#define TV_CL_SOURCE(name, file) extern const char tv_cl_##name##_source[];
#include "opencl/driver/sources.def"
#undef TV_CL_SOURCE
