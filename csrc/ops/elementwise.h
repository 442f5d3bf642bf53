// What the files of elementwise prototypes share.
#pragma once

#include "graph/infer.h"

// Tracks any elementwise operator that is a formula, and casts, on integers and bools.
void tv_track_elementwise(const tv_infer *infer, int output, tv_dim *out_elements);
