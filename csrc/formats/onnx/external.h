// The files that hold a model's external data.
//
// A model must not be able to read the user's other files, so its data has to lie inside its folder once all
// links are followed. There is one exception, for caches like Hugging Face's: where the model is itself a
// link, its data may be a link into the same folder.
#pragma once

#include "base/array.h"
#include "base/map.h"
#include "formats/io/file.h"
#include "formats/io/wire.h"

// Zero-initialise it, and set what is known of the first three.
typedef struct tv_external_files {
  const char *folder;
  const char *model_path;
  bool mapped;
  tv_map by_location;
  TV_ARRAY(tv_file *) opened;
} tv_external_files;

// Opens each location once. The file is borrowed from `files`, which borrows the location.
TV_MUST_USE tv_status tv_external_files_open(tv_external_files *files, tv_bytes location, tv_file **out_file);
void tv_external_files_free(tv_external_files *files);
