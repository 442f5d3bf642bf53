#include "formats/load.h"

#include <string.h>

#include "formats/import.h"

static void release_mapping(void *mapping) {
  tv_blob_release(mapping);
}

// Unlike an ONNX file, a container stays mapped, so that processes share its pages.
static tv_status import_container(tv_importer *importer, tv_blob *mapping, tv_graph **out_graph) {
  tv_container_header *header = TV_REGION_NEW(&importer->scratch, tv_container_header, 1);
  TV_TRY(header ? tv_container_open(importer->bytes, !tv_file_is_resident(importer->file), header)
                : tv_out_of_memory());
  importer->container = header;
  tv_file_release(importer->file);
  importer->file = NULL;
  TV_TRY(tv_file_wrap(mapping, &importer->file));
  TV_TRY(tv_import_model(importer, out_graph));
  if (header->packed_offset == mapping->size) {
    return TV_OK;
  }
  return tv_blob_wrap((char *)mapping->data + header->packed_offset, mapping->size - header->packed_offset,
                      release_mapping, tv_blob_retain(mapping), &(*out_graph)->packed_weights);
}

// Takes over the importer.
static tv_status load(tv_importer *importer, tv_graph **out_graph) {
  tv_blob *mapping = NULL;
  tv_graph *graph = NULL;
  tv_status status = tv_file_map(importer->file, &mapping);
  if (!status) {
    importer->bytes = (tv_bytes){mapping->data, mapping->size};
    status = tv_container_is(importer->bytes) ? import_container(importer, mapping, &graph)
                                              : tv_import_model(importer, &graph);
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
