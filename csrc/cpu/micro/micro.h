// The microkernels of one instruction set, chosen at run time.
//
// Microkernels come in families. A family has a contract, <family>.h, which declares a struct of function
// pointers, and a body, <family>_body.h, which is plain static C over cpu/simd/vec.h and ends by filling in
// that struct. Each micro_<isa>.c compiles every body with its own vectors. To add a family, write those two
// files, add a member below, and add two lines to table.h. Bodies share one translation unit, so their static
// names start with the family's.
//
// The kernels of matrix products are not in the table, since there are more of them than instruction sets.
// They describe themselves: start with gemm.h.
#pragma once

#include "cpu/micro/lookup.h"

typedef struct tv_micro {
  const char *name;  // as TOLVA_ISA spells it
  int width;         // floats in a vector
  const struct tv_micro_activation *activation;
  const struct tv_micro_convert *convert;
  const struct tv_micro_formula *formula;
  const struct tv_micro_attention *attention;
  const struct tv_micro_pages *pages;
  const struct tv_micro_token *token;
  const struct tv_micro_narrow *narrow;
  const struct tv_micro_pixels *pixels;
  const struct tv_micro_depthwise *depthwise;
  const struct tv_micro_winograd *winograd;
  const struct tv_micro_reduce *reduce;
  const struct tv_micro_normalize *normalize;
  const struct tv_micro_quantize *quantize;
  tv_look_up *look_up;
} tv_micro;

// The fastest table that base/cpu.h allows. Chosen once; never NULL.
const tv_micro *tv_micro_get(void);
