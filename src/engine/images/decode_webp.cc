#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "engine/images/decode.h"

namespace millrace {

// An opaque picture gives the same pixels with an alpha channel as without.
Bitmap decode_webp(std::string_view file, const MemoryClaim& claim) {
  // The decoder's two canvases, and a lossless frame.
  constexpr uint64_t kDecoderBytesPerPixel = 12;
  const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  WebPBitstreamFeatures header;
  if (WebPGetFeatures(data.bytes, data.size, &header) != VP8_STATUS_OK) fail_damaged("WebP", "no header");
  Bitmap bitmap = new_bitmap(Bitmap::Kind::kRgba, header.width, header.height, kDecoderBytesPerPixel, claim);

  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                             WebPAnimDecoderDelete);
  WebPAnimInfo canvas{};
  uint8_t* frame = nullptr;
  int milliseconds = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0 || canvas.canvas_width != bitmap.width ||
      canvas.canvas_height != bitmap.height || WebPAnimDecoderGetNext(decoder.get(), &frame, &milliseconds) == 0)
    fail_damaged("WebP", "no whole frame");
  std::copy_n(frame, bitmap.pixels.size(), bitmap.pixels.begin());

  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &exif) != 0)
    bitmap.orientation = orientation_in_exif({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
  return bitmap;
}

}  // namespace millrace
