// The images among a prompt's tokens. An image's positions all have one token, so tokens alone do not identify a
// prompt.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"

namespace millrace {

// A picture that is known to decode.
struct Image {
  // Upright, and before any resizing.
  size_t width = 0;
  size_t height = 0;
  TokenId token = 0;
  size_t positions = 0;
  std::array<uint8_t, 32> key{};  // A digest of the file and of the tower.
  // What computing its rows takes for a while, beside those rows.
  uint64_t host_bytes = 0;
  uint64_t backend_bytes = 0;
  std::string file;
};

struct PromptImage {
  size_t position = 0;
  std::shared_ptr<const Image> image;

  size_t end() const { return position + image->positions; }
};

struct PromptView {
  std::span<const TokenId> tokens;
  std::span<const PromptImage> images;  // Ascending. Those that begin beyond the tokens do not count.

  PromptView first(size_t length) const { return {tokens.first(length), images}; }
  // Those that have a position in this range.
  std::span<const PromptImage> images_within(size_t first_position, size_t end) const;
  // With a part of each image's key for its first token. For guesses, where a rare collision costs only time.
  std::vector<TokenId> marked_tokens() const;
};

size_t common_length(PromptView left, PromptView right);

}  // namespace millrace
