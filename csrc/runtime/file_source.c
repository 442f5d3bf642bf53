#include "runtime/file_source.h"

#include "passes/fuse/batch_norms.h"
#include "passes/precision/narrow_weights.h"
#include "passes/storage.h"
#include "runtime/compile.h"

tv_status tv_prepare_for_file(tv_graph **graph, tv_team *team) {
  const tv_compile_options options = {
      .optimize = true, .user_kernels = tv_user_kernels_now(NULL), .devices = &(tv_devices){0}};
  // A model narrows weights at two points too: in the source, and after folding.
  TV_TRY(tv_narrow_for_file(*graph, team));
  TV_TRY(tv_user_kernels_bind(&options.user_kernels, *graph));
  TV_TRY(tv_clean_for_storage(*graph));
  TV_TRY(tv_narrow_for_file(*graph, team));
  // The weights that this leaves in float32 are those that the passes scale before they round them.
  TV_TRY(tv_round_for_precision(&options, true, graph));
  bool has_folded = false;
  TV_TRY(tv_user_kernels_bind(&options.user_kernels, *graph));
  TV_TRY(tv_fold_factors_for_16_bits(*graph, &has_folded));
  return has_folded ? tv_round_for_precision(&options, true, graph) : TV_OK;
}
