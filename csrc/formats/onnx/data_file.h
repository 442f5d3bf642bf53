// The file beside a saved ONNX model that holds its weights, where they do not fit into the model's own.
//
// Two files cannot be replaced in one step. So the weights get a name that is not in use, "<model>.data" or
// "<model>.2.data" and so on, and the old model's go only once the new model is in its place. A data file
// ends in a line that names its model, and one without that line is somebody else's and stays.
//
// Readers look for the data beside the path that they were given. If the model is saved through a link from
// another folder, that folder therefore gets a link to the data too.
#pragma once

#include "formats/io/atomic_file.h"

// Zero-initialised, it names nothing.
typedef struct tv_data_file {
  tv_text path;
  tv_text link;  // Empty if there is none.
} tv_data_file;

// Ends `draft`, which was opened at the model's path and holds the weights, and moves it to its name.
TV_MUST_USE tv_status tv_data_file_add(const tv_new_file *model, tv_new_file *draft, tv_data_file *out_data);
// The one that was written for the file that `model` is about to replace, if that file refers to it.
TV_MUST_USE tv_status tv_data_file_find(const tv_new_file *model, tv_data_file *out_data);
void tv_data_file_remove(const tv_data_file *data);
void tv_data_file_free(tv_data_file *data);
