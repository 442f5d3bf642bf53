#include "passes/optimize.h"

#include "passes/passes.h"
#include "passes/precision.h"

typedef tv_status (*pass)(tv_graph *graph);

// Larger patterns go first, before smaller ones have taken their parts.
// clang-format off
static const pass PIPELINE[] = {
    tv_clean_keeping_quantized,
    tv_fuse_activations,
    tv_fuse_normalizations,
    tv_fuse_softmax,
    tv_fuse_quantized,
    tv_clean,
    tv_fuse_lookups,
    tv_fuse_attention,
    tv_fuse_rotary_and_gates,
    tv_fuse_prologues,
    tv_fuse_epilogues,
    tv_merge_branches,
    tv_fuse_epilogues,  // again, for what a residual had stood in the way of
    tv_cancel_transposes,
    tv_merge_projections,
    tv_convert_precision,
    tv_absorb_casts,
    tv_fuse_conv_chains,
    tv_fuse_elementwise,
};
// clang-format on

tv_status tv_optimize(tv_graph *graph) {
  for (size_t index = 0; index < TV_COUNT_OF(PIPELINE); index++) {
    TV_TRY(PIPELINE[index](graph));
  }
  tv_remove_unused(graph);
  return tv_graph_verify(graph);
}
