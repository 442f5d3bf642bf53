#include "formats/container/container.h"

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

typedef struct piece_sum {
  uint64_t sum;
  tv_status status;
} piece_sum;

typedef struct section {
  const tv_file *file;
  size_t begin;
  size_t end;
  char *copy;  // If not NULL it gets the bytes, each piece just before it is summed.

  tv_blob *room;  // For a piece of each thread.
  piece_sum *pieces;
} section;

static void sum_piece(void *context, int64_t index, int worker) {
  const section *whole = context;
  const int64_t place = ((int64_t)whole->begin / PIECE_BYTES + index) * PIECE_BYTES;
  const size_t begin = (size_t)tv_max(place, (int64_t)whole->begin);
  const size_t size = (size_t)tv_min(place + PIECE_BYTES, (int64_t)whole->end) - begin;
  const char *memory = tv_file_memory(whole->file);
  piece_sum *result = &whole->pieces[index];
  if (memory && !whole->copy) {
    result->sum = tv_checksum(memory + begin, size);
    // Much of a mapped file is never read again, such as plain weights beside packed ones.
    tv_pages_discard((char *)memory + begin, tv_file_is_mapped(whole->file) ? size : 0);
    return;
  }
  char *piece =
      whole->copy ? whole->copy + (begin - whole->begin) : (char *)whole->room->data + worker * PIECE_BYTES;
  result->status = tv_file_copy(whole->file, begin, size, piece);
  result->sum = result->status ? 0 : tv_checksum(piece, size);
}

static tv_status sum_section(section whole, tv_pool *pool, uint64_t *out_checksum) {
  const int64_t count = whole.end > whole.begin ? tv_divide_up((int64_t)whole.end, PIECE_BYTES) -
                                                      (int64_t)whole.begin / PIECE_BYTES
                                                : 0;
  tv_team team = {0};
  const tv_thread_settings saved = tv_team_enter(&team, count > 1 ? pool : NULL);
  uint64_t *sums = tv_allocate((size_t)count, sizeof *sums);
  whole.pieces = tv_allocate((size_t)count, sizeof *whole.pieces);
  const size_t room = count > 1 ? (size_t)(team.size * PIECE_BYTES) : whole.end - whole.begin;
  tv_status status = sums && whole.pieces ? tv_blob_allocate(room, &whole.room) : tv_out_of_memory();
  if (sums && whole.pieces && !status) {
    tv_parallel_for(&team, count, sum_piece, &whole);
    for (int64_t index = 0; index < count; index++) {
      sums[index] = whole.pieces[index].sum;
      tv_status_free(status ? whole.pieces[index].status : TV_OK);
      status = status ? status : whole.pieces[index].status;
    }
    *out_checksum = tv_checksum(sums, (size_t)count * sizeof *sums);
  }
  tv_team_leave(&team, saved);
  tv_blob_release(whole.room);
  tv_free(whole.pieces);
  tv_free(sums);
  return status;
}

static tv_status sum_sections(const tv_file *file, char *packed_copy, tv_pool *pool,
                              tv_container_header *header) {
  const section model = {file, offsetof(tv_container_header, graph_bytes), .end = header->packed_offset};
  const section packed = {file, header->packed_offset, tv_file_size(file), .copy = packed_copy};
  TV_TRY(sum_section(model, pool, &header->model_checksum));
  return sum_section(packed, pool, &header->packed_checksum);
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

static tv_status read_sections(const tv_file *file, tv_pool *pool, const tv_container_header *header,
                               tv_blob **out_packed) {
  const size_t packed_bytes = tv_file_size(file) - header->packed_offset;
  char *copy = NULL;
  if (packed_bytes > 0 && tv_file_is_mapped(file)) {
    TV_TRY(tv_file_read(file, header->packed_offset, packed_bytes, TV_ALIGNMENT, out_packed));
  } else if (packed_bytes > 0) {
    TV_TRY(tv_blob_allocate(packed_bytes, out_packed));
    copy = (*out_packed)->data;
  }
  tv_container_header found = *header;
  TV_TRY(sum_sections(file, copy, pool, &found));
  return memcmp(&found, header, sizeof found) == 0 ? TV_OK : fail_damaged("its checksum does not match");
}

tv_status tv_container_open(const tv_file *file, tv_pool *pool, tv_container_header *out_header,
                            tv_blob **out_packed) {
  *out_packed = NULL;
  const size_t size = tv_file_size(file);
  if (size < sizeof *out_header) {
    return tv_fail(TV_MODEL_ERROR, "the .tolva file is cut short: it has only %zu bytes", size);
  }
  TV_TRY(tv_file_copy(file, 0, sizeof *out_header, out_header));
  TV_TRY(check_header(out_header, size));
  tv_status status = read_sections(file, pool, out_header, out_packed);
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
  tv_status status = sum_sections(file, NULL, NULL, header);
  tv_file_release(file);
  return status ? status : write_header(stream, path, header);
}

tv_status tv_container_seal_bytes(tv_blob *bytes, tv_container_header *header) {
  memcpy(bytes->data, header, sizeof *header);
  tv_file *file = NULL;
  TV_TRY(tv_file_wrap(bytes, &file));
  stamp(header, bytes->size);
  tv_status status = sum_sections(file, NULL, NULL, header);
  tv_file_release(file);
  memcpy(bytes->data, header, sizeof *header);
  return status;
}
