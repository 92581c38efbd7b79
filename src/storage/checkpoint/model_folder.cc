#include "storage/checkpoint/model_folder.h"

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace millrace {
namespace {

constexpr std::string_view kLoneShard = "model.safetensors";
constexpr size_t kMaxShards = 99999;

// The count in "model-NNNNN-of-COUNT.safetensors", as it is written: Moonshot pads it to six digits, others to five.
std::optional<std::string_view> shard_count_in(std::string_view name) {
  const auto take = [&](std::string_view text) {
    const bool found = name.starts_with(text);
    if (found) name.remove_prefix(text.size());
    return found;
  };
  const auto digits = [&] { return name.substr(0, name.find_first_not_of("0123456789")); };
  if (!take("model-") || digits().size() != 5 || !take(digits()) || !take("-of-")) return std::nullopt;
  const std::string_view count = digits();
  if (count.empty() || count.size() > 6 || name.substr(count.size()) != ".safetensors") return std::nullopt;
  return count;
}

bool is_lfs_pointer(const File& file) {
  constexpr std::string_view kSignature = "version https://git-lfs";
  if (file.size_bytes() < kSignature.size()) return false;
  std::string start(kSignature.size(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  return start == kSignature;
}

}  // namespace

void check_model_root(const std::filesystem::path& root) {
  std::error_code error;
  const auto status = std::filesystem::status(root, error);
  constexpr const char* kRemedy =
      "point --model-root at the folder that holds config.json and the shards, or run millrace setup (--demo runs a "
      "toy)";
  if (status.type() == std::filesystem::file_type::not_found) {
    fail("the model folder {} does not exist; {}", quote_path(root), kRemedy);
  }
  if (error) fail("cannot open the model folder {}: {}; check its permissions", quote_path(root), error.message());
  if (!std::filesystem::is_directory(status)) fail("{} is not a folder; {}", quote_path(root), kRemedy);
  if (!is_absent(metadata_folder(root) / "config.json")) return;
  if (!is_absent(root / "snapshots")) {
    fail("{} is a Hub cache and has no config.json; point --model-root at one of the folders in its snapshots folder",
         quote_path(root));
  }
  fail("{} has no config.json; {}", quote_path(root), kRemedy);
}

std::filesystem::path metadata_folder(const std::filesystem::path& root) {
  const std::filesystem::path deltafin = root / "k3-meta";
  return is_absent(root / "config.json") && !is_absent(deltafin / "config.json") ? deltafin : root;
}

File open_model_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!is_absent(path) && std::filesystem::status(path, ignored).type() == std::filesystem::file_type::not_found) {
    fail("{} is a link to {}, which does not exist; mount its drive or download the file again", quote_path(path),
         quote_path(std::filesystem::read_symlink(path, ignored)));
  }
  File file = File::open(path);
  if (is_lfs_pointer(file)) fail("{} is a Git LFS pointer, not the file itself; run git lfs pull", quote_path(path));
  return file;
}

std::string shard_file_name(size_t number, size_t count) {
  return fmt::format("model-{:05}-of-{:06}.safetensors", number, count);
}

bool is_shard_name(std::string_view name) { return name == kLoneShard || shard_count_in(name); }

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of(std::string_view("/\0", 2)) == name.npos;
}

ShardFiles find_shard_files(const std::filesystem::path& root, const std::vector<std::string>& names) {
  ShardFiles files;
  for (const std::string& name : names) {
    if (!is_shard_name(name)) continue;
    if (!files.present.empty() && shard_count_in(name) != shard_count_in(files.present.front())) {
      fail("{} holds shards of two checkpoints, {} and {}; move one set away", quote_path(root),
           quote(files.present.front()), quote(name));
    }
    files.present.push_back(name);
  }
  if (files.present.empty()) {
    fail("{} holds no shards (model-NNNNN-of-NNNNNN.safetensors or model.safetensors); download the weights into it",
         quote_path(root));
  }
  if (const auto count_text = shard_count_in(files.present.front())) {
    const size_t count = std::min<size_t>(std::stoul(std::string(*count_text)), kMaxShards);
    for (size_t number = 1; number <= count; ++number) {
      std::string name = fmt::format("model-{:05}-of-{}.safetensors", number, *count_text);
      if (!std::binary_search(files.present.begin(), files.present.end(), name))
        files.absent.push_back(std::move(name));
    }
  }
  return files;
}

}  // namespace millrace
