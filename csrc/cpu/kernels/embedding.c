#include "cpu/kernels/embedding.h"

#include "cpu/kernels/indices.h"
#include "cpu/micro/micro.h"
#include "cpu/micro/narrow.h"
#include "ops/movement.h"
#include "tensor/encoded_constant.h"

tv_status tv_embedding_prepare(tv_prepare *prepare, tv_embedding *out_embedding) {
  const tv_constant *table = tv_value_constant(tv_node_input(prepare->node, 0));
  if (table == NULL || !tv_constant_stays_narrow(table) || table->tensor.rank != 2 ||
      tv_node_axis(prepare->node, 2) != 0 || table->encoding.inner > 1) {
    return TV_OK;
  }
  const tv_constant *stored = tv_prepare_take(prepare, 0)->stored;
  out_embedding->encoding = table->encoding;
  return tv_weights_get(prepare->weights, stored, stored->tensor.dtype, &out_embedding->rows);
}

void tv_embedding_resize(tv_resize *resize) {
  resize->outputs[0]->dtype = TV_FLOAT32;
  resize->scratch_bytes = (size_t)tv_tensor_count(resize->inputs[1]) * sizeof(int64_t);
  resize->algorithm = "narrow table";
}

typedef struct lookup {
  const tv_embedding *embedding;
  const int64_t *offsets;
  int64_t count;  // of the table's elements
  int64_t columns;
  float *output;
} lookup;

static void widen_rows(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const lookup *job = context;
  const tv_encoding encoding = job->embedding->encoding;
  void *stored = job->embedding->rows->data;
  for (int64_t index = begin; index < end; index++) {
    float *row = job->output + index * job->columns;
    if (encoding.block > 0) {
      const tv_blocks blocks = tv_blocks_at(encoding, job->count, stored);
      tv_blocks_decode(&blocks, job->offsets[index], job->columns, row);
    } else {
      tv_micro_get()->narrow->widen(encoding.dtype, (const uint16_t *)stored + job->offsets[index], row,
                                    job->columns);
    }
  }
}

tv_status tv_embedding_run(const tv_call *call, const tv_embedding *embedding) {
  const tv_tuples tuples = {call->inputs[0], call->inputs[1], 0, 1, tv_tensor_count(call->inputs[1])};
  TV_TRY(tv_tuples_locate(&tuples, call->team, call->scratch));
  lookup job = {embedding, call->scratch, tv_tensor_count(call->inputs[0]), call->inputs[0]->dims[1],
                call->outputs[0]->data};
  tv_parallel_range(call->team, tuples.count, job.columns, widen_rows, &job);
  return TV_OK;
}
