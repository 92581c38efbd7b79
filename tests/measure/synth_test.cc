#include "measure/synth/synth.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <cmath>
#include <csignal>
#include <cstdio>
#include <map>
#include <set>
#include <sstream>

#include "base/cancellation.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "storage/checkpoint/catalogue.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/checkpoint/shard_folder.h"
#include "support/files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

ModelConfig narrow_config(size_t layers = 2, size_t vocab_size = 512) {
  return resized_config(read_config(golden_path("tiny")), layers, 4, vocab_size);
}

std::map<std::string, std::string> shards_of(const fs::path& root) {
  std::map<std::string, std::string> shards;
  for (const std::string& name : ShardFolder(root).find().present) shards[name] = read_bytes(root / name);
  return shards;
}

std::vector<float> read_floats(const SafetensorsFile& file, const std::string& name) {
  if (file.tensor(name).dtype == "F32") return file.read<float>(name);
  std::vector<float> values;
  for (const uint16_t bits : file.read<uint16_t>(name)) values.push_back(bf16_to_float(bits));
  return values;
}

double mean_power(const std::vector<float>& values, int power) {
  double sum = 0;
  for (const float value : values) sum += std::pow(value, power);
  return sum / static_cast<double>(values.size());
}

uint64_t released_shard_bytes(size_t number) {
  const std::map<size_t, uint64_t> singles = {{1, 2341216112}, {94, 4697664072}, {95, 92289328}, {96, 802448352}};
  if (singles.contains(number)) return singles.at(number);
  if (number % 4 == 0 || number == 93) return number <= 10 ? 16567501776 : 16567507176;
  return number <= 10 ? 16990911504 : 16990916912;
}

TEST(Synth, SparseFullSizeHasTheReleasedLayout) {
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {.config = resized_config(released_config(), 93, 896, 163840), .sparse = true});
  ASSERT_EQ(read_config(folder.path()), released_config());
  const Stopwatch stopwatch;
  const Catalogue catalogue = read_catalogue(folder.path(), released_config());
  fmt::print("catalogued in {}, peak memory {}\n", format_duration(stopwatch.seconds()),
             format_bytes(peak_resident_bytes()));
  EXPECT_EQ(catalogue.tensor_count, 497220U);
  ASSERT_EQ(catalogue.shards.size(), 96U);
  for (size_t shard = 0; shard < 96; ++shard)
    EXPECT_EQ(catalogue.shards[shard].size_bytes, released_shard_bytes(shard + 1));
  EXPECT_EQ(fs::file_size(folder / "model.safetensors.index.json"), 59764096U);
  // Expert 100 is the fourth in string order.
  EXPECT_EQ(catalogue.experts[1][100].offset, 8 + 818696 + 1267744256 + uint64_t{3} * 17547264);

  struct stat status {};
  ASSERT_EQ(::stat((folder / "model-00002-of-000096.safetensors").c_str(), &status), 0);
  EXPECT_LT(status.st_blocks * 512, 100'000'000);
}

TEST(Synth, SparseFullSizeHasTheReleasedLayoutOfK31) {
  const TemporaryFolder folder;
  const ModelConfig pro = released_config(ModelFamily::kK31Pro);
  synthesize_checkpoint(folder.path(), {.config = pro, .sparse = true});
  const Catalogue catalogue = read_catalogue(folder.path(), pro);
  EXPECT_EQ(catalogue.tensor_count, 497340U);
  uint64_t total_bytes = 0;
  for (const auto& shard : catalogue.shards) total_bytes += shard.size_bytes;
  EXPECT_EQ(total_bytes, 1'561'293'160'568U);
  EXPECT_EQ(catalogue.shards[3].size_bytes, 16'582'379'656U);
  EXPECT_EQ(catalogue.shards[11].size_bytes, 16'582'385'056U);
  EXPECT_EQ(fs::file_size(folder / "model.safetensors.index.json"), 59'776'878U);
}

TEST(Synth, PlacesTensorsAsTheReleasedIndexDoes) {
  if (!released_files()) GTEST_SKIP() << "set MILLRACE_K3_FILES";
  // The index has its own order, so compare sums of hashes.
  const std::hash<std::string_view> hash;
  size_t planned = 0;
  for (size_t shard = 0; shard < 96; ++shard) {
    const ShardPlan plan = plan_shard(released_config(), shard);
    for (const TensorSpec& tensor : plan.tensors) planned += hash(tensor.name + R"(": ")" + plan.file_name);
  }
  size_t released = 0;
  FILE* index = ::popen(R"(gzip -dcf "$MILLRACE_K3_FILES"/model.safetensors.index.json*)", "r");
  ASSERT_NE(index, nullptr);
  for (std::array<char, 256> buffer{}; std::fgets(buffer.data(), buffer.size(), index) != nullptr;) {
    const std::string_view line = buffer.data();
    const size_t begin = line.find('"') + 1;
    if (line.find(".safetensors") != std::string_view::npos)
      released += hash(line.substr(begin, line.rfind('"') - begin));
  }
  ASSERT_EQ(::pclose(index), 0);
  EXPECT_EQ(planned, released);
}

TEST(Synth, OrdersTensorsAsTheGoldensDo) {
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {read_config(golden_path("odd"))});
  const std::string index = read_bytes(folder / "model.safetensors.index.json");
  for (const std::string& name : ShardFolder(golden_path("odd")).find().present) {
    const SafetensorsFile golden(golden_path("odd") / name);
    const SafetensorsFile made(folder / name);
    ASSERT_EQ(made.tensors().size(), golden.tensors().size());
    EXPECT_EQ(made.tensors()[0].offset % 8, 0U);
    for (size_t place = 0; place < golden.tensors().size(); ++place) {
      const StoredTensor& tensor = golden.tensors()[place];
      EXPECT_EQ(made.tensors()[place].name, tensor.name);
      EXPECT_EQ(made.tensors()[place].dtype, tensor.dtype);
      EXPECT_NE(index.find(fmt::format(R"("{}": "{}")", tensor.name, name)), std::string::npos);
    }
  }
}

TEST(Synth, RandomConfigsReadBack) {
  const TemporaryFolder folder;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const auto size = [&](size_t highest) -> size_t { return 1 + random.below(highest); };
    const auto real = [&] { return static_cast<float>(0.01 + 0.9 * random.uniform()); };
    ModelConfig config{size(50),
                       2 + size(700),
                       size(99),
                       {},
                       0,
                       size(50),
                       size(4),
                       real(),
                       real(),
                       real(),
                       {size(4), size(20), size(5), -real()},
                       {size(4), size(20), size(20), size(20), size(20), size(20)},
                       {2 + size(12), size(3), size(3), 32 * size(2), 32 * size(2), real()}};
    for (size_t left = size(4); left > 0; --left)
      config.attention.push_back(size(2) == 1 ? AttentionKind::kKda : AttentionKind::kMla);
    config.dense_layers = random.below(config.layers() + 1);
    for (TokenId id = 0; id < seed % 3; ++id) config.stop_tokens.push_back(id);
    synthesize_checkpoint(folder.path(), {config, seed});
    ASSERT_EQ(read_config(folder.path()), config) << seed;
    EXPECT_EQ(read_catalogue(folder.path(), config).shards.size(), config.layers() + 1);
    EXPECT_EQ(fs::exists(folder / "tiktoken.model"), config.vocab_size >= 512);
  }
}

TEST(Synth, BytesDependOnTheSeedAlone) {
  const TemporaryFolder folder;
  const ModelConfig config = narrow_config(2, 10000);
  synthesize_checkpoint(folder / "a", {config, 7});
  synthesize_checkpoint(folder / "b", {config, 7});
  synthesize_checkpoint(folder / "c", {config, 8});
  EXPECT_TRUE(shards_of(folder / "a") == shards_of(folder / "b"));
  EXPECT_FALSE(shards_of(folder / "a") == shards_of(folder / "c"));

  // What the threads wrote equals what one thread makes, piece after piece.
  const TensorSpec head = outer_tensors(config).front();
  std::vector<uint16_t> alone(head.size_bytes() / 2);
  const std::span bytes = std::as_writable_bytes(std::span(alone));
  for (uint64_t at = 0; at < bytes.size(); at += kSynthPieceBytes) {
    generate_weights(config, 7, head, at, bytes.subspan(at, std::min<uint64_t>(kSynthPieceBytes, bytes.size() - at)));
  }
  EXPECT_TRUE(SafetensorsFile(folder / "a" / shard_file_name(3, 3)).read<uint16_t>(head.name) == alone);
  EXPECT_FALSE(std::equal(bytes.begin(), bytes.begin() + 64, bytes.begin() + kSynthPieceBytes));
}

TEST(Synth, WeightsKeepActivationsNearOne) {
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {narrow_config()});
  const SafetensorsFile first(folder / shard_file_name(1, 3));
  const auto floats = [&](const char* suffix) { return read_floats(first, layer_tensor_name(0, suffix)); };
  const std::vector<float> matrix = floats("mlp.down_proj.weight");
  const double variance = mean_power(matrix, 2);
  EXPECT_NEAR(mean_power(matrix, 1), 0, 0.002);
  EXPECT_NEAR(variance * 256, 1, 0.03);
  EXPECT_NEAR(mean_power(matrix, 4) / (variance * variance), 2.7, 0.1);  // Uniform values would give 1.8.
  EXPECT_NE(floats("mlp.gate_proj.weight"), floats("mlp.up_proj.weight"));
  EXPECT_NEAR(mean_power(floats("input_layernorm.weight"), 1), 1, 0.04);
  const std::vector<float> rates = floats("self_attn.A_log");
  EXPECT_NE(rates[2], 0);
  EXPECT_EQ(std::vector(rates.begin() + 3, rates.end()), std::vector<float>(125));

  const SafetensorsFile second(folder / shard_file_name(2, 3));
  const auto codes = second.read<uint8_t>(expert_tensor_name(1, 0, "w1.weight_packed"));
  const auto scales = second.read<uint8_t>(expert_tensor_name(1, 0, "w1.weight_scale"));
  EXPECT_EQ(std::set(scales.begin(), scales.end()).size(), 3U);
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  std::vector<float> weights(codes.size());
  for (size_t at = 0; at < codes.size(); ++at)
    weights[at] = std::ldexp(kMagnitudes[codes[at] & 7], scales[at / 16] - 127);
  EXPECT_THAT(mean_power(weights, 2) * 64, AllOf(::testing::Gt(0.5), ::testing::Lt(2)));
}

TEST(Synth, TokenizerExtendsTheGoldenOne) {
  const std::string golden = read_bytes(golden_path("tiny/tiktoken.model"));
  EXPECT_EQ(format_tiktoken_model(512), golden);
  EXPECT_EQ(format_tiktoken_model(514), golden + "IGE= 256\nIGI= 257\n");

  std::istringstream lines(format_tiktoken_model(30000));
  std::set<std::string> tokens;
  size_t rank = 0;
  for (std::string token; lines >> token >> rank; tokens.insert(token)) ASSERT_EQ(rank, tokens.size());
  EXPECT_EQ(tokens.size(), 30000U - 256);

  const auto without_spaces = [](std::string text) {
    std::erase_if(text, [](char character) { return character == ' ' || character == '\n'; });
    return text;
  };
  EXPECT_EQ(without_spaces(format_tokenizer_config(512)),
            without_spaces(read_bytes(golden_path("tiny/tokenizer_config.json"))));
  EXPECT_THAT(format_tokenizer_config(163840), HasSubstr(R"("163586": {"content": "<|end_of_msg|>")"));
}

TEST(Synth, ResizesAConfigWithinTheLimits) {
  const ModelConfig config = resized_config(released_config(), 6, 5, 600);
  EXPECT_EQ(config.attention, read_config(golden_path("odd")).attention);
  EXPECT_EQ(config.moe.experts_per_token, 5U);
  EXPECT_THAT(config.stop_tokens, ElementsAre(346));
  EXPECT_THAT(error_of([&] { resized_config(config, 0, 5, 600); }), HasSubstr("0 layers; choose from 1 to 512"));
  EXPECT_THAT(error_of([&] { resized_config(config, 1, 16385, 600); }), HasSubstr("16385 experts"));
  EXPECT_THAT(error_of([&] { resized_config(config, 1, 5, 511); }), HasSubstr("511 tokens"));
  const TemporaryFolder folder;
  EXPECT_THAT(error_of([&] { synthesize_checkpoint(folder / "out", {}); }), HasSubstr("hidden_size' is 0"));
  EXPECT_FALSE(fs::exists(folder / "out"));
}

TEST(Synth, ReportsProgressToTheEnd) {
  const TemporaryFolder folder;
  std::vector<uint64_t> left;
  synthesize_checkpoint(folder.path(), {narrow_config()},
                        [&](uint64_t done, uint64_t total) { left.push_back(total - done); });
  ASSERT_GT(left.size(), 2U);
  EXPECT_TRUE(std::is_sorted(left.rbegin(), left.rend()));
  EXPECT_EQ(left.back(), 0U);
}

TEST(Synth, OverwritesNothingButItsOwnOutput) {
  const TemporaryFolder folder;
  const auto error_in = [](const fs::path& path) {
    return error_of([&] { synthesize_checkpoint(path, {narrow_config()}); });
  };
  fs::copy(golden_path("tiny"), folder / "real");
  EXPECT_THAT(error_in(folder / "real"), HasSubstr("holds 'config.json', which synth did not write"));
  EXPECT_TRUE(shards_of(folder / "real") == shards_of(golden_path("tiny")));

  ASSERT_EQ(error_in(folder / "own"), "no error");
  write_bytes(folder / "own/notes.txt", "mine");
  EXPECT_THAT(error_in(folder / "own"), HasSubstr("notes.txt"));
  EXPECT_THAT(error_in(folder / "own/notes.txt"), HasSubstr("cannot create the folder"));
  fs::remove(folder / "own/notes.txt");
  ASSERT_EQ(error_in(folder / "own"), "no error");

  // A real shard that is copied over a synthetic one has the same name and size.
  const fs::path shard = folder / "own" / shard_file_name(2, 3);
  fs::last_write_time(shard, fs::last_write_time(shard) + std::chrono::minutes(1));
  EXPECT_THAT(error_in(folder / "own"), HasSubstr(shard_file_name(2, 3)));
}

TEST(Synth, RefusesAFolderInUse) {
  const TemporaryFolder folder;
  std::string second_run;
  synthesize_checkpoint(folder.path(), {narrow_config()}, [&](uint64_t, uint64_t) {
    second_run = error_of([&] { synthesize_checkpoint(folder.path(), {narrow_config()}); });
  });
  EXPECT_THAT(second_run, HasSubstr("another process is writing"));
}

TEST(Synth, ChecksFreeSpaceBeforeRemovingAnything) {
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {narrow_config()});
  ModelConfig petabytes = resized_config(narrow_config(), 100, 200, 512);
  petabytes.moe.latent_width = petabytes.moe.inner_width = kMaxWidth;
  petabytes.moe.shared_experts = 1;
  const ByteProgress never_starts = [](uint64_t, uint64_t) { throw Cancelled(); };
  EXPECT_THAT(error_of([&] { synthesize_checkpoint(folder.path(), {petabytes}, never_starts); }),
              HasSubstr("needs 2.17 PB"));
  EXPECT_EQ(read_catalogue(folder.path(), read_config(folder.path())).shards.size(), 3U);
}

TEST(Synth, LeavesNothingAfterAFailedWrite) {
  const TemporaryFolder folder;
  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small{100'000, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  const std::string error = error_of([&] { synthesize_checkpoint(folder.path(), {narrow_config()}); });
  ::setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(error, HasSubstr("cannot write"));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(SynthDeathTest, AKillLeavesNothingThatOpens) {
  const TemporaryFolder folder;
  synthesize_checkpoint(folder.path(), {narrow_config()});
  const ByteProgress kill_at_end = [](uint64_t done, uint64_t total) {
    if (done == total) std::raise(SIGKILL);
  };
  EXPECT_EXIT(synthesize_checkpoint(folder.path(), {narrow_config(), 1}, kill_at_end),
              ::testing::KilledBySignal(SIGKILL), "");
  EXPECT_THAT(error_of([&] { read_config(folder.path()); }), HasSubstr("has no config.json"));
  synthesize_checkpoint(folder.path(), {narrow_config(1)});
  EXPECT_THAT(list_folder(folder.path()), ::testing::Each(::testing::Not(HasSubstr("partial"))));
  EXPECT_EQ(read_catalogue(folder.path(), read_config(folder.path())).shards.size(), 2U);
}

}  // namespace
}  // namespace millrace
