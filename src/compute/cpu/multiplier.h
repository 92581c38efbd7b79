#pragma once

#include <span>
#include <vector>

#include "base/host_memory.h"
#include "base/threads.h"
#include "compute/cpu/kernels.h"

namespace millrace {

struct Product {
  Matrix weights;
  Rows input;
  Rows output;
};

// Spreads products over threads. Tasks split the outputs and never a sum.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool), workers_(pool.size()) {}

  // The products are independent, and share rounds of tasks so that small ones still occupy every thread.
  void run(std::span<const Product> products);

 private:
  // A product over few enough rows for one call of the kernel.
  struct Block {
    Product product;
    size_t packed_start = 0;
  };

  // Some of a block's input columns, or of its outputs.
  struct Part {
    uint32_t block = 0;
    uint32_t first = 0;
    uint32_t count = 0;
  };

  struct alignas(64) Worker {
    uint64_t packed_round = 0;
  };

  void run_blocks(size_t packed_count);
  void run_one_row(const Product& product, size_t packed_count);
  void pack_blocks();
  void cut_into_panels();
  void multiply_panel(const Part& panel, const float* packed) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  HostMemory packed_;
  std::vector<Block> blocks_;
  std::vector<Part> parts_;
  std::vector<Worker> workers_;
  uint64_t round_ = 0;
};

}  // namespace millrace
