#include "cpu/elementwise/evaluator.h"

#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/elementwise/scalar.h"
#include "cpu/micro/activation.h"
#include "cpu/micro/convert.h"
#include "cpu/micro/quantize.h"
#include "tensor/copy.h"

// A formula's few buffers share the first-level cache with the inputs and the output. A much longer chunk
// would keep the loads of one pass from overlapping the arithmetic of the others.
enum { POOL_BYTES = 28672, MAX_BUFFER_BYTES = 2048 };
_Static_assert(POOL_BYTES / TV_FORMULA_MAX_VALUES >= TV_UNIFORM_BYTES, "any buffer holds a uniform value");

typedef struct job {
  const tv_evaluator *evaluator;
  const tv_walk *walk;  // NULL for a single block.
  const tv_micro *micro;
  void *data[TV_WALK_MAX_OPERANDS];
  tv_dtype dtypes[TV_WALK_MAX_OPERANDS];
  int64_t sizes[TV_WALK_MAX_OPERANDS];
  int64_t size;  // Of an element, as it is computed.
  int64_t buffer_bytes;
  int64_t chunk;  // In elements.
} job;

// What one thread keeps from chunk to chunk.
typedef struct workspace {
  _Alignas(TV_ALIGNMENT) char pool[POOL_BYTES];

  const job *job;
  tv_operand values[TV_FORMULA_MAX_VALUES];
  tv_source_block staged[TV_FORMULA_MAX_INPUTS];  // What each input's buffer holds.
} workspace;

static void *buffer_of(workspace *work, int value) {
  return work->pool + work->job->evaluator->buffers[value] * work->job->buffer_bytes;
}

static void convert(const job *all, int64_t count, tv_dtype from, const void *source, int64_t stride,
                    tv_dtype to, void *target) {
  const tv_converter converter = stride == 1 || count == 1 ? all->micro->convert->find(from, to) : NULL;
  if (converter) {
    converter(count, source, target);
  } else {
    tv_dtype_convert(count, from, source, stride, to, target, 1);
  }
}

// Puts a block in consecutive places, in the type to compute in.
static void stage(const job *all, tv_source_block block, char *target) {
  const tv_dtype dtype = all->evaluator->dtype;
  // A value that is spread along a row is converted first. Only a block of short rows has very many.
  _Alignas(TV_ALIGNMENT) char column[MAX_BUFFER_BYTES];
  if (block.dtype != dtype && block.stride == 0) {
    convert(all, block.rows, block.dtype, block.data, block.row_stride, dtype, column);
    block = (tv_source_block){dtype, column, block.rows, 1, block.count, 0};
  }
  if (block.dtype != dtype) {
    const int64_t row_bytes = block.row_stride * (int64_t)tv_dtype_size(block.dtype);
    for (int64_t row = 0; row < block.rows; row++) {
      convert(all, block.count, block.dtype, (const char *)block.data + row * row_bytes, block.stride, dtype,
              target + row * block.count * all->size);
    }
  } else if (dtype == TV_FLOAT32 && (block.stride == 0 || block.stride == 1)) {
    all->micro->formula->gather(&block, (float *)target);
  } else {
    tv_copy_rows(block.rows, block.count, (size_t)all->size, block.data,
                 (tv_copy_strides){block.row_stride, block.stride}, target,
                 (tv_copy_strides){block.count, 1});
  }
}

static void stage_dequantized(const job *all, const tv_term *term, tv_source_block block, float *target) {
  if (block.stride != 1 || (block.dtype != TV_UINT8 && block.dtype != TV_INT8)) {
    const tv_operand staged = {target, -1};
    stage(all, block, (char *)target);
    all->micro->formula->apply(term, (tv_operand[]){staged, staged, staged}, target,
                               block.rows * block.count);
    return;
  }
  for (int64_t row = 0; row < block.rows; row++) {
    all->micro->quantize->dequantize((const char *)block.data + row * block.row_stride,
                                     block.dtype == TV_INT8, block.count, term->alpha, term->beta,
                                     target + row * block.count);
  }
}

// Gives the input's value, or that of its dequantizer.
static tv_operand provide_input(workspace *work, int input, tv_source_block block) {
  const job *all = work->job;
  const int dequantizer = all->evaluator->dequantizers[input];
  if (block.rows == 1 || block.row_stride == block.count * block.stride) {
    block = (tv_source_block){block.dtype, block.data, 1, 0, block.rows * block.count, block.stride};
    if (block.stride == 1 && block.dtype == all->evaluator->dtype && dequantizer < 0) {
      return (tv_operand){block.data, -1};
    }
  }
  const bool uniform = block.rows == 1 && block.stride == 0;
  if (uniform) {
    block.count = TV_UNIFORM_BYTES / all->size;
  }
  tv_source_block *staged = &work->staged[input];
  if (staged->data != block.data || staged->count != block.count || staged->rows < block.rows) {
    if (dequantizer < 0) {
      stage(all, block, buffer_of(work, input));
    } else {
      stage_dequantized(all, &all->evaluator->formula.terms[dequantizer], block, buffer_of(work, input));
    }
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
  } else if (dtype != TV_FLOAT32) {
    const int64_t done = all->micro->formula->apply_wide(dtype, term->function, operands, result, count);
    tv_scalar_apply(dtype, term, operands, result, done, count);
  } else if (!all->micro->formula->apply(term, operands, result, count)) {
    tv_scalar_apply(dtype, term, operands, result, 0, count);
  }
}

// Does the last term's work, if that is to make the output's bytes of a row of floats.
static bool store_quantized(const workspace *work, const tv_term *term, uint8_t *target, int64_t rows,
                            int64_t length, int64_t pitch) {
  const job *all = work->job;
  const tv_dtype dtype = term->function == TV_FUNCTION_QUANTIZE_INT8 ? TV_INT8 : TV_UINT8;
  const tv_operand *x = &work->values[term->operands[0]];
  if (!tv_function_quantizes(term->function) || all->dtypes[0] != dtype || x->mask == 0) {
    return false;
  }
  const tv_byte_range range = tv_quantized_range(dtype, (int32_t)term->beta);
  for (int64_t row = 0; row < rows; row++) {
    all->micro->quantize->quantize((const float *)x->data + row * length, length, term->alpha, &range,
                                   target + row * pitch);
  }
  return true;
}

// The output's rows are `pitch` elements apart.
static void compute_chunk(workspace *work, char *target, int64_t rows, int64_t length, int64_t pitch) {
  const job *all = work->job;
  const tv_evaluator *evaluator = all->evaluator;
  const tv_formula *formula = &evaluator->formula;
  const int64_t count = rows * length;
  const bool contiguous = rows == 1 || pitch == length;
  const bool direct = contiguous && all->dtypes[0] == evaluator->dtype;
  void *result = NULL;
  for (int index = 0; index < evaluator->pass_count; index++) {
    const tv_pass *pass = &evaluator->passes[index];
    const int value = formula->input_count + pass->term;
    if (index == evaluator->pass_count - 1 &&
        store_quantized(work, &formula->terms[pass->term], (uint8_t *)target, contiguous ? 1 : rows,
                        contiguous ? count : length, pitch)) {
      return;
    }
    result = direct && index == evaluator->pass_count - 1 ? target : buffer_of(work, value);
    if (pass->move_count > 0) {
      const tv_streak streak = {pass->first_value, pass->move_count, &evaluator->moves[pass->first_move]};
      all->micro->formula->run_streak(&streak, work->values, result, count);
    } else {
      apply_term(all, &formula->terms[pass->term], work->values, result, count);
    }
    work->values[value] = (tv_operand){result, -1};
  }
  if (!contiguous && all->dtypes[0] == evaluator->dtype) {
    tv_copy_rows(rows, length, (size_t)all->size, result, (tv_copy_strides){length, 1}, target,
                 (tv_copy_strides){pitch, 1});
    return;
  }
  for (int64_t row = 0; !direct && row < (contiguous ? 1 : rows); row++) {
    convert(all, contiguous ? count : length, evaluator->dtype, (char *)result + row * length * all->size, 1,
            all->dtypes[0], target + row * pitch * all->sizes[0]);
  }
}

static void compute_block(void *context, const tv_walk_block *block) {
  workspace *work = context;
  const job *all = work->job;
  const int64_t *sizes = all->sizes;
  const int64_t rows_at_once = tv_max(all->chunk / block->count, 1);
  for (int64_t row = 0; row < block->rows; row += rows_at_once) {
    const int64_t rows = tv_min(rows_at_once, block->rows - row);
    for (int64_t first = 0; first < block->count; first += all->chunk) {
      const int64_t count = tv_min(all->chunk, block->count - first);
      for (int at = 1; at <= all->evaluator->formula.input_count; at++) {
        const int64_t offset = row * block->row_strides[at] + first * block->strides[at];
        const tv_source_block source = {all->dtypes[at],
                                        (char *)block->data[at] + offset * sizes[at],
                                        rows,
                                        block->row_strides[at],
                                        count,
                                        block->strides[at]};
        const int dequantizer = all->evaluator->dequantizers[at - 1];
        work->values[at - 1] = provide_input(work, at - 1, source);
        if (dequantizer >= 0) {
          work->values[all->evaluator->formula.input_count + dequantizer] = work->values[at - 1];
        }
      }
      const int64_t pitch = block->row_strides[0];
      compute_chunk(work, (char *)block->data[0] + (row * pitch + first) * sizes[0], rows, count, pitch);
    }
  }
}

static void start_work(const job *all, workspace *work) {
  const tv_formula *formula = &all->evaluator->formula;
  work->job = all;
  memset(work->staged, 0, sizeof work->staged);
  char *constant = work->pool + all->evaluator->buffer_count * all->buffer_bytes;
  for (int index = 0; index < formula->term_count; index++) {
    const tv_term *term = &formula->terms[index];
    if (term->function == TV_FUNCTION_CONSTANT) {
      stage(all, (tv_source_block){TV_FLOAT32, &term->alpha, 1, 0, TV_UNIFORM_BYTES / all->size, 0},
            constant);
      work->values[formula->input_count + index] = (tv_operand){constant, 0};
      constant += TV_UNIFORM_BYTES;
    }
  }
}

static void compute_piece(void *context, int64_t begin, int64_t end, int worker) {
  (void)worker;
  const job *all = context;
  workspace work;
  start_work(all, &work);
  tv_walk_range_blocks(all->walk, all->data, begin, end, compute_block, &work);
}

// Whether nothing is staged but uniform values, and nothing is kept between passes, so that rows need no
// cuts.
static bool needs_no_chunks(const job *all) {
  const tv_walk *walk = all->walk;
  bool direct = all->evaluator->pass_count == 1 && walk->dims[walk->rank - 1] > all->chunk;
  for (int at = 0; direct && at < walk->operand_count; at++) {
    const int64_t stride = walk->strides[at][walk->rank - 1];
    const bool is_staged = at > 0 && all->evaluator->dequantizers[at - 1] >= 0;
    direct = stride == 0 || (stride == 1 && all->dtypes[at] == all->evaluator->dtype && !is_staged);
  }
  return direct;
}

static job start_job(const tv_evaluator *evaluator) {
  job all = {
      .evaluator = evaluator, .micro = tv_micro_get(), .size = (int64_t)tv_dtype_size(evaluator->dtype)};
  const int room = (POOL_BYTES - evaluator->constant_count * TV_UNIFORM_BYTES) / evaluator->buffer_count;
  all.buffer_bytes = tv_min(room - room % TV_UNIFORM_BYTES, MAX_BUFFER_BYTES);
  all.chunk = all.buffer_bytes / all.size;
  return all;
}

void tv_evaluator_run(const tv_evaluator *evaluator, const tv_walk *walk, const tv_tensor *const *tensors,
                      tv_team *team) {
  job all = start_job(evaluator);
  all.walk = walk;
  for (int at = 0; at < walk->operand_count; at++) {
    all.data[at] = tensors[at]->data;
    all.dtypes[at] = tensors[at]->dtype;
    all.sizes[at] = walk->element_size[at];
  }
  if (needs_no_chunks(&all)) {
    all.chunk = walk->dims[walk->rank - 1];
  }
  tv_parallel_range(team, walk->count, evaluator->cost, compute_piece, &all);
}

void tv_evaluator_run_block(const tv_evaluator *evaluator, const tv_walk_block *block,
                            const tv_dtype *dtypes) {
  job all = start_job(evaluator);
  for (int at = 0; at <= evaluator->formula.input_count; at++) {
    all.dtypes[at] = dtypes[at];
    all.sizes[at] = (int64_t)tv_dtype_size(dtypes[at]);
  }
  workspace work;
  start_work(&all, &work);
  compute_block(&work, block);
}
