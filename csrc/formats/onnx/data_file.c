#include "formats/onnx/data_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/io/wire_writer.h"
#include "formats/onnx/onnx.h"
#include "formats/onnx/outline.h"

#define SIGNATURE "\ntolva wrote these weights for %s\n"

enum { MAX_NUMBER = 100000, LINE_BYTES = NAME_MAX + sizeof SIGNATURE };

void tv_data_file_free(tv_data_file *data) {
  tv_text_free(&data->path);
  tv_text_free(&data->link);
}

void tv_data_file_remove(const tv_data_file *data) {
  if (data->link.bytes) {
    (void)unlink(data->link.bytes);
  }
  if (data->path.bytes) {
    (void)unlink(data->path.bytes);
  }
}

static void append_beside(tv_text *text, const char *path, const char *name) {
  tv_text_append(text, "%.*s%s", tv_path_folder_length(path), path, name);
}

static tv_status set_name(const tv_new_file *model, const char *name, tv_data_file *data) {
  tv_data_file_free(data);
  append_beside(&data->path, model->target.bytes, name);
  append_beside(&data->link, model->path, name);
  return data->path.failed || data->link.failed ? tv_out_of_memory() : TV_OK;
}

static bool exists(const char *path) {
  struct stat info;
  return lstat(path, &info) == 0;
}

// Makes an empty file, so that no other save takes the name.
static tv_status reserve_name(const tv_new_file *model, tv_data_file *data) {
  int error = EEXIST;
  for (int number = 1; error == EEXIST && number <= MAX_NUMBER; number++) {
    char name[LINE_BYTES];
    (void)snprintf(name, sizeof name, "%s%s.data", tv_path_name(model->target.bytes),
                   number > 1 ? tv_phrase_format(".%d", number).text : "");
    TV_TRY(set_name(model, name, data));
    if (!exists(data->link.bytes)) {
      int descriptor = open(data->path.bytes, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      if (descriptor >= 0) {
        close(descriptor);
        return TV_OK;
      }
      error = errno;
    }
  }
  return tv_fail_os(error, data->path.bytes);
}

static tv_status make_link(const tv_data_file *data) {
  char *target = realpath(data->path.bytes, NULL);
  tv_status status =
      target && symlink(target, data->link.bytes) == 0 ? TV_OK : tv_fail_os(errno, data->link.bytes);
  free(target);
  return status;
}

tv_status tv_data_file_add(const tv_new_file *model, tv_new_file *draft, tv_data_file *out_data) {
  if (fprintf(draft->stream, SIGNATURE, tv_path_name(model->target.bytes)) < 0) {
    return tv_fail_os(errno, model->path);
  }
  TV_TRY(tv_new_file_close(draft));
  tv_status status = reserve_name(model, out_data);
  if (status) {
    tv_data_file_free(out_data);
    return status;
  }
  bool is_reachable = tv_path_is_same(out_data->link.bytes, out_data->path.bytes);
  status = is_reachable ? TV_OK : make_link(out_data);
  if (status || is_reachable) {
    tv_text_free(&out_data->link);
  }
  TV_TRY(status);
  tv_text_free(&draft->target);
  tv_text_append(&draft->target, "%s", out_data->path.bytes);
  return draft->target.failed ? tv_out_of_memory() : tv_new_file_commit(draft);
}

static bool is_signed(const char *path, const char *model_name) {
  char expected[LINE_BYTES];
  char found[LINE_BYTES];
  int length = snprintf(expected, sizeof expected, SIGNATURE, model_name);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
  if (descriptor < 0) {
    return false;
  }
  bool matches = lseek(descriptor, -length, SEEK_END) >= 0 &&
                 read(descriptor, found, sizeof found) == length &&
                 memcmp(found, expected, (size_t)length) == 0;
  close(descriptor);
  return matches;
}

// Looks for the bytes of the entry that a tensor in that file has, which finds them at any depth of
// subgraphs.
static tv_status refers_to(const char *model_path, const char *name, bool *out_refers) {
  char entry[LINE_BYTES];
  tv_writer writer = {.memory = entry};
  tv_write_text(&writer, ONNX_ENTRY_KEY, "location");
  tv_write_text(&writer, ONNX_ENTRY_VALUE, name);
  tv_file *file = NULL;
  tv_blob *bytes = NULL;
  TV_TRY(tv_file_open(model_path, TV_FILE_HELD, &file));
  tv_status status = tv_outline_read(file, 0, tv_file_size(file), &bytes);
  *out_refers = !status && memmem(bytes->data, bytes->size, entry, writer.size) != NULL;
  tv_blob_release(bytes);
  tv_file_release(file);
  return status;
}

static tv_status search(const tv_new_file *model, DIR *folder, tv_data_file *data, bool *out_found) {
  const char *model_name = tv_path_name(model->target.bytes);
  size_t length = strlen(model_name);
  for (const struct dirent *item = readdir(folder); item && !*out_found; item = readdir(folder)) {
    if (strncmp(item->d_name, model_name, length) == 0 && item->d_name[length] == '.') {
      TV_TRY(set_name(model, item->d_name, data));
      // A signed file that the model does not refer to may be that of a model which has since been renamed.
      if (is_signed(data->path.bytes, model_name)) {
        TV_TRY(refers_to(model->target.bytes, item->d_name, out_found));
      }
    }
  }
  return TV_OK;
}

tv_status tv_data_file_find(const tv_new_file *model, tv_data_file *out_data) {
  if (!model->draft.bytes || access(model->target.bytes, R_OK) != 0) {
    return TV_OK;
  }
  TV_TRY(set_name(model, ".", out_data));
  DIR *folder = opendir(out_data->path.bytes);
  bool found = false;
  tv_status status = TV_OK;
  if (folder) {
    status = search(model, folder, out_data, &found);
    closedir(folder);
  }
  if (!found) {
    tv_data_file_free(out_data);
  } else if (!tv_path_is_same(out_data->link.bytes, out_data->path.bytes)) {
    tv_text_free(&out_data->link);
  }
  return status;
}
