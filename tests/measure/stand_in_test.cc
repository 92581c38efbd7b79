#include "measure/stand_in.h"

#include <gtest/gtest.h>

#include <set>

#include "base/checksum.h"
#include "measure/route_generator.h"
#include "measure/synth/synth.h"
#include "measure/workload.h"
#include "support/checkpoints.h"
#include "support/files.h"

namespace millrace {
namespace {

constexpr size_t kPoolExperts = 7;

// Its hidden width is whole groups, so that matrices pack.
StandInOptions small_options(MatrixForm form = MatrixForm::kPacked) {
  ModelConfig config = narrow_config(5, 24);
  config.hidden_width = 256;
  return {config, form, (kPoolExperts - 1) * expert_layout(config.moe).size_bytes + 1};
}

std::vector<uint64_t> logits_checksums(const StandIn& stand_in) {
  Engine engine({.device = "cpu"}, stand_in.model, stand_in.make_drives(*stand_in.model.map), Cancellation::never(),
                {});
  std::vector<uint64_t> checksums;
  for (const Workload::Pass& pass : Workload(engine, 5, 3, 0, true).run({})) checksums.push_back(pass.logits_checksum);
  return checksums;
}

TEST(StandIn, HasEveryWeightOfItsConfigOnAPoolOfDistinctExperts) {
  const StandIn stand_in = make_stand_in(small_options(MatrixForm::kShipped));
  EXPECT_TRUE(catalogue_fits(stand_in.model.catalogue, stand_in.model.config));
  EXPECT_EQ(stand_in.pool_experts, kPoolExperts);

  std::set<uint64_t> offsets;
  std::set<uint64_t> contents;
  for (const std::vector<ShardRange>& layer : stand_in.model.catalogue.experts) {
    for (const ShardRange& expert : layer) {
      offsets.insert(expert.offset);
      const uint64_t place = stand_in.model.map->extents_of(expert).front().homes.front().offset;
      contents.insert(checksum_of(stand_in.content->bytes().subspan(place, expert.size_bytes)));
    }
  }
  EXPECT_EQ(offsets.size(), 4 * 24);
  EXPECT_EQ(contents.size(), kPoolExperts);
}

TEST(StandIn, GivesTheSameLogitsPackedAndAsShipped) {
  const auto make = [](MatrixForm form) {
    StandInOptions options = small_options(form);
    // The head is then packed in several bands.
    options.config.vocab_size = 2 * kSynthPieceBytes / (2 * options.config.hidden_width) + 100;
    return make_stand_in(options);
  };
  const StandIn packed = make(MatrixForm::kPacked);
  const StandIn shipped = make(MatrixForm::kShipped);
  EXPECT_LT(ratio(multiplied_trunk_bytes(packed.model.catalogue), multiplied_trunk_bytes(shipped.model.catalogue)),
            0.8);
  EXPECT_EQ(logits_checksums(packed), logits_checksums(shipped));
}

TEST(StandIn, WithPackedScalesReadsThePackedCopiesAndGivesTheSameLogits) {
  StandInOptions options = small_options();
  options.config.moe.latent_width = options.config.moe.inner_width = 1024;
  options.pool_bytes = 1;
  const std::vector<uint64_t> expected = logits_checksums(make_stand_in(options));
  options.packs_scales = true;
  const StandIn packed = make_stand_in(options);
  EXPECT_EQ(logits_checksums(packed), expected);
  const Home home = packed.model.map->extents_of(packed.model.catalogue.experts.back().front()).back().homes.front();
  ASSERT_GT(home.packed_bytes, 0U);
  packed.content->data()[home.offset + 100] ^= std::byte{1};
  EXPECT_THAT(error_of([&] { logits_checksums(packed); }), HasSubstr("checksum"));
}

TEST(StandIn, ChecksEveryRead) {
  const StandIn stand_in = make_stand_in(small_options());
  stand_in.content->data()[100] ^= std::byte{1};
  EXPECT_THAT(error_of([&] { logits_checksums(stand_in); }), AllOf(HasSubstr("expert"), HasSubstr("checksum")));
}

TEST(StandIn, LendsAnExpertFromItsPoolAndCopiesATensor) {
  const StandIn stand_in = make_stand_in(small_options());
  const StoredModel& model = stand_in.model;
  ReadScheduler scheduler(*model.map, stand_in.make_drives(*model.map), Cancellation::never());
  const auto read = [&](const ShardRange& range) {
    const Landed landed = scheduler.finish(
        scheduler.start(range, "a weight", BufferPool(ReadScheduler::buffer_bytes_for(range.size_bytes))));
    const uint64_t place = model.map->extents_of(range).front().homes.front().offset;
    EXPECT_EQ(checksum_of(landed.bytes), checksum_of(stand_in.content->bytes().subspan(place, range.size_bytes)));
    return landed.buffer;
  };
  EXPECT_EQ(read(model.catalogue.experts.back().back()), stand_in.content);
  EXPECT_NE(read(model.catalogue.trunk.begin()->second.range), stand_in.content);
}

TEST(StandIn, IsRefusedWithoutRoom) {
  StandInOptions options = small_options();
  options.room_bytes = 1000;
  EXPECT_THAT(error_of([&] { make_stand_in(options); }), HasSubstr("lower --pool"));
}

TEST(RouteTable, HoldsWhatTheGeneratorGives) {
  const ModelConfig config = narrow_config(4, 300);
  ThreadPool pool(2);
  const RouteInjection table = tabulate_routes(config, 9, 50, 20, pool);
  RouteGenerator generator(config, 9);
  for (size_t layer = config.dense_layers; layer < config.layers(); ++layer) {
    for (size_t position = 0; position < 20; ++position) {
      EXPECT_EQ(table.routes(layer, position), generator.routes(layer, 50 + position));
      EXPECT_EQ(table.predictions(layer, position), generator.prediction(layer, 50 + position));
    }
  }
}

}  // namespace
}  // namespace millrace
