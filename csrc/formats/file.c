#include "formats/file.h"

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
  tv_blob *bytes;  // Either this,
  int descriptor;  // or this is not negative.
  struct timespec modified;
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
  return tv_fail(TV_MODEL_ERROR, "the file '%s' has been changed or cut since it was opened; load it again",
                 file->path);
}

static tv_status check_unchanged(const tv_file *file) {
  struct stat info;
  if (fstat(file->descriptor, &info) != 0) {
    return tv_fail_os(errno, file->path);
  }
  struct timespec modified = modification_time(&info);
  bool same = (size_t)info.st_size == file->size && modified.tv_sec == file->modified.tv_sec &&
              modified.tv_nsec == file->modified.tv_nsec;
  return same ? TV_OK : fail_changed(file);
}

static tv_status read_exactly(const tv_file *file, size_t offset, size_t size, char *target) {
  for (size_t done = 0; done < size;) {
    size_t wanted = (size_t)tv_min((int64_t)(size - done), MAX_READ_BYTES);
    ssize_t got = pread(file->descriptor, target + done, wanted, (off_t)(offset + done));
    if (got == 0) {
      return fail_changed(file);
    }
    if (got < 0 && errno != EINTR) {
      return tv_fail_os(errno, file->path);
    }
    done += got > 0 ? (size_t)got : 0;
  }
  // Afterwards, so that a write during the read shows too.
  return check_unchanged(file);
}

static tv_status open_descriptor(tv_file *file, size_t whole_below) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat info;
  if (file->descriptor < 0 || fstat(file->descriptor, &info) != 0) {
    return tv_fail_os(errno, file->path);
  }
  if (!S_ISREG(info.st_mode)) {
    return tv_fail(TV_MODEL_ERROR, "'%s' is %s, not a file", file->path,
                   S_ISDIR(info.st_mode) ? "a folder" : "a pipe or a device");
  }
  file->size = (size_t)info.st_size;
  file->modified = modification_time(&info);
  if (file->size < whole_below) {
    TV_TRY(tv_blob_allocate(file->size, &file->bytes));
    TV_TRY(read_exactly(file, 0, file->size, file->bytes->data));
    close(file->descriptor);
    file->descriptor = -1;
  }
  return TV_OK;
}

tv_status tv_file_open(const char *path, size_t whole_below, tv_file **out_file) {
  tv_file *file = create(path);
  if (!file) {
    return tv_out_of_memory();
  }
  tv_status status = open_descriptor(file, whole_below);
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

bool tv_file_is_resident(const tv_file *file) {
  return file->bytes != NULL;
}

static void unmap(tv_blob *mapping) {
  munmap(mapping->data, mapping->size);
  tv_free(mapping);
}

tv_status tv_file_map(const tv_file *file, tv_blob **out_bytes) {
  if (file->bytes) {
    *out_bytes = tv_blob_retain(file->bytes);
    return TV_OK;
  }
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
  *out_bytes = mapping;
  return TV_OK;
}

tv_status tv_file_read(const tv_file *file, size_t offset, size_t size, size_t alignment,
                       tv_file_range *out_range) {
  char *resident = file->bytes ? (char *)file->bytes->data + offset : NULL;
  if (resident && (uintptr_t)resident % alignment == 0) {
    *out_range = (tv_file_range){tv_blob_retain(file->bytes), resident};
    return TV_OK;
  }
  tv_blob *copy = NULL;
  TV_TRY(tv_blob_allocate(size, &copy));
  if (resident) {
    memcpy(copy->data, resident, size);
  } else {
    tv_status status = read_exactly(file, offset, size, copy->data);
    if (status) {
      tv_blob_release(copy);
      return status;
    }
  }
  *out_range = (tv_file_range){copy, copy->data};
  return TV_OK;
}
