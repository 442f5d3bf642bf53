#include "passes/optimize.h"

#include "graph/infer.h"
#include "passes/clean/clean.h"
#include "passes/fuse/fuse.h"
#include "passes/precision/int8.h"
#include "passes/precision/narrow_weights.h"
#include "passes/precision/nbits.h"
#include "passes/precision/precision.h"
#include "passes/precision/recurrent_codes.h"
#include "passes/precision/widen.h"
#include "passes/quantized/quantized.h"

typedef tv_status (*pass)(tv_graph *graph);

// Cleaning a widened graph folds more, and so may take yet more nodes out of the branches of an If.
static tv_status clean_and_widen(tv_graph *graph) {
  for (bool changed = true; changed;) {
    TV_TRY(tv_clean_keeping_quantized(graph));
    TV_TRY(tv_lower_einsums(graph));
    TV_TRY(tv_widen(graph, &changed));
  }
  return TV_OK;
}

// Larger patterns go first, before smaller ones have taken their parts.
// clang-format off
static const pass PASSES[] = {
    clean_and_widen,
    tv_keep_recurrent_codes,
    tv_spare_quantized_products,
    tv_fuse_activations,
    tv_fuse_normalizations,
    tv_fuse_softmax,
    tv_fuse_quantized,
    tv_clean,
    tv_fuse_quantized_means,
    tv_fuse_quantized_tables,
    tv_narrow_weights,  // those that folding has brought out
    tv_lower_nbits,
    tv_fuse_lookups,
    tv_fuse_attention,
    tv_fuse_quantized_activations,
    tv_fuse_rotary_and_gates,
    tv_fuse_prologues,
    tv_fuse_epilogues,
    tv_merge_branches,
    tv_narrow_merged_weights,
    tv_fuse_epilogues,  // again, for what a residual had stood in the way of
    tv_cancel_transposes,
    tv_merge_projections,
    tv_merge_quantized_projections,
    tv_settle_int8,
    tv_hold_filters_in_16_bits,
    tv_narrow_lone_nodes,
    tv_convert_precision,
    tv_absorb_casts,
    tv_fuse_conv_chains,
    tv_fuse_matmul_chains,
    tv_fuse_elementwise,
    tv_fuse_quantized_attention,
    tv_fuse_quantized_norms,
};
// clang-format on

tv_status tv_optimize(tv_graph *graph) {
  for (size_t index = 0; index < TV_COUNT_OF(PASSES); index++) {
    TV_TRY(PASSES[index](graph));
  }
  tv_remove_unused(graph);
  return tv_graph_verify(graph);
}

tv_status tv_settle_types(tv_graph *graph) {
  bool changed = false;
  TV_TRY(tv_narrow_weights(graph));  // those that a file has left wide
  TV_TRY(tv_graph_infer(graph));
  TV_TRY(tv_widen(graph, &changed));
  TV_TRY(tv_settle_int8(graph));
  TV_TRY(tv_narrow_lone_nodes(graph));
  return tv_convert_precision(graph);
}
