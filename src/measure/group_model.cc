#include "measure/group_model.h"

#include <set>

#include "compute/executor/remote_tiles.h"
#include "compute/hosts/share_plan.h"

namespace millrace {

GroupModel::GroupModel(const ModelConfig& config, const MemoryPlan& plan, GroupShape shape)
    : config_(config),
      shape_(std::move(shape)),
      held_(shape_.hosts.size(), std::vector<Possession>(config.moe.experts)) {
  std::vector<HostRoom> rooms;
  std::vector<uint64_t> spare_bytes;
  for (const GroupShape::Host& host : shape_.hosts) {
    rooms.push_back({host.read_bytes_per_second});
    spare_bytes.push_back(spare_bytes.empty() ? 0 : host.spare_memory_bytes);
  }
  std::vector<double> shares = divide_shares(rooms, usual_copies(rooms.size()));
  for (size_t host = 0; host < shares.size(); ++host) shares[host] = shape_.hosts[host].share.value_or(shares[host]);
  fill_shares(shares, 0, held_);

  const std::vector<size_t> holders = choose_holders(plan.terms.wide, plan.trunk, spare_bytes);
  std::set<size_t> matrices;
  std::set<std::pair<size_t, size_t>> inputs;
  for (size_t index = 0; index < holders.size(); ++index) {
    if (holders[index] == 0) continue;
    const TrunkTile& tile = plan.trunk.tiles[index];
    const Matrix& matrix = plan.terms.wide[tile.matrix].shape;
    remote_trunk_bytes_ += tile.rows * matrix.row_bytes();
    spare_bytes[holders[index]] -= tile.rows * matrix.row_bytes();
    matrices.insert(tile.matrix);
    remote_floats_per_row_ += tile.rows + (inputs.emplace(tile.matrix, holders[index]).second ? matrix.columns : 0);
  }
  remote_matrices_ = matrices.size();
  for (const uint64_t size_bytes : spare_bytes)
    further_cache_slots_ += plan.cache_bytes ? 0 : size_bytes / plan.bytes_per_slot;
}

GroupPass GroupModel::pass(RouteGenerator& generator, size_t rows, double hit_rate) const {
  constexpr size_t kLeastDealtRows = 256;
  const MoeConfig& moe = config_.moe;
  const size_t sample_rows = std::min(rows, RouteGenerator::kTextPositions);
  const auto row_bytes = static_cast<double>(moe.latent_width * sizeof(float));
  const auto helpers = static_cast<double>(held_.size() - 1);
  const auto expert_bytes = static_cast<double>(expert_layout(moe).size_bytes);
  const double send_seconds = ratio(rows, sample_rows) * helpers * row_bytes / shape_.network_bytes_per_second;
  std::vector<DealtHost> hosts;
  hosts.reserve(held_.size());
  for (size_t host = 0; host < held_.size(); ++host)
    hosts.push_back(
        {held_[host], expert_bytes / shape_.hosts[host].read_bytes_per_second, 0, 0, host > 0 ? send_seconds : 0});
  Random random(1);
  double missed_experts = 0;
  double seconds = 0;
  size_t routes = 0;
  size_t first_routes = 0;
  for (size_t first = 0; first < kLeastDealtRows; first += sample_rows) {
    std::vector<uint32_t> chosen;
    for (size_t row = first; row < first + sample_rows; ++row) {
      for (const uint32_t expert : generator.routes(config_.dense_layers, row)) chosen.push_back(expert);
    }
    const Deal deal = deal_experts(hosts, chosen).deal;
    routes += chosen.size();
    first_routes += std::ranges::count(chosen, 0, [&](uint32_t expert) { return deal[expert]; });
    std::erase_if(chosen, [&](uint32_t) { return random.uniform() < hit_rate; });
    missed_experts += static_cast<double>(std::set(chosen.begin(), chosen.end()).size());
    seconds += deal_experts(hosts, chosen).seconds;
  }

  const bool is_narrow = rows <= kMostRemoteRows;
  const double first_share = ratio(first_routes, routes);
  const auto layers = static_cast<double>(config_.routed_layers());
  const double result_bytes = (1 - first_share) * static_cast<double>(rows * moe.experts_per_token) * row_bytes;
  // The routes and the deal go to every helper, once as a guess and once for good.
  const auto list_bytes = static_cast<double>(2 * (rows * moe.experts_per_token * sizeof(uint32_t) + moe.experts));
  const double other_bytes = layers * helpers * (static_cast<double>(rows) * row_bytes + list_bytes) +
                             static_cast<double>(is_narrow ? rows * remote_floats_per_row_ * sizeof(float) : 0);
  const double trip_seconds =
      2 * shape_.latency_seconds * (layers + static_cast<double>(is_narrow ? remote_matrices_ : 0));
  const auto seconds_with = [&](double layer_bytes) {
    return (other_bytes + layers * layer_bytes) / shape_.network_bytes_per_second + trip_seconds;
  };
  // Results travel while later experts are read, except for each helper's last.
  return {seconds > 0 ? expert_bytes * missed_experts / seconds : shape_.hosts[0].read_bytes_per_second,
          first_share,
          is_narrow ? remote_trunk_bytes_ : 0,
          other_bytes + layers * result_bytes,
          seconds_with(result_bytes),
          seconds_with(std::min(result_bytes, helpers * row_bytes))};
}

}  // namespace millrace
