// What the backend makes of machines and failures that no real GPU can be made to show.
#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include "backend/cuda/gpu.h"
#include "base/error.h"
#include "base/random.h"
#include "base/units.h"
#include "support/backends.h"

namespace millrace {
namespace {

using emulator::machine;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class CudaMachine : public testing::Test {
 protected:
  void TearDown() override { machine = {}; }

  static void expect_none(const GpuSearch& search, const char* reason, const char* remedy) {
    EXPECT_EQ(search.ordinal, std::nullopt);
    EXPECT_THAT(search.reason, HasSubstr(reason));
    EXPECT_THAT(search.remedy, HasSubstr(remedy));
  }
};

TEST_F(CudaMachine, SaysWhyNoGpuIsUsable) {
  expect_none(find_gpu(1), "no GPU 1", "from 0 to 0");
  machine.gpus = {{"RTX 2080", 7, 5}};
  expect_none(find_gpu(), "RTX 2080 has compute capability 7.5", "RTX 30");
  machine.gpus = {};
  expect_none(find_gpu(), "shows no GPU", "CUDA_VISIBLE_DEVICES");
  machine.driver_version = 12040;
  expect_none(find_gpu(), "driver is for CUDA 12 and this build for 13", "update");
  machine.driver_version = 0;
  expect_none(find_gpu(), "no NVIDIA driver", "install");
}

TEST_F(CudaMachine, ChoosesTheUsableGpuWithTheMostMemory) {
  machine.gpus = {
      {"old", 7, 0, 32 * kGiB}, {"small", 8, 6, 8 * kGiB}, {"large", 12, 0, 24 * kGiB}, {"old", 6, 1, kGiB}};
  EXPECT_EQ(find_gpu().ordinal, 2);
  EXPECT_EQ(find_gpu(1).ordinal, 1);
  expect_none(find_gpu(0), "7.0", "RTX 30");
}

TEST_F(CudaMachine, AFailureIsAnErrorWithARemedy) {
  const auto backend = make_cuda_backend(0);
  EXPECT_THAT([&] { backend->allocate(100 * kGiB); },
              ThrowsMessage<Error>(AllOf(HasSubstr("107 GB: out of memory"), HasSubstr("--gpu-memory"))));
  const auto buffer = backend->allocate(64);
  const Rows rows = Rows::dense(buffer->address(), 1, 16);
  const Fence fence = backend->link()->mark_operations();
  machine.failure = cudaErrorLaunchFailure;
  const auto names_the_remedy = ThrowsMessage<Error>(AllOf(HasSubstr("emulated failure"), HasSubstr("--device cpu")));
  EXPECT_THAT([&] { backend->add(rows, rows); }, names_the_remedy);
  EXPECT_THAT([&] { backend->finish(); }, names_the_remedy);
  EXPECT_THAT([&] { download_rows(*backend, rows); }, names_the_remedy);
  EXPECT_THAT([&] { backend->link()->has_passed(fence); }, names_the_remedy);
  EXPECT_THAT([&] { backend->link()->wait_for(fence); }, names_the_remedy);
}

TEST_F(CudaMachine, RefusesKdaHeadsThatAreTooWide) {
  EXPECT_THAT(
      [&] {
        make_cuda_backend(0)->run_kda({1, 129, 4}, {}, {}, {});
      },
      ThrowsMessage<Error>(AllOf(HasSubstr("at most 128"), HasSubstr("--device cpu"))));
}

// RTX cards have less than half of an H200's shared memory.
TEST_F(CudaMachine, ASmallerCardGivesTheSameBits) {
  constexpr size_t kOutputs = 40;
  constexpr size_t kColumns = 384;
  Random random(1);
  std::vector<uint16_t> weights(kOutputs * kColumns);
  for (uint16_t& weight : weights) weight = (random.next() & 0x81ff) | 0x3a00;
  std::vector<float> input(200 * kColumns);
  for (float& value : input) value = static_cast<float>(random.uniform());

  const auto multiply = [&](size_t rows) {
    // The emulated GPU can read the host's memory.
    std::vector<float> output(rows * kOutputs);
    make_cuda_backend(0)->multiply(
        {WeightFormat::kBf16, kOutputs, kColumns, reinterpret_cast<const std::byte*>(weights.data())},
        Rows::dense(input.data(), rows, kColumns), Rows::dense(output.data(), rows, kOutputs));
    return output;
  };
  std::vector<float> expected = multiply(200);
  ASSERT_NE(expected.back(), 0);
  machine.gpus[0].sharedMemPerBlockOptin = 99 * kKiB;
  for (const size_t rows : {200, 20, 8, 1}) {
    expected.resize(rows * kOutputs);
    EXPECT_EQ(multiply(rows), expected) << rows << " rows";
  }
}

}  // namespace
}  // namespace millrace
