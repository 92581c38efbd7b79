// Images within prompts: their logits, their memory and their saved states.
#include "../text/fixtures.h"
#include "../transcript.h"
#include "engine/images/image_reader.h"
#include "support/backends.h"
#include "support/fake_gpu.h"

namespace millrace {
namespace {

class ImagePrompts : public testing::TestWithParam<BackendKind> {
 protected:
  static constexpr TokenId kPad = 277;

  static EngineOptions options_on(const BackendKind& kind) {
    return {.model_root = golden_path("vision"),
            .threads = 2,
            .memory_bytes = 2 * kGiB,
            .gpu_memory_bytes = kind.has_link ? std::optional(kGiB) : std::nullopt,
            .drafts = {DraftMode::kOff},
            .make_backend = kind.make};
  }

  std::shared_ptr<const Image> picture(const std::string& name) {
    return reader_.read(read_bytes(golden_path("pictures") / name), {});
  }

  static GenerationRequest request_for(const Tokens& ids, const std::vector<std::shared_ptr<const Image>>& images) {
    ChatPrompt prompt = place_images(ids, images);
    return {.prompt = prompt.ids, .max_new_tokens = 2, .images = prompt.images};
  }

  GenerationRequest request_of(const Json& golden) {
    std::vector<std::shared_ptr<const Image>> images;
    for (const Json& name : golden["images"].items) images.push_back(picture(name.text));
    GenerationRequest request = request_for(ids_in(golden["ids"]), images);
    request.max_new_tokens = golden["greedy"].items.size();
    request.logits_for_prompt = true;
    return request;
  }

  ImageReader reader_{golden_path("vision")};
};
MILLRACE_TEST_ON_EVERY_PROCESSOR(ImagePrompts);

TEST_P(ImagePrompts, GiveTheGoldenLogitsWhereverPassesEnd) {
  Engine engine(options_on(GetParam()));
  EngineOptions narrow_options = options_on(backend_kinds().front());
  narrow_options.pass_rows = 5;
  Engine narrow(narrow_options);
  size_t images = 0;
  for (const Json& golden : golden_cases("vision.prompts.jsonl")) {
    if (is_true(golden["as_stored"])) continue;
    SCOPED_TRACE(golden["name"].text);
    const GenerationRequest request = request_of(golden);
    images += request.images.size();
    const Transcript seen = generate_cold(engine, request);
    const Table expected = golden_table("vision", golden["name"].text + ".logits");
    EXPECT_EQ(seen.result.ids, ids_in(golden["greedy"]));
    EXPECT_TRUE(all_within(1e-3, slice(seen.logits, seen.logits.size() - expected.size(), expected.size()), expected));
    EXPECT_TRUE(same_bits(generate_cold(narrow, request).logits, seen.logits));
  }
  EXPECT_EQ(images, 18);
  EXPECT_EQ(narrow.images().computed_images(), images);
}

TEST_P(ImagePrompts, ASavedPrefixServesTheSamePictureAndNoOtherOfItsSize) {
  const TemporaryFolder folder;
  EngineOptions options = options_on(GetParam());
  Engine cold(options);
  options.prefixes = {folder.path(), kGiB};
  const GenerationRequest first = request_for({1, 2, kPad, 3}, {picture("alpha.png")});
  {
    Engine engine(options);
    generate_cold(engine, first);
  }
  Engine restarted(options);
  const GenerationRequest later = request_for({1, 2, kPad, 3, 4, 5}, {picture("alpha.png")});
  const Transcript resumed = generate_cold(restarted, later);
  EXPECT_EQ(resumed.result.stats.reused_tokens, first.prompt.size());
  EXPECT_EQ(restarted.images().computed_images(), 0);
  EXPECT_TRUE(same_bits(resumed.logits, generate_cold(cold, later).logits));

  const GenerationRequest twin = request_for({1, 2, kPad, 3, 4, 5}, {picture("photo.jpg")});
  ASSERT_EQ(twin.prompt, later.prompt);
  // With saved states, and with the state that a conversation holds.
  for (Engine* engine : {&restarted, &cold}) {
    Generator generator(*engine);
    GenerationRequest before = first;
    before.expect_follow_up = true;
    generate(generator, before);
    const Transcript seen = generate(generator, twin);
    EXPECT_EQ(seen.result.stats.reused_tokens, 0);
    EXPECT_FALSE(same_bits(seen.logits, resumed.logits));
  }
}

using ImageBudgets = ImagePrompts;

// The GPU has just its budget, so an allocation beyond it fails.
TEST_F(ImageBudgets, AnImageIsRefusedByThePlanOrFitsTheGpu) {
  const auto engine_with = [](uint64_t gpu_bytes) {
    EngineOptions options = options_on(backend_kinds().front());
    options.make_backend = [=](size_t threads, const Cancellation& cancellation) {
      return std::make_unique<FakeGpu>(threads, cancellation, gpu_bytes);
    };
    return std::make_unique<Engine>(options);
  };
  const std::unique_ptr<Engine> ample = engine_with(kGiB);
  const GenerationRequest request =
      request_for({1, kPad, kPad, 2, kPad}, {picture("big.png"), picture("grey.png"), picture("wide.png")});
  const Table expected = generate_cold(*ample, request).logits;
  std::vector<bool> refusals;
  for (uint64_t more_bytes = 0; more_bytes < 16 * kMiB; more_bytes = 2 * more_bytes + 50'000) {
    const std::unique_ptr<Engine> engine = engine_with(*ample->plan().minimum.gpu_bytes + more_bytes);
    const std::string error =
        error_of([&] { EXPECT_TRUE(same_bits(generate_cold(*engine, request).logits, expected)); });
    refusals.push_back(error != "no error");
    EXPECT_THAT(error, testing::AnyOf("no error", HasSubstr("scale it down, or raise --gpu-memory")));
    EXPECT_EQ(generate_cold(*engine, {.prompt = {1, 2}, .max_new_tokens = 1}).logits.size(), 1);
  }
  EXPECT_TRUE(std::ranges::is_sorted(refusals, std::greater()));
  EXPECT_FALSE(refusals.back());
}

TEST_F(ImageBudgets, OneThatMemoryCannotHoldIsRefusedBeforeAnyWork) {
  Engine engine(options_on(backend_kinds().front()));
  Image huge = *picture("dot.png");
  huge.backend_bytes = 3 * kGiB;
  EXPECT_THAT(error_of([&] { generate_cold(engine, request_for({kPad}, {std::make_shared<Image>(huge)})); }),
              HasSubstr("scale it down, or raise --memory"));
  EXPECT_EQ(engine.images().computed_images(), 0);
}

}  // namespace
}  // namespace millrace
