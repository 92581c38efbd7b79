#include "app/server/engine_slot.h"

#include "base/stopwatch.h"

namespace millrace {
namespace {

// Tries take a small share of the time, even where opening the model takes long.
constexpr double kPauseForEachTrySecond = 5;
constexpr double kLeastPauseSeconds = 1;
constexpr double kMostPauseSeconds = 60;

}  // namespace

EngineSlot::EngineSlot(EngineOptions options, Opener open, Metrics& metrics)
    : options_(std::move(options)), open_(std::move(open)), metrics_(metrics) {
  EngineOptions first = options_;
  first.before_loading = [this](const StoredModel& model) {
    try {
      first_weights_ = Holdings::of(model, std::nullopt, Cancellation::never());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a pass will report it.
    }
  };
  adopt(open_(first));
}

std::shared_ptr<const EngineSlot::Capacity> EngineSlot::capacity() const {
  const std::lock_guard lock(mutex_);
  return capacity_;
}

void EngineSlot::adopt(std::unique_ptr<Engine> engine) {
  engine_ = std::move(engine);
  cancellation_ = &engine_->cancellation();
  if (prefixes_) engine_->take_over_prefixes(std::move(*prefixes_));
  prefixes_.reset();
  auto capacity = std::make_shared<Capacity>(
      Capacity{engine_->config(), engine_->plan(), engine_->batch_sequences(), identify_weights(engine_->stored())});
  metrics_.update([&](Metrics::Figures& figures) {
    if (!std::ranges::equal(figures.drives, engine_->drives(), {}, &DriveInfo::name, &DriveInfo::name))
      earlier_reads_.drives.clear();
    figures.drives = engine_->drives();
    figures.is_loaded = true;
  });
  const std::lock_guard lock(mutex_);
  capacity_ = std::move(capacity);
}

void EngineSlot::set_fault(const std::string& message) {
  if (std::exchange(fault_, message) == message) return;
  metrics_.update([&](Metrics::Figures& figures) { figures.fault = message; });
  options_.notice(message.empty() ? "the fault is over, and the work goes on" : "all work is held: " + message);
}

void EngineSlot::report(const ReadError& error) {
  unreadable_ = error.range;
  next_try_seconds_ = now_seconds() + kLeastPauseSeconds;
  set_fault(error.what());
}

void EngineSlot::close() {
  earlier_reads_ = read_counters();
  engine_->save_usage();
  if (std::optional<SavedPrefixes> saved = engine_->hand_over_prefixes()) prefixes_.emplace(std::move(*saved));
  if (fault_.empty()) idle_lock_.emplace(options_.model_root);
  engine_.reset();
  give_back_freed_memory();
  if (options_.network != nullptr) options_.network->ask_all(Message(Topic::kRest), *cancellation_);
  metrics_.update([](Metrics::Figures& figures) { figures.is_loaded = false; });
}

// The tokenizer and the requests under way belong to the first model.
void EngineSlot::check_model(const StoredModel& model) const {
  if (identify_model(model.config, MatrixForm::kShipped) != identify_model(capacity()->config, MatrixForm::kShipped))
    fail("{} now holds another model; put the first one back, or start the server anew",
         quote_path(options_.model_root));
  if (unreadable_) check_is_readable(model, *unreadable_, *cancellation_);
  if (!first_weights_ || identify_weights(model) == capacity()->weights) return;
  const std::string difference =
      first_weights_->difference_from(Holdings::of(model, std::nullopt, *cancellation_), model.config.moe);
  if (!difference.empty())
    fail("{} now holds other weights, since {} differs; put the first ones back, or start the server anew",
         quote_path(options_.model_root), difference);
}

bool EngineSlot::try_to_open() {
  if (now_seconds() < next_try_seconds_) return false;
  // A try that fails early gives its fault alone, or each would repeat the same notices.
  const auto held_lines = std::make_shared<std::optional<std::vector<std::string>>>(std::in_place);
  EngineOptions options = options_;
  options.notice = [held_lines, tell = options_.notice](const std::string& line) {
    *held_lines ? (*held_lines)->push_back(line) : tell(line);
  };
  options.before_loading = [this, held_lines](const StoredModel& model) {
    check_model(model);
    // Loading takes a while, and is no fault unless it has failed before.
    if (!std::exchange(has_failed_in_loading_, true)) set_fault("");
    if (const auto lines = std::exchange(*held_lines, std::nullopt)) std::ranges::for_each(*lines, options_.notice);
  };
  idle_lock_.reset();
  const Stopwatch time;
  try {
    adopt(open_(options));
    unreadable_.reset();
    has_failed_in_loading_ = false;
    set_fault("");
    options_.notice("model: " + engine_->description());
    return true;
  } catch (const ReadError& error) {
    report(error);
  } catch (const Error& error) {
    set_fault(error.what());
  } catch (const std::exception& error) {
    const std::optional<std::string> shortage = describe_shortage(error);
    if (!shortage) throw;
    set_fault(*shortage);
  }
  next_try_seconds_ =
      now_seconds() + std::clamp(kPauseForEachTrySecond * time.seconds(), kLeastPauseSeconds, kMostPauseSeconds);
  return false;
}

}  // namespace millrace
