// The registry of adapters.
#include <string.h>

#include "base/lock.h"
#include "formats/contrib/foreign_nodes.h"

typedef struct tv_registered_adapter {
  tv_adapter adapter;
  atomic_long references;  // The registry's, and one for each import that uses it.
  void (*release)(void *context);
  struct tv_registered_adapter *next;
  char names[];
} registered;

static const tv_adapter_family *const FAMILIES[] = {
#define TV_FAMILY(name) &tv_##name##_adapters,
#include "formats/contrib/adapters.def"
#undef TV_FAMILY
};

static tv_lock lock;
static registered *newest;

static void release_entry(registered *entry) {
  if (atomic_fetch_sub(&entry->references, 1) == 1) {
    if (entry->release) {
      entry->release(entry->adapter.context);
    }
    tv_free(entry);
  }
}

// Takes the matching entries out, puts `added` in, and releases them once the lock is free again.
static size_t exchange(bool (*matches)(const tv_adapter *, const void *), const void *key,
                       registered *added) {
  registered *removed = NULL;
  tv_lock_acquire(&lock);
  for (registered **link = &newest; *link;) {
    registered *entry = *link;
    if (matches(&entry->adapter, key)) {
      *link = entry->next;
      entry->next = removed;
      removed = entry;
    } else {
      link = &entry->next;
    }
  }
  if (added) {
    added->next = newest;
    newest = added;
  }
  tv_lock_release(&lock);
  size_t count = 0;
  for (registered *next = NULL; removed; removed = next, count++) {
    next = removed->next;
    release_entry(removed);
  }
  return count;
}

static bool has_origin(const tv_adapter *adapter, const void *key) {
  const tv_op *origin = key;
  return tv_op_is(&adapter->origin, origin->domain, origin->name) && adapter->origin.since == origin->since &&
         adapter->origin.until == origin->until;
}

tv_status tv_adapter_register(const tv_adapter *adapter, void (*release)(void *context)) {
  const char *domain =
      strcmp(tv_op_domain(&adapter->origin), "ai.onnx") ? tv_op_domain(&adapter->origin) : "";
  size_t name_bytes = strlen(adapter->origin.name) + 1;
  size_t domain_bytes = strlen(domain) + 1;
  registered *entry = tv_allocate(1, sizeof *entry + name_bytes + domain_bytes);
  if (!entry) {
    if (release) {
      release(adapter->context);
    }
    return tv_out_of_memory();
  }
  atomic_init(&entry->references, 1);
  entry->release = release;
  entry->adapter = *adapter;
  entry->adapter.origin.name = memcpy(entry->names, adapter->origin.name, name_bytes);
  entry->adapter.origin.domain = *domain ? memcpy(entry->names + name_bytes, domain, domain_bytes) : NULL;
  entry->adapter.origin.infer = NULL;
  exchange(has_origin, &entry->adapter.origin, entry);
  return TV_OK;
}

size_t tv_adapter_unregister(bool (*matches)(const tv_adapter *adapter, const void *key), const void *key) {
  return exchange(matches, key, NULL);
}

// A domain that the file does not import has a negative opset, and is reported by the caller.
static bool covers(const tv_adapter *adapter, const char *domain, const char *name, int opset) {
  const tv_op *origin = &adapter->origin;
  return tv_op_is(origin, domain, name) &&
         (opset < 0 || (opset >= origin->since && (origin->until == 0 || opset <= origin->until)));
}

static registered *retain_registered(const char *domain, const char *name, int opset) {
  tv_lock_acquire(&lock);
  registered *entry = newest;
  while (entry && !covers(&entry->adapter, domain, name, opset)) {
    entry = entry->next;
  }
  if (entry) {
    atomic_fetch_add(&entry->references, 1);
  }
  tv_lock_release(&lock);
  return entry;
}

static const tv_op *find_built_in(const char *domain, const char *name, int opset) {
  for (size_t family = 0; family < TV_COUNT_OF(FAMILIES); family++) {
    for (size_t index = 0; index < FAMILIES[family]->count; index++) {
      if (covers(&FAMILIES[family]->adapters[index], domain, name, opset)) {
        return &FAMILIES[family]->adapters[index].origin;
      }
    }
  }
  return NULL;
}

tv_status tv_adapters_claim(tv_adapters *adapters, const char *domain, const char *name, int opset,
                            const tv_op **op) {
  registered *entry = retain_registered(domain, name, opset);
  if (entry) {
    tv_status status = TV_ARRAY_PUSH(&adapters->held, entry);
    if (status) {
      release_entry(entry);
      return status;
    }
    *op = &entry->adapter.origin;
  } else if (!*op) {
    *op = find_built_in(domain, name, opset);
  }
  adapters->any |= *op && tv_adapter_of(*op);
  return TV_OK;
}

// Every real operator can infer, and a stand-in is the first member of its adapter.
const tv_adapter *tv_adapter_of(const tv_op *op) {
  return op->infer ? NULL : (const tv_adapter *)op;
}

void tv_adapters_free(tv_adapters *adapters) {
  for (size_t index = 0; index < adapters->held.count; index++) {
    release_entry(adapters->held.items[index]);
  }
  tv_free((void *)adapters->held.items);
}
