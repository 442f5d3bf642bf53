#include "formats/container.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/checksum.h"
#include "base/memory.h"

// As PNG's, it shows a transfer that strips the high bit or changes line ends.
static const char MAGIC[8] = {'\x89', 'T', 'O', 'L', 'V', 'A', '\r', '\n'};
// A section's checksum is that of the list of its pieces' checksums. They are counted from the start of the
// file.
#define PIECE_BYTES ((int64_t)4 << 20)

_Static_assert(sizeof(tv_container_header) == 64, "the header has no padding");

bool tv_container_is(tv_bytes bytes) {
  return bytes.size > 0 && memcmp(bytes.data, MAGIC, (size_t)tv_min((int64_t)bytes.size, sizeof MAGIC)) == 0;
}

typedef struct section {
  const tv_file *file;
  size_t begin;
  size_t end;
  char *copy;  // If not NULL it gets the bytes, each piece just before it is summed.
} section;

static tv_status sum_piece(const section *whole, size_t begin, size_t size, char *spare, uint64_t *out_sum) {
  const char *memory = tv_file_memory(whole->file);
  if (memory && !whole->copy) {
    *out_sum = tv_checksum(memory + begin, size);
    return TV_OK;
  }
  char *piece = whole->copy ? whole->copy + (begin - whole->begin) : spare;
  TV_TRY(tv_file_copy(whole->file, begin, size, piece));
  *out_sum = tv_checksum(piece, size);
  return TV_OK;
}

static tv_status sum_section(section whole, uint64_t *out_checksum) {
  tv_blob *spare = NULL;
  TV_TRY(tv_blob_allocate((size_t)tv_min((int64_t)(whole.end - whole.begin), PIECE_BYTES), &spare));
  uint64_t *sums = tv_allocate(whole.end / PIECE_BYTES + 1, sizeof *sums);
  tv_status status = sums ? TV_OK : tv_out_of_memory();
  size_t count = 0;
  for (size_t begin = whole.begin, end = 0; !status && begin < whole.end; begin = end) {
    end = (size_t)tv_min(tv_round_up((int64_t)begin + 1, PIECE_BYTES), (int64_t)whole.end);
    status = sum_piece(&whole, begin, end - begin, spare->data, &sums[count++]);
  }
  *out_checksum = status ? 0 : tv_checksum(sums, count * sizeof *sums);
  tv_free(sums);
  tv_blob_release(spare);
  return status;
}

static tv_status sum_sections(const tv_file *file, char *packed_copy, tv_container_header *header) {
  TV_TRY(sum_section((section){file, offsetof(tv_container_header, graph_bytes), header->packed_offset, NULL},
                     &header->model_checksum));
  if (tv_file_is_mapped(file) && header->packed_offset < tv_file_size(file)) {
    // Where there are packed weights, most of the plain ones are never read again.
    tv_pages_discard((char *)tv_file_memory(file), header->packed_offset);
  }
  return sum_section((section){file, header->packed_offset, tv_file_size(file), packed_copy},
                     &header->packed_checksum);
}

static tv_status fail_damaged(const char *what) {
  return tv_fail(TV_MODEL_ERROR, "the .tolva file is damaged: %s; convert the model again", what);
}

static tv_status check_header(const tv_container_header *header, size_t size) {
  if (header->version > TV_CONTAINER_VERSION) {
    return tv_fail(TV_MODEL_ERROR,
                   "the .tolva file has version %" PRIu64
                   ", newer than the %d that this tolva reads; upgrade tolva, "
                   "or convert the model again if the file is damaged",
                   header->version, TV_CONTAINER_VERSION);
  }
  if (size < header->file_bytes) {
    return tv_fail(TV_MODEL_ERROR,
                   "the .tolva file is cut short or damaged: it has %zu of its %" PRIu64 " bytes", size,
                   header->file_bytes);
  }
  if (size > header->file_bytes) {
    return fail_damaged("it is longer than its header says");
  }
  bool ordered = header->packed_offset <= size && header->weights_offset <= header->packed_offset &&
                 header->weights_offset >= sizeof *header &&
                 header->graph_bytes <= header->weights_offset - sizeof *header;
  return header->version > 0 && ordered ? TV_OK : fail_damaged("its header is impossible");
}

static tv_status read_sections(const tv_file *file, const tv_container_header *header, tv_blob **out_packed) {
  const size_t packed_bytes = tv_file_size(file) - header->packed_offset;
  char *copy = NULL;
  if (packed_bytes > 0 && tv_file_is_mapped(file)) {
    TV_TRY(tv_file_read(file, header->packed_offset, packed_bytes, TV_ALIGNMENT, out_packed));
  } else if (packed_bytes > 0) {
    TV_TRY(tv_blob_allocate(packed_bytes, out_packed));
    copy = (*out_packed)->data;
  }
  tv_container_header found = *header;
  TV_TRY(sum_sections(file, copy, &found));
  return memcmp(&found, header, sizeof found) == 0 ? TV_OK : fail_damaged("its checksum does not match");
}

tv_status tv_container_open(const tv_file *file, tv_container_header *out_header, tv_blob **out_packed) {
  *out_packed = NULL;
  const size_t size = tv_file_size(file);
  if (size < sizeof *out_header) {
    return tv_fail(TV_MODEL_ERROR, "the .tolva file is cut short: it has only %zu bytes", size);
  }
  TV_TRY(tv_file_copy(file, 0, sizeof *out_header, out_header));
  TV_TRY(check_header(out_header, size));
  tv_status status = read_sections(file, out_header, out_packed);
  if (status) {
    tv_blob_release(*out_packed);
    *out_packed = NULL;
  }
  return status;
}

static tv_status write_header(FILE *stream, const char *path, const tv_container_header *header) {
  bool written = fflush(stream) == 0 && pwrite(fileno(stream), header, sizeof *header, 0) == sizeof *header;
  return written ? TV_OK : tv_fail_os(errno, path);
}

static void stamp(tv_container_header *header, size_t file_bytes) {
  memcpy(header->magic, MAGIC, sizeof MAGIC);
  header->version = TV_CONTAINER_VERSION;
  header->file_bytes = file_bytes;
}

tv_status tv_container_seal(FILE *stream, const char *path, tv_container_header *header) {
  TV_TRY(write_header(stream, path, header));
  tv_file *file = NULL;
  TV_TRY(tv_file_open(path, TV_FILE_HELD, &file));
  stamp(header, tv_file_size(file));
  tv_status status = sum_sections(file, NULL, header);
  tv_file_release(file);
  return status ? status : write_header(stream, path, header);
}

tv_status tv_container_seal_bytes(tv_blob *bytes, tv_container_header *header) {
  memcpy(bytes->data, header, sizeof *header);
  tv_file *file = NULL;
  TV_TRY(tv_file_wrap(bytes, &file));
  stamp(header, bytes->size);
  tv_status status = sum_sections(file, NULL, header);
  tv_file_release(file);
  memcpy(bytes->data, header, sizeof *header);
  return status;
}
