#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "base/random.h"
#include "engine/text/json.h"
#include "engine/text/tokenizer.h"
#include "support/files.h"

namespace millrace {

inline std::vector<Json> golden_cases(std::string_view file_name) {
  std::vector<Json> cases;
  std::istringstream lines(read_bytes(golden_path(file_name)));
  for (std::string line; std::getline(lines, line);) cases.push_back(parse_json(line, file_name));
  return cases;
}

inline bool is_true(const Json& value) { return value.text == "true"; }

inline std::vector<TokenId> ids_in(const Json& array) {
  std::vector<TokenId> ids;
  ids.reserve(array.items.size());
  for (const Json& item : array.items) ids.push_back(static_cast<TokenId>(std::stoul(item.text)));
  return ids;
}

// Each byte is the token of the same number.
inline const Tokenizer& byte_tokenizer() {
  static const Tokenizer tokenizer = Tokenizer::load(golden_path("tiny"));
  return tokenizer;
}

// Null without the released files.
inline const Tokenizer* released_tokenizer() {
  const auto folder = released_files();
  if (!folder) return nullptr;
  static const Tokenizer tokenizer = Tokenizer::load(*folder);
  return &tokenizer;
}

inline std::vector<const Tokenizer*> available_tokenizers() {
  if (released_tokenizer() == nullptr) return {&byte_tokenizer()};
  return {&byte_tokenizer(), released_tokenizer()};
}

// Full of what the tokenizer, the chat format and JSON treat specially.
inline std::string random_text(Random& random, size_t most_fragments) {
  static const std::vector<std::string> fragments = {
      "a", "Word", "HTTP", " ",  "  ", "\n",     "\r\n", "\t", "'s",       "1234",    "世界",           "𠀀",   "é",
      "😀", "\x01", "\"",   "\\", "&",  "&quot;", "=\"",  "{",  "<|open|>", "<|sep|>", "<|end_of_msg|>", "[EOS]"};
  std::string text;
  for (size_t left = random.below(most_fragments + 1); left > 0; --left)
    text += fragments[random.below(fragments.size())];
  return text;
}

}  // namespace millrace
