#include "install/setup/shares.h"

#include <future>
#include <numeric>

#include "compute/hosts/host_group.h"
#include "compute/hosts/share_plan.h"
#include "install/setup/file_targets.h"
#include "install/setup/folder_setup.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/inventory.h"
#include "storage/reading/downloading_map.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {
namespace {

constexpr size_t kExpertsOnTheirWay = 16;
constexpr size_t kMostUnconfirmedExperts = 4;
constexpr uint64_t kMostUnusedDiskBytes = 20'000'000'000;

using LayerHoldings = std::vector<std::vector<Possession>>;  // [rank][expert]

class ShareGiver {
 public:
  ShareGiver(Network& network, const ShareRequest& request, const Cancellation& cancellation)
      : network_(network),
        request_(request),
        cancellation_(cancellation),
        // What is downloaded for other hosts must not stay here.
        model_(open_stored_model(request.model_root, {{},
                                                      request.notice,
                                                      MatrixForm::kShipped,
                                                      OpenFor::kRun,
                                                      &cancellation,
                                                      request.progress("checking"),
                                                      {0},
                                                      true})),
        group_(network, model_, cancellation),
        experts_(model_.config.moe.experts),
        expert_bytes_(expert_layout(model_.config.moe).size_bytes),
        config_text_(read_text_file(metadata_folder(request.model_root) / "config.json", kMaxModelConfigBytes)) {}

  void run() {
    const std::vector<double> shares = choose_shares();
    std::vector<LayerHoldings> planned(model_.config.layers());
    for (size_t layer = model_.config.dense_layers; layer < planned.size(); ++layer) {
      fill_shares(shares, layer, planned[layer] = held_in(layer));
      for (size_t rank = 0; rank < group_.size(); ++rank)
        summary_[rank].bytes_after += bytes_of_list(planned[layer][rank]);
      total_bytes_ += experts_to_read(layer, planned[layer]).size() * expert_bytes_;
    }
    request_.on_plan(summary_);
    if (request_.dry_run) return;
    if (model_.downloads)
      own_.emplace(request_.model_root, model_.catalogue, origin_or_release(request_.model_root), UINT64_MAX);
    progress_ = request_.progress("handing out the shares");
    network_.begin_turn();
    for (size_t layer = model_.config.dense_layers; layer < planned.size(); ++layer) give_layer(layer, planned[layer]);
  }

 private:
  uint64_t bytes_of_list(const std::vector<Possession>& experts) const {
    return std::ranges::count(experts, Possession::kOnDisk) * expert_bytes_;
  }

  LayerHoldings held_in(size_t layer) const {
    LayerHoldings held;
    for (size_t rank = 0; rank < group_.size(); ++rank) {
      const auto own = std::span(group_.facts(rank).holdings.experts).subspan(layer * experts_, experts_);
      held.emplace_back(own.begin(), own.end());
    }
    return held;
  }

  std::vector<double> choose_shares() {
    const uint64_t all_bytes = model_.config.routed_layers() * experts_ * expert_bytes_;
    // All at once, since ranks may share a machine.
    auto own_rate = std::async(std::launch::async, request_.measure_drives, all_bytes);
    std::vector<double> rates = measure_helpers_drives(network_, model_.config, cancellation_);
    rates.insert(rates.begin(), own_rate.get());
    std::vector<HostRoom> rooms;
    for (size_t rank = 0; rank < group_.size(); ++rank) {
      const uint64_t held_bytes = bytes_of_list(group_.facts(rank).holdings.experts);
      const uint64_t free_bytes =
          rank == 0 ? system_disk().free_bytes(request_.model_root) : group_.facts(rank).free_disk_bytes;
      const uint64_t room_bytes = held_bytes + free_bytes - std::min(kMostUnusedDiskBytes, free_bytes / 10);
      rooms.push_back({std::max(rates[rank], 1.0), ratio(room_bytes, all_bytes), held_bytes == all_bytes});
      summary_.push_back({network_.describe(rank), rates[rank], held_bytes});
    }
    std::vector<double> shares = divide_shares(rooms, request_.copies.value_or(usual_copies(rooms.size())));
    if (const double total = std::accumulate(shares.begin(), shares.end(), 0.0); total < 1 - 1e-9) {
      fail("the hosts have room for {} of the {} of experts; free some space, or add a host",
           format_bytes(static_cast<uint64_t>(total * static_cast<double>(all_bytes))), format_bytes(all_bytes));
    }
    return shares;
  }

  // Of a layer that was left unfinished, nothing has passed its shard's digest, so all of it is given again.
  static std::vector<size_t> takers_of(uint32_t expert, const LayerHoldings& held, const LayerHoldings& planned,
                                       bool is_finished) {
    std::vector<size_t> takers;
    for (size_t rank = 0; rank < held.size(); ++rank) {
      const bool has_it = held[rank][expert] != Possession::kNone && is_finished;
      if (planned[rank][expert] != Possession::kNone && !has_it) takers.push_back(rank);
    }
    return takers;
  }

  struct Step {
    uint32_t expert = 0;
    std::vector<size_t> takers;
  };

  // In the shard's order. If any must be downloaded, all are read, since only a whole shard has a digest.
  std::vector<Step> experts_to_read(size_t layer, const LayerHoldings& planned) const {
    const LayerHoldings held = held_in(layer);
    std::vector<Step> steps(experts_);
    bool is_finished = true;
    for (uint32_t expert = 0; expert < experts_; ++expert)
      is_finished &= std::ranges::any_of(held, [&](const auto& own) { return own[expert] != Possession::kNone; });
    bool downloads = false;
    for (uint32_t expert = 0; expert < experts_; ++expert) {
      steps[expert] = {expert, takers_of(expert, held, planned, is_finished)};
      downloads |= !steps[expert].takers.empty() && held[0][expert] == Possession::kNone;
    }
    if (!downloads) std::erase_if(steps, [](const Step& step) { return step.takers.empty(); });
    std::ranges::sort(steps, {}, [&](const Step& step) { return model_.catalogue.experts[layer][step.expert].offset; });
    return steps;
  }

  // It has taken in the shard up to its first expert. Nothing if these steps and that beginning are not the whole
  // shard.
  std::optional<Digester> begin_digest(size_t layer, std::span<const Step> steps) const {
    const Inventory& inventory = *model_.inventory;
    const ShardRange first = model_.catalogue.experts[layer][steps[0].expert];
    const Shard& shard = model_.catalogue.shards[first.shard];
    const OriginFile* listed = inventory.origin ? inventory.origin->find(shard.file_name) : nullptr;
    const std::optional<File>& beginning = inventory.sources[first.shard].file;
    if (!model_.downloads || listed == nullptr || !beginning ||
        first.offset + steps.size() * expert_bytes_ != shard.size_bytes) {
      return std::nullopt;
    }
    Digester digester(remote_file(*listed));
    replay_file(*beginning, 0, first.offset, [&](std::span<const std::byte> bytes) { digester.update(bytes); });
    return digester;
  }

  void give_layer(size_t layer, const LayerHoldings& planned) {
    const std::vector<Step> steps = experts_to_read(layer, planned);
    if (steps.empty()) return;
    std::optional<Digester> digester = begin_digest(layer, steps);
    const auto id_of = [&](const Step& step) { return ExpertId{static_cast<uint32_t>(layer), step.expert}; };
    std::deque<std::shared_ptr<Fetch>> fetches;
    for (size_t index = 0; index < steps.size(); ++index, fetches.pop_front()) {
      while (fetches.size() < std::min(kExpertsOnTheirWay, steps.size() - index)) {
        const uint32_t expert = steps[index + fetches.size()].expert;
        fetches.push_back(scheduler_.start(model_.catalogue.experts[layer][expert],
                                           fmt::format("expert {} of layer {}", expert, layer), buffers_));
      }
      const Landed landed = scheduler_.finish(fetches.front());
      if (digester) digester->update(landed.bytes);
      // Before the last is stored, so that a layer counts as finished only once it has passed.
      if (digester && index + 1 == steps.size() && !digester->matches()) {
        for (const Step& step : std::span(steps).first(index)) take_back(id_of(step), step.takers);
        await_confirmations(0);
        fail(
            "layer {} failed the Hub's checksum, and was not kept; check HF_ENDPOINT and any proxy, and run this again",
            layer);
      }
      give(id_of(steps[index]), landed.bytes, steps[index].takers);
      if (progress_) progress_(done_bytes_ += expert_bytes_, total_bytes_);
    }
    await_confirmations(0);
  }

  void give(ExpertId id, std::span<const std::byte> bytes, std::span<const size_t> takers) {
    if (!takers.empty() && takers.front() == 0) own_->keep(id, bytes);
    Message message(Topic::kKeepExpert);
    message.put_list(config_text_).put(group_.facts(0).holdings.trunk_mark).put(id).put_list(bytes);
    tell_helpers(takers, std::move(message));
  }

  void take_back(ExpertId id, std::span<const size_t> takers) {
    if (!takers.empty() && takers.front() == 0) own_->remove(id);
    tell_helpers(takers, std::move(Message(Topic::kDropExpert).put(id)));
  }

  void tell_helpers(std::span<const size_t> ranks, Message message) {
    if (!ranks.empty() && ranks.front() == 0) ranks = ranks.subspan(1);
    network_.send(ranks, std::move(message));
    unconfirmed_ += ranks.size();
    await_confirmations(kMostUnconfirmedExperts);
  }

  void await_confirmations(size_t most_left) {
    for (; unconfirmed_ > most_left; --unconfirmed_) network_.receive(cancellation_);
  }

  Network& network_;
  const ShareRequest& request_;
  const Cancellation& cancellation_;
  StoredModel model_;
  HostGroup group_;
  size_t experts_;
  uint64_t expert_bytes_;
  std::string config_text_;
  BufferPool buffers_{ReadScheduler::buffer_bytes_for(expert_bytes_)};
  ReadScheduler scheduler_{*model_.map, make_drives(*model_.map), cancellation_, {request_.notice}};
  std::optional<KeptExperts> own_;

  std::vector<HostShare> summary_;
  ByteProgress progress_;
  uint64_t total_bytes_ = 0;
  uint64_t done_bytes_ = 0;
  size_t unconfirmed_ = 0;
};

}  // namespace

void hand_out_shares(Network& network, const ShareRequest& request, const Cancellation& cancellation) {
  ShareGiver(network, request, cancellation).run();
}

}  // namespace millrace
