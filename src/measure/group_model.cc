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
  constexpr size_t kDealtRows = 256;
  std::vector<DealtHost> hosts;
  for (size_t host = 0; host < held_.size(); ++host)
    hosts.push_back({held_[host], 1 / shape_.hosts[host].read_bytes_per_second});
  const size_t sample_rows = std::min(rows, kDealtRows);
  Random random(1);
  double missed_experts = 0;
  double seconds = 0;
  size_t routes = 0;
  size_t first_routes = 0;
  for (size_t first = 0; first + sample_rows <= kDealtRows; first += sample_rows) {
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

  const MoeConfig& moe = config_.moe;
  const bool is_narrow = rows <= kMostRemoteRows;
  const double first_share = ratio(first_routes, routes);
  const auto helpers = static_cast<double>(hosts.size() - 1);
  const double latent_rows = helpers + (1 - first_share) * static_cast<double>(moe.experts_per_token);
  // The routes and the deal go to every helper, once as a guess and once for good.
  const auto list_bytes = static_cast<double>(2 * (rows * moe.experts_per_token * sizeof(uint32_t) + moe.experts));
  const double layer_bytes =
      latent_rows * static_cast<double>(rows * moe.latent_width * sizeof(float)) + helpers * list_bytes;
  const double bytes = layer_bytes * static_cast<double>(config_.routed_layers()) +
                       static_cast<double>(is_narrow ? rows * remote_floats_per_row_ * sizeof(float) : 0);
  const auto round_trips = static_cast<double>(config_.routed_layers() + (is_narrow ? remote_matrices_ : 0));
  return {seconds > 0 ? missed_experts / seconds : shape_.hosts[0].read_bytes_per_second, first_share,
          is_narrow ? remote_trunk_bytes_ : 0, bytes,
          bytes / shape_.network_bytes_per_second + 2 * round_trips * shape_.latency_seconds};
}

}  // namespace millrace
