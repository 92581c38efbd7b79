#include "engine/replies/reply_record.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <thread>

namespace millrace {
namespace {

// A client's retry can come before the server has seen its first connection close.
constexpr double kHolderLeavesSeconds = 0.3;

constexpr uint32_t kNoToken = UINT32_MAX;

enum class StepKind : uint8_t { kToken = 0, kStop = 1, kLength = 2 };
constexpr size_t kStepHeadBytes = sizeof(StepKind) + sizeof(uint32_t);

std::string encode(const RecordedStep& step) {
  const StepKind kind = !step.finish_reason                         ? StepKind::kToken
                        : step.finish_reason == FinishReason::kStop ? StepKind::kStop
                                                                    : StepKind::kLength;
  const uint32_t token = step.token.value_or(kNoToken);
  std::string bytes(kStepHeadBytes, static_cast<char>(kind));
  std::memcpy(bytes.data() + sizeof kind, &token, sizeof token);
  return bytes + step.scores;
}

RecordedStep decode(const std::string& bytes) {
  const auto kind = static_cast<StepKind>(bytes[0]);
  uint32_t token = 0;
  std::memcpy(&token, bytes.data() + sizeof kind, sizeof token);
  RecordedStep step{.scores = bytes.substr(kStepHeadBytes)};
  if (token != kNoToken || kind == StepKind::kToken) step.token = token;
  if (kind != StepKind::kToken)
    step.finish_reason = kind == StepKind::kStop ? FinishReason::kStop : FinishReason::kLength;
  return step;
}

Track track_of(size_t choice) { return static_cast<Track>(static_cast<size_t>(Track::kFirstChoice) + choice); }

}  // namespace

RequestKey& RequestKey::add_number(uint64_t number) {
  digest_ = extend_key(digest_, std::as_bytes(std::span(&number, 1)));
  return *this;
}

RequestKey& RequestKey::add_text(std::string_view text) {
  digest_ = extend_key(digest_, bytes_of(text));
  return *this;
}

RequestKey& RequestKey::add_ids(std::span<const TokenId> ids) {
  digest_ = extend_key(digest_, std::as_bytes(ids));
  return *this;
}

RequestKey& RequestKey::add_prompt(PromptView prompt) {
  for (const auto& [position, image] : prompt.images)
    digest_ = extend_key(add_number(position).digest_, std::as_bytes(std::span(image->key)));
  return add_ids(prompt.tokens);
}

RequestKey& RequestKey::add_sampling(const SamplingOptions& sampling, const LogitAdjustments& adjustments) {
  for (const double value : {sampling.temperature, sampling.top_p, sampling.min_p, double{adjustments.presence_penalty},
                             double{adjustments.frequency_penalty}, double{adjustments.repetition_penalty}})
    add_number(std::bit_cast<uint64_t>(value));
  auto biases = adjustments.biases;
  std::ranges::sort(biases);
  digest_ = extend_key(digest_, std::as_bytes(std::span(biases)));
  return add_number(adjustments.repetition_tokens)
      .add_number(sampling.top_k)
      .add_text(sampling.is_seed_drawn ? "" : std::to_string(sampling.seed));
}

std::string RequestKey::text() const { return fmt::format("{:02x}", fmt::join(std::span(digest_).first(16), "")); }

ReplyRecord::ReplyRecord(WorkStore& store, std::string key, const SamplingOptions& sampling)
    : store_(store),
      key_(std::move(key)),
      seed_(sampling.seed),
      would_differ_afresh_(sampling.is_seed_drawn && sampling.temperature > 0) {
  while (true) {
    const std::vector<StoredItem> items = store_.list(std::string(kReplyKind) + key_);
    if (std::ranges::any_of(items, [this](const StoredItem& item) { return take_up(item); })) return;
    if (items.empty() || since_taken_.seconds() > kHolderLeavesSeconds) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  claim_ = store_.claim(id());
}

bool ReplyRecord::take_up(const StoredItem& item) {
  WorkStore::Claim claim = store_.claim(item.id);
  const auto head = nlohmann::json::parse(item.head, nullptr, false);
  // Its last holder may have erased it since it was listed.
  if (!claim || !head.contains("seed") || !store_.find(item.id)) return false;
  claim_ = std::move(claim);
  name_ = item.id.substr(kReplyKind.size() + key_.size());
  seed_ = head["seed"];
  is_resumed_ = true;
  may_create_ = false;
  return true;
}

// Memory alone cannot keep every reply that was ever dropped.
Need ReplyRecord::need(Need on_disk) const { return store_.has_folder() ? on_disk : Need::kSpare; }

void ReplyRecord::read(size_t choice, size_t first_step, const std::function<void(RecordedStep)>& take) const {
  auto next = static_cast<int64_t>(first_step);
  if (!is_resumed_) return;
  store_.read(id(), track_of(choice), next, [&](const StoredPart& part) {
    // What follows a gap is computed again.
    if (part.number != next || part.bytes.size() < kStepHeadBytes) return;
    ++next;
    take(decode(part.bytes));
  });
}

void ReplyRecord::write(size_t choice, size_t number, const RecordedStep& step) {
  const StoredPart part{track_of(choice), static_cast<int64_t>(number), encode(step)};
  const std::lock_guard lock(mutex_);
  if (!std::exchange(may_create_, false)) {
    store_.add(id(), part);
  } else if (owner_.empty() || store_.find(owner_)) {
    store_.put({id(), nlohmann::json{{"seed", seed_}}.dump(), need(Need::kUnfinished), owner_}, {&part, 1});
  }
}

void ReplyRecord::mark_finished() {
  store_.update(id(), [this](StoredItem& item) { item.need = need(Need::kWanted); });
}

void ReplyRecord::release() {
  const std::lock_guard lock(mutex_);
  claim_.reset();
}

void ReplyRecord::pause() {
  const std::lock_guard lock(mutex_);
  may_create_ = false;  // A retry that finds nothing begins a record of its own.
  claim_.reset();
}

void ReplyRecord::drop() {
  is_resumed_&& would_differ_afresh_&& since_taken_.seconds() < kAtOnceSeconds ? erase() : pause();
}

void ReplyRecord::erase() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(may_create_, false)) store_.erase(id());
  claim_.reset();
}

}  // namespace millrace
