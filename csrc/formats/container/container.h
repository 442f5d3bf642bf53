// This folder has the .tolva file: a header, the graph as ONNX has it, the weights where they can be mapped,
// and perhaps the same weights again as one processor's kernels read them. Start with docs/format.md, which
// is its specification. The graph inside is read and written by formats/onnx/.
#pragma once

#include <stdio.h>

#include "formats/io/file.h"
#include "formats/io/wire.h"
#include "graph/graph.h"

#define TV_CONTAINER_VERSION 2
// The packed section starts on a page, and each tensor on a cache line.
#define TV_CONTAINER_PAGE 4096
#define TV_CONTAINER_ALIGNMENT 64

// The first bytes of the file. A section ends where the next begins.
typedef struct tv_container_header {
  char magic[8];
  uint64_t version;
  uint64_t model_checksum;   // Of all from `graph_bytes` up to the packed section.
  uint64_t packed_checksum;  // Of all from there on.
  uint64_t file_bytes;
  uint64_t graph_bytes;  // The graph follows this header.
  uint64_t weights_offset;
  uint64_t packed_offset;
} tv_container_header;

// Whether the bytes begin as a .tolva file does, however few they are.
bool tv_container_is(tv_bytes bytes);
// Checks the version, the sizes and both checksums, on the pool's threads unless it is NULL. Gives the packed
// section, or NULL if there is none.
TV_MUST_USE tv_status tv_container_open(const tv_file *file, tv_pool *pool, tv_container_header *out_header,
                                        tv_blob **out_packed);
// Sets the magic, the version, the size and the checksums in a file whose header has the rest.
TV_MUST_USE tv_status tv_container_seal(FILE *stream, const char *path, tv_container_header *header);
TV_MUST_USE tv_status tv_container_seal_bytes(tv_blob *bytes, tv_container_header *header);

typedef struct tv_container_hook {
  // Called once the file at `draft` is a whole model. If `packs`, it appends the packed section to `stream`.
  tv_status (*call)(void *context, const char *draft, FILE *stream);
  void *context;
  bool packs;
} tv_container_hook;

// Whatever happens, `path` holds either its old contents or the whole new file. The graph is only read.
// `hook` may be NULL.
TV_MUST_USE tv_status tv_container_save(const tv_graph *graph, const char *path,
                                        const tv_container_hook *hook);
