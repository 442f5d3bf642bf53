// Transposes and concatenates weights that are encoded in integers, without touching a level or a scale.
#pragma once

#include "tensor/encoded_constant.h"

enum { TV_MAX_JOINED = 4 };

// Makes one matrix of all the lines of the parts, with its blocks along `axis`. The parts have one dtype,
// block and length, and their blocks are of a size that tv_encoding_runs_along accepts.
TV_MUST_USE tv_status tv_constant_join_lines(tv_constant *const *parts, int count, int axis,
                                             tv_constant **out_constant);
