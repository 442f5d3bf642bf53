#include "cpu/kernels/embedding.h"

#include "base/checked.h"
#include "cpu/kernels/indices.h"
#include "cpu/micro/blocks.h"
#include "cpu/micro/micro.h"
#include "cpu/micro/narrow.h"
#include "ops/movement.h"

static int64_t row_bytes(tv_dtype dtype, int64_t columns) {
  return dtype == TV_INT8 ? tv_divide_up(columns, TV_ROW_BLOCK) * (int64_t)sizeof(tv_row_block)
                          : columns * (int64_t)tv_dtype_size(dtype);
}

static void pack_rows(const tv_tensor *source, const void *parameters, void *target) {
  const tv_micro *micro = tv_micro_get();
  const tv_dtype dtype = *(const tv_dtype *)parameters;
  const int64_t columns = source->dims[1];
  for (int64_t row = 0; row < source->dims[0]; row++) {
    const float *weights = (const float *)source->data + row * columns;
    void *stored = (char *)target + row * row_bytes(dtype, columns);
    if (dtype == TV_INT8) {
      micro->blocks->quantize_row(weights, stored, columns);
    } else {
      micro->narrow->narrow(dtype, weights, stored, columns);
    }
  }
}

tv_status tv_embedding_prepare(tv_prepare *prepare, tv_embedding *out_embedding) {
  const tv_constant *table = tv_value_constant(tv_node_input(prepare->node, 0));
  if (table == NULL || table->tensor.rank != 2 || table->tensor.dims[1] < TV_ROW_BLOCK ||
      tv_node_axis(prepare->node, 2) != 0) {
    return TV_OK;
  }
  const tv_weight_format format = tv_weight_format_for(prepare->options->weights, table);
  if (format.dtype == table->tensor.dtype) {
    return TV_OK;
  }
  const tv_dtype dtype = format.dtype == TV_INT4 ? TV_INT8 : format.dtype;
  const tv_packing packing = {
      pack_rows, &dtype, sizeof dtype, TV_FLOAT32,
      .bytes = (size_t)(table->tensor.dims[0] * row_bytes(dtype, table->tensor.dims[1]))};
  const void *rows = NULL;
  TV_TRY(tv_weights_pack(prepare->weights, tv_prepare_take(prepare, 0), &packing, &rows));
  *out_embedding = (tv_embedding){dtype, rows};
  return TV_OK;
}

void tv_embedding_resize(tv_resize *resize) {
  resize->outputs[0]->dtype = TV_FLOAT32;
  resize->scratch_bytes = (size_t)tv_tensor_count(resize->inputs[1]) * sizeof(int64_t);
  resize->algorithm = "narrow table";
}

typedef struct lookup {
  const tv_embedding *embedding;
  const int64_t *offsets;
  int64_t columns;
  float *output;
} lookup;

static void widen_rows(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const lookup *job = context;
  const tv_micro *micro = tv_micro_get();
  const tv_dtype dtype = job->embedding->dtype;
  for (int64_t index = begin; index < end; index++) {
    const void *row =
        job->embedding->rows + job->offsets[index] / job->columns * row_bytes(dtype, job->columns);
    if (dtype == TV_INT8) {
      micro->blocks->widen_row(row, job->output + index * job->columns, job->columns);
    } else {
      micro->narrow->widen(dtype, row, job->output + index * job->columns, job->columns);
    }
  }
}

tv_status tv_embedding_run(const tv_call *call, const tv_embedding *embedding) {
  const tv_tuples tuples = {call->inputs[0], call->inputs[1], 0, 1, tv_tensor_count(call->inputs[1])};
  TV_TRY(tv_tuples_locate(&tuples, call->scratch));
  lookup job = {embedding, call->scratch, call->inputs[0]->dims[1], call->outputs[0]->data};
  tv_parallel_range(call->team, tuples.count, job.columns, widen_rows, &job);
  return TV_OK;
}
