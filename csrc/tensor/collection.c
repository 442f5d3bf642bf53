// A loop that appends to a sequence would copy its list on every pass. So a list has room to spare, and a
// longer sequence shares it with the shorter ones, which never look past their own count.
#include "tensor/collection.h"

#include "base/memory.h"

// Keeping one item, in simple operations and apart from its elements.
#define ITEM_COST 64

typedef struct owned_collection {
  tv_collection collection;
  tv_blob *lender;  // The collection whose list this one shares; NULL if the list is its own, below.
  int64_t capacity;
  _Atomic int64_t filled;
  tv_tensor items[];
} owned_collection;

static void destroy_collection(void *owner) {
  owned_collection *owned = owner;
  for (int64_t i = atomic_load(&owned->filled) - 1; i >= 0; i--) {
    tv_tensor_release(&owned->items[i]);
  }
  tv_blob_release(owned->lender);
  tv_free(owned);
}

// The items exist already, so twice their size cannot overflow.
static size_t size_with(int64_t capacity) {
  return sizeof(owned_collection) + (size_t)capacity * sizeof(tv_tensor);
}

// Takes over `owned`.
static tv_status wrap(tv_kind kind, tv_dtype dtype, owned_collection *owned, tv_tensor *out_value) {
  tv_blob *storage = NULL;
  TV_TRY(tv_blob_wrap(&owned->collection, size_with(owned->capacity), destroy_collection, owned, &storage));
  *out_value = (tv_tensor){.kind = kind, .dtype = dtype, .data = storage->data, .storage = storage};
  return TV_OK;
}

// As tv_tensor_keep, but numbers that have to be copied are copied by the team. Release the item in any case.
static tv_status keep_item(const tv_tensor *item, tv_allocator *allocator, tv_team *team,
                           tv_tensor *out_item) {
  if (item->kind != TV_TENSOR || item->dtype == TV_STRING || item->device != NULL ||
      (item->storage != NULL && tv_tensor_is_dense(item))) {
    return tv_tensor_keep(item, allocator, out_item);
  }
  TV_TRY(tv_tensor_init(out_item, item->dtype, item->rank, item->dims));
  TV_TRY(tv_tensor_allocate(out_item, allocator));
  tv_tensor_copy(item, out_item, team);
  return tv_team_outcome(team);
}

static tv_status create(tv_kind kind, tv_dtype dtype, tv_collection items, int64_t capacity,
                        tv_allocator *allocator, tv_team *team, tv_tensor *out_value) {
  owned_collection *owned = tv_allocate(1, size_with(capacity));
  if (owned == NULL) {
    return tv_out_of_memory();
  }
  owned->collection = (tv_collection){items.count, owned->items};
  owned->capacity = capacity;
  atomic_init(&owned->filled, items.count);
  tv_pace pace = {.team = team};
  for (int64_t i = 0; i < items.count; i++) {
    tv_status status = tv_pace_stops(&pace, ITEM_COST + tv_tensor_count(&items.items[i]))
                           ? tv_team_outcome(team)
                           : keep_item(&items.items[i], allocator, team, &owned->items[i]);
    if (status != TV_OK) {
      atomic_store(&owned->filled, i + 1);
      destroy_collection(owned);
      return status;
    }
  }
  return wrap(kind, dtype, owned, out_value);
}

tv_status tv_collection_create(tv_kind kind, tv_dtype dtype, const tv_tensor *items, int64_t count,
                               tv_allocator *allocator, tv_team *team, tv_tensor *out_value) {
  return create(kind, dtype, (tv_collection){count, items}, count, allocator, team, out_value);
}

// Claims the place after the sequence's last item, unless there is none or a longer sequence has it. Returns
// the storage of the list, or NULL.
static tv_blob *claim_next_place(const tv_tensor *sequence) {
  if (sequence->storage == NULL) {
    return NULL;
  }
  const owned_collection *owned = sequence->data;
  tv_blob *list = owned->lender != NULL ? owned->lender : sequence->storage;
  owned_collection *holder = list->data;
  int64_t count = owned->collection.count;
  return count < holder->capacity && atomic_compare_exchange_strong(&holder->filled, &count, count + 1)
             ? list
             : NULL;
}

static tv_status extend(tv_blob *list, const tv_tensor *sequence, const tv_tensor *item,
                        tv_allocator *allocator, tv_team *team, tv_tensor *out_value) {
  owned_collection *holder = list->data;
  int64_t count = tv_collection_of(sequence)->count;
  TV_TRY(keep_item(item, allocator, team, &holder->items[count]));
  owned_collection *longer = tv_allocate(1, sizeof *longer);
  if (longer == NULL) {
    return tv_out_of_memory();
  }
  longer->collection = (tv_collection){count + 1, holder->items};
  longer->lender = tv_blob_retain(list);
  return wrap(TV_SEQUENCE, sequence->dtype, longer, out_value);
}

tv_status tv_sequence_append(const tv_tensor *sequence, const tv_tensor *item, tv_allocator *allocator,
                             tv_team *team, tv_tensor *out_value) {
  tv_blob *list = claim_next_place(sequence);
  if (list != NULL) {
    return extend(list, sequence, item, allocator, team, out_value);
  }
  const tv_collection *items = tv_collection_of(sequence);
  tv_tensor roomy = {0};
  TV_TRY(create(TV_SEQUENCE, sequence->dtype, *items, 2 * items->count + 1, allocator, team, &roomy));
  tv_status status = tv_sequence_append(&roomy, item, allocator, team, out_value);
  tv_tensor_release(&roomy);
  return status;
}
