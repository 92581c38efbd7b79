#include "engine/scheduler.h"

#include <algorithm>
#include <new>

namespace millrace {
namespace {

// After a pass that a prompt has slowed, the replies that decode have passes to themselves for this part of its time.
constexpr double kDecodingFraction = 0.25;
// A prompt waits for another to save this many tokens that they share. Fewer cost less than a further pass.
constexpr size_t kTokensWorthWaitingFor = 1024;

// Returns the sequence to its longest known state that the prompt goes on from.
void rewind_for(const GenerationRequest& request, Conversation& conversation) {
  // Logits are not kept, so a position whose logits are wanted is always computed.
  const PromptView reusable = request.view().first(request.logits_for_prompt ? 0 : request.prompt.size() - 1);
  Context& context = conversation.context;
  const size_t shared = common_length(context.view(), reusable);
  if (context.sequence.intact() && shared == context.tokens.size()) return;
  if (conversation.at_prompt_end.length > shared) conversation.at_prompt_end = {};
  context.tokens.resize(conversation.at_prompt_end.length);
  context.sequence.restore(conversation.at_prompt_end);
}

// Cuts a prompt into passes of equal size. Each pass reads nearly every expert, so a short last pass would take as long
// as a full one.
size_t equal_pass_rows(size_t rows_left, size_t most_rows) {
  return divide_up(rows_left, divide_up(rows_left, most_rows));
}

}  // namespace

struct Scheduler::Running {
  Running(Engine& engine, std::shared_ptr<Reply> its_reply, std::shared_ptr<const GenerationRequest> its_request)
      : reply(std::move(its_reply)),
        request(std::move(its_request)),
        conversation(reply->conversation()),
        context(conversation != nullptr
                    ? conversation->context
                    : own_context.emplace(Context{engine.model().new_sequence(StatePlace::kNowhere)})),
        continuation(engine, context, *request, reply->observer()),
        needs_snapshot(conversation != nullptr && request->expect_follow_up) {}

  void fail(const ReplyFailure& its_failure) {
    if (!failure) reply->on_failure(failure.emplace(its_failure));
  }

  bool is_over() const { return continuation.is_finished() || is_stopped || failure || reply->is_cancelled(); }
  std::span<const PromptImage> coming_images() const {
    const size_t length = expected_rows ? request->given_tokens() - *expected_rows : 0;
    return request->view().images_within(std::max(length, context.tokens.size()), request->prompt.size());
  }
  bool leaves() const { return is_over() || is_set_aside; }

  std::shared_ptr<Reply> reply;
  std::shared_ptr<const GenerationRequest> request;
  Conversation* conversation;
  std::optional<Context> own_context;
  Context& context;
  Continuation continuation;
  bool needs_snapshot;
  std::optional<ReplyFailure> failure;
  size_t pass_rows = 0;                 // The most that it may have in the next pass.
  Urgency urgency = reply->urgency();   // As of the step's beginning.
  std::optional<size_t> expected_rows;  // Of its prompt, until it has started.
  bool is_stopped = false;
  bool is_set_aside = false;
  bool is_suspect = false;  // It was in a pass that failed, and runs alone until it has a further token.
};

Scheduler::Scheduler(Engine& engine, SchedulerSettings settings) : engine_(engine), settings_(std::move(settings)) {}

Scheduler::~Scheduler() = default;

bool Scheduler::step() {
  retire();
  for (Running& running : running_) running.urgency = running.reply->urgency();
  admit();
  give_back_the_trunk();
  // Only now, so that memory is divided anew once for all of them.
  for (Running& running : running_) {
    if (running.expected_rows) start(running);
  }
  retire();
  const size_t most_rows = rows_that_fit();
  if (!running_.empty()) pass(choose_members(most_rows));
  retire();
  return !running_.empty() || !waiting_.empty();
}

size_t Scheduler::positions_for(std::span<const PromptImage> images) const {
  return engine_.plan().positions_for(engine_.memory_for(images));
}

size_t Scheduler::positions(Urgency least) const {
  size_t total = 0;
  for (const Running& running : running_) {
    if (running.urgency >= least)
      total += round_up(running.continuation.positions(), kPagePositions) + positions_for(running.coming_images());
  }
  return total;
}

size_t Scheduler::count_running(Urgency least) const {
  return static_cast<size_t>(
      std::ranges::count_if(running_, [least](const Running& running) { return running.urgency >= least; }));
}

// A conversation's state stays where its snapshot is.
Residents Scheduler::residents() {
  Residents all{positions(), running_.size()};
  for (const Running& running : running_)
    all.image_host_bytes = std::max(all.image_host_bytes, engine_.memory_for(running.coming_images()).host_bytes);
  for (const Urgency urgency : {Urgency::kAwaited, Urgency::kUnattended, Urgency::kBatch}) {
    for (Running& running : running_) {
      if (running.urgency == urgency && running.own_context) all.movable.push_back(&running.context.sequence);
    }
  }
  return all;
}

// Whether a running sequence is about to save what this prompt would otherwise compute as well.
bool Scheduler::must_wait(const GenerationRequest& request, Urgency urgency) const {
  const SavedPrefixes* saved = engine_.saved_prefixes();
  if (saved == nullptr || request.logits_for_prompt) return false;
  const size_t messages_end = request.prefix_marks.empty() ? request.prompt.size() : request.prefix_marks.back();
  return std::any_of(running_.begin(), running_.end(), [&](const Running& running) {
    const std::vector<TokenId>& other = running.request->prompt;
    if (running.urgency < urgency || running.context.tokens.size() >= other.size()) return false;
    const size_t shared = common_length(running.request->view(), request.view());
    size_t coming = shared == other.size() && !running.request->saves_only_marks ? shared : 0;
    for (const size_t mark : running.continuation.marks()) coming = std::max(coming, mark <= shared ? mark : 0);
    if (coming <= running.context.tokens.size()) return false;
    const size_t held = saved->longest(request.view());
    return coming > held &&
           (urgency == Urgency::kBatch || coming >= messages_end || coming - held >= kTokensWorthWaitingFor);
  });
}

size_t Scheduler::rows_to_compute(const GenerationRequest& request) const {
  const SavedPrefixes* saved = engine_.saved_prefixes();
  if (saved == nullptr) return request.given_tokens();
  std::vector<TokenId> tokens = request.prompt;
  tokens.insert(tokens.end(), request.written.begin(), request.written.end());
  return tokens.size() - saved->longest({tokens, request.images});
}

// For a further context of `tokens`, of which passes must compute `rows`. A reply that can wait leaves each context a
// page to grow by, or it would soon be set aside again.
bool Scheduler::has_room_for(size_t tokens, size_t rows, Urgency urgency) const {
  if (running_.empty()) return true;
  const size_t sequences = running_.size() + 1;
  const size_t all_positions = positions() + tokens + (urgency < Urgency::kAwaited ? sequences * kPagePositions : 0);
  if (sequences > engine_.batch_sequences() || !engine_.plan().fits(all_positions, sequences, sequences)) return false;
  if (urgency > Urgency::kBatch) return count_running(Urgency::kUnattended) < engine_.sequences();
  return sequences <= engine_.sequences() || widens_batch(tokens, rows);
}

// Whether a further sequence is worth the memory that it takes from the caches and the trunk.
bool Scheduler::widens_batch(size_t tokens, size_t rows) const {
  const size_t sequences = running_.size() + 1;
  const size_t all_positions = positions() + tokens;
  size_t prompt_rows = 0;
  for (const Running& running : running_)
    prompt_rows += running.expected_rows.value_or(running.continuation.rows_to_catch_up());
  // It would only wait for the others' prompts, and narrow their passes.
  if (prompt_rows >=
      std::min({engine_.rows_per_pass(all_positions, sequences), settings_.most_prompt_rows, kRowsWorthTheTrunk}))
    return false;
  const BatchDemand demand{running_.size() + waiting_.size(), all_positions / sequences, prompt_rows + rows};
  return sequences <= choose_batch_sequences(engine_.config(), engine_.plan(), demand);
}

bool Scheduler::make_room_for(size_t tokens, size_t rows, Urgency urgency) {
  while (!has_room_for(tokens, rows, urgency)) {
    // A batch's replies do not count against the places of the others.
    const bool lacks_place = count_running(Urgency::kUnattended) >= engine_.sequences();
    if (!set_aside_one_below(urgency, lacks_place ? Urgency::kUnattended : Urgency::kBatch)) return false;
  }
  return true;
}

// The latest of the least urgent, since it has least to lose.
bool Scheduler::set_aside_one_below(Urgency urgency, Urgency least) {
  Running* chosen = nullptr;
  for (Running& running : running_) {
    if (running.urgency < least || running.urgency >= urgency) continue;
    if (chosen == nullptr || running.urgency <= chosen->urgency) chosen = &running;
  }
  if (chosen == nullptr) return false;
  chosen->is_set_aside = true;
  retire();
  return true;
}

// A batch that gets no rows must not make the replies that do get them stream more of the trunk.
void Scheduler::give_back_the_trunk() {
  const size_t urgent = count_running(Urgency::kUnattended);
  if (urgent == 0 || urgent == running_.size()) return;
  const MemoryPlan& plan = engine_.plan();
  const TrunkLayout alone = plan.division_for(positions(Urgency::kUnattended), urgent, urgent).trunk;
  const auto streams_more = [&] {
    const TrunkLayout trunk = plan.division_for(positions(), urgent, running_.size()).trunk;
    return trunk.disk_bytes > alone.disk_bytes || trunk.streamed_bytes() > alone.streamed_bytes();
  };
  while (streams_more() && set_aside_one_below(Urgency::kUnattended)) continue;
}

std::optional<Urgency> Scheduler::urgency() const {
  std::optional<Urgency> most;
  for (const Running& running : running_) most = std::max(most, std::optional(running.urgency));
  for (const std::shared_ptr<Reply>& reply : waiting_) most = std::max(most, std::optional(reply->urgency()));
  return most;
}

void Scheduler::admit() {
  waiting_.remove_if([](const std::shared_ptr<Reply>& reply) { return reply->is_cancelled(); });
  const Urgency urgency = this->urgency().value_or(Urgency::kBatch);
  const auto can_make_room = [&] {
    return std::ranges::any_of(running_, [&](const Running& running) { return running.urgency < urgency; });
  };

  for (auto next = waiting_.begin(); next != waiting_.end() && (has_room_for(1, 0, urgency) || can_make_room());) {
    const std::shared_ptr<Reply> reply = *next;
    std::shared_ptr<const GenerationRequest> request = reply->urgency() < urgency ? nullptr : reply->request();
    if (!request || must_wait(*request, urgency)) {
      ++next;
      continue;
    }
    const size_t rows = rows_to_compute(*request);
    const size_t tokens = request->given_tokens();
    if (!make_room_for(tokens + positions_for(request->view().images_within(tokens - rows, tokens)), rows, urgency))
      return;
    next = waiting_.erase(next);
    try {
      running_.emplace_back(engine_, reply, std::move(request)).expected_rows = rows;
    } catch (const Error& error) {
      reply->on_failure({ReplyFailure::Cause::kError, error.what()});
    }
  }
}

void Scheduler::start(Running& running) {
  guard(running, [&] {
    if (running.conversation != nullptr) rewind_for(*running.request, *running.conversation);
    engine_.rows_per_pass(running.continuation.positions());  // Refuses a prompt that memory cannot hold.
    engine_.plan().check_room_for(engine_.memory_for(running.coming_images()), running.continuation.positions());
    running.continuation.start(residents());
  });
  running.expected_rows.reset();
  const size_t prompt_tokens = running.request->prompt.size();
  running.reply->on_start(prompt_tokens, std::min(running.context.tokens.size(), prompt_tokens));
  deliver(running);
}

// If the contexts have outgrown memory together, one that can wait does so, or else the longest gives way. One that is
// alone would do no better the next time, so it ends with what it has.
size_t Scheduler::rows_that_fit() {
  while (!running_.empty() && !engine_.plan().fits(positions(), running_.size(), running_.size())) {
    const auto longest = std::max_element(running_.begin(), running_.end(), [](const auto& left, const auto& right) {
      return left.continuation.positions() < right.continuation.positions();
    });
    if (running_.size() > 1 && set_aside_one_below(Urgency::kAwaited)) continue;
    if (running_.size() == 1) {
      longest->continuation.cut_short();
    } else {
      longest->fail({ReplyFailure::Cause::kOutgrewMemory,
                     "the running contexts have outgrown memory; try again, or lower --parallel"});
    }
    retire();
  }
  return running_.empty() ? 0 : std::max(engine_.rows_per_pass(positions(), running_.size()), running_.size());
}

// All that decode, and then the prompts with the fewest rows left, for as long as the pass has room.
std::vector<Scheduler::Running*> Scheduler::choose_members(size_t most_rows) {
  std::vector<Running*> members;
  std::vector<Running*> prompts;
  const Urgency urgency = std::ranges::max_element(running_, {}, &Running::urgency)->urgency;
  for (Running& running : running_) {
    if (running.urgency < urgency) continue;
    running.pass_rows = std::min(most_rows, settings_.most_prompt_rows);
    if (running.is_suspect) return {&running};
    (running.continuation.rows_to_catch_up() > 0 ? prompts : members).push_back(&running);
  }
  if (members.empty() || prompts.empty() || urgency < Urgency::kAwaited) owed_seconds_ = 0;
  if (owed_seconds_ > 0) return members;

  size_t rows_left = std::min(most_rows - members.size(), members.empty() ? settings_.most_prompt_rows
                                                                          : settings_.most_prompt_rows_beside_decoding);
  std::stable_sort(prompts.begin(), prompts.end(), [](const Running* left, const Running* right) {
    return left->continuation.rows_to_catch_up() < right->continuation.rows_to_catch_up();
  });
  const bool is_alone = members.size() + prompts.size() == 1;
  for (Running* running : prompts) {
    if (rows_left == 0) break;
    const size_t wanted_rows = running->continuation.rows_to_catch_up();
    running->pass_rows = is_alone ? equal_pass_rows(wanted_rows, rows_left) : std::min(wanted_rows, rows_left);
    rows_left -= running->pass_rows;
    members.push_back(running);
  }
  return members;
}

void Scheduler::pass(const std::vector<Running*>& members) {
  std::vector<PassMember> pass_members;
  size_t prompts = 0;
  PassProgress progress;
  for (Running* running : members) {
    pass_members.push_back({&running->continuation, running->pass_rows});
    const size_t rows_left = running->continuation.rows_to_catch_up();
    if (rows_left == 0) continue;
    ++prompts;
    const size_t rows = std::min(running->pass_rows, rows_left);
    progress.prompt_rows += rows;
    progress.later_prompt_rows += rows_left - rows;
  }
  const Stopwatch time;
  try {
    const PhaseStats stats = run_shared_pass(engine_, pass_members, residents(), [&] {
      ++progress.layers_done;
      progress.seconds = time.seconds();
      if (settings_.after_layer) settings_.after_layer(progress);
    });
    if (settings_.after_pass) settings_.after_pass(stats);
    for (Running* running : members) deliver(*running);
  } catch (const Error& error) {
    if (passes_on(error)) throw;
    if (settings_.log) settings_.log(fmt::format("a pass failed: {}", error.what()));
    if (members.size() == 1) return members.front()->fail({ReplyFailure::Cause::kError, error.what()});
    // Each member runs again alone, which shows the one that caused the failure.
    for (Running* running : members) {
      running->is_suspect = true;
      guard(*running, [&] { running->continuation.recover(); });
      deliver(*running);
    }
  }
  if (prompts < members.size()) owed_seconds_ += (prompts > 0 ? kDecodingFraction : -1) * time.seconds();
}

bool Scheduler::passes_on(const Error& error) const {
  return settings_.passes_on_read_errors && dynamic_cast<const ReadError*>(&error) != nullptr;
}

// If the work throws an Error, only this reply fails.
void Scheduler::guard(Running& running, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (passes_on(error)) throw;
    if (settings_.log) settings_.log(fmt::format("a request failed: {}", error.what()));
    running.fail({ReplyFailure::Cause::kError, error.what()});
  }
}

void Scheduler::deliver(Running& running) {
  if (running.failure || (running.reply->is_cancelled() && !running.context.sequence.intact())) return;
  const size_t tokens_before = running.continuation.generated_tokens();
  guard(running, [&] {
    if (running.needs_snapshot && running.continuation.rows_to_catch_up() == 0) {
      running.needs_snapshot = false;
      running.conversation->at_prompt_end = {};  // Never hold two.
      running.conversation->at_prompt_end = running.context.sequence.snapshot();
    }
    running.continuation.deliver();
  });
  const size_t new_tokens = running.continuation.generated_tokens() - tokens_before;
  if (new_tokens > 0) running.is_suspect = false;
  running.reply->on_tokens_delivered(new_tokens);
}

void Scheduler::retire() {
  running_.remove_if([this](Running& running) {
    if (!running.leaves()) return false;
    // A reply that was only stopped for lack of memory is saved, so that a retry goes on from there.
    const auto is_broken = [&] { return running.failure && running.failure->cause == ReplyFailure::Cause::kError; };
    std::optional<Generation> generation;
    if (!is_broken()) guard(running, [&] { generation = running.continuation.end(); });
    if (generation && !running.is_over()) {
      running.reply->on_set_aside(*generation);
      waiting_.push_front(running.reply);
      return true;
    }
    guard(running,
          [&] { running.reply->on_end(generation ? std::move(*generation) : running.continuation.abandon()); });
    return true;
  });
}

void Scheduler::end_all() {
  waiting_.clear();
  for (Running& running : running_) running.is_stopped = true;
  retire();
}

std::list<std::shared_ptr<Reply>> Scheduler::take_all() {
  for (Running& running : running_) running.is_set_aside = true;
  retire();
  return std::exchange(waiting_, {});
}

void Scheduler::fail_all(const std::string& message) {
  for (Running& running : running_) running.fail({ReplyFailure::Cause::kError, message});
  end_all();
}

void check_prompt(const ModelConfig& config, std::span<const TokenId> prompt) {
  if (prompt.empty()) fail("the prompt is empty; give at least one token");
  check_tokens(config, prompt, 0);
}

Generation Generator::generate(const GenerationRequest& request, GenerationObserver& observer) {
  check_prompt(engine_.config(), request.prompt);
  const auto reply = std::make_shared<LocalReply>(request, observer, &conversation_);
  Scheduler scheduler(engine_);
  scheduler.submit(reply);
  try {
    while (scheduler.step()) continue;
  } catch (const Cancelled&) {
    scheduler.end_all();
  } catch (const std::bad_alloc&) {
    if (scheduler.running_count() == 0) throw;
    scheduler.fail_all("out of memory; close other programs, or lower --memory");
  }
  reply->throw_if_failed();
  engine_.save_usage();
  return reply->generation();
}

}  // namespace millrace
