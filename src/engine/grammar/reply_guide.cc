#include "engine/grammar/reply_guide.h"

#include <algorithm>
#include <limits>

#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr size_t kMaxFreeKeyBytes = 256;

// How many tokens of an argument's tag come before its key.
size_t tokens_before_key(const Tokenizer& tokenizer) {
  const size_t after_key = tokenizer.encode("\"", false).size() + 1;
  return TagEncoder(tokenizer).open("argument", {{"key", ""}}).ids().size() - after_key;
}

}  // namespace

ReplyCursor::ReplyCursor(const ReplyFormat& format, GrammarLibrary& library) : format_(&format), library_(&library) {
  if (format.begins_thinking) {
    begin_body(std::nullopt);
    branches_ = {{encode_end_of_reasoning(tokenizer()), &ReplyCursor::begin_answer}};
    return;
  }
  begin_answer();
  if (!std::ranges::all_of(format.answer_start, [this](TokenId token) { return accept(token); }))
    fail("the message to continue does not fit the format or the tool_choice; drop one of them");
}

void ReplyCursor::begin_body(const std::optional<ValueGrammar>& grammar) {
  body_ = grammar ? Body::kValue : Body::kText;
  is_body_empty_ = true;
  if (grammar) value_ = library_->start(*grammar);
}

// A call that is required comes at once, as the hosted APIs have it.
void ReplyCursor::begin_answer() {
  if (!format_->must_call) {
    begin_body(format_->answer);
    branches_.push_back({tags().close("response").end_message().ids(), [](ReplyCursor&) {}});
  }
  if (!format_->calls.empty())
    branches_.push_back({tags().close("response").open("tools").ids(), &ReplyCursor::offer_calls, true});
}

void ReplyCursor::offer_calls() {
  const std::string index = std::to_string(calls_ + 1);
  for (const CallFormat& call : format_->calls) {
    branches_.push_back({tags().open("call", {{"tool", call.tool}, {"index", index}}).ids(),
                         [&call](ReplyCursor& cursor) { cursor.begin_call(call); }});
  }
  if (calls_ > 0) branches_.push_back({tags().close("tools").end_message().ids(), [](ReplyCursor&) {}});
}

void ReplyCursor::begin_call(const CallFormat& call) {
  ++calls_;
  call_ = &call;
  given_keys_.clear();
  if (!call.whole) return offer_arguments();
  branches_.push_back(
      {tags().open("json", {{"type", "object"}}).ids(), [](ReplyCursor& cursor) {
         cursor.begin_body(cursor.call_->whole);
         cursor.branches_ = {{cursor.tags().close("json").close("call").ids(), &ReplyCursor::offer_calls}};
       }});
}

void ReplyCursor::offer_arguments() {
  bool has_required = true;
  for (const ArgumentFormat& argument : call_->arguments) {
    if (std::ranges::count(given_keys_, argument.key) > 0) continue;
    has_required = has_required && !argument.is_required;
    if (!call_->takes_other_keys) offer_forms(argument.key, 0);
  }
  if (call_->takes_other_keys) {
    std::vector<TokenId> start = tags().open("argument", {{"key", ""}}).ids();
    start.resize(tokens_before_key(tokenizer()));
    branches_.push_back({std::move(start), &ReplyCursor::begin_key});
  }
  if (has_required) branches_.push_back({tags().close("call").ids(), &ReplyCursor::offer_calls});
}

// With `skipped_tokens`, the key has been written, and only the rest of its tag is offered.
void ReplyCursor::offer_forms(const std::string& key, size_t skipped_tokens) {
  const auto declared = std::ranges::find(call_->arguments, key, &ArgumentFormat::key);
  for (const ArgumentForm& form : declared != call_->arguments.end() ? declared->forms : any_argument()) {
    std::vector<TokenId> tokens =
        tags().open("argument", {{"key", skipped_tokens > 0 ? "" : key}, {"type", form.type}}).ids();
    tokens.erase(tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(skipped_tokens));
    branches_.push_back({std::move(tokens), [&form, key](ReplyCursor& cursor) {
                           cursor.given_keys_.push_back(key);
                           cursor.begin_body(form.grammar);
                           cursor.branches_ = {{cursor.tags().close("argument").ids(), &ReplyCursor::offer_arguments}};
                         }});
  }
}

void ReplyCursor::begin_key() {
  body_ = Body::kKey;
  key_.clear();
  const std::vector<TokenId> closing = tokenizer().encode("\"", false);
  branches_ = {{closing, [skipped = tokens_before_key(tokenizer()) + closing.size()](ReplyCursor& cursor) {
                  cursor.offer_forms(cursor.key_, skipped);
                }}};
}

bool ReplyCursor::is_open(const Branch& branch) const {
  return body_ != Body::kValue || (branch.may_skip_body && is_body_empty_) || value_->is_complete();
}

bool ReplyCursor::is_in_text(TokenId token) const {
  if (token >= tokenizer().ordinary_tokens()) return false;
  if (body_ != Body::kKey) return body_ == Body::kText;
  return key_.size() < kMaxFreeKeyBytes && tokenizer().bytes_of(token).find_first_of("\"&") == std::string_view::npos;
}

bool ReplyCursor::accept(TokenId token) {
  const auto goes_on = [&](const Branch& branch) { return branch.tokens[depth_] == token && is_open(branch); };
  if (std::ranges::none_of(branches_, goes_on)) {
    if (body_ == Body::kValue ? !value_->accept(token) : !is_in_text(token)) return false;
    if (body_ == Body::kKey) key_ += tokenizer().bytes_of(token);
    is_body_empty_ = false;
    return true;
  }
  std::erase_if(branches_, std::not_fn(goes_on));
  body_ = Body::kNone;
  value_.reset();
  // No branch begins with the whole of another.
  if (++depth_ < branches_.front().tokens.size()) return true;
  depth_ = 0;
  std::exchange(branches_, {}).front().then(*this);
  return true;
}

void ReplyCursor::restrict(std::span<float> logits) const {
  std::vector<bool> allowed = body_ == Body::kValue
                                  ? value_->allowed_tokens()
                                  : std::vector<bool>(tokenizer().ordinary_tokens(), body_ != Body::kNone);
  for (TokenId token = 0; body_ == Body::kKey && token < allowed.size(); ++token) allowed[token] = is_in_text(token);
  allowed.resize(std::max(logits.size(), tokenizer().vocab_size()));
  for (const Branch& branch : branches_) {
    if (is_open(branch)) allowed[branch.tokens[depth_]] = true;
  }
  bool has_any = false;
  for (size_t token = 0; token < logits.size(); ++token) {
    has_any = has_any || allowed[token];
    if (!allowed[token]) logits[token] = -std::numeric_limits<float>::infinity();
  }
  if (!has_any) fail("no token can go on within the format; simplify the schema's patterns");
}

std::vector<TokenId> ReplyCursor::certain_tokens() const {
  const auto open = [this](const Branch& branch) { return is_open(branch); };
  const auto first = std::ranges::find_if(branches_, open);
  if (body_ == Body::kValue && first == branches_.end()) {
    std::string text = value_->certain_text();
    text.resize(find_invalid_utf8(text).value_or(text.size()));
    std::vector<TokenId> tokens = tokenizer().encode(text, false);
    // The last often merges with what follows.
    ValueMatcher after = *value_;
    const bool is_whole =
        std::ranges::all_of(tokens, [&](TokenId token) { return after.accept(token); }) && after.is_complete();
    if (!tokens.empty() && !is_whole) tokens.pop_back();
    return tokens;
  }
  const bool may_go_on =
      body_ == Body::kValue ? std::ranges::count(value_->allowed_tokens(), true) > 0 : body_ != Body::kNone;
  if (may_go_on || first == branches_.end()) return {};
  std::span<const TokenId> shared = std::span(first->tokens).subspan(depth_);
  for (const Branch& branch : branches_) {
    if (!is_open(branch)) continue;
    shared = {shared.begin(), std::ranges::mismatch(shared, std::span(branch.tokens).subspan(depth_)).in1};
  }
  return {shared.begin(), shared.end()};
}

const ReplyCursor& ReplyGuide::after(std::span<const TokenId> reply) {
  if (!cursor_ || reply.size() < length_) {
    cursor_.emplace(*format_, *library_);
    length_ = 0;
  }
  for (; length_ < reply.size(); ++length_) {
    if (!cursor_->accept(reply[length_]))
      fail("the stored beginning of this reply does not fit its format; delete it with millrace stored");
  }
  return *cursor_;
}

}  // namespace millrace
