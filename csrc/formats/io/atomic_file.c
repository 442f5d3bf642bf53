#include "formats/io/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_ATTEMPTS = 10000, MAX_LINKS = 40, NO_DESCRIPTOR = -1 };

const char *tv_path_name(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

int tv_path_folder_length(const char *path) {
  return (int)(tv_path_name(path) - path);
}

bool tv_path_is_same(const char *a, const char *b) {
  struct stat first;
  struct stat second;
  return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

// The number in /dev/fd/1, or in another path to that folder.
static int descriptor_named(const char *path) {
  const char *name = tv_path_name(path);
  size_t digits = strspn(name, "0123456789");
  if (digits == 0 || digits > 9 || name[digits] != '\0') {
    return NO_DESCRIPTOR;
  }
  tv_phrase folder = tv_phrase_format("%.*s.", tv_path_folder_length(path), path);
  return tv_path_is_same(folder.text, "/dev/fd") ? (int)strtol(name, NULL, 10) : NO_DESCRIPTOR;
}

// Unlike realpath, this ends well at a file that does not exist yet, and stops at a descriptor.
static tv_status follow_links(tv_new_file *file) {
  char link[PATH_MAX];
  tv_text_append(&file->target, "%s", file->path);
  for (int followed = 0; !file->target.failed; followed++) {
    const char *at = tv_text_get(&file->target);
    ssize_t length = descriptor_named(at) == NO_DESCRIPTOR ? readlink(at, link, sizeof link) : 0;
    if (length <= 0) {
      return TV_OK;
    }
    if (followed == MAX_LINKS) {
      return tv_fail_os(ELOOP, file->path);
    }
    tv_text next = {0};
    tv_text_append(&next, "%.*s%.*s", link[0] == '/' ? 0 : tv_path_folder_length(at), at, (int)length, link);
    tv_text_free(&file->target);
    file->target = next;
  }
  return tv_out_of_memory();
}

static tv_status wrap(int descriptor, const char *mode, const char *path, FILE **out_stream) {
  *out_stream = descriptor < 0 ? NULL : fdopen(descriptor, mode);
  tv_status status = *out_stream ? TV_OK : tv_fail_os(errno, path);
  if (status && descriptor >= 0) {
    close(descriptor);
  }
  return status;
}

static tv_status open_draft(tv_new_file *file, const char *folder, int length, mode_t permissions) {
  const char *slash = length > 0 && folder[length - 1] != '/' ? "/" : "";
  int error = EEXIST;
  for (int attempt = 1; error == EEXIST && attempt <= MAX_ATTEMPTS; attempt++) {
    tv_text draft = {0};
    tv_text_append(&draft, "%.*s%s.tolva-%ld-%d.tmp", length, folder, slash, (long)getpid(), attempt);
    int descriptor =
        draft.failed ? -1 : open(draft.bytes, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, permissions);
    if (descriptor >= 0) {
      file->draft = draft;
      return wrap(descriptor, "w+b", file->path, &file->stream);
    }
    error = draft.failed ? ENOMEM : errno;
    tv_text_free(&draft);
  }
  return error == ENOMEM ? tv_out_of_memory() : tv_fail_os(error, file->path);
}

// Some file systems have no owners or permissions, and few users may give a file away. Neither stops a save.
static void inherit(int descriptor, const struct stat *old) {
  if (fchown(descriptor, old->st_uid, old->st_gid) != 0) {
    (void)!fchown(descriptor, (uid_t)-1, old->st_gid);
  }
  (void)fchmod(descriptor, old->st_mode & (S_IRWXU | S_IRWXG | S_IRWXO));
}

tv_status tv_new_file_open(tv_new_file *file, const char *path) {
  file->path = path;
  TV_TRY(follow_links(file));
  const char *target = tv_text_get(&file->target);
  // Opening it anew would lose the position, and with it what the shell's ">>" means.
  if (descriptor_named(target) != NO_DESCRIPTOR) {
    return wrap(fcntl(descriptor_named(target), F_DUPFD_CLOEXEC, 0), "wb", path, &file->stream);
  }
  struct stat old;
  bool exists = stat(path, &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    return wrap(open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY), "wb", path, &file->stream);
  }
  TV_TRY(open_draft(file, target, tv_path_folder_length(target), exists ? old.st_mode & 0777 : 0666));
  if (exists) {
    inherit(fileno(file->stream), &old);
  }
  return TV_OK;
}

tv_status tv_new_file_open_seekable(tv_new_file *file, const char *path) {
  TV_TRY(tv_new_file_open(file, path));
  if (file->draft.bytes) {
    return TV_OK;
  }
  file->pipe = file->stream;
  file->stream = NULL;
  const char *folder = getenv("TMPDIR");
  folder = folder && *folder ? folder : "/tmp";
  return open_draft(file, folder, (int)strlen(folder), S_IRUSR | S_IWUSR);
}

static bool copy_to_pipe(tv_new_file *file) {
  char chunk[4096];
  bool well = fseeko(file->stream, 0, SEEK_SET) == 0;
  while (well && !feof(file->stream)) {
    size_t size = fread(chunk, 1, sizeof chunk, file->stream);
    well = !ferror(file->stream) && fwrite(chunk, 1, size, file->pipe) == size;
  }
  return well && fflush(file->pipe) == 0;
}

tv_status tv_new_file_close(tv_new_file *file) {
  bool well = fflush(file->stream) == 0 &&
              (file->pipe ? copy_to_pipe(file) : !file->draft.bytes || fsync(fileno(file->stream)) == 0);
  int error = well ? 0 : errno;
  if (fclose(file->stream) != 0 && well) {
    error = errno;
  }
  file->stream = NULL;
  return error != 0 ? tv_fail_os(error, file->path) : TV_OK;
}

tv_status tv_new_file_commit(tv_new_file *file) {
  TV_TRY(file->stream ? tv_new_file_close(file) : TV_OK);
  if (file->draft.bytes && !file->pipe) {
    if (rename(file->draft.bytes, tv_text_get(&file->target)) != 0) {
      return tv_fail_os(errno, file->path);
    }
    tv_text_free(&file->draft);
  }
  return TV_OK;
}

void tv_new_file_discard(tv_new_file *file) {
  if (file->stream) {
    (void)fclose(file->stream);
  }
  if (file->pipe) {
    (void)fclose(file->pipe);
  }
  if (file->draft.bytes) {
    (void)unlink(file->draft.bytes);
  }
  tv_text_free(&file->draft);
  tv_text_free(&file->target);
  *file = (tv_new_file){0};
}

tv_status tv_write_file(const char *path, const void *bytes, size_t size) {
  tv_new_file file = {0};
  tv_status status = tv_new_file_open(&file, path);
  if (!status) {
    status =
        fwrite(bytes, 1, size, file.stream) == size ? tv_new_file_commit(&file) : tv_fail_os(errno, path);
  }
  tv_new_file_discard(&file);
  return status;
}
