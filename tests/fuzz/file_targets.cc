// The parsers of stored files. Checksums are made to fit, so that the fuzzer gets past them.
#include <cstring>

#include "base/checksum.h"
#include "engine/drafts/dspark.h"
#include "engine/drafts/qwen_drafter.h"
#include "engine/drafts/qwen_model.h"
#include "engine/images/prepare.h"
#include "engine/prefixes/blob_store.h"
#include "storage/checkpoint/origin.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/formats/manifest.h"
#include "storage/formats/pack_file.h"
#include "storage/formats/scale_codec.h"
#include "storage/formats/usage_counts.h"
#include "support/files.h"
#include "targets.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

fs::path formats(std::string_view name) { return golden_path("../formats") / name; }

const TemporaryFolder& scratch() {
  static const TemporaryFolder folder;
  return folder;
}

fs::path stored(std::string_view name, std::string_view bytes) {
  write_bytes(scratch() / name, bytes);
  return scratch() / name;
}

std::string word(uint64_t value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }
std::string sealed(std::string_view bytes) { return std::string(bytes) + word(checksum_of(bytes_of(bytes))); }
std::string unsealed(const std::string& bytes) { return bytes.substr(0, bytes.size() - 8); }

template <typename Word>
Word word_at(std::string_view bytes, size_t offset) {
  Word value = 0;
  if (offset + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

// A copy of a sample in which one file is replaced, opened as a run would open it.
std::function<void(std::string_view)> opener(const std::string& sample, const std::string& file,
                                             const std::function<std::string(std::string_view)>& wrap) {
  return [=](std::string_view input) {
    const fs::path root = scratch() / ("model-with-" + file);
    if (!fs::exists(root)) fs::copy(formats(sample), root);
    write_bytes(root / file, wrap(input));
    open_stored_model(root);
  };
}

void parse_manifest(std::string_view input) {
  const Manifest manifest = read_manifest(stored("manifest", sealed(input)));
  for (size_t drive = 0; drive < manifest.drives.size(); ++drive) manifest.bytes_on(drive);
  encode_manifest(manifest);
}

void parse_pack(std::string_view input) {
  std::string record(input);
  if (record.size() >= 16) record.replace(12, 4, word(record.size() + 8), 0, 4);
  const fs::path path = stored("pack", sealed(record));
  fs::resize_file(path, std::max<uint64_t>(record.size() + 8, fs::file_size(formats("packs-1/bf16-layer-000.pack"))));
  read_pack_part(path);
}

void parse_state(std::string_view input) {
  BlobKey key{};
  std::memcpy(key.data(), input.data() + std::min<size_t>(input.size(), 16), input.size() >= 48 ? key.size() : 0);
  read_blob_file(stored("state", input), key, input.size() - std::min<size_t>(input.size(), 64));
}

void parse_drafter_config(std::string_view input) {
  static const ModelConfig demo = read_config(demo_path());
  stored("config.json", input);
  if (input.find("qwen3") != std::string_view::npos) {
    read_qwen_config(scratch().path()).weight_bytes();
  } else {
    const DsparkConfig config = read_dspark_config(scratch().path(), demo);
    config.yarn.frequencies(config.mla.shared_key_width);
  }
}

void parse_scales(std::string_view input) {
  std::vector<std::byte> extent(2 * kPageBytes);
  const std::span<const std::byte> packed = bytes_of(input.substr(0, extent.size() - 1));
  std::copy(packed.begin(), packed.end(), extent.begin());
  [[maybe_unused]] const bool is_sound = expand_scales(extent, packed.size());
}

void parse_picture(std::string_view input) {
  static const VisionConfig config = read_vision_config(golden_path("vision"));
  prepare_pixels(config, decode_picture(input, [](uint64_t size_bytes) {
                   if (size_bytes > 16 * kMiB) fail("too large to be quick");
                 }));
}

std::vector<std::string> picture_samples() {
  std::vector<std::string> files;
  for (const auto& entry : fs::directory_iterator(golden_path("pictures"))) files.push_back(read_bytes(entry.path()));
  std::ranges::sort(files);
  return files;
}

std::string packed_scales() {
  std::string extent(2 * kPageBytes, 'x');
  extent[50] = 3;
  extent.resize(pack_scales(std::as_writable_bytes(std::span(extent)), {9, 8000, 16, 2}));
  return extent;
}

}  // namespace

std::vector<FuzzTarget> file_targets() {
  const std::string shard = read_bytes(formats("placement-1/indexed/model-00001-of-000002.safetensors"));
  const std::string pack = read_bytes(formats("packs-1/bf16-layer-000.pack"));
  const auto with_data = [data = shard.substr(8 + word_at<uint64_t>(shard, 0))](std::string_view header) {
    return word(header.size()) + std::string(header) + data;
  };
  const auto as_is = [](std::string_view bytes) { return std::string(bytes); };
  const auto record = [](std::string_view name) { return unsealed(read_bytes(formats(name))); };
  return {
      {"safetensors",
       {shard.substr(8, word_at<uint64_t>(shard, 0))},
       opener("placement-1/indexed", "model-00001-of-000002.safetensors", with_data)},
      {"config",
       {read_bytes(formats("placement-1/indexed/config.json"))},
       opener("placement-1/indexed", "config.json", as_is)},
      {"checksums",
       {record("placement-1/indexed/millrace.checksums")},
       opener("placement-1/indexed", "millrace.checksums", sealed)},
      {"manifest",
       {record("placement-1/moved/millrace.placement"), record("scales-1/model/millrace.placement")},
       parse_manifest},
      {"pack", {unsealed(pack.substr(0, word_at<uint32_t>(pack, 12)))}, parse_pack},
      {"picture", picture_samples(), parse_picture},
      {"scales", {packed_scales()}, parse_scales},
      {"state", {read_bytes(formats("prefixes-1/sample.state"))}, parse_state},
      {"origin",
       {read_bytes(formats("stream-1/millrace.origin"))},
       [](std::string_view input) { read_origin(stored(kOriginName, input).parent_path()); }},
      {"usage",
       {unsealed(read_bytes(golden_path("../formats/usage-1/sample.counts")))},
       [](std::string_view input) {
         ModelConfig config = released_config();
         config.attention.resize(word_at<uint64_t>(input, 16) % 8);
         config.moe.experts = word_at<uint64_t>(input, 24) % 64;
         load_usage_counts(stored("counts", sealed(input)), config, [](const std::string&) {});
       }},
      {"drafter_config",
       {read_bytes(demo_path() / "k3-draft-dspark/config.json"), read_bytes(golden_path("qwen/config.json"))},
       parse_drafter_config},
      {"qwen_tokenizer",
       {R"({"added_tokens":[{"id":4,"content":"<a>"}],"model":{"vocab":{"a":0,"b":1,"ab":2,"abb":3},"merges":["a b",["ab","b"]]}})"},
       [](std::string_view input) {
         QwenTokenizer(stored("tokenizer.json", input).parent_path()).encode("abb <a>é\n");
       }},
  };
}

}  // namespace millrace
