#include "backend/packed_image.h"

#include <stdlib.h>
#include <string.h>

#ifdef __linux__
#include <link.h>
#endif

#include "base/checked.h"
#include "base/map.h"
#include "base/memory.h"

// The forms follow, sorted, and then their contents.
typedef struct image_header {
  uint64_t maker;  // The build and the kernel table.
  uint64_t count;
} image_header;

#ifdef __linux__
// The other notes are the same in many builds, so they tell nothing. 0 if there is no build id.
static uint64_t hash_build_id(const char *notes, const ElfW(Phdr) * segment) {
  const int64_t alignment = tv_max((int64_t)segment->p_align, 4);
  for (int64_t start = 0; (size_t)start + sizeof(ElfW(Nhdr)) <= segment->p_memsz;) {
    const ElfW(Nhdr) *note = (const void *)(notes + start);
    const int64_t contents = tv_round_up(start + (int64_t)sizeof *note + note->n_namesz, alignment);
    if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == sizeof ELF_NOTE_GNU &&
        memcmp(note + 1, ELF_NOTE_GNU, sizeof ELF_NOTE_GNU) == 0) {
      return tv_hash(0, notes + contents, note->n_descsz);
    }
    start = tv_round_up(contents + note->n_descsz, alignment);
  }
  return 0;
}

// If the object has the engine in it, gives its build id: the linker's hash of all its code. That object is
// the Python extension, libtolva.so, or an application that was linked with libtolva.a.
static int hash_build(struct dl_phdr_info *object, size_t size, void *out_hash) {
  (void)size;
  bool is_ours = false;
  uint64_t hash = 0;
  for (int index = 0; index < object->dlpi_phnum; index++) {
    const ElfW(Phdr) *segment = &object->dlpi_phdr[index];
    uintptr_t start = object->dlpi_addr + segment->p_vaddr;
    is_ours |= segment->p_type == PT_LOAD && (uintptr_t)tv_packed_key - start < segment->p_memsz;
    if (segment->p_type == PT_NOTE && !hash) {
      hash = hash_build_id((const char *)start, segment);  // NOLINT(performance-no-int-to-ptr)
    }
  }
  *(uint64_t *)out_hash = is_ours ? hash : 0;
  return is_ours;
}
#endif

// 0 if this build cannot be told from others.
static uint64_t maker_of(const char *isa) {
  uint64_t build = 0;
#ifdef __linux__
  dl_iterate_phdr(hash_build, &build);
#endif
  return build ? tv_hash(build, isa, strlen(isa)) : 0;
}

uint64_t tv_packed_key(const tv_packing *packing) {
  const uint64_t fields[] = {(uintptr_t)packing->pack - (uintptr_t)tv_packed_key, packing->dtype,
                             packing->bytes};
  uint64_t key = tv_hash(0, fields, sizeof fields);
  return packing->parameter_bytes ? tv_hash(key, packing->parameters, packing->parameter_bytes) : key;
}

bool tv_packed_image_fits(const tv_blob *image, const char *isa) {
  const image_header *header = image->data;
  return image->size >= sizeof *header && (uintptr_t)image->data % TV_ALIGNMENT == 0 && header->maker != 0 &&
         header->maker == maker_of(isa) &&
         header->count <= (image->size - sizeof *header) / sizeof(tv_packed_form);
}

static int compare_identities(const void *left, const void *right) {
  const tv_packed_form *a = left;
  const tv_packed_form *b = right;
  return (a->identity > b->identity) - (a->identity < b->identity);
}

static int compare_forms(const void *left, const void *right) {
  const tv_packed_form *a = left;
  const tv_packed_form *b = right;
  int order = compare_identities(a, b);
  return order ? order : (a->packing > b->packing) - (a->packing < b->packing);
}

static bool lies_within(const tv_blob *image, const tv_packed_form *form) {
  return form->offset % TV_ALIGNMENT == 0 && form->offset <= image->size &&
         form->bytes <= image->size - form->offset;
}

const void *tv_packed_image_find(const tv_blob *image, uint64_t identity, const tv_packing *packing) {
  const image_header *header = image->data;
  const tv_packed_form wanted = {.identity = identity, .packing = packing ? tv_packed_key(packing) : 0};
  const tv_packed_form *form = bsearch(&wanted, header + 1, header->count, sizeof wanted,
                                       packing ? compare_forms : compare_identities);
  bool usable = form && lies_within(image, form) && (!packing || form->bytes == packing->bytes);
  return usable ? (const char *)image->data + form->offset : NULL;
}

void tv_packed_image_trim(tv_blob *image,
                          bool (*in_use)(void *context, uint64_t identity, const void *contents),
                          void *context) {
  const image_header *header = image->data;
  const tv_packed_form *forms = (const tv_packed_form *)(header + 1);
  for (uint64_t index = 0; index < header->count; index++) {
    char *contents = lies_within(image, &forms[index]) ? (char *)image->data + forms[index].offset : NULL;
    if (contents && !in_use(context, forms[index].identity, contents)) {
      tv_pages_discard(contents, forms[index].bytes);
    }
  }
}

static size_t aligned(size_t bytes) {
  return (size_t)tv_round_up((int64_t)bytes, TV_ALIGNMENT);
}

static bool write_padded(FILE *stream, const void *data, size_t bytes, size_t before) {
  static const char ZEROS[TV_ALIGNMENT];
  size_t padding = aligned(before + bytes) - before - bytes;
  return fwrite(data, 1, bytes, stream) == bytes && fwrite(ZEROS, 1, padding, stream) == padding;
}

bool tv_packed_image_write(FILE *stream, const char *isa, tv_packed_form *forms, const void *const *contents,
                           size_t count) {
  const image_header header = {maker_of(isa), count};
  if (count == 0 || header.maker == 0) {
    return true;
  }
  size_t offset = aligned(sizeof header + count * sizeof *forms);
  for (size_t index = 0; index < count; index++) {
    forms[index].offset = offset;
    offset += aligned(forms[index].bytes);
  }
  tv_packed_form *sorted = tv_allocate(count, sizeof *sorted);
  bool written = sorted && fwrite(&header, sizeof header, 1, stream) == 1;
  if (written) {
    qsort(memcpy(sorted, forms, count * sizeof *forms), count, sizeof *sorted, compare_forms);
    written = write_padded(stream, sorted, count * sizeof *sorted, sizeof header);
  }
  tv_free(sorted);
  for (size_t index = 0; written && index < count; index++) {
    written = write_padded(stream, contents[index], forms[index].bytes, 0);
  }
  return written;
}
