#pragma once

#include "base/prompt.h"
#include "engine/prefixes/blob_store.h"
#include "engine/prefixes/turn_history.h"
#include "model/pass.h"

namespace millrace {

// Sequence states by their tokens and images. A state is one blob with KDA's state and the latent cache's last, partial
// page, and one for each whole page, which all longer states share. The engine's thread uses it.
class SavedPrefixes {
 public:
  SavedPrefixes(const BlobKey& identity, uint64_t memory_bytes, std::optional<BlobFolder> folder)
      : identity_(identity), memory_bytes_(memory_bytes), blobs_(memory_bytes, std::move(folder)) {}

  const BlobKey& identity() const { return identity_; }
  // Between passes.
  void resize_memory(uint64_t memory_bytes);

  // The length of the longest saved prefix of `prompt`. All of them count only if their logits were saved too.
  size_t longest(PromptView prompt) const;
  // Loads that prefix, if it is longer than the sequence. Damage can leave the sequence with a shorter one, or empty.
  // `logits` gets `vocab_size` values if it then holds all the tokens.
  void restore(PromptView prompt, Sequence& sequence, size_t vocab_size, std::vector<float>& logits);

  // For a state from within a pass. Gives nothing if memory is short. It is good until release_captures().
  std::optional<StateCapture> new_capture(const Sequence& sequence, size_t length);
  void release_captures();
  // The sequence holds `prompt` or more.
  void save(PromptView prompt, const Sequence& sequence, StateCapture capture, const Keeping& keeping);
  // The sequence holds exactly `prompt`. `logits` may be empty.
  void save(PromptView prompt, const Sequence& sequence, std::span<const float> logits, const Keeping& keeping);

  // As TurnHistory::plan(). It counts as a use of the states that other conversations may want.
  TurnPlan plan_turn(PromptView prompt, const PromptShape& shape, std::span<const size_t> marks, size_t reused_tokens);
  // The turn has saved these lengths of `prompt`, which goes on with its reply. The turn before it is now outdated.
  void end_turn(PromptView prompt, const TurnPlan& plan, std::span<const size_t> saved_lengths);

 private:
  class Keys;

  size_t longest(const Keys& keys, size_t length) const;
  bool load(const Keys& keys, size_t length, Sequence& sequence);
  void save_state(const Keys& keys, const Sequence& sequence, std::span<const float> logits, const Keeping& keeping,
                  const std::function<Blob()>& kda_states);
  void touch_pages(const Keys& keys, size_t length);

  BlobKey identity_;
  uint64_t memory_bytes_;
  BlobStore blobs_;
  TurnHistory turns_;
  uint64_t capture_bytes_ = 0;
};

}  // namespace millrace
