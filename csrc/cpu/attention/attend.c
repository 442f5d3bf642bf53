// Chooses how attention runs, and describes its heads for cpu/micro/attention.h.
#include "cpu/attention/attend_copies.h"
#include "cpu/attention/attend_tasks.h"
#include "cpu/common/convert.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "cpu/common/scratch.h"
#include "cpu/common/staging.h"
#include "cpu/matmul/batched.h"

enum { LANES_PER_ROW = 3 };  // a single query takes about as long as this many lanes of a panel

bool tv_attention_has_narrow_cache(const tv_attention *attention) {
  return attention->key->dtype != TV_FLOAT32 || attention->value->dtype != TV_FLOAT32;
}

size_t tv_attention_room_bytes(const tv_attention *attention, int64_t queries) {
  return tv_staging_bytes(attention->query, TV_FLOAT32, queries * tv_size_from_end(attention->query, 1)) +
         tv_staging_bytes(attention->output, TV_FLOAT32, queries * tv_size_from_end(attention->output, 1));
}

static bool goes_by_rows(const tv_micro *micro, int64_t queries) {
  return queries * LANES_PER_ROW <= micro->width;
}

const char *tv_attention_queries_obstacle(int64_t queries) {
  return goes_by_rows(tv_micro_get(), queries)
             ? "not int8: so few queries read the floats faster than they could round them"
             : NULL;
}

static int64_t window_size(const tv_node *node, const char *name) {
  const tv_attribute *size = tv_node_attribute(node, name);
  return size != NULL && size->integer >= 0 ? tv_min(size->integer, TV_NO_WINDOW) : TV_NO_WINDOW;
}

tv_attention_options tv_attention_read_options(const tv_node *node, int64_t depth) {
  return (tv_attention_options){
      .scale = tv_node_attribute(node, "scale") ? tv_node_float(node, "scale") : 1 / sqrt((double)depth),
      .softcap = fmaxf(tv_node_float(node, "softcap"), 0),
      .left_window = window_size(node, "left_window_size"),
      .right_window = window_size(node, "right_window_size"),
      .guard = TV_GUARD_EMPTY_ROWS,
  };
}

size_t tv_attend_resize(tv_resize *resize, const tv_attention *attention) {
  const tv_micro *micro = tv_micro_get();
  const tv_tensor *output = attention->output;
  const int64_t keys = tv_size_from_end(attention->value, 2);
  const int64_t depth = tv_size_from_end(attention->query, 1);
  const int64_t value_depth = tv_size_from_end(output, 1);
  const size_t offset = tv_scratch_reserve(resize, 0);
  const char *not_int8 = NULL;
  if (attention->is_plain) {
    resize->worker_scratch_bytes = tv_attend_plain_bytes(attention);
    resize->algorithm = "plain attention";
    not_int8 = "not int8: its scores are an output, or its values are float64";
  } else if (goes_by_rows(micro, tv_size_from_end(output, 2))) {
    tv_attend_rows_resize(resize, attention);
    resize->algorithm = "attention by rows";
    not_int8 = tv_attention_queries_obstacle(tv_size_from_end(output, 2));
  } else {
    tv_attend_panels_resize(resize, attention);
    not_int8 = attention->may_round ? tv_attention_integers_obstacle(attention) : NULL;
  }
  resize->not_int8 = attention->may_round ? not_int8 : NULL;
  resize->flops = 2 * (double)tv_dims_product(output->dims, 0, output->rank - 1) * (double)keys *
                  (double)(depth + value_depth);
  return offset;
}

void tv_resize_ask_dense_rows(tv_resize *resize, int input) {
  tv_tensor *tensor = input < resize->input_count ? resize->inputs[input] : NULL;
  if (tensor != NULL && tv_size_from_end(tensor, 1) > 1 && tv_stride_from_end(tensor, 1) != 1) {
    tv_tensor_set_order(tensor, tv_order_row_major());
  }
}

// A mask that is broadcast along the keys can stay as it is. Wide integers and doubles are faster to read as
// float32.
void tv_resize_accept_mask(tv_resize *resize, int input, bool plain) {
  tv_tensor *mask = resize->inputs[input];
  if (mask->dtype != TV_FLOAT32 && tv_dtype_size(mask->dtype) >= sizeof(float) && !plain) {
    mask->dtype = TV_FLOAT32;
    tv_tensor_set_order(mask, tv_order_row_major());
  }
  if (tv_stride_from_end(mask, 1) != 0) {
    tv_resize_ask_dense_rows(resize, input);
  }
}

// A graph's output has to be row-major in the end.
void tv_resize_interleave_heads(const tv_resize *resize) {
  tv_tensor *output = resize->outputs[0];
  if (output->rank >= 4 && resize->node->outputs[0]->output_count == 0) {
    tv_order order = tv_order_row_major();
    order.axes[output->rank - 3] = output->rank - 2;
    order.axes[output->rank - 2] = output->rank - 3;
    tv_tensor_set_order(output, order);
  }
}

int64_t tv_attention_offset(const tv_attention *attention, const tv_tensor *tensor, int64_t head) {
  int64_t offset = 0;
  for (int place = 3; head > 0; place++) {
    const int64_t size = tv_size_from_end(attention->output, place);
    const int64_t own = tv_size_from_end(tensor, place);
    const int64_t index = head % size;
    offset += (own == size ? index : index / (size / own)) * tv_stride_from_end(tensor, place);
    head /= size;
  }
  return offset;
}

int64_t tv_attention_shared_heads(const tv_attention *attention) {
  const int64_t heads = tv_size_from_end(attention->key, 3);
  return heads == tv_size_from_end(attention->value, 3) ? heads : tv_size_from_end(attention->output, 3);
}

tv_key_extent tv_attention_extent(const tv_attention *attention, int64_t head) {
  tv_key_extent extent = attention->extents != NULL
                             ? attention->extents[head / tv_size_from_end(attention->output, 3)]
                             : attention->extent;
  extent.count = tv_clamp(extent.count, 0, tv_size_from_end(attention->value, 2));
  return extent;
}

int64_t tv_attention_first_key(const tv_attention *attention, tv_key_extent extent) {
  return tv_clamp(extent.position - attention->options.left_window, 0, extent.count);
}

tv_tensor tv_heads_view(const tv_tensor *tensor, int64_t heads) {
  tv_tensor view = *tensor;
  if (tensor->rank == 3) {
    const int64_t depth = tensor->dims[2] / heads;
    view.rank = 4;
    view.dims[1] = heads;
    view.dims[2] = tensor->dims[1];
    view.dims[3] = depth;
    view.strides[1] = depth * tensor->strides[2];
    view.strides[2] = tensor->strides[1];
    view.strides[3] = tensor->strides[2];
  }
  return view;
}

void tv_cache_carry(const tv_tensor *past, const tv_tensor *present, tv_team *team) {
  const tv_tensor start = tv_narrowed(present, 2, 0, past->dims[2]);
  if (start.data != past->data || !tv_tensor_same_layout(past, &start)) {
    tv_tensor_copy(past, &start, team);
  }
}

void *tv_attention_address(const tv_attention *attention, const tv_tensor *tensor, int64_t head,
                           int64_t row) {
  return tv_real_address(tensor->data, tensor->dtype,
                         tv_attention_offset(attention, tensor, head) + row * tv_stride_from_end(tensor, 2));
}

static tv_attention_rows head_rows(const tv_attention *attention, const tv_tensor *tensor, int64_t head) {
  const int64_t size = tensor->dtype == TV_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
  return (tv_attention_rows){tv_attention_address(attention, tensor, head, 0),
                             tv_stride_from_end(tensor, 2) * size, tensor->dtype};
}

void tv_attention_take_queries(const tv_attention *attention, tv_attention_head *head, tv_span queries) {
  head->query_count = queries.end - queries.first;
  head->queries.data = tv_attention_row(head->queries, queries.first);
  head->output = tv_real_address(head->output, attention->output->dtype, queries.first * head->output_stride);
  head->band_first += queries.first;
  head->band_end += queries.first;
  for (tv_attention_mask *mask = head->masks; mask < head->masks + head->mask_count; mask++) {
    mask->data =
        (const char *)mask->data + queries.first * mask->query_stride * (int64_t)tv_dtype_size(mask->dtype);
  }
}

tv_attention_head tv_attention_describe(const tv_attention *attention, int64_t head, int64_t first,
                                        int64_t end) {
  const tv_key_extent extent = tv_attention_extent(attention, head);
  tv_attention_head result = {
      .first_key = tv_attention_first_key(attention, extent),
      .key_count = extent.count,
      .depth = tv_size_from_end(attention->query, 1),
      .value_depth = tv_size_from_end(attention->output, 1),
      .queries = head_rows(attention, attention->query, head),
      .keys = head_rows(attention, attention->key, head),
      .values = head_rows(attention, attention->value, head),
      .output = tv_attention_address(attention, attention->output, head, 0),
      .output_stride = tv_stride_from_end(attention->output, 2),
      .band_first = extent.position - attention->options.left_window,
      .band_end = extent.position + attention->options.right_window + 1,
      .band_adds = attention->options.hides_by_adding,
      .scale = (float)attention->options.scale,
      .softcap = attention->options.softcap,
      .sink = attention->sinks ? attention->sinks[head % tv_size_from_end(attention->output, 3)] : -INFINITY,
      .mask_count = attention->mask_count,
      // A sum over no keys at all is zero.
      .guard = extent.count > 0 ? attention->options.guard : TV_GUARD_ALL,
  };
  for (int index = 0; index < attention->mask_count; index++) {
    const tv_score_mask *mask = &attention->masks[index];
    const int64_t stride = tv_stride_from_end(mask->tensor, 2);
    const int64_t offset = tv_attention_offset(attention, mask->tensor, head);
    const char *data = (char *)mask->tensor->data + offset * (int64_t)tv_dtype_size(mask->tensor->dtype);
    result.masks[index] = (tv_attention_mask){
        mask->kind, attention->options.hides_by_adding, mask->fill, mask->tensor->dtype, data,
        stride,     tv_stride_from_end(mask->tensor, 1)};
  }
  tv_attention_take_queries(attention, &result, (tv_span){first, end});
  return result;
}

void tv_attention_stage(const tv_attention *attention, tv_attention_head *head, float *room) {
  if (attention->output->dtype != TV_FLOAT32) {
    head->output = room;
    head->output_stride = head->value_depth;
    room += head->query_count * head->value_depth;
  }
  if (head->queries.dtype != (head->kernel != NULL ? head->kernel->a : TV_FLOAT32)) {
    for (int64_t query = 0; query < head->query_count; query++) {
      tv_cpu_convert(head->depth, head->queries.dtype, tv_attention_row(head->queries, query), TV_FLOAT32,
                     room + query * head->depth);
    }
    head->queries = (tv_attention_rows){room, head->depth * (int64_t)sizeof(float), TV_FLOAT32};
    head->next_query_count = 0;
  }
}

void tv_attention_deliver(const tv_attention *attention, const tv_attention_head *head, int64_t index,
                          int64_t first) {
  for (int64_t query = 0; attention->output->dtype != TV_FLOAT32 && query < head->query_count; query++) {
    tv_cpu_convert(head->value_depth, TV_FLOAT32, head->output + query * head->output_stride,
                   attention->output->dtype,
                   tv_attention_address(attention, attention->output, index, first + query));
  }
}

void tv_attend(const tv_call *call, const tv_attention *attention) {
  const tv_tensor *output = attention->output;
  if (tv_tensor_count(output) == 0) {
    return;
  }
  (goes_by_rows(tv_micro_get(), tv_size_from_end(output, 2)) ? tv_attend_rows : tv_attend_panels)(call,
                                                                                                  attention);
}
