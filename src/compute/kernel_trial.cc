#include "compute/kernel_trial.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/random.h"
#include "compute/packed_bf16.h"

namespace millrace {
namespace {

// The weights are MXFP4's values and the inputs small whole numbers, so every format holds the same matrix, and every
// order of summing gives exactly the same result.
class KernelTrial {
 public:
  KernelTrial()
      : bf16_(kOutputs * kColumns),
        mxfp4_(kOutputs * kColumns / 2),
        inputs_(kRows * kColumns),
        expected_(kRows * kOutputs) {
    constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
    constexpr std::byte kUnitScale{127};
    Random random(0);
    for (float& input : inputs_) input = static_cast<float>(random.below(17)) - 8;
    for (size_t index = 0; index < bf16_.size(); ++index) {
      const uint64_t code = random.below(16);
      const float weight = code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
      bf16_[index] = static_cast<uint16_t>(std::bit_cast<uint32_t>(weight) >> 16);
      mxfp4_[index / 2] |= static_cast<std::byte>(code << (index % 2 * 4));
      for (size_t row = 0; row < kRows; ++row) {
        expected_[row * kOutputs + index / kColumns] += weight * inputs_[row * kColumns + index % kColumns];
      }
    }
    mxfp4_.resize(mxfp4_.size() + bf16_.size() / kMxfp4BlockColumns, kUnitScale);
  }

  void run(Backend& backend) const {
    const std::span<const std::byte> bf16 = std::as_bytes(std::span(bf16_));
    check(backend, "BF16", WeightFormat::kBf16, bf16);
    check(backend, "packed", WeightFormat::kPackedBf16,
          pack_bf16({WeightFormat::kBf16, kOutputs, kColumns, bf16.data()}).value_or(std::vector<std::byte>()));
    check(backend, "MXFP4", WeightFormat::kMxfp4, mxfp4_);
  }

 private:
  static constexpr size_t kOutputs = 96;
  static constexpr size_t kColumns = 1024;
  static constexpr size_t kRows = 40;

  void check(Backend& backend, std::string_view name, WeightFormat format, std::span<const std::byte> bytes) const {
    const auto uploaded = [&](std::span<const std::byte> host) {
      std::unique_ptr<Buffer> buffer = backend.allocate(host.size());
      backend.upload(host, buffer->address());
      return buffer;
    };
    const auto weights = uploaded(bytes);
    const auto input = uploaded(std::as_bytes(std::span(inputs_)));
    for (const size_t rows : {size_t{1}, size_t{5}, kRows}) {
      std::vector<float> found(rows * kOutputs);
      const auto output = backend.allocate(found.size() * sizeof(float));
      backend.multiply(Matrix::over(format, kOutputs, kColumns, weights->address()),
                       Rows::dense(input->address(), rows, kColumns), Rows::dense(output->address(), rows, kOutputs));
      backend.download(output->address(), std::as_writable_bytes(std::span(found)));
      if (!std::equal(found.begin(), found.end(), expected_.begin())) {
        fail(
            "the {} product of {} rows is wrong on the {}; turn off any overclocking, build again, and report it if "
            "that stays",
            name, rows, backend.description());
      }
    }
  }

  std::vector<uint16_t> bf16_;
  std::vector<std::byte> mxfp4_;
  std::vector<float> inputs_;
  std::vector<float> expected_;
};

}  // namespace

void run_kernel_trial(Backend& backend) { KernelTrial().run(backend); }

}  // namespace millrace
