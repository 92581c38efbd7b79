// Dealing and sharing experts, and groups of hosts as threads of one process, with every kind of processor.
#include <future>
#include <set>

#include "budgets.h"
#include "compute/hosts/share_plan.h"
#include "engine/helper.h"

namespace millrace {
namespace {

using Held = std::vector<std::vector<Possession>>;

std::vector<size_t> loads_of(const Held& held, const std::vector<double>& rates, const std::vector<uint32_t>& chosen) {
  std::vector<DealtHost> hosts;
  hosts.reserve(held.size());
  for (size_t host = 0; host < held.size(); ++host) hosts.push_back({held[host], 1 / rates[host]});
  const Deal deal = deal_experts(hosts, chosen).deal;
  std::vector<size_t> loads(held.size());
  for (const uint32_t expert : chosen) {
    EXPECT_NE(held.at(deal[expert])[expert], Possession::kNone);
    ++loads[deal[expert]];
  }
  return loads;
}

std::vector<uint32_t> sixteen_of_896(Random& random) {
  std::set<uint32_t> chosen;
  while (chosen.size() < 16) chosen.insert(static_cast<uint32_t>(random.below(896)));
  return {chosen.begin(), chosen.end()};
}

Held shared_out(const std::vector<HostRoom>& rooms, double copies) {
  Held held(rooms.size(), std::vector<Possession>(896));
  fill_shares(divide_shares(rooms, copies), 1, held);
  return held;
}

TEST(Dealing, WholeCopiesGetExpertsByTheirRatesAndACacheComesFirst) {
  Random random(1);
  const std::vector<uint32_t> chosen = sixteen_of_896(random);
  Held held(3, std::vector(896, Possession::kOnDisk));
  EXPECT_THAT(loads_of(held, {4, 3, 1}, chosen), ElementsAre(8, 6, 2));
  for (const uint32_t expert : std::span(chosen).first(8)) held[2][expert] = Possession::kCached;
  EXPECT_THAT(loads_of(held, {4, 3, 1}, chosen), ElementsAre(4, 3, 9));
}

TEST(Dealing, ASlowNetworkLeavesAWidePassToTheFirstHost) {
  const std::vector held(896, Possession::kOnDisk);
  const auto helpers_experts = [&](size_t rows) {
    std::vector<uint32_t> chosen(16 * rows);
    for (size_t route = 0; route < chosen.size(); ++route) chosen[route] = route % 16;
    return std::ranges::count(deal_experts(std::vector<DealtHost>{{held}, {held, 1, 0, 0, 0.01}}, chosen).deal, 1);
  };
  EXPECT_EQ(helpers_experts(1), 8);
  EXPECT_EQ(helpers_experts(700), 2);
}

TEST(Dealing, SecondHomesEvenOutEachLayer) {
  const auto mean_busiest = [](double copies) {
    const Held held = shared_out(std::vector<HostRoom>(4), copies);
    Random random(2);
    size_t total = 0;
    for (size_t layer = 0; layer < 300; ++layer)
      total += std::ranges::max(loads_of(held, {1, 1, 1, 1}, sixteen_of_896(random)));
    return ratio(total, 300);
  };
  EXPECT_GT(mean_busiest(1), 5.8);
  EXPECT_LT(mean_busiest(usual_copies(4)), 4.15);
}

TEST(Shares, FollowTheRatesAsFarAsTheRoomAllows) {
  using testing::DoubleNear;
  using testing::Pointwise;
  EXPECT_THAT(divide_shares(std::vector<HostRoom>{{3}, {2}, {1}}, 1.2), Pointwise(DoubleNear(1e-9), {0.6, 0.4, 0.2}));
  EXPECT_THAT(divide_shares(std::vector<HostRoom>{{3, 0.3}, {2}, {1}}, 1.2),
              Pointwise(DoubleNear(1e-9), {0.3, 0.6, 0.3}));
  EXPECT_THAT(divide_shares(std::vector<HostRoom>{{1, 0.3}, {1, 0.4}}, 2), Pointwise(DoubleNear(1e-9), {0.3, 0.4}));
  EXPECT_THAT(divide_shares(std::vector<HostRoom>{{1, 0, true}, {1}}, 1.5), Pointwise(DoubleNear(1e-9), {1.0, 0.75}));
}

TEST(Shares, CoverEveryExpertAndGrowOnlyForANewHost) {
  Held held = shared_out({{3}, {2}, {1}}, 1);
  for (size_t expert = 0; expert < 896; ++expert)
    EXPECT_EQ(std::ranges::count(held, Possession::kOnDisk, [&](const auto& own) { return own[expert]; }), 1);
  EXPECT_NEAR(std::ranges::count(held[2], Possession::kOnDisk), 896.0 / 6, 1);
  Held again = held;
  fill_shares(std::vector{0.45, 0.35, 0.2}, 1, again);
  EXPECT_EQ(again, held);
  again.emplace_back(896);
  fill_shares(std::vector{0.4, 0.25, 0.1, 0.25}, 1, again);
  EXPECT_NEAR(std::ranges::count(again.back(), Possession::kOnDisk), 224, 1);
  again.pop_back();
  EXPECT_EQ(again, held);
}

class ThreadTransport final : public Transport {
 public:
  struct Post {
    std::mutex mutex;
    std::array<std::vector<Arrival>, 3> boxes;
  };

  ThreadTransport(Post& post, size_t rank) : post_(post), rank_(rank) {}

  size_t rank() const override { return rank_; }
  size_t size() const override { return post_.boxes.size(); }
  void start_send(size_t to, Packet packet) override {
    const std::lock_guard lock(post_.mutex);
    post_.boxes.at(to).push_back({rank_, *packet});
  }
  Progress advance(bool /*takes_more*/) override {
    const std::lock_guard lock(post_.mutex);
    return {std::exchange(post_.boxes.at(rank_), {})};
  }
  void abort() override { std::abort(); }

 private:
  Post& post_;
  size_t rank_;
};

class Hosts : public Budgets {
 protected:
  // One helper has a GPU and its CPU's help, and the other a CPU alone.
  Hosts() {
    for (const size_t rank : {1, 2}) {
      helpers_.push_back(std::async(std::launch::async, [this, rank] {
        Network network(std::make_unique<ThreadTransport>(post_, rank), {"den", "1", 900});
        network.greet();
        EngineOptions options = options_for({kAmple, rank == 1 ? std::optional(kAmple) : std::nullopt}, network);
        options.make_drives = [this](const WeightMap& map) { return faulty_drives(map); };
        help_first_host(options, {});
      }));
    }
    network_.greet();
  }

  EngineOptions options_for(const MemoryBudgets& budgets, Network& network) const {
    EngineOptions options{.model_root = folder_.path(),
                          .device = "cpu",
                          .threads = 1,
                          .memory_bytes = budgets.host_bytes,
                          .network = &network};
    if (budgets.gpu_bytes) {
      options.device = network.rank() == 1 ? "cpu,cuda" : "cuda";
      options.make_backend = [size_bytes = *budgets.gpu_bytes](size_t threads, const Cancellation& cancellation) {
        return std::make_unique<FakeGpu>(threads, cancellation, size_bytes);
      };
    }
    return options;
  }

  class SwitchedDrive final : public Drive {
   public:
    SwitchedDrive(std::unique_ptr<Drive> sound, std::unique_ptr<Drive> other, const std::atomic<bool>& fails)
        : sound_(std::move(sound)), failing_(std::move(other), {.faults = {.error = 1}}), fails_(fails) {}
    std::string_view method() const override { return "a test"; }
    void submit(DriveRead read) override { (fails_ ? failing_ : *sound_).submit(std::move(read)); }

   private:
    std::unique_ptr<Drive> sound_;
    EmulatedDrive failing_;
    const std::atomic<bool>& fails_;
  };

  std::vector<std::unique_ptr<Drive>> faulty_drives(const WeightMap& map) const {
    std::vector<std::unique_ptr<Drive>> drives;
    drives.push_back(
        std::make_unique<SwitchedDrive>(std::move(make_drives(map)[0]), std::move(make_drives(map)[0]), drives_fail_));
    return drives;
  }

  ThreadTransport::Post post_;
  std::atomic<bool> drives_fail_ = false;
  std::vector<std::future<void>> helpers_;
  Network network_{std::make_unique<ThreadTransport>(post_, 0), {"hall", "1", 900}};
};

TEST_F(Hosts, GiveOneMachinesBitsWhereverTheTrunkLiesAndHoweverWideThePass) {
  Random random(4);
  const Tokens tokens = random_tokens(random, stored_.config, 16);
  const Table expected = logits_of(*open({kAmple}), tokens, 12);
  const uint64_t network_bytes =
      plan_memory(stored_.config, stored_.catalogue, {kAmple}, {}, {.has_network = true}).minimum.host_bytes -
      plan({kAmple}).minimum.host_bytes;
  for (MemoryBudgets budgets : {budgets_for(60), budgets_for(20, 50), MemoryBudgets{kAmple, kAmple}}) {
    budgets.host_bytes += network_bytes;
    Engine engine(options_for(budgets, network_));
    for (size_t turn = 0; turn < 2; ++turn) EXPECT_TRUE(same_bits(logits_of(engine, tokens, 12), expected));
    const PhaseStats last = one_token(engine);
    EXPECT_EQ(last.reads.trunk_bytes_read, 0);
    for (const HostCounters& host : slice(engine.read_counters().hosts, 1, 2)) {
      EXPECT_GT(host.cache_hits, 0);
      EXPECT_EQ(host.trunk_bytes_multiplied > 0, engine.plan().trunk.disk_bytes > 0);
    }
  }
}

TEST_F(Hosts, AHelpersFailureHasItsNameAndTheNextPassIsRight) {
  Engine engine(options_for({kAmple}, network_));
  drives_fail_ = true;
  EXPECT_THAT(error_of([&] { gives_expected_logits(engine); }), HasSubstr("on host 'den' (rank "));
  drives_fail_ = false;
  EXPECT_TRUE(gives_expected_logits(engine));
}

}  // namespace
}  // namespace millrace
