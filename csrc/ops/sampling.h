#pragma once

#include "ops/window.h"

// Col2Im's windows over its output image: one for each column of its input. For a shape plan.
void tv_col2im_window(const tv_infer *infer, tv_window *out_window);
