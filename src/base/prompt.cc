#include "base/prompt.h"

#include <algorithm>
#include <cstring>

namespace millrace {

std::span<const PromptImage> PromptView::images_within(size_t first_position, size_t end) const {
  if (first_position >= end) return {};
  return {std::ranges::partition_point(images, [&](const PromptImage& each) { return each.end() <= first_position; }),
          std::ranges::partition_point(images, [&](const PromptImage& each) { return each.position < end; })};
}

std::vector<TokenId> PromptView::marked_tokens() const {
  std::vector<TokenId> marked(tokens.begin(), tokens.end());
  for (const auto& [position, image] : images_within(0, tokens.size()))
    std::memcpy(&marked[position], image->key.data(), sizeof(TokenId));
  return marked;
}

size_t common_length(PromptView left, PromptView right) {
  auto length = static_cast<size_t>(std::ranges::mismatch(left.tokens, right.tokens).in1 - left.tokens.begin());
  const auto [in_left, in_right] =
      std::ranges::mismatch(left.images, right.images, [](const PromptImage& one, const PromptImage& other) {
        return one.position == other.position && one.image->key == other.image->key;
      });
  if (in_left != left.images.end()) length = std::min(length, in_left->position);
  return in_right != right.images.end() ? std::min(length, in_right->position) : length;
}

}  // namespace millrace
