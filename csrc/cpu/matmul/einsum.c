// Einsum as a chain of batched matrix products.
//
// An operand is a stride for each label, which makes transposes, diagonals and broadcasts free. Two operands
// are contracted at a time, from the left. Their labels fall into four groups: batch, rows, columns and
// depth. An operand is read in place if each group is one evenly spaced run in it, and is copied otherwise. A
// label that only one operand has, and that nobody needs later, is first summed away by a product with ones.
#include "ops/einsum.h"

#include "base/checked.h"
#include "base/memory.h"
#include "cpu/common/movement.h"
#include "cpu/gemm/gemm.h"

typedef uint64_t label_set;

#define LABEL(label) ((label_set)1 << (label))

// Where an operand lies: in an input, counted from 0, or in one of these.
enum { IN_SCRATCH = -1, IN_OUTPUT = -2, IN_ONE = -3 };

typedef struct location {
  int home;
  size_t offset;  // In bytes.
  tv_dtype dtype;
} location;

typedef struct operand {
  location place;
  label_set labels;  // Without those on which its size is 1.
  int64_t strides[TV_EINSUM_LABELS];
} operand;

typedef struct group {
  int count;
  int labels[TV_EINSUM_LABELS];
} group;

typedef struct factor {
  location place;
  // If `copied`, `source` is read from `origin` into `place`, densely.
  bool copied;
  location origin;
  tv_tensor source;
} factor;

typedef struct contraction {
  tv_gemm gemm;  // Without addresses.
  tv_gemm_stack stack;
  factor factors[2];
  location result;
} contraction;

typedef struct einsum_plan {
  contraction *steps;
  int step_count;  // 0 if a sum is empty, and the output all zeros.
} einsum_plan;

typedef struct planner {
  tv_resize *resize;
  einsum_plan *plan;
  tv_dtype dtype;  // Of partial results.
  int64_t sizes[TV_EINSUM_LABELS];
  group order;  // Of the labels within a group: as in the output, and then as in the inputs.
} planner;

static void extend(group *whole, const group *part, label_set wanted) {
  for (int index = 0; index < whole->count; index++) {
    wanted &= ~LABEL(whole->labels[index]);
  }
  for (int index = 0; index < part->count; index++) {
    if (wanted & LABEL(part->labels[index])) {
      whole->labels[whole->count++] = part->labels[index];
      wanted &= ~LABEL(part->labels[index]);
    }
  }
}

static group list_labels(const planner *p, label_set first, label_set second, label_set third) {
  group list = {0};
  extend(&list, &p->order, first);
  extend(&list, &p->order, second);
  extend(&list, &p->order, third);
  return list;
}

static int64_t size_of(const planner *p, label_set labels) {
  int64_t size = 1;
  for (int label = 0; label < TV_EINSUM_LABELS; label++) {
    size *= labels & LABEL(label) ? p->sizes[label] : 1;
  }
  return size;
}

// Whether the labels together are one run with one stride.
static bool find_run(const planner *p, const operand *x, label_set labels, int64_t *out_stride) {
  const group list = list_labels(p, labels, 0, 0);
  *out_stride = list.count > 0 ? x->strides[list.labels[list.count - 1]] : 1;
  for (int index = 1; index < list.count; index++) {
    if (x->strides[list.labels[index - 1]] != x->strides[list.labels[index]] * p->sizes[list.labels[index]]) {
      return false;
    }
  }
  return true;
}

// Makes `x` dense over the list of labels, in scratch memory unless it is the output.
static tv_status lay_out(planner *p, const group *list, bool is_output, tv_dtype dtype, operand *x,
                         tv_tensor *out_tensor) {
  int64_t dims[TV_EINSUM_LABELS];
  for (int axis = 0; axis < list->count; axis++) {
    dims[axis] = p->sizes[list->labels[axis]];
  }
  TV_TRY(tv_status_context(tv_tensor_init(out_tensor, dtype, list->count, dims), "a partial result"));
  *x = (operand){
      .place = {is_output ? IN_OUTPUT : IN_SCRATCH, is_output ? 0 : p->resize->scratch_bytes, dtype}};
  for (int axis = 0; axis < list->count; axis++) {
    x->labels |= LABEL(list->labels[axis]);
    x->strides[list->labels[axis]] = out_tensor->strides[axis];
  }
  p->resize->scratch_bytes +=
      is_output ? 0 : (size_t)tv_round_up((int64_t)tv_tensor_bytes(out_tensor), TV_ALIGNMENT);
  return TV_OK;
}

// Finds the strides of a factor's rows and columns, after arranging a copy if need be, which `x` then
// describes.
static tv_status place_factor(planner *p, operand *x, const label_set groups[3], bool needs_dense_rows,
                              factor *out_factor, int64_t out_strides[2]) {
  if (!find_run(p, x, groups[1], &out_strides[0]) || !find_run(p, x, groups[2], &out_strides[1]) ||
      (needs_dense_rows && out_strides[1] != 1)) {
    const operand original = *x;
    const group list = list_labels(p, groups[0], groups[1], groups[2]);
    TV_TRY(lay_out(p, &list, false, original.place.dtype, x, &out_factor->source));
    for (int axis = 0; axis < list.count; axis++) {
      out_factor->source.strides[axis] = original.strides[list.labels[axis]];
    }
    out_factor->copied = true;
    out_factor->origin = original.place;
    out_strides[0] = size_of(p, groups[2]);
    out_strides[1] = 1;
  }
  out_factor->place = x->place;
  return TV_OK;
}

static tv_status contract(planner *p, operand a, operand b, label_set kept, bool is_last,
                          operand *out_result) {
  // The rows should come before the columns, so that the output is row-major more often.
  const group free_labels = list_labels(p, (a.labels ^ b.labels) & kept, 0, 0);
  if (b.place.home != IN_ONE && free_labels.count > 0 && (b.labels & LABEL(free_labels.labels[0]))) {
    const operand first = a;
    a = b;
    b = first;
  }
  const label_set batch = a.labels & b.labels & kept;
  const label_set rows = a.labels & ~b.labels & kept;
  const label_set columns = b.labels & ~a.labels & kept;
  const label_set depth = (a.labels | b.labels) & ~kept;
  contraction *step = &p->plan->steps[p->plan->step_count++];
  const group list = list_labels(p, batch, rows, columns);
  tv_tensor result;
  TV_TRY(lay_out(p, &list, is_last, is_last ? p->resize->outputs[0]->dtype : p->dtype, out_result, &result));
  step->result = out_result->place;
  int64_t a_strides[2];
  int64_t b_strides[2];
  TV_TRY(place_factor(p, &a, (label_set[]){batch, rows, depth}, true, &step->factors[0], a_strides));
  TV_TRY(place_factor(p, &b, (label_set[]){batch, depth, columns}, false, &step->factors[1], b_strides));
  step->stack.rank = __builtin_popcountll(batch);
  for (int axis = 0; axis < step->stack.rank; axis++) {
    const int label = list.labels[axis];
    step->stack.axes[axis] = (struct tv_gemm_axis){.size = p->sizes[label],
                                                   .a = a.strides[label] * tv_real_size(a.place.dtype),
                                                   .b = b.strides[label] * tv_real_size(b.place.dtype),
                                                   .c = result.strides[axis] * tv_real_size(result.dtype)};
  }
  step->gemm = (tv_gemm){.rows = size_of(p, rows),
                         .columns = size_of(p, columns),
                         .depth = size_of(p, depth),
                         .a = {a.place.dtype, NULL, {a_strides[0], NULL}},
                         .b = tv_gemm_strided(b.place.dtype, NULL, b_strides[0], b_strides[1]),
                         .c = {result.dtype, NULL, {size_of(p, columns), NULL}}};
  tv_gemm_plan_step(p->resize, &step->gemm);
  p->resize->flops += 2 * (double)tv_tensor_count(&result) * (double)step->gemm.depth;
  return TV_OK;
}

static tv_status sum_away(planner *p, label_set kept, bool is_last, operand *x) {
  return x->labels & ~kept ? contract(p, *x, (operand){.place = {IN_ONE, 0, p->dtype}}, kept, is_last, x)
                           : TV_OK;
}

// Reads an input or, after the last of them, the output.
static operand read_operand(planner *p, int index, tv_einsum_term *out_term) {
  const tv_resize *resize = p->resize;
  const tv_tensor *tensor = index < resize->input_count ? resize->inputs[index] : resize->outputs[0];
  tv_status_free(tv_einsum_read_term(resize->infer, index, out_term));  // Inference has accepted it.
  operand x = {.place = {index, 0, tensor->dtype}};
  group list = {0};
  for (int axis = 0; axis < out_term->rank; axis++) {
    const int label = out_term->labels[axis];
    if (tensor->dims[axis] != 1) {
      p->sizes[label] = tensor->dims[axis];
      x.labels |= LABEL(label);
      x.strides[label] += tensor->strides[axis];
      list.labels[list.count++] = label;
    }
  }
  extend(&p->order, &list, x.labels);
  return x;
}

static tv_status plan_chain(planner *p, operand *operands, label_set output, operand *out_result) {
  const int count = p->resize->input_count;
  *out_result = operands[0];
  for (int next = 1; next < count; next++) {
    label_set kept = output;
    for (int later = next + 1; later < count; later++) {
      kept |= operands[later].labels;
    }
    TV_TRY(sum_away(p, kept | operands[next].labels, false, out_result));
    TV_TRY(sum_away(p, kept | out_result->labels, false, &operands[next]));
    TV_TRY(contract(p, *out_result, operands[next], kept, next + 1 == count, out_result));
  }
  return sum_away(p, output, true, out_result);
}

static tv_status resize_einsum(tv_resize *resize) {
  const int count = resize->input_count;
  tv_tensor *output = resize->outputs[0];
  planner p = {.resize = resize, .plan = resize->plan, .dtype = tv_gemm_sum_dtype(output->dtype)};
  tv_einsum_term output_term;
  const label_set output_labels = read_operand(&p, count, &output_term).labels;
  operand *operands = TV_REGION_NEW(resize->region, operand, count);
  p.plan->steps = TV_REGION_NEW(resize->region, contraction, 3 * count);
  if (!operands || !p.plan->steps) {
    return tv_out_of_memory();
  }
  for (int input = 0; input < count; input++) {
    if (tv_tensor_count(resize->inputs[input]) == 0) {
      return TV_OK;
    }
    tv_einsum_term term;
    operands[input] = read_operand(&p, input, &term);
  }
  resize->flops = 0;
  operand result;
  TV_TRY(plan_chain(&p, operands, output_labels, &result));
  for (int axis = 0; axis < output->rank; axis++) {
    output->strides[axis] = output->dims[axis] > 1 ? result.strides[output_term.labels[axis]] : 1;
  }
  if (p.plan->step_count == 0) {
    tv_resize_view(resize, 0, 0, 0);
  }
  return TV_OK;
}

static void *locate(const tv_call *call, location place) {
  static const float float_one = 1;
  static const double double_one = 1;
  static const int64_t integer_one = 1;
  const tv_dtype dtype = place.dtype;
  switch (place.home) {
    case IN_SCRATCH:
      return (char *)call->scratch + place.offset;
    case IN_OUTPUT:
      return call->outputs[0]->data;
    case IN_ONE:
      if (dtype == TV_INT64) {
        return (void *)&integer_one;
      }
      return dtype == TV_FLOAT32 ? (void *)&float_one : (void *)&double_one;
    default:
      return call->inputs[place.home]->data;
  }
}

static void copy_factor(const tv_call *call, const factor *x) {
  tv_tensor source = x->source;
  tv_tensor target = x->source;
  tv_tensor_set_order(&target, tv_order_row_major());
  source.data = locate(call, x->origin);
  target.data = locate(call, x->place);
  tv_tensor_copy(&source, &target, call->team);
}

static tv_status run_einsum(const tv_call *call) {
  const einsum_plan *plan = call->plan;
  if (plan->step_count == 0) {
    tv_fill_with(call->outputs[0], NULL, call->team);
  }
  for (const contraction *step = plan->steps; step < plan->steps + plan->step_count; step++) {
    for (int side = 0; side < 2; side++) {
      if (step->factors[side].copied) {
        copy_factor(call, &step->factors[side]);
      }
    }
    tv_gemm gemm = step->gemm;
    gemm.a.data = locate(call, step->factors[0].place);
    gemm.b.data = locate(call, step->factors[1].place);
    gemm.c.data = locate(call, step->result);
    tv_gemm_lend(&gemm, call);
    tv_gemm_run(&gemm, &step->stack);
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "Einsum",
     .strided_inputs = TV_ALL_INPUTS,
     .plan_size = sizeof(einsum_plan),
     .resize = resize_einsum,
     .run = run_einsum},
};

TV_DEFINE_KERNELS(einsum, kernels);
