#include "compute/kernel_trial.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/random.h"
#include "compute/packed_bf16.h"
#include "compute/reference.h"

namespace millrace {
namespace {

// The inputs are arbitrary floats, so that a wrong order of summing shows too.
class KernelTrial {
 public:
  KernelTrial() : bf16_(kOutputs * kColumns), mxfp4_(kOutputs * kColumns / 2), inputs_(kRows * kColumns) {
    constexpr std::byte kUnitScale{127};
    Random random(0);
    for (float& input : inputs_) input = static_cast<float>(random.uniform() - 0.5);
    for (uint16_t& weight : bf16_) weight = static_cast<uint16_t>((random.next() & 0x81ff) | 0x3a00);
    for (std::byte& codes : mxfp4_) codes = static_cast<std::byte>(random.next());
    mxfp4_.resize(mxfp4_.size() + bf16_.size() / kMxfp4BlockColumns, kUnitScale);
  }

  void run(Backend& backend) {
    const std::span<const std::byte> bf16 = std::as_bytes(std::span(bf16_));
    check(backend, "BF16", WeightFormat::kBf16, bf16);
    check(backend, "packed", WeightFormat::kPackedBf16,
          pack_bf16({WeightFormat::kBf16, kOutputs, kColumns, bf16.data()}).value_or(std::vector<std::byte>()));
    check(backend, "MXFP4", WeightFormat::kMxfp4, mxfp4_);
  }

 private:
  static constexpr size_t kOutputs = 96;
  static constexpr size_t kColumns = 512;
  static constexpr size_t kRows = 40;

  void check(Backend& backend, std::string_view name, WeightFormat format, std::span<const std::byte> bytes) {
    std::vector<float> expected(kRows * kOutputs);
    make_reference_backend()->multiply(Matrix::over(format, kOutputs, kColumns, bytes.data()),
                                       Rows::dense(inputs_.data(), kRows, kColumns),
                                       Rows::dense(expected.data(), kRows, kOutputs));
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
      if (!std::equal(found.begin(), found.end(), expected.begin())) {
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
};

}  // namespace

void run_kernel_trial(Backend& backend) { KernelTrial().run(backend); }

}  // namespace millrace
