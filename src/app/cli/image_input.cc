#include "app/cli/image_input.h"

#include "base/base64.h"
#include "engine/memory_plan.h"

namespace millrace {
namespace {

constexpr std::string_view kImagePlaceholder = "<|kimi_image_placeholder|>";

}  // namespace

ImageInput::ImageInput(const std::filesystem::path& model_root, std::optional<uint64_t> memory_bytes)
    : reader_(model_root), claim_([memory_bytes](uint64_t size_bytes) {
        const uint64_t budget_bytes = find_host_budget(memory_bytes, {});
        if (size_bytes <= budget_bytes / 10 * 9) return;
        throw BadImage(fmt::format("takes {} to decode, and the budget is {}; scale it down, or raise --memory",
                                   format_bytes(size_bytes), format_bytes(budget_bytes)));
      }) {}

Images ImageInput::read_files(std::span<const std::filesystem::path> paths) {
  Images images;
  for (const std::filesystem::path& path : paths) {
    reader_.tower();
    images.push_back(reader_.read_named(quote_path(path), read_raw_file(path, kMaxImageFileBytes), claim_));
  }
  return images;
}

StoredImage store_image(const std::filesystem::path& path, std::string_view content) {
  // Browsers go by the content, as we do.
  return {path.filename(), "data:image/*;base64," + to_base64(content)};
}

StoredImage store_image(const std::filesystem::path& path) {
  return store_image(path, read_raw_file(path, kMaxImageFileBytes));
}

ChatPrompt encode_with_images(const Tokenizer& tokenizer, std::string_view text, bool allow_special,
                              const Images& images, size_t context_tokens) {
  const auto has = [&](std::string_view spelling) {
    return allow_special && text.find(spelling) != std::string_view::npos;
  };
  if (images.empty() || has("<|media_pad|>"))
    return place_images(tokenizer.encode(text, allow_special, context_tokens), images);
  ChatPrompt prompt;
  const bool has_places = has(kImagePlaceholder);
  for (const std::shared_ptr<const Image>& image : images) {
    if (has_places && !has(kImagePlaceholder)) break;
    if (has_places) {
      const size_t place = text.find(kImagePlaceholder);
      tokenizer.append_ids(text.substr(0, place), true, context_tokens, prompt.ids);
      text.remove_prefix(place + kImagePlaceholder.size());
    }
    append_image(tokenizer, image, prompt);
  }
  if (prompt.images.size() < images.size() || has(kImagePlaceholder))
    fail("the prompt does not have {} {} times; give it once for each image", kImagePlaceholder, images.size());
  tokenizer.append_ids(text, allow_special, context_tokens, prompt.ids);
  return prompt;
}

}  // namespace millrace
