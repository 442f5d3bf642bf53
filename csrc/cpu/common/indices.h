// Turns tensors of indices into checked offsets, for the gather and scatter kernels. Each index is read once,
// so a caller who changes a fed array during a run cannot take a kernel out of bounds.
#pragma once

#include "tensor/tensor.h"

// `indices` is dense, and holds tuples of `depth` coordinates on the axes of `data` from `first_axis` on.
typedef struct tv_tuples {
  const tv_tensor *data;
  const tv_tensor *indices;
  int first_axis;
  int depth;
  int64_t count;
} tv_tuples;

// Writes one offset for each tuple, in elements of `data`. An interruption is an error.
TV_MUST_USE tv_status tv_tuples_locate(const tv_tuples *tuples, tv_team *team, int64_t *out_offsets);

// The tuples of GatherND and ScatterND.
tv_tuples tv_tuples_of_last_axis(const tv_tensor *data, const tv_tensor *indices, int batch_rank);

// Is given the offsets in `data` of `count` consecutive indices, starting with the one at `position`.
typedef void (*tv_offsets_task)(void *context, int64_t position, int64_t count, const int64_t *offsets);

// Locates the tuples a piece at a time, in `scratch`, and hands each piece to the task, if there is one: in
// order, and on the calling thread.
TV_MUST_USE tv_status tv_tuples_visit(const tv_tuples *tuples, tv_team *team, int64_t *scratch,
                                      tv_offsets_task task, void *context);
size_t tv_tuples_scratch_bytes(int64_t count);

// For GatherElements and ScatterElements, where each index replaces its own coordinate on `axis`. With a team
// of one, the indices come in row-major order.
TV_MUST_USE tv_status tv_elements_locate(const tv_tensor *data, const tv_tensor *indices, int axis,
                                         tv_team *team, tv_offsets_task task, void *context);
