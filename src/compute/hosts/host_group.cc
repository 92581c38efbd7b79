#include "compute/hosts/host_group.h"

#include <algorithm>

#include "base/stopwatch.h"

namespace millrace {
namespace {

constexpr double kNewestLayersWeight = 0.1;
// A host that gets no work is thought a little faster each time, so that a passing slowness is not held against it.
constexpr double kHopePerIdleLayer = 1.002;

}  // namespace

HostGroup::HostGroup(Network& network, const StoredModel& model, const Cancellation& cancellation)
    : network_(network), config_(model.config), cancellation_(cancellation), hosts_(network.size()) {
  for (size_t rank = 1; rank < size(); ++rank) helpers_.push_back(rank);
  const Holdings& own = hosts_[0].facts.holdings = Holdings::of(model, std::nullopt, cancellation);
  for (Received& answer : network_.ask_all(Message(Topic::kDescribe), cancellation_)) {
    HostFacts& facts = hosts_[answer.from].facts;
    facts = HostFacts::take_from(answer);
    if (!facts.fault.empty()) {
      facts.holdings.experts.resize(own.experts.size());
      continue;
    }
    // The first host may lack the experts in which two others differ.
    for (size_t earlier = 0; earlier < answer.from; ++earlier) {
      const HostFacts& other = hosts_[earlier].facts;
      const std::string difference =
          other.fault.empty() ? other.holdings.difference_from(facts.holdings, config_.moe) : "";
      if (difference.empty()) continue;
      fail("{} has another checkpoint than {}, since {} differs; check its --model-root", network.describe(answer.from),
           network.describe(earlier), difference);
    }
  }
  for (size_t rank = 0; rank < size(); ++rank) {
    hosts_[rank].experts = facts(rank).holdings.experts;
    hosts_[rank].counters.name = network.name_of(rank);
  }
}

void HostGroup::check_all_have_the_model() const {
  for (const size_t rank : helpers_) {
    if (!facts(rank).fault.empty()) fail("on {}, {}", network_.describe(rank), facts(rank).fault);
  }
}

size_t HostGroup::count_homeless_experts() const {
  size_t count = 0;
  for (size_t index = config_.dense_layers * config_.moe.experts; index < hosts_[0].experts.size(); ++index)
    count += std::ranges::all_of(hosts_, [&](const Host& host) { return host.experts[index] == Possession::kNone; });
  return count;
}

std::vector<double> measure_helpers_drives(Network& network, const ModelConfig& config,
                                           const Cancellation& cancellation) {
  const uint64_t expert_bytes = config.routed_layers() * config.moe.experts * expert_layout(config.moe).size_bytes;
  std::vector<double> rates;
  for (Received& answer : network.ask_all(std::move(Message(Topic::kMeasure).put(expert_bytes)), cancellation))
    rates.push_back(answer.take<double>());
  return rates;
}

void HostGroup::start() {
  constexpr size_t kTrialBytes = 4 * kMiB;
  // The first trial wakes the helpers and opens the connections.
  for (size_t trial = 0; trial < 2 && !helpers_.empty(); ++trial) {
    const Stopwatch time;
    network_.ask_all(std::move(Message(Topic::kSendBytes).put(kTrialBytes / helpers_.size())), cancellation_);
    link_bytes_per_second_ = std::max(link_bytes_per_second_, ratio(kTrialBytes, time.seconds()));
  }
  for (Received& answer : network_.ask_all(Message(Topic::kStart), cancellation_))
    most_rows_ = std::min(most_rows_, answer.take<size_t>());
}

void HostGroup::send(std::span<const size_t> ranks, Message message) {
  for (const size_t rank : ranks) hosts_[rank].counters.network_bytes_in += message.size_bytes();
  network_.send(ranks, std::move(message));
}

Received HostGroup::receive(size_t awaited) {
  const Stopwatch time;
  Received message = network_.receive(cancellation_, awaited);
  hosts_[message.from].counters.awaited_seconds += time.seconds();
  hosts_[message.from].counters.network_bytes_out += message.size_bytes();
  return message;
}

void HostGroup::begin_pass(size_t rows, uint64_t trunk_bytes) {
  trunk_bytes_ = trunk_bytes;
  guessed_.clear();
  if (drops_caches_) {
    for (Host& host : hosts_) host.experts = host.facts.holdings.experts;
  }
  network_.begin_turn();
  send(helpers_, std::move(Message(Topic::kBeginPass).put(rows).put(std::exchange(drops_caches_, false))));
}

void HostGroup::end_pass() noexcept {
  send(helpers_, Message(Topic::kEndPass));
  network_.begin_turn();
}

void HostGroup::note_cache(Host& host, size_t layer, const std::function<bool(uint32_t)>& is_cached) const {
  for (uint32_t expert = 0; expert < config_.moe.experts; ++expert) {
    const size_t index = layer * config_.moe.experts + expert;
    host.experts[index] = is_cached(expert) ? Possession::kCached : host.facts.holdings.experts[index];
  }
}

void HostGroup::observe(size_t layer, const std::function<bool(uint32_t)>& is_cached, double bytes_per_second) {
  note_cache(hosts_[0], layer, is_cached);
  if (hosts_[0].work > 0 || bytes_per_second == 0) hosts_[0].bytes_per_second = bytes_per_second;
}

void HostGroup::learn_compute(Host& host, double seconds) {
  if (host.work > 0) host.compute_seconds += kNewestLayersWeight * (seconds / host.work - host.compute_seconds);
}

Deal HostGroup::deal(size_t layer, std::span<const uint32_t> experts, const Deal& guessed) const {
  // One that has not been read yet is given the benefit of the doubt.
  const double best_rate =
      std::max(std::ranges::max_element(hosts_, {}, &Host::bytes_per_second)->bytes_per_second, 1.0);
  const double send_seconds = ratio(helpers_.size() * config_.moe.latent_width * sizeof(float), link_bytes_per_second_);
  std::vector<DealtHost> dealt;
  for (const Host& host : hosts_) {
    const double rate = host.bytes_per_second > 0 ? host.bytes_per_second : best_rate;
    dealt.push_back({std::span(host.experts).subspan(layer * config_.moe.experts, config_.moe.experts),
                     ratio(expert_layout(config_.moe).size_bytes, rate), host.compute_seconds,
                     dealt.empty() ? ratio(trunk_bytes_ / config_.layers(), rate) : 0,
                     dealt.empty() ? 0 : send_seconds});
  }
  return deal_experts(dealt, experts, guessed).deal;
}

const Deal& HostGroup::read_ahead(size_t layer, std::span<const uint32_t> predicted) {
  guessed_layer_ = layer;
  guessed_ = deal(layer, predicted, {});
  send(helpers_, std::move(Message(Topic::kReadAhead).put(layer).put_list(predicted).put_list(guessed_)));
  return guessed_;
}

const Deal& HostGroup::request(size_t layer, std::span<const uint32_t> chosen) {
  if (guessed_layer_ != layer) guessed_.clear();
  layer_ = layer;
  deal_ = deal(layer, chosen, guessed_);
  send(helpers_, std::move(Message(Topic::kRequest).put(layer).put_list(chosen).put_list(deal_)));

  std::vector<size_t> rows(deal_.size());
  for (const uint32_t expert : chosen) ++rows[expert];
  for (Host& host : hosts_) host.work = 0;
  for (size_t expert = 0; expert < deal_.size(); ++expert) {
    if (deal_[expert] != kNoHost) hosts_[deal_[expert]].work += expert_work(rows[expert]);
  }
  missing_results_ = std::ranges::count_if(chosen, [&](uint32_t expert) { return deal_[expert] != 0; });
  busy_helpers_ = helpers_;
  std::erase_if(busy_helpers_, [&](size_t rank) { return hosts_[rank].work == 0; });
  for (Host& host : hosts_) {
    if (host.work > 0) continue;
    host.bytes_per_second = std::min(host.bytes_per_second * kHopePerIdleLayer, 1e12);
    host.compute_seconds /= kHopePerIdleLayer;
  }
  return deal_;
}

void HostGroup::send_input(Backend& backend, Rows input) {
  if (busy_helpers_.empty()) return;
  Message message(Topic::kInput);
  download_into(message, backend, input);
  send(busy_helpers_, std::move(message));
}

void HostGroup::take_result(Backend& backend, std::span<const uint32_t> first_slots, Rows slots) {
  Received message = receive(busy_helpers_.front());
  if (message.head.topic == Topic::kAnswer) {
    take_news(message);
    std::erase(busy_helpers_, message.from);
    return;
  }
  const auto [expert, first] = message.take<ResultPlace>();
  const std::span<const float> values = message.take_list<float>();
  const size_t count = values.size() / slots.width;
  require(deal_.at(expert) == message.from && first_slots[expert] + first + count <= first_slots[expert + 1],
          "a helper sends only its own results");
  upload_rows(backend, values, slots.rows(first_slots[expert] + first, count));
  missing_results_ -= count;
}

void HostGroup::make_room_for_results(Backend& backend, std::span<const uint32_t> first_slots, Rows slots) {
  if (!network_.is_filling_up()) return;
  while (network_.has_message()) take_result(backend, first_slots, slots);
}

void HostGroup::collect_results(Backend& backend, std::span<const uint32_t> first_slots, Rows slots) {
  while (!busy_helpers_.empty()) take_result(backend, first_slots, slots);
  require(missing_results_ == 0, "the helpers send all of their results");
}

void HostGroup::take_news(Received& news) {
  Host& host = hosts_[news.from];
  const auto figures = news.take<LayerNews>();
  host.counters.experts_needed = figures.experts_needed;
  host.counters.cache_hits = figures.cache_hits;
  host.counters.bytes_read = figures.expert_bytes_read;
  host.counters.read_wait_seconds = figures.wait_seconds;
  host.bytes_per_second = figures.bytes_per_second;
  learn_compute(host, figures.compute_seconds);
  for (const size_t layer : layers_with_news(layer_, config_)) {
    const std::span<const uint8_t> cached = news.take_list<uint8_t>();
    note_cache(host, layer, [&](uint32_t expert) { return (cached[expert / 8] >> expert % 8 & 1) != 0; });
  }
}

ReadCounters HostGroup::counters(ReadCounters own) const {
  HostCounters first{network_.name_of(0), own.experts_needed, own.cache_hits,
                     own.expert_bytes_read + own.trunk_bytes_read, own.wait_seconds};
  own.hosts.resize(1);
  for (const size_t rank : helpers_) {
    const HostCounters& helper = own.hosts.emplace_back(hosts_[rank].counters);
    own.experts_needed += helper.experts_needed;
    own.cache_hits += helper.cache_hits;
    own.expert_bytes_read += helper.bytes_read;
    own.wait_seconds += helper.awaited_seconds;
    first.network_bytes_in += helper.network_bytes_out;
    first.network_bytes_out += helper.network_bytes_in;
  }
  own.hosts[0] = first;
  return own;
}

void download_into(Message& message, Backend& backend, Rows rows) {
  const std::span<float> values = message.add_list<float>(rows.count * rows.width);
  const size_t step = rows.stride == rows.width ? rows.count : 1;
  for (size_t row = 0; row < rows.count; row += step)
    backend.download(rows.row(row), std::as_writable_bytes(values.subspan(row * rows.width, step * rows.width)));
}

void upload_rows(Backend& backend, std::span<const float> values, Rows rows) {
  require(values.size() == rows.count * rows.width, "a message has the rows that it is meant to");
  const size_t step = rows.stride == rows.width ? rows.count : 1;
  for (size_t row = 0; row < rows.count; row += step)
    backend.upload(std::as_bytes(values.subspan(row * rows.width, step * rows.width)), rows.row(row));
}

}  // namespace millrace
