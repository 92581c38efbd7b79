#pragma once

#include <string>

#include "measure/benchmark.h"

// Both forms say what was emulated or injected.
namespace millrace {

struct BenchmarkReport {
  std::string model;       // The engine's description.
  bool synthetic = false;  // Its weights are random.
  bool checked = false;    // Reads were checked against checksums.
  const BenchmarkOptions& options;
  const BenchmarkResult& result;

  std::string text() const;
  std::string json() const;
};

}  // namespace millrace
