#include "engine/images/decode.h"

#include <libexif/exif-data.h>

#include <memory>

#include "base/units.h"

namespace millrace {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view bytes;
  std::string_view format;
  Bitmap (*decode)(std::string_view file, const MemoryClaim& claim) = nullptr;
};

constexpr Signature kSignatures[] = {{0, "\x89PNG", "PNG", decode_png},
                                     {0, "\xff\xd8\xff", "JPEG", decode_jpeg},
                                     {8, "WEBP", "WebP", decode_webp},
                                     {0, "GIF8", "GIF", decode_gif},
                                     {4, "ftypavi", "AVIF"},
                                     {4, "ftyphe", "HEIC"},
                                     {4, "ftypmif1", "HEIC"},
                                     {4, "ftypmsf1", "HEIC"},
                                     {4, "ftyp", "video"},
                                     {0, "II*\0"sv, "TIFF"},
                                     {0, "MM\0*"sv, "TIFF"},
                                     {0, "BM", "BMP"},
                                     {0, "\xff\x0a", "JPEG XL"},
                                     {4, "JXL ", "JPEG XL"},
                                     {4, "jP  ", "JPEG 2000"},
                                     {0, "\0\0\1\0"sv, "ICO"},
                                     {0, "8BPS", "Photoshop"},
                                     {0, "%PDF", "PDF"}};

[[noreturn]] void fail_format(std::string_view format) {
  throw BadImage(fmt::format("is in the format {}, which cannot be read; convert it to PNG or JPEG", format));
}

}  // namespace

std::array<Bitmap::Rgba, 256> Bitmap::levels_of_grey() {
  std::array<Rgba, 256> levels{};
  for (size_t index = 0; index < levels.size(); ++index) {
    const auto level = static_cast<uint8_t>(index);
    levels[index] = {level, level, level, 255};
  }
  return levels;
}

Bitmap decode_picture(std::string_view file, const MemoryClaim& claim) {
  for (const auto& [offset, bytes, format, decode] : kSignatures) {
    if (file.size() < offset || !file.substr(offset).starts_with(bytes)) continue;
    if (decode == nullptr) fail_format(format);
    return decode(file, claim);
  }
  if (file.substr(0, 4 * kKiB).find("<svg") != std::string_view::npos) fail_format("SVG");
  throw BadImage(
      fmt::format("is {}; give a PNG, JPEG, WebP or GIF", file.empty() ? "empty" : "not a picture of a known format"));
}

Bitmap new_bitmap(Bitmap::Kind kind, size_t width, size_t height, uint64_t decoder_bytes_per_pixel,
                  const MemoryClaim& claim) {
  if (width == 0 || height == 0) throw BadImage("is damaged, and has no pixels; save it again");
  if (std::max(width, height) > kMaxPictureSide || uint64_t{width} * height > kMaxPicturePixels) {
    throw BadImage(fmt::format("has {} x {} pixels, and the limit is {} in all and {} on a side; scale it down", width,
                               height, kMaxPicturePixels, kMaxPictureSide));
  }
  // Decoders hold a few rows, and work in blocks.
  constexpr size_t kBlockPixels = 16;
  Bitmap bitmap{kind, width, height};
  if (claim) claim((width + kBlockPixels) * (height + kBlockPixels) * (bitmap.channels() + decoder_bytes_per_pixel));
  bitmap.pixels.resize(bitmap.size_bytes());
  return bitmap;
}

int orientation_in_exif(std::string_view block) {
  constexpr std::string_view kHeading = "Exif\0\0"sv;
  const std::string headed =
      std::string(block.starts_with(kHeading) ? "" : kHeading).append(block.substr(0, 64 * kKiB));
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<const uint8_t*>(headed.data()), headed.size()), exif_data_unref);
  if (!data) throw std::bad_alloc();
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

void fail_damaged(std::string_view format, std::string_view detail) {
  throw BadImage(fmt::format("is a damaged or incomplete {} ({}); save or copy it again", format, quote(detail)));
}

}  // namespace millrace
