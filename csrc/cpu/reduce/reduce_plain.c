// The reductions that reduce.c leaves: in float64, or exactly in 64-bit integers, which wrap.
#include <math.h>

#include "cpu/micro/sum.h"
#include "cpu/reduce/reduce.h"

// From L2 on, integers too are reduced in float64.
typedef enum operation { SUM, MEAN, PRODUCT, MAX, MIN, L1, SQUARES, L2, LP, LOG_SUM, LOG_SUM_EXP } operation;

typedef struct plain_plan {
  tv_slab slab;
  operation kind;
  tv_dtype own;    // The node's.
  tv_dtype dtype;  // To compute in.
  double exponent;
} plain_plan;

// What a column has come to so far.
typedef struct tally {
  tv_sum sum;
  double real;  // The product, or the extreme.
  uint64_t integer;
} tally;

static double extreme(bool largest, double best, const double *x, int64_t length, int64_t stride) {
  for (int64_t i = 0; i < length; i++) {
    const double value = x[i * stride];
    best = isnan(value) || (largest ? value > best : value < best) ? value : best;
  }
  return best;
}

static double term(operation kind, double x, double parameter) {
  switch (kind) {
    case L1:
      return fabs(x);
    case SQUARES:
    case L2:
      return x * x;
    case LP:
      return pow(fabs(x), parameter);
    case LOG_SUM_EXP:
      return exp(x - parameter);
    default:
      return x;
  }
}

static void add_doubles(const plain_plan *plan, const double *x, int64_t length, int64_t stride,
                        tally *column) {
  const operation kind = plan->kind;
  tally own = *column;
  if (kind == MAX || kind == MIN || kind == LOG_SUM_EXP) {
    own.real = extreme(kind != MIN, own.real, x, length, stride);
  }
  if (kind == LOG_SUM_EXP && own.real > column->real && own.sum.rounded != 0) {
    own.sum = (tv_sum){tv_sum_value(own.sum) * exp(column->real - own.real), 0};
  }
  for (int64_t i = 0; kind == PRODUCT && i < length; i++) {
    own.real *= x[i * stride];
  }
  const double parameter = kind == LOG_SUM_EXP ? own.real : plan->exponent;
  for (int64_t i = 0; kind != PRODUCT && kind != MAX && kind != MIN && isfinite(parameter) && i < length;
       i++) {
    tv_sum_add(&own.sum, term(kind, x[i * stride], parameter));
  }
  *column = own;
}

static double finish_doubles(const plain_plan *plan, const tally *column) {
  const double total = tv_sum_value(column->sum);
  switch (plan->kind) {
    case PRODUCT:
    case MAX:
    case MIN:
      return column->real;
    case MEAN:
      return total / (double)plan->slab.length;
    case L2:
      return sqrt(total);
    case LP:
      return pow(total, 1 / plan->exponent);
    case LOG_SUM:
      return log(total);
    case LOG_SUM_EXP:
      return isfinite(column->real) ? log(total) + column->real : column->real;
    default:
      return total;
  }
}

static uint64_t add_integers(const plain_plan *plan, const uint64_t *x, int64_t length, int64_t stride,
                             uint64_t total) {
  const operation kind = plan->kind;
  const bool is_signed = plan->dtype == TV_INT64;
  if (kind == MAX || kind == MIN) {
    // Flipping the sign bit, and for a minimum all bits, makes every case the largest of unsigned numbers.
    const uint64_t flip = (is_signed ? (uint64_t)1 << 63 : 0) ^ (kind == MAX ? 0 : UINT64_MAX);
    uint64_t best = total ^ flip;
    for (int64_t i = 0; i < length; i++) {
      const uint64_t key = x[i * stride] ^ flip;
      best = key > best ? key : best;
    }
    return best ^ flip;
  }
  for (int64_t i = 0; i < length; i++) {
    const uint64_t value = x[i * stride];
    const bool negates = kind == L1 && is_signed && (int64_t)value < 0;
    total = kind == PRODUCT ? total * value
                            : total + (kind == SQUARES ? value * value
                                       : negates       ? -value
                                                       : value);
  }
  return total;
}

// The mean of nothing is 0.
static uint64_t finish_integers(const plain_plan *plan, uint64_t total) {
  const int64_t length = plan->slab.length;
  if (plan->kind != MEAN || length == 0) {
    return total;
  }
  return plan->dtype == TV_INT64 ? (uint64_t)((int64_t)total / length) : total / (uint64_t)length;
}

static tally empty_tally(const plain_plan *plan) {
  const bool is_signed = tv_dtype_is_signed(plan->own);
  const uint64_t highest = UINT64_MAX >> (64 - tv_dtype_bits(plan->own) + is_signed);
  switch (plan->kind) {
    case PRODUCT:
      return (tally){.real = 1, .integer = 1};
    case MAX:
    case LOG_SUM_EXP:
      return (tally){.real = -INFINITY, .integer = is_signed ? ~highest : 0};
    case MIN:
      return (tally){.real = INFINITY, .integer = highest};
    default:
      return (tally){0};
  }
}

// A worker's buffer for results follows it.
static size_t input_buffer_bytes(const plain_plan *plan, const tv_tensor *x) {
  return tv_staging_bytes(x, plan->dtype, tv_slab_block_size(&plan->slab));
}

static void reduce_strips(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const plain_plan *plan = call->plan;
  const tv_staging operands = {plan->dtype, tv_call_worker_scratch(call, worker)};
  const tv_staging results = {plan->dtype,
                              (char *)operands.buffer + input_buffer_bytes(plan, call->inputs[0])};
  const tally empty = empty_tally(plan);
  tally tallies[TV_SLAB_STRIP_WIDTH];
  for (tv_slab_walk walk = tv_slab_begin(&plan->slab, begin, end, call->team); tv_slab_next(&walk);) {
    const tv_slab_block block = walk.block;
    const tv_columns run = tv_dense_run(block.strips * block.whole.width);
    const tv_staged x = tv_staging_read(operands, call->inputs[0], block.offset, block.whole);
    void *y = tv_staging_room(results, call->outputs[0], block.reduced, run).data;
    for (int64_t strip = 0, to = 0; strip < block.strips; strip++) {
      for (int64_t column = 0; column < block.whole.width; column++, to++) {
        const int64_t from = block.length > 0 ? strip * block.length * x.stride + column : 0;
        tally *own = &tallies[column];
        *own = block.piece > 0 ? *own : empty;
        if (plan->dtype == TV_FLOAT64) {
          add_doubles(plan, (const double *)x.data + from, block.length, x.stride, own);
          ((double *)y)[to] = finish_doubles(plan, own);
        } else {
          own->integer =
              add_integers(plan, (const uint64_t *)x.data + from, block.length, x.stride, own->integer);
          ((uint64_t *)y)[to] = finish_integers(plan, own->integer);
        }
      }
    }
    if (block.is_last) {
      tv_staging_write(results, call->outputs[0], block.reduced, run);
    }
  }
}

static tv_status resize_plain(tv_resize *resize) {
  plain_plan *plan = resize->plan;
  const tv_dtype own = resize->inputs[0]->dtype;
  const operation kind = *(const operation *)resize->state;
  const bool is_real = tv_dtype_is_float(own) || kind >= L2;
  *plan = (plain_plan){.slab = tv_reduce_lay_out(resize),
                       .kind = kind,
                       .own = own,
                       .dtype = is_real            ? TV_FLOAT64
                                : own == TV_UINT64 ? TV_UINT64
                                                   : TV_INT64,
                       .exponent = (double)tv_node_int(resize->node, "p")};
  const int64_t results =
      tv_slab_block_size(&plan->slab) / tv_clamp(plan->slab.length, 1, tv_slab_piece_length(&plan->slab));
  resize->worker_scratch_bytes = input_buffer_bytes(plan, resize->inputs[0]) +
                                 tv_staging_bytes(resize->outputs[0], plan->dtype, results);
  return TV_OK;
}

static tv_status run_plain(const tv_call *call) {
  const tv_slab *slab = &((const plain_plan *)call->plan)->slab;
  tv_parallel_range(call->team, tv_slab_strip_count(slab), 2 * tv_slab_strip_size(slab), reduce_strips,
                    (void *)call);
  return TV_OK;
}

static bool is_plain(const tv_node *node) {
  return !tv_reduce_is_tuned(node);
}

// clang-format off
#define PLAIN(op_name, kind)                                                                                \
  {.op = (op_name), .supports = is_plain, .strided_inputs = TV_ALL_INPUTS, .data = &(const operation){kind}, \
   .state_size = sizeof(operation), .plan_size = sizeof(plain_plan), .resize = resize_plain, .run = run_plain}
// clang-format on

static const tv_kernel kernels[] = {
    PLAIN("ReduceSum", SUM),           PLAIN("ReduceMean", MEAN),
    PLAIN("ReduceProd", PRODUCT),      PLAIN("ReduceMax", MAX),
    PLAIN("ReduceMin", MIN),           PLAIN("ReduceL1", L1),
    PLAIN("ReduceSumSquare", SQUARES), PLAIN("ReduceL2", L2),
    PLAIN("ReduceLogSum", LOG_SUM),    PLAIN("ReduceLogSumExp", LOG_SUM_EXP),
    PLAIN("GlobalAveragePool", MEAN),  PLAIN("GlobalMaxPool", MAX),
    PLAIN("GlobalLpPool", LP),
};

TV_DEFINE_KERNELS(reduce_plain, kernels);
