#include "install/setup/remote_layout.h"

#include <algorithm>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "storage/checkpoint/shard_folder.h"
#include "storage/formats/manifest.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostHeaderTries = 3;

bool passes_digest(const OriginFile& file, std::string_view content) {
  Digester digester(remote_file(file));
  digester.update(bytes_of(content));
  return digester.matches();
}

std::string config_text(const fs::path& root, const OriginFile& file, Repository& repository,
                        const SetupContext& context, RemoteLayout& layout) {
  if (file.size_bytes > kMaxModelConfigBytes) {
    fail("the Hub's config.json is larger than the limit of {}; check --repo", format_bytes(kMaxModelConfigBytes));
  }
  std::string text;
  const ByteSink keep = [&](std::span<const std::byte> bytes) {
    text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  if (const fs::path path = metadata_folder(root) / file.name; !is_absent(path)) {
    const File local = open_model_file(path);
    replay_file(local, 0, std::min(local.size_bytes(), kMaxModelConfigBytes), keep);
    if (passes_digest(file, text)) return text;
    if (file.state == OriginFile::State::kFound && nlohmann::json::accept(text)) {
      fail("{} differs from the Hub's, so this may be another model; choose another --model-root", quote_path(path));
    }
  }
  for (size_t tries = 0; tries < kMostHeaderTries; ++tries) {
    text.clear();
    context.background.for_each(1, [&](size_t, const Cancellation& cancellation) {
      repository.read(remote_file(file), 0, file.size_bytes, keep, cancellation);
    });
    if (passes_digest(file, text)) return layout.fetched[file.name] = text;
  }
  fail("'config.json' failed the Hub's checksum {} times; check HF_ENDPOINT and any proxy", kMostHeaderTries);
}

bool has_sound_header(const ShardFolder& folder, const OriginFile& shard) try {
  return folder.has(shard.name) && SafetensorsFile(folder.open(shard.name)).file().size_bytes() == shard.size_bytes;
} catch (const Error&) {
  return false;
}

void fetch_headers(const std::vector<const OriginFile*>& shards, Repository& repository, const SetupContext& context,
                   RemoteLayout& layout) {
  std::vector<std::string> headers(shards.size());
  std::atomic<uint64_t> done_count = 0;
  std::atomic<uint64_t> done_bytes = 0;
  const ByteProgress progress = context.progress("fetching the shards' headers");
  context.background.for_each(
      shards.size(),
      [&](size_t index, const Cancellation& cancellation) {
        headers[index] = fetch_header(repository, remote_file(*shards[index]), cancellation);
        ++done_count;
        done_bytes += headers[index].size();
      },
      [&] {
        const uint64_t bytes = done_bytes;
        if (progress) progress(bytes, bytes * shards.size() / std::max<uint64_t>(done_count, 1));
      });
  for (size_t index = 0; index < shards.size(); ++index)
    layout.fetched[shards[index]->name] = std::move(headers[index]);
}

Catalogue placed_catalogue(const fs::path& root, const Origin& origin) {
  Catalogue catalogue = read_manifest(root / kManifestName).catalogue;
  for (const Shard& shard : catalogue.shards) {
    const OriginFile* file = origin.find(shard.file_name);
    if (file == nullptr || file->size_bytes != shard.size_bytes) {
      fail("{} is a placement of other shards than {} has; choose another --model-root", quote_path(root),
           quote(origin.repository));
    }
  }
  return catalogue;
}

}  // namespace

RemoteLayout read_remote_layout(const fs::path& root, const Origin& origin, Repository& repository,
                                const SetupContext& context) {
  RemoteLayout layout;
  const OriginFile* config_file = origin.find("config.json");
  if (config_file == nullptr) fail("{} lists no config.json; delete it", quote_path(root / kOriginName));
  const ModelConfig& config = layout.config = parse_config(config_text(root, *config_file, repository, context, layout),
                                                           fmt::format("config.json of {}", quote(origin.repository)));
  if (!is_absent(root / kManifestName)) {
    layout.catalogue = placed_catalogue(root, origin);
    return layout;
  }

  const ShardFolder folder(root);
  std::vector<std::string> names;
  std::vector<const OriginFile*> unknown;
  for (const OriginFile& file : origin.files) {
    if (!is_shard_name(file.name)) continue;
    names.push_back(file.name);
    if (!has_sound_header(folder, file)) unknown.push_back(&file);
  }
  const auto open = [&](const std::string& name) {
    const auto header = layout.fetched.find(name);
    return header == layout.fetched.end() ? folder.open(name)
                                          : header_alone(remote_file(*origin.find(name)), header->second);
  };
  const ShardFiles files = find_shard_files(origin.repository, names);
  // No digest covers a header alone, so one that makes no sense gets another try.
  for (size_t tries = 1;; ++tries) {
    fetch_headers(unknown, repository, context, layout);
    try {
      layout.catalogue = read_catalogue(origin.repository, files, config, open);
      return layout;
    } catch (const Error&) {
      if (unknown.empty() || tries == kMostHeaderTries) throw;
    }
  }
}

}  // namespace millrace
