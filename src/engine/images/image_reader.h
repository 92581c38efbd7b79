// Turning the pictures that users and tools give into Images of a prompt.
#pragma once

#include <deque>
#include <mutex>

#include "engine/images/decode.h"
#include "engine/text/chat_format.h"
#include "storage/reading/tower_files.h"

namespace millrace {

inline constexpr uint64_t kMaxImageFileBytes = 256 * kMiB;

// All but its key and its file. The bitmap's pixels need not be there.
Image describe_image(const VisionConfig& config, const Bitmap& bitmap, uint64_t decoding_bytes);

// It looks for the tower only when a picture comes. Thread-safe.
class ImageReader {
 public:
  explicit ImageReader(std::filesystem::path model_root) : model_root_(std::move(model_root)) {}

  // Throws what TowerFiles does, until the tower is there.
  const TowerFiles& tower();
  bool can_see();

  // Decodes the file to check it, unless it has done so lately. May throw a BadImage.
  std::shared_ptr<const Image> read(std::string file, const MemoryClaim& claim);
  // The same, but an Error begins with the name.
  std::shared_ptr<const Image> read_named(std::string_view name, std::string file, const MemoryClaim& claim);

 private:
  std::filesystem::path model_root_;
  std::mutex mutex_;
  std::optional<TowerFiles> tower_;
  std::deque<Image> checked_;  // Without their files. Clients send each picture again in every turn.
};

// Reads the data of a chat's images. One that cannot be shown is refused if the user has just added it. Any other would
// end the conversation for good, and becomes a note.
void read_images(ChatRequest& chat, ImageReader& reader, size_t context_tokens, const MemoryClaim& claim);

// Each pad token stands for the next image.
ChatPrompt place_images(std::span<const TokenId> ids, std::span<const std::shared_ptr<const Image>> images);

}  // namespace millrace
