// LayerNormalization and RMSNormalization.
//
// A long row is taken in pieces: first their moments, which are merged in float64, and then their results.
#include <math.h>

#include "cpu/common/family.h"
#include "cpu/common/real.h"
#include "cpu/common/slab.h"
#include "cpu/micro/sum.h"
#include "ops/movement.h"
#include "tensor/walk.h"

enum { SCALE_INPUT = 1, BIAS_INPUT = 2 };
enum { MEAN_OUTPUT = 1, INVERSE_OUTPUT = 2 };

// What a row costs apart from its elements, in simple operations.
enum { ROW_COST = 48 };

// A worker's buffers.
enum { FOR_DATA, FOR_SCALE, FOR_BIAS, FOR_MEANS, FOR_INVERSES, BUFFER_COUNT };

typedef struct norm_plan {
  tv_slab rows;
  tv_dtype dtype;  // To compute in.
  bool centered;
  float epsilon;
  // Whether scale and bias are one row each. Otherwise `walk` broadcasts them to each row in turn.
  bool by_rows;
  tv_walk walk;
  size_t buffers[BUFFER_COUNT];
} norm_plan;

static bool is_one_row(const tv_tensor *operand, const tv_tensor *x, int axis) {
  const int own_axis = operand->rank - (x->rank - axis);
  return tv_tensor_count(operand) == tv_dims_product(x->dims, axis, x->rank) &&
         tv_dims_product(operand->dims, 0, own_axis) == 1;
}

static void place_buffers(tv_resize *resize, norm_plan *plan, const tv_tensor *bias) {
  const int64_t piece = tv_min(plan->rows.length, TV_SLAB_ROW_PIECE);
  const int64_t rows = tv_slab_block_size(&plan->rows) / tv_max(piece, 1);
  const tv_tensor *y = resize->outputs[0];
  const tv_tensor broadcast = {.dtype = TV_UNDEFINED};  // Always needs a buffer.
  const size_t bytes[BUFFER_COUNT] = {
      tv_staging_bytes(y->dtype != plan->dtype ? y : resize->inputs[0], plan->dtype, rows * piece),
      tv_staging_bytes(plan->by_rows ? resize->inputs[SCALE_INPUT] : &broadcast, plan->dtype, piece),
      tv_staging_bytes(plan->by_rows ? bias : &broadcast, plan->dtype, piece),
      tv_staging_bytes(resize->output_count > MEAN_OUTPUT ? resize->outputs[MEAN_OUTPUT] : NULL, plan->dtype,
                       rows),
      tv_staging_bytes(resize->output_count > INVERSE_OUTPUT ? resize->outputs[INVERSE_OUTPUT] : NULL,
                       plan->dtype, rows)};
  for (int buffer = 0; buffer < BUFFER_COUNT; buffer++) {
    plan->buffers[buffer] = resize->worker_scratch_bytes;
    resize->worker_scratch_bytes += bytes[buffer];
  }
}

static tv_status resize_norm(tv_resize *resize) {
  norm_plan *plan = resize->plan;
  const tv_tensor *x = resize->inputs[0];
  const tv_tensor *scale = resize->inputs[SCALE_INPUT];
  const tv_tensor *bias = resize->input_count > BIAS_INPUT ? resize->inputs[BIAS_INPUT] : NULL;
  const int axis = tv_node_axis(resize->node, x->rank);
  *plan = (norm_plan){.rows = {.outer = tv_dims_product(x->dims, 0, axis),
                               .length = tv_dims_product(x->dims, axis, x->rank),
                               .inner = 1},
                      .dtype = tv_real_dtype(x->dtype),
                      .centered = tv_op_is(resize->node->op, NULL, "LayerNormalization"),
                      .epsilon = tv_node_float(resize->node, "epsilon"),
                      .by_rows = is_one_row(scale, x, axis) && (bias == NULL || is_one_row(bias, x, axis))};
  tv_walk_init(&plan->walk, (const tv_tensor *[]){x, scale, bias}, bias != NULL ? 3 : 2);
  place_buffers(resize, plan, bias);
  tv_resize_may_overwrite(resize, 0, 0);
  return TV_OK;
}

typedef struct norm_work {
  const tv_call *call;
  const norm_plan *plan;
  tv_staging stages[BUFFER_COUNT];
  int64_t gathered;  // Elements of the scale and the bias.
} norm_work;

static void gather_parameters(void *context, int64_t count, void *const *data, const int64_t *strides) {
  norm_work *work = context;
  const tv_dtype dtype = work->plan->dtype;
  for (int input = SCALE_INPUT; input < work->plan->walk.operand_count; input++) {
    tv_dtype_convert(count, work->call->inputs[input]->dtype, data[input], strides[input], dtype,
                     tv_real_address(work->stages[input].buffer, dtype, work->gathered), 1);
  }
  work->gathered += count;
}

// Finds the scale and the bias for `norm->length` elements of the input, from `offset` on.
static void find_parameters(norm_work *work, int64_t offset, tv_layer_norm *norm) {
  const tv_tensor *scale = work->call->inputs[SCALE_INPUT];
  const tv_tensor *bias = tv_call_input(work->call, BIAS_INPUT);
  if (work->plan->by_rows) {
    const int64_t first = offset % tv_max(work->plan->rows.length, 1);
    const tv_columns run = tv_dense_run(norm->length);
    norm->scale = tv_staging_read(work->stages[FOR_SCALE], scale, first, run).data;
    norm->bias = bias != NULL ? tv_staging_read(work->stages[FOR_BIAS], bias, first, run).data : NULL;
  } else if (norm->length > 0) {
    work->gathered = 0;
    tv_walk_range(&work->plan->walk,
                  (void *[]){work->call->inputs[0]->data, scale->data, bias != NULL ? bias->data : NULL},
                  offset, offset + norm->length, gather_parameters, work);
    norm->scale = work->stages[FOR_SCALE].buffer;
    norm->bias = bias != NULL ? work->stages[FOR_BIAS].buffer : NULL;
  }
}

// `norm` has its statistics set.
static void normalize_block(norm_work *work, const tv_slab_block *block, tv_layer_norm norm) {
  const tv_staging stage = work->stages[FOR_DATA];
  norm.rows = block->strips;
  norm.length = block->length;
  norm.centered = work->plan->centered;
  norm.epsilon = work->plan->epsilon;
  norm.x = tv_staging_read(stage, work->call->inputs[0], block->offset, block->whole).data;
  norm.y = tv_staging_room(stage, work->call->outputs[0], block->offset, block->whole).data;
  find_parameters(work, block->offset, &norm);
  tv_normalize_functions(stage.dtype)->layer_norm(&norm);
  tv_staging_write(stage, work->call->outputs[0], block->offset, block->whole);
}

static void normalize_short_rows(norm_work *work, const tv_slab_block *block) {
  const tv_tensor *means = tv_call_output(work->call, MEAN_OUTPUT);
  const tv_tensor *inverses = tv_call_output(work->call, INVERSE_OUTPUT);
  const tv_columns run = tv_dense_run(block->strips);
  tv_layer_norm norm = {0};
  norm.means =
      means != NULL ? tv_staging_room(work->stages[FOR_MEANS], means, block->reduced, run).data : NULL;
  norm.inverse_deviations =
      inverses != NULL ? tv_staging_room(work->stages[FOR_INVERSES], inverses, block->reduced, run).data
                       : NULL;
  normalize_block(work, block, norm);
  if (means != NULL) {
    tv_staging_write(work->stages[FOR_MEANS], means, block->reduced, run);
  }
  if (inverses != NULL) {
    tv_staging_write(work->stages[FOR_INVERSES], inverses, block->reduced, run);
  }
}

static void normalize_long_row(norm_work *work, int64_t row) {
  const norm_plan *plan = work->plan;
  tv_team *team = work->call->team;
  tv_moments moments = {0};
  for (tv_slab_walk walk = tv_slab_begin(&plan->rows, row, row + 1, team); tv_slab_next(&walk);) {
    const tv_slab_block *block = &walk.block;
    const void *x =
        tv_staging_read(work->stages[FOR_DATA], work->call->inputs[0], block->offset, block->whole).data;
    double mean = 0;
    double squares = 0;
    if (plan->centered) {
      tv_normalize_functions(plan->dtype)->moments(x, block->whole, &mean, &squares);
    } else {
      tv_real_magnitudes(plan->dtype, x, block->whole, true, &squares);
    }
    tv_moments_add(&moments, (double)block->length, mean, squares);
  }
  const double statistics[] = {[MEAN_OUTPUT] = tv_moments_mean(&moments),
                               [INVERSE_OUTPUT] = 1 / sqrt(tv_moments_variance(&moments) + plan->epsilon)};
  tv_strip_reals given;
  for (int output = MEAN_OUTPUT; output <= INVERSE_OUTPUT; output++) {
    const tv_tensor *wanted = tv_call_output(work->call, output);
    tv_real_store(&given, plan->dtype, output, statistics[output]);
    if (wanted != NULL) {
      tv_real_store(wanted->data, wanted->dtype, row, statistics[output]);
    }
  }
  const tv_layer_norm norm = {.means = tv_real_address(&given, plan->dtype, MEAN_OUTPUT),
                              .inverse_deviations = tv_real_address(&given, plan->dtype, INVERSE_OUTPUT),
                              .measured = true};
  for (tv_slab_walk walk = tv_slab_begin(&plan->rows, row, row + 1, team); tv_slab_next(&walk);) {
    normalize_block(work, &walk.block, norm);
  }
}

static void normalize_rows(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const norm_plan *plan = call->plan;
  norm_work work = {.call = call, .plan = plan};
  for (int buffer = 0; buffer < BUFFER_COUNT; buffer++) {
    work.stages[buffer] =
        (tv_staging){plan->dtype, (char *)tv_call_worker_scratch(call, worker) + plan->buffers[buffer]};
  }
  const bool is_long = tv_slab_piece_count(&plan->rows) > 1;
  const int64_t step = is_long || !plan->by_rows ? 1 : end - begin;
  for (int64_t row = begin; row < end; row += step) {
    if (is_long) {
      normalize_long_row(&work, row);
      continue;
    }
    for (tv_slab_walk walk = tv_slab_begin(&plan->rows, row, row + step, call->team); tv_slab_next(&walk);) {
      normalize_short_rows(&work, &walk.block);
    }
  }
}

static tv_status run_norm(const tv_call *call) {
  const tv_slab *rows = &((const norm_plan *)call->plan)->rows;
  tv_parallel_range(call->team, rows->outer, rows->length + ROW_COST, normalize_rows, (void *)call);
  return TV_OK;
}

#define NORM(name) {.op = (name), .plan_size = sizeof(norm_plan), .resize = resize_norm, .run = run_norm}

static const tv_kernel kernels[] = {NORM("LayerNormalization"), NORM("RMSNormalization")};

TV_DEFINE_KERNELS(layer_norm, kernels);
