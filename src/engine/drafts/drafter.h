// What a drafter is, the one that copies from the context, and how often each one's guesses are accepted.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model/pass.h"

namespace millrace {

inline constexpr size_t kMaxDraftTokens = 64;

struct Draft {
  TokenId token = 0;
  double confidence = 0;  // That K3 chooses it, given that it chose those before.
};

using Proposal = std::vector<Draft>;

struct DraftQuery {
  // Every token so far. The sequence has taken in all but the last.
  std::span<const TokenId> history;
  Sequence* sequence = nullptr;
  size_t most_tokens = 0;
  bool is_raw_text = false;
  // Draws the token for a position as K3's will be drawn, so that like distributions agree.
  std::function<TokenId(std::span<const float> logits, size_t position)> draw;
  // Makes a proposal fit the reply's format, and adds what that leaves no choice about. May be empty.
  std::function<Proposal(const Proposal& proposal)> revise;
  Proposal certain;  // What it makes of an empty one.
};

// Guesses the next tokens. Nothing that it returns is trusted, and an Error only puts it out of use.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual std::string name() const = 0;
  // The longest proposal that it could make for this query.
  virtual size_t reach(const DraftQuery& query) const = 0;
  // Whether proposing is so quick that its time can be ignored.
  virtual bool is_free() const { return false; }
  virtual Proposal propose(const DraftQuery& query) = 0;

  // Sees each layer of every pass.
  virtual void follow(std::span<const SequenceRows> /*parts*/, const LayerReport& /*report*/) {}
};

// Finds where the last tokens have stood before, and proposes what followed them there.
class CopyDrafter final : public Drafter {
 public:
  std::string name() const override { return "copy"; }
  size_t reach(const DraftQuery& query) const override { return query.most_tokens; }
  bool is_free() const override { return true; }
  Proposal propose(const DraftQuery& query) override;
};

// Turns one drafter's confidence into the chance that K3 agrees, by how its recent drafts of like confidence fared.
class Acceptance {
 public:
  double chance(double confidence) const;
  void record(double confidence, bool was_right);
  // Called for each proposal, so that the record follows the text.
  void age();

 private:
  struct Tally {
    double trials = 0;
    double surprise = 0;  // Drafts that were right, less those that their confidence promised.
  };

  static constexpr std::array kBinEdges = {0.25, 0.45, 0.62, 0.76, 0.87, 0.94, 0.975};
  static size_t bin_of(double confidence);

  std::array<Tally, kBinEdges.size() + 1> tallies_;
};

}  // namespace millrace
