// K3.1's DSpark, with random weights, against its formulas as plain float64 loops.
#include <cmath>
#include <map>
#include <numeric>

#include "../transcript.h"
#include "base/floats.h"
#include "engine/drafts/dspark.h"
#include "support/files.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

// A folder with the golden K3.1 and a small drafter for it.
class WindowedDrafter : public testing::TestWithParam<BackendKind> {
 protected:
  using Doubles = std::vector<double>;

  static constexpr size_t kLayers = 2;
  static constexpr size_t kHeads = 6;
  static constexpr size_t kKeyHeads = 2;
  static constexpr size_t kHeadWidth = 8;
  static constexpr size_t kWindow = 10;
  static constexpr TokenId kMask = 500;

  WindowedDrafter() {
    for (const auto& entry : std::filesystem::directory_iterator(golden_path("k3.1")))
      std::filesystem::create_symlink(entry.path(), root_ / entry.path().filename().string());
    std::filesystem::create_directory(folder_);
    write_bytes(folder_ / "config.json", config_text());
    write_weights();
  }

  std::string config_text() const {
    return fmt::format(R"({{"speculators_model_type": "dspark", "aux_hidden_state_layer_ids": [4, 8], "block_size": 7,
        "mask_token_id": 500, "markov_rank": 5, "draft_vocab_size": 512, "markov_head_type": "vanilla",
        "sample_from_anchor": true, "sliding_window_non_causal": false, "transformer_layer_config": {{
        "model_type": "qwen3", "hidden_size": {}, "intermediate_size": 20, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 512, "rms_norm_eps": 1e-5,
        "sliding_window": 10, "use_sliding_window": true, "layer_types": ["sliding_attention", "sliding_attention"],
        "rope_parameters": {{"rope_theta": 10000, "rope_type": "default"}}}}}})",
                       target_.hidden_width);
  }

  void write_weights() {
    std::string header;
    std::vector<uint16_t> data;
    const auto add = [&](const std::string& name, const std::vector<size_t>& shape) {
      const size_t count = shape.back() * (shape.size() > 1 ? shape[0] : 1);
      header += fmt::format(R"(,"{}":{{"dtype":"BF16","shape":{},"data_offsets":[{},{}]}})", name, format_shape(shape),
                            2 * data.size(), 2 * (data.size() + count));
      for (size_t index = 0; index < count; ++index) {
        const double unit = ratio(random_.below(2001), 1000) - 1;
        data.push_back(truncate_to_bf16(static_cast<float>(
            shape.size() > 1 ? 2 * unit / std::sqrt(static_cast<double>(shape.back())) : 1 + unit / 2)));
        weights_[name].push_back(bf16_to_float(data.back()));
      }
    };
    const size_t hidden = target_.hidden_width;
    add("fc.weight", {hidden, 2 * hidden});
    for (const char* name : {"hidden_norm.weight", "norm.weight"}) add(name, {hidden});
    for (const char* name : {"markov_head.markov_w1.weight", "markov_head.markov_w2.weight"}) add(name, {512, 5});
    add("confidence_head.proj.weight", {1, hidden + 5});
    add("confidence_head.proj.bias", {1});
    for (size_t layer = 0; layer < kLayers; ++layer) {
      for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(in_layer(layer, name), {hidden});
      for (const char* name : {"self_attn.q_norm", "self_attn.k_norm"}) add(in_layer(layer, name), {kHeadWidth});
      for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"})
        add(in_layer(layer, name), {kKeyHeads * kHeadWidth, hidden});
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(in_layer(layer, name), {20, hidden});
      add(in_layer(layer, "self_attn.q_proj"), {kHeads * kHeadWidth, hidden});
      add(in_layer(layer, "self_attn.o_proj"), {hidden, kHeads * kHeadWidth});
      add(in_layer(layer, "mlp.down_proj"), {hidden, 20});
    }
    header = "{" + header.substr(1) + "}";
    const uint64_t length = header.size();
    write_bytes(folder_ / "model.safetensors", std::string(reinterpret_cast<const char*>(&length), 8) + header +
                                                   std::string(reinterpret_cast<char*>(data.data()), 2 * data.size()));
    const SafetensorsFile outer(golden_path("k3.1/model-00010-of-000010.safetensors"));
    for (const auto& [name, stored] : {std::pair("embedding", "language_model.model.embed_tokens.weight"),
                                       std::pair("head", "language_model.lm_head.weight")}) {
      for (const uint16_t bits : outer.read<uint16_t>(stored)) weights_[name].push_back(bf16_to_float(bits));
    }
  }

  static std::string in_layer(size_t layer, const char* name) {
    return fmt::format("layers.{}.{}.weight", layer, name);
  }

  static double dot(const Doubles& left, const Doubles& right) {
    return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
  }

  static Doubles sum(Doubles left, const Doubles& right) {
    std::ranges::transform(left, right, left.begin(), std::plus());
    return left;
  }

  Doubles times(const std::string& name, const Doubles& x) const {
    Doubles result;
    for (size_t first = 0; first < weights_.at(name).size(); first += x.size())
      result.push_back(dot(slice(weights_.at(name), first, x.size()), x));
    return result;
  }

  Doubles normalized(const std::string& name, Doubles x) const {
    const double root = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + 1e-5);
    for (size_t index = 0; index < x.size(); ++index) x[index] *= weights_.at(name)[index] / root;
    return x;
  }

  Doubles rotated_head(const std::string& norm, const Doubles& heads, size_t head, size_t position) const {
    const Doubles x = normalized(norm, slice(heads, head * kHeadWidth, kHeadWidth));
    Doubles turned = x;
    for (size_t i = 0, j = kHeadWidth / 2; j < kHeadWidth; ++i, ++j) {
      const double angle = static_cast<double>(position) * std::pow(10000.0, -ratio(2 * i, kHeadWidth));
      turned[i] = x[i] * std::cos(angle) - x[j] * std::sin(angle);
      turned[j] = x[i] * std::sin(angle) + x[j] * std::cos(angle);
    }
    return turned;
  }

  // For the last of `inputs`, which has one for each position.
  Doubles attend(size_t layer, const std::vector<Doubles>& inputs) const {
    const size_t own = inputs.size() - 1;
    Doubles heads;
    for (size_t head = 0; head < kHeads; ++head) {
      const size_t key_head = head / (kHeads / kKeyHeads);
      const Doubles query = rotated_head(in_layer(layer, "self_attn.q_norm"),
                                         times(in_layer(layer, "self_attn.q_proj"), inputs[own]), head, own);
      Doubles mixed(kHeadWidth);
      double total = 0;
      for (size_t seen = own + 1 - std::min(own + 1, kWindow); seen <= own; ++seen) {
        const Doubles key = rotated_head(in_layer(layer, "self_attn.k_norm"),
                                         times(in_layer(layer, "self_attn.k_proj"), inputs[seen]), key_head, seen);
        const double share = std::exp(dot(query, key) / std::sqrt(double{kHeadWidth}));
        const Doubles values = times(in_layer(layer, "self_attn.v_proj"), inputs[seen]);
        for (size_t i = 0; i < kHeadWidth; ++i) mixed[i] += share * values[key_head * kHeadWidth + i];
        total += share;
      }
      for (const double value : mixed) heads.push_back(value / total);
    }
    return times(in_layer(layer, "self_attn.o_proj"), heads);
  }

  Doubles feed_forward(size_t layer, const Doubles& x) const {
    const Doubles input = normalized(in_layer(layer, "post_attention_layernorm"), x);
    Doubles inner = times(in_layer(layer, "mlp.gate_proj"), input);
    const Doubles up = times(in_layer(layer, "mlp.up_proj"), input);
    for (size_t i = 0; i < inner.size(); ++i) inner[i] *= up[i] / (1 + std::exp(-inner[i]));
    return times(in_layer(layer, "mlp.down_proj"), inner);
  }

  // Each row is a draft's logits and then its confidence. Every draft is taken to be the text's next token.
  Table expected_rows(size_t anchor, size_t rows) const {
    std::vector<Table> taps;
    LoadedModel model(golden_path("k3.1"));
    model.logits_of(slice(ids_, 0, anchor), [&](const LayerReport& report) {
      if (report.layer == 3 || report.layer == 7) taps.push_back(download_rows(model.backend(), report.running_sum));
    });
    std::vector<Doubles> context;
    for (size_t position = 0; position < anchor; ++position) {
      Doubles tapped;
      for (const Table& tap : taps) tapped.insert(tapped.end(), tap[position].begin(), tap[position].end());
      context.push_back(normalized("hidden_norm.weight", times("fc.weight", tapped)));
    }
    const size_t hidden = target_.hidden_width;
    std::vector<Doubles> block(rows, slice(weights_.at("embedding"), kMask * hidden, hidden));
    block[0] = slice(weights_.at("embedding"), ids_[anchor] * hidden, hidden);
    for (size_t layer = 0; layer < kLayers; ++layer) {
      std::vector<Doubles> inputs = context;
      for (Doubles& x : block) {
        inputs.push_back(normalized(in_layer(layer, "input_layernorm"), x));
        x = sum(x, attend(layer, inputs));
        x = sum(x, feed_forward(layer, x));
      }
    }
    Table expected;
    for (size_t row = 0; row < rows; ++row) {
      Doubles features = normalized("norm.weight", block[row]);
      const Doubles markov = slice(weights_.at("markov_head.markov_w1.weight"), size_t{5} * ids_[anchor + row], 5);
      Doubles values = sum(times("head", features), times("markov_head.markov_w2.weight", markov));
      append(features, markov);
      const double odds =
          sum(times("confidence_head.proj.weight", features), weights_.at("confidence_head.proj.bias"))[0];
      values.push_back(1 / (1 + std::exp(-odds)));
      expected.emplace_back(values.begin(), values.end());
    }
    return expected;
  }

  // What the drafter makes of a sequence that has taken in the first of `history`.
  Table drafted_rows(Drafter& drafter, Sequence& sequence, size_t rows) const {
    Table drafted;
    const auto draw = [&](std::span<const float> logits, size_t position) {
      drafted.emplace_back(logits.begin(), logits.end());
      return ids_[position];
    };
    const Proposal proposal =
        drafter.propose({std::span(ids_).first(sequence.length() + 1), &sequence, rows, false, draw});
    for (size_t row = 0; row < rows; ++row) drafted.at(row).push_back(static_cast<float>(proposal[row].confidence));
    return drafted;
  }

  TemporaryFolder root_;
  std::filesystem::path folder_ = root_ / "k3-draft-dspark";
  ModelConfig target_ = read_config(golden_path("k3.1"));
  Random random_{5};
  Tokens ids_ = random_tokens(random_, target_, 150);
  std::map<std::string, Doubles> weights_;
};
MILLRACE_TEST_ON_EVERY_PROCESSOR(WindowedDrafter);

TEST_P(WindowedDrafter, FollowsItsFormulasWithinAndBeyondTheWindow) {
  LoadedModel model(root_.path(), GetParam(), 2);
  Dspark dspark(read_dspark_config(folder_, target_), model.model(), model.backend(), open_draft_tensors(folder_), {});
  Sequence sequence = model.new_sequence();
  for (const auto& [anchor, rows] : {std::pair<size_t, size_t>{1, 7}, {6, 7}, {11, 2}, {142, 3}}) {
    // With two wrong drafts, which must leave no trace.
    const Tokens tokens = joined(slice(ids_, sequence.length(), anchor - sequence.length()), {9, 9});
    const std::vector<SequenceRows> shares = {{&sequence, tokens, 0, 2}};
    model.pass(shares, [&](const LayerReport& report) { dspark.follow(shares, report); });
    sequence.keep_provisional(0);
    EXPECT_TRUE(all_within(1e-3, drafted_rows(dspark, sequence, rows), expected_rows(anchor, rows))) << anchor;
  }
}

TEST_P(WindowedDrafter, ChangesNoBitAndItsWindowIsSavedWithAPrefix) {
  const TemporaryFolder saved;
  EngineOptions options{.model_root = root_.path(),
                        .threads = 2,
                        .memory_bytes = 2 * kGiB,
                        .gpu_memory_bytes = GetParam().has_link ? std::optional(kGiB) : std::nullopt,
                        .drafts = {DraftMode::kDspark},
                        .prefixes = PrefixOptions{saved.path(), kGiB},
                        .make_backend = GetParam().make};
  const GenerationRequest request{.prompt = slice(ids_, 0, 40),
                                  .max_new_tokens = 6,
                                  .ignores_stop_tokens = true,
                                  .draft_width = 3,
                                  .prefix_marks = {30}};
  {
    Engine engine(options);
    const Transcript drafted = generate_cold(engine, request);
    EXPECT_GT(drafted.result.stats.decode.drafted, 0U);
    Engine plain({.model_root = golden_path("k3.1"), .device = "cpu", .drafts = {DraftMode::kOff}});
    EXPECT_TRUE(same_bits(drafted.logits, generate_cold(plain, request).logits));
  }
  Engine restarted(options);
  const std::unique_ptr<Drafter> dspark = std::move(restarted.speculator().take_drafters().at(0));
  for (const size_t length : {30, 40}) {
    Sequence sequence = restarted.model().new_sequence();
    Floats logits;
    restarted.saved_prefixes()->restore({std::span(ids_).first(length + 1)}, sequence, target_.vocab_size, logits);
    ASSERT_EQ(sequence.length(), length);
    EXPECT_TRUE(all_within(1e-3, drafted_rows(*dspark, sequence, 3), expected_rows(length, 3))) << length;
  }
}

TEST_F(WindowedDrafter, AnotherArchitectureIsRefusedByItsKey) {
  const auto error_with = [&](const std::string& key, const std::string& value) {
    std::string text = config_text();
    const size_t start = text.find(key) + key.size() + 2;
    write_bytes(folder_ / "config.json", text.insert(start, value + R"(, "was":)"));
    return error_of([&] { read_dspark_config(folder_, target_); });
  };
  for (const auto& [key, value] : {std::pair("markov_head_type", R"("gated")"),
                                   {"sample_from_anchor", "false"},
                                   {"sliding_window_non_causal", "true"},
                                   {"use_sliding_window", "false"},
                                   {"layer_types", R"(["sliding_attention", "full_attention"])"},
                                   {"rope_type", R"("yarn")"},
                                   {"aux_hidden_state_layer_ids", "[0, 4]"}}) {
    EXPECT_THAT(error_with(key, value), HasSubstr(key));
  }
  EXPECT_THAT(error_of([&] { read_dspark_config(demo_path() / "k3-draft-dspark", target_); }),
              HasSubstr("another model"));
}

TEST(DsparkConfig, HasTheFiguresOfK31sDrafter) {
  const DsparkConfig config = dspark_config_for(released_config(ModelFamily::kK31Pro));
  EXPECT_THAT(config.tapped_layers, ElementsAre(75, 79, 83, 87, 91));
  // The file without its header, the table that stays on disk and the vectors.
  EXPECT_EQ(config.weight_bytes(), 4'959'959'810 - 6656 - 2 * (163840 * 512 + 12 * 7168 + 10 * 64 + 7681));
}

}  // namespace
}  // namespace millrace
