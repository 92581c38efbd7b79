// All that Millrace asks of its grammar library, which only this header's source includes.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/text/tokenizer.h"

namespace millrace {

// What one value may be: an answer, or an argument of a call. Making one throws an Error for anything that the library
// refuses, or warns that it would ignore.
class ValueGrammar {
 public:
  // `schema` is what enforceable_schema() gave.
  static ValueGrammar json(const std::string& schema);
  // What stands between the quotes of such a string, if it needs no escape.
  static ValueGrammar unquoted(const std::string& schema);
  // Raw text that any of these regular expressions matches whole.
  static ValueGrammar text(const std::vector<std::string>& patterns);

 private:
  friend class GrammarLibrary;
  friend class ValueMatcher;
  struct Rules;

  std::shared_ptr<const Rules> rules_;
};

// A place within a value. A copy goes on by itself. It knows only ordinary tokens.
class ValueMatcher {
 public:
  ValueMatcher(const ValueMatcher& other);
  ValueMatcher(ValueMatcher&& other) noexcept;
  ValueMatcher& operator=(ValueMatcher other) noexcept;
  ~ValueMatcher();

  // If it returns false, nothing has changed.
  bool accept(TokenId token);
  bool is_complete() const;
  // One for each ordinary token.
  std::vector<bool> allowed_tokens() const;
  // What must come next, whatever follows it. It may end within a character.
  std::string certain_text() const;

 private:
  friend class GrammarLibrary;
  struct State;

  explicit ValueMatcher(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Compiles grammars for one vocabulary, which it reads at first use, and keeps the latest. Thread-safe.
class GrammarLibrary {
 public:
  explicit GrammarLibrary(const Tokenizer& tokenizer);
  ~GrammarLibrary();

  const Tokenizer& tokenizer() const { return tokenizer_; }
  ValueMatcher start(const ValueGrammar& grammar);

 private:
  friend class ValueMatcher;
  struct Compiler;

  const Tokenizer& tokenizer_;
  std::mutex mutex_;
  std::unique_ptr<Compiler> compiler_;
};

}  // namespace millrace
