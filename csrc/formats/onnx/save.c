#include "formats/onnx/save.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/checked.h"
#include "formats/container/container.h"
#include "formats/io/atomic_file.h"
#include "formats/onnx/data_file.h"
#include "formats/onnx/export.h"
#include "graph/infer.h"

static tv_status list_graphs(tv_exporter *exporter) {
  TV_TRY(TV_ARRAY_PUSH(&exporter->graphs, exporter->graph));
  for (size_t visited = 0; visited < exporter->graphs.count; visited++) {
    TV_FOR_EACH_NODE (node, exporter->graphs.items[visited]) {
      for (size_t index = 0; index < node->attributes.count; index++) {
        if (node->attributes.items[index].type == TV_ATTRIBUTE_GRAPH) {
          TV_TRY(TV_ARRAY_PUSH(&exporter->graphs, node->attributes.items[index].graph));
        }
      }
    }
  }
  return TV_OK;
}

// Of a .tolva file, in which a node says only where it differs. No node can say that it has no precision.
static tv_status choose_defaults(tv_exporter *exporter) {
  int opset = 0;
  tv_dtype precision = TV_UNDEFINED;
  bool all_have_precisions = true;
  for (size_t index = 0; index < exporter->graphs.count; index++) {
    TV_FOR_EACH_NODE (node, exporter->graphs.items[index]) {
      opset = opset == 0 && !node->op->domain ? node->opset : opset;
      precision = precision == TV_UNDEFINED && !node->precision_named ? node->precision : precision;
      all_have_precisions &= node->precision != TV_UNDEFINED;
    }
  }
  exporter->usual_precision = all_have_precisions ? precision : TV_UNDEFINED;
  return TV_ARRAY_PUSH(&exporter->opsets, (tv_opset){"", opset > 0 ? opset : TV_NEWEST_OPSET});
}

// Ends with the first, measuring pass.
static tv_status prepare(tv_exporter *exporter, const tv_graph *graph) {
  TV_TRY(tv_graph_clone(graph, &exporter->graph));
  TV_TRY(list_graphs(exporter));
  for (size_t index = 0; index < exporter->graphs.count; index++) {
    TV_TRY(exporter->container ? TV_OK
                               : tv_export_spell_out_encodings(exporter, exporter->graphs.items[index]));
    TV_TRY(tv_export_separate_outputs(exporter, exporter->graphs.items[index]));
  }
  TV_TRY(tv_graph_infer(exporter->graph));
  TV_TRY(exporter->container ? choose_defaults(exporter) : tv_export_settle_opsets(exporter));
  TV_TRY(tv_export_settle_names(exporter));
  return tv_export_write(exporter);
}

static void free_exporter(tv_exporter *exporter) {
  if (exporter->graph) {
    tv_graph_release(exporter->graph);
  }
  tv_free((void *)exporter->graphs.items);
  tv_free(exporter->opsets.items);
  tv_map_free(&exporter->decoders);
  tv_map_free(&exporter->offsets);
  tv_writer_free(&exporter->model);
  tv_writer_free(&exporter->data);
}

static tv_status check_size(const tv_exporter *exporter, const char *advice) {
  if (exporter->model.size > TV_MAX_PROTOBUF_BYTES) {
    return tv_fail(TV_LIMIT_ERROR, "the model takes %zu bytes, past protobuf's limit of 2 GB%s",
                   exporter->model.size, advice);
  }
  return TV_OK;
}

static tv_status write_bytes(tv_exporter *exporter, tv_blob **out_bytes) {
  TV_TRY(check_size(exporter, "; save it to a path, and its weights go into a second file"));
  TV_TRY(tv_blob_allocate(exporter->model.size, out_bytes));
  tv_writer_restart(&exporter->model, (*out_bytes)->data, NULL, NULL);
  return tv_export_write(exporter);
}

// The weights come first, so that their file has its name only for a moment before a model refers to it.
static tv_status move_weights_out(tv_exporter *exporter, const tv_new_file *model, tv_data_file *data) {
  if (!model->draft.bytes) {
    return tv_fail(TV_LIMIT_ERROR, "the model needs a second file for its weights, so it cannot go to '%s'",
                   model->path);
  }
  tv_new_file draft = {0};
  tv_status status = tv_new_file_open(&draft, model->path);
  exporter->data_location = "";
  tv_writer_restart(&exporter->model, NULL, NULL, NULL);
  tv_writer_restart(&exporter->data, NULL, draft.stream, model->path);
  status = status ? status : tv_export_write(exporter);
  status = status ? status : tv_data_file_add(model, &draft, data);
  tv_new_file_discard(&draft);
  TV_TRY(status);
  exporter->data_location = tv_path_name(data->path.bytes);
  tv_writer_restart(&exporter->model, NULL, NULL, NULL);
  tv_writer_restart(&exporter->data, NULL, NULL, NULL);
  TV_TRY(tv_export_write(exporter));
  tv_writer_restart(&exporter->data, NULL, NULL, NULL);
  return check_size(exporter, ", even without its weights");
}

static tv_status write_files(tv_exporter *exporter, size_t max_bytes, tv_new_file *model, tv_data_file *data,
                             tv_data_file *old_data) {
  if (exporter->model.size > max_bytes) {
    TV_TRY(move_weights_out(exporter, model, data));
  }
  tv_writer_restart(&exporter->model, NULL, model->stream, model->path);
  TV_TRY(tv_export_write(exporter));
  TV_TRY(tv_new_file_close(model));
  TV_TRY(tv_data_file_find(model, old_data));
  return tv_new_file_commit(model);
}

tv_status tv_save_file(const tv_graph *graph, const char *path, size_t max_bytes) {
  tv_exporter exporter = {0};
  tv_new_file model = {0};
  tv_data_file data = {0};
  tv_data_file old_data = {0};
  tv_status status = prepare(&exporter, graph);
  status = status ? status : tv_new_file_open(&model, path);
  status = status ? status : write_files(&exporter, max_bytes, &model, &data, &old_data);
  // If the old model had lost its weights, the new ones may have taken their name.
  if (status || strcmp(tv_text_get(&data.path), tv_text_get(&old_data.path)) != 0) {
    tv_data_file_remove(status ? &data : &old_data);
  }
  tv_data_file_free(&data);
  tv_data_file_free(&old_data);
  tv_new_file_discard(&model);
  free_exporter(&exporter);
  return status;
}

static tv_status seek(FILE *stream, uint64_t offset, const char *path) {
  return fseeko(stream, (off_t)offset, SEEK_SET) == 0 ? TV_OK : tv_fail_os(errno, path);
}

static tv_status extend(FILE *stream, uint64_t size, const char *path) {
  return fflush(stream) == 0 && ftruncate(fileno(stream), (off_t)size) == 0 ? TV_OK : tv_fail_os(errno, path);
}

static uint64_t aligned(uint64_t offset, int64_t alignment) {
  return (uint64_t)tv_round_up((int64_t)offset, alignment);
}

// After the measuring pass.
static tv_container_header lay_out(const tv_exporter *exporter, bool packs) {
  tv_container_header header = {.graph_bytes = exporter->model.size};
  header.weights_offset =
      aligned(sizeof header + header.graph_bytes, exporter->data.size > 0 ? TV_CONTAINER_ALIGNMENT : 1);
  header.packed_offset = aligned(header.weights_offset + exporter->data.size, packs ? TV_CONTAINER_PAGE : 1);
  return header;
}

// One pass writes the graph into memory, and the weights straight to their place in the file.
static tv_status write_sections(tv_exporter *exporter, FILE *stream, const char *path,
                                const tv_container_header *header) {
  tv_blob *graph = NULL;
  TV_TRY(seek(stream, header->weights_offset, path));
  TV_TRY(tv_blob_allocate(exporter->model.size, &graph));
  tv_writer_restart(&exporter->model, graph->data, NULL, NULL);
  tv_writer_restart(&exporter->data, NULL, stream, path);
  tv_status status = tv_export_write(exporter);
  status = status ? status : seek(stream, sizeof *header, path);
  if (!status && fwrite(graph->data, 1, graph->size, stream) != graph->size) {
    status = tv_fail_os(errno, path);
  }
  tv_blob_release(graph);
  return status ? status : extend(stream, header->packed_offset, path);
}

static tv_status write_container(tv_exporter *exporter, const char *path, tv_new_file *file,
                                 const tv_container_hook *hook) {
  const bool packs = hook && hook->packs;
  tv_container_header header = lay_out(exporter, packs);
  TV_TRY(tv_new_file_open_seekable(file, path));
  TV_TRY(write_sections(exporter, file->stream, path, &header));
  TV_TRY(tv_container_seal(file->stream, file->draft.bytes, &header));
  TV_TRY(seek(file->stream, header.packed_offset, path));
  TV_TRY(hook ? hook->call(hook->context, file->draft.bytes, file->stream) : TV_OK);
  TV_TRY(packs ? tv_container_seal(file->stream, file->draft.bytes, &header) : TV_OK);
  return tv_new_file_commit(file);
}

tv_status tv_container_save(const tv_graph *graph, const char *path, const tv_container_hook *hook) {
  tv_exporter exporter = {.container = true};
  tv_new_file file = {0};
  tv_status status = prepare(&exporter, graph);
  if (!status) {
    status = write_container(&exporter, path, &file, hook);
  }
  tv_new_file_discard(&file);
  free_exporter(&exporter);
  return status;
}

static tv_status write_container_bytes(tv_exporter *exporter, tv_blob **out_bytes) {
  tv_container_header header = lay_out(exporter, false);
  TV_TRY(tv_blob_allocate_sparse(header.packed_offset, out_bytes));
  char *bytes = (*out_bytes)->data;
  tv_writer_restart(&exporter->model, bytes + sizeof header, NULL, NULL);
  tv_writer_restart(&exporter->data, bytes + header.weights_offset, NULL, NULL);
  TV_TRY(tv_export_write(exporter));
  return tv_container_seal_bytes(*out_bytes, &header);
}

tv_status tv_save_bytes(const tv_graph *graph, bool as_container, tv_blob **out_bytes) {
  tv_exporter exporter = {.container = as_container};
  tv_blob *bytes = NULL;
  tv_status status = prepare(&exporter, graph);
  if (!status) {
    status = as_container ? write_container_bytes(&exporter, &bytes) : write_bytes(&exporter, &bytes);
  }
  free_exporter(&exporter);
  if (status) {
    tv_blob_release(bytes);
    return status;
  }
  *out_bytes = bytes;
  return TV_OK;
}
