#include "formats/io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/memory.h"

// Some systems refuse to read 2 GB in one call.
#define MAX_READ_BYTES ((int64_t)1 << 30)

struct tv_file {
  atomic_long references;
  size_t size;
  tv_blob *bytes;  // If it is mapped or wrapped.
  bool is_mapped;
  int descriptor;      // If it is held; otherwise negative.
  struct stat opened;  // What it was then.
  char path[];
};

static struct timespec modification_time(const struct stat *info) {
#ifdef __APPLE__
  return info->st_mtimespec;
#else
  return info->st_mtim;
#endif
}

static tv_file *create(const char *path) {
  size_t path_bytes = strlen(path) + 1;
  tv_file *file = tv_allocate(1, sizeof(tv_file) + path_bytes);
  if (file) {
    atomic_init(&file->references, 1);
    file->descriptor = -1;
    memcpy(file->path, path, path_bytes);
  }
  return file;
}

static tv_status fail_changed(const tv_file *file) {
  return tv_fail(TV_MODEL_ERROR, "the file '%s' was changed or cut while it was being read; load it again",
                 file->path);
}

static tv_status check_unchanged(const tv_file *file, int descriptor) {
  struct stat now;
  if (fstat(descriptor, &now) != 0) {
    return tv_fail_os(errno, file->path);
  }
  const struct stat *then = &file->opened;
  bool same = now.st_dev == then->st_dev && now.st_ino == then->st_ino && now.st_size == then->st_size &&
              modification_time(&now).tv_sec == modification_time(then).tv_sec &&
              modification_time(&now).tv_nsec == modification_time(then).tv_nsec;
  return same ? TV_OK : fail_changed(file);
}

static tv_status read_exactly(const tv_file *file, int descriptor, size_t offset, size_t size, char *target) {
  for (size_t done = 0; done < size;) {
    size_t wanted = (size_t)tv_min((int64_t)(size - done), MAX_READ_BYTES);
    ssize_t got = pread(descriptor, target + done, wanted, (off_t)(offset + done));
    if (got == 0) {
      return fail_changed(file);
    }
    if (got < 0 && errno != EINTR) {
      return tv_fail_os(errno, file->path);
    }
    done += got > 0 ? (size_t)got : 0;
  }
  // Afterwards, so that a write during the read shows too.
  return check_unchanged(file, descriptor);
}

static tv_status open_descriptor(const tv_file *file, int *out_descriptor) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  *out_descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  return *out_descriptor >= 0 ? TV_OK : tv_fail_os(errno, file->path);
}

static void unmap(tv_blob *mapping) {
  munmap(mapping->data, mapping->size);
  tv_free(mapping);
}

static tv_status map(tv_file *file) {
  tv_blob *mapping = tv_allocate(1, sizeof *mapping);
  if (!mapping) {
    return tv_out_of_memory();
  }
  mapping->data = mmap(NULL, file->size, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
  if (mapping->data == MAP_FAILED) {
    tv_status status = errno == ENOMEM ? tv_out_of_memory() : tv_fail_os(errno, file->path);
    tv_free(mapping);
    return status;
  }
  atomic_init(&mapping->references, 1);
  mapping->size = file->size;
  mapping->destroy = unmap;
  file->bytes = mapping;
  file->is_mapped = true;
  return TV_OK;
}

static tv_status open_as(tv_file *file, tv_file_access access) {
  TV_TRY(open_descriptor(file, &file->descriptor));
  if (fstat(file->descriptor, &file->opened) != 0) {
    return tv_fail_os(errno, file->path);
  }
  if (!S_ISREG(file->opened.st_mode)) {
    return tv_fail(TV_MODEL_ERROR, "'%s' is %s, not a file", file->path,
                   S_ISDIR(file->opened.st_mode) ? "a folder" : "a pipe or a device");
  }
  file->size = (size_t)file->opened.st_size;
  TV_TRY(access == TV_FILE_MAPPED && file->size > 0 ? map(file) : TV_OK);
  if (access != TV_FILE_HELD) {
    close(file->descriptor);
    file->descriptor = -1;
  }
  return TV_OK;
}

tv_status tv_file_open(const char *path, tv_file_access access, tv_file **out_file) {
  tv_file *file = create(path);
  if (!file) {
    return tv_out_of_memory();
  }
  tv_status status = open_as(file, access);
  if (status) {
    tv_file_release(file);
    return status;
  }
  *out_file = file;
  return TV_OK;
}

tv_status tv_file_wrap(tv_blob *bytes, tv_file **out_file) {
  tv_file *file = create("");
  if (!file) {
    return tv_out_of_memory();
  }
  file->bytes = tv_blob_retain(bytes);
  file->size = bytes->size;
  *out_file = file;
  return TV_OK;
}

tv_file *tv_file_retain(tv_file *file) {
  atomic_fetch_add(&file->references, 1);
  return file;
}

void tv_file_release(tv_file *file) {
  if (!file || atomic_fetch_sub(&file->references, 1) != 1) {
    return;
  }
  if (file->descriptor >= 0) {
    close(file->descriptor);
  }
  tv_blob_release(file->bytes);
  tv_free(file);
}

size_t tv_file_size(const tv_file *file) {
  return file->size;
}

bool tv_file_is_mapped(const tv_file *file) {
  return file->is_mapped;
}

const char *tv_file_memory(const tv_file *file) {
  return file->bytes ? file->bytes->data : NULL;
}

tv_status tv_file_copy(const tv_file *file, size_t offset, size_t size, void *target) {
  if (file->bytes) {
    memcpy(target, tv_file_memory(file) + offset, size);
    return TV_OK;
  }
  if (file->descriptor >= 0) {
    return read_exactly(file, file->descriptor, offset, size, target);
  }
  int descriptor = -1;
  TV_TRY(open_descriptor(file, &descriptor));
  tv_status status = read_exactly(file, descriptor, offset, size, target);
  close(descriptor);
  return status;
}

tv_status tv_file_read(const tv_file *file, size_t offset, size_t size, size_t alignment,
                       tv_blob **out_bytes) {
  if (file->is_mapped && offset % alignment == 0) {
    return tv_blob_slice(file->bytes, offset, size, out_bytes);
  }
  TV_TRY(tv_blob_allocate(size, out_bytes));
  tv_status status = tv_file_copy(file, offset, size, (*out_bytes)->data);
  if (status) {
    tv_blob_release(*out_bytes);
    *out_bytes = NULL;
  }
  return status;
}
