#include "measure/floor.h"

#include <gtest/gtest.h>

namespace millrace {
namespace {

constexpr double kTokenExpertBytes = 1472.0 * 17547264;

TEST(Floor, KnowsWhatAReleasedTokenCosts) {
  const PassWork work = pass_work(released_config(), 1, 0, 1, kTokenExpertBytes);
  EXPECT_NEAR(work.multiplied_bytes - kTokenExpertBytes, 111.2e9, 0.2e9);
  EXPECT_NEAR(work.operations, 111e9 + 97e9, 1e9);

  const Floor floor = floor_of(work, {33.5e9, 500e9, 1e12});
  EXPECT_NEAR(1 / floor.seconds(), 1.3, 0.01);
  EXPECT_EQ(floor.compute_seconds(), floor.memory_seconds);
}

TEST(Floor, CountsAttentionOverTheContext) {
  const PassWork first = pass_work(released_config(), 1, 0, 1, 0);
  const PassWork later = pass_work(released_config(), 1, 100'000, 1, 0);
  EXPECT_EQ(later.multiplied_bytes - first.multiplied_bytes, 1e5 * 24 * 576 * 4);
  EXPECT_EQ(later.operations - first.operations, 1e5 * 24 * 96 * (576 + 512) * 2);
}

TEST(Floor, IsTheLinkWhereThatIsSlowerThanTheDrives) {
  PassWork work = pass_work(released_config(), 1, 0, 1, kTokenExpertBytes);
  work.uploaded_bytes = kTokenExpertBytes;
  EXPECT_DOUBLE_EQ(floor_of(work, {33.5e9, 900e9, 1e13, 12e9}).seconds(), kTokenExpertBytes / 12e9);
  // A CPU that helps takes a part, as far as its memory and its arithmetic allow.
  EXPECT_DOUBLE_EQ(floor_of(work, {33.5e9, 900e9, 1e13, 12e9, 8e9, 1e12}).seconds(), kTokenExpertBytes / 20e9);
  EXPECT_GT(floor_of(work, {33.5e9, 900e9, 1e13, 12e9, 8e9, 1e9}).seconds(), kTokenExpertBytes / 13e9);
  EXPECT_DOUBLE_EQ(floor_of(work, {33.5e9, 900e9, 1e13, 50e9}).seconds(), kTokenExpertBytes / 33.5e9);
}

TEST(Floor, CountsTheTrunkAsItIsStored) {
  Catalogue catalogue;
  catalogue.trunk[std::string(kHeadTensor)] = {TensorType::kBf16, {10, 32}, {0, 0, 524}, MatrixForm::kPacked};
  catalogue.trunk[std::string(kEmbeddingTensor)] = {TensorType::kBf16, {10, 32}, {0, 1000, 640}};
  catalogue.trunk["norm"] = {TensorType::kBf16, {32}, {0, 2000, 64}};
  EXPECT_EQ(multiplied_trunk_bytes(catalogue), 524);

  const PassWork packed = pass_work(released_config(), 2, 0, 2, 0, 83'000'000'000);
  EXPECT_NEAR(packed.multiplied_bytes, 2 * 83e9, 1e6);
  EXPECT_EQ(packed.operations, pass_work(released_config(), 2, 0, 2, 0).operations);
}

}  // namespace
}  // namespace millrace
