#include "cpu/gemm/chunks.h"

#include "base/cpu.h"

enum {
  CHUNKS_PER_CACHE = 4,  // leaves the rest of the second-level cache to A
  CHUNK_UNIT = 64,       // whole panels on every instruction set
};

static int64_t chunk_columns(int64_t depth) {
  const int64_t fitting =
      (int64_t)(tv_cpu_get()->l2_bytes / CHUNKS_PER_CACHE / sizeof(float)) / tv_max(depth, 1);
  return tv_max(fitting / CHUNK_UNIT, 1) * CHUNK_UNIT;
}

size_t tv_chunk_bytes(int64_t depth, int64_t columns) {
  return (size_t)tv_gemm_packed_count(tv_micro_get(), depth, tv_min(chunk_columns(depth), columns)) *
         sizeof(float);
}

void tv_chunks_multiply(const tv_gemm *gemm, tv_gemm_part part, tv_chunk_packer pack, const void *context,
                        float *scratch) {
  const tv_micro *micro = tv_micro_get();
  const int64_t step = chunk_columns(gemm->depth);
  const int64_t end = tv_gemm_panel_columns(micro, gemm->columns, part.panels.end - 1).end;
  tv_pace pace = {.team = gemm->team};
  for (int64_t first = tv_gemm_panel_columns(micro, gemm->columns, part.panels.first).first;
       first < end && !tv_pace_stops(&pace, step * gemm->depth); first += step) {
    tv_gemm chunk = *gemm;
    chunk.columns = tv_min(step, end - first);
    chunk.b = scratch;
    chunk.next_b = scratch;
    chunk.c += first;
    chunk.bias = chunk.bias != NULL ? chunk.bias + first : NULL;
    chunk.residual = chunk.residual != NULL ? chunk.residual + first : NULL;
    pack(context, (tv_span){first, first + chunk.columns}, scratch);
    tv_gemm_run_columns(micro, &chunk, part.rows, (tv_span){0, chunk.columns});
  }
}
