#include "engine/prefixes/saved_prefixes.h"

#include <fmt/ranges.h>

#include <cstring>

namespace millrace {
namespace {

size_t state_bytes(const Sequence& sequence, size_t length) {
  return sequence.fixed_bytes() + length % kPagePositions * sequence.bytes_per_position();
}

}  // namespace

// The keys of everything that can be saved of one run of tokens.
class SavedPrefixes::Keys {
 public:
  Keys(const BlobKey& identity, PromptView prompt) : prompt_(prompt), chain_{identity} {
    for (size_t end = kPagePositions; end <= length(); end += kPagePositions)
      chain_.push_back(key_up_to(end, chain_.size() - 1));
  }

  size_t length() const { return prompt_.tokens.size(); }
  const BlobKey& page(size_t index) const { return chain_[index + 1]; }
  // A state's key hashes less than a page of tokens, so it can never equal a page's key.
  BlobKey state(size_t length) const { return key_up_to(length, length / kPagePositions); }
  BlobKey logits() const { return extend_key(state(length()), bytes_of("logits")); }

 private:
  BlobKey key_up_to(size_t end, size_t whole_pages) const {
    const size_t first = whole_pages * kPagePositions;
    BlobKey key = chain_[whole_pages];
    // No run of tokens has the length of this text.
    for (const auto& [position, image] : prompt_.images_within(first, end))
      key = extend_key(key, bytes_of(fmt::format("{:017}{:02x}", position, fmt::join(image->key, ""))));
    return extend_key(key, std::as_bytes(prompt_.tokens.first(end).subspan(first)));
  }

  PromptView prompt_;
  std::vector<BlobKey> chain_;
};

size_t SavedPrefixes::longest(const Keys& keys, size_t length) const {
  size_t pages = 0;
  while (pages < length / kPagePositions && blobs_.has(keys.page(pages))) ++pages;
  length = std::min(length, (pages + 1) * kPagePositions - 1);
  if (length > 0 && length == keys.length() && !blobs_.has(keys.logits())) --length;
  while (length > 0 && !blobs_.has(keys.state(length))) --length;
  return length;
}

size_t SavedPrefixes::longest(PromptView prompt) const {
  return longest(Keys(identity_, prompt), prompt.tokens.size());
}

// Pages are used after their states, and the first last, so none is evicted before what needs it.
void SavedPrefixes::touch_pages(const Keys& keys, size_t length) {
  for (size_t page = length / kPagePositions; page-- > 0;) blobs_.touch(keys.page(page));
}

bool SavedPrefixes::load(const Keys& keys, size_t length, Sequence& sequence) {
  sequence.begin_loading(length);
  for (size_t page = 0; page < length / kPagePositions; ++page) {
    const auto load_page = [&](const Blob& blob) { sequence.load_entries(page * kPagePositions, blob); };
    if (!blobs_.get(keys.page(page), kPagePositions * sequence.bytes_per_position(), load_page)) return false;
  }
  return blobs_.get(keys.state(length), state_bytes(sequence, length), [&](const Blob& blob) {
    sequence.load_entries(round_down(length, kPagePositions), std::span(blob).subspan(sequence.fixed_bytes()));
    sequence.finish_loading(length, std::span(blob).first(sequence.fixed_bytes()));
  });
}

void SavedPrefixes::restore(PromptView prompt, Sequence& sequence, size_t vocab_size, std::vector<float>& logits) {
  const Keys keys(identity_, prompt);
  const auto load_logits = [&](const Blob& blob) {
    logits.resize(vocab_size);
    std::memcpy(logits.data(), blob.data(), blob.size());
    blobs_.touch(keys.logits());
  };
  for (size_t length = longest(keys, prompt.tokens.size()); length > sequence.length();
       length = longest(keys, length - 1)) {
    if (length == prompt.tokens.size() && !blobs_.get(keys.logits(), vocab_size * sizeof(float), load_logits)) continue;
    if (load(keys, length, sequence)) {
      blobs_.touch(keys.state(length));
      return touch_pages(keys, length);
    }
    sequence.restore({});
  }
}

TurnPlan SavedPrefixes::plan_turn(PromptView prompt, const PromptShape& shape, std::span<const size_t> marks,
                                  size_t reused_tokens) {
  if (shape.preamble_end > 0 && shape.preamble_end < reused_tokens) {
    const Keys keys(identity_, prompt.first(shape.preamble_end));
    blobs_.touch(keys.state(keys.length()));
    touch_pages(keys, keys.length());
  }
  return turns_.plan(prompt.marked_tokens(), shape, marks, reused_tokens);
}

void SavedPrefixes::end_turn(PromptView prompt, const TurnPlan& plan, std::span<const size_t> saved_lengths) {
  std::vector<BlobKey> states;
  for (const size_t length : saved_lengths) {
    if (plan.worth_of(length) == TurnPlan::Worth::kLasting) continue;
    const Keys keys(identity_, prompt.first(length));
    states.insert(states.end(), {keys.state(length), keys.logits()});
  }
  for (const BlobKey& key : turns_.end_turn(prompt.first(plan.prompt_tokens).marked_tokens(), states))
    blobs_.mark_outdated(key);
}

std::optional<StateCapture> SavedPrefixes::new_capture(const Sequence& sequence, size_t length) {
  const size_t size_bytes = state_bytes(sequence, length);
  if (capture_bytes_ + size_bytes > memory_bytes_) return std::nullopt;
  blobs_.set_aside(capture_bytes_ += size_bytes);
  StateCapture capture{length};
  capture.kda_states.reserve(size_bytes);
  return capture;
}

void SavedPrefixes::resize_memory(uint64_t memory_bytes) {
  blobs_.resize_memory(memory_bytes_ = memory_bytes);
  release_captures();
}

void SavedPrefixes::release_captures() { blobs_.set_aside(capture_bytes_ = 0); }

void SavedPrefixes::save_state(const Keys& keys, const Sequence& sequence, std::span<const float> logits,
                               const Keeping& keeping, const std::function<Blob()>& kda_states) {
  const size_t whole_pages = keys.length() / kPagePositions;
  const std::span<const std::byte> logit_bytes = std::as_bytes(logits);
  const auto make_logits = [&] { return Blob(logit_bytes.begin(), logit_bytes.end()); };
  const auto make_state = [&] {
    Blob blob = kda_states();
    sequence.append_recent_entries(keys.length(), blob);
    sequence.append_entries(whole_pages * kPagePositions, keys.length() % kPagePositions, blob);
    return blob;
  };
  std::vector<BlobPart> parts;
  if (!logits.empty()) parts.push_back({keys.logits(), logit_bytes.size(), make_logits});
  parts.push_back({keys.state(keys.length()), state_bytes(sequence, keys.length()), make_state});
  for (size_t page = whole_pages; page-- > 0;) {
    const auto make_page = [&sequence, page] {
      Blob blob;
      sequence.append_entries(page * kPagePositions, kPagePositions, blob);
      return blob;
    };
    parts.push_back({keys.page(page), kPagePositions * sequence.bytes_per_position(), make_page});
  }
  blobs_.put(parts, keeping);
}

void SavedPrefixes::save(PromptView prompt, const Sequence& sequence, StateCapture capture, const Keeping& keeping) {
  blobs_.set_aside(capture_bytes_ -= state_bytes(sequence, capture.length));
  save_state(Keys(identity_, prompt.first(capture.length)), sequence, {}, keeping,
             [&] { return std::move(capture.kda_states); });
}

void SavedPrefixes::save(PromptView prompt, const Sequence& sequence, std::span<const float> logits,
                         const Keeping& keeping) {
  save_state(Keys(identity_, prompt), sequence, logits, keeping, [&] {
    Blob blob;
    blob.reserve(state_bytes(sequence, prompt.tokens.size()));
    for (size_t layer = 0; layer < sequence.layers(); ++layer) sequence.append_kda_state(layer, blob);
    return blob;
  });
}

}  // namespace millrace
