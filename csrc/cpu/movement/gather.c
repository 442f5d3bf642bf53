// Gather, GatherND and GatherElements. A piece of the indices becomes checked offsets; the rest is copying.
#include "base/checked.h"
#include "cpu/common/indices.h"
#include "cpu/common/movement.h"
#include "cpu/movement/embedding.h"
#include "ops/ml.h"

// The output is rows of `picks` blocks. Each row reads its own part of the data.
typedef struct block_gather {
  const char *data;
  char *output;
  int64_t rows;
  int64_t picks;
  int64_t row_stride;  // Of the data, in elements.
  bool rows_share_tuples;
  // The piece of the tuples in hand.
  int64_t position;
  int64_t count;
  const int64_t *offsets;
  int64_t element_size;
  int64_t block_bytes;
  tv_team *team;
} block_gather;

static inline void pick_sized(char *target, const char *source, const int64_t *offsets, int64_t count,
                              int64_t element_size, int64_t block_bytes) {
#pragma GCC unroll 4
  for (int64_t index = 0; index < count; index++) {
    tv_move_block(target + index * block_bytes, source + offsets[index] * element_size, (size_t)block_bytes);
  }
}

static void pick(const block_gather *job, char *target, const char *source, const int64_t *offsets,
                 int64_t count) {
  if (job->block_bytes == sizeof(float) && job->element_size == sizeof(float)) {
    pick_sized(target, source, offsets, count, sizeof(float), sizeof(float));
  } else if (job->block_bytes > TV_PACE_COST) {
    tv_pace pace = {.team = job->team};
    for (int64_t index = 0; index < count; index++) {
      tv_paced_copy(&pace, target + index * job->block_bytes, source + offsets[index] * job->element_size,
                    (size_t)job->block_bytes);
    }
  } else {
    pick_sized(target, source, offsets, count, job->element_size, job->block_bytes);
  }
}

// The blocks are those of the piece: in each row, if the rows share their tuples.
static void gather_blocks(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const block_gather job = *(const block_gather *)context;
  const int64_t row_bytes = job.row_stride * job.element_size;
  const int64_t run = job.rows_share_tuples ? job.count : job.picks;
  const int64_t start = job.rows_share_tuples ? begin : job.position + begin;
  int64_t row = start / run;
  int64_t first = start % run;
  for (int64_t block = begin; block < end; row++, first = 0) {
    const int64_t count = tv_min(run - first, end - block);
    const int64_t column = job.rows_share_tuples ? job.position + first : first;
    pick(&job, job.output + (row * job.picks + column) * job.block_bytes, job.data + row * row_bytes,
         job.offsets + (job.rows_share_tuples ? first : block), count);
    block += count;
  }
}

static void gather_piece(void *context, int64_t position, int64_t count, const int64_t *offsets) {
  block_gather *job = context;
  job->position = position;
  job->count = count;
  job->offsets = offsets;
  tv_parallel_range(job->team, job->rows_share_tuples ? job->rows * count : count,
                    job->block_bytes / job->element_size + 1, gather_blocks, job);
}

static tv_status gather_tuples(const tv_call *call, const tv_tuples *tuples, bool rows_share_tuples) {
  const tv_tensor *data = tuples->data;
  const int64_t rows = tv_dims_product(data->dims, 0, tuples->first_axis);
  const int64_t picks = rows_share_tuples ? tuples->count : tuples->count / rows;
  const int64_t block = tv_dims_product(data->dims, tuples->first_axis + tuples->depth, data->rank);
  const int64_t element_size = (int64_t)tv_dtype_size(data->dtype);
  block_gather job = {
      .data = data->data,
      .output = call->outputs[0]->data,
      .rows = rows,
      .picks = picks,
      .row_stride = tv_dims_product(data->dims, tuples->first_axis, data->rank),
      .rows_share_tuples = rows_share_tuples,
      .element_size = element_size,
      .block_bytes = block * element_size,
      .team = call->team,
  };
  return tv_tuples_visit(tuples, call->team, call->scratch, gather_piece, &job);
}

// One constant index in range selects a slice, and that is a view.
static bool view_slice(tv_resize *resize, int axis) {
  const tv_constant *constant = tv_value_constant(tv_node_input(resize->node, 1));
  if (!constant || !constant->tensor.data || tv_tensor_count(&constant->tensor) != 1) {
    return false;
  }
  const tv_tensor *data = resize->inputs[0];
  tv_tensor *output = resize->outputs[0];
  const int64_t size = data->dims[axis];
  const int64_t index = tv_tensor_get_int(&constant->tensor, 0);
  if (index < -size || index >= size || tv_tensor_count(output) == 0) {
    return false;
  }
  for (int other = 0; other < data->rank; other++) {
    if (other != axis) {
      output->strides[other < axis ? other : other + output->rank - data->rank] = data->strides[other];
    }
  }
  tv_resize_view(resize, 0, 0, (index + size) % size * data->strides[axis]);
  return true;
}

static tv_status prepare_gather(tv_prepare *prepare) {
  return tv_embedding_prepare(prepare, prepare->state);
}

static tv_status resize_gather(tv_resize *resize) {
  if (((const tv_embedding *)resize->state)->rows != NULL) {
    tv_embedding_resize(resize);
    return TV_OK;
  }
  const int axis = tv_node_axis(resize->node, resize->inputs[0]->rank);
  *(int *)resize->plan = axis;
  if (!view_slice(resize, axis)) {
    tv_resize_ask_row_major(resize, 0);
    resize->scratch_bytes = tv_tuples_scratch_bytes(tv_tensor_count(resize->inputs[1]));
  }
  return TV_OK;
}

static tv_status run_on_axis(const tv_call *call) {
  const tv_tensor *indices = call->inputs[1];
  const tv_tuples tuples = {call->inputs[0], indices, *(const int *)call->plan, 1, tv_tensor_count(indices)};
  return gather_tuples(call, &tuples, true);
}

static tv_status run_gather(const tv_call *call) {
  const tv_embedding *embedding = call->state;
  return embedding->rows != NULL ? tv_embedding_run(call, embedding) : run_on_axis(call);
}

// ArrayFeatureExtractor is a Gather on the last axis, with flattened indices.
static tv_status resize_extractor(tv_resize *resize) {
  *(int *)resize->plan = resize->inputs[0]->rank - 1;
  resize->scratch_bytes = tv_tuples_scratch_bytes(tv_tensor_count(resize->inputs[1]));
  return TV_OK;
}

static tv_status resize_gather_nd(tv_resize *resize) {
  const tv_tuples tuples = tv_tuples_of_last_axis(resize->inputs[0], resize->inputs[1], 0);
  resize->scratch_bytes = tv_tuples_scratch_bytes(tuples.count);
  return TV_OK;
}

static tv_status run_gather_nd(const tv_call *call) {
  const int batch_rank = (int)tv_node_int(call->node, "batch_dims");
  const tv_tuples tuples = tv_tuples_of_last_axis(call->inputs[0], call->inputs[1], batch_rank);
  return gather_tuples(call, &tuples, false);
}

static void gather_elements(void *context, int64_t position, int64_t count, const int64_t *offsets) {
  const block_gather *job = context;
  pick(job, job->output + position * job->element_size, job->data, offsets, count);
}

static tv_status run_gather_elements(const tv_call *call) {
  const tv_tensor *data = call->inputs[0];
  const int64_t size = (int64_t)tv_dtype_size(data->dtype);
  block_gather job = {
      .data = data->data, .output = call->outputs[0]->data, .element_size = size, .block_bytes = size};
  return tv_elements_locate(data, call->inputs[1], tv_node_axis(call->node, data->rank), call->team,
                            gather_elements, &job);
}

static const tv_kernel kernels[] = {
    {.op = "Gather",
     .strided_inputs = 1,
     .plan_size = sizeof(int),
     .state_size = sizeof(tv_embedding),
     .prepare = prepare_gather,
     .resize = resize_gather,
     .run = run_gather},
    {.op = "ArrayFeatureExtractor",
     .domain = TV_ML_DOMAIN,
     .plan_size = sizeof(int),
     .resize = resize_extractor,
     .run = run_on_axis},
    {.op = "GatherND", .resize = resize_gather_nd, .run = run_gather_nd},
    {.op = "GatherElements", .strided_inputs = 1, .run = run_gather_elements},
};

TV_DEFINE_KERNELS(gather, kernels);
