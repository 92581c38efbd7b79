#include <turbojpeg.h>

#include <algorithm>
#include <memory>

#include "engine/images/decode.h"

namespace millrace {
namespace {

struct JpegSegments {
  std::string_view exif;
  bool is_progressive = false;
  bool has_end = false;
};

// libexif gives up at the first segment of the kind that it does not know, such as XMP.
JpegSegments find_segments(std::string_view file) {
  JpegSegments found;
  const auto byte_at = [&](size_t offset) { return static_cast<uint8_t>(file[offset]); };
  for (size_t at = file.find('\xff', 2); at < file.size() - 3; at = file.find('\xff', at + 1)) {
    const uint8_t marker = byte_at(at + 1);
    if (marker == 0xff || marker == 0) continue;
    if (marker == 0xda) {
      found.has_end = file.find("\xff\xd9", at) != std::string_view::npos;
      break;
    }
    const size_t length = size_t{byte_at(at + 2)} << 8 | byte_at(at + 3);
    const std::string_view content = file.substr(at + 4, length - 2);
    if (marker == 0xe1 && found.exif.empty() && content.starts_with("Exif")) found.exif = content;
    found.is_progressive |= marker == 0xc2 || marker == 0xca;
    at += length + 1;
  }
  return found;
}

// Cameras write files that draw such warnings, and every viewer shows them. Only the first warning is told.
bool leaves_pixels_whole(std::string_view warning) {
  return std::ranges::any_of(
      std::array{"extraneous bytes", "Invalid SOS parameters", "JFIF revision", "Adobe color transform"},
      [&](const char* words) { return warning.find(words) != std::string_view::npos; });
}

}  // namespace

Bitmap decode_jpeg(std::string_view file, const MemoryClaim& claim) {
  const std::unique_ptr<void, int (*)(void*)> decoder(tjInitDecompress(), tjDestroy);
  if (!decoder) throw std::bad_alloc();
  const JpegSegments segments = find_segments(file);
  const auto check = [&](int status) {
    if (status == 0) return;
    const std::string fault = tjGetErrorStr2(decoder.get());
    if (!leaves_pixels_whole(fault)) fail_damaged("JPEG", fault);
    if (!segments.has_end) fail_damaged("JPEG", "the file ends too early");
  };
  const auto* bytes = reinterpret_cast<const uint8_t*>(file.data());
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int colours = 0;
  check(tjDecompressHeader3(decoder.get(), bytes, file.size(), &width, &height, &subsampling, &colours));
  const bool is_cmyk = colours == TJCS_CMYK || colours == TJCS_YCCK;
  const auto [kind, format] = colours == TJCS_GRAY ? std::pair(Bitmap::Kind::kGrey, TJPF_GRAY)
                              : is_cmyk            ? std::pair(Bitmap::Kind::kCmyk, TJPF_CMYK)
                                                   : std::pair(Bitmap::Kind::kRgb, TJPF_RGB);
  // A progressive file's coefficients are held whole.
  Bitmap bitmap = new_bitmap(kind, width, height, segments.is_progressive ? 2 * Bitmap{kind}.channels() : 0, claim);
  check(tjDecompress2(decoder.get(), bytes, file.size(), bitmap.pixels.data(), width, 0, height, format,
                      TJFLAG_LIMITSCANS));
  if (is_cmyk) std::ranges::transform(bitmap.pixels, bitmap.pixels.begin(), std::bit_not());
  bitmap.orientation = orientation_in_exif(segments.exif);
  return bitmap;
}

}  // namespace millrace
