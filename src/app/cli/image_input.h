// Pictures from a user's files, and their places in a prompt.
#pragma once

#include "engine/images/image_reader.h"
#include "engine/replies/conversation.h"

namespace millrace {

using Images = std::vector<std::shared_ptr<const Image>>;

class ImageInput {
 public:
  // Decoding stays within `memory_bytes`, or else within what is available.
  ImageInput(const std::filesystem::path& model_root, std::optional<uint64_t> memory_bytes);

  Images read_files(std::span<const std::filesystem::path> paths);
  void read_into(ChatRequest& chat, size_t context_tokens) { read_images(chat, reader_, context_tokens, claim_); }

 private:
  ImageReader reader_;
  MemoryClaim claim_;
};

StoredImage store_image(const std::filesystem::path& path, std::string_view content);
// For a server, which checks it.
StoredImage store_image(const std::filesystem::path& path);

// The images come before the text, unless `allow_special` and the text has a place for each.
ChatPrompt encode_with_images(const Tokenizer& tokenizer, std::string_view text, bool allow_special,
                              const Images& images, size_t context_tokens);

}  // namespace millrace
