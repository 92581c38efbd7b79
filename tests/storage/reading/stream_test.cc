#include <algorithm>
#include <future>
#include <set>

#include "rig.h"
#include "storage/reading/expert_stream.h"

namespace millrace {
namespace {

using Experts = std::vector<uint32_t>;

// Two layers of eight experts, two to a row, on a manual drive.
class Stream : public ::testing::Test {
 protected:
  Stream() {
    config_.attention.assign(2, AttentionKind::kKda);
    config_.moe = {.experts = 8, .experts_per_token = 2, .latent_width = 32, .inner_width = 32};
    catalogue_.experts.resize(2);
    for (uint64_t index = 0; index < 16; ++index) {
      catalogue_.experts[index / 8].push_back({0, index * kPageBytes + 8, expert_layout(config_.moe).size_bytes});
    }
  }

  ExpertStream open(const StreamOptions& options) {
    return {config_, catalogue_, *rig_.scheduler, options, UsageCounts(config_)};
  }

  // Each expert lies in the page of its running number.
  void serve() {
    for (const uint64_t offset : rig_.drives[0]->serve_all()) pages_read_.push_back(offset / kPageBytes);
  }

  Experts take_all(ExpertStream& stream, size_t layer, size_t count) {
    Experts taken;
    for (serve(); taken.size() < count; serve()) {
      // A stream starts further reads inside the call that waits, so the drive is played from another thread.
      auto landing = std::async(std::launch::async, [&] { return stream.take_landed(); });
      while (landing.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) serve();
      for (const LandedExpert& landed : landing.get()) {
        EXPECT_TRUE(text_of(landed.data.bytes) == rig_.file.bytes_in(catalogue_.experts[layer][landed.expert]));
        taken.push_back(landed.expert);
      }
    }
    EXPECT_TRUE(stream.take_landed().empty());
    std::sort(taken.begin(), taken.end());
    return taken;
  }

  SchedulerRig rig_{{}};
  ModelConfig config_;
  Catalogue catalogue_;
  std::vector<uint64_t> pages_read_;
};

TEST_F(Stream, ReadsEachExpertOnceThroughFewBuffersTheBusiestFirst) {
  ExpertStream stream = open({.buffers = 2});
  stream.request(1, Experts{0, 5, 3, 5, 5, 7, 1, 3});
  EXPECT_EQ(rig_.drives[0]->pending(), 2U);
  EXPECT_THAT(take_all(stream, 1, 5), ElementsAre(0, 1, 3, 5, 7));
  EXPECT_THAT(pages_read_, ElementsAre(13, 11, 8, 9, 15));
  EXPECT_EQ(stream.counters().expert_bytes_read, 5 * catalogue_.experts[0][0].size_bytes);
  EXPECT_EQ(stream.counters().drives[0].layers_finished_last, 1U);
  EXPECT_EQ(stream.take_usage().at(1, 5), 3U);
  EXPECT_EQ(stream.take_usage().at(1, 5), 0U);
}

TEST_F(Stream, UsesARightGuessAndCountsAWrongOne) {
  ExpertStream stream = open({.read_ahead = 2});
  stream.read_ahead(1, Experts{6, 2});
  serve();
  stream.request(1, Experts{4, 6});
  EXPECT_THAT(take_all(stream, 1, 2), ElementsAre(4, 6));
  EXPECT_THAT(pages_read_, ElementsAre(14, 10, 12));
  EXPECT_EQ(stream.counters().read_ahead_precision(), 0.5);
  EXPECT_EQ(stream.counters().bytes_read_in_vain, catalogue_.experts[0][0].size_bytes);
}

TEST_F(Stream, NeverTakesAnotherLayersGuess) {
  ExpertStream stream = open({});
  stream.read_ahead(1, Experts{6, 2});
  stream.request(0, Experts{2, 6});
  EXPECT_THAT(take_all(stream, 0, 2), ElementsAre(2, 6));
}

TEST_F(Stream, StopsGuessingWhereGuessesAreWrong) {
  ExpertStream stream = open({});
  for (int pass = 0; pass < 30; ++pass) {
    pages_read_.clear();
    stream.read_ahead(1, Experts{6, 7});
    stream.request(1, Experts{0, 1});
    take_all(stream, 1, 2);
    if (pass == 0) {
      EXPECT_THAT(pages_read_, ElementsAre(14, 15, 8, 9));
    }
  }
  EXPECT_THAT(pages_read_, ElementsAre(8, 9));
}

TEST_F(Stream, NeitherReadsNorGuessesWhatIsCached) {
  ExpertStream stream = open({.cache_slots = 2});
  stream.request(1, Experts{2, 3});
  take_all(stream, 1, 2);
  pages_read_.clear();
  stream.read_ahead(1, Experts{2, 3});
  stream.request(1, Experts{3, 4});
  EXPECT_THAT(take_all(stream, 1, 2), ElementsAre(3, 4));
  EXPECT_THAT(pages_read_, ElementsAre(12));
  EXPECT_EQ(stream.counters().hit_rate(), 0.25);

  stream.resize_cache(0);
  stream.request(1, Experts{3, 4});
  EXPECT_THAT(take_all(stream, 1, 2), ElementsAre(3, 4));
  EXPECT_THAT(pages_read_, ElementsAre(12, 11, 12));
}

TEST_F(Stream, ACacheThatShrinksMovesItsExpertsOutOfTheSlabsThatGo) {
  const BufferPool pool(ReadScheduler::buffer_bytes_for(expert_layout(config_.moe).size_bytes), 2);
  ExpertStream stream = open({.buffers = 2, .cache_slots = 16, .pool = pool});
  for (const size_t layer : {0, 1}) {
    for (uint32_t expert = 0; expert < 8; expert += 2) {
      stream.request(layer, Experts{expert, expert + 1});
      take_all(stream, layer, 2);
    }
  }
  stream.resize_cache(6);
  std::set<const HostMemory*> slabs;
  for (uint32_t index = 0; index < 16; ++index) {
    const Landed* held = stream.find_cached({index / 8, index % 8});
    if (held == nullptr) continue;
    EXPECT_TRUE(text_of(held->bytes) == rig_.file.bytes_in(catalogue_.experts[index / 8][index % 8]));
    EXPECT_FALSE(pool.has_given_up(*held->buffer));
    slabs.insert(&held->buffer->whole());
  }
  EXPECT_GE(slabs.size(), 3U);
}

TEST(BufferPool, ASlabThatWasGivenUpEndsWithItsLastBuffer) {
  const BufferPool pool(kPageBytes, 8);
  std::vector<std::shared_ptr<HostMemory>> buffers(16);
  for (auto& buffer : buffers) buffer = pool.take();
  auto pin = std::make_shared<int>();
  buffers.back()->whole().set_pin(pin);
  EXPECT_FALSE(pool.trim(12));
  EXPECT_TRUE(pool.trim(4));
  buffers.resize(9);
  EXPECT_EQ(pin.use_count(), 2);
  buffers.clear();
  EXPECT_EQ(pin.use_count(), 1);
}

TEST_F(Stream, AdvisorTrustsAnExpertThatSeveralRowsPredict) {
  const std::vector<Guess> guesses = ReadAheadAdvisor(config_).advise(0, Experts{1, 5, 2, 5, 3, 5});
  ASSERT_EQ(guesses.size(), 4U);
  EXPECT_EQ(guesses[0].expert, 5U);
}

}  // namespace
}  // namespace millrace
