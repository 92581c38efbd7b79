#include "storage/checkpoint/catalogue.h"

#include <algorithm>
#include <functional>

#include "base/random.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"
#include "support/files.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;
using Tensors = std::vector<StoredTensor>;

std::string with_length(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

// Lays the tensors end to end, filled with zeros.
void write_shard(const fs::path& path, const Tensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  uint64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    uint64_t bytes = tensor.dtype == "F32" ? 4 : tensor.dtype.ends_with("16") ? 2 : 1;
    for (const size_t length : tensor.shape) bytes *= length;
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", tensor.name, tensor.dtype,
                          format_shape(tensor.shape), end, end + bytes);
    end += bytes;
  }
  fs::remove(path);
  write_bytes(path, with_length(header + "}") + std::string(end, '\0'));
}

std::string header_error(const std::string& file_bytes) {
  const TemporaryFolder folder;
  write_bytes(folder / "file", file_bytes);
  return error_of([&] { const SafetensorsFile file(folder / "file"); });
}

TEST(Safetensors, ReadsTheExpectedValuesOfAGolden) {
  const SafetensorsFile file(golden_path("tiny.expected.safetensors"));
  EXPECT_THAT(file.tensor("logits").shape, ElementsAre(160, 512));
  EXPECT_EQ(file.read<float>("logits").size(), 160U * 512);
  const auto ids = file.read<int32_t>("ids");
  const auto greedy = file.read<int32_t>("greedy");
  EXPECT_TRUE(std::equal(ids.begin(), ids.begin() + 8, greedy.begin()));
  EXPECT_THAT(ids, ::testing::Each(::testing::Lt(512)));
  EXPECT_THAT(error_of([&] { file.tensor("none"); }), HasSubstr("has no tensor 'none'"));
  EXPECT_THROW(file.read<double>("logits"), std::logic_error);
}

TEST(Safetensors, TakesAnyOrderOfTensorsAndFields) {
  const TemporaryFolder folder;
  write_bytes(folder / "file",
              with_length(R"({"b":{"data_offsets":[2,3],"note":{"shape":[[1]]},"shape":[],"dtype":"U8"},
      "__metadata__":{"dtype":"x"},"a":{"dtype":"I8","shape":[2],"data_offsets":[0,2]}}  )") +
                  "xyz");
  const SafetensorsFile file(folder / "file");
  ASSERT_EQ(file.tensors().size(), 2U);
  EXPECT_EQ(file.tensors()[0].name, "a");
  EXPECT_THAT(file.read<char>("a"), ElementsAre('x', 'y'));
  EXPECT_THAT(file.read<char>("b"), ElementsAre('z'));
}

TEST(Safetensors, ExplainsAMalformedFile) {
  EXPECT_THAT(header_error(""), HasSubstr("too short"));
  EXPECT_THAT(header_error(with_length("{}      ").substr(0, 12)), HasSubstr("ends inside its header"));
  EXPECT_THAT(header_error(std::string(100, '\xff')), HasSubstr("over the limit of 100 MB"));
  EXPECT_THAT(header_error("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"),
              HasSubstr("Git LFS pointer"));

  const auto entry = [](const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}":{{"dtype":"U8","shape":{},"data_offsets":{}}})", name, shape, offsets);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("a":)", "not valid JSON"},
      {R"("a":1)", "'a' is not described by an object"},
      {R"("a":[])", "'a' is not described by an object"},
      {R"("a":{"dtype":"Q4"})", "unknown dtype 'Q4'"},
      {R"("a":{"dtype":["U8"]})", "invalid dtype"},
      {R"("a":{"dtype":"U8","data_offsets":[0,1]})", "has no shape"},
      {R"("__metadata__":)" + std::string(500000, '['), "not valid JSON"},
      {entry("a", "[-1]", "[0,1]"), "invalid shape"},
      {entry("a", "[[1]]", "[0,1]"), "invalid shape"},
      {entry("a", "[1,1,1,1,1,1,1,1,1]", "[0,1]"), "more than 8 dimensions"},
      {entry("a", "[4294967296,4294967296]", "[0,0]"), "does not fit"},
      {entry("a", "[3]", "[0,4]"), "has 4 bytes, which does not fit"},
      {entry("a", "[4]", "[4,0]"), "invalid data_offsets"},
      {entry("a", "[4]", "[4]"), "invalid data_offsets"},
      {entry("a", "[4]", "[0,4,8]"), "invalid data_offsets"},
      {entry("a", "[4]", "[18446744073709551610,18446744073709551614]"), "invalid data_offsets"},
      {entry("a", "[4]", "[5,9]"), "ends before tensor 'a'"},
      {entry("a", "[4]", "[0,4]") + "," + entry("b", "[4]", "[3,7]"), "'a' and 'b' overlap"},
      {entry("a", "[4]", "[0,4]") + "," + entry("a", "[4]", "[4,8]"), "lists 'a' twice"},
  };
  for (const auto& [entries, message] : cases) {
    EXPECT_THAT(header_error(with_length("{" + entries + "}") + "12345678"), HasSubstr(message));
  }
  EXPECT_THAT(header_error(with_length("[]")), HasSubstr("not a JSON object"));
}

TEST(Catalogue, FindsEveryWeightOfTheGoldens) {
  for (const char* name : {"tiny", "odd"}) {
    const fs::path root = golden_path(name);
    const ModelConfig config = read_config(root);
    const Catalogue catalogue = read_catalogue(root, config);
    const ExpertLayout layout = expert_layout(config.moe);
    EXPECT_TRUE(catalogue.experts[0].empty());
    EXPECT_EQ(catalogue.tensor_count, catalogue.trunk.size() + (config.layers() - 1) * config.moe.experts * 6);
    for (size_t layer = 1; layer < config.layers(); ++layer) {
      const SafetensorsFile shard(root / catalogue.shards[layer].file_name);
      const std::string norm = layer_tensor_name(layer, "input_layernorm.weight");
      EXPECT_EQ(catalogue.trunk.at(norm).range.offset, shard.tensor(norm).offset);
      for (size_t expert = 0; expert < config.moe.experts; ++expert) {
        const ShardRange range = catalogue.experts[layer][expert];
        const auto stored = [&](const std::string& suffix) {
          return shard.tensor(expert_tensor_name(layer, expert, suffix));
        };
        EXPECT_EQ(range.shard, layer);
        for (const auto& [prefix, matrix] : {std::pair{"w1", layout.gate}, {"w2", layout.down}, {"w3", layout.up}}) {
          EXPECT_EQ(range.offset + matrix.codes_offset, stored(prefix + std::string(".weight_packed")).offset);
          EXPECT_EQ(range.offset + matrix.scales_offset, stored(prefix + std::string(".weight_scale")).offset);
        }
        EXPECT_EQ(range.offset + range.size_bytes,
                  stored("w3.weight_scale").offset + stored("w3.weight_scale").size_bytes);
      }
    }
  }
}

// The tiny golden as a Hub cache snapshot: a folder of links. Layer 1, in shard 2, is KDA with experts.
class Snapshot : public ::testing::Test {
 protected:
  Snapshot() { restore(); }

  void restore() const {
    for (const std::string& name : list_folder(golden_path("tiny"))) {
      fs::remove(folder_ / name);
      fs::create_symlink(golden_path("tiny") / name, folder_ / name);
    }
  }
  fs::path shard(size_t number) const { return folder_ / shard_file_name(number, 10); }
  Catalogue open() const { return read_catalogue(folder_.path(), read_config(folder_.path())); }
  std::string error() const {
    return error_of([&] { open(); });
  }

  void edit(size_t number, const std::function<void(Tensors&)>& change) const {
    Tensors tensors = SafetensorsFile(shard(number)).tensors();
    change(tensors);
    write_shard(shard(number), tensors);
  }
  static Tensors::iterator find(Tensors& tensors, std::string_view suffix) {
    return std::find_if(tensors.begin(), tensors.end(),
                        [&](const auto& tensor) { return tensor.name.ends_with(suffix); });
  }
  std::string error_after(const std::function<void(Tensors&)>& change) const {
    edit(2, change);
    std::string message = error();
    restore();
    return message;
  }
  static auto blames(const std::string& tensor, const std::string& cause) {
    return AllOf(HasSubstr("model-00002-of-000010.safetensors"), HasSubstr(tensor), HasSubstr(cause));
  }

  TemporaryFolder folder_;
};

TEST_F(Snapshot, OpensWithoutTheIndex) {
  fs::remove(folder_ / "model.safetensors.index.json");
  write_bytes(folder_ / "model-00001-of-000099.safetensors.incomplete", "x");
  EXPECT_EQ(open().tensor_count, 1386U);
}

TEST_F(Snapshot, OpensAsOneFile) {
  Tensors all;
  for (size_t number = 1; number <= 10; ++number) {
    const SafetensorsFile file(shard(number));
    all.insert(all.end(), file.tensors().begin(), file.tensors().end());
  }
  write_shard(folder_ / "model.safetensors", all);
  EXPECT_THAT(error(), HasSubstr("shards of two checkpoints"));
  for (size_t number = 1; number <= 10; ++number) fs::remove(shard(number));
  EXPECT_EQ(open().tensor_count, 1386U);
  fs::remove(folder_ / "model.safetensors");
  EXPECT_THAT(error(), HasSubstr("holds no shards"));
}

TEST_F(Snapshot, NeedsNoVisionShards) {
  for (size_t number = 1; number <= 10; ++number) fs::rename(shard(number), folder_ / shard_file_name(number, 12));
  write_shard(folder_ / shard_file_name(11, 12), {{"mm_projector.proj.0.weight", "F16", {2, 2}}});
  const Catalogue catalogue = open();
  EXPECT_EQ(catalogue.tensor_count, 1387U);
  EXPECT_FALSE(catalogue.trunk.contains("mm_projector.proj.0.weight"));
}

TEST_F(Snapshot, NamesABrokenShard) {
  const std::string bytes = read_bytes(shard(2));
  fs::remove(shard(2));
  EXPECT_THAT(error(), blames("layers.1.", "is missing; finish the download"));
  write_bytes(shard(2), bytes.substr(0, bytes.size() - 1));
  EXPECT_THAT(error(), blames("experts.9.w3.weight_scale", "too short"));
  write_bytes(shard(2), bytes + "x");
  EXPECT_THAT(error(), blames("", "1 bytes after its last tensor"));
  fs::remove(shard(2));
  fs::create_symlink("../../blobs/gone", shard(2));
  EXPECT_THAT(error(), blames("blobs/gone", "does not exist"));
  fs::remove(shard(2));
  fs::create_directory(shard(2));
  EXPECT_THAT(error(), blames("", "not a regular file"));
}

TEST_F(Snapshot, NamesAMissingOrMisshapenTensor) {
  for (const char* name : {"self_attn.o_proj.weight", "self_attn.dt_bias", "experts.9.w3.weight_scale"}) {
    EXPECT_THAT(error_after([&](Tensors& all) { all.erase(find(all, name)); }), blames(name, "lacks tensor"));
    EXPECT_THAT(error_after([&](Tensors& all) { ++find(all, name)->shape[0]; }), blames(name, "config.json implies"));
    EXPECT_THAT(error_after([&](Tensors& all) { find(all, name)->dtype = "F16"; }), blames(name, "has dtype 'F16'"));
  }
  EXPECT_THAT(error_after([](Tensors& all) { all.erase(find(all, "experts.0.w1.weight_packed"), all.end()); }),
              blames("experts.0.w1.weight_packed", "lacks tensor"));
  EXPECT_THAT(error_after([](Tensors& all) { find(all, "moe.gate.weight")->dtype = "F32"; }),
              blames("gate.weight", "not BF16"));
}

TEST_F(Snapshot, TakesSmallTensorsInEitherType) {
  edit(2, [](Tensors& all) {
    for (const char* name : {"A_log", "dt_bias", "q_conv1d.weight", "o_norm.weight", "correction_bias"})
      find(all, name)->dtype = "BF16";
    for (const char* name : {"input_layernorm.weight", "mlp_res_proj.weight"}) find(all, name)->dtype = "F32";
  });
  const Catalogue catalogue = open();
  EXPECT_EQ(catalogue.trunk.at(layer_tensor_name(1, "self_attn.dt_bias")).type, TensorType::kBf16);
  EXPECT_EQ(catalogue.trunk.at(layer_tensor_name(1, "mlp_res_proj.weight")).type, TensorType::kF32);
}

TEST_F(Snapshot, NeedsADecayRateForEveryHead) {
  EXPECT_EQ(error_after([](Tensors& all) { find(all, "A_log")->shape = {3}; }), "no error");
  EXPECT_THAT(error_after([](Tensors& all) { find(all, "A_log")->shape = {2}; }), blames("A_log", "a vector of 3 to"));
}

TEST_F(Snapshot, RefusesTensorsThatTheConfigDoesNotExplain) {
  const auto error_adding = [&](const std::string& name) {
    return error_after([&](Tensors& all) { all.push_back({name, "U8", {64, 32}}); });
  };
  EXPECT_THAT(error_adding(layer_tensor_name(1, "self_attn.indexer.wk.weight")),
              blames("indexer.wk", "sparse attention"));
  for (const std::string& name :
       {layer_tensor_name(1, "self_attn.q_proj.bias"), layer_tensor_name(9, "input_layernorm.weight"),
        layer_tensor_name(1, "block_sparse_moe.experts.01.w1.weight_packed"),
        expert_tensor_name(1, 24, "w1.weight_packed"), expert_tensor_name(0, 0, "w1.weight_packed"),
        expert_tensor_name(9, 0, "w1.weight_packed"), expert_tensor_name(1, 0, "w1.bias")}) {
    EXPECT_THAT(error_adding(name), blames(name, "has no place"));
  }
}

TEST_F(Snapshot, RefusesATensorInTwoShards) {
  for (const char* name : {"input_layernorm.weight", "experts.3.w1.weight_packed"}) {
    Tensors original = SafetensorsFile(shard(2)).tensors();
    edit(3, [&](Tensors& all) { all.push_back(*find(original, name)); });
    EXPECT_THAT(error(), blames(name, "is also in"));
    restore();
  }
}

TEST_F(Snapshot, RefusesAScatteredExpert) {
  EXPECT_THAT(error_after([](Tensors& all) {
                std::iter_swap(find(all, "experts.3.w1.weight_packed"), find(all, "experts.3.w3.weight_packed"));
              }),
              blames("experts.3.", "does not lie together"));
  StoredTensor moved;
  edit(2, [&](Tensors& all) {
    moved = all.back();
    all.pop_back();
  });
  edit(3, [&](Tensors& all) { all.push_back(moved); });
  EXPECT_THAT(error(), HasSubstr("experts.9.w3.weight_scale' does not lie together"));
}

TEST_F(Snapshot, NoticesEveryChangedDigitOfAHeader) {
  const std::string bytes = read_bytes(shard(1));
  const size_t header_end = bytes.find("]}}");
  fs::remove(shard(1));
  Random random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string damaged = bytes;
    const size_t at = bytes.find_first_of("0123456789", 8 + random.below(header_end - 8));
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << random.below(8)));
    write_bytes(shard(1), damaged);
    EXPECT_THAT(error(), AllOf(HasSubstr("model-00001-of-000010.safetensors"), ::testing::Not(HasSubstr("\n")))) << at;
  }
}

}  // namespace
}  // namespace millrace
