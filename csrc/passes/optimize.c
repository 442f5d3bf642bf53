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

static tv_status round_merged_weights(tv_graph *graph) {
  return tv_narrow_weights(graph, (tv_encoding){0});
}

// Larger patterns go first, before smaller ones have taken their parts.
// clang-format off
static const pass BEFORE_NARROWING[] = {
    clean_and_widen,
    tv_keep_recurrent_codes,
    tv_spare_quantized_products,
    tv_fuse_activations,
    tv_fuse_normalizations,
    tv_fuse_softmax,
    tv_fuse_quantized,
    tv_clean,
    tv_fuse_quantized_means,
};
static const pass AFTER_NARROWING[] = {
    tv_lower_nbits,
    tv_fuse_lookups,
    tv_fuse_attention,
    tv_fuse_quantized_activations,
    tv_fuse_rotary_and_gates,
    tv_fuse_prologues,
    tv_fuse_epilogues,
    tv_merge_branches,
    round_merged_weights,
    tv_fuse_epilogues,  // again, for what a residual had stood in the way of
    tv_cancel_transposes,
    tv_merge_projections,
    tv_settle_int8,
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

static tv_status run_passes(tv_graph *graph, const pass *passes, size_t count) {
  for (size_t index = 0; index < count; index++) {
    TV_TRY(passes[index](graph));
  }
  return TV_OK;
}

tv_status tv_optimize(tv_graph *graph, tv_encoding weights) {
  TV_TRY(run_passes(graph, BEFORE_NARROWING, TV_COUNT_OF(BEFORE_NARROWING)));
  TV_TRY(tv_narrow_weights(graph, weights));
  TV_TRY(run_passes(graph, AFTER_NARROWING, TV_COUNT_OF(AFTER_NARROWING)));
  tv_remove_unused(graph);
  return tv_graph_verify(graph);
}

tv_status tv_settle_types(tv_graph *graph) {
  bool changed = false;
  TV_TRY(tv_graph_infer(graph));
  TV_TRY(tv_widen(graph, &changed));
  TV_TRY(tv_settle_int8(graph));
  TV_TRY(tv_narrow_lone_nodes(graph));
  return tv_convert_precision(graph);
}
