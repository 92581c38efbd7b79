#include "compute/executor/expert_supply.h"

#include "compute/executor/expert_relay.h"
#include "compute/executor/held_reads.h"

namespace millrace {
namespace {

// For a backend that computes straight from the buffers that the drives filled.
class DirectSupply final : public ExpertSupply {
 public:
  DirectSupply(ExpertStream& stream, Gpu* gpu) : stream_(stream), held_(gpu) {}

  void end_pass() override { held_.abandon(); }
  void abandon_pass() noexcept override {
    held_.abandon();
    stream_.drop_requests();
  }
  void request(size_t layer, std::span<const uint32_t> chosen) override {
    held_.retire(0);  // The routes came after them.
    stream_.request(layer, chosen);
  }
  bool is_cached(ExpertKey key) override { return stream_.find_cached(key) != nullptr; }
  bool wants_predictions() const override { return stream_.wants_predictions(); }
  void read_ahead(size_t layer, std::span<const uint32_t> predicted) override { stream_.read_ahead(layer, predicted); }

  std::vector<ReadyExpert> take_ready(const ExpertOperands& /*operands*/) override {
    held_.end_loans();
    // A GPU that falls behind is waited for only once it holds half of the buffers.
    const size_t held_buffers = held_.retire(stream_.has_more() ? stream_.options().buffers / 2 : SIZE_MAX);
    std::vector<ReadyExpert> ready;
    for (const LandedExpert& landed : stream_.take_landed(held_buffers))
      ready.push_back({landed.expert, held_.lend(landed.data, !landed.is_cached)});
    return ready;
  }

 private:
  ExpertStream& stream_;
  HeldReads held_;
};

}  // namespace

std::unique_ptr<ExpertSupply> make_expert_supply(const ModelConfig& config, WeightStore& store, Backend& backend,
                                                 SideWork* side) {
  if (backend.link() == nullptr || config.routed_layers() == 0)
    return std::make_unique<DirectSupply>(store.experts, backend.gpu());
  return std::make_unique<ExpertRelay>(config, store.experts, backend, store.earlier_usage, side);
}

}  // namespace millrace
