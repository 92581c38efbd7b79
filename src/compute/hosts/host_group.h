// The first host's view of a group: who has what, and the others' part in each layer.
#pragma once

#include "compute/backend.h"
#include "compute/hosts/holdings.h"
#include "compute/hosts/network.h"
#include "storage/reading/read_counters.h"

namespace millrace {

// It bounds a layer's input, which the first host holds once more while it is sent.
inline constexpr size_t kMostGroupRows = 8192;

struct HostFacts {
  std::string fault;  // Why it has no model. Its holdings are then empty.
  Holdings holdings;
  uint64_t spare_memory_bytes = 0;
  uint64_t free_disk_bytes = 0;

  static HostFacts take_from(Received& answer) {
    return {answer.take_copy<std::string>(), Holdings::take_from(answer), answer.take<uint64_t>(),
            answer.take<uint64_t>()};
  }
};

// What a helper says of itself after each layer.
struct LayerNews {
  uint64_t experts_needed = 0;  // These four are totals.
  uint64_t cache_hits = 0;
  uint64_t expert_bytes_read = 0;
  double wait_seconds = 0;
  double bytes_per_second = 0;  // 0 until its drives have been read.
  double compute_seconds = 0;   // In this layer.
};

// Before the values of some of an expert's results.
struct ResultPlace {
  size_t expert = 0;
  size_t first_row = 0;  // Among the expert's.
};

// With the news come its caches' contents for these layers: one has just changed, and one is about to be dealt.
inline std::array<size_t, 2> layers_with_news(size_t layer, const ModelConfig& config) {
  return {layer, (layer + 2) % config.layers()};
}

// The bytes a second of the drives of ranks 1 and up.
std::vector<double> measure_helpers_drives(Network& network, const ModelConfig& config,
                                           const Cancellation& cancellation);

// Rows travel as one list of floats.
void download_into(Message& message, Backend& backend, Rows rows);
void upload_rows(Backend& backend, std::span<const float> values, Rows rows);

class HostGroup {
 public:
  // Asks every host what it has, and refuses one that has another checkpoint. All that it is given must outlive it.
  HostGroup(Network& network, const StoredModel& model, const Cancellation& cancellation);

  Network& network() const { return network_; }
  size_t size() const { return hosts_.size(); }
  const HostFacts& facts(size_t rank) const { return hosts_[rank].facts; }
  // Throws the first one's fault.
  void check_all_have_the_model() const;
  size_t count_homeless_experts() const;

  // Measures the link, and lets the helpers divide the memory that is left beside their part of the trunk.
  void start();
  size_t most_rows() const { return most_rows_; }
  // For a benchmark, between passes.
  void forget_caches() { drops_caches_ = true; }
  bool works_alone = false;

  // A pass. `trunk_bytes` are those that the first host reads in it.
  void begin_pass(size_t rows, uint64_t trunk_bytes);
  void end_pass() noexcept;
  // Tells of the first host what the helpers tell in their news.
  void observe(size_t layer, const std::function<bool(uint32_t expert)>& is_cached, double bytes_per_second);
  void count_own_compute(double seconds) { learn_compute(hosts_[0], seconds); }
  // Both start the helpers' reads, and return the deal.
  const Deal& read_ahead(size_t layer, std::span<const uint32_t> predicted);
  const Deal& request(size_t layer, std::span<const uint32_t> chosen);
  void send_input(Backend& backend, Rows input);
  // Puts the helpers' results in their slots. An expert's begin at first_slots[expert].
  void collect_results(Backend& backend, std::span<const uint32_t> first_slots, Rows slots);
  // The same meanwhile, for those that have come. It waits until they are many, since each upload holds up a GPU.
  void make_room_for_results(Backend& backend, std::span<const uint32_t> first_slots, Rows slots);

  // For products with the trunk, within a pass.
  void send(size_t rank, Message message) { send({&rank, 1}, std::move(message)); }
  Received receive(size_t awaited);
  void count_trunk(size_t rank, uint64_t size_bytes) { hosts_[rank].counters.trunk_bytes_multiplied += size_bytes; }

  // Those of the whole group, from the first host's own.
  ReadCounters counters(ReadCounters own) const;

 private:
  struct Host {
    HostFacts facts;
    std::vector<Possession> experts;  // With what its caches hold.
    double bytes_per_second = 0;      // 0 until it is known.
    double compute_seconds = 0;       // As in DealtHost.
    double work = 0;                  // In the present layer.
    HostCounters counters;
  };

  void send(std::span<const size_t> ranks, Message message);
  Deal deal(size_t layer, std::span<const uint32_t> experts, const Deal& guessed) const;
  void note_cache(Host& host, size_t layer, const std::function<bool(uint32_t expert)>& is_cached) const;
  static void learn_compute(Host& host, double seconds);
  void take_result(Backend& backend, std::span<const uint32_t> first_slots, Rows slots);
  void take_news(Received& news);

  Network& network_;
  const ModelConfig& config_;
  const Cancellation& cancellation_;
  std::vector<Host> hosts_;
  std::vector<size_t> helpers_;
  size_t most_rows_ = kMostGroupRows;
  double link_bytes_per_second_ = 0;
  bool drops_caches_ = false;
  uint64_t trunk_bytes_ = 0;

  size_t layer_ = 0;
  Deal deal_;
  std::vector<size_t> busy_helpers_;
  size_t missing_results_ = 0;
  size_t guessed_layer_ = 0;
  Deal guessed_;
};

}  // namespace millrace
