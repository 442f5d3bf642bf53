#include "cpu/kernels/evaluator.h"

#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/kernels/scalar.h"
#include "cpu/micro/activation.h"
#include "tensor/copy.h"

// All buffers together leave half of a small first-level cache to the inputs and the output. A chunk that is
// much longer would keep the loads of one term from overlapping the arithmetic of the others.
enum { POOL_BYTES = 16384, MAX_BUFFER_BYTES = 2048 };

// In simple operations for each element.
static int64_t cost_of(const tv_term *term) {
  enum { POLYNOMIAL = 4, LIBRARY_CALL = 64 };
  switch (term->function) {
    case TV_FUNCTION_CONSTANT:
      return 0;
    case TV_FUNCTION_ACTIVATION:
      return term->activation == TV_ACTIVATION_SIGMOID || term->activation >= TV_ACTIVATION_SWISH ? POLYNOMIAL
                                                                                                  : 1;
    case TV_FUNCTION_MOD:
    case TV_FUNCTION_FMOD:
      return LIBRARY_CALL;
    default:
      if (term->function >= TV_FUNCTION_TAN && term->function <= TV_FUNCTION_ATANH) {
        return LIBRARY_CALL;
      }
      return (term->function >= TV_FUNCTION_RECIPROCAL && term->function <= TV_FUNCTION_MISH) ||
                     term->function == TV_FUNCTION_POW
                 ? POLYNOMIAL
                 : 1;
  }
}

void tv_evaluator_init(tv_evaluator *evaluator, tv_dtype dtype) {
  enum { SCALAR_SLOWDOWN = 4 };
  const tv_formula *formula = &evaluator->formula;
  int last_reader[TV_FORMULA_MAX_VALUES] = {0};
  for (int index = 0; index < formula->term_count; index++) {
    for (int operand = 0; operand < tv_function_arity(formula->terms[index].function); operand++) {
      last_reader[formula->terms[index].operands[operand]] = index;
    }
  }
  // Inputs keep their buffers, whose contents may serve the next chunk too. A term takes the first buffer
  // that no later term reads, which may be one of its own operands'.
  int read_until[TV_FORMULA_MAX_VALUES];
  evaluator->dtype = dtype;
  evaluator->cost = 0;
  evaluator->buffer_count = formula->input_count;
  for (int input = 0; input < formula->input_count; input++) {
    evaluator->buffers[input] = (uint8_t)input;
  }
  for (int index = 0; index < formula->term_count; index++) {
    evaluator->cost += cost_of(&formula->terms[index]) * (dtype == TV_FLOAT32 ? 1 : SCALAR_SLOWDOWN);
    if (formula->terms[index].function == TV_FUNCTION_CONSTANT) {
      continue;
    }
    int buffer = formula->input_count;
    while (buffer < evaluator->buffer_count && read_until[buffer] > index) {
      buffer++;
    }
    evaluator->buffer_count += buffer == evaluator->buffer_count;
    evaluator->buffers[formula->input_count + index] = (uint8_t)buffer;
    read_until[buffer] = last_reader[formula->input_count + index];
  }
}

typedef struct job {
  const tv_evaluator *evaluator;
  const tv_walk *walk;
  const tv_micro *micro;
  void *data[TV_WALK_MAX_OPERANDS];
  tv_dtype dtypes[TV_WALK_MAX_OPERANDS];
  int64_t size;  // Of an element, as it is computed.
  int64_t buffer_bytes;
  int64_t chunk;  // In elements.
} job;

// What one thread keeps from chunk to chunk.
typedef struct workspace {
  _Alignas(TV_ALIGNMENT) char pool[POOL_BYTES];
  _Alignas(TV_ALIGNMENT) char constants[TV_FORMULA_MAX_TERMS][TV_UNIFORM_BYTES];
  const job *job;
  tv_operand values[TV_FORMULA_MAX_VALUES];
  tv_source_block staged[TV_FORMULA_MAX_INPUTS];  // What each input's buffer holds.
} workspace;

static void *buffer_of(workspace *work, int value) {
  return work->pool + work->job->evaluator->buffers[value] * work->job->buffer_bytes;
}

static void stage(const job *all, const tv_source_block *block, char *target) {
  const tv_dtype dtype = all->evaluator->dtype;
  if (dtype == TV_FLOAT32 && all->micro->formula->load(block, (float *)target)) {
    return;
  }
  if (block->dtype == dtype) {
    tv_copy_rows(block->rows, block->count, (size_t)all->size, block->data,
                 (tv_copy_strides){block->row_stride, block->stride}, target,
                 (tv_copy_strides){block->count, 1});
    return;
  }
  const int64_t row_bytes = block->row_stride * (int64_t)tv_dtype_size(block->dtype);
  for (int64_t row = 0; row < block->rows; row++) {
    tv_dtype_convert(block->count, block->dtype, (const char *)block->data + row * row_bytes, block->stride,
                     dtype, target + row * block->count * all->size, 1);
  }
}

static tv_operand provide_input(workspace *work, int input, tv_source_block block) {
  const job *all = work->job;
  if (block.rows == 1 || block.row_stride == block.count * block.stride) {
    block = (tv_source_block){block.dtype, block.data, 1, 0, block.rows * block.count, block.stride};
    if (block.stride == 1 && block.dtype == all->evaluator->dtype) {
      return (tv_operand){block.data, -1};
    }
  }
  const bool uniform = block.rows == 1 && block.stride == 0;
  if (uniform) {
    block.count = TV_UNIFORM_BYTES / all->size;
  }
  tv_source_block *staged = &work->staged[input];
  if (staged->data != block.data || staged->count != block.count || staged->rows < block.rows) {
    stage(all, &block, buffer_of(work, input));
    *staged = block;
  }
  return (tv_operand){buffer_of(work, input), uniform ? 0 : -1};
}

static void apply_term(const job *all, const tv_term *term, const tv_operand *values, void *result,
                       int64_t count) {
  const tv_dtype dtype = all->evaluator->dtype;
  const int arity = tv_function_arity(term->function);
  // Operands that the function ignores repeat the first, so that all can be read.
  const tv_operand operands[] = {values[term->operands[0]], values[term->operands[arity > 1 ? 1 : 0]],
                                 values[term->operands[arity > 2 ? 2 : 0]]};
  if (dtype == TV_FLOAT32 && term->function == TV_FUNCTION_ACTIVATION) {
    const float *source = operands[0].data;
    if (operands[0].mask == 0) {
      all->micro->formula->apply(&(tv_term){.function = TV_FUNCTION_COPY}, operands, result, count);
      source = result;
    }
    all->micro->activation->apply(&(tv_activation){term->activation, term->alpha, term->beta}, source, result,
                                  count);
  } else if (dtype != TV_FLOAT32 || !all->micro->formula->apply(term, operands, result, count)) {
    tv_scalar_apply(dtype, term, operands, result, count);
  }
}

static void compute_chunk(workspace *work, void *target, int64_t count) {
  const job *all = work->job;
  const tv_evaluator *evaluator = all->evaluator;
  const tv_formula *formula = &evaluator->formula;
  const bool direct = all->dtypes[0] == evaluator->dtype;
  void *result = NULL;
  for (int index = 0; index < formula->term_count; index++) {
    const int value = formula->input_count + index;
    if (formula->terms[index].function != TV_FUNCTION_CONSTANT) {
      result = direct && index == formula->term_count - 1 ? target : buffer_of(work, value);
      apply_term(all, &formula->terms[index], work->values, result, count);
      work->values[value] = (tv_operand){result, -1};
    }
  }
  if (!direct && !(evaluator->dtype == TV_FLOAT32 &&
                   all->micro->formula->store(result, count, all->dtypes[0], target))) {
    tv_dtype_convert(count, evaluator->dtype, result, 1, all->dtypes[0], target, 1);
  }
}

static void compute_block(void *context, const tv_walk_block *block) {
  workspace *work = context;
  const job *all = work->job;
  const int64_t *sizes = all->walk->element_size;
  const int64_t rows_at_once = tv_max(all->chunk / block->count, 1);
  for (int64_t row = 0; row < block->rows; row += rows_at_once) {
    const int64_t rows = tv_min(rows_at_once, block->rows - row);
    for (int64_t first = 0; first < block->count; first += all->chunk) {
      const int64_t count = tv_min(all->chunk, block->count - first);
      for (int at = 1; at < all->walk->operand_count; at++) {
        const int64_t offset = row * block->row_strides[at] + first * block->strides[at];
        const tv_source_block source = {all->dtypes[at],
                                        (char *)block->data[at] + offset * sizes[at],
                                        rows,
                                        block->row_strides[at],
                                        count,
                                        block->strides[at]};
        work->values[at - 1] = provide_input(work, at - 1, source);
      }
      compute_chunk(work, (char *)block->data[0] + (row * block->count + first) * sizes[0], rows * count);
    }
  }
}

static void compute_piece(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job *all = context;
  const tv_formula *formula = &all->evaluator->formula;
  workspace work;
  work.job = all;
  memset(work.staged, 0, sizeof work.staged);
  for (int index = 0; index < formula->term_count; index++) {
    const tv_term *term = &formula->terms[index];
    if (term->function == TV_FUNCTION_CONSTANT) {
      stage(all, &(tv_source_block){TV_FLOAT32, &term->alpha, 1, 0, TV_UNIFORM_BYTES / all->size, 0},
            work.constants[index]);
      work.values[formula->input_count + index] = (tv_operand){work.constants[index], 0};
    }
  }
  tv_walk_range_blocks(all->walk, all->data, begin, end, compute_block, &work);
}

// Whether nothing is staged but uniform values, and nothing is kept between terms, so that rows need no cuts.
static bool needs_no_chunks(const job *all) {
  const tv_walk *walk = all->walk;
  bool direct = all->evaluator->formula.term_count == 1 && walk->dims[walk->rank - 1] > all->chunk;
  for (int at = 0; direct && at < walk->operand_count; at++) {
    const int64_t stride = walk->strides[at][walk->rank - 1];
    direct = stride == 0 || (stride == 1 && all->dtypes[at] == all->evaluator->dtype);
  }
  return direct;
}

void tv_evaluator_run(const tv_evaluator *evaluator, const tv_walk *walk, const tv_tensor *const *tensors,
                      tv_team *team) {
  job all = {.evaluator = evaluator,
             .walk = walk,
             .micro = tv_micro_get(),
             .size = (int64_t)tv_dtype_size(evaluator->dtype)};
  for (int at = 0; at < walk->operand_count; at++) {
    all.data[at] = tensors[at]->data;
    all.dtypes[at] = tensors[at]->dtype;
  }
  all.buffer_bytes =
      tv_min(POOL_BYTES / evaluator->buffer_count / TV_ALIGNMENT * TV_ALIGNMENT, MAX_BUFFER_BYTES);
  all.chunk = all.buffer_bytes / all.size;
  if (needs_no_chunks(&all)) {
    all.chunk = walk->dims[walk->rank - 1];
  }
  tv_parallel_range(team, walk->count, evaluator->cost, compute_piece, &all);
}

static int64_t distinct_elements(const tv_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) {
    count *= tensor->strides[axis] != 0 ? tensor->dims[axis] : 1;
  }
  return count;
}

// Between inputs of one size, images stay channels-last and everything else goes back to row-major.
static int64_t claim_on_layout(const tv_tensor *tensor) {
  enum { IMAGE_RANK = 4 };
  const bool image =
      tensor->rank >= IMAGE_RANK && tv_tensor_has_order(tensor, tv_order_channels_last(tensor->rank));
  return 3 * distinct_elements(tensor) + (image ? 2 : tv_tensor_is_dense(tensor));
}

// Whether the input is dense along an axis, but not along the output's innermost one.
static bool is_transposed(const tv_tensor *input, const tv_tensor *output) {
  bool along = false;
  bool across = false;
  for (int axis = 0; axis < input->rank; axis++) {
    if (input->dims[axis] > 1) {
      along |= input->strides[axis] == 1;
      across |= input->strides[axis] > 1 && output->strides[axis] == 1;
    }
  }
  return along && across;
}

void tv_resize_elementwise(tv_resize *resize, int input_count) {
  // A smaller tensor stays in the first-level cache however it is read.
  enum { LEAST_TO_TRANSPOSE = 4096 };
  tv_tensor *output = resize->outputs[0];
  int64_t best = 0;
  for (int index = 0; index < input_count; index++) {
    const tv_tensor *input = resize->inputs[index];
    const int64_t claim = input && input->rank <= output->rank ? claim_on_layout(input) : 0;
    if (claim > best) {
      best = claim;
      tv_tensor_set_order(output,
                          input->rank == output->rank ? tv_tensor_order(input) : tv_order_row_major());
    }
  }
  for (int index = 0; index < input_count; index++) {
    tv_tensor *input = resize->inputs[index];
    if (input && tv_tensor_same_shape(input, output) && is_transposed(input, output) &&
        tv_tensor_count(input) >= LEAST_TO_TRANSPOSE && distinct_elements(input) == tv_tensor_count(input)) {
      tv_tensor_set_order(input, tv_tensor_order(output));
    }
  }
}
