#include "engine/drafts/speculator.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

// A drafter gets this many proposals to show its worth. If it has none, it is asked again for this share of the time.
constexpr size_t kTrialProposals = 3;
constexpr double kProbeShare = 0.01;
constexpr double kLearningRate = 0.15;
// Drafts must promise this much over a plain pass, since both sides are estimates.
constexpr double kLeastGain = 1.03;

struct Offer {
  size_t width = 0;
  double tokens = 1;  // Expected, with K3's own.
  double seconds = 1;

  double rate() const { return tokens / seconds; }
};

// `seconds` has the time of a pass for each width.
Offer best_offer(const Proposal& proposal, const Acceptance& acceptance, std::span<const double> seconds) {
  Offer best{0, 1, seconds[0]};
  double survival = 1;
  double tokens = 1;
  for (size_t width = 1; width <= proposal.size(); ++width) {
    survival *= acceptance.chance(proposal[width - 1].confidence);
    tokens += survival;
    if (const Offer offer{width, tokens, seconds[width]}; offer.rate() >= best.rate()) best = offer;
  }
  return best;
}

void learn(double& mean, double value, size_t count) {
  mean += std::max(kLearningRate, 1 / static_cast<double>(count)) * (value - mean);
}

}  // namespace

Speculator::Speculator(const ModelConfig& config, Notice notice, std::function<double()> clock)
    : vocab_size_(config.vocab_size), notice_(std::move(notice)), clock_(std::move(clock)), cost_(config) {}

void Speculator::add(std::unique_ptr<Drafter> drafter) { candidates_.push_back({std::move(drafter)}); }

std::vector<std::unique_ptr<Drafter>> Speculator::take_drafters() {
  std::vector<std::unique_ptr<Drafter>> drafters;
  drafters.reserve(candidates_.size());
  for (Candidate& candidate : candidates_) drafters.push_back(std::move(candidate.drafter));
  candidates_.clear();
  return drafters;
}

std::vector<std::string> Speculator::names() const {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates_) {
    if (!candidate.has_failed) names.push_back(candidate.drafter->name());
  }
  return names;
}

// Even a failed one, so that the sequences that are saved meanwhile are whole.
void Speculator::follow(std::span<const SequenceRows> parts, const LayerReport& report) {
  for (const Candidate& candidate : candidates_) candidate.drafter->follow(parts, report);
}

bool Speculator::is_worth_asking(const Candidate& candidate) const {
  return candidate.drafter->is_free() || candidate.proposals < kTrialProposals ||
         candidate.saved_seconds > candidate.seconds ||
         kProbeShare * (clock_() - candidate.last_asked_seconds) > candidate.seconds;
}

Proposal Speculator::ask(Candidate& candidate, const DraftQuery& query) {
  const double start_seconds = clock_();
  Proposal proposal;
  try {
    proposal = candidate.drafter->propose(query);
  } catch (const Error& error) {
    candidate.has_failed = true;
    if (notice_)
      notice_(
          fmt::format("the drafter {} failed, so K3 goes on without it: {}", candidate.drafter->name(), error.what()));
  }
  candidate.last_asked_seconds = clock_();
  learn(candidate.seconds, candidate.last_asked_seconds - start_seconds, ++candidate.proposals);
  candidate.acceptance.age();

  proposal.resize(std::min(proposal.size(), query.most_tokens));
  proposal.erase(
      std::find_if(proposal.begin(), proposal.end(), [&](Draft draft) { return draft.token >= vocab_size_; }),
      proposal.end());
  for (Draft& draft : proposal) draft.confidence = draft.confidence > 0 ? std::min(draft.confidence, 1.0) : 0;
  return proposal;
}

std::vector<TokenId> Speculator::choose(const DraftQuery& query, std::optional<size_t> width,
                                        const std::function<bool(TokenId)>& ends_text, OpenGuesses& guesses) {
  DraftQuery limited = query;
  limited.most_tokens = std::min(query.most_tokens, width.value_or(kMaxDraftTokens));
  if (limited.most_tokens == 0 || candidates_.empty() || (!width && !cost_.is_known())) return {};
  const size_t most_rows = limited.most_tokens + 1;
  const std::vector<double> seconds = width ? std::vector(most_rows, 1.0) : cost_.predict(most_rows);

  std::vector<TokenId> chosen;
  double best_rate = (width ? 1 : kLeastGain) / seconds[0];
  for (size_t index = 0; index < candidates_.size(); ++index) {
    Candidate& candidate = candidates_[index];
    const size_t reach = candidate.has_failed ? 0 : std::min(candidate.drafter->reach(limited), limited.most_tokens);
    const bool could_win = reach > 0 && ratio(reach + 1, seconds[reach] + (width ? 0 : candidate.seconds)) > best_rate;
    if (!(could_win && (width || is_worth_asking(candidate))) && !(reach > 0 && candidate.drafter->is_free())) continue;

    Proposal proposal = ask(candidate, limited);
    if (!proposal.empty()) guesses.push_back({index, proposal});
    proposal.erase(std::find_if(proposal.begin(), proposal.end(), [&](Draft draft) { return ends_text(draft.token); }),
                   proposal.end());
    const Offer offer = best_offer(proposal, candidate.acceptance, seconds);
    learn(candidate.saved_seconds, width ? 0 : std::max(offer.tokens / best_rate - offer.seconds, 0.0),
          candidate.proposals);
    if (offer.rate() < best_rate) continue;
    best_rate = offer.rate();
    chosen.resize(offer.width);
    for (size_t row = 0; row < offer.width; ++row) chosen[row] = proposal[row].token;
  }
  return chosen;
}

void Speculator::score(TokenId token, OpenGuesses& guesses) {
  for (OpenGuess& guess : guesses) {
    const Draft draft = guess.proposal[guess.next];
    candidates_[guess.drafter].acceptance.record(draft.confidence, draft.token == token);
    guess.next = draft.token == token ? guess.next + 1 : guess.proposal.size();
  }
  std::erase_if(guesses, [](const OpenGuess& guess) { return guess.next == guess.proposal.size(); });
}

}  // namespace millrace
