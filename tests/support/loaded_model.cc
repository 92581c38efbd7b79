#include "support/loaded_model.h"
#include "storage/reading/expert_stream.h"

namespace millrace {

struct LoadedModel::Parts {
  // Fewer than a pass needs, so that buffers are used again within a layer.
  static constexpr size_t kExpertBuffers = 12;

  Parts(const std::filesystem::path& root, Backend& backend, const Cancellation& cancellation)
      : stored(open_stored_model(root)),
        store(stored, stored.map, make_drives(*stored.map), cancellation, {}, {.buffers = kExpertBuffers},
              UsageCounts(stored.config)),
        executor(stored.config, stored.catalogue, store, backend),
        model(stored.config, executor) {}

  StoredModel stored;
  WeightStore store;
  Executor executor;
  Model model;
};

namespace {

struct Recorder final : PassObserver {
  LoadedModel::LayerHook hook;
  std::vector<Table> logits;
  std::vector<std::pair<size_t, size_t>> places;

  void on_layer(const LayerReport& report) override {
    if (hook) hook(report);
  }
  void on_logits(size_t share, size_t position, std::span<const float> row) override {
    logits.at(share).emplace_back(row.begin(), row.end());
    places.emplace_back(share, position);
  }
};

}  // namespace

LoadedModel::LoadedModel(const std::filesystem::path& root, const BackendKind& kind, size_t threads)
    : config_(read_config(root)),
      backend_(kind.make(threads, cancellation_)),
      parts_(std::make_unique<Parts>(root, *backend_, cancellation_)) {}

LoadedModel::~LoadedModel() = default;

Model& LoadedModel::model() { return parts_->model; }

uint64_t LoadedModel::expert_bytes_read() const { return parts_->store.experts.counters().expert_bytes_read; }

Sequence LoadedModel::new_sequence() { return parts_->model.new_sequence(); }

std::vector<Table> LoadedModel::pass(const std::vector<SequenceRows>& shares, const LayerHook& on_layer) {
  std::vector<std::pair<size_t, size_t>> places;
  for (size_t share = 0; share < shares.size(); ++share) {
    const size_t end = shares[share].sequence->length() + shares[share].tokens.size();
    for (size_t position = end - shares[share].logit_rows; position < end; ++position) {
      places.emplace_back(share, position);
    }
  }
  Recorder recorder;
  recorder.hook = on_layer;
  recorder.logits.resize(shares.size());
  parts_->model.forward(shares, recorder);
  EXPECT_EQ(recorder.places, places);
  return std::move(recorder.logits);
}

Table LoadedModel::feed(Sequence& sequence, const Tokens& tokens, const LayerHook& on_layer) {
  return pass({{&sequence, tokens, tokens.size()}}, on_layer).front();
}

Table LoadedModel::logits_of(const Tokens& tokens, const LayerHook& on_layer) {
  Sequence sequence = new_sequence();
  return feed(sequence, tokens, on_layer);
}

}  // namespace millrace
