#include "formats/load.h"

#include <string.h>

#include "formats/import.h"

// Takes over the importer.
static tv_status load(tv_importer *importer, tv_graph **out_graph) {
  tv_blob *mapping = NULL;
  tv_graph *graph = NULL;
  tv_status status = tv_file_map(importer->file, &mapping);
  if (!status) {
    importer->bytes = (tv_bytes){mapping->data, mapping->size};
    status = tv_import_model(importer, &graph);
  }
  tv_importer_free(importer);
  tv_blob_release(mapping);
  if (status && graph) {
    tv_graph_release(graph);
  }
  *out_graph = status ? NULL : graph;
  return status;
}

tv_status tv_load_file(const char *path, tv_graph **out_graph) {
  tv_importer importer = {.external.model_path = path};
  TV_TRY(tv_file_open(path, TV_SMALL_FILE_BYTES, &importer.file));
  const char *slash = strrchr(path, '/');
  importer.external.folder =
      slash ? tv_region_text(&importer.scratch, path, slash == path ? 1 : (size_t)(slash - path)) : ".";
  if (!importer.external.folder) {
    tv_importer_free(&importer);
    return tv_out_of_memory();
  }
  tv_status status = load(&importer, out_graph);
  // The message of a system error is the path itself.
  return status && tv_status_code(status) != TV_OS_ERROR ? tv_status_context(status, "%s", path) : status;
}

tv_status tv_load_bytes(tv_blob *bytes, const char *folder, tv_graph **out_graph) {
  tv_importer importer = {.external.folder = folder};
  TV_TRY(tv_file_wrap(bytes, &importer.file));
  return load(&importer, out_graph);
}
