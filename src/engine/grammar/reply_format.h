// What a reply may hold: the form of its answer, and the calls that it may or must make.
#pragma once

#include "engine/grammar/schema.h"
#include "engine/grammar/value_grammar.h"

namespace millrace {

// One of the JSON types that an argument may have, as K3 names it in the argument's tag.
struct ArgumentForm {
  std::string type;
  std::optional<ValueGrammar> grammar;  // Without one, it is any text.
};

// A form for each type.
const std::vector<ArgumentForm>& any_argument();

struct ArgumentFormat {
  std::string key;
  bool is_required = false;
  std::vector<ArgumentForm> forms;
};

// K3 writes arguments one by one, so they may come in any order.
struct CallFormat {
  std::string tool;
  std::vector<ArgumentFormat> arguments;
  bool takes_other_keys = false;
  // For a strict schema that is no plain list of properties: all arguments as one JSON object, in place of the above.
  std::optional<ValueGrammar> whole;
};

// `parameters` may be null. A lenient tool is never refused for its schema: it gets its keys, its types and what can be
// enforced without forbidding a valid call.
CallFormat call_format(std::string tool, const Field& parameters, Strictness strictness);

// Throws an Error that names the field.
ValueGrammar answer_grammar(const Field& schema, Strictness strictness);

struct ReplyFormat {
  std::optional<ValueGrammar> answer;  // Without one, it is any text.
  std::vector<CallFormat> calls;
  bool must_call = false;
  bool begins_thinking = false;
  std::vector<TokenId> answer_start;  // The part of the answer that is in the prompt.
};

}  // namespace millrace
