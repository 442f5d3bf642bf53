// Compiles every family of microkernels, and gathers them in the table TV_MICRO_TABLE, named TV_MICRO_NAME.
#pragma once

#include "cpu/micro/micro.h"

#include "cpu/micro/activation_body.h"
#include "cpu/micro/attention_body.h"
#include "cpu/micro/convert_body.h"
#include "cpu/micro/depthwise_body.h"
#include "cpu/micro/formula_body.h"
#include "cpu/micro/gemm_family_body.h"
#include "cpu/micro/narrow_body.h"
#include "cpu/micro/normalize_body.h"
#include "cpu/micro/pages_body.h"
#include "cpu/micro/pixels_body.h"
#include "cpu/micro/quantize_body.h"
#include "cpu/micro/reduce_body.h"
#include "cpu/micro/token_body.h"
#include "cpu/micro/winograd_body.h"

const tv_micro TV_MICRO_TABLE = {
    .name = TV_MICRO_NAME,
    .width = TV_VEC_WIDTH,
    .activation = &activation_table,
    .convert = &convert_table,
    .formula = &formula_table,
    .attention = &attention_table,
    .pages = &pages_table,
    .token = &token_table,
    .narrow = &narrow_table,
    .pixels = &pixels_table,
    .depthwise = &depthwise_table,
    .winograd = &winograd_table,
    .reduce = &reduce_table,
    .normalize = &normalize_table,
    .quantize = &quantize_table,
    .look_up = TV_MICRO_LOOK_UP,
};
