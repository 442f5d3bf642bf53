// The terms of a formula in plain C: all of them in float64, int64 and uint64, and in float32, by way of
// float64, those that have no vector code.
#pragma once

#include "cpu/micro/formula.h"

// As tv_micro_formula's `apply`, for the elements [begin, end) of rows of `dtype`.
void tv_scalar_apply(tv_dtype dtype, const tv_term *term, const tv_operand *operands, void *result,
                     int64_t begin, int64_t end);
