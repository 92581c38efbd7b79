#pragma once

#include <functional>
#include <ostream>

#include "base/cancellation.h"
#include "compute/backend.h"
#include "support/tables.h"

namespace millrace {

// One way to compute. Every test of operations and of the goldens runs on each.
struct BackendKind {
  std::string name;  // Letters and digits, since it becomes part of a test's name.
  bool addresses_host_memory = false;
  std::function<std::unique_ptr<Backend>(size_t threads, const Cancellation& cancellation)> make;
  bool has_link = !addresses_host_memory;
};

std::optional<int> tested_vulkan_gpu();

// All that this machine can run, the default first.
const std::vector<BackendKind>& backend_kinds();
// The same with just one instruction set. The others' kernels have its bits, and a model cannot tell them apart.
std::vector<BackendKind> processor_kinds();

inline std::ostream& operator<<(std::ostream& stream, const BackendKind& kind) { return stream << kind.name; }

Table download_rows(Backend& backend, Rows rows);

}  // namespace millrace

#define MILLRACE_TEST_ON_EVERY_BACKEND(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(backend_kinds()), testing::PrintToStringParamName())
#define MILLRACE_TEST_ON_EVERY_PROCESSOR(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(processor_kinds()), testing::PrintToStringParamName())
