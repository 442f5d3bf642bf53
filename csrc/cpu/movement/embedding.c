#include "cpu/movement/embedding.h"

#include "cpu/common/indices.h"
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
  resize->scratch_bytes = tv_tuples_scratch_bytes(tv_tensor_count(resize->inputs[1]));
  resize->algorithm = "narrow table";
}

typedef struct lookup {
  const tv_embedding *embedding;
  const int64_t *offsets;
  int64_t count;  // of the table's elements
  int64_t columns;
  float *output;
  tv_team *team;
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

static void look_up_piece(void *context, int64_t position, int64_t count, const int64_t *offsets) {
  lookup job = *(const lookup *)context;
  job.offsets = offsets;
  job.output += position * job.columns;
  tv_parallel_range(job.team, count, job.columns, widen_rows, &job);
}

tv_status tv_embedding_run(const tv_call *call, const tv_embedding *embedding) {
  const tv_tuples tuples = {call->inputs[0], call->inputs[1], 0, 1, tv_tensor_count(call->inputs[1])};
  lookup job = {
      embedding, NULL, tv_tensor_count(call->inputs[0]), call->inputs[0]->dims[1], call->outputs[0]->data,
      call->team};
  return tv_tuples_visit(&tuples, call->team, call->scratch, look_up_piece, &job);
}
