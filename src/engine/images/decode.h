// Picture files to pixels, in the kinds that Moonshot's preprocessing tells apart.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "base/error.h"

namespace millrace {

// Pillow's limit, and so Moonshot's.
inline constexpr uint64_t kMaxPicturePixels = 178'956'970;
inline constexpr size_t kMaxPictureSide = 1'000'000;

// A fault of the picture itself. The message goes on from its name: "is damaged ...".
class BadImage : public Error {
 public:
  using Error::Error;
};

struct Bitmap {
  enum class Kind : uint8_t { kPalette, kGrey, kGreyAlpha, kRgb, kRgba, kCmyk };
  using Rgba = std::array<uint8_t, 4>;

  Kind kind = Kind::kRgb;
  size_t width = 0;  // As stored.
  size_t height = 0;
  std::vector<uint8_t> pixels;
  // The colours of a palette's numbers, or of the levels of grey, one of which may be transparent.
  std::array<Rgba, 256> colours = levels_of_grey();
  int orientation = 1;  // EXIF's.

  static std::array<Rgba, 256> levels_of_grey();
  size_t channels() const { return std::array<size_t, 6>{1, 1, 2, 3, 4, 4}[static_cast<size_t>(kind)]; }
  uint64_t size_bytes() const { return uint64_t{width} * height * channels(); }
  bool is_transposed() const { return orientation >= 5; }
  size_t upright_width() const { return is_transposed() ? height : width; }
  size_t upright_height() const { return is_transposed() ? width : height; }
};

// Told the memory that decoding takes, once the header is read and before any is taken. It may throw. May be empty.
using MemoryClaim = std::function<void(uint64_t size_bytes)>;

// PNG, JPEG, WebP or GIF, whatever the file's name. An animation gives its first frame.
Bitmap decode_picture(std::string_view file, const MemoryClaim& claim = {});

// The rest is for the decoders.

Bitmap decode_png(std::string_view file, const MemoryClaim& claim);
Bitmap decode_jpeg(std::string_view file, const MemoryClaim& claim);
Bitmap decode_webp(std::string_view file, const MemoryClaim& claim);
Bitmap decode_gif(std::string_view file, const MemoryClaim& claim);

// Checks a header's size against the limits, and claims the memory. The pixels are zero.
Bitmap new_bitmap(Bitmap::Kind kind, size_t width, size_t height, uint64_t decoder_bytes_per_pixel,
                  const MemoryClaim& claim);
// 1 unless the block names another.
int orientation_in_exif(std::string_view block);
[[noreturn]] void fail_damaged(std::string_view format, std::string_view detail);

}  // namespace millrace
