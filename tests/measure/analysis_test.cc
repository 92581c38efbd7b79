#include <algorithm>
#include <numeric>

#include "measure/drive_survey.h"
#include "support/files.h"

namespace millrace {
namespace {

using ::testing::IsEmpty;
using ::testing::Not;
using Drives = std::vector<size_t>;

// Drives whose links divide their rate in proportion to demand.
struct Machine {
  std::vector<double> rates;
  std::vector<std::pair<Drives, double>> links;
  size_t trials = 0;

  std::vector<double> read(const Drives& active) {
    ++trials;
    std::vector<double> demand(rates.size());
    for (const size_t drive : active) demand[drive] = rates[drive];
    for (const auto& [members, limit] : links) {
      double sum = 0;
      for (const size_t drive : members) sum += demand[drive];
      for (const size_t drive : members) demand[drive] *= sum > limit ? limit / sum : 1;
    }
    std::vector<double> result(active.size());
    std::ranges::transform(active, result.begin(), [&](size_t drive) { return demand[drive]; });
    return result;
  }

  std::vector<SharedLink> find(const std::vector<double>& together_rates) {
    trials = 0;
    return find_shared_links(rates, together_rates, [&](const Drives& active) { return read(active); });
  }

  std::vector<Drives> groups() {
    Drives all(rates.size());
    std::iota(all.begin(), all.end(), 0);
    std::vector<Drives> found;
    for (const SharedLink& link : find(read(all))) found.push_back(link.drives);
    EXPECT_LE(trials, rates.size() * (rates.size() + 1));
    return found;
  }
};

TEST(SharedLinks, IndependentDrivesNeedNoFurtherTrial) {
  Machine machine{{13.6, 7.1, 5.7}, {}};
  EXPECT_THAT(machine.find({13.0, 6.5, 5.8}), IsEmpty());
  EXPECT_EQ(machine.trials, 0);
}

TEST(SharedLinks, FindsTwoSlowDrivesThatHardlyShowInTheSum) {
  Machine machine{{1, 13.6, 1}, {{{0, 2}, 1.2}}};
  const std::vector<SharedLink> links = machine.find({0.6, 13.6, 0.6});
  ASSERT_EQ(links.size(), 1);
  EXPECT_THAT(links[0].drives, ElementsAre(0, 2));
  EXPECT_DOUBLE_EQ(links[0].alone_rate, 2);
  EXPECT_DOUBLE_EQ(links[0].together_rate, 1.2);
}

TEST(SharedLinks, TellsTwoLinksApart) {
  Machine machine{{3, 3, 7, 3, 3}, {{{0, 3}, 3}, {{1, 4}, 4}}};
  EXPECT_THAT(machine.groups(), ::testing::UnorderedElementsAre(Drives{0, 3}, Drives{1, 4}));
}

TEST(SharedLinks, FindsAllOnALinkWhateverItsRoom) {
  for (const double limit : {3, 6, 9}) {
    Machine machine{{3, 3, 7, 3, 3}, {{{0, 1, 3, 4}, limit}}};
    EXPECT_THAT(machine.groups(), ElementsAre(Drives{0, 1, 3, 4})) << limit;
  }
}

TEST(SharedLinks, ADisturbedTrialIsNoLink) {
  Machine machine{{7, 7, 7}, {}};
  EXPECT_THAT(machine.find({3, 7, 4}), IsEmpty());
}

TEST(SharedLinks, ADriveThatGrewHotIsNoLink) {
  Machine machine{{7, 7, 7}, {{{1}, 2}}};
  EXPECT_THAT(machine.groups(), IsEmpty());
}

TEST(DriveLimits, FollowFromTheReleasedSizes) {
  const DriveLimits limits = drive_limits(released_config(), 33.5e9);
  EXPECT_EQ(limits.token_bytes, uint64_t{92} * 16 * 17'547'264);
  EXPECT_EQ(limits.prompt_bytes, uint64_t{92} * 896 * 17'547'264);
  EXPECT_NEAR(limits.tokens_per_second, 1.297, 0.001);
  EXPECT_NEAR(limits.prompt_seconds, 43.18, 0.01);
}

DriveSurvey survey_of(std::initializer_list<std::pair<const char*, double>> together_rates) {
  DriveSurvey survey;
  for (const auto& [folder, rate] : together_rates) {
    SurveyedDrive& drive = survey.drives.emplace_back();
    drive.folder = folder;
    drive.sample_bytes = kDefaultSampleBytes;
    drive.alone_bytes_per_second = 2 * rate;
    drive.together_bytes_per_second = rate;
  }
  return survey;
}

TEST(DriveReport, ThePlaceCommandIsQuotedAndNoRateRoundsToZero) {
  EXPECT_EQ(place_command(survey_of({{"/mnt/a", 13.64e9}, {"/mnt/it's $HOME", 7.1e9}, {"-b", 1.234e6}})),
            R"(millrace place --model-root DIR --drive /mnt/a=13.6 --drive '/mnt/it'\''s $HOME'=7.10)"
            " --drive ./-b=0.00123");
}

TEST(DriveReport, NamesALinkAndTakesItsLimitsFromTheJointRate) {
  DriveSurvey survey = survey_of({{"a", 1e9}, {"b", 1e9}, {"c", 1e9}});
  EXPECT_THAT(format_survey(survey), HasSubstr("found no shared link"));
  survey.links.push_back({{{0, 1, 2}, 6e9, 3e9}, "USB hub 2-1"});
  EXPECT_THAT(format_survey(survey),
              AllOf(HasSubstr("'a', 'b' and 'c' slow each other: 3.00 GB/s together, against 6.00 GB/s"),
                    HasSubstr("behind USB hub 2-1"), HasSubstr("not a run"), HasSubstr("at most 0.116 tokens/s"),
                    HasSubstr("at least 8 min 2 s"), Not(HasSubstr("Caution")), Not(HasSubstr("no shared link"))));
  EXPECT_THAT(format_survey_json(survey), AllOf(HasSubstr(R"("drives":[0,1,2])"), HasSubstr("USB hub 2-1")));
}

TEST(DriveReport, SaysWhenACacheMayHaveAnswered) {
  DriveSurvey survey = survey_of({{"a", 1e9}});
  for (const auto& [caching, words] : {std::pair{Caching::kDropped, "page cache was dropped"},
                                       {Caching::kOutOfReach, "cannot be bypassed"},
                                       {Caching::kMemoryOnly, "tmpfs"}}) {
    survey.drives[0].caching = caching;
    EXPECT_THAT(format_survey(survey), HasSubstr(words));
  }
}

}  // namespace
}  // namespace millrace
