// The speculator on simulated machines, with a clock of their own.
#include "engine/drafts/speculator.h"

#include <cmath>

#include "engine/drafts/drafter.h"
#include "support/checkpoints.h"
#include "support/files.h"

namespace millrace {
namespace {

using Chances = std::vector<double>;  // That draft 1, 2, ... is right if those before it were.

Chances coding() { return {0.87, 0.84, 0.81, 0.83, 0.84, 0.85, 0.83}; }
Chances chat() { return {0.68, 0.63, 0.63, 0.67, 0.72, 0.69, 0.78}; }
Chances creative() { return {0.64, 0.61, 0.59, 0.65, 0.6, 0.67, 0.67}; }

// A pass's seconds from its rows and its experts, of which one row's are 1.
using Machine = std::function<double(double rows, double experts)>;

double drives_alone(double /*rows*/, double experts) { return 0.03 + 0.77 * experts; }
double small_gpu(double /*rows*/, double experts) { return std::max(1.25 + 0.47 * experts, 0.77 * experts); }
double slow_cpu(double rows, double /*experts*/) { return 0.1 + rows; }

// The text is all zeros.
class Simulation {
 public:
  Simulation(Machine machine, const Chances& claimed) : truth(claimed), machine_(std::move(machine)) {
    speculator_.add(std::make_unique<Guesser>(*this, claimed));
  }

  // Tokens a second, as the chances lead one to expect.
  double run(size_t passes, std::optional<size_t> width = std::nullopt) {
    const double start_seconds = clock_seconds_;
    double tokens = 0;
    for (size_t pass = 0; pass < passes; ++pass) {
      Company company;
      const Tokens drafts = speculator_.choose(
          {.most_tokens = kMaxDraftTokens}, width, [](TokenId) { return false; }, guesses_, company);
      double survival = 1;
      tokens += survival;
      for (size_t row = 0; row < drafts.size(); ++row) tokens += survival *= truth[row];
      for (size_t row = 0; row == 0 || (row <= drafts.size() && drafts[row - 1] == 0); ++row)
        speculator_.score(0, guesses_);
      take_pass(drafts.size() + 1);
    }
    return tokens / (clock_seconds_ - start_seconds);
  }

  size_t width_beside(Company company) {
    return speculator_
        .choose(
            {.most_tokens = kMaxDraftTokens}, std::nullopt, [](TokenId) { return false; }, guesses_, company)
        .size();
  }

  Chances truth;
  double drafter_seconds = 0.005;
  size_t proposals = 0;

 private:
  struct Guesser final : Drafter {
    Guesser(Simulation& simulation, Chances chances) : owner(simulation), claimed(std::move(chances)) {}
    std::string name() const override { return "guesser"; }
    size_t reach(const DraftQuery& /*query*/) const override { return claimed.size(); }
    Proposal propose(const DraftQuery& /*query*/) override {
      ++owner.proposals;
      owner.clock_seconds_ += owner.drafter_seconds;
      Proposal proposal;
      for (size_t row = 0; row < claimed.size(); ++row)
        proposal.push_back({owner.random_.uniform() < owner.truth[row] ? 0U : 1U, claimed[row]});
      return proposal;
    }

    Simulation& owner;
    Chances claimed;
  };

  void take_pass(size_t rows) {
    const double experts = distinct_experts(released_config().moe, rows, 0.78);
    const double seconds = machine_(static_cast<double>(rows), experts) * (0.97 + 0.06 * random_.uniform());
    clock_seconds_ += seconds;
    const auto needed = static_cast<uint64_t>(1472 * experts);
    speculator_.cost().observe(
        rows, seconds, {.experts_needed = needed, .expert_bytes_read = needed, .drives = {{needed, 0.77 * experts}}});
  }

  Machine machine_;
  Random random_{7};
  double clock_seconds_ = 0;
  Speculator speculator_{released_config(), {}, [this] { return clock_seconds_; }};
  Speculator::OpenGuesses guesses_;
};

TEST(Speculator, ComesWithinFivePercentOfTheBestFixedWidth) {
  for (const Machine& machine : {Machine(drives_alone), Machine(small_gpu), Machine(slow_cpu)}) {
    for (const Chances& chances : {coding(), chat(), creative()}) {
      double best = 0;
      for (size_t width = 0; width <= chances.size(); ++width)
        best = std::max(best, Simulation(machine, chances).run(300, width));
      EXPECT_GE(Simulation(machine, chances).run(300) / best, 0.95) << machine(2, 2) << ", " << chances[0];
    }
  }
}

// Beside many rows, nearly every expert is read anyway.
TEST(Speculator, PricesDraftsByTheReadsThatTheyAddToASharedPass) {
  const auto width_beside = [](size_t rows) {
    Simulation simulation(drives_alone, creative());
    simulation.run(100);
    return simulation.width_beside({rows, static_cast<double>(rows), static_cast<double>(rows)});
  };
  EXPECT_LE(width_beside(0), 1U);
  EXPECT_GE(width_beside(200), 3U);
}

TEST(Speculator, TakesWholeBlocksOfPredictableText) {
  Simulation simulation(drives_alone, Chances(kMaxDraftTokens, 0.98));
  simulation.truth.assign(kMaxDraftTokens, 1);
  EXPECT_GE(simulation.run(10) * drives_alone(1, 1), 2.5);
}

TEST(Speculator, StopsTrustingAConfidentLiarAndComesBackWhenItMends) {
  Simulation simulation(small_gpu, Chances(7, 0.9));
  simulation.truth.assign(7, 0);
  simulation.run(25);
  EXPECT_GE(simulation.run(200) * small_gpu(1, 1), 0.97);
  simulation.truth.assign(7, 0.9);
  simulation.run(60);
  EXPECT_GE(simulation.run(100) * small_gpu(1, 1), 2);
}

TEST(Speculator, SeldomAsksADrafterThatCostsMoreThanItSaves) {
  Simulation simulation(drives_alone, chat());
  simulation.drafter_seconds = 0.3;
  EXPECT_GE(simulation.run(500) * drives_alone(1, 1), 0.97);
  EXPECT_THAT(simulation.proposals, AllOf(testing::Gt(5U), testing::Lt(30U)));
}

Tokens copied_after(const Tokens& history, size_t most_tokens) {
  Tokens tokens;
  for (const Draft draft : CopyDrafter().propose({history, nullptr, most_tokens})) tokens.push_back(draft.token);
  return tokens;
}

TEST(CopyDrafter, FollowsTheLongestMatchAndThenTheLatest) {
  EXPECT_THAT(copied_after({1, 2, 3, 4, 9, 2, 5, 6, 1, 2}, 2), ElementsAre(3, 4));
  EXPECT_THAT(copied_after({2, 3, 4, 2, 5, 6, 1, 2}, 2), ElementsAre(5, 6));
  EXPECT_THAT(copied_after({7, 8, 7}, 5), ElementsAre(8, 7, 8, 7, 8));
  EXPECT_THAT(copied_after({1, 2, 3}, 5), ElementsAre());
  EXPECT_THAT(copied_after({1}, 5), ElementsAre());
}

}  // namespace
}  // namespace millrace
