// Damaged weights, bad tokens and interruptions.
#include <fstream>

#include "base/system.h"
#include "measure/synth/synth.h"
#include "support/files.h"
#include "support/loaded_model.h"

namespace millrace {
namespace {

using testing::AnyOf;

constexpr size_t kFailingLayers = 4;
constexpr size_t kContext = 12;

class Failure : public testing::Test {
 protected:
  // Every row takes every expert, so no damage goes unseen.
  Failure() : config_(narrow_config(kFailingLayers, 2)) {
    config_.max_positions = kContext;
    synthesize_checkpoint(folder_.path(), {config_});
    catalogue_ = read_catalogue(folder_.path(), config_);
  }

  // Returns the bytes that were there.
  std::string overwrite(const ShardRange& range, uint64_t offset, const std::string& bytes) const {
    std::fstream file(shard_path(range), std::ios::in | std::ios::out | std::ios::binary);
    const auto position = static_cast<std::streamoff>(range.offset + offset);
    std::string old(bytes.size(), '\0');
    file.seekg(position).read(old.data(), std::ssize(old));
    EXPECT_TRUE(file.seekp(position).write(bytes.data(), std::ssize(bytes)).flush());
    return old;
  }

  std::filesystem::path shard_path(const ShardRange& range) const {
    return folder_ / catalogue_.shards[range.shard].file_name;
  }

  std::string error_with_damage(const ShardRange& range, uint64_t offset, const std::string& bytes) const {
    const std::string old = overwrite(range, offset, bytes);
    // As if it had been damaged before its first read.
    std::filesystem::remove_all(user_state_folder() / "checksums");
    std::string message = error_of([&] { LoadedModel(folder_.path()).logits_of(tokens_); });
    overwrite(range, offset, old);
    return message;
  }

  std::string error_with_nan_in(const std::string& name) const {
    const TrunkTensor& tensor = catalogue_.trunk.at(name);
    return error_with_damage(tensor.range, 0, tensor.type == TensorType::kBf16 ? "\xff\x7f" : "\xff\xff\xff\x7f");
  }

  // The message must lead the user to the damaged layer's shard.
  static testing::Matcher<std::string> blames(size_t layer) {
    const auto router = [](size_t number) {
      return HasSubstr(fmt::format("NaN reached the router of layer {},", number));
    };
    const std::string next = layer + 1 == kFailingLayers ? "the last layer or the head is damaged"
                                                         : fmt::format("router of layer {},", layer + 1);
    return AllOf(AnyOf(router(layer), HasSubstr(next)), HasSubstr("NaN"), HasSubstr("; download or copy"));
  }

  const Tokens tokens_ = {0, 17, 300, 511, 42, 42, 7};
  TemporaryFolder folder_;
  ModelConfig config_;
  Catalogue catalogue_;
};

TEST_F(Failure, NanInAnyTensorOfALayerIsTracedToIt) {
  // Dense with KDA, experts with KDA, and experts with MLA.
  for (const size_t layer : {0, 1, 3}) {
    for (const TensorSpec& tensor : layer_tensors(config_, layer)) {
      EXPECT_THAT(error_with_nan_in(tensor.name), blames(layer)) << tensor.name;
    }
  }
}

TEST_F(Failure, NanInTheHeadOrTheEmbeddingIsTracedToIt) {
  for (const TensorSpec& tensor : outer_tensors(config_)) {
    const char* cause = tensor.name == kEmbeddingTensor ? "the embedding of token 0 is NaN" : "or the head is damaged";
    EXPECT_THAT(error_with_nan_in(tensor.name), AllOf(HasSubstr(cause), HasSubstr("; download or copy")))
        << tensor.name;
  }
}

TEST_F(Failure, ANanScaleByteIsTracedToItsLayer) {
  const ExpertLayout layout = expert_layout(config_.moe);
  for (const size_t layer : {1, 3}) {
    for (const ExpertMatrixLayout& matrix : {layout.gate, layout.up, layout.down}) {
      EXPECT_THAT(error_with_damage(catalogue_.experts[layer][1], matrix.scales_offset + 3, "\xff"), blames(layer));
    }
  }
}

TEST_F(Failure, AnInfiniteLogitIsRefused) {
  EXPECT_THAT(error_with_damage(catalogue_.trunk.at(std::string(kHeadTensor)).range, 200, "\x80\x7f"),
              HasSubstr("a logit at position 0 is NaN or infinite"));
}

TEST_F(Failure, AShardCutShortAfterLoadingIsNamedAndCanBePutBack) {
  const Table logits = LoadedModel(folder_.path()).logits_of(tokens_);
  LoadedModel model(folder_.path());
  const ShardRange& expert = catalogue_.experts[2][1];
  const std::string whole = read_bytes(shard_path(expert));
  std::filesystem::resize_file(shard_path(expert), expert.offset + 1);
  Sequence sequence = model.new_sequence();
  EXPECT_THAT(error_of([&] { model.feed(sequence, tokens_); }),
              AllOf(HasSubstr("expert 1 of layer 2"), HasSubstr(catalogue_.shards[expert.shard].file_name)));
  EXPECT_FALSE(sequence.intact());

  write_bytes(shard_path(expert), whole);
  sequence.restore({});
  EXPECT_TRUE(same_bits(model.feed(sequence, tokens_), logits));
}

TEST_F(Failure, BadTokensChangeNothing) {
  LoadedModel model(folder_.path());
  const Table logits = model.logits_of(tokens_);
  Sequence bystander = model.new_sequence();
  Sequence sequence = model.new_sequence();
  model.pass({{&sequence, slice(tokens_, 0, 3), 0, 1}});
  const auto error_for = [&](const Tokens& bad) {
    return error_of([&] { model.pass({{&bystander, tokens_}, {&sequence, bad}}); });
  };
  EXPECT_EQ(error_for({1, 512}), "token id 512 is out of range; use ids from 0 to 511");
  EXPECT_THAT(error_for({UINT32_MAX}), HasSubstr("4294967295 is out of range"));
  EXPECT_EQ(error_for(Tokens(kContext - 1)), "13 tokens do not fit the model's context of 12; shorten the prompt");

  sequence.keep_provisional(1);
  EXPECT_TRUE(same_bits(model.feed(sequence, slice(tokens_, 3, 4)), slice(logits, 3, 4)));
  EXPECT_TRUE(same_bits(model.feed(bystander, tokens_), logits));
  model.feed(sequence, Tokens(kContext - tokens_.size()));
  EXPECT_EQ(sequence.length(), kContext);
}

TEST_F(Failure, ACancelledPassStopsWithinALayerAndASnapshotMendsIt) {
  for (const size_t threads : {1, 3}) {
    LoadedModel model(folder_.path(), backend_kinds().front(), threads);
    const Table logits = model.logits_of(tokens_);
    Sequence sequence = model.new_sequence();
    model.feed(sequence, slice(tokens_, 0, 3));
    const Sequence::Snapshot snapshot = sequence.snapshot();
    for (size_t layer = 0; layer < kFailingLayers; ++layer) {
      const auto cancel = [&](const LayerReport& report) {
        EXPECT_LE(report.layer, layer);
        if (report.layer == layer) model.cancellation().request();
      };
      EXPECT_THROW(model.feed(sequence, {9, 8, 7, 6, 5}, cancel), Cancelled);
      EXPECT_FALSE(sequence.intact());
      model.cancellation().clear();
      EXPECT_THROW(model.feed(sequence, {9}), std::logic_error);

      sequence.restore(snapshot);
      EXPECT_TRUE(same_bits(model.feed(sequence, slice(tokens_, 3, 4)), slice(logits, 3, 4)));
      sequence.restore(snapshot);
    }
  }
}

TEST_F(Failure, MisuseIsCaught) {
  LoadedModel model(folder_.path());
  Sequence sequence = model.new_sequence();
  model.pass({{&sequence, tokens_, 0, 2}});
  EXPECT_THROW(sequence.keep_provisional(3), std::logic_error);
  const Sequence::Snapshot snapshot = sequence.snapshot();
  sequence.restore({});
  EXPECT_THROW(sequence.keep_provisional(1), std::logic_error);
  EXPECT_THROW(sequence.restore(snapshot), std::logic_error);
  EXPECT_THROW(model.pass({}), std::logic_error);
  EXPECT_THROW(model.pass({{&sequence, tokens_}, {&sequence, tokens_}}), std::logic_error);
}

}  // namespace
}  // namespace millrace
