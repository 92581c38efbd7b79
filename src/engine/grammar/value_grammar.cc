#include "engine/grammar/value_grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>

#include "base/units.h"
#include "engine/text/utf8.h"

namespace {

// The library logs from a destructor, so a warning cannot be thrown at once.
thread_local std::string first_warning;

}  // namespace

namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  if (first_warning.empty()) first_warning = message;
}

}  // namespace xgrammar

namespace millrace {
namespace {

constexpr int64_t kCompiledBytes = 32 * kMiB;

enum class ValueKind : uint8_t { kJson, kUnquoted, kText };

template <typename Work>
auto in_library(Work work) {
  first_warning.clear();
  try {
    auto result = work();
    if (first_warning.empty()) return result;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    first_warning = error.what();
  }
  fail("the grammar library says {}; simplify the schema", quote(first_warning));
}

// The separators of K3's own JSON. With no other blanks, none can go on for ever, and more tokens are certain.
xgrammar::Grammar grammar_of(const std::string& schema) {
  return xgrammar::Grammar::FromJSONSchema(schema, false, std::nullopt, {{", ", ": "}});
}

bool needs_escape(char byte) { return static_cast<uint8_t>(byte) < ' ' || byte == '"' || byte == '\\'; }

// The library lets control characters into a JSON string that has limits on its length. It also takes surrogates and
// overlong forms for characters, each of which would become several U+FFFD.
class ByteScanner {
 public:
  bool take(std::string_view bytes, ValueKind kind) {
    for (const char byte : bytes) {
      if (kind == ValueKind::kUnquoted && needs_escape(byte)) return false;
      if (kind == ValueKind::kJson && is_in_string_ && static_cast<uint8_t>(byte) < ' ') return false;
      if (byte == '"' && !is_escaping_) is_in_string_ = !is_in_string_;
      is_escaping_ = byte == '\\' && !is_escaping_;
      character_ += byte;
      const Utf8Character::Status status = first_character(character_).status;
      if (status == Utf8Character::Status::kInvalid) return false;
      if (status == Utf8Character::Status::kValid) character_.clear();
    }
    return true;
  }

 private:
  bool is_in_string_ = false;
  bool is_escaping_ = false;
  std::string character_;  // Its bytes so far.
};

}  // namespace

struct ValueGrammar::Rules {
  ValueKind kind;
  xgrammar::Grammar grammar;
};

ValueGrammar ValueGrammar::json(const std::string& schema) {
  ValueGrammar made;
  made.rules_ = std::make_shared<Rules>(Rules{ValueKind::kJson, in_library([&] { return grammar_of(schema); })});
  return made;
}

ValueGrammar ValueGrammar::unquoted(const std::string& schema) {
  ValueGrammar made;
  made.rules_ = std::make_shared<Rules>(Rules{ValueKind::kUnquoted, in_library([&] { return grammar_of(schema); })});
  return made;
}

ValueGrammar ValueGrammar::text(const std::vector<std::string>& patterns) {
  const auto make = [&] {
    std::vector<xgrammar::Grammar> each;
    each.reserve(patterns.size());
    for (const std::string& pattern : patterns) each.push_back(xgrammar::Grammar::FromRegex(pattern));
    return xgrammar::Grammar::Union(each);
  };
  ValueGrammar made;
  made.rules_ = std::make_shared<Rules>(Rules{ValueKind::kText, in_library(make)});
  return made;
}

struct GrammarLibrary::Compiler {
  explicit Compiler(const Tokenizer& its_tokenizer)
      : tokenizer(its_tokenizer), compiler(vocabulary_of(tokenizer), 1, true, kCompiledBytes) {
    for (TokenId token = 0; token < tokenizer.ordinary_tokens(); ++token) {
      const std::string_view bytes = tokenizer.bytes_of(token);
      if (std::ranges::any_of(bytes, needs_escape) || find_invalid_utf8(bytes)) delicate_tokens.push_back(token);
    }
  }

  // The library wants a stop token, which is never offered to it.
  static xgrammar::TokenizerInfo vocabulary_of(const Tokenizer& tokenizer) {
    std::vector<std::string> spellings(tokenizer.ordinary_tokens() + 1);
    for (TokenId token = 0; token < tokenizer.ordinary_tokens(); ++token) spellings[token] = tokenizer.bytes_of(token);
    return {spellings, xgrammar::VocabType::RAW, std::nullopt,
            std::vector{static_cast<int32_t>(tokenizer.ordinary_tokens())}};
  }

  const Tokenizer& tokenizer;
  xgrammar::GrammarCompiler compiler;
  std::vector<TokenId> delicate_tokens;  // With a byte that JSON escapes, or a part of a character.
};

struct ValueMatcher::State {
  const GrammarLibrary::Compiler& library;
  ValueKind kind;
  xgrammar::GrammarMatcher matcher;
  ByteScanner scanner;

  bool may_hold(std::string_view bytes) const { return ByteScanner(scanner).take(bytes, kind); }
};

ValueMatcher::ValueMatcher(std::unique_ptr<State> state) : state_(std::move(state)) {}
ValueMatcher::ValueMatcher(ValueMatcher&& other) noexcept = default;
ValueMatcher::~ValueMatcher() = default;

ValueMatcher::ValueMatcher(const ValueMatcher& other) : state_(std::make_unique<State>(*other.state_)) {
  state_->matcher = state_->matcher.Fork();
}

ValueMatcher& ValueMatcher::operator=(ValueMatcher other) noexcept {
  state_.swap(other.state_);
  return *this;
}

bool ValueMatcher::accept(TokenId token) {
  const Tokenizer& tokenizer = state_->library.tokenizer;
  if (token >= tokenizer.ordinary_tokens() || !state_->may_hold(tokenizer.bytes_of(token)) ||
      !state_->matcher.AcceptToken(static_cast<int32_t>(token)))
    return false;
  state_->scanner.take(tokenizer.bytes_of(token), state_->kind);
  return true;
}

bool ValueMatcher::is_complete() const {
  if (state_->kind != ValueKind::kUnquoted) return state_->matcher.IsCompleted();
  xgrammar::GrammarMatcher closed = state_->matcher.Fork();
  return closed.AcceptString("\"") && closed.IsCompleted();
}

std::vector<bool> ValueMatcher::allowed_tokens() const {
  const Tokenizer& tokenizer = state_->library.tokenizer;
  std::vector<uint32_t> words(xgrammar::GetBitmaskSize(static_cast<int>(tokenizer.ordinary_tokens()) + 1));
  auto word_count = static_cast<int64_t>(words.size());
  DLTensor mask{words.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &word_count, nullptr, 0};
  state_->matcher.FillNextTokenBitmask(&mask);
  std::vector<bool> allowed(tokenizer.ordinary_tokens());
  for (size_t token = 0; token < allowed.size(); ++token) {
    if ((words[token / 32] >> token % 32 & 1) != 0) allowed[token] = true;
  }
  for (const TokenId token : state_->library.delicate_tokens) {
    if (allowed[token]) allowed[token] = state_->may_hold(tokenizer.bytes_of(token));
  }
  return allowed;
}

std::string ValueMatcher::certain_text() const {
  std::string text = state_->matcher.FindJumpForwardString();
  if (state_->kind == ValueKind::kUnquoted) text.erase(std::ranges::find_if(text, needs_escape), text.end());
  return text;
}

GrammarLibrary::GrammarLibrary(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}
GrammarLibrary::~GrammarLibrary() = default;

ValueMatcher GrammarLibrary::start(const ValueGrammar& grammar) {
  const std::lock_guard lock(mutex_);
  if (!compiler_) compiler_ = std::make_unique<Compiler>(tokenizer_);
  const auto& [kind, rules] = *grammar.rules_;
  xgrammar::GrammarMatcher matcher(
      in_library([this, &uncompiled = rules] { return compiler_->compiler.CompileGrammar(uncompiled); }));
  if (kind == ValueKind::kUnquoted) matcher.AcceptString("\"");
  return ValueMatcher(std::make_unique<ValueMatcher::State>(ValueMatcher::State{*compiler_, kind, std::move(matcher)}));
}

}  // namespace millrace
