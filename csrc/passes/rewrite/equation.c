#include "passes/rewrite/equation.h"

static bool has_contractions(const tv_node *einsum) {
  return einsum->input_count >= 2 && einsum->input_count <= TV_EQUATION_OPERANDS;
}

// Leaves it to inference to report a bad equation.
static bool read_terms(const tv_node *einsum, const tv_fact *const *facts, tv_equation *out_equation) {
  const tv_infer infer = {.node = einsum, .input_count = einsum->input_count, .inputs = facts};
  tv_status status = TV_OK;
  out_equation->operand_count = einsum->input_count;
  for (int index = 0; status == TV_OK && index <= einsum->input_count; index++) {
    status = tv_einsum_read_term(&infer, index, &out_equation->terms[index]);
  }
  const bool is_valid = status == TV_OK;
  tv_status_free(status);
  return is_valid;
}

bool tv_equation_read(const tv_node *einsum, tv_equation *out_equation) {
  const tv_fact *facts[TV_EQUATION_OPERANDS];
  bool can_read = has_contractions(einsum);
  for (int input = 0; can_read && input < einsum->input_count; input++) {
    facts[input] = &tv_node_input(einsum, input)->fact;
    can_read = tv_shape_has_rank(&facts[input]->type.shape);
  }
  return can_read && read_terms(einsum, facts, out_equation);
}

static tv_label_set labels_in(const tv_equation *equation, int first, int end) {
  tv_label_set labels = 0;
  for (const tv_einsum_term *term = &equation->terms[first]; term < equation->terms + end; term++) {
    for (int axis = 0; axis < term->rank; axis++) {
      labels |= tv_label(term->labels[axis]);
    }
  }
  return labels;
}

tv_contraction tv_equation_contraction(const tv_equation *equation, int operand) {
  const int end = equation->operand_count + 1;
  const tv_label_set earlier = labels_in(equation, 0, operand);
  const tv_label_set left = operand == 1 ? earlier : earlier & labels_in(equation, operand, end);
  const tv_label_set right = labels_in(equation, operand, operand + 1);
  return (tv_contraction){left, right, (left | right) & labels_in(equation, operand + 1, end)};
}

bool tv_equation_operand_axes(const tv_node *einsum, int input, int rank, tv_operand_axes *out_axes) {
  const tv_fact own = {.type.shape.rank = rank};
  const tv_fact unknown = {.type.shape.rank = TV_UNKNOWN_RANK};
  const tv_fact *facts[TV_EQUATION_OPERANDS];
  for (int index = 0; index < TV_EQUATION_OPERANDS; index++) {
    facts[index] = index == input ? &own : &unknown;
  }
  tv_equation equation;
  if (!has_contractions(einsum) || !read_terms(einsum, facts, &equation)) {
    return false;
  }
  const tv_contraction step = tv_equation_contraction(&equation, input == 0 ? 1 : input);
  // The other side's ellipsis may stand for any number of axes.
  const tv_label_set shared = (step.left & step.right) | ~(tv_label(TV_EINSUM_LETTERS) - 1);
  uint32_t own_axes = 0;
  *out_axes = (tv_operand_axes){0};
  for (int axis = 0; axis < rank; axis++) {
    const tv_label_set label = tv_label(equation.terms[input].labels[axis]);
    if (label & shared) {
      *(label & step.kept ? &out_axes->batch : &out_axes->summed) |= 1U << axis;
    } else if (label & step.kept) {
      own_axes |= 1U << axis;
    }
  }
  return out_axes->summed != 0 && own_axes != 0;
}
