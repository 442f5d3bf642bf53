// Writes the definitions that turn formula.cl into the program for one formula.
#pragma once

#include "opencl/driver/program.h"
#include "tensor/formula.h"

typedef struct tv_cl_formula {
  tv_formula formula;
  tv_dtype computed;                           // float32 or int64.
  tv_dtype dtypes[1 + TV_FORMULA_MAX_INPUTS];  // Of the output, and then of the inputs.
} tv_cl_formula;

bool tv_cl_formula_is_supported(const tv_cl_formula *typed);
TV_MUST_USE tv_status tv_cl_formula_build(tv_cl_device *device, const tv_cl_formula *typed,
                                          const tv_cl_kernel **out_kernel);
