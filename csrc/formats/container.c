#include "formats/container.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/checksum.h"
#include "formats/file.h"

// As PNG's, it shows a transfer that strips the high bit or changes line ends.
static const char MAGIC[8] = {'\x89', 'T', 'O', 'L', 'V', 'A', '\r', '\n'};
// A section's checksum is that of the list of its pieces' checksums. They are counted from the start of the
// file, so a piece is whole pages, which can be dropped again once they are read.
#define PIECE_BYTES ((int64_t)4 << 20)

_Static_assert(sizeof(tv_container_header) == 64, "the header has no padding");

bool tv_container_is(tv_bytes bytes) {
  return bytes.size > 0 && memcmp(bytes.data, MAGIC, (size_t)tv_min((int64_t)bytes.size, sizeof MAGIC)) == 0;
}

static tv_status sum_section(tv_bytes file, size_t begin, size_t end, bool drop_pages,
                             uint64_t *out_checksum) {
  uint64_t *pieces = tv_allocate(end / PIECE_BYTES + 1, sizeof *pieces);
  if (!pieces) {
    return tv_out_of_memory();
  }
  size_t count = 0;
  for (size_t stop = 0; begin < end; begin = stop) {
    stop = (size_t)tv_min(tv_round_up((int64_t)begin + 1, PIECE_BYTES), (int64_t)end);
    pieces[count++] = tv_checksum(file.data + begin, stop - begin);
    if (drop_pages && stop - begin == PIECE_BYTES) {
      (void)madvise((char *)file.data + begin, PIECE_BYTES, MADV_DONTNEED);
    }
  }
  *out_checksum = tv_checksum(pieces, count * sizeof *pieces);
  tv_free(pieces);
  return TV_OK;
}

// Where there are packed weights, most of the plain ones are never read again.
static tv_status sum_sections(tv_bytes file, bool mapped, tv_container_header *header) {
  TV_TRY(sum_section(file, offsetof(tv_container_header, graph_bytes), header->packed_offset,
                     mapped && header->packed_offset < file.size, &header->model_checksum));
  return sum_section(file, header->packed_offset, file.size, false, &header->packed_checksum);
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

tv_status tv_container_open(tv_bytes bytes, bool mapped, tv_container_header *out_header) {
  if (bytes.size < sizeof *out_header) {
    return tv_fail(TV_MODEL_ERROR, "the .tolva file is cut short: it has only %zu bytes", bytes.size);
  }
  memcpy(out_header, bytes.data, sizeof *out_header);
  TV_TRY(check_header(out_header, bytes.size));
  tv_container_header found = *out_header;
  TV_TRY(sum_sections(bytes, mapped, &found));
  return memcmp(&found, out_header, sizeof found) == 0 ? TV_OK : fail_damaged("its checksum does not match");
}

static tv_status write_header(FILE *stream, const char *path, const tv_container_header *header) {
  bool written = fflush(stream) == 0 && pwrite(fileno(stream), header, sizeof *header, 0) == sizeof *header;
  return written ? TV_OK : tv_fail_os(errno, path);
}

tv_status tv_container_seal(FILE *stream, const char *path, tv_container_header *header) {
  memcpy(header->magic, MAGIC, sizeof MAGIC);
  header->version = TV_CONTAINER_VERSION;
  TV_TRY(write_header(stream, path, header));
  tv_file *file = NULL;
  tv_blob *bytes = NULL;
  TV_TRY(tv_file_open(path, 0, &file));
  tv_status status = tv_file_map(file, &bytes);
  tv_file_release(file);
  if (!status) {
    header->file_bytes = bytes->size;
    status = sum_sections((tv_bytes){bytes->data, bytes->size}, true, header);
  }
  tv_blob_release(bytes);
  return status ? status : write_header(stream, path, header);
}
