#include "measure/draft_trial.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "base/floats.h"
#include "base/random.h"
#include "engine/scheduler.h"
#include "measure/route_generator.h"

namespace millrace {
namespace {

constexpr size_t kWarmUpPasses = 2;
constexpr size_t kBlockRows = 64;

// The share of passes in which draft 1, 2, ... is accepted.
using Survival = std::vector<double>;

// From vLLM's measurements of DSpark. Its chat is MT-Bench.
std::vector<std::pair<std::string, Survival>> published_acceptance() {
  return {{"coding", {0.87, 0.73, 0.59, 0.49, 0.41, 0.35, 0.29}},
          {"chat", {0.68, 0.43, 0.27, 0.18, 0.13, 0.09, 0.07}},
          {"creative", {0.64, 0.39, 0.23, 0.15, 0.09, 0.06, 0.04}}};
}

double expected_tokens(const Survival& survival, size_t width) {
  return std::accumulate(survival.begin(), survival.begin() + static_cast<ptrdiff_t>(width), 1.0);
}

class InjectedDrafter final : public Drafter {
 public:
  InjectedDrafter(Drafter& timed, Survival survival, std::function<TokenId(size_t)> script)
      : timed_(timed), survival_(std::move(survival)), script_(std::move(script)) {}

  std::string name() const override { return "injected"; }
  size_t reach(const DraftQuery& query) const override { return std::min(query.most_tokens, survival_.size()); }
  void follow(std::span<const SequenceRows> shares, const LayerReport& report) override {
    timed_.follow(shares, report);
  }

  Proposal propose(const DraftQuery& query) override {
    timed_.propose(query);
    // Steps of the golden ratio cover the chances evenly from the first few.
    luck_ = std::fmod(luck_ + std::numbers::phi, 1);
    Proposal proposal;
    for (size_t row = 0; row < reach(query); ++row) {
      const TokenId right = script_(query.history.size() + row);
      proposal.push_back(
          {luck_ < survival_[row] ? right : right ^ 1, survival_[row] / (row > 0 ? survival_[row - 1] : 1)});
    }
    return proposal;
  }

 private:
  Drafter& timed_;
  Survival survival_;
  std::function<TokenId(size_t)> script_;
  double luck_ = 0.75;
};

class Trial final : private GenerationObserver {
 public:
  Trial(Engine& engine, size_t auto_passes, uint64_t seed, const std::function<void(double)>& progress)
      : engine_(engine),
        auto_passes_(auto_passes),
        progress_(progress),
        drafters_(engine.speculator().take_drafters()),
        passes_(1 + kWarmUpPasses + published_acceptance().size() * auto_passes + kDsparkRows + 2),
        request_{.prompt = {0}, .script = script_for(engine.config(), seed)},
        reply_(std::make_shared<LocalReply>(request_, static_cast<GenerationObserver&>(*this))),
        scheduler_(engine) {
    scheduler_.submit(reply_);
    const size_t positions = passes_ * (kDsparkRows + 1) + kBlockRows;
    check_tokens(engine.config(), {}, positions);
    ThreadPool pool(engine.threads(), engine.cancellation());
    engine.model().inject_routes(tabulate_routes(engine.config(), seed, 0, positions, pool));
    if (drafters_.empty()) fail("no drafter fits these budgets; raise --memory or --gpu-memory");
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() override {
    engine_.speculator().take_drafters();
    engine_.model().inject_routes({});
  }

  // The speculator goes first, so that it knows only the widths that it has chosen itself.
  DraftTrial run() {
    const auto kinds = published_acceptance();
    DraftTrial trial;
    inject(kinds.front().second);
    for (size_t pass = 0; pass <= kWarmUpPasses; ++pass) time_pass(0);
    for (const auto& [kind, survival] : kinds) trial.texts.push_back(let_choose(kind, survival));

    for (size_t width = 0; width <= kDsparkRows; ++width) {
      trial.width_seconds.push_back(time_pass(width));
      for (size_t kind = 0; kind < kinds.size(); ++kind) {
        trial.texts[kind].fixed_tokens_per_second.push_back(expected_tokens(kinds[kind].second, width_) /
                                                            trial.width_seconds.back());
      }
    }
    inject(Survival(kBlockRows - 1, 1));
    trial.block_seconds = time_pass(kBlockRows - 1);
    trial.block_rows = width_ + 1;
    return trial;
  }

 private:
  // Even ids from the lower half of the vocabulary, where K3 has no stop token.
  static std::function<TokenId(size_t)> script_for(const ModelConfig& config, uint64_t seed) {
    return [bound = std::max<size_t>(config.vocab_size / 4, 1), seed](size_t position) {
      return static_cast<TokenId>(2 * Random(seed, position).below(bound));
    };
  }

  void on_pass(const PassInfo& pass) override { width_ = pass.drafted; }

  void inject(const Survival& survival) {
    engine_.speculator().take_drafters();
    engine_.speculator().add(std::make_unique<InjectedDrafter>(*drafters_.back(), survival, request_.script));
  }

  double time_pass(std::optional<size_t> width) {
    request_.draft_width = width;
    const Stopwatch time;
    const bool goes_on = scheduler_.step();
    const double seconds = time.seconds();
    reply_->throw_if_failed();
    if (!goes_on) fail("the trial of drafts has outgrown the memory; raise --memory or --gpu-memory");
    progress_(ratio(++passes_done_, passes_));
    return seconds;
  }

  DraftedText let_choose(const std::string& kind, const Survival& survival) {
    inject(survival);
    DraftedText text{kind};
    double tokens = 0;
    double seconds = 0;
    for (size_t pass = 0; pass < auto_passes_; ++pass) {
      seconds += time_pass(std::nullopt);
      tokens += expected_tokens(survival, text.auto_widths.emplace_back(width_));
    }
    text.auto_tokens_per_second = tokens / seconds;
    return text;
  }

  Engine& engine_;
  size_t auto_passes_;
  const std::function<void(double)>& progress_;
  std::vector<std::unique_ptr<Drafter>> drafters_;
  size_t passes_;
  size_t passes_done_ = 0;
  size_t width_ = 0;  // Of the last pass.
  GenerationRequest request_;
  std::shared_ptr<LocalReply> reply_;
  Scheduler scheduler_;
};

}  // namespace

TensorReader synthetic_draft_tensors() {
  std::vector<uint16_t> pattern(64 * kKiB + 1);
  Random random(0);
  for (uint16_t& bits : pattern) bits = truncate_to_bf16(static_cast<float>(random.uniform() - 0.5) / 16);
  return [pattern](const std::string&, const std::vector<size_t>&, uint64_t, std::span<std::byte> bytes) {
    const size_t pattern_bytes = pattern.size() * sizeof(uint16_t);
    for (size_t at = 0; at < bytes.size(); at += pattern_bytes)
      std::memcpy(&bytes[at], pattern.data(), std::min(pattern_bytes, bytes.size() - at));
  };
}

DraftTrial try_drafts(Engine& engine, size_t auto_passes, uint64_t seed, const std::function<void(double)>& progress) {
  return Trial(engine, auto_passes, seed, progress).run();
}

}  // namespace millrace
