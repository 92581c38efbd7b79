// Which GPUs are taken, how they are tested, and how memory is shared out among them.
#include <cstdlib>

#include "budgets.h"
#include "engine/device_choice.h"

namespace millrace {
namespace {

Processors fake_gpus(std::initializer_list<std::pair<uint64_t, bool>> sizes_and_sharing) {
  Processors processors;
  for (const auto& [size_bytes, is_integrated] : sizes_and_sharing) {
    auto gpu = std::make_unique<FakeGpu>(1, Cancellation::never(), size_bytes);
    gpu->link()->is_integrated = is_integrated;
    (processors.main ? processors.side_gpus.emplace_back() : processors.main) = std::move(gpu);
  }
  return processors;
}

TEST(MemoryShares, CountSharedMemoryOnceForAllGpus) {
  const auto [budgets, helpers] =
      fake_gpus({{1024 * kGiB, true}, {kGiB, false}, {1024 * kGiB, true}}).share_memory(kGiB, {}, {});
  EXPECT_EQ(helpers.gpu_bytes[0], kGiB);
  EXPECT_EQ(budgets.host_bytes + *budgets.gpu_bytes + helpers.gpu_bytes[1], kGiB);
  EXPECT_GT(std::min({budgets.host_bytes, *budgets.gpu_bytes, helpers.gpu_bytes[1]}), 0U);
}

TEST(MemoryShares, LowerAChoiceToWhatThereIs) {
  std::vector<std::string> notices;
  const Notice keep = [&](const std::string& line) { notices.push_back(line); };
  Processors processors = fake_gpus({{kGiB, false}});
  EXPECT_EQ(processors.share_memory(kMiB, std::nullopt, keep).budgets.gpu_bytes, kGiB);
  EXPECT_EQ(processors.share_memory(kMiB, kMiB, keep).budgets.gpu_bytes, kMiB);
  EXPECT_TRUE(notices.empty());

  const MemoryBudgets lowered = processors.share_memory(kGiB * kGiB, 2 * kGiB, keep).budgets;
  EXPECT_LT(lowered.host_bytes, kGiB * kGiB);
  EXPECT_EQ(lowered.gpu_bytes, kGiB);
  processors.all_threads = 1;
  processors.use_cpu_alone("", Cancellation::never());
  EXPECT_EQ(processors.share_memory(kMiB, kMiB, keep).budgets.gpu_bytes, std::nullopt);
  EXPECT_THAT(notices, ElementsAre(HasSubstr("--memory"), HasSubstr("more than the 1.07 GB"),
                                   HasSubstr("--gpu-memory has no effect")));
}

TEST_F(Budgets, AutoLeavesAGpuThatIsTooSmallToTheCpu) {
  const auto description_with = [&](uint64_t gpu_bytes, const char* reason) {
    Processors processors = fake_gpus({{gpu_bytes, false}});
    processors.all_threads = 1;
    processors.reason = reason;
    processors.leave_gpus_that_are_too_small(stored_, kAmple, cancellation_);
    return processors.description();
  };
  EXPECT_THAT(description_with(kMiB, "it is there"), AllOf(testing::StartsWith("CPU"), HasSubstr("of GPU memory")));
  EXPECT_THAT(description_with(kAmple, "it is there"), testing::StartsWith("fake GPU"));
  EXPECT_THAT(description_with(kMiB, ""), testing::StartsWith("fake GPU"));
}

GpuTrial passed_at(double speed_over_cpu) {
  return {"",
          HostAccess::kInPlace,
          {{std::string(kDecodingKernel), true, speed_over_cpu}, {std::string(kPromptKernel), true, speed_over_cpu}}};
}

class AutoChoice : public testing::Test {
 protected:
  // GPUs named "wrong" and "slow" are so. Returns the names of the chosen ones.
  std::string choose(std::vector<VulkanGpu> gpus, bool has_cuda = false) {
    for (size_t index = 0; index < gpus.size(); ++index) gpus[index].number = static_cast<int>(index);
    choice_ = {std::vector<ChosenGpu>(has_cuda ? 1 : 0)};
    const auto test = [](const VulkanGpu& gpu) {
      return gpu.name == "wrong" ? GpuTrial{"the norm differs; update"} : passed_at(gpu.name == "slow" ? 0.5 : 3);
    };
    add_helpful_gpus(choice_, gpus, test, [this](const std::string& line) { notices_.push_back(line); });
    std::string names;
    for (const ChosenGpu& gpu : choice_.gpus) names += (gpu.vulkan_access ? gpus.at(gpu.number).name : "cuda") + " ";
    return names;
  }

  DeviceChoice choice_;
  std::vector<std::string> notices_;
};

TEST_F(AutoChoice, NeverTakesSoftwareOrAGpuThatIsWrongOrSlow) {
  EXPECT_EQ(choose({{.name = "software", .is_software = true}}), "");
  EXPECT_EQ(choose({{.name = "slow"}}), "");
  EXPECT_THAT(choice_.reason, HasSubstr("is no faster"));
  EXPECT_TRUE(notices_.empty());
  EXPECT_EQ(choose({{.name = "wrong"}, {.name = "integrated", .shares_host_memory = true}}), "integrated ");
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("(wrong) did not pass its self-test: the norm differs")));
}

TEST_F(AutoChoice, TakesEachCardOnceAndTheLargestFirst) {
  const VulkanGpu small{.name = "small", .driver = "radv", .memory_bytes = 8};
  const VulkanGpu large{.name = "large", .driver = "radv", .memory_bytes = 16};
  const VulkanGpu again{.name = "again", .driver = "amdvlk", .memory_bytes = 16};
  const VulkanGpu integrated{.name = "integrated", .driver = "radv", .memory_bytes = 64, .shares_host_memory = true};
  const VulkanGpu nvidia{.name = "nvidia", .driver = "nvidia", .memory_bytes = 24, .is_nvidia = true};
  EXPECT_EQ(choose({integrated, small, large, again}), "large small ");
  EXPECT_EQ(choose({nvidia, small, integrated}, true), "cuda small ");
  EXPECT_EQ(choose({nvidia}), "nvidia ");
}

// The CPU's kernels behind a Link, with faults that a driver could have.
struct FaultyGpu final : FakeGpu {
  void rms_norm(Rows input, const float* weight, float epsilon, Rows output) override {
    FakeGpu::rms_norm(input, weight, is_inexact ? 2 * epsilon : epsilon, output);
  }

  bool is_inexact = false;
};

class SelfTest : public testing::Test {
 protected:
  SelfTest() { ::setenv("XDG_STATE_HOME", state_.path().c_str(), 1); }

  GpuTrial trial(Recall recall) {
    return try_vulkan_gpu(gpu_, recall, {}, Cancellation::never(), [this](int, HostAccess, const Cancellation&) {
      ++runs_;
      if (on_open_) on_open_();
      auto backend = std::make_unique<FaultyGpu>();
      backend->is_inexact = is_inexact_;
      return backend;
    });
  }

  TemporaryFolder state_;
  VulkanGpu gpu_{.identity = 1, .is_software = true, .best_access = HostAccess::kDirectCopies};
  bool is_inexact_ = false;
  std::function<void()> on_open_;
  size_t runs_ = 0;
};

TEST_F(SelfTest, IsRememberedForEachDriverAndRunAgainIfTheNoteIsDamaged) {
  const GpuTrial first = trial(Recall::kOnlyAPass);
  EXPECT_EQ(first.fault, "");
  const GpuTrial recalled = trial(Recall::kOnlyAPass);
  EXPECT_EQ(runs_, 1U);
  EXPECT_EQ(recalled.access, HostAccess::kDirectCopies);
  EXPECT_GT(first.speed_over_cpu(kPromptKernel), 0);
  EXPECT_EQ(recalled.speed_over_cpu(kPromptKernel), first.speed_over_cpu(kPromptKernel));
  write_bytes(state_ / "millrace/gpus/0000000000000001.trial", "MILLGPUT");
  EXPECT_EQ(trial(Recall::kAnyResult).fault, "");
  ++gpu_.identity;
  trial(Recall::kAnyResult);
  trial(Recall::kNothing);
  EXPECT_EQ(runs_, 4U);
}

TEST_F(SelfTest, NamesTheFirstKernelThatDiffers) {
  is_inexact_ = true;
  EXPECT_THAT(trial(Recall::kAnyResult).fault, testing::StartsWith("the norm differs"));
  is_inexact_ = false;
  EXPECT_THAT(trial(Recall::kAnyResult).fault, testing::StartsWith("the norm differs"));
  EXPECT_EQ(trial(Recall::kOnlyAPass).fault, "");
}

TEST_F(SelfTest, ThatEndedTheProcessIsNotTriedAgainUnasked) {
  on_open_ = [this] { EXPECT_THAT(trial(Recall::kAnyResult).fault, HasSubstr("never ended")); };
  EXPECT_EQ(trial(Recall::kAnyResult).fault, "");
}

TEST_F(SelfTest, ThatWasStoppedOrShortOfMemoryIsForgotten) {
  on_open_ = [] { fail("out of memory; close other programs, or use --device cpu"); };
  EXPECT_EQ(trial(Recall::kAnyResult).fault, "out of memory; close other programs");
  on_open_ = [] { throw Cancelled(); };
  EXPECT_THROW(trial(Recall::kAnyResult), Cancelled);
  on_open_ = {};
  EXPECT_EQ(trial(Recall::kAnyResult).fault, "");
}

}  // namespace
}  // namespace millrace
