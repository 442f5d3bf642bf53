// What the evaluator decides beforehand: its passes and buffers, and the layout of its output.
#include "cpu/elementwise/evaluator.h"

// In simple operations for each element.
static int64_t cost_of(const tv_term *term) {
  enum { POLYNOMIAL = 4, LIBRARY_CALL = 64 };
  const tv_function function = term->function;
  if (function == TV_FUNCTION_ACTIVATION) {
    return term->activation == TV_ACTIVATION_SIGMOID || term->activation >= TV_ACTIVATION_SWISH ? POLYNOMIAL
                                                                                                : 1;
  }
  if ((function >= TV_FUNCTION_TAN && function <= TV_FUNCTION_ATANH) || function == TV_FUNCTION_MOD ||
      function == TV_FUNCTION_FMOD) {
    return LIBRARY_CALL;
  }
  if ((function >= TV_FUNCTION_RECIPROCAL && function <= TV_FUNCTION_MISH) || function == TV_FUNCTION_POW) {
    return POLYNOMIAL;
  }
  return function != TV_FUNCTION_CONSTANT;
}

// The move that computes a term from its operand `held`, if there is one.
static bool find_move(const tv_term *term, int held, tv_move *out_move) {
  static const struct {
    tv_function function;
    tv_move_kind on_first;
    int on_second;  // Or -1.
  } moves[] = {
      {TV_FUNCTION_ADD, TV_MOVE_ADD, TV_MOVE_ADD},
      {TV_FUNCTION_SUB, TV_MOVE_SUB, TV_MOVE_SUB_FROM},
      {TV_FUNCTION_MUL, TV_MOVE_MUL, TV_MOVE_MUL},
      {TV_FUNCTION_DIV, TV_MOVE_DIV, -1},
      {TV_FUNCTION_MIN, TV_MOVE_MIN, -1},
      {TV_FUNCTION_MAX, TV_MOVE_MAX, -1},
      {TV_FUNCTION_NEG, TV_MOVE_NEG, -1},
      {TV_FUNCTION_ABS, TV_MOVE_ABS, -1},
      {TV_FUNCTION_ACTIVATION, TV_MOVE_RELU, -1},
      {TV_FUNCTION_TO_FLOAT16, TV_MOVE_TO_FLOAT16, -1},
      {TV_FUNCTION_QUANTIZE_UINT8, TV_MOVE_QUANTIZE_UINT8, -1},
      {TV_FUNCTION_QUANTIZE_INT8, TV_MOVE_QUANTIZE_INT8, -1},
      {TV_FUNCTION_DEQUANTIZE, TV_MOVE_DEQUANTIZE, -1},
  };
  if (term->function == TV_FUNCTION_ACTIVATION && term->activation != TV_ACTIVATION_RELU) {
    return false;
  }
  const bool first = term->operands[0] == held;
  for (size_t index = 0; index < TV_COUNT_OF(moves); index++) {
    if (moves[index].function == term->function &&
        (first || (moves[index].on_second >= 0 && term->operands[1] == held))) {
      // A move of one operand ignores its value, which only has to be one that exists.
      const uint8_t other = tv_function_arity(term->function) > 1 ? term->operands[first] : 0;
      *out_move = (tv_move){(uint8_t)(first ? (int)moves[index].on_first : moves[index].on_second), other,
                            term->alpha, term->beta};
      return true;
    }
  }
  return false;
}

static bool takes_input_as_it_comes(tv_evaluator *evaluator, int index, const int *reader_counts) {
  const tv_formula *formula = &evaluator->formula;
  const int input = formula->terms[index].operands[0];
  const bool takes = formula->terms[index].function == TV_FUNCTION_DEQUANTIZE &&
                     input < formula->input_count && reader_counts[input] == 1 &&
                     index < formula->term_count - 1;
  if (takes) {
    evaluator->dequantizers[input] = index;
  }
  return takes;
}

// A term extends the streak before it if it is the only reader of its result. Any other begins a pass, and so
// does a last term that quantises, which can then store bytes itself.
static void find_passes(tv_evaluator *evaluator, const int *reader_counts) {
  const tv_formula *formula = &evaluator->formula;
  tv_pass *last = NULL;
  uint8_t move_count = 0;
  for (int index = 0; index < formula->term_count; index++) {
    const tv_term *term = &formula->terms[index];
    tv_move *move = &evaluator->moves[move_count];
    const int held = last && last->move_count > 0 ? formula->input_count + last->term : -1;
    const bool stores = index == formula->term_count - 1 && tv_function_quantizes(term->function);
    if (takes_input_as_it_comes(evaluator, index, reader_counts)) {
      continue;
    }
    if (held >= 0 && !stores && reader_counts[held] == 1 && find_move(term, held, move)) {
      last->term = (uint8_t)index;
      last->move_count++;
      move_count++;
    } else if (term->function != TV_FUNCTION_CONSTANT) {
      const bool simple = evaluator->dtype == TV_FLOAT32 && find_move(term, term->operands[0], move);
      last = &evaluator->passes[evaluator->pass_count++];
      *last = (tv_pass){(uint8_t)index, term->operands[0], move_count, simple};
      move_count += simple;
    }
  }
  // A term alone has a tighter loop.
  for (tv_pass *pass = evaluator->passes; pass < evaluator->passes + evaluator->pass_count; pass++) {
    pass->move_count = pass->move_count > 1 ? pass->move_count : 0;
  }
}

// Inputs keep their buffers, whose contents may serve the next chunk too. A pass takes the first buffer that
// no later one reads, which may be one of its own operands'.
static void assign_buffers(tv_evaluator *evaluator, const int *last_readers) {
  const int input_count = evaluator->formula.input_count;
  int read_until[TV_FORMULA_MAX_VALUES] = {0};
  evaluator->buffer_count = input_count;
  for (int input = 0; input < input_count; input++) {
    evaluator->buffers[input] = (uint8_t)input;
  }
  for (const tv_pass *pass = evaluator->passes; pass < evaluator->passes + evaluator->pass_count; pass++) {
    int buffer = input_count;
    while (buffer < evaluator->buffer_count && read_until[buffer] > pass->term) {
      buffer++;
    }
    evaluator->buffer_count += buffer == evaluator->buffer_count;
    evaluator->buffers[input_count + pass->term] = (uint8_t)buffer;
    read_until[buffer] = last_readers[input_count + pass->term];
  }
}

void tv_evaluator_init(tv_evaluator *evaluator, tv_dtype dtype) {
  enum { WIDE_SLOWDOWN = 2 };
  const tv_formula *formula = &evaluator->formula;
  int reader_counts[TV_FORMULA_MAX_VALUES] = {0};
  int last_readers[TV_FORMULA_MAX_VALUES] = {0};
  evaluator->dtype = dtype;
  evaluator->cost = 0;
  evaluator->pass_count = 0;
  evaluator->constant_count = 0;
  for (int index = 0; index < formula->term_count; index++) {
    const tv_term *term = &formula->terms[index];
    evaluator->cost += cost_of(term) * (dtype == TV_FLOAT32 ? 1 : WIDE_SLOWDOWN);
    evaluator->constant_count += term->function == TV_FUNCTION_CONSTANT;
    for (int operand = 0; operand < tv_function_arity(term->function); operand++) {
      reader_counts[term->operands[operand]]++;
      last_readers[term->operands[operand]] = index;
    }
  }
  for (int input = 0; input < TV_FORMULA_MAX_INPUTS; input++) {
    evaluator->dequantizers[input] = -1;
  }
  find_passes(evaluator, reader_counts);
  assign_buffers(evaluator, last_readers);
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
