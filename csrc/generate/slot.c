#include "generate/slot.h"

#include "cpu/micro/micro.h"
#include "cpu/micro/pages.h"

tv_status tv_fixed_inputs_create(size_t count, const tv_fixed_inputs *earlier, tv_fixed_inputs **out_inputs) {
  tv_fixed_inputs *inputs = tv_allocate(1, sizeof *inputs + count * sizeof(tv_tensor));
  if (!inputs) {
    return tv_out_of_memory();
  }
  inputs->references = 1;
  inputs->count = count;
  for (size_t index = 0; earlier && index < count; index++) {
    inputs->items[index] = earlier->items[index];
    tv_blob_retain(earlier->items[index].storage);
  }
  *out_inputs = inputs;
  return TV_OK;
}

tv_fixed_inputs *tv_fixed_inputs_retain(tv_fixed_inputs *inputs) {
  inputs->references++;
  return inputs;
}

void tv_fixed_inputs_release(tv_fixed_inputs *inputs) {
  if (inputs && --inputs->references == 0) {
    for (size_t index = 0; index < inputs->count; index++) {
      tv_tensor_release(&inputs->items[index]);
    }
    tv_free(inputs);
  }
}

static size_t pages_for(int64_t tokens) {
  return (size_t)tv_divide_up(tokens, TV_PAGE_TOKENS);
}

static tv_status grow_lists(tv_sequence_slot *slot, size_t count) {
  tv_blob **pages = tv_reallocate((void *)slot->pages, count, sizeof *pages);
  slot->pages = pages ? pages : slot->pages;
  char **addresses = pages ? tv_reallocate((void *)slot->addresses, count, sizeof *addresses) : NULL;
  slot->addresses = addresses ? addresses : slot->addresses;
  return addresses ? TV_OK : tv_out_of_memory();
}

static void set_page(tv_sequence_slot *slot, size_t index, tv_blob *page) {
  slot->pages[index] = page;
  slot->addresses[index] = page->data;
  slot->page_count += index == slot->page_count;
}

// Only a page that is partly filled is ever copied.
tv_status tv_slot_make_room(tv_sequence_slot *slot, tv_page_store *store, int64_t tokens) {
  const size_t needed = pages_for(slot->length + tokens);
  TV_TRY(needed > slot->page_count ? grow_lists(slot, needed) : TV_OK);
  for (size_t index = (size_t)(slot->length / TV_PAGE_TOKENS); index < needed; index++) {
    tv_blob *present = index < slot->page_count ? slot->pages[index] : NULL;
    if (present && atomic_load(&present->references) == 1) {
      continue;
    }
    tv_blob *page = NULL;
    TV_TRY(tv_weight_memory_allocate(&store->memory, store->page_bytes, &page));
    if (present) {
      memcpy(page->data, present->data, store->page_bytes);
      tv_blob_release(present);
    }
    set_page(slot, index, page);
  }
  return TV_OK;
}

static tv_status widen(const tv_tensor *given, const int64_t *dims, tv_tensor *out_floats) {
  TV_TRY(tv_tensor_init(out_floats, TV_FLOAT32, 4, dims));
  if (!tv_tensor_same_shape(given, out_floats) || !tv_api_has_numbers(given)) {
    return tv_fail(TV_SHAPE_ERROR, "the first decoder gives a cache of %s where the second takes %s",
                   tv_tensor_phrase(given).text, tv_tensor_phrase(out_floats).text);
  }
  TV_TRY(tv_tensor_allocate(out_floats, NULL));
  tv_tensor_copy(given, out_floats, NULL);
  return TV_OK;
}

static tv_attention_rows rows_of(const tv_tensor *tensor, int64_t head) {
  return (tv_attention_rows){(float *)tensor->data + head * tensor->strides[1],
                             tensor->dims[3] * (int64_t)sizeof(float), TV_FLOAT32};
}

tv_status tv_slot_store(const tv_sequence_slot *slot, const tv_page_layer *layer, int64_t length,
                        const tv_tensor *keys, const tv_tensor *values) {
  tv_tensor wide_keys = {0};
  tv_tensor wide_values = {0};
  tv_status status = widen(keys, (int64_t[]){1, layer->heads, length, layer->depth}, &wide_keys);
  status =
      status ? status : widen(values, (int64_t[]){1, layer->heads, length, layer->value_depth}, &wide_values);
  for (int64_t head = 0; !status && head < layer->heads; head++) {
    const tv_page_span span = {
        layer, slot->addresses, layer->offset + head * tv_tile_bytes(layer), {0, length}};
    tv_micro_get()->pages->store(&span, rows_of(&wide_keys, head), rows_of(&wide_values, head));
  }
  tv_tensor_release(&wide_keys);
  tv_tensor_release(&wide_values);
  return status;
}

// Leaves the fork without a state if cutting the caches would not undo the later tokens.
static tv_status fork_state(const tv_sequence_slot *slot, tv_sequence_slot *fork) {
  if (fork->length == slot->length) {
    return tv_state_copy(slot->state, &fork->state);
  }
  int culprit = 0;
  tv_state *shorter = NULL;
  tv_status status = tv_state_truncate(slot->state, fork->length, &culprit, &shorter);
  if (status && tv_status_code(status) == TV_INPUT_ERROR) {
    tv_status_free(status);
    return TV_OK;
  }
  status = status ? status : tv_state_copy(shorter, &fork->state);
  tv_state_release(shorter);
  return status;
}

static tv_status share_pages(const tv_sequence_slot *slot, tv_sequence_slot *fork) {
  TV_TRY(grow_lists(fork, pages_for(fork->length)));
  for (size_t index = 0; index < pages_for(fork->length); index++) {
    set_page(fork, index, tv_blob_retain(slot->pages[index]));
  }
  return TV_OK;
}

tv_status tv_slot_fork(tv_sequence_slot *slot, int64_t length, tv_sequence_slot **out_slot) {
  *out_slot = NULL;
  if (length < slot->length && !slot->rewinds) {
    return TV_OK;
  }
  tv_sequence_slot *fork = tv_allocate(1, sizeof *fork);
  if (!fork) {
    return tv_out_of_memory();
  }
  *fork = (tv_sequence_slot){
      .length = length, .rewinds = slot->rewinds, .fixed = tv_fixed_inputs_retain(slot->fixed)};
  tv_status status = slot->state ? fork_state(slot, fork) : share_pages(slot, fork);
  if (status || (slot->state && !fork->state)) {
    tv_slot_release(fork);
    return status;
  }
  *out_slot = fork;
  return TV_OK;
}

void tv_slot_release(tv_sequence_slot *slot) {
  if (!slot) {
    return;
  }
  for (size_t index = 0; index < slot->page_count; index++) {
    tv_blob_release(slot->pages[index]);
  }
  tv_free((void *)slot->pages);
  tv_free((void *)slot->addresses);
  tv_state_release(slot->state);
  tv_fixed_inputs_release(slot->fixed);
  tv_free(slot);
}

int64_t tv_slot_length(const tv_sequence_slot *slot) {
  return slot->length;
}
