#include "formats/load.h"

#include <string.h>

#include "base/checked.h"
#include "formats/onnx/import.h"
#include "formats/onnx/outline.h"
#include "tensor/encoded_constant.h"

static tv_status read_outline(tv_importer *importer, tv_pool *pool, tv_blob **out_packed,
                              tv_blob **out_outline) {
  const tv_file *file = importer->file;
  char magic[sizeof importer->container->magic];
  const size_t known = (size_t)tv_min((int64_t)tv_file_size(file), sizeof magic);
  TV_TRY(tv_file_copy(file, 0, known, magic));
  if (!tv_container_is((tv_bytes){magic, known})) {
    return tv_outline_read(file, 0, tv_file_size(file), out_outline);
  }
  tv_container_header *header = TV_REGION_NEW(&importer->scratch, tv_container_header, 1);
  if (!header) {
    return tv_out_of_memory();
  }
  importer->container = header;
  TV_TRY(tv_container_open(file, pool, header, out_packed));
  return tv_outline_read(file, sizeof *header, sizeof *header + header->graph_bytes, out_outline);
}

// Takes over the importer.
static tv_status load(tv_importer *importer, tv_pool *pool, tv_graph **out_graph) {
  tv_blob *packed = NULL;
  tv_blob *outline = NULL;
  tv_graph *graph = NULL;
  tv_status status = read_outline(importer, pool, &packed, &outline);
  if (!status && outline) {
    importer->bytes = (tv_bytes){outline->data, outline->size};
    status = tv_import_model(importer, &graph);
  }
  if (graph) {
    graph->packed_weights = tv_blob_retain(packed);
  }
  tv_importer_free(importer);
  tv_blob_release(outline);
  tv_blob_release(packed);
  if (status) {
    tv_graph_release(graph);
  }
  *out_graph = status ? NULL : graph;
  return status;
}

tv_status tv_load_file(const char *path, bool mapped, tv_pool *pool, tv_graph **out_graph) {
  tv_importer importer = {.external = {.model_path = path, .mapped = mapped}};
  TV_TRY(tv_file_open(path, mapped ? TV_FILE_MAPPED : TV_FILE_HELD, &importer.file));
  const char *slash = strrchr(path, '/');
  importer.external.folder =
      slash ? tv_region_text(&importer.scratch, path, slash == path ? 1 : (size_t)(slash - path)) : ".";
  if (!importer.external.folder) {
    tv_importer_free(&importer);
    return tv_out_of_memory();
  }
  return tv_status_context(load(&importer, pool, out_graph), "%s", path);
}

tv_status tv_load_bytes(tv_blob *bytes, const char *folder, tv_graph **out_graph) {
  tv_importer importer = {.external.folder = folder};
  TV_TRY(tv_file_wrap(bytes, &importer.file));
  return load(&importer, NULL, out_graph);
}

static tv_status load_raw(const char *path, size_t offset, const tv_tensor *description,
                          tv_constant **out_constant) {
  tv_file *file = NULL;
  TV_TRY(tv_file_open(path, TV_FILE_REOPENED, &file));
  tv_status status = tv_import_raw_tensor(file, offset, description, out_constant);
  tv_file_release(file);
  return status;
}

tv_status tv_load_weights(const char *path, size_t offset, const tv_tensor *description,
                          const char *stored_as, tv_constant **out_constant) {
  if (strcmp(stored_as, tv_dtype_name(description->dtype)) == 0) {
    return load_raw(path, offset, description, out_constant);
  }
  tv_encoding encoding;
  tv_tensor encoded;
  tv_constant *stored = NULL;
  TV_TRY(tv_encoding_parse(stored_as, description, &encoding));
  TV_TRY(tv_encoding_describe(encoding, description, &encoded));
  TV_TRY(load_raw(path, offset, &encoded, &stored));
  tv_status status = tv_constant_create_encoded(description, encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}
