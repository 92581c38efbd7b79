#include <gif_lib.h>

#include <algorithm>
#include <memory>

#include "engine/images/decode.h"

namespace millrace {
namespace {

int read_gif_bytes(GifFileType* gif, GifByteType* bytes, int wanted) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const size_t count = rest.copy(reinterpret_cast<char*>(bytes), wanted);
  rest.remove_prefix(count);
  return static_cast<int>(count);
}

void check_gif(bool is_sound, int error) {
  const char* words = GifErrorString(error);
  if (!is_sound) fail_damaged("GIF", words != nullptr ? words : "no frame");
}

void check_gif_step(const GifFileType* gif, int status) { check_gif(status == GIF_OK, gif->Error); }

// Returns the first frame's transparent colour.
int skip_to_frame(GifFileType* gif) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  for (GifRecordType record = UNDEFINED_RECORD_TYPE;;) {
    check_gif_step(gif, DGifGetRecordType(gif, &record));
    if (record == IMAGE_DESC_RECORD_TYPE) return control.TransparentColor;
    check_gif(record == EXTENSION_RECORD_TYPE, 0);
    int code = 0;
    GifByteType* block = nullptr;
    check_gif_step(gif, DGifGetExtension(gif, &code, &block));
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) check_gif_step(gif, DGifGetExtensionNext(gif, &block));
  }
}

// Pillow takes such a picture as grey, and so resizes it smoothly.
bool has_levels_of_grey(const ColorMapObject* map) {
  for (int index = 0; map != nullptr && index < map->ColorCount; ++index) {
    const GifColorType colour = map->Colors[index];
    if (colour.Red != index || colour.Green != index || colour.Blue != index) return false;
  }
  return true;
}

void read_frame(GifFileType* gif, Bitmap& bitmap) {
  using Passes = std::vector<std::pair<int, int>>;  // Their first rows and steps.
  const GifImageDesc& frame = gif->Image;
  for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int row = first; row < frame.Height; row += step)
      check_gif_step(gif, DGifGetLine(gif, &bitmap.pixels[(frame.Top + row) * bitmap.width + frame.Left], frame.Width));
  }
}

}  // namespace

Bitmap decode_gif(std::string_view file, const MemoryClaim& claim) {
  int error = 0;
  const std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif(
      DGifOpen(&file, read_gif_bytes, &error), [](GifFileType* opened) { DGifCloseFile(opened, nullptr); });
  check_gif(gif != nullptr, error);
  const int transparent = skip_to_frame(gif.get());
  check_gif_step(gif.get(), DGifGetImageDesc(gif.get()));
  const GifImageDesc& frame = gif->Image;
  check_gif(frame.Width > 0 && frame.Height > 0, 0);
  const ColorMapObject* map = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  const bool is_grey = has_levels_of_grey(map);
  Bitmap bitmap = new_bitmap(is_grey ? Bitmap::Kind::kGrey : Bitmap::Kind::kPalette,
                             std::max(gif->SWidth, frame.Left + frame.Width),
                             std::max(gif->SHeight, frame.Top + frame.Height), 0, claim);
  if (!is_grey) {
    bitmap.colours.fill({0, 0, 0, 255});
    for (int index = 0; index < map->ColorCount; ++index)
      bitmap.colours[index] = {map->Colors[index].Red, map->Colors[index].Green, map->Colors[index].Blue, 255};
  }
  if (transparent != NO_TRANSPARENT_COLOR) {
    bitmap.colours[transparent][3] = 0;
    std::ranges::fill(bitmap.pixels, transparent);
  }
  read_frame(gif.get(), bitmap);
  return bitmap;
}

}  // namespace millrace
