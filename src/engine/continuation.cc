#include "engine/continuation.h"

#include <algorithm>
#include <utility>

namespace millrace {

// Shows each continuation its own rows.
class Continuation::SharedPass final : public PassObserver {
 public:
  explicit SharedPass(std::span<const Turn> turns) : turns_(turns) {}

  void on_layer(const LayerReport& report) override {
    const size_t routes_per_row = report.routes.size() / report.running_sum.count;
    size_t first_row = 0;
    for (const Turn& turn : turns_) {
      const PassInfo& pass = turn.continuation->pass_;
      LayerReport own = report;
      own.running_sum = report.running_sum.rows(first_row, pass.rows);
      own.routes = report.routes.subspan(first_row * routes_per_row, pass.rows * routes_per_row);
      turn.continuation->observer_.on_layer(pass, own);
      first_row += pass.rows;
    }
  }

  void on_logits(size_t share, size_t position, std::span<const float> logits) override {
    turns_[share].continuation->take_logits(position, logits);
  }

 private:
  std::span<const Turn> turns_;
};

PhaseStats take_turns(Engine& engine, std::span<const Turn> turns) {
  std::vector<PassShare> shares;
  shares.reserve(turns.size());
  for (const Turn& turn : turns) shares.push_back(turn.continuation->begin_pass(turn.most_rows, turns.size() == 1));
  Continuation::SharedPass observer(turns);
  PhaseStats stats = engine.timed_pass(shares, observer);
  for (const Turn& turn : turns) turn.continuation->end_pass(stats, turns.size() == 1);
  return stats;
}

Continuation::Continuation(Engine& engine, Context& context, const GenerationRequest& request,
                           GenerationObserver& observer)
    : engine_(engine),
      context_(context),
      request_(request),
      observer_(observer),
      history_(request.prompt),
      reads_before_phase_(engine.read_counters()) {}

void Continuation::start() { result_.stats.reused_tokens = length(); }

bool Continuation::is_stop(TokenId token) const {
  const auto holds = [token](const std::vector<TokenId>& tokens) {
    return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
  };
  return holds(request_.stop_tokens) || holds(engine_.config().stop_tokens);
}

bool Continuation::has_room_after(size_t generated_tokens) const {
  return generated_tokens < request_.max_new_tokens &&
         request_.prompt.size() + generated_tokens <= engine_.config().max_positions;
}

std::vector<TokenId> Continuation::choose_drafts(size_t most_tokens) {
  // The last row's logits give a token too.
  most_tokens =
      std::min({most_tokens, engine_.draft_plan().most_tokens, request_.max_new_tokens - result_.ids.size() - 1,
                engine_.config().max_positions - history_.size()});
  const DraftQuery query{history_, &context_.sequence, most_tokens, request_.is_raw_text,
                         [this](std::span<const float> logits, size_t position) {
                           return sample_token(logits, request_.sampling, position);
                         }};
  return engine_.speculator().choose(
      query, request_.draft_width, [this](TokenId token) { return is_stop(token); }, guesses_);
}

PassShare Continuation::begin_pass(size_t most_rows, bool is_alone) {
  pass_ = {length(), std::min(most_rows, prompt_rows_left()), request_.prompt.size()};
  is_row_real_ = true;
  if (pass_.is_prefill()) {
    observer_.on_pass(pass_);
    const size_t last_rows = pass_.rows == prompt_rows_left() ? 1 : 0;
    return {&context_.sequence, std::span(request_.prompt).subspan(length(), pass_.rows),
            request_.logits_for_prompt ? pass_.rows : last_rows};
  }
  if (!is_alone) context_.sequence.free_provisional_memory();
  pass_tokens_ = choose_drafts(is_alone ? most_rows - 1 : 0);
  pass_.drafted = pass_tokens_.size();
  pass_.rows = 1 + pass_.drafted;
  pass_tokens_.insert(pass_tokens_.begin(), history_.back());
  observer_.on_pass(pass_);
  return {&context_.sequence, pass_tokens_, pass_.rows, pass_.drafted};
}

void Continuation::take_logits(size_t position, std::span<const float> logits) {
  if (!is_row_real_) return;
  observer_.on_logits(logits);
  if (position + 1 < request_.prompt.size() || request_.max_new_tokens == 0) return;
  drawn_.push_back(request_.script ? request_.script(position + 1)
                                   : sample_token(logits, request_.sampling, position + 1));
  // No draft is a stop token or lies past a limit, so equality is all that a row needs.
  is_row_real_ = drawn_.size() <= pass_.drafted && drawn_.back() == pass_tokens_[drawn_.size()];
}

void Continuation::end_pass(PhaseStats stats, bool is_alone) {
  const auto taken = std::span(history_).subspan(length(), pass_.rows - pass_.drafted);
  context_.tokens.insert(context_.tokens.end(), taken.begin(), taken.end());
  stats.rows = pass_.rows;
  stats.drafted = pass_.drafted;
  stats.accepted = pass_.drafted > 0 ? drawn_.size() - 1 : 0;
  *phase_ = *phase_ + stats;
  if (is_alone && pass_.is_prefill()) engine_.speculator().cost().observe_prompt(stats.rows, stats.reads);
  if (is_alone && !pass_.is_prefill()) to_price_ = stats;
  observer_.on_pass_end(pass_, stats);
  if (pass_.is_prefill() && prompt_rows_left() == 0) end_phase();
}

void Continuation::deliver() {
  if (prompt_rows_left() > 0) return;
  if (request_.max_new_tokens == 0) result_.finish_reason = FinishReason::kLength;
  size_t delivered = 0;
  for (; delivered < drawn_.size() && !is_finished(); ++delivered) {
    const TokenId token = drawn_[delivered];
    result_.ids.push_back(token);
    history_.push_back(token);
    engine_.speculator().score(token, guesses_);
    if (!is_stop(token)) observer_.on_token(token);
    if (!has_room_after(result_.ids.size())) result_.finish_reason = FinishReason::kLength;
    if (is_stop(token) || !observer_.wants_more()) result_.finish_reason = FinishReason::kStop;
  }
  phase_->accepted -= drawn_.size() - delivered;
  drawn_.clear();

  const Stopwatch replay_time;
  if (std::exchange(pass_.drafted, 0) > 0) {
    context_.sequence.keep_provisional(delivered - 1);
    const auto kept = std::span(pass_tokens_).subspan(1, delivered - 1);
    context_.tokens.insert(context_.tokens.end(), kept.begin(), kept.end());
  }
  if (const auto pass = std::exchange(to_price_, std::nullopt))
    engine_.speculator().cost().observe(pass->rows, pass->seconds + replay_time.seconds(), pass->reads);
}

// A phase is longer than its passes: it also reuses states, drafts and reports.
void Continuation::end_phase() {
  const ReadCounters now = engine_.read_counters();
  phase_->reads = now - std::exchange(reads_before_phase_, now);
  phase_->seconds = std::exchange(phase_time_, {}).seconds();
  phase_ = &result_.stats.decode;
}

Generation Continuation::end() {
  end_phase();
  return std::move(result_);
}

}  // namespace millrace
