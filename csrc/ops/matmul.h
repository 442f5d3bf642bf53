#pragma once

#include "graph/infer.h"

#define TV_MATMUL_DTYPES (TV_FLOATS | TV_INDICES | TV_ONLY(TV_UINT32) | TV_ONLY(TV_UINT64))

// The shape of numpy.matmul(a, b), for every operator that multiplies so.
TV_MUST_USE tv_status tv_shape_of_matmul(tv_dims *dims, const tv_shape *a, const tv_shape *b,
                                         tv_shape *out_shape);
