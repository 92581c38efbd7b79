// The only loop that runs passes, for run, chat, serve and benchmark alike.
//
// A pass reads the same weights for one row as for many, so the scheduler batches continuously: every running reply has
// a row in each pass, and new prompts join between passes. It knows no HTTP and no terminal. A caller describes each
// reply that it wants with a Reply, and hears of its tokens and its end through the same object.
#pragma once

#include <list>
#include <memory>

#include "base/error.h"
#include "engine/continuation.h"

namespace millrace {

// A sequence that outlives its replies, so that the next prompt computes only what it adds. It needs no saved prefixes.
struct Conversation {
  Context context;
  Sequence::Snapshot at_prompt_end;  // The next prompt may leave out the last reply's reasoning.
};

struct ReplyFailure {
  enum class Cause : uint8_t { kError, kOutgrewMemory };

  Cause cause = Cause::kError;
  std::string message;  // As an Error's.
};

// Only the most urgent replies get rows, since every row slows the pass for all. The others keep their sequences until
// that room is needed. A batch's replies may be more than Engine::sequences(), at the cost of the caches and the trunk.
enum class Urgency : uint8_t { kBatch, kUnattended, kAwaited };

// One generation as its caller sees it. All of it is called on the scheduler's thread.
class Reply {
 public:
  virtual ~Reply() = default;

  // Asked for when its turn is near, so that a long queue holds no copies of prompts.
  virtual std::shared_ptr<const GenerationRequest> request() = 0;
  // Asked for whenever it starts.
  virtual GenerationObserver& observer() = 0;
  // Null for a new sequence.
  virtual Conversation* conversation() { return nullptr; }
  // A cancelled reply ends after the pass under way, and its sequence is saved.
  virtual bool is_cancelled() const { return false; }
  // It may change at any time.
  virtual Urgency urgency() const { return Urgency::kAwaited; }

  virtual void on_start(size_t /*prompt_tokens*/, size_t /*reused_tokens*/) {}
  // After the observer has seen them. They include a stop token, which it does not see.
  virtual void on_tokens_delivered(size_t /*count*/) {}
  // A reply that is not awaited has made room for others, and waits again. Its next request() must have these tokens
  // as written.
  virtual void on_set_aside(const Generation& /*so_far*/) {}
  // Comes before on_end().
  virtual void on_failure(const ReplyFailure& failure) = 0;
  // Once for each reply that is running when it ends, however it ends.
  virtual void on_end(Generation generation) = 0;
};

struct PassProgress {
  size_t prompt_rows = 0;        // None in a pass that only decodes.
  size_t later_prompt_rows = 0;  // Of the same prompts, for the passes that follow.
  size_t layers_done = 0;
  double seconds = 0;
};

struct SchedulerSettings {
  static constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();

  // A pass is cut short only by the engine's cancellation, so these bound how long a client that has left holds its
  // place, and how long a stream waits for its next token. Narrower passes read all the experts more often.
  size_t most_prompt_rows = kNoLimit;
  size_t most_prompt_rows_beside_decoding = kNoLimit;

  // Both may be empty.
  std::function<void(const PassProgress& progress)> after_layer;
  std::function<void(const PhaseStats& stats)> after_pass;
  Notice log;
  bool passes_on_read_errors = false;  // step() then throws a ReadError, and no reply fails for it.
};

// For one thread.
class Scheduler {
 public:
  explicit Scheduler(Engine& engine, SchedulerSettings settings = {});
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // The prompt must have passed check_prompt().
  void submit(std::shared_ptr<Reply> reply) { waiting_.push_back(std::move(reply)); }

  // Starts the replies for which there is room, and runs one pass. Returns whether there is more to do. An Error fails
  // only the replies that caused it. After anything else is thrown, call one of the next three.
  bool step();

  // Ends the running replies with the tokens that they have, and drops the waiting ones.
  void end_all();
  void fail_all(const std::string& message);
  // Sets every reply aside and gives them up, so that another scheduler can go on with them.
  std::list<std::shared_ptr<Reply>> take_all();

  // Of the most urgent reply, running or not.
  std::optional<Urgency> urgency() const;
  size_t running_count() const { return running_.size(); }

 private:
  struct Running;

  void admit();
  bool must_wait(const GenerationRequest& request, Urgency urgency) const;
  size_t rows_to_compute(const GenerationRequest& request) const;
  bool has_room_for(size_t tokens, size_t rows, Urgency urgency) const;
  bool widens_batch(size_t tokens, size_t rows) const;
  bool make_room_for(size_t tokens, size_t rows, Urgency urgency);
  bool set_aside_one_below(Urgency urgency, Urgency least = Urgency::kBatch);
  void give_back_the_trunk();
  void start(Running& running);
  size_t positions_for(std::span<const PromptImage> images) const;
  size_t positions(Urgency least = Urgency::kBatch) const;
  size_t count_running(Urgency least) const;
  Residents residents();
  size_t rows_that_fit();
  std::vector<Running*> choose_members(size_t most_rows);
  void pass(const std::vector<Running*>& members);
  bool passes_on(const Error& error) const;
  void guard(Running& running, const std::function<void()>& work);
  void deliver(Running& running);
  void retire();

  Engine& engine_;
  SchedulerSettings settings_;
  std::list<std::shared_ptr<Reply>> waiting_;
  std::list<Running> running_;
  double owed_seconds_ = 0;  // To those that decode, for passes that prompts have slowed.
};

// Throws an Error for a prompt that the model cannot take. It needs no engine, so it can come before a long load.
void check_prompt(const ModelConfig& config, std::span<const TokenId> prompt);

// The Error that ended a generation, with the tokens that were made before it.
class GenerationFailed : public Error {
 public:
  GenerationFailed(const char* message, Generation so_far)
      : Error(message), so_far_(std::make_shared<Generation>(std::move(so_far))) {}

  const Generation& so_far() const { return *so_far_; }

 private:
  std::shared_ptr<const Generation> so_far_;
};

// A reply whose request and observer belong to the thread that runs the scheduler, and outlive it.
class LocalReply final : public Reply {
 public:
  LocalReply(const GenerationRequest& request, GenerationObserver& observer, Conversation* conversation = nullptr,
             Urgency urgency = Urgency::kAwaited)
      : request_(std::shared_ptr<void>(), &request),
        observer_(observer),
        conversation_(conversation),
        urgency_(urgency) {}

  std::shared_ptr<const GenerationRequest> request() override { return request_; }
  GenerationObserver& observer() override { return observer_; }
  Conversation* conversation() override { return conversation_; }
  Urgency urgency() const override { return urgency_; }
  void on_set_aside(const Generation& so_far) override {
    auto rest = std::make_shared<GenerationRequest>(*request_);
    rest->written = so_far.ids;
    request_ = std::move(rest);
  }
  void on_failure(const ReplyFailure& failure) override { failure_ = failure.message; }
  void on_end(Generation generation) override { generation_ = std::move(generation); }

  // Once it has ended.
  const Generation& generation() const { return generation_; }
  void throw_if_failed() const {
    if (!failure_.empty()) throw GenerationFailed(failure_.c_str(), generation_);
  }

 private:
  std::shared_ptr<const GenerationRequest> request_;
  GenerationObserver& observer_;
  Conversation* conversation_;
  Urgency urgency_;
  std::string failure_;
  Generation generation_{.finish_reason = FinishReason::kInterrupted};
};

// For a command that wants one reply at a time, in one conversation.
class Generator {
 public:
  explicit Generator(Engine& engine) : engine_(engine), conversation_{{engine.model().new_sequence()}} {}

  // Runs a scheduler until the reply has ended. A cancellation ends it with the tokens made so far, and so does a
  // context that fills the memory. The generator stays usable, also after a GenerationFailed.
  Generation generate(const GenerationRequest& request, GenerationObserver& observer);

 private:
  Engine& engine_;
  Conversation conversation_;
};

}  // namespace millrace
