// Einsum, and the other operators of linear algebra that are no plain matrix product.
#include "ops/einsum.h"

#include <string.h>

#include "base/checked.h"
#include "ops/registry.h"

enum {
  ALPHABET = TV_EINSUM_LETTERS / 2,
  // Reading a term scans the equation, so this also bounds the time that inference takes.
  MOST_OPERANDS = 256,
};

// A term as it is written.
typedef struct spelling {
  int count;
  int letters[TV_MAX_RANK];
  int ellipsis;  // How many letters precede it; -1 if there is none.
} spelling;

static int label_of(char letter) {
  if (letter >= 'A' && letter <= 'Z') {
    return letter - 'A';
  }
  return letter >= 'a' && letter <= 'z' ? letter - 'a' + ALPHABET : -1;
}

// Reads up to a comma, an arrow or the end.
static tv_status read_spelling(const char **cursor, spelling *term) {
  *term = (spelling){.ellipsis = -1};
  for (; **cursor != '\0' && **cursor != ',' && strncmp(*cursor, "->", 2) != 0; ++*cursor) {
    if (strncmp(*cursor, "...", 3) == 0 && term->ellipsis < 0) {
      term->ellipsis = term->count;
      *cursor += 2;
    } else if (label_of(**cursor) >= 0 && term->count < TV_MAX_RANK) {
      term->letters[term->count++] = label_of(**cursor);
    } else if (**cursor != ' ') {
      return tv_fail(TV_MODEL_ERROR, "a term is up to %d letters and one '...', so '%.8s' cannot follow",
                     TV_MAX_RANK, *cursor);
    }
  }
  return TV_OK;
}

// The `broadcast` axes of the ellipsis are aligned from the right.
static tv_status label_axes(const spelling *term, int broadcast, tv_einsum_term *out_term) {
  out_term->rank = term->count + broadcast;
  if (out_term->rank > TV_MAX_RANK) {
    return tv_fail(TV_UNSUPPORTED, "the output would have more than %d axes", TV_MAX_RANK);
  }
  for (int axis = 0; axis < out_term->rank; axis++) {
    const int place = axis - term->ellipsis;
    const bool in_ellipsis = place >= 0 && place < broadcast;
    out_term->labels[axis] = in_ellipsis ? TV_EINSUM_LABELS - broadcast + place
                                         : term->letters[place < 0 ? axis : axis - broadcast];
  }
  return TV_OK;
}

// Without an arrow, the output has the ellipsis and then the letters that occur once.
static tv_status spell_output(const char *cursor, const int *uses, spelling *term) {
  if (*cursor != '\0') {
    cursor += 2;
    TV_TRY(read_spelling(&cursor, term));
    return *cursor == '\0' ? TV_OK : tv_fail(TV_MODEL_ERROR, "only one term may follow the arrow");
  }
  *term = (spelling){.ellipsis = 0};
  for (int label = 0; label < TV_EINSUM_LETTERS; label++) {
    if (uses[label] == 1 && term->count == TV_MAX_RANK) {
      return tv_fail(TV_UNSUPPORTED, "the output would have more than %d axes", TV_MAX_RANK);
    }
    if (uses[label] == 1) {
      term->letters[term->count++] = label;
    }
  }
  return TV_OK;
}

tv_status tv_einsum_read_term(const tv_infer *infer, int operand, tv_einsum_term *out_term) {
  const char *cursor = tv_node_text(infer->node, "equation");
  int uses[TV_EINSUM_LETTERS] = {0};
  int widest = 0;
  spelling term;
  for (int input = 0; input < infer->input_count; input++) {
    TV_TRY(read_spelling(&cursor, &term));
    if ((*cursor == ',') != (input + 1 < infer->input_count)) {
      return tv_fail(TV_MODEL_ERROR, "there must be one term for each of the %d inputs", infer->input_count);
    }
    cursor += *cursor == ',';
    const tv_shape *shape = tv_infer_shape(infer, input);
    const int broadcast = tv_shape_has_rank(shape) ? shape->rank - term.count : 0;
    if (broadcast < 0 || (broadcast > 0 && term.ellipsis < 0)) {
      return tv_fail(TV_SHAPE_ERROR, "term %d names %d axes, but its input has shape %s", input, term.count,
                     tv_shape_phrase(shape).text);
    }
    if (input == operand) {
      return label_axes(&term, broadcast, out_term);
    }
    widest = (int)tv_max(widest, broadcast);
    for (int index = 0; index < term.count; index++) {
      uses[term.letters[index]]++;
    }
  }
  TV_TRY(spell_output(cursor, uses, &term));
  for (int index = 0; index < term.count; index++) {
    if (uses[term.letters[index]] == 0) {
      return tv_fail(TV_MODEL_ERROR,
                     "each letter of the output must come from an input, and stand there once");
    }
    uses[term.letters[index]] = 0;
  }
  return label_axes(&term, term.ellipsis < 0 ? 0 : widest, out_term);
}

// Sizes of 1 broadcast between operands, but the sides of a diagonal must be equal.
static tv_status merge_sizes(const tv_infer *infer, int input, tv_dim *sizes) {
  const tv_shape *shape = tv_infer_shape(infer, input);
  tv_einsum_term term = {0};
  TV_TRY(tv_einsum_read_term(infer, input, &term));
  for (int axis = 0; axis < term.rank; axis++) {
    for (int other = 0; other < axis; other++) {
      if (term.labels[other] == term.labels[axis]) {
        TV_TRY(tv_infer_check_dim(infer, input, axis, shape->dims[other]));
      }
    }
    tv_shape known = {1, {sizes[term.labels[axis]]}};
    const tv_shape own = {1, {shape->dims[axis]}};
    TV_TRY(tv_status_context(
        tv_shape_broadcast(infer->dims, (const tv_shape *[]){&known, &own}, 2, false, &known),
        "axis %d of input %d, of shape %s", axis, input, tv_shape_phrase(shape).text));
    sizes[term.labels[axis]] = known.dims[0];
  }
  return TV_OK;
}

static tv_status infer_equation(tv_infer *infer) {
  tv_dim sizes[TV_EINSUM_LABELS];
  for (int label = 0; label < TV_EINSUM_LABELS; label++) {
    sizes[label] = tv_dim_of(1);
  }
  for (int input = 0; input < infer->input_count; input++) {
    TV_TRY(merge_sizes(infer, input, sizes));
  }
  tv_einsum_term term = {0};
  TV_TRY(tv_einsum_read_term(infer, infer->input_count, &term));
  tv_shape *output = tv_infer_output_shape(infer, 0);
  output->rank = term.rank;
  for (int axis = 0; axis < term.rank; axis++) {
    output->dims[axis] = sizes[term.labels[axis]];
  }
  return TV_OK;
}

static tv_status infer_einsum(tv_infer *infer) {
  if (infer->input_count > MOST_OPERANDS) {
    return tv_fail(TV_UNSUPPORTED, "there are %d inputs, but at most %d work", infer->input_count,
                   MOST_OPERANDS);
  }
  for (int input = 0; input < infer->input_count; input++) {
    if (!tv_shape_has_rank(tv_infer_shape(infer, input))) {
      return TV_OK;
    }
  }
  return tv_status_context(infer_equation(infer), "equation '%.100s'", tv_node_text(infer->node, "equation"));
}

static tv_status infer_determinant(tv_infer *infer) {
  const tv_shape *input = tv_infer_shape(infer, 0);
  TV_TRY(tv_infer_check_rank(infer, 0, 2, TV_MAX_RANK));
  TV_TRY(tv_infer_check_dim(infer, 0, -1, tv_shape_dim(input, -2)));
  if (tv_shape_has_rank(input)) {
    *tv_infer_output_shape(infer, 0) = *input;
    tv_infer_output_shape(infer, 0)->rank -= 2;
  }
  return TV_OK;
}

static tv_status infer_grouped_product(tv_infer *infer) {
  const tv_shape *tokens = tv_infer_shape(infer, 0);
  const tv_shape *weights = tv_infer_shape(infer, 1);
  const bool transposed = tv_node_int(infer->node, "transB") != 0;
  const tv_dim columns = tv_shape_dim(weights, transposed ? 1 : 2);
  for (int input = 0; input < 4; input++) {
    TV_TRY(tv_infer_check_rank(infer, input, input == 1 ? 3 : 2, input == 1 ? 3 : 2));
  }
  TV_TRY(tv_infer_check_dim(infer, 1, transposed ? 2 : 1, tv_shape_dim(tokens, 1)));
  TV_TRY(tv_infer_check_dim(infer, 2, 0, tv_shape_dim(tokens, 0)));
  TV_TRY(tv_infer_check_dim(infer, 3, 0, tv_shape_dim(weights, 0)));
  TV_TRY(tv_infer_check_dim(infer, 3, 1, columns));
  *tv_infer_output_shape(infer, 0) =
      (tv_shape){3, {tv_shape_dim(tokens, 0), tv_shape_dim(tv_infer_shape(infer, 2), 1), columns}};
  return TV_OK;
}

#define REALS(name, flags) TV_PORT(name, TV_FLOATS, 'T', flags)

static const tv_op ops[] = {
    {.name = "Einsum",
     .since = 12,
     .summary = "Multiplies and sums tensors as an equation in Einstein's notation says.",
     .inputs = TV_PORTS(TV_PORT("Inputs", TV_NUMBERS, 'T', TV_VARIADIC)),
     .outputs = TV_PORTS(TV_PORT("Output", TV_NUMBERS, 'T', 0)),
     .attributes = TV_ATTRIBUTES({TV_REQUIRED("equation", STRING)}),
     .infer = infer_einsum},
    {.name = "Det",
     .since = 11,
     .summary = "Computes the determinant of each square matrix.",
     .inputs = TV_PORTS(REALS("X", 0)),
     .outputs = TV_PORTS(REALS("Y", 0)),
     .flags = TV_OP_SENSITIVE,
     .infer = infer_determinant},
    {.name = "GroupedMatMul",
     .since = 29,
     .summary = "Multiplies each row by the matrices of the groups that are chosen for it.",
     .inputs = TV_PORTS(REALS("input", 0), REALS("weights", 0), TV_PORT("group_indices", TV_INDICES, 'I', 0),
                        REALS("bias", TV_OPTIONAL)),
     .outputs = TV_PORTS(REALS("output", 0)),
     .attributes = TV_ATTRIBUTES({TV_INT("transB", 0)}),
     .infer = infer_grouped_product},
};

TV_DEFINE_OPS(einsum, ops);
