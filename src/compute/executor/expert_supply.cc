#include "compute/executor/expert_supply.h"

#include "compute/executor/expert_relay.h"

namespace millrace {
namespace {

// For a backend that computes straight from the buffers that the drives filled.
class DirectSupply final : public ExpertSupply {
 public:
  explicit DirectSupply(ExpertStream& stream) : stream_(stream) {}

  void abandon_pass() noexcept override {
    taken_.clear();
    stream_.drop_requests();
  }
  void request(size_t layer, std::span<const uint32_t> chosen) override { stream_.request(layer, chosen); }
  bool wants_predictions() const override { return stream_.wants_predictions(); }
  void read_ahead(size_t layer, std::span<const uint32_t> predicted) override { stream_.read_ahead(layer, predicted); }

  std::vector<ReadyExpert> take_ready(const ExpertOperands& /*operands*/) override {
    taken_.clear();  // The next reads need these buffers.
    taken_ = stream_.take_landed();
    std::vector<ReadyExpert> ready;
    ready.reserve(taken_.size());
    for (const LandedExpert& landed : taken_) ready.push_back({landed.expert, landed.data.bytes.data()});
    return ready;
  }

 private:
  ExpertStream& stream_;
  std::vector<LandedExpert> taken_;
};

}  // namespace

std::unique_ptr<ExpertSupply> make_expert_supply(const ModelConfig& config, WeightStore& store, Backend& backend,
                                                 SideWork* side) {
  if (backend.link() == nullptr || config.routed_layers() == 0) return std::make_unique<DirectSupply>(store.experts);
  return std::make_unique<ExpertRelay>(config, store.experts, backend, store.earlier_usage, side);
}

}  // namespace millrace
