// The .tolva reader. Checksums stop accidents but not an attacker, so they are made right here.
#include <string.h>

#include "backend/packed_image.h"
#include "base/checksum.h"
#include "cpu/micro/micro.h"
#include "exercise.h"
#include "formats/container/container.h"

// For a section of at most one piece.
static uint64_t sum_section(const char *file, size_t begin, size_t end) {
  const uint64_t piece = tv_checksum(file + begin, end - begin);
  return tv_checksum(&piece, begin < end ? sizeof piece : 0);
}

// Says that this build made the image, which begins with its maker.
static void claim_image(char *image) {
  static char own[TV_CONTAINER_PAGE];
  FILE *stream = fmemopen(own, sizeof own, "w");
  (void)tv_packed_image_write(stream, tv_micro_get()->name, &(tv_packed_form){0}, (const void *[]){""}, 1);
  (void)fclose(stream);
  memcpy(image, own, sizeof(uint64_t));
}

static void seal(char *file, size_t size) {
  tv_container_header *header = (tv_container_header *)file;
  header->file_bytes = size;
  if (header->packed_offset < sizeof *header || header->packed_offset > size) {
    header->packed_offset = size;
  }
  if (size - header->packed_offset >= sizeof(uint64_t)) {
    claim_image(file + header->packed_offset);
  }
  header->model_checksum =
      sum_section(file, offsetof(tv_container_header, graph_bytes), header->packed_offset);
  header->packed_checksum = sum_section(file, header->packed_offset, size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (!tv_container_is((tv_bytes){(const char *)data, size})) {
    return 0;
  }
  tv_graph_release(fuzz_load(fuzz_copy(data, size)));
  tv_blob *bytes = fuzz_copy(data, size);
  if (size >= sizeof(tv_container_header)) {
    seal(bytes->data, size);
  }
  tv_graph *graph = fuzz_load(bytes);
  if (graph) {
    fuzz_run(graph, tv_checksum(data, size));
    tv_graph_release(graph);
  }
  return 0;
}
