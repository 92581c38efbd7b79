#pragma once

#include <map>

#include "install/setup/folder_setup.h"
#include "storage/checkpoint/origin.h"

namespace millrace {

// Where a model's weights lie in the Hub's shards, known before any of them is downloaded.
struct RemoteLayout {
  ModelConfig config;
  Catalogue catalogue;
  // By file, the first bytes that had to be fetched to tell: config.json, and the shards' headers.
  std::map<std::string, std::string> fetched;
};

// Takes what it can from `root`. Fails if the repository is no K3, or if `root` holds another model.
RemoteLayout read_remote_layout(const std::filesystem::path& root, const Origin& origin, Repository& repository,
                                const SetupContext& context);

}  // namespace millrace
