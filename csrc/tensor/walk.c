#include "tensor/walk.h"

#include "base/checked.h"

// The stride of an operand along an axis of the first, to which it is broadcast.
static int64_t broadcast_stride(const tv_tensor *operand, const tv_tensor *first, int axis) {
  int own = axis - (first->rank - operand->rank);
  return own >= 0 && operand->dims[own] != 1 ? operand->strides[own] : 0;
}

static bool continues_last_axis(const tv_walk *walk, const int64_t *strides, int64_t size) {
  for (int i = 0; i < walk->operand_count; i++) {
    if (walk->strides[i][walk->rank - 1] != strides[i] * size) {
      return false;
    }
  }
  return true;
}

static void add_axis(tv_walk *walk, const int64_t *strides, int64_t size) {
  if (walk->rank > 0 && continues_last_axis(walk, strides, size)) {
    walk->dims[walk->rank - 1] *= size;
  } else {
    walk->dims[walk->rank++] = size;
  }
  for (int i = 0; i < walk->operand_count; i++) {
    walk->strides[i][walk->rank - 1] = strides[i];
  }
}

void tv_walk_init(tv_walk *walk, const tv_tensor *const *operands, int operand_count) {
  const tv_tensor *first = operands[0];
  walk->operand_count = operand_count;
  walk->rank = 0;
  walk->count = tv_tensor_count(first);
  int64_t strides[TV_WALK_MAX_OPERANDS];
  for (int i = 0; i < operand_count; i++) {
    walk->element_size[i] = (int64_t)tv_dtype_size(operands[i]->dtype);
    strides[i] = 1;
  }
  if (walk->count <= 1) {
    add_axis(walk, strides, walk->count);
    return;
  }
  tv_order order = tv_tensor_order(first);
  for (int place = 0; place < first->rank; place++) {
    int axis = order.axes[place];
    if (first->dims[axis] != 1) {
      for (int i = 0; i < operand_count; i++) {
        strides[i] = broadcast_stride(operands[i], first, axis);
      }
      add_axis(walk, strides, first->dims[axis]);
    }
  }
}

static void point_at(const tv_walk *walk, void *const *data, const int64_t *index, tv_walk_block *block) {
  for (int i = 0; i < walk->operand_count; i++) {
    int64_t offset = 0;
    for (int axis = 0; axis < walk->rank; axis++) {
      offset += index[axis] * walk->strides[i][axis];
    }
    block->data[i] = (char *)data[i] + offset * walk->element_size[i];
  }
}

void tv_walk_range_blocks(const tv_walk *walk, void *const *data, int64_t begin, int64_t end,
                          tv_walk_visit visit, void *context) {
  if (begin >= end) {
    return;
  }
  int last = walk->rank - 1;
  tv_walk_block block;
  for (int i = 0; i < walk->operand_count; i++) {
    block.strides[i] = walk->strides[i][last];
    block.row_strides[i] = last > 0 ? walk->strides[i][last - 1] : 0;
  }
  int64_t index[TV_MAX_RANK] = {0};
  int64_t rest = begin;
  for (int axis = last; axis >= 0 && rest > 0; axis--) {
    index[axis] = rest % walk->dims[axis];
    rest /= walk->dims[axis];
  }
  for (int64_t left = end - begin; left > 0; left -= block.rows * block.count) {
    block.count = tv_min(walk->dims[last] - index[last], left);
    bool whole_rows = last > 0 && block.count == walk->dims[last];
    block.rows = whole_rows ? tv_min(walk->dims[last - 1] - index[last - 1], left / block.count) : 1;
    point_at(walk, data, index, &block);
    visit(context, &block);

    index[last] = 0;
    int64_t step = block.rows;
    for (int axis = last - 1; axis >= 0 && (index[axis] += step) == walk->dims[axis]; axis--) {
      index[axis] = 0;
      step = 1;
    }
  }
}

typedef struct block_job {
  const tv_walk *walk;
  void *const *data;
  tv_walk_visit visit;
  void *context;
} block_job;

static void walk_piece(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const block_job *job = context;
  tv_walk_range_blocks(job->walk, job->data, begin, end, job->visit, job->context);
}

void tv_walk_run_blocks(const tv_walk *walk, void *const *data, tv_team *team, int64_t cost,
                        tv_walk_visit visit, void *context) {
  tv_parallel_range(team, walk->count, cost, walk_piece, &(block_job){walk, data, visit, context});
}

typedef struct row_job {
  const tv_walk *walk;
  tv_walk_row row;
  void *context;
} row_job;

static void visit_rows(void *context, const tv_walk_block *block) {
  const row_job *job = context;
  void *data[TV_WALK_MAX_OPERANDS];
  for (int64_t row = 0; row < block->rows; row++) {
    for (int i = 0; i < job->walk->operand_count; i++) {
      data[i] = (char *)block->data[i] + row * block->row_strides[i] * job->walk->element_size[i];
    }
    job->row(job->context, block->count, data, block->strides);
  }
}

void tv_walk_range(const tv_walk *walk, void *const *data, int64_t begin, int64_t end, tv_walk_row row,
                   void *context) {
  tv_walk_range_blocks(walk, data, begin, end, visit_rows, &(row_job){walk, row, context});
}

void tv_walk_run(const tv_walk *walk, void *const *data, tv_team *team, int64_t cost, tv_walk_row row,
                 void *context) {
  tv_walk_run_blocks(walk, data, team, cost, visit_rows, &(row_job){walk, row, context});
}
