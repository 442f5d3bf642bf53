#include "formats/onnx/wrong_format.h"

#include "base/memory.h"

#define PYTORCH "a PyTorch checkpoint or another "
#define EXPORT_IT ", not an ONNX model; export the model with torch.onnx.export"

static const struct {
  size_t offset;
  const char *magic;
  const char *description;
} signatures[] = {
    // First, since it starts with a length, which may look like any other signature.
    {8, "{\"", "a safetensors file, which holds weights but no graph; export the model to ONNX"},
    {0, "version https://git-lfs", "a Git LFS pointer, not the model itself; fetch it with 'git lfs pull'"},
    {0, "PK\x03\x04", PYTORCH "zip archive" EXPORT_IT},
    {0, "\x80\x02", PYTORCH "Python pickle" EXPORT_IT},
    {0, "\x80\x03", PYTORCH "Python pickle" EXPORT_IT},
    {0, "\x80\x04", PYTORCH "Python pickle" EXPORT_IT},
    {0, "\x80\x05", PYTORCH "Python pickle" EXPORT_IT},
    {4, "TFL3", "a TFLite model, not an ONNX model; convert it with tf2onnx"},
    {4, "ORTM", "in ONNX Runtime's own .ort format; use the .onnx file that it was made from"},
    {0, "GGUF", "a GGUF model, not an ONNX model"},
    {0, "\x89HDF", "an HDF5 file, perhaps a Keras model, not an ONNX model; convert it with tf2onnx"},
    {0, "\x93NUMPY", "a NumPy array, not an ONNX model"},
    {0, "\x1f\x8b", "compressed with gzip; unpack it first"},
    {0, "<?xml", "an XML file, not an ONNX model"},
};

static tv_bytes after(tv_bytes bytes, size_t offset) {
  return offset < bytes.size ? (tv_bytes){bytes.data + offset, bytes.size - offset} : (tv_bytes){0};
}

static tv_bytes skip_blanks(tv_bytes text) {
  static const char byte_order_mark[] = "\xef\xbb\xbf";
  if (tv_bytes_start_with(text, byte_order_mark)) {
    text = after(text, sizeof byte_order_mark - 1);
  }
  while (text.size > 0 && (*text.data == ' ' || (*text.data >= '\t' && *text.data <= '\r'))) {
    text = after(text, 1);
  }
  return text;
}

const char *tv_mistaken_file(tv_bytes bytes) {
  if (bytes.size == 0) {
    return "empty";
  }
  for (size_t index = 0; index < TV_COUNT_OF(signatures); index++) {
    if (tv_bytes_start_with(after(bytes, signatures[index].offset), signatures[index].magic)) {
      return signatures[index].description;
    }
  }
  tv_bytes text = skip_blanks(bytes);
  static const char *const page_starts[] = {"<!", "<h", "<H"};
  for (size_t index = 0; index < TV_COUNT_OF(page_starts); index++) {
    if (tv_bytes_start_with(text, page_starts[index])) {
      return "an HTML page, not an ONNX model; download the raw file instead of the page that shows it";
    }
  }
  return tv_bytes_start_with(text, "{") ? "JSON text, not an ONNX model" : NULL;
}
