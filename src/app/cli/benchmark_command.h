// millrace benchmark.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "measure/benchmark.h"

namespace millrace {

// Whole lines.
std::string ceilings_text(const Ceilings& ceilings);
std::string result_text(std::string_view name, const PhaseResult& phase, std::span<const DriveInfo> drives,
                        bool emulated);

nlohmann::ordered_json result_json(const PhaseResult& phase, std::span<const DriveInfo> drives);

struct BenchmarkReport {
  std::string model;       // The engine's description.
  bool synthetic = false;  // Its weights are random.
  bool checked = false;    // Reads were checked against checksums.
  MatrixForm trunk_matrices = MatrixForm::kShipped;
  const BenchmarkOptions& options;
  const BenchmarkResult& result;

  std::string text() const;
  std::string json() const;
};

}  // namespace millrace
