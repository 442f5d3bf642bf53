#include "formats/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

enum { MAX_ATTEMPTS = 10000 };

const char *tv_path_name(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

// Makes the first `kept` bytes of `path`, then `stem`, then a number if need be, then the extension.
static tv_status open_numbered(tv_new_file *file, const char *path, size_t kept, const char *stem,
                               const char *extension) {
  int descriptor = -1;
  int error = EEXIST;
  for (int attempt = 1; descriptor < 0 && error == EEXIST && attempt <= MAX_ATTEMPTS; attempt++) {
    tv_phrase number = tv_phrase_format(".%d", attempt);
    int length = snprintf(file->path, sizeof file->path, "%.*s%s%s.%s", (int)kept, path, stem,
                          attempt > 1 ? number.text : "", extension);
    if (length < 0 || (size_t)length >= sizeof file->path) {
      error = ENAMETOOLONG;
    } else {
      descriptor = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      error = errno;
    }
  }
  if (descriptor < 0) {
    tv_new_file_keep(file);
    return tv_fail_os(error, path);
  }
  file->stream = fdopen(descriptor, "wb");
  if (!file->stream) {
    close(descriptor);
    return tv_out_of_memory();
  }
  return TV_OK;
}

tv_status tv_new_file_open_beside(tv_new_file *file, const char *path) {
  struct stat old;
  bool exists = stat(path, &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    return tv_fail_os(S_ISDIR(old.st_mode) ? EISDIR : EINVAL, path);
  }
  tv_phrase stem = tv_phrase_format(".tolva-%ld", (long)getpid());
  TV_TRY(open_numbered(file, path, (size_t)(tv_path_name(path) - path), stem.text, "tmp"));
  if (exists) {
    // Some file systems have no permissions, which is no reason not to save.
    (void)fchmod(fileno(file->stream), old.st_mode & (S_IRWXU | S_IRWXG | S_IRWXO));
  }
  return TV_OK;
}

tv_status tv_new_file_open_unused(tv_new_file *file, const char *path, const char *extension) {
  return open_numbered(file, path, strlen(path), "", extension);
}

tv_status tv_new_file_close(tv_new_file *file, const char *path) {
  int error = fflush(file->stream) != 0 || fsync(fileno(file->stream)) != 0 ? errno : 0;
  if (fclose(file->stream) != 0 && error == 0) {
    error = errno;
  }
  file->stream = NULL;
  return error != 0 ? tv_fail_os(error, path) : TV_OK;
}

tv_status tv_new_file_commit(tv_new_file *file, const char *path) {
  TV_TRY(tv_new_file_close(file, path));
  if (rename(file->path, path) != 0) {
    return tv_fail_os(errno, path);
  }
  tv_new_file_keep(file);
  return TV_OK;
}

void tv_new_file_keep(tv_new_file *file) {
  file->path[0] = '\0';
}

void tv_new_file_discard(tv_new_file *file) {
  if (file->stream) {
    (void)fclose(file->stream);
    file->stream = NULL;
  }
  if (file->path[0] != '\0') {
    (void)unlink(file->path);
  }
}
