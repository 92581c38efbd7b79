#pragma once

#include <filesystem>
#include <functional>

#include "model/model.h"
#include "support/backends.h"
#include "support/checkpoints.h"

namespace millrace {

// A checkpoint on a chosen backend. No other test code above the storage layer builds that layer's objects.
class LoadedModel {
 public:
  using LayerHook = std::function<void(const LayerReport&)>;

  explicit LoadedModel(const std::filesystem::path& root, const BackendKind& kind = backend_kinds().front(),
                       size_t threads = 1);
  ~LoadedModel();

  const ModelConfig& config() const { return config_; }
  Model& model();
  Backend& backend() { return *backend_; }
  Cancellation& cancellation() { return cancellation_; }
  uint64_t expert_bytes_read() const;

  Sequence new_sequence();
  // Each share's logits. Their order and positions are checked on the way.
  std::vector<Table> pass(const std::vector<SequenceRows>& shares, const LayerHook& on_layer = {});
  // A pass of one sequence, with logits for every row.
  Table feed(Sequence& sequence, const Tokens& tokens, const LayerHook& on_layer = {});
  // The same for a new sequence.
  Table logits_of(const Tokens& tokens, const LayerHook& on_layer = {});

 private:
  struct Parts;

  Cancellation cancellation_;
  ModelConfig config_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace millrace
