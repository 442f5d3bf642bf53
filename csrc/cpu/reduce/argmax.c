// ArgMax, ArgMin and Hardmax. A NaN beats every number, as in NumPy.
#include <string.h>

#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/slab.h"
#include "cpu/micro/reduce.h"

// A shorter row is searched faster element by element.
enum { LEAST_VECTOR_ROW = 12 };

typedef struct search_plan {
  tv_slab slab;
  bool smallest;
  bool last;
  tv_dtype dtype;  // To compare in.
} search_plan;

// An unsigned number that orders as the element does, or the reverse, with a NaN above all.
static inline uint64_t key_of(const search_plan *plan, const void *x, int64_t index) {
  const uint64_t sign = (uint64_t)1 << 63;
  const uint64_t reverse = plan->smallest ? UINT64_MAX : 0;
  if (plan->dtype == TV_INT64 || plan->dtype == TV_UINT64) {
    return ((const uint64_t *)x)[index] ^ (plan->dtype == TV_UINT64 ? 0 : sign) ^ reverse;
  }
  const double value = tv_real_load(x, plan->dtype, index) + 0.0;  // The sum turns -0 into 0.
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? UINT64_MAX : bits ^ (-(bits >> 63) | sign) ^ reverse;
}

static void search_columns(const search_plan *plan, const void *x, tv_columns columns, int64_t *out_places) {
  const int64_t length = columns.length;
  if (plan->dtype == TV_FLOAT32 && columns.stride == 1 && length >= LEAST_VECTOR_ROW) {
    const tv_micro_reduce *micro = tv_micro_get()->reduce;
    float best = 0;
    micro->rows(plan->smallest ? TV_REDUCE_MIN : TV_REDUCE_MAX, x, 1, length, 1, &best);
    *out_places = micro->find(x, length, best, plan->last);
    return;
  }
  if (plan->dtype == TV_FLOAT32 && columns.stride > 1) {
    tv_micro_get()->reduce->locate(x, length, columns.stride, columns.width, plan->smallest, plan->last,
                                   out_places);
    return;
  }
  for (int64_t column = 0; column < columns.width; column++) {
    uint64_t best = 0;
    int64_t chosen = plan->last ? length - 1 : 0;
    for (int64_t turn = 0; turn < length; turn++) {
      const int64_t place = plan->last ? length - 1 - turn : turn;
      const uint64_t key = key_of(plan, x, place * columns.stride + column);
      chosen ^= (chosen ^ place) & -(int64_t)(key > best);  // A mask: a branch could not be predicted.
      best = key > best ? key : best;
    }
    out_places[column] = chosen;
  }
}

// The best of each column in a strip's pieces so far.
typedef struct leaders {
  int64_t places[TV_SLAB_STRIP_WIDTH];
  uint64_t keys[TV_SLAB_STRIP_WIDTH];
} leaders;

static void search_piece(const search_plan *plan, const void *x, tv_columns columns, int64_t piece,
                         leaders *best) {
  int64_t places[TV_SLAB_STRIP_WIDTH];
  search_columns(plan, x, columns, places);
  for (int64_t column = 0; column < columns.width; column++) {
    const uint64_t key = key_of(plan, x, places[column] * columns.stride + column);
    if (piece == 0 || key > best->keys[column] || (plan->last && key == best->keys[column])) {
      best->keys[column] = key;
      best->places[column] = piece * tv_slab_piece_length(&plan->slab) + places[column];
    }
  }
}

static void search_strips(void *context, int64_t begin, int64_t end, int worker) {
  const tv_call *call = context;
  const search_plan *plan = call->plan;
  const tv_slab *slab = &plan->slab;
  const tv_tensor *y = call->outputs[0];
  const tv_staging stage = {plan->dtype, tv_call_worker_scratch(call, worker)};
  leaders best = {0};
  for (tv_slab_walk walk = tv_slab_begin(slab, begin, end, call->team); tv_slab_next(&walk);) {
    const tv_slab_block block = walk.block;
    const tv_staged x = tv_staging_read(stage, call->inputs[0], block.offset, block.whole);
    const tv_columns columns = {block.length, block.whole.width, x.stride};
    for (int64_t strip = 0; strip < block.strips; strip++) {
      const void *first = tv_real_address(x.data, plan->dtype, strip * block.length * x.stride);
      if (block.piece == 0 && block.is_last) {
        search_columns(plan, first, columns, best.places);
      } else {
        search_piece(plan, first, columns, block.piece, &best);
      }
      for (int64_t column = 0; block.is_last && column < columns.width; column++) {
        if (y->dtype == TV_INT64) {
          ((int64_t *)y->data)[block.reduced + strip * slab->inner + column] = best.places[column];
        } else {
          const int64_t row =
              strip * slab->length + best.places[column] - block.piece * tv_slab_piece_length(slab);
          tv_real_store(y->data, y->dtype, block.offset + row * slab->inner + column, 1);
        }
      }
    }
  }
}

static tv_status run_search(const tv_call *call) {
  const tv_slab *slab = &((const search_plan *)call->plan)->slab;
  if (call->outputs[0]->dtype != TV_INT64) {
    tv_fill_with(call->outputs[0], NULL, call->team);
  }
  tv_parallel_range(call->team, tv_slab_strip_count(slab), tv_slab_strip_size(slab), search_strips,
                    (void *)call);
  return TV_OK;
}

// Float32 holds every number of 16 bits or fewer, and has vector code.
static void choose_dtype(tv_resize *resize, search_plan *plan) {
  const tv_tensor *x = resize->inputs[0];
  plan->dtype = tv_dtype_bits(x->dtype) <= 16                   ? TV_FLOAT32
                : x->dtype == TV_INT32 || x->dtype == TV_UINT32 ? TV_INT64
                                                                : x->dtype;
  resize->worker_scratch_bytes = tv_staging_bytes(x, plan->dtype, tv_slab_block_size(&plan->slab));
}

static tv_status resize_arg(tv_resize *resize) {
  search_plan *plan = resize->plan;
  tv_tensor *x = resize->inputs[0];
  const uint32_t axes = 1U << tv_node_axis(resize->node, x->rank);
  plan->slab = tv_slab_around(x, axes);
  plan->smallest = tv_op_is(resize->node->op, NULL, "ArgMin");
  plan->last = tv_node_int(resize->node, "select_last_index") != 0;
  choose_dtype(resize, plan);
  tv_slab_order_reduced(&plan->slab, x, axes, resize->outputs[0]);
  resize->flops = (double)tv_tensor_count(x);
  return TV_OK;
}

static tv_status resize_hardmax(tv_resize *resize) {
  tv_tensor *x = resize->inputs[0];
  const int axis = tv_node_axis(resize->node, x->rank);
  ((search_plan *)resize->plan)->slab =
      tv_slab_around(x, (resize->node->op->since < 13 ? UINT32_MAX : 1U) << axis);
  choose_dtype(resize, resize->plan);
  return TV_OK;
}

#define SEARCH(name, function) \
  .op = (name), .plan_size = sizeof(search_plan), .resize = (function), .run = run_search
#define ARG(name) SEARCH(name, resize_arg), .strided_inputs = TV_ALL_INPUTS

static const tv_kernel kernels[] = {
    {ARG("ArgMax")},
    {ARG("ArgMin")},
    {SEARCH("Hardmax", resize_hardmax)},
};

TV_DEFINE_KERNELS(argmax, kernels);
