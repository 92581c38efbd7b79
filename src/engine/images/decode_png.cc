#include <png.h>

#include <cstring>

#include "engine/images/decode.h"

namespace millrace {
namespace {

class PngDecoder {
 public:
  explicit PngDecoder(std::string_view file) : rest_(file) {
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, this, read_bytes);
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Bitmap decode(const MemoryClaim& claim) {
    if (!attempt([this] { read_header(); })) fail_damaged("PNG", fault_.data());
    Bitmap bitmap = new_bitmap(kind(), png_get_image_width(png_, info_), png_get_image_height(png_, info_), 0, claim);
    read_colours(bitmap);
    if (!attempt([&] { read_rows(bitmap); })) fail_damaged("PNG", fault_.data());
    // EXIF may follow the pixels. They are whole whatever else follows.
    attempt([this] { png_read_end(png_, info_); });
    png_bytep exif = nullptr;
    png_uint_32 exif_bytes = 0;
    if (png_get_eXIf_1(png_, info_, &exif_bytes, &exif) != 0)
      bitmap.orientation = orientation_in_exif({reinterpret_cast<const char*>(exif), exif_bytes});
    return bitmap;
  }

 private:
  // libpng's errors jump out of `step`, which therefore holds no object with a destructor.
  template <typename Step>
  bool attempt(Step step) {
    if (setjmp(png_jmpbuf(png_)) != 0) return false;  // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
    step();
    return true;
  }

  static void note_fault(png_structp png, png_const_charp message) {
    auto& fault = static_cast<PngDecoder*>(png_get_error_ptr(png))->fault_;
    std::strncpy(fault.data(), message, fault.size() - 1);
    png_longjmp(png, 1);
  }

  static void read_bytes(png_structp png, png_bytep bytes, size_t count) {
    std::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "the file ends too early");
    std::memcpy(bytes, rest.data(), count);
    rest.remove_prefix(count);
  }

  void read_header() {
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    // Texts and colour profiles are compressed, and nothing needs them.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png_, info_);
  }

  // Pillow resizes one bit a pixel as it does a palette.
  Bitmap::Kind kind() const {
    const int type = png_get_color_type(png_, info_);
    if (type == PNG_COLOR_TYPE_PALETTE || png_get_bit_depth(png_, info_) == 1) return Bitmap::Kind::kPalette;
    if (type == PNG_COLOR_TYPE_GRAY) return Bitmap::Kind::kGrey;
    if (type == PNG_COLOR_TYPE_GRAY_ALPHA) return Bitmap::Kind::kGreyAlpha;
    return type == PNG_COLOR_TYPE_RGB ? Bitmap::Kind::kRgb : Bitmap::Kind::kRgba;
  }

  void read_colours(Bitmap& bitmap) const {
    png_bytep alphas = nullptr;
    int alpha_count = 0;
    png_color_16p transparent = nullptr;
    const bool has_transparency = png_get_tRNS(png_, info_, &alphas, &alpha_count, &transparent) != 0;
    const int depth = png_get_bit_depth(png_, info_);
    if (png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY) {
      if (depth == 1) bitmap.colours[1] = bitmap.colours[255];
      if (has_transparency) bitmap.colours[(depth == 16 ? transparent->gray >> 8 : transparent->gray) % 256][3] = 0;
    }
    png_colorp palette = nullptr;
    int count = 0;
    if (png_get_color_type(png_, info_) != PNG_COLOR_TYPE_PALETTE || png_get_PLTE(png_, info_, &palette, &count) == 0)
      return;
    bitmap.colours.fill({0, 0, 0, 255});
    for (int index = 0; index < count; ++index) {
      const png_color colour = palette[index];
      bitmap.colours[index] = {colour.red, colour.green, colour.blue,
                               index < alpha_count ? alphas[index] : uint8_t{255}};
    }
  }

  void read_rows(Bitmap& bitmap) {
    const int depth = png_get_bit_depth(png_, info_);
    png_set_strip_16(png_);
    png_set_packing(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    for (int pass = 0; pass < passes; ++pass) {
      for (size_t row = 0; row < bitmap.height; ++row)
        png_read_row(png_, &bitmap.pixels[row * bitmap.width * bitmap.channels()], nullptr);
    }
    if (bitmap.kind != Bitmap::Kind::kGrey || depth >= 8) return;
    for (uint8_t& level : bitmap.pixels) level *= 255 / ((1 << depth) - 1);
  }

  std::string_view rest_;
  std::array<char, 128> fault_{};
  png_structp png_ =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, this, note_fault, [](png_structp, png_const_charp) {});
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

Bitmap decode_png(std::string_view file, const MemoryClaim& claim) { return PngDecoder(file).decode(claim); }

}  // namespace millrace
