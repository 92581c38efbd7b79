#pragma once

#include <string>
#include <vector>

#include "measure/prediction.h"

namespace millrace {

// A ceiling, and where its figure is from: "given", "measured" or "assumed".
struct SourcedCeiling {
  std::string name;
  double per_second = 0;
  std::string source;
};

struct PlanReport {
  std::optional<std::filesystem::path> model_root;  // None for the released model, planned without its files.
  std::string trunk_form;
  bool is_exact = true;
  size_t positions = 0;
  const MemoryPlan& plan;
  std::vector<SourcedCeiling> ceilings;
  Prediction prediction;

  std::string text() const;
  std::string json() const;
};

}  // namespace millrace
