#pragma once

#include "storage/reading/expert_stream.h"
#include "storage/reading/range_reader.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// All that reads one model from one set of drives. The model and the cancellation must outlive it.
struct WeightStore {
  WeightStore(const StoredModel& model, std::shared_ptr<const WeightMap> weight_map,
              std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation,
              const SchedulerOptions& scheduling, const StreamOptions& streaming, const UsageCounts& earlier_runs)
      : map(std::move(weight_map)),
        scheduler(*map, std::move(drives), cancellation, scheduling),
        ranges(scheduler),
        experts(model.config, model.catalogue, scheduler, streaming, earlier_runs),
        earlier_usage(earlier_runs) {}

  std::shared_ptr<const WeightMap> map;
  ReadScheduler scheduler;
  RangeReader ranges;
  ExpertStream experts;
  UsageCounts earlier_usage;
};

}  // namespace millrace
