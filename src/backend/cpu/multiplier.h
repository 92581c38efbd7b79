#pragma once

#include <span>

#include "backend/cpu/kernels.h"
#include "base/host_memory.h"
#include "base/thread_pool.h"

namespace millrace {

struct Product {
  Matrix weights;
  Rows input;
  Rows output;
};

// Spreads products over threads. Tasks split the outputs and never a sum.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // The products are independent, and share rounds of tasks so that small ones still occupy every thread.
  void run(std::span<const Product> products);

 private:
  // A product over few enough rows for one call of the kernel.
  struct Block {
    Product product;
    size_t packed_offset = 0;
  };

  void run_blocks(std::span<const Block> blocks, size_t packed_count);

  const Kernels& kernels_;
  ThreadPool& pool_;
  HostMemory packed_;
};

}  // namespace millrace
