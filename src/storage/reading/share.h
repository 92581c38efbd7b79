// A share: some of a model's experts and nothing else, which is all that a helping host needs.
#pragma once

#include "storage/reading/kept_experts.h"
#include "storage/reading/stored_model.h"

namespace millrace {

inline constexpr std::string_view kShareName = "millrace.share";

struct Share {
  // Nothing if the folder has no share, or has an installation, which then comes first.
  static std::optional<Share> open(const std::filesystem::path& model_root);
  // `mark` identifies the checkpoint. Another one's share is refused.
  static Share open_or_create(const std::filesystem::path& model_root, std::string_view config_text, uint64_t mark);

  uint64_t mark = 0;
  StoredModel model;  // Its catalogue has no trunk, and its map gives no home to the experts that it lacks.
  std::shared_ptr<KeptExperts> experts;
};

}  // namespace millrace
