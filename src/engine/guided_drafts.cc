#include "engine/guided_drafts.h"

namespace millrace {
namespace {

// Once a guess is wrong, the later ones were made for another text.
Proposal revised(ReplyCursor cursor, std::span<const Draft> guesses, size_t most_tokens) {
  Proposal proposal;
  while (proposal.size() < most_tokens) {
    const std::vector<TokenId> certain = cursor.certain_tokens();
    if (certain.empty()) {
      if (guesses.empty() || !cursor.accept(guesses.front().token)) break;
      proposal.push_back(guesses.front());
      guesses = guesses.subspan(1);
    }
    for (const TokenId token : certain) {
      if (!cursor.accept(token)) return proposal;
      proposal.push_back({token, 1});
      guesses = !guesses.empty() && guesses.front().token == token ? guesses.subspan(1) : std::span<const Draft>();
    }
  }
  return proposal;
}

}  // namespace

void guide_drafts(DraftQuery& query, const ReplyCursor& cursor) {
  query.revise = [&cursor, most = query.most_tokens](const Proposal& guesses) {
    return revised(cursor, guesses, most);
  };
  query.certain = query.revise({});
  // A drafter draws its positions in order.
  query.draw = [&cursor, draw = std::move(query.draw), first = query.history.size(),
                ahead = std::optional<ReplyCursor>()](std::span<const float> logits, size_t position) mutable {
    if (position == first) ahead = cursor;
    if (!ahead || ahead->has_ended()) return draw(logits, position);
    std::vector<float> allowed(logits.begin(), logits.end());
    ahead->restrict(allowed);
    const TokenId token = draw(allowed, position);
    ahead->accept(token);
    return token;
  };
}

}  // namespace millrace
