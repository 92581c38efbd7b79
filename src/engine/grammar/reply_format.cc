#include "engine/grammar/reply_format.h"

#include <algorithm>
#include <map>

#include "engine/grammar/pattern.h"

namespace millrace {
namespace {

// A tag must stay short enough for the parser.
constexpr size_t kMaxKeyBytes = 512;

const ArgumentForm& any_of_type(std::string_view type) {
  return *std::ranges::find(any_argument(), type, &ArgumentForm::type);
}

// A string argument is raw text, with no quotes or escapes.
std::optional<ValueGrammar> text_grammar(const std::vector<Json>& strings, const Json& root) {
  std::vector<std::string> patterns;
  bool has_format = false;
  for (const Json& string : strings) {
    has_format = has_format || string.find("format") != nullptr;
    if (const Json* values = string.find("enum")) {
      std::string pattern;
      for (const Json& value : values->items) pattern += "|" + literal_pattern(value.text);
      patterns.push_back("(?:" + pattern.substr(1) + ")");
    } else if (const Json* pattern = string.find("pattern")) {
      patterns.push_back(pattern->text);
    } else if (string.keys.size() == 1) {
      return std::nullopt;
    } else {
      const Json& least = string["minLength"];
      patterns.push_back(
          fmt::format("[\\s\\S]{{{},{}}}", least.is_null() ? "0" : least.text, string["maxLength"].text));
    }
  }
  // Only the library knows the patterns of the formats.
  return has_format ? ValueGrammar::unquoted(schema_of_any(strings, root)) : ValueGrammar::text(patterns);
}

std::vector<ArgumentForm> forms_of(const Json& property, const Json& root, Strictness strictness) {
  std::map<std::string, std::vector<Json>> by_type;
  for (const Json& alternative : alternatives_of(property, root)) {
    if (alternative.type == Json::Type::kBoolean) return any_argument();
    std::map<std::string, std::vector<Json>> values;
    for (const Json& value : alternative["enum"].items) values[std::string(name_of(value.type))].push_back(value);
    for (auto& [type, each] : values) by_type[type].push_back(Json::object({{"enum", Json::array(std::move(each))}}));
    const std::string& type = alternative["type"].text;
    if (!type.empty()) by_type[type == "integer" ? "number" : type].push_back(alternative);
  }

  std::vector<ArgumentForm> forms;
  for (const auto& [type, alternatives] : by_type) {
    // The library fixes the order of keys, and within limits it forbids some characters and all but six decimals.
    const bool is_listed =
        std::ranges::all_of(alternatives, [](const Json& each) { return each.find("enum") != nullptr; });
    const bool is_exact =
        std::ranges::all_of(alternatives, [](const Json& each) { return each["type"].text == "integer"; }) ||
        (is_listed && type != "object" && type != "array");
    const bool is_plain = alternatives.size() == 1 && !is_listed && alternatives[0].keys.size() == 1;
    if (is_plain && alternatives[0]["type"].text == "integer") {
      static const ValueGrammar integer = ValueGrammar::json(R"({"type": "integer"})");
      forms.push_back({type, integer});
    } else if (is_plain || (strictness == Strictness::kLenient && !is_exact)) {
      forms.push_back(any_of_type(type));
    } else {
      forms.push_back({type, type == "string" ? text_grammar(alternatives, root)
                                              : ValueGrammar::json(schema_of_any(alternatives, root))});
    }
  }
  return forms;
}

bool lists_properties(const Json& object) {
  const auto is_short = [](const std::string& key) { return key.size() <= kMaxKeyBytes; };
  return object["type"].text == "object" && object["additionalProperties"].text == "false" &&
         std::ranges::all_of(object["properties"].keys, is_short);
}

void add_arguments(CallFormat& call, const Json& root, Strictness strictness) {
  std::vector<Json> objects = alternatives_of(root, root);
  if (objects.size() != 1 || !lists_properties(objects[0])) {
    call.takes_other_keys = true;
    if (strictness == Strictness::kLenient) return;
    for (Json& each : objects) {
      if (each.type == Json::Type::kBoolean)
        each = parse_json(R"({"type": "object", "additionalProperties": true})", "");
    }
    std::erase_if(objects, [](const Json& each) { return each["type"].text != "object"; });
    if (objects.empty()) fail("it allows no object; give it the type object");
    call.whole = ValueGrammar::json(schema_of_any(std::move(objects), root));
    return;
  }
  const Json& properties = objects[0]["properties"];
  for (size_t index = 0; index < properties.keys.size(); ++index) {
    const std::string& key = properties.keys[index];
    const bool is_required = std::ranges::count(objects[0]["required"].items, key, &Json::text) > 0;
    call.arguments.push_back({key, is_required, forms_of(properties.items[index], root, strictness)});
  }
}

}  // namespace

const std::vector<ArgumentForm>& any_argument() {
  static const std::vector<ArgumentForm> forms = [] {
    std::vector<ArgumentForm> made = {{"string"}};
    for (const char* type : {"number", "boolean", "null", "array", "object"}) {
      made.push_back({type, ValueGrammar::json(fmt::format(
                                R"({{"type": "{}", "items": true, "additionalProperties": true}})", type))});
    }
    return made;
  }();
  return forms;
}

CallFormat call_format(std::string tool, const Field& parameters, Strictness strictness) {
  CallFormat call{std::move(tool)};
  if (parameters.is_null()) return call;
  if (strictness == Strictness::kLenient) {
    try {
      add_arguments(call, enforceable_schema(parameters, strictness), strictness);
    } catch (const Error&) {
      return {.tool = std::move(call.tool), .takes_other_keys = true};
    }
    const Json& others = parameters.value()["additionalProperties"];
    call.takes_other_keys =
        call.takes_other_keys || (!others.is_null() && others.text != "false") || parameters.has("patternProperties");
    return call;
  }
  const Json root = enforceable_schema(parameters, strictness);
  try {
    add_arguments(call, root, strictness);
  } catch (const Error& error) {
    fail("{} cannot be enforced: {}", parameters.path(), error.what());
  }
  return call;
}

ValueGrammar answer_grammar(const Field& schema, Strictness strictness) {
  const Json root = enforceable_schema(schema, strictness);
  try {
    return ValueGrammar::json(spaced_json(root));
  } catch (const Error& error) {
    fail("{} cannot be enforced: {}", schema.path(), error.what());
  }
}

}  // namespace millrace
