#pragma once

#include "graph/infer.h"

// One bit for each axis that a Reduce operator or a global pool removes. For a shape plan.
uint32_t tv_reduced_axes(const tv_infer *infer);
