#pragma once

#include <fmt/format.h>

#include <map>

#include "base/host_memory.h"
#include "compute/reference.h"
#include "float64.h"
#include "support/backends.h"

namespace millrace {

// Puts one call's operands in a backend's memory, laid out to expose stray reads and writes.
class Stage {
 public:
  Stage(Backend& backend, bool addresses_host_memory, Random& random)
      : backend_(backend), addresses_host_memory_(addresses_host_memory), random_(random) {}

  Backend& backend() { return backend_; }

  // Rows with a random stride and offset, among poison: a NaN that spoils any result that takes it in.
  Rows poisoned(size_t count, size_t width);
  Rows rows(const Table& values);
  // Fails the test if the poison beside these rows has changed, or any is left in them.
  Table read(Rows rows);

  // Where the backend addresses host memory, these end at a page that faults.
  float* floats(const Floats& values);
  // What lies past the last entry is NaN, as a failed pass may leave it.
  std::vector<float*> pages(const Table& entries);
  Matrix matrix(const HostMatrix& weights);
  // Starts `offset_bytes` past an aligned address; tables of words start that many words past one.
  Matrix unaligned_matrix(const HostMatrix& weights, size_t offset_bytes);

  bool aligns_rows = false;  // Always, instead of half of the time.

 private:
  std::byte* place(std::span<const std::byte> bytes);
  std::byte* place_before_guard(std::span<const std::byte> bytes);
  std::byte* place_at_offset(std::span<const std::byte> bytes, size_t offset_bytes);

  Backend& backend_;
  bool addresses_host_memory_;
  Random& random_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::vector<HostMemory> guarded_;
  std::map<const float*, const Buffer*> buffer_of_rows_;
};

class OperationTest : public testing::TestWithParam<BackendKind> {
 protected:
  // Computes `count` of an operation's output rows, from `first` on, in one call.
  using Operation = std::function<Table(Stage& stage, size_t first, size_t count)>;

  OperationTest();

  // On 1, 2 and 5 threads in turn.
  Stage new_stage();

  Stage reference_stage() { return {*reference_, true, layout_random_}; }

  // The reference's result must match `expected`. The backend must give its bits for all rows together, on other
  // threads, alone and in random batches.
  void check(const float64::Expected& expected, const Operation& operation);

  // Tests draw their operands from this, and nothing else does: every backend gets the same cases.
  Random random_{1};

 private:
  Random layout_random_{2};
  std::vector<std::unique_ptr<Backend>> backends_;
  std::unique_ptr<Backend> reference_ = make_reference_backend();
  size_t stages_ = 0;
};

}  // namespace millrace
