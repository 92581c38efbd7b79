#pragma once

#include "engine/drafts/drafter.h"

namespace millrace {

// Finds where the last tokens have stood before, and proposes what followed them there.
class CopyDrafter final : public Drafter {
 public:
  std::string name() const override { return "copy"; }
  size_t reach(const DraftQuery& query) const override { return query.most_tokens; }
  bool is_free() const override { return true; }
  Proposal propose(const DraftQuery& query) override;
};

}  // namespace millrace
