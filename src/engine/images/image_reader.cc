#include "engine/images/image_reader.h"

#include <openssl/sha.h>

#include "base/base64.h"
#include "engine/images/prepare.h"

namespace millrace {
namespace {

constexpr size_t kMostCheckedImages = 1024;

std::array<uint8_t, SHA256_DIGEST_LENGTH> sha256_of(std::string_view bytes) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

Image describe_picture(const VisionConfig& config, std::string_view file, const MemoryClaim& claim) {
  uint64_t decoding_bytes = 0;
  const Bitmap bitmap = decode_picture(file, [&](uint64_t size_bytes) {
    decoding_bytes = size_bytes;
    if (claim) claim(size_bytes);
  });
  return describe_image(config, bitmap, decoding_bytes);
}

std::string file_in(std::string_view data) {
  const std::string start = lower_case(trimmed(data).substr(0, 16));
  if (start.empty()) throw BadImage("has no data; send the picture inline, in base64");
  if (!start.starts_with("data:") && start.find(':') != std::string::npos)
    throw BadImage("is a URL, and none is fetched; send the picture inline, in base64");
  std::optional<std::string> file = from_inline_data(data);
  if (!file) throw BadImage("is not valid base64; send the picture's own bytes inline, and no name or address");
  return std::move(*file);
}

void read_image_part(ContentPart& part, bool is_new, ImageReader& reader, const MemoryClaim& claim) {
  const auto leave_out = [&](const std::string& refusal, std::string note) {
    if (is_new) throw Error(refusal);
    part = {std::move(note)};
  };
  try {
    reader.tower();
    part = {.image = reader.read(file_in(part.text), claim)};
  } catch (const BadImage& fault) {
    leave_out(fmt::format("{} {}", part.image_source, fault.what()),
              fmt::format("[An image is left out here, since it {}.]", cause_of(fault.what())));
  } catch (const NoTower& fault) {
    leave_out(fmt::format("{} is an image, but {}", part.image_source, fault.what()),
              "[An image is left out here, since only text can be read.]");
  } catch (const MissingTower& fault) {
    leave_out(fault.what(), fmt::format("[An image is left out here, since {}]", fault.what()));
  }
}

}  // namespace

Image describe_image(const VisionConfig& config, const Bitmap& bitmap, uint64_t decoding_bytes) {
  const PatchGrid grid = prepared_size(config, bitmap.upright_width(), bitmap.upright_height()).grid;
  const uint64_t running_bytes = grid.patches() * config.tower.patch_width() + tower_host_bytes(config.tower);
  return {
      .width = bitmap.upright_width(),
      .height = bitmap.upright_height(),
      .token = config.pad_token,
      .positions = grid.tokens(),
      .host_bytes = std::max({decoding_bytes, bitmap.size_bytes() + preparing_bytes(config, bitmap), running_bytes}),
      .backend_bytes = tower_backend_bytes(config.tower, grid)};
}

const TowerFiles& ImageReader::tower() {
  const std::lock_guard lock(mutex_);
  if (!tower_) tower_.emplace(model_root_);
  return *tower_;
}

bool ImageReader::can_see() try {
  tower();
  return true;
} catch (const Error&) {
  return false;
}

std::shared_ptr<const Image> ImageReader::read(std::string file, const MemoryClaim& claim) {
  const TowerFiles& files = tower();
  const auto file_digest = sha256_of(file);
  const auto key = sha256_of(std::string(file_digest.begin(), file_digest.end()) + files.identity());
  const std::lock_guard lock(mutex_);
  const auto known = std::ranges::find(checked_, key, &Image::key);
  Image image = known != checked_.end() ? *known : describe_picture(files.config(), file, claim);
  image.key = key;
  if (known == checked_.end()) checked_.push_back(image);
  if (checked_.size() > kMostCheckedImages) checked_.pop_front();
  image.file = std::move(file);
  return std::make_shared<const Image>(std::move(image));
}

std::shared_ptr<const Image> ImageReader::read_named(std::string_view name, std::string file,
                                                     const MemoryClaim& claim) try {
  return read(std::move(file), claim);
} catch (const BadImage& fault) {
  fail("{} {}", name, fault.what());
}

void read_images(ChatRequest& chat, ImageReader& reader, size_t context_tokens, const MemoryClaim& claim) {
  size_t answered = chat.messages.size() - (chat.continues_last_message ? 1 : 0);
  while (answered > 0 && chat.messages[answered - 1].role != Role::kAssistant) --answered;
  size_t positions = 0;
  for (size_t index = 0; index < chat.messages.size(); ++index) {
    ChatMessage& message = chat.messages[index];
    for (ContentPart& part : message.parts) {
      if (!part.image_source.empty())
        read_image_part(part, index >= answered && message.role != Role::kTool, reader, claim);
      positions += part.image ? part.image->positions : 0;
      if (positions > context_tokens + Tokenizer::kCountedBeyondContext) throw PromptTooLong(context_tokens);
    }
  }
}

ChatPrompt place_images(std::span<const TokenId> ids, std::span<const std::shared_ptr<const Image>> images) {
  if (images.empty()) return {{ids.begin(), ids.end()}};
  const TokenId pad = images.front()->token;
  if (const auto pads = std::ranges::count(ids, pad); pads != std::ssize(images))
    fail("the prompt has <|media_pad|> (id {}) {} times for {} images; give it once for each", pad, pads,
         images.size());
  ChatPrompt prompt;
  for (const TokenId id : ids) {
    if (id == pad) prompt.images.push_back({prompt.ids.size(), images[prompt.images.size()]});
    prompt.ids.insert(prompt.ids.end(), id == pad ? prompt.images.back().image->positions : 1, id);
  }
  return prompt;
}

}  // namespace millrace
