// Follows what each value is made from. In a batch, the length that a graph is told is the longest
// sequence's, and in a chunk it is not yet the prompt's. Masks may know it, since they only set one place
// against another. Whatever else does would give a sequence other logits than it has alone.
#include "generate/liberties.h"

#include "ops/paged_attention.h"
#include "passes/rewrite/query.h"

enum {
  TOKENS = 1 << 0,
  POSITIONS = 1 << 1,
  LENGTH = 1 << 2,
  // These two say what a value is, and do not pass on to all that is made from it.
  TABLE = 1 << 3,   // The first rows of a constant, as many as the length.
  PLACES = 1 << 4,  // Indices that count the padding too.
  // These two spoil a mask as well.
  FROM_START = 1 << 5,  // It treats some places apart, as blocks or a prefix that is always seen.
  LOOKS_AHEAD = 1 << 6,
  // A choice by how long the text is, as LongRoPE's between its two tables.
  CHOICE = 1 << 7,
};

typedef struct study {
  const int64_t *sizes;  // All but those that follow from the length.
  uint8_t *marks;        // By the values' ids.
} study;

static bool is_any_of(const tv_node *node, const char *const *ops) {
  while (*ops && !tv_node_has_op(node, *ops)) {
    ops++;
  }
  return *ops != NULL;
}

#define IS_ANY_OF(node, ...) is_any_of(node, (const char *const[]){__VA_ARGS__, NULL})

static bool is_settled(const study *found, const tv_fact *fact) {
  bool is = fact->elements != NULL;
  for (int64_t index = 0, element = 0; is && index < tv_fact_count(fact); index++) {
    is = tv_dim_evaluate(fact->elements[index], found->sizes, &element);
  }
  return is;
}

static unsigned marks_of(const study *found, const tv_value *value) {
  if (value == NULL || tv_value_constant(value) || is_settled(found, &value->fact)) {
    return 0;
  }
  const unsigned marks = value->producer || value->is_input ? found->marks[value->id] : LENGTH;
  const bool chooses = (marks & (LENGTH | TOKENS)) == LENGTH && tv_value_dtype(value) == TV_BOOL &&
                       tv_fact_count(&value->fact) == 1;
  return marks | (chooses ? CHOICE : 0);
}

static bool is_table(const tv_node *node) {
  enum { DATA, STARTS, STEPS = 4 };
  double start = 1;
  double step = 1;
  return tv_node_has_op(node, "Slice") && tv_value_constant(tv_node_input(node, DATA)) &&
         tv_value_number(tv_node_input(node, STARTS), &start) && start == 0 &&
         (!tv_node_input(node, STEPS) || (tv_value_number(tv_node_input(node, STEPS), &step) && step == 1));
}

// What one operand passes on. `others` has the marks of the rest.
static unsigned passed_on(const tv_node *node, int index, unsigned marks, unsigned others) {
  if (node->op == &tv_paged_attention && index >= TV_PAGED_MASKS) {
    return marks & (FROM_START | LOOKS_AHEAD);
  }
  if (IS_ANY_OF(node, "Cast", "Reshape", "Squeeze", "Unsqueeze", "Expand") && index == 0) {
    return marks;
  }
  if ((marks & TABLE) && !(tv_node_has_op(node, "Gather") && index == 0 && (others & POSITIONS))) {
    marks |= LENGTH;
  }
  const bool stands_alone = (marks & PLACES) && !(others & (LENGTH | POSITIONS));
  if (stands_alone && IS_ANY_OF(node, "Add", "Sub")) {
    return marks & ~TABLE;
  }
  const bool singles_out =
      IS_ANY_OF(node, "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Div", "Mod") ||
      (tv_node_has_op(node, "Gather") && index == 1);
  if (stands_alone && singles_out) {
    marks |= FROM_START;
  }
  return marks & ~(TABLE | PLACES);
}

static bool may_be_causal(const tv_node *attention) {
  bool may = tv_node_int(attention, "right_window_size") == 0;
  for (int index = TV_PAGED_MASKS; index < attention->input_count; index++) {
    const tv_value *mask = tv_node_input(attention, index);
    may |= mask && tv_value_shape(mask)->rank >= 2 && !tv_dim_is(tv_shape_dim(tv_value_shape(mask), -2), 1);
  }
  return may;
}

// As the highest position of a whole batch is.
static bool sums_up_positions(const study *found, const tv_node *node) {
  const tv_value *input = tv_node_input(node, 0);
  const tv_value *output = tv_node_output(node, 0);
  return (marks_of(found, input) & (POSITIONS | TOKENS)) == POSITIONS && output &&
         tv_fact_count(&input->fact) < 0 && tv_fact_count(&output->fact) >= 0;
}

static unsigned mark_node(const study *found, const tv_node *node) {
  if (IS_ANY_OF(node, "Shape", "Size")) {
    return LENGTH;  // unless its elements are settled
  }
  const int count = node->input_count + node->capture_count;
  unsigned marks = sums_up_positions(found, node) ? LENGTH | CHOICE : 0;
  for (int index = 0; index < count; index++) {
    // Only what an operator of two operands passes on depends on the other.
    const unsigned others = count == 2 ? marks_of(found, node->inputs[1 - index].value) : 0;
    marks |= passed_on(node, index, marks_of(found, node->inputs[index].value), others);
  }
  if (node->op == &tv_paged_attention) {
    return marks | (may_be_causal(node) ? 0 : LOOKS_AHEAD);
  }
  if (marks == LENGTH && is_table(node)) {
    return TABLE;
  }
  return marks | ((marks & LENGTH) && tv_node_has_op(node, "Range") ? PLACES : 0);
}

static void mark_inputs(const tv_reader *reader, const tv_graph *graph, int64_t *sizes, uint8_t *marks) {
  enum { ANY_SIZE = 2 };
  tv_dims_unbind(graph->dims, sizes);
  for (size_t index = 0; index < graph->inputs.count; index++) {
    const tv_value *input = graph->inputs.items[index];
    const tv_input_role role = reader->inputs[index].role;
    const bool is_past = role == TV_ROLE_PAGED || role == TV_ROLE_CARRIED;
    const int length_axis = is_past ? reader->pairing->blank->items[reader->inputs[index].pair].axis
                            : role == TV_ROLE_MASK ? 1
                                                   : TV_NO_AXIS;
    for (int axis = 0; axis < tv_value_shape(input)->rank; axis++) {
      if (axis != length_axis) {
        tv_dim_bind(tv_value_shape(input)->dims[axis], ANY_SIZE, sizes);
      }
    }
    marks[input->id] = role == TV_ROLE_TOKENS                                          ? TOKENS
                       : role == TV_ROLE_POSITIONS || role == TV_ROLE_SHARED_POSITIONS ? POSITIONS
                       : role == TV_ROLE_MASK                                          ? LENGTH
                                                                                       : 0;
  }
  tv_dims_evaluate(graph->dims, sizes);
}

// The graph sees a shorter sequence as transformers pads it, at its start. Its masks must be told so.
static bool knows_of_padding(const tv_reader *reader, const tv_graph *graph) {
  bool has_masks = false;
  TV_FOR_EACH_NODE (node, graph) {
    has_masks |= node->op == &tv_paged_attention && tv_node_input(node, TV_PAGED_MASKS);
  }
  return (!has_masks || tv_reader_find(reader, TV_ROLE_MASK)) &&
         !tv_reader_find(reader, TV_ROLE_SHARED_POSITIONS);
}

static bool is_causal(const tv_reader *reader, const tv_graph *graph) {
  bool is = reader->decoding.cache_count > 0;
  TV_FOR_EACH_NODE (node, graph) {
    is &= node->op != &tv_paged_attention || tv_node_int(node, "right_window_size") == 0;
  }
  return is;
}

tv_status tv_find_liberties(const tv_reader *reader, tv_liberties *out_liberties) {
  const tv_graph *graph = tv_program_graph(reader->variant->program);
  int64_t *sizes = tv_allocate(tv_dims_count(graph->dims), sizeof *sizes);
  const study found = {sizes, tv_allocate((size_t)graph->value_count, sizeof *found.marks)};
  const bool has_memory = sizes && found.marks;
  if (has_memory) {
    mark_inputs(reader, graph, sizes, found.marks);
    TV_FOR_EACH_NODE (node, graph) {
      const unsigned marks = mark_node(&found, node);
      for (int index = 0; index < node->output_count; index++) {
        if (node->outputs[index]) {
          found.marks[node->outputs[index]->id] = (uint8_t)marks;
        }
      }
    }
    const unsigned marks = marks_of(&found, graph->outputs.items[reader->logits].value);
    *out_liberties =
        (tv_liberties){.pads = !(marks & (LENGTH | FROM_START)) && knows_of_padding(reader, graph),
                       .splits = !(marks & (LOOKS_AHEAD | CHOICE)),
                       .is_causal = is_causal(reader, graph)};
  }
  tv_free(sizes);
  tv_free(found.marks);
  return has_memory ? TV_OK : tv_out_of_memory();
}
