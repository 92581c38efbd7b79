// Keeps a reply within its format, token by token.
#pragma once

#include <span>

#include "engine/grammar/reply_format.h"
#include "engine/text/chat_format.h"

namespace millrace {

// A place in K3's turn. The turn is a row of bodies, such as the reasoning or an argument's value, with a choice of
// tags after each. Tags get exactly the ids that they have in a prompt, so the next turn finds this one's saved state.
class ReplyCursor {
 public:
  // Both must outlive it. Throws an Error if the answer's start does not fit the format.
  ReplyCursor(const ReplyFormat& format, GrammarLibrary& library);

  // If it returns false, nothing has changed.
  bool accept(TokenId token);
  bool has_ended() const { return branches_.empty(); }
  // Sets the logits of all other tokens to minus infinity.
  void restrict(std::span<float> logits) const;
  // The tokens up to the next choice. Within a value, K3 may cut the same text into other tokens.
  std::vector<TokenId> certain_tokens() const;

 private:
  enum class Body : uint8_t { kNone, kText, kKey, kValue };

  struct Branch {
    std::vector<TokenId> tokens;
    std::function<void(ReplyCursor&)> then;
    bool may_skip_body = false;
  };

  const Tokenizer& tokenizer() const { return library_->tokenizer(); }
  TagEncoder tags() const { return TagEncoder(tokenizer()); }
  void begin_body(const std::optional<ValueGrammar>& grammar);
  void begin_answer();
  void offer_calls();
  void begin_call(const CallFormat& call);
  void offer_arguments();
  void offer_forms(const std::string& key, size_t skipped_tokens);
  void begin_key();

  bool is_open(const Branch& branch) const;
  bool is_in_text(TokenId token) const;

  const ReplyFormat* format_;
  GrammarLibrary* library_;

  Body body_ = Body::kNone;
  bool is_body_empty_ = true;
  std::optional<ValueMatcher> value_;
  std::string key_;
  std::vector<Branch> branches_;
  size_t depth_ = 0;  // The tokens that all the branches have passed.

  size_t calls_ = 0;
  const CallFormat* call_ = nullptr;
  std::vector<std::string> given_keys_;
};

// Follows one reply.
class ReplyGuide {
 public:
  ReplyGuide(std::shared_ptr<const ReplyFormat> format, std::shared_ptr<GrammarLibrary> library)
      : format_(std::move(format)), library_(std::move(library)) {}

  // After a failed pass, `reply` may be shorter than it once was.
  const ReplyCursor& after(std::span<const TokenId> reply);

 private:
  std::shared_ptr<const ReplyFormat> format_;
  std::shared_ptr<GrammarLibrary> library_;
  std::optional<ReplyCursor> cursor_;
  size_t length_ = 0;
};

}  // namespace millrace
