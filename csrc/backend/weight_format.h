// How large weights are stored, which is apart from the type that computes with them.
#pragma once

#include "tensor/constant.h"

enum { TV_MIN_WEIGHT_BLOCK = 8, TV_MAX_WEIGHT_BLOCK = 256 };

typedef struct tv_weight_format {
  // TV_FLOAT16, TV_BFLOAT16, TV_INT8 or TV_INT4; or TV_UNDEFINED to keep each weight's own.
  tv_dtype dtype;
  int block;  // For integers: how many weights along the summed axis share a scale.
} tv_weight_format;

// Reads "float16", "bfloat16", "int8", "int4" or "int4:64". NULL gives the default.
TV_MUST_USE tv_status tv_weight_format_parse(const char *text, tv_weight_format *out_format);

// The format for one weight: its own dtype if it is small, or no wider than what was asked for.
tv_weight_format tv_weight_format_for(tv_weight_format asked, const tv_constant *weight);
