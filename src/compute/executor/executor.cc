#include "compute/executor/executor.h"

#include <cstring>
#include <map>
#include <numeric>

#include "base/error.h"
#include "base/floats.h"
#include "base/stopwatch.h"
#include "compute/executor/expert_supply.h"
#include "compute/executor/wide_matrices.h"

namespace millrace {
namespace {

std::vector<uint32_t> experts_of(std::span<const Route> routes) {
  std::vector<uint32_t> chosen(routes.size());
  std::ranges::transform(routes, chosen.begin(), &Route::expert);
  return chosen;
}

Matrix expert_matrix(const ExpertMatrixLayout& layout, const std::byte* expert) {
  return {WeightFormat::kMxfp4, layout.rows, layout.columns, expert + layout.codes_offset,
          expert + layout.scales_offset};
}

}  // namespace

// A pass's routes regrouped by expert. Each route has a slot, and an expert's slots are consecutive.
struct Dispatch {
  std::vector<uint32_t> first_slots;  // By expert number, and one more for the end.
  std::vector<uint32_t> slot_rows;    // The row that each slot computes.
  std::vector<uint32_t> route_slots;

  // The routes of an expert that is not included get no slot.
  template <typename Includes>
  Dispatch(std::span<const uint32_t> chosen, const MoeConfig& moe, Includes includes)
      : first_slots(moe.experts + 1), route_slots(chosen.size()) {
    for (const uint32_t expert : chosen) first_slots[expert + 1] += includes(expert) ? 1 : 0;
    std::partial_sum(first_slots.begin(), first_slots.end(), first_slots.begin());
    slot_rows.resize(first_slots.back());
    std::vector<uint32_t> next_slots = first_slots;
    for (size_t route = 0; route < chosen.size(); ++route) {
      if (!includes(chosen[route])) continue;
      route_slots[route] = next_slots[chosen[route]]++;
      slot_rows[route_slots[route]] = static_cast<uint32_t>(route / moe.experts_per_token);
    }
  }

  std::span<const uint32_t> rows_of(uint32_t expert) const {
    return std::span(slot_rows).subspan(first_slots[expert], first_slots[expert + 1] - first_slots[expert]);
  }
};

void WideMatrix::multiply(Rows input, Rows output) const { owner->multiply(index, input, output); }

Executor::Executor(const ModelConfig& config, const Catalogue& catalogue, WeightStore& store, Backend& backend,
                   TrunkLayout layout, const SideBackends& side)
    : config_(config),
      catalogue_(catalogue),
      store_(&store),
      backend_(backend),
      side_(side.is_empty() ? nullptr : std::make_unique<SideWork>(config, backend, side)),
      loading_(std::make_unique<WeightArena>(backend, fixed_trunk_bytes(catalogue, wide_matrices(config, catalogue)))),
      first_layout_(std::move(layout)),
      wide_(std::make_unique<WideMatrices>(wide_matrices(config, catalogue), *loading_, backend, side_.get(),
                                           [this] { experts_->tend(); })) {}

Executor::~Executor() = default;

WideMatrix Executor::wide_matrix(const std::string& name) { return wide_->find(name); }

Matrix Executor::narrow_matrix(const std::string& name) {
  const StoredMatrix stored = stored_matrix(catalogue_, name);
  return Matrix::over(stored.shape.format, stored.shape.rows, stored.shape.columns,
                      loading_->add({stored.range, stored.name}));
}

std::vector<float> Executor::read_floats(const std::string& name) {
  const TrunkTensor& tensor = catalogue_.trunk.at(name);
  const NamedRange range{tensor.range, name};
  std::vector<std::byte> stored;
  store_->ranges.read({&range, 1}, [&](size_t, uint64_t, std::span<const std::byte> bytes) {
    stored.insert(stored.end(), bytes.begin(), bytes.end());
  });
  const bool is_bf16 = tensor.type == TensorType::kBf16;
  std::vector<float> values(stored.size() / (is_bf16 ? 2 : 4));
  if (is_bf16) {
    widen_bf16(stored, values.data());
  } else {
    std::memcpy(values.data(), stored.data(), stored.size());
  }
  return values;
}

const float* Executor::keep_floats(std::span<const float> values) {
  std::byte* address = loading_->take(values.size_bytes());
  backend_.upload(std::as_bytes(values), address);
  return reinterpret_cast<const float*>(address);
}

void Executor::load(const ByteProgress& progress) {
  uint64_t total_bytes = loading_->bytes_to_load();
  for (const StoredMatrix& matrix : wide_matrices(config_, catalogue_)) total_bytes += matrix.value_bytes();
  total_bytes -= first_layout_.disk_bytes;
  uint64_t done_bytes = 0;
  const LoadedBytes on_loaded = [&](uint64_t size_bytes) {
    done_bytes += size_bytes;
    if (progress) progress(done_bytes, total_bytes);
  };
  loading_->load(store_->ranges, on_loaded, fixed_part_);
  loading_.reset();
  wide_->arrange(first_layout_, *store_, on_loaded);
  experts_ = make_expert_supply(config_, *store_, backend_, side_.get());
  share_cores();
}

void Executor::share_cores() {
  (side_ && side_->has_cpu() ? side_->backend(side_->cpu()) : backend_).help_with(store_->scheduler.checks());
}

void Executor::set_host_rates(const std::optional<HostRates>& given) {
  constexpr size_t kMostTrialBuffers = 32;  // More than any processor's caches hold.
  if (!side_ || !side_->has_cpu()) return;
  if (given) return side_->set_rates(*given);
  const ExpertStream& stream = store_->experts;
  const Matrix expert{WeightFormat::kMxfp4, 3 * config_.moe.inner_width, config_.moe.latent_width};
  side_->set_rates(measure_host_rates(backend_, side_->backend(side_->cpu()), stream.pool(),
                                      std::clamp<size_t>(stream.spare_buffers(), 1, kMostTrialBuffers), expert));
}

uint64_t Executor::share_with(HostGroup& hosts, const ByteProgress& progress) {
  const uint64_t held_bytes = wide_->share_with(hosts, store_->ranges, progress);
  hosts.start();
  hosts_ = &hosts;
  return held_bytes;
}

void Executor::divide_host_work(size_t rows, uint64_t trunk_read_bytes) {
  const MoeConfig& moe = config_.moe;
  const ReadCounters seen = store_->experts.counters();
  const double experts = static_cast<double>(moe.experts_per_token) * distinct_experts(moe, rows, kReleasedRouteSpread);
  const double needed_bytes = experts * static_cast<double>(config_.routed_layers() * expert_layout(moe).size_bytes);
  const double read_bytes = needed_bytes * (1 - seen.hit_rate()) + static_cast<double>(trunk_read_bytes);
  side_->forget_a_little();
  wide_->divide({.rows = rows,
                 .expert_bytes = needed_bytes * (1 - ratio(seen.gpu_cache_hits, seen.experts_needed)),
                 .expert_rows = std::max(ratio(rows * moe.experts_per_token, experts), 1.0),
                 .read_seconds = ratio(read_bytes, store_->scheduler.bytes_per_second())});
}

void Executor::run_pass(size_t rows, const std::function<void()>& pass) {
  pass_hosts_ = hosts_ != nullptr && !hosts_->works_alone ? hosts_ : nullptr;
  const uint64_t trunk_read_bytes = wide_->use_remote_tiles(pass_hosts_ != nullptr && rows <= kMostRemoteRows);
  if (pass_hosts_ != nullptr) pass_hosts_->begin_pass(rows, trunk_read_bytes);
  const std::unique_ptr<HostGroup, void (*)(HostGroup*)> ending(pass_hosts_,
                                                                [](HostGroup* hosts) { hosts->end_pass(); });
  try {
    if (side_ && side_->has_cpu()) divide_host_work(rows, trunk_read_bytes);
    experts_->begin_pass();
    pass();
    experts_->end_pass();
  } catch (...) {
    experts_->abandon_pass();
    throw;
  }
}

// A row costs a whole extent to read and check, so each distinct token is read once.
void Executor::embed(std::span<const TokenId> tokens, Rows output) {
  std::map<TokenId, std::vector<size_t>> rows_by_token;
  for (size_t row = 0; row < tokens.size(); ++row) rows_by_token[tokens[row]].push_back(row);
  const ShardRange& table = catalogue_.trunk.at(std::string(kEmbeddingTensor)).range;
  const size_t row_bytes = output.width * sizeof(uint16_t);
  std::vector<NamedRange> ranges;
  ranges.reserve(rows_by_token.size());
  for (const auto& [token, rows] : rows_by_token) {
    ranges.push_back(
        {{table.shard, table.offset + token * row_bytes, row_bytes}, fmt::format("the embedding of token {}", token)});
  }

  auto next = rows_by_token.begin();
  std::vector<std::byte> stored(row_bytes);
  std::vector<float> values(output.width);
  store_->ranges.read(ranges, [&](size_t index, uint64_t offset, std::span<const std::byte> bytes) {
    std::memcpy(stored.data() + offset, bytes.data(), bytes.size());
    if (offset + bytes.size() < row_bytes) return;
    widen_bf16(stored, values.data());
    // Left to a router, this would be blamed on the first layers, whose shards are others.
    if (!all_finite(values))
      fail("{} is NaN or infinite, so it is damaged; download or copy the last shards again", ranges[index].name);
    for (const size_t row : (next++)->second) backend_.upload(std::as_bytes(std::span(values)), output.row(row));
  });
}

std::vector<Route> Executor::start_experts(size_t layer, const WorkBeforeExperts& work) {
  const bool is_gpu = backend_.gpu() != nullptr;
  const bool predicts = layer + 1 < config_.layers() && experts_->wants_predictions();
  // A GPU with nothing to predict has the shared part to do during the read-back. Otherwise that waits until the drives
  // have their demands and their predictions.
  const bool starts_early = is_gpu && !wide_->uses_side() && !experts_->wants_predictions();
  const auto work_ahead = [this] { experts_->work_ahead(); };
  std::optional<std::vector<uint32_t>> predicted;
  std::vector<Route> routes = work.choose([&] {
    if (is_gpu && predicts) {
      predicted = work.predict_next_layer(work_ahead);  // One wait then serves both routers.
    } else {
      work_ahead();
    }
    if (starts_early) work.run_shared_part();
  });
  ask_for_experts(layer, experts_of(routes), false);
  if (predicted && experts_->wants_predictions()) ask_for_experts(layer + 1, *predicted, true);
  if (!is_gpu) read_ahead(layer + 1, work.predict_next_layer);
  if (!starts_early) work.run_shared_part();
  return routes;
}

void Executor::read_ahead(size_t layer, const ExpertPredictor& predict) {
  if (layer == config_.layers() || !experts_->wants_predictions()) return;
  if (const std::optional<std::vector<uint32_t>> predicted = predict([] {})) ask_for_experts(layer, *predicted, true);
}

void Executor::keep_to(size_t layer, std::span<const uint8_t> deal, size_t rank) {
  std::vector<bool> own;
  for (const uint8_t host : deal) own.push_back(host == rank);
  store_->experts.limit_to(layer, std::move(own));
}

void Executor::ask_for_experts(size_t layer, std::span<const uint32_t> experts, bool is_guess) {
  if (pass_hosts_ != nullptr) {
    pass_hosts_->observe(
        layer,
        [&](uint32_t expert) {
          return experts_->is_cached({static_cast<uint32_t>(layer), expert});
        },
        store_->scheduler.bytes_per_second());
    keep_to(layer, is_guess ? pass_hosts_->read_ahead(layer, experts) : pass_hosts_->request(layer, experts), 0);
  } else if (hosts_ != nullptr) {
    keep_to(layer, {}, 0);
  }
  is_guess ? experts_->read_ahead(layer, experts) : experts_->request(layer, experts);
}

// Each result has a slot of its own, so neither who computes it nor when changes any sum.
void Executor::run_experts(std::span<const Route> routes, Rows input, Rows output, Rows scratch) {
  const Dispatch dispatch(experts_of(routes), config_.moe, [](uint32_t) { return true; });
  if (pass_hosts_ != nullptr) pass_hosts_->send_input(backend_, input);
  const double start_seconds = now_seconds() - read_wait_seconds();
  compute_experts(dispatch, input, scratch, [&](uint32_t, Rows) {
    if (pass_hosts_ != nullptr) pass_hosts_->make_room_for_results(backend_, dispatch.first_slots, scratch);
  });
  if (pass_hosts_ != nullptr) {
    pass_hosts_->count_own_compute(now_seconds() - read_wait_seconds() - start_seconds);
    pass_hosts_->collect_results(backend_, dispatch.first_slots, scratch);
  }
  std::vector<WeightedRow> terms(routes.size());
  for (size_t route = 0; route < routes.size(); ++route)
    terms[route] = {dispatch.route_slots[route], routes[route].weight};
  backend_.sum_rows(scratch, terms, output);
}

void Executor::run_own_experts(size_t layer, std::span<const uint32_t> chosen, Rows input, Rows scratch,
                               const Delivery& deliver, const std::function<bool()>& takes_early) {
  const Dispatch dispatch(chosen, config_.moe, [&](uint32_t expert) { return store_->experts.is_own(layer, expert); });
  std::vector<bool> is_delivered(config_.moe.experts);
  compute_experts(dispatch, input, scratch, [&](uint32_t expert, Rows results) {
    // Waiting for a GPU's results would hold up its next uploads.
    is_delivered[expert] = backend_.gpu() == nullptr && takes_early();
    if (is_delivered[expert]) deliver(expert, results);
  });
  for (uint32_t expert = 0; expert < is_delivered.size(); ++expert) {
    const size_t rows = dispatch.rows_of(expert).size();
    if (rows > 0 && !is_delivered[expert]) deliver(expert, scratch.rows(dispatch.first_slots[expert], rows));
  }
}

// In the order in which they land.
void Executor::compute_experts(const Dispatch& dispatch, Rows input, Rows scratch, const Delivery& on_queued) {
  const ExpertLayout layout = expert_layout(config_.moe);
  const auto work_of = [&](uint32_t expert, const std::byte* bytes) {
    const std::span<const uint32_t> rows = dispatch.rows_of(expert);
    return ExpertWork{expert_matrix(layout.gate, bytes), expert_matrix(layout.up, bytes),
                      expert_matrix(layout.down, bytes), rows, scratch.rows(dispatch.first_slots[expert], rows.size())};
  };
  const ExpertOperands operands{input, glu_caps(config_), work_of};
  try {
    while (true) {
      const std::vector<ReadyExpert> ready = experts_->take_ready(operands);
      if (ready.empty()) break;
      std::vector<ExpertWork> work;
      work.reserve(ready.size());
      for (const auto& [expert, bytes] : ready) work.push_back(work_of(expert, bytes));
      backend_.run_experts(work, input, operands.caps);
      for (size_t index = 0; index < ready.size(); ++index) on_queued(ready[index].expert, work[index].output);
    }
  } catch (...) {
    if (side_) side_->abandon();  // Its jobs read `dispatch`.
    throw;
  }
}

double Executor::read_wait_seconds() const { return store_->scheduler.wait_seconds(); }

void Executor::arrange_trunk(const TrunkLayout& layout) {
  if (!has_layout(layout)) wide_->arrange(layout, *store_, [](uint64_t) {});
}

void Executor::unload_trunk() { wide_->unload(); }

bool Executor::has_trunk() const { return wide_->is_loaded(); }

bool Executor::has_layout(const TrunkLayout& layout) const { return wide_->has_layout(layout); }

const ReadCounters& Executor::trunk_counters() const { return wide_->counters(); }

void Executor::use_store(WeightStore& store) {
  wide_->use_store(store);
  experts_.reset();  // The new one's cache on a GPU needs this one's memory.
  store_ = &store;
  experts_ = make_expert_supply(config_, store, backend_, side_.get());
  share_cores();
}

}  // namespace millrace
