// What the two kernels of the Reduce operators and the global pools share.
#pragma once

#include "cpu/common/family.h"
#include "cpu/common/slab.h"

// Whether reduce.c takes the node. Otherwise reduce_plain.c does.
bool tv_reduce_is_tuned(const tv_node *node);

// Settles the layouts of the input and the output.
tv_slab tv_reduce_lay_out(tv_resize *resize);
