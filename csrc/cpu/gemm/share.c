// Shares a product, or a stack of them, among threads.
#include "cpu/gemm/block.h"
#include "cpu/gemm/rounded.h"

enum {
  TASKS_PER_THREAD = 4,       // so that a thread that is held up can be helped
  MIN_TASK_CYCLES = 1 << 13,  // a few microseconds, against the cost of handing out a task
  // Threads that help each other at the end of a large product need tasks of some milliseconds.
  MAX_TASK_CYCLES = 1 << 26,
  PRODUCT_COST = 32,  // of setting up one product of a stack, in a pace's simple operations
};

typedef struct task_costs {
  double fastest_rate;  // the sizes of tasks were fitted at this one, and a faster kernel waits for memory
  double weights_per_cycle;  // arrive from the caches or from memory
  double spare_task_cycles;  // more tasks than threads are made only of this size
} task_costs;

static const task_costs FLOAT_COSTS = {16, 2, 1 << 17};
static const task_costs INT8_COSTS = {128, 16, MIN_TASK_CYCLES};

// A place in the order of work: panel by panel, and row by row within a panel.
typedef struct share_border {
  tv_span panel;
  int64_t row;
} share_border;

static share_border find_border(const tv_gemm *gemm, double fraction) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const double column = fraction * (double)tv_gemm_padded_width(kernel, gemm->columns);
  const tv_span panel =
      tv_gemm_panel_around(kernel, gemm->columns, tv_min((int64_t)column, gemm->columns - 1));
  const double within =
      (column - (double)panel.first) / (double)tv_gemm_padded_width(kernel, tv_span_length(panel));
  const int64_t tiles = tv_divide_up(gemm->rows, kernel->tile_rows);
  return (share_border){panel,
                        tv_min((int64_t)(within * (double)tiles + 0.5) * kernel->tile_rows, gemm->rows)};
}

// Every share reads the whole of the operand that is not cut, so cut the larger one. Where B has to be
// packed, that takes enough rows to repay the packing.
static bool is_cut_by_rows(const tv_gemm *gemm, int64_t shares) {
  if (shares == 1 || gemm->split_k > 1 || gemm->groups > 1) {
    return true;
  }
  if (gemm->kernel->round_a != NULL && tv_gemm_keeps_rows(gemm->rows, (int)shares)) {
    return true;
  }
  if (gemm->quantization != NULL && !tv_gemm_packs_b(gemm)) {
    const double depth = (double)gemm->depth;
    const double columns = (double)gemm->columns;
    return gemm->rows >= shares * TV_GEMM_LEAST_QUANTIZED_ROWS &&
           (double)gemm->rows * (depth + columns) > depth * columns;
  }
  return tv_gemm_packs_b(gemm) ? gemm->rows > gemm->columns && gemm->rows >= shares * TV_GEMM_BLOCK_ROWS
                               : gemm->rows >= gemm->columns;
}

void tv_gemm_run_share(const tv_gemm *gemm, int64_t shares, int64_t share) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const tv_span all_rows = {0, gemm->rows};
  if (gemm->rows <= tv_max(kernel->tile_rows, kernel->streamed_rows) && gemm->split_k <= 1 &&
      gemm->groups <= 1) {
    const bool streams =
        kernel->multiply_row != NULL && gemm->columns >= shares * TV_GEMM_STREAMS * kernel->panel_width;
    tv_gemm_run_part(
        gemm, all_rows,
        tv_span_part(gemm->columns, streams ? kernel->panel_width : kernel->lanes, shares, share));
    return;
  }
  if (is_cut_by_rows(gemm, shares)) {
    const int64_t unit = gemm->quantization != NULL ? tv_gemm_row_unit(kernel)
                         : kernel->round_a != NULL  ? kernel->tile_rows
                                                    : 1;
    tv_gemm_run_part(gemm, tv_span_part(gemm->rows, unit, shares, share), (tv_span){0, gemm->columns});
    return;
  }
  // Each part of a quantised product may sum or widen the rows of A, so a share is better one part.
  if (gemm->quantization != NULL && gemm->columns >= shares * kernel->panel_width) {
    tv_gemm_run_part(gemm, all_rows, tv_span_part(gemm->columns, kernel->panel_width, shares, share));
    return;
  }
  const share_border first = find_border(gemm, (double)share / (double)shares);
  const share_border end = find_border(gemm, (double)(share + 1) / (double)shares);
  if (first.panel.first == end.panel.first) {
    tv_gemm_run_part(gemm, (tv_span){first.row, end.row}, first.panel);
    return;
  }
  const tv_span whole = {first.row == 0 ? first.panel.first : first.panel.end,
                         end.row == gemm->rows ? end.panel.end : end.panel.first};
  tv_gemm_run_part(gemm, (tv_span){first.row == 0 ? gemm->rows : first.row, gemm->rows}, first.panel);
  tv_gemm_run_part(gemm, all_rows, whole);
  tv_gemm_run_part(gemm, (tv_span){0, end.row == gemm->rows ? 0 : end.row}, end.panel);
}

int64_t tv_gemm_share_count(const tv_gemm_kernel *kernel, int64_t rows, double b_count, int threads) {
  const task_costs *costs = tv_gemm_is_int8(kernel) || kernel->round_a != NULL ? &INT8_COSTS : &FLOAT_COSTS;
  const double cycles =
      b_count * fmax((double)rows / fmin(kernel->rate, costs->fastest_rate), 1 / costs->weights_per_cycle);
  const int64_t least = (int64_t)fmin(cycles / MAX_TASK_CYCLES, INT16_MAX) / threads * threads;
  const int64_t worthwhile = (int64_t)fmin(cycles / MIN_TASK_CYCLES, threads);
  if (worthwhile < threads || threads == 1) {
    return tv_max(tv_max(worthwhile, 1), least);
  }
  const int64_t each = (int64_t)fmin(cycles / costs->spare_task_cycles / threads, TASKS_PER_THREAD);
  return tv_max(threads * tv_max(each, 1), least);
}

typedef struct stack_job {
  const tv_gemm *gemm;
  const tv_gemm_stack *stack;
  int64_t shares;  // of each product
} stack_job;

static const void *skip(const void *data, int64_t bytes) {
  return data != NULL ? (const char *)data + bytes : NULL;
}

static void move_along(tv_gemm *gemm, const struct tv_gemm_axis *axis, int64_t count) {
  gemm->a.data = skip(gemm->a.data, count * axis->a);
  gemm->b.data = skip(gemm->b.data, count * axis->b);
  gemm->c.data = skip(gemm->c.data, count * axis->c);
  gemm->bias = skip(gemm->bias, count * axis->bias);
  gemm->residual.data = skip(gemm->residual.data, count * axis->residual);
}

static tv_gemm product_at(const stack_job *job, int64_t index, int worker) {
  tv_gemm gemm = *job->gemm;
  gemm.scratch = (char *)skip(gemm.scratch, worker * (int64_t)gemm.scratch_stride);
  for (int axis = job->stack->rank - 1; index > 0; index /= job->stack->axes[axis--].size) {
    move_along(&gemm, &job->stack->axes[axis], index % job->stack->axes[axis].size);
  }
  return gemm;
}

static void run_share(void *context, int64_t task, int worker) {
  const stack_job *job = context;
  const tv_gemm gemm = product_at(job, task / job->shares, worker);
  tv_gemm_run_share(&gemm, job->shares, task % job->shares);
}

// Tiny products would spend most of their time on being cut into blocks.
static void run_products(void *context, int64_t begin, int64_t end, int worker) {
  const stack_job *job = context;
  const struct tv_gemm_axis *last = &job->stack->axes[job->stack->rank - 1];
  tv_gemm_call call;
  const bool is_one_call = tv_gemm_as_one_call(job->gemm, &call);
  while (begin < end) {
    tv_gemm gemm = product_at(job, begin, worker);
    const int64_t count = tv_min(end - begin, last->size - begin % last->size);
    for (int64_t index = 0; index < count; index++) {
      move_along(&gemm, last, index > 0);
      if (!is_one_call) {
        tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, (tv_span){0, gemm.columns});
        continue;
      }
      call.a = gemm.a.data;
      call.b = call.next_b = gemm.b.data;
      call.c = (void *)gemm.c.data;
      call.bias = gemm.bias;
      call.residual = gemm.residual.data;
      gemm.kernel->multiply(&call);
    }
    begin += count;
  }
}

// Each share of a product reads one operand again, and may pack it again. So the products of a stack are cut
// only as far as it takes to keep all threads equally busy.
static int64_t shares_of_each(const tv_gemm *gemm, int64_t count, double b_count, int threads) {
  const int64_t tasks = tv_gemm_share_count(gemm->kernel, gemm->rows, (double)count * b_count, threads);
  int64_t shares = count > 1 ? tv_divide_up(tasks, count) : tasks;
  while (tasks >= threads && count * shares < (int64_t)threads * TASKS_PER_THREAD &&
         count * shares % threads != 0) {
    shares++;
  }
  return shares;
}

void tv_gemm_run(const tv_gemm *gemm, const tv_gemm_stack *stack) {
  static const tv_gemm_stack single = {0};
  const int threads = tv_team_size(gemm->team);
  stack_job job = {gemm, stack != NULL ? stack : &single, 1};
  int64_t count = 1;
  for (int axis = 0; axis < job.stack->rank; axis++) {
    count *= job.stack->axes[axis].size;
  }
  const int64_t rescaling = gemm->quantization != NULL ? TV_GEMM_RESCALING_COST : 0;
  const double b_count = (double)(gemm->depth + rescaling) * (double)gemm->columns;
  job.shares = shares_of_each(gemm, count, b_count, threads);
  if (job.shares == 1 && count > 1) {
    const double cost = (double)gemm->rows * (b_count / gemm->kernel->lanes + (double)gemm->columns);
    tv_parallel_range(gemm->team, count, (int64_t)fmin(cost, INT32_MAX) + PRODUCT_COST, run_products, &job);
    return;
  }
  tv_parallel_for(gemm->team, count * job.shares, run_share, &job);
}
