// How much faster the demo model decodes with drafts, behind emulated drives.
#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "benchmarks.h"
#include "engine/scheduler.h"
#include "engine/text/chat_request.h"
#include "measure/benchmark.h"
#include "measure/emulation/emulated_drive.h"

namespace millrace {
namespace {

// Reading a token's experts then takes over ten times its arithmetic, as with the released model behind SSDs.
constexpr double kDriveBytesPerSecond = 15e6;
constexpr size_t kDrives = 2;
constexpr size_t kMostNewTokens = 400;
constexpr size_t kReplyRounds = 3;

struct Total {
  PhaseStats plain;
  PhaseStats drafted;
};

// Each reply has an engine of its own, so that it starts with no record of accepted drafts, as in `run`.
Generation reply_behind_slow_drives(const StoredModel& model, const std::filesystem::path& root, DraftMode mode,
                                    const GenerationRequest& request) {
  std::vector<std::unique_ptr<Drive>> drives = make_drives(*model.map);
  struct SlowAfterPrompt final : GenerationObserver {
    std::vector<EmulatedDrive*> drives;
    void on_token(TokenId /*token*/) override {
      for (EmulatedDrive* drive : std::exchange(drives, {}))
        drive->set_speed(kDriveBytesPerSecond, kEmulatedLatencySeconds);
    }
  } observer;
  observer.drives = emulate_in_place(drives);
  Engine engine({.model_root = root, .device = "cpu", .threads = 1, .streaming = {.cache_bytes = 0}, .drafts = {mode}},
                model, std::move(drives), Cancellation::never(), {});
  return Generator(engine).generate(request, observer);
}

// Each round decodes without drafts and then with them. Returns the round with the median speed-up.
Total compare(const StoredModel& model, const std::filesystem::path& root, const GenerationRequest& request) {
  std::vector<Total> rounds;
  for (size_t round = 0; round < kReplyRounds; ++round) {
    const Generation plain = reply_behind_slow_drives(model, root, DraftMode::kOff, request);
    const Generation drafted = reply_behind_slow_drives(model, root, DraftMode::kAuto, request);
    if (drafted.ids != plain.ids) fail("drafts changed a reply; report this");
    rounds.push_back({plain.stats.decode, drafted.stats.decode});
  }
  std::sort(rounds.begin(), rounds.end(), [](const Total& left, const Total& right) {
    return left.plain.seconds / left.drafted.seconds < right.plain.seconds / right.drafted.seconds;
  });
  return rounds[kReplyRounds / 2];
}

}  // namespace

void report_demo_drafts(const std::filesystem::path& demo, const std::filesystem::path& prompts) {
  StoredModel model = open_stored_model(demo);
  model.map = emulate_striping(model, std::vector(kDrives, kDriveBytesPerSecond), 1, {});
  const Tokenizer tokenizer = Tokenizer::load(demo);
  std::map<std::string, Total> totals;
  std::istringstream lines(read_text_file(prompts, kMiB));
  for (std::string line; std::getline(lines, line);) {
    const Json entry = parse_json(line, quote_path(prompts));
    const GenerationRequest request{
        .prompt = encode_chat(tokenizer, chat_request_from(entry["request"])),
        .max_new_tokens = kMostNewTokens,
        .sampling = {.temperature = entry["sampled"].text == "true" ? 1.0 : 0.0, .seed = line.size()}};
    const Total one = compare(model, demo, request);
    Total& total = totals[entry["kind"].text];
    total = {total.plain + one.plain, total.drafted + one.drafted};
  }
  fmt::print("The demo model behind {} EMULATED drives of {}, with no expert cache; decoding with --draft auto\n",
             kDrives, format_rate(kDriveBytesPerSecond));
  for (const auto& [kind, total] : totals) {
    const PhaseStats& drafted = total.drafted;
    print_ratio(total.plain.seconds / drafted.seconds,
                fmt::format("{} ({} tokens, {:.0f} a second plain; {:.1f} a pass, {} of {} drafts accepted)", kind,
                            drafted.tokens(), ratio(total.plain.tokens(), total.plain.seconds),
                            ratio(drafted.tokens(), drafted.passes), drafted.accepted, drafted.drafted));
  }
}

}  // namespace millrace
