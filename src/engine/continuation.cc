#include "engine/continuation.h"

#include <algorithm>
#include <utility>

#include "engine/guided_drafts.h"

namespace millrace {
namespace {

// A prefix mark that is this close after a reused state is not worth a saved state of its own.
constexpr size_t kLeastMarkRows = 4;
// A pass that is cut off spoils the state, and a server that is told to stop cuts off a slow one. So a prompt is saved
// after each pass that takes this long.
constexpr double kPassWorthSavingSeconds = 2;

// In a pass that has `rows` without them. Each reply's drafts may begin a further page of its context.
size_t room_for_drafts(const Engine& engine, size_t rows, size_t replies, const Residents& residents) {
  const size_t most_tokens = engine.draft_plan().most_tokens;
  if ((rows == 1 && residents.sequences <= engine.sequences()) || most_tokens == 0) return most_tokens;
  const size_t positions = residents.positions + replies * kPagePositions;
  if (!engine.plan().fits(positions, rows, residents.sequences)) return 0;
  return std::min(most_tokens, std::max(engine.rows_per_pass(positions, residents.sequences), rows) - rows);
}

}  // namespace

// Shows each continuation its own rows.
class Continuation::SharedPass final : public PassObserver {
 public:
  SharedPass(std::span<const PassMember> members, const std::function<void()>& after_layer)
      : members_(members), after_layer_(after_layer) {}

  void on_layer(const LayerReport& report) override {
    const size_t routes_per_row = report.routes.size() / report.running_sum.count;
    size_t first_row = 0;
    for (const PassMember& member : members_) {
      const PassInfo& pass = member.continuation->pass_;
      LayerReport own = report;
      own.running_sum = report.running_sum.rows(first_row, pass.rows);
      own.routes = report.routes.subspan(first_row * routes_per_row, pass.rows * routes_per_row);
      member.continuation->observer_.on_layer(pass, own);
      first_row += pass.rows;
    }
    if (after_layer_) after_layer_();
  }

  void on_logits(size_t part, size_t position, std::span<const float> logits) override {
    members_[part].continuation->take_logits(position, logits);
  }

 private:
  std::span<const PassMember> members_;
  const std::function<void()>& after_layer_;
};

PhaseStats run_shared_pass(Engine& engine, std::span<const PassMember> members, const Residents& residents,
                           const std::function<void()>& after_layer) {
  if (SavedPrefixes* saved = engine.saved_prefixes()) saved->release_captures();
  // After a failure to make room. Drafters need the head before the pass does.
  if (!engine.executor().has_trunk()) engine.make_room_for(residents);
  std::vector<SequenceRows> parts(members.size());
  Company company;
  size_t replies = 0;
  for (size_t index = 0; index < members.size(); ++index) {
    Continuation& member = *members[index].continuation;
    member.begin_pass(members.size() == 1);
    if (member.is_catching_up_) parts[index] = member.begin_catching_up(members[index].most_rows);
    const size_t rows = std::max<size_t>(parts[index].tokens.size(), 1);
    company.rows += rows;
    company.independent_rows += engine.speculator().cost().independent_rows(rows);
    replies += member.is_catching_up_ ? 0 : 1;
  }
  size_t drafts_left = room_for_drafts(engine, company.rows, replies, residents);
  // Each reply sees all rows but its own first one.
  company = {company.rows - 1, company.independent_rows - 1, static_cast<double>(replies) - 1};
  for (size_t index = 0, replies_left = replies; index < members.size(); ++index) {
    if (members[index].continuation->is_catching_up_) continue;
    const size_t most_drafts = std::min<size_t>(members[index].most_rows - 1, divide_up(drafts_left, replies_left--));
    parts[index] = members[index].continuation->begin_decoding(most_drafts, company);
    drafts_left -= parts[index].provisional_rows;
  }

  for (size_t index = 0; index < members.size(); ++index) {
    Continuation& member = *members[index].continuation;
    const PassInfo& pass = member.pass_;
    if (member.history().images_within(pass.first_position, pass.first_position + pass.rows).empty()) continue;
    engine.make_room_for(residents, company.rows + 1);
    parts[index].given = member.image_rows_.rows_for(engine.images(), member.history(), pass.first_position, pass.rows);
  }

  Continuation::SharedPass observer(members, after_layer);
  const PhaseStats of_pass = engine.timed_pass(parts, observer, residents);
  if (replies == members.size() && replies > 1)
    engine.speculator().cost().observe(of_pass.rows, of_pass.seconds, of_pass.reads, replies);
  PhaseStats stats = of_pass;
  for (const PassMember& member : members) {
    const PhaseStats own = member.continuation->end_pass(of_pass);
    stats.drafted += own.drafted;
    stats.accepted += own.accepted;
  }
  return stats;
}

Continuation::Continuation(Engine& engine, Context& context, const GenerationRequest& request,
                           GenerationObserver& observer)
    : engine_(engine),
      context_(context),
      request_(request),
      observer_(observer),
      history_(request.prompt),
      turn_{.marks = request.prefix_marks},
      reads_before_phase_(engine.read_counters()) {
  result_.ids = request.written;
  history_.insert(history_.end(), request.written.begin(), request.written.end());
}

void Continuation::start(const Residents& residents) {
  context_.images = request_.images;
  if (!result_.ids.empty()) note_ending();
  if (is_finished()) return;
  if (engine_.saved_prefixes() != nullptr) engine_.make_room_for(residents);
  reuse_saved_prefix();
  result_.stats.reused_tokens = std::min(length(), request_.prompt.size());
  if (SavedPrefixes* saved = engine_.saved_prefixes(); saved != nullptr && !request_.saves_only_marks) {
    turn_ = saved->plan_turn(request_.view(), request_.shape, request_.prefix_marks, result_.stats.reused_tokens);
    if (!request_.logits_for_prompt) result_.stats.missed_prefix = turn_.missed_prefix;
  }
  if (rows_to_catch_up() == 0) end_phase();
}

void Continuation::recover() {
  pass_ = {};
  drawn_.clear();
  captures_.clear();
  prompt_logits_.clear();
  image_rows_.free_all();
  context_.tokens.clear();
  context_.sequence.restore({});
  reuse_saved_prefix();
}

void Continuation::reuse_saved_prefix() {
  SavedPrefixes* saved = engine_.saved_prefixes();
  if (saved == nullptr || ((request_.logits_for_prompt || request_.computes_whole_prompt) && result_.ids.empty()))
    return;
  // After a failure that came before it had its memory.
  if (context_.sequence.state_place() == StatePlace::kNowhere) return;
  std::vector<float> logits;
  saved->restore(history(), context_.sequence, engine_.config().vocab_size, logits);
  saved_length_ = context_.sequence.length();
  context_.tokens.assign(history_.begin(), history_.begin() + static_cast<ptrdiff_t>(saved_length_));
  is_row_real_ = true;
  if (length() == history_.size()) take_logits(length() - 1, logits);
}

size_t Continuation::rows_to_catch_up() const {
  const size_t rows = history_.size() - length();
  return rows == 1 && !result_.ids.empty() ? 0 : rows;
}

bool Continuation::is_stop(TokenId token) const {
  const auto holds = [token](const std::vector<TokenId>& tokens) {
    return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
  };
  return !request_.ignores_stop_tokens && (holds(request_.stop_tokens) || holds(engine_.config().stop_tokens));
}

bool Continuation::has_room_after(size_t generated_tokens) const {
  return generated_tokens < request_.max_new_tokens &&
         request_.prompt.size() + generated_tokens <= engine_.config().max_positions;
}

std::vector<TokenId> Continuation::choose_drafts(size_t most_tokens, Company& company) {
  // The last row's logits give a token too.
  most_tokens = std::min({most_tokens, request_.max_new_tokens - result_.ids.size() - 1,
                          engine_.config().max_positions - history_.size()});
  DraftQuery query{history_, &context_.sequence, most_tokens, request_.is_raw_text,
                   [this](std::span<const float> logits, size_t position) {
                     return sample_token(logits, request_.sampling, position);
                   }};
  if (request_.guide && most_tokens > 0) guide_drafts(query, request_.guide->after(result_.ids));
  return engine_.speculator().choose(
      query, request_.draft_width, [this](TokenId token) { return is_stop(token); }, guesses_, company);
}

SequenceRows Continuation::begin_catching_up(size_t most_rows) {
  pass_.rows = rows_within_image_memory(history(), length(), std::min(most_rows, rows_to_catch_up()));
  const size_t end = length() + pass_.rows;
  SavedPrefixes* saved = engine_.saved_prefixes();
  // Where memory is short, the last marks are worth most.
  for (auto mark = marks().rbegin(); saved != nullptr && mark != marks().rend(); ++mark) {
    if (*mark >= end || *mark <= length() || *mark < saved_length_ + kLeastMarkRows) continue;
    if (auto capture = saved->new_capture(context_.sequence, *mark))
      captures_.insert(captures_.begin(), std::move(*capture));
  }
  observer_.on_pass(pass_);
  const size_t last_rows = end == history_.size() ? 1 : 0;
  return {&context_.sequence, std::span(history_).subspan(length(), pass_.rows),
          request_.logits_for_prompt && result_.ids.empty() ? pass_.rows : last_rows, 0, captures_};
}

void Continuation::begin_pass(bool is_alone) {
  is_catching_up_ = rows_to_catch_up() > 0;
  pass_ = {length(), 0, is_catching_up_ ? request_.given_tokens() : request_.prompt.size()};
  is_row_real_ = true;
  is_alone_ = is_alone;
  // The memory plan has room for one pass's drafts, whoever makes them.
  if (!is_alone) context_.sequence.free_provisional_memory();
}

SequenceRows Continuation::begin_decoding(size_t most_drafts, Company& company) {
  pass_tokens_ = choose_drafts(most_drafts, company);
  pass_.drafted = pass_tokens_.size();
  pass_.rows = 1 + pass_.drafted;
  pass_tokens_.insert(pass_tokens_.begin(), history_.back());
  observer_.on_pass(pass_);
  return {&context_.sequence, pass_tokens_, pass_.rows, pass_.drafted};
}

TokenId Continuation::draw(std::span<const float> logits, size_t position) const {
  if (request_.script) return request_.script(position);
  if (!request_.forced_token && !request_.guide && request_.adjustments.is_none())
    return sample_token(logits, request_.sampling, position);
  std::vector<TokenId> reply = result_.ids;
  reply.insert(reply.end(), drawn_.begin(), drawn_.end());
  if (const auto forced = request_.forced_token ? request_.forced_token(reply) : std::nullopt) return *forced;
  std::vector<float> adjusted = request_.adjustments.apply(logits, reply);
  if (request_.guide) request_.guide->after(reply).restrict(adjusted);
  return sample_token(adjusted, request_.sampling, position);
}

void Continuation::take_logits(size_t position, std::span<const float> logits) {
  if (!is_row_real_) return;
  observer_.on_logits(logits);
  if (position + 1 < history_.size()) return observer_.on_prediction(position + 1, history_[position + 1], logits);
  if (position + 1 == request_.prompt.size() && engine_.saved_prefixes() != nullptr)
    prompt_logits_.assign(logits.begin(), logits.end());
  if (request_.max_new_tokens == 0) return;
  drawn_.push_back(draw(logits, position + 1));
  observer_.on_prediction(position + 1, drawn_.back(), logits);
  // Drafts never include a stop token or pass a limit, so a row is real as soon as its draft equals the token drawn.
  is_row_real_ = drawn_.size() <= pass_.drafted && drawn_.back() == pass_tokens_[drawn_.size()];
}

PhaseStats Continuation::end_pass(PhaseStats stats) {
  const auto taken = std::span(history_).subspan(length(), pass_.rows - pass_.drafted);
  context_.tokens.insert(context_.tokens.end(), taken.begin(), taken.end());
  image_rows_.free_before(length());
  stats.rows = pass_.rows;
  stats.drafted = pass_.drafted;
  stats.accepted = pass_.drafted > 0 ? drawn_.size() - 1 : 0;
  *phase_ = *phase_ + stats;
  if (is_alone_ && is_catching_up_) engine_.speculator().cost().observe_prompt(stats.rows, stats.reads);
  if (is_alone_ && !is_catching_up_) to_price_ = stats;
  observer_.on_pass_end(pass_, stats);
  if (is_catching_up_) save_prompt_states(stats.seconds);
  if (phase_ == &result_.stats.prefill && rows_to_catch_up() == 0) end_phase();
  return stats;
}

Keeping Continuation::keeping_at(size_t length) {
  saved_lengths_.push_back(length);
  // Unfinished work is wanted again, also after a restart.
  const bool is_cut_off = length > request_.prompt.size() && !is_finished();
  return turn_.worth_of(length) == TurnPlan::Worth::kMemory && !is_cut_off ? Keeping{false} : request_.keeping;
}

void Continuation::save_prompt_states(double pass_seconds) {
  SavedPrefixes* saved = engine_.saved_prefixes();
  if (saved == nullptr) return;
  for (StateCapture& capture : std::exchange(captures_, {})) {
    const Keeping keeping = keeping_at(capture.length);
    saved->save(context_.view(), context_.sequence, std::move(capture), keeping);
  }
  const bool is_prompt_wanted = length() == request_.prompt.size() && !request_.saves_only_marks;
  const bool is_milestone = rows_to_catch_up() > 0 && pass_seconds >= kPassWorthSavingSeconds;
  if (!is_prompt_wanted && !is_milestone && std::ranges::count(marks(), length()) == 0) return;
  saved->save(context_.view(), context_.sequence, std::exchange(prompt_logits_, {}), keeping_at(length()));
  saved_length_ = length();
}

size_t Continuation::report_drawn() {
  const std::vector<TokenId> drawn = std::exchange(drawn_, {});  // None is repeated if the observer throws.
  size_t delivered = 0;
  for (; delivered < drawn.size() && !is_finished(); ++delivered) {
    const TokenId token = drawn[delivered];
    result_.ids.push_back(token);
    history_.push_back(token);
    engine_.speculator().score(token, guesses_);
    if (!is_stop(token)) observer_.on_token(token);
    note_ending();
  }
  return delivered;
}

void Continuation::note_ending() {
  if (!has_room_after(result_.ids.size())) result_.finish_reason = FinishReason::kLength;
  if (is_stop(result_.ids.back()) || !observer_.wants_more()) result_.finish_reason = FinishReason::kStop;
}

void Continuation::deliver() {
  if (length() < history_.size()) return;
  if (request_.max_new_tokens == 0) result_.finish_reason = FinishReason::kLength;
  const size_t drawn = drawn_.size();
  const size_t delivered = report_drawn();
  phase_->accepted -= drawn - delivered;

  const Stopwatch replay_time;
  if (std::exchange(pass_.drafted, 0) > 0) {
    context_.sequence.keep_provisional(delivered - 1);
    if (!is_alone_) context_.sequence.free_provisional_memory();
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
  report_drawn();  // By a pass that was interrupted after it had reported their logits.
  end_phase();
  SavedPrefixes* saved = engine_.saved_prefixes();
  const bool is_wanted = length() > saved_length_ && !(request_.saves_only_marks && is_finished());
  if (saved != nullptr && is_wanted && context_.sequence.intact() && !engine_.cancellation().requested())
    saved->save(context_.view(), context_.sequence, std::span<const float>(), keeping_at(length()));
  if (saved != nullptr && turn_.prompt_tokens > 0) saved->end_turn(history(), turn_, saved_lengths_);
  return std::move(result_);
}

Generation Continuation::abandon() {
  try {
    report_drawn();
  } catch (const Error&) {
    // The observer itself may be what failed. The first failure is the one to report, so this one is dropped.
  }
  end_phase();
  result_.finish_reason = FinishReason::kError;
  return std::move(result_);
}

}  // namespace millrace
