#include "engine/drafts/speculator.h"

#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

// These constants are all fractions of a pass's time.
constexpr double kTimeNoise = 0.08;
constexpr double kTimeDrift = 0.02;
constexpr double kRowDrift = 0.002;

constexpr double kMissNoise = 0.08;
constexpr double kMissDrift = 0.03;
constexpr double kSpreadLearningRate = 0.25;
// In standard deviations.
constexpr double kOptimism = 0.25;

// The terms that predict cache misses. The second lets further rows' experts be cached less often than the first row's.
DriftingFit<2>::Vector miss_terms(double distinct) { return {distinct, distinct - 1}; }

DriftingFit<4>::Vector time_terms(size_t rows, double distinct, double missed) {
  return {1, missed, distinct - 1, static_cast<double>(rows - 1)};
}

}  // namespace

PassCost::PassCost(const ModelConfig& config)
    : moe_(config.moe), experts_per_row_(config.routed_layers() * config.moe.experts_per_token) {}

std::vector<double> PassCost::predict(size_t most_rows, const Company& company) const {
  std::vector<double> predicted;
  DriftingFit<4>::Vector one_row{};
  for (size_t rows = 1; rows <= most_rows; ++rows) {
    const double distinct = distinct_experts(moe_, company.independent_rows + independent_rows(rows));
    const auto terms =
        time_terms(company.rows + rows, distinct, std::clamp(missed_->predict(miss_terms(distinct)), 0.0, distinct));
    if (rows == 1) one_row = terms;
    DriftingFit<4>::Vector added{};
    std::transform(terms.begin(), terms.end(), one_row.begin(), added.begin(), std::minus());
    // Whatever the fit says, no pass is free and no row either.
    const double least = rows == 1 ? usual_seconds_ / 100 : predicted.back() * 1.001;
    predicted.push_back(std::max(seconds_->predict(terms) - kOptimism * seconds_->doubt(added), least));
  }
  return predicted;
}

void PassCost::observe_prompt(size_t rows, const ReadCounters& reads) {
  const double chosen = ratio(moe_.experts_per_token, moe_.experts);
  const double touched = chosen * ratio(reads.experts_needed, experts_per_row_);
  // A count near all the experts says nothing of a few rows.
  if (rows < 2 || touched <= 0 || touched > 0.9) return;
  const double spread = std::log(std::log1p(-touched) / std::log1p(-chosen)) / std::log(rows);
  spread_ += kSpreadLearningRate * (std::clamp(spread, 0.0, 1.0) - spread_);
}

// The first estimate: the drives' busy time is the price of the misses, and each further row costs a small part of the
// rest.
void PassCost::start(size_t rows, double distinct, double seconds, double missed, const ReadCounters& reads) {
  double busy_seconds = 0;
  for (const DriveCounters& drive : reads.drives) busy_seconds = std::max(busy_seconds, drive.busy_seconds);
  const double miss_seconds = std::min(busy_seconds, seconds) *
                              ratio(reads.expert_bytes_read, reads.expert_bytes_read + reads.trunk_bytes_read);
  constexpr double kExpertsShare = 0.15;
  constexpr double kRowShare = 0.04;
  const double rest =
      (seconds - miss_seconds) / (1 + kExpertsShare * (distinct - 1) + kRowShare * static_cast<double>(rows - 1));
  usual_seconds_ = seconds / distinct;
  missed_.emplace(DriftingFit<2>({missed / distinct, 0}, {kMissNoise, 0.2}));
  seconds_.emplace(
      DriftingFit<4>({rest, ratio(miss_seconds, missed), kExpertsShare * rest, kRowShare * rest},
                     {0.3 * usual_seconds_, 0.3 * usual_seconds_, 0.2 * usual_seconds_, 0.03 * usual_seconds_}));
}

void PassCost::observe(size_t rows, double seconds, const ReadCounters& reads, size_t sequences) {
  if (sequences == 1) observe_prompt(rows, reads);
  const double distinct = std::max(ratio(reads.experts_needed, experts_per_row_), 1.0);
  const double missed = ratio(reads.experts_needed - reads.cache_hits, experts_per_row_);
  if (seconds <= 0 || (!is_known() && rows > sequences)) return;
  if (!is_known()) start(rows, distinct, seconds, missed, reads);

  usual_seconds_ += 0.2 * (seconds / distinct - usual_seconds_);
  const double drift = kTimeDrift * usual_seconds_;
  missed_->drift({kMissDrift, kMissDrift / 4});
  missed_->observe(miss_terms(distinct), missed, kMissNoise * distinct);
  seconds_->drift({drift, drift, drift / 2, kRowDrift * usual_seconds_});
  seconds_->observe(time_terms(rows, distinct, missed), seconds, kTimeNoise * seconds);
}

namespace {

// A drafter gets this many proposals to show that it pays. If it does not, it is still tried for the share of the time
// below.
constexpr size_t kTrialProposals = 3;
constexpr double kProbeShare = 0.01;
constexpr double kLearningRate = 0.15;
// Drafts must promise this share of one reply's rate over a plain pass, since both sides are estimates.
constexpr double kLeastGain = 0.03;

struct Offer {
  size_t width = 0;
  double tokens = 1;  // Expected, with K3's own and those of the company.
  double seconds = 1;

  double rate() const { return tokens / seconds; }
};

// `seconds` has the time of a pass for each width, and `tokens` is what it yields without these drafts.
Offer best_offer(const Proposal& proposal, const Acceptance& acceptance, std::span<const double> seconds,
                 double tokens) {
  Offer best{0, tokens, seconds[0]};
  double survival = 1;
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

// Even a drafter that has failed follows the pass, so that sequences that are saved meanwhile hold all their layers.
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

  proposal.erase(
      std::find_if(proposal.begin(), proposal.end(), [&](Draft draft) { return draft.token >= vocab_size_; }),
      proposal.end());
  if (query.revise) proposal = query.revise(proposal);
  proposal.resize(std::min(proposal.size(), query.most_tokens));
  for (Draft& draft : proposal) draft.confidence = draft.confidence > 0 ? std::min(draft.confidence, 1.0) : 0;
  return proposal;
}

std::vector<TokenId> Speculator::choose(const DraftQuery& query, std::optional<size_t> width,
                                        const std::function<bool(TokenId)>& ends_text, OpenGuesses& guesses,
                                        Company& company) {
  DraftQuery limited = query;
  limited.most_tokens = std::min(query.most_tokens, width.value_or(kMaxDraftTokens));
  // A row that is certain must be computed anyway, so it needs no price.
  std::vector<TokenId> chosen;
  for (const Draft& draft : query.certain) {
    if (chosen.size() == limited.most_tokens || ends_text(draft.token)) break;
    chosen.push_back(draft.token);
  }
  const auto join_company = [&](double added_tokens) {
    company.rows += chosen.size();
    company.independent_rows += cost_.independent_rows(chosen.size() + 1) - 1;
    company.tokens += added_tokens;
    return chosen;
  };
  const auto certain_tokens = static_cast<double>(chosen.size());
  if (limited.most_tokens == 0 || candidates_.empty() || (!width && !cost_.is_known()))
    return join_company(certain_tokens);
  const size_t most_rows = limited.most_tokens + 1;
  const std::vector<double> seconds = width ? std::vector(most_rows, 1.0) : cost_.predict(most_rows, company);
  const double plain_tokens = company.tokens + 1;
  double chosen_tokens = plain_tokens + certain_tokens;

  const size_t least_width = chosen.size();
  double best_rate = (chosen_tokens + (width ? 0 : kLeastGain)) / seconds[least_width];
  for (size_t index = 0; index < candidates_.size(); ++index) {
    Candidate& candidate = candidates_[index];
    const size_t reach = candidate.has_failed ? 0 : std::min(candidate.drafter->reach(limited), limited.most_tokens);
    const bool could_win = reach > 0 && ratio(static_cast<double>(reach) + plain_tokens,
                                              seconds[reach] + (width ? 0 : candidate.seconds)) > best_rate;
    if (!(could_win && (width || is_worth_asking(candidate))) && !(reach > 0 && candidate.drafter->is_free())) continue;

    Proposal proposal = ask(candidate, limited);
    if (!proposal.empty()) guesses.push_back({index, proposal});
    proposal.erase(std::find_if(proposal.begin(), proposal.end(), [&](Draft draft) { return ends_text(draft.token); }),
                   proposal.end());
    const Offer offer = best_offer(proposal, candidate.acceptance, seconds, plain_tokens);
    learn(candidate.saved_seconds, width ? 0 : std::max(offer.tokens / best_rate - offer.seconds, 0.0),
          candidate.proposals);
    if (offer.rate() < best_rate || offer.width < least_width) continue;
    best_rate = offer.rate();
    chosen_tokens = offer.tokens;
    chosen.resize(offer.width);
    for (size_t row = 0; row < offer.width; ++row) chosen[row] = proposal[row].token;
  }
  return join_company(chosen_tokens - plain_tokens);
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
