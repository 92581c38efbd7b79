#pragma once

#include <functional>
#include <map>
#include <memory>

#include "storage/checkpoint/catalogue.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {

// Opens a model's shards in whichever form the folder has them: as plain files, as a Deltafin installation, or as the
// beginnings that set-up has downloaded. It looks for the last two once, when a plain file is first missed. One thread
// uses it.
class ShardFolder {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): a path is all that most callers have.
  ShardFolder(std::filesystem::path root) : root_(std::move(root)) {}

  const std::filesystem::path& root() const { return root_; }
  // Whether it is in order for experts to be missing, since they can be fetched.
  bool may_be_partial() const;

  ShardFiles find() const;
  bool has(const std::string& name) const;
  File open(const std::string& name) const;
  File open_uncached(const std::string& name) const;
  // Null for a plain file, or for none.
  std::shared_ptr<const LooseShard> loose(const std::string& name) const;
  // The files that hold its bytes.
  std::vector<std::filesystem::path> files_of(const std::string& name) const;

 private:
  using LooseShards = std::map<std::string, std::shared_ptr<const LooseShard>>;

  const LooseShards& loose_shards() const;

  std::filesystem::path root_;
  mutable std::optional<LooseShards> loose_;
};

// For shards that need not lie in `root`, which is for messages.
Catalogue read_catalogue(const std::filesystem::path& root, const ShardFiles& files, const ModelConfig& config,
                         const std::function<File(const std::string& name)>& open);

}  // namespace millrace
