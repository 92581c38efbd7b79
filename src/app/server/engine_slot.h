// A server's engine, which is closed while nobody needs it or a drive is at fault, and then opened again.
#pragma once

#include "app/server/metrics.h"
#include "storage/formats/locks.h"

namespace millrace {

class EngineSlot {
 public:
  // What connections' threads need to know of the engine that was opened last.
  struct Capacity {
    ModelConfig config;
    MemoryPlan plan;
    size_t batch_sequences = 0;
    BlobKey weights;
  };
  using Opener = std::function<std::unique_ptr<Engine>(const EngineOptions& options)>;

  // Opens the first engine, whose failure is thrown. Later ones must have the same weights.
  EngineSlot(EngineOptions options, Opener open, Metrics& metrics);

  // From any thread.
  std::shared_ptr<const Capacity> capacity() const;

  // The rest is for the engine's thread.

  // Null while it is closed.
  Engine* engine() const { return engine_.get(); }
  // Of all its engines.
  ReadCounters read_counters() const { return earlier_reads_ + engine_->read_counters(); }

  // The fault lasts until an engine can be opened and can read what this one could not.
  void report(const ReadError& error);
  // No sequence may be left.
  void close();
  // After a failure, which becomes the fault, it waits a while before it tries again.
  bool try_to_open();

 private:
  void adopt(std::unique_ptr<Engine> engine);
  void check_model(const StoredModel& model) const;
  void set_fault(const std::string& message);

  EngineOptions options_;
  Opener open_;
  Metrics& metrics_;
  std::unique_ptr<Engine> engine_;
  const Cancellation* cancellation_ = nullptr;
  std::optional<SavedPrefixes> prefixes_;  // Between engines.
  ReadCounters earlier_reads_;
  std::optional<Holdings> first_weights_;  // A sample of their content, since mending a file changes its times.
  std::optional<ReaderLock> idle_lock_;    // Keeps the model from being removed.
  bool has_failed_in_loading_ = false;
  std::optional<ShardRange> unreadable_;
  std::string fault_;
  double next_try_seconds_ = 0;

  mutable std::mutex mutex_;
  std::shared_ptr<const Capacity> capacity_;
};

}  // namespace millrace
