// A reply's seed and tokens, stored as they come, so that the same request can go on from them.
#pragma once

#include <atomic>

#include "base/stopwatch.h"
#include "engine/generation.h"
#include "engine/replies/work_store.h"

namespace millrace {

// A digest of all that decides a reply.
class RequestKey {
 public:
  explicit RequestKey(const BlobKey& weights) : digest_(weights) {}

  RequestKey& add_number(uint64_t number);
  RequestKey& add_text(std::string_view text);
  RequestKey& add_ids(std::span<const TokenId> ids);
  RequestKey& add_prompt(PromptView prompt);
  // A seed that was drawn does not count.
  RequestKey& add_sampling(const SamplingOptions& sampling, const LogitAdjustments& adjustments);

  // 32 hexadecimal digits.
  std::string text() const;

 private:
  BlobKey digest_;
};

// One token of a reply, or its end.
struct RecordedStep {
  std::optional<TokenId> token;  // At the end, the stop token if there is one.
  std::optional<FinishReason> finish_reason;
  std::string scores;  // In the caller's own encoding.
};

// Nothing is stored before the first step. The same seed always gives the same steps, so two attempts may both write
// them.
class ReplyRecord {
 public:
  // A resumed reply that is dropped within this time was stopped by a user who wants another.
  static constexpr double kAtOnceSeconds = 10;

  // Takes up an undelivered reply with this key that nobody else holds, or else begins one with this sampling's seed.
  ReplyRecord(WorkStore& store, std::string key, const SamplingOptions& sampling);

  const std::string& key() const { return key_; }
  // Random, and the same in every attempt.
  const std::string& name() const { return name_; }
  uint64_t seed() const { return seed_; }
  bool is_resumed() const { return is_resumed_; }
  bool would_differ_afresh() const { return would_differ_afresh_; }

  // Before the first write. The record is then deleted with that item.
  void belong_to(std::string owner) { owner_ = std::move(owner); }

  void read(size_t choice, size_t first_step, const std::function<void(RecordedStep)>& take) const;
  // For the engine's thread, before anybody is shown the step.
  void write(size_t choice, size_t number, const RecordedStep& step);
  void mark_finished();

  // The holder ends its attempt with one of these, and another may then take the record up.

  // The work goes on without it.
  void release();
  void pause();
  // A user who was watching has left: it pauses, unless that user wants another answer.
  void drop();
  // It was delivered whole, or cancelled.
  void erase();

 private:
  std::string id() const { return std::string(kReplyKind) + key_ + name_; }
  bool take_up(const StoredItem& item);
  Need need(Need on_disk) const;

  WorkStore& store_;
  std::string key_;
  std::string name_ = random_id("");
  std::string owner_;
  uint64_t seed_;
  bool is_resumed_ = false;
  bool would_differ_afresh_;
  Stopwatch since_taken_;
  std::mutex mutex_;  // For the last two.
  bool may_create_ = true;
  WorkStore::Claim claim_;
};

}  // namespace millrace
