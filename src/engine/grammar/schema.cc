#include "engine/grammar/schema.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <deque>
#include <map>
#include <set>

#include "base/error.h"
#include "engine/grammar/scalar_keywords.h"
#include "engine/grammar/shortest_value.h"

namespace millrace {
namespace {

using Type = Json::Type;

constexpr std::string_view kDefinitions = "#/$defs/";

// The keywords that lead to other schemas for the same value.
constexpr std::array<std::string_view, 4> kCombinators = {"$ref", "allOf", "anyOf", "oneOf"};

using Words = std::vector<std::string_view>;

bool is_among(std::string_view word, const Words& words) { return std::ranges::count(words, word) > 0; }

// These constrain no value.
bool is_annotation(std::string_view keyword) {
  static const Words known = {"title",         "description",     "default",
                              "examples",      "example",         "$schema",
                              "$id",           "$comment",        "$defs",
                              "definitions",   "deprecated",      "readOnly",
                              "writeOnly",     "contentEncoding", "contentMediaType",
                              "discriminator", "propertyOrdering"};
  return is_among(keyword, known) || keyword.starts_with("x-");
}

// The keywords that are enforced for each type. They say nothing of other types.
const std::vector<std::pair<std::string_view, Words>>& keywords_by_type() {
  static const std::vector<std::pair<std::string_view, Words>> table = {
      {"object", {"properties", "required", "additionalProperties"}},
      {"array", {"items", "prefixItems", "minItems", "maxItems"}},
      {"string", {"pattern", "format", "minLength", "maxLength"}},
      {"number", {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}},
      {"integer", {}},
      {"boolean", {}},
      {"null", {}}};
  return table;
}

bool allows_no_value(const Field& schema) { return schema.is(Type::kBoolean) && !schema.flag_or(true); }

bool has_type(const Json& value, std::string_view type) {
  if (type != "integer") return name_of(value.type) == type;
  return value.type == Type::kNumber && value.text.find_first_of(".eEN") == std::string::npos;
}

// As some generators of schemas write them.
bool constrains_nothing(std::string_view keyword, const Json& value) {
  return is_annotation(keyword) || (value.is_null() && keyword != "const") ||
         (is_among(keyword, {"uniqueItems", "nullable"}) && value.text == "false") ||
         (keyword == "propertyNames" && spaced_json(value) == R"({"type": "string"})");
}

// A step of a pointer in a URI's fragment.
std::string unescaped(std::string_view step) {
  std::string key;
  while (!step.empty()) {
    auto byte = static_cast<uint8_t>(step[0]);
    size_t size_bytes = 1;
    if (step.starts_with("~0") || step.starts_with("~1")) {
      byte = step[1] == '0' ? '~' : '/';
      size_bytes = 2;
    } else if (byte == '%' && step.size() >= 3) {
      size_bytes = std::from_chars(&step[1], &step[1] + 2, byte, 16).ptr - step.data();
    }
    key += static_cast<char>(byte);
    step.remove_prefix(size_bytes);
  }
  return key;
}

const Json* find_target(const Json& root, std::string_view target) {
  if (target != "#" && !target.starts_with("#/")) return nullptr;
  const Json* found = &root;
  for (std::string_view rest = target.substr(1); found != nullptr && !rest.empty();) {
    const std::string_view step = rest.substr(1, rest.find('/', 1) - 1);
    rest.remove_prefix(1 + step.size());
    const size_t place = found->type == Type::kArray ? parse_whole<size_t>(step).value_or(SIZE_MAX) : SIZE_MAX;
    found = place < found->items.size() ? &found->items[place] : found->find(unescaped(step));
  }
  return found;
}

struct PastLimit : Error {
  using Error::Error;
};

class SchemaCheck {
 public:
  SchemaCheck(const Field& root, Strictness strictness) : root_(root), strictness_(strictness) {}

  Json run() {
    if (spaced_json(root_.value()).size() > kMaxSchemaBytes)
      fail("{} is larger than {} bytes; shorten it", root_.path(), kMaxSchemaBytes);
    Json checked = check(root_, 1);
    Json definitions = Json::object();
    for (; !unchecked_.empty(); unchecked_.pop_front())
      definitions.add(std::to_string(definitions.keys.size()), check(unchecked_.front(), 1));
    if (!definitions.keys.empty()) checked.add("$defs", std::move(definitions));
    if (!has_short_values(checked, kMaxSchemaBytes))
      fail("{} has a part that refers only to itself, must hold itself, or needs over {} bytes; let it end sooner",
           root_.path(), kMaxSchemaBytes);
    if (strictness_ == Strictness::kStrict) {
      for (const auto& [schema, part] : typed_parts_) check_repeated_type(schema, part, checked);
    }
    return checked;
  }

 private:
  void cannot_enforce(const Field& schema, std::string_view keyword, std::string_view circumstance = "") const {
    if (strictness_ == Strictness::kLenient) return;
    fail("{} has the keyword {}{}, which cannot be enforced; take it out, or make the schema not strict", schema.path(),
         quote(keyword), circumstance);
  }

  void allow_only(const Field& schema, const std::function<bool(std::string_view)>& is_allowed,
                  std::string_view circumstance = "") const {
    for (const auto& [keyword, value] : schema.members()) {
      if (!is_allowed(keyword) && !constrains_nothing(keyword, value.value()))
        cannot_enforce(schema, keyword, circumstance);
    }
  }

  // In a schema that is not strict, an unsound part allows any value.
  Json check(const Field& schema, size_t depth) {
    if (depth > kMaxSchemaDepth)
      throw PastLimit(fmt::format("{} is more than {} schemas deep; flatten it", root_.path(), kMaxSchemaDepth));
    if (++subschemas_ > kMaxSubschemas)
      throw PastLimit(fmt::format("{} has more than {} schemas; shorten it", root_.path(), kMaxSubschemas));
    if (strictness_ == Strictness::kStrict || subschemas_ == 1) return check_keywords(schema, depth);
    try {
      Json checked = check_keywords(schema, depth);
      if (schema.value()["nullable"].text != "true") return checked;
      return Json::object({{"anyOf", Json::array({checked, Json::object({{"type", Json::string("null")}})})}});
    } catch (const PastLimit&) {
      throw;
    } catch (const Error&) {
      return Json::boolean(true);
    }
  }

  Json check_keywords(const Field& schema, size_t depth) {
    if (allows_no_value(schema)) fail("{} allows no value; take it out", schema.path());
    if (schema.is(Type::kBoolean)) return schema.value();
    if (!schema.is(Type::kObject)) schema.fail_type("a schema");
    for (const std::string_view keyword : kCombinators) {
      if (schema[keyword].is_null()) continue;
      allow_only(
          schema, [&](std::string_view other) { return other == keyword || other == "type"; },
          fmt::format(" beside {}", keyword));
      if (!schema["properties"].is_null())
        return check_keywords(Field(made_.emplace_back(with_parts_merged(schema.value())), std::string(schema.path())),
                              depth);
      Json checked = keyword == "$ref" ? check_reference(schema) : check_list(schema, keyword, depth);
      if (!schema["type"].is_null()) typed_parts_.emplace_back(schema, checked);
      return checked;
    }
    const std::vector<std::string> types = types_of(schema);
    if (schema.has("const") || !schema["enum"].is_null()) return check_values(schema, types);
    allow_only(schema, [](std::string_view keyword) {
      return keyword == "type" ||
             std::ranges::any_of(keywords_by_type(), [&](const auto& row) { return is_among(keyword, row.second); });
    });
    std::vector<Json> each;
    each.reserve(types.size());
    for (const std::string& type : types) each.push_back(check_type(schema, type, depth));
    if (each.empty()) return Json::boolean(true);
    return each.size() == 1 ? each[0] : Json::object({{"anyOf", Json::array(std::move(each))}});
  }

  // Without `type`, those that its keywords speak of.
  static std::vector<std::string> types_of(const Field& schema) {
    std::vector<std::string> types;
    const Field given = schema["type"];
    for (const Field& type : given.is(Type::kString) ? std::vector{given} : given.items()) {
      if (std::ranges::none_of(keywords_by_type(), [&](const auto& row) { return row.first == type.text(); }))
        fail("{} is {}; use a type of JSON Schema", type.path(), quote(type.text()));
      if (std::ranges::count(types, type.text()) == 0) types.push_back(type.text());
    }
    for (const auto& [type, keywords] : keywords_by_type()) {
      if (given.is_null() && std::ranges::any_of(keywords, [&](std::string_view word) { return schema.has(word); }))
        types.emplace_back(type);
    }
    return types;
  }

  // The object's own keywords, and the properties of its parts. Only those of which all must hold add required ones.
  Json with_parts_merged(const Json& schema) const {
    Json properties = Json::object();
    Json required = Json::array({});
    Json wanted = Json::array({});
    std::set<const Json*> seen;
    for (std::deque<std::pair<const Json*, bool>> open = {{&schema, true}}; !open.empty(); open.pop_front()) {
      const auto [part, must_hold] = open.front();
      if (part == nullptr || !seen.insert(part).second) continue;
      const Json& more = (*part)["properties"];
      for (size_t index = 0; index < more.keys.size(); ++index) {
        if (properties.find(more.keys[index]) == nullptr) properties.add(more.keys[index], more.items[index]);
      }
      for (const Json& name : (*part)["required"].items) (must_hold ? required : wanted).items.push_back(name);
      if (const Json* target = part->find("$ref"))
        open.emplace_back(find_target(root_.value(), target->text), must_hold);
      for (const std::string_view keyword : kCombinators) {
        for (const Json& next : (*part)[keyword].items) open.emplace_back(&next, must_hold && keyword == "allOf");
      }
    }
    for (const Json& name : wanted.items) {
      if (properties.find(name.text) == nullptr) properties.add(name.text, Json::boolean(true));
    }
    return Json::object({{"type", schema["type"]},
                         {"properties", std::move(properties)},
                         {"required", std::move(required)},
                         {"additionalProperties", schema["additionalProperties"]}});
  }

  // A `type` beside a reference or a list must only repeat what its parts say.
  void check_repeated_type(const Field& schema, const Json& checked, const Json& root) const {
    const std::vector<std::string> types = types_of(schema);
    const auto fits = [&](const Json& part) {
      return std::ranges::any_of(types, [&](const std::string& type) {
        const auto is_of_type = [&](const Json& value) { return has_type(value, type); };
        if (const Json* values = part.find("enum")) return std::ranges::all_of(values->items, is_of_type);
        return part["type"].text == type || (part["type"].text == "integer" && type == "number");
      });
    };
    if (!std::ranges::all_of(alternatives_of(checked, root), fits))
      cannot_enforce(schema, "type", " beside schemas of other types");
  }

  Json check_reference(const Field& schema) {
    const std::string& target = schema["$ref"].text();
    const Json* found = find_target(root_.value(), target);
    if (found == nullptr) {
      cannot_enforce(schema, "$ref", " with a target that is not in the schema");
      return Json::boolean(true);
    }
    const auto [number, is_new] = numbers_.try_emplace(found, numbers_.size());
    if (is_new) unchecked_.emplace_back(*found, fmt::format("{}{}", root_.path(), target.substr(1)));
    return Json::object({{"$ref", Json::string(fmt::format("{}{}", kDefinitions, number->second))}});
  }

  Json check_list(const Field& schema, std::string_view keyword, size_t depth) {
    const std::vector<Field> parts = schema[keyword].items();
    if (parts.empty()) fail("{} is empty; give at least one schema", schema[keyword].path());
    if (parts.size() == 1) return check(parts[0], depth + 1);
    if (keyword != "anyOf") cannot_enforce(schema, keyword, " with several schemas");
    if (keyword == "allOf") return Json::boolean(true);
    std::vector<Json> each;
    each.reserve(parts.size());
    for (const Field& part : parts) each.push_back(check(part, depth + 1));
    return Json::object({{"anyOf", Json::array(std::move(each))}});
  }

  Json check_values(const Field& schema, const std::vector<std::string>& types) const {
    const std::string keyword = schema.has("const") ? "const" : "enum";
    allow_only(
        schema,
        [&](std::string_view other) {
          return is_among(other, {"type", "enum", "const"});
        },
        " beside " + keyword);
    std::vector<Json> values;
    for (const Field& value : schema["enum"].is_null() ? std::vector{schema["const"]} : schema["enum"].items()) {
      const auto fits = [&](const std::string& type) { return has_type(value.value(), type); };
      const bool is_constant =
          !schema.has("const") || spaced_json(value.value()) == spaced_json(schema["const"].value());
      if (is_constant && (schema["type"].is_null() || std::ranges::any_of(types, fits)))
        values.push_back(value.value());
    }
    if (values.empty()) fail("{} has no value of its type; add one", schema[keyword].path());
    if (!std::ranges::all_of(values, is_written_exactly)) {
      cannot_enforce(schema, keyword, " with a huge number or a null character");
      return Json::boolean(true);
    }
    return Json::object({{"enum", Json::array(std::move(values))}});
  }

  Json check_type(const Field& schema, const std::string& type, size_t depth) {
    Json checked = Json::object({{"type", Json::string(type)}});
    if (type == "object") check_object(schema, checked, depth);
    if (type == "array") check_array(schema, checked, depth);
    const auto on_unenforced = [&](std::string_view keyword, std::string_view circumstance) {
      cannot_enforce(schema, keyword, circumstance);
    };
    if (type == "string") add_string_keywords(schema, checked, spare_repeated_characters_, on_unenforced);
    if (type == "number" || type == "integer") add_number_keywords(schema, checked, on_unenforced);
    return checked;
  }

  // Beside named properties there are no others, since the library would let one of those repeat a name.
  void check_object(const Field& schema, Json& checked, size_t depth) {
    const Field others = schema["additionalProperties"];
    const bool is_closed = allows_no_value(others);
    const auto other = [&] { return others.is_null() ? Json::boolean(true) : check(others, depth + 1); };
    Json properties = Json::object();
    for (const auto& [name, property] : schema["properties"].members()) {
      const bool is_forbidden =
          allows_no_value(property) && std::ranges::count(schema["required"].value().items, name, &Json::text) == 0;
      if (!is_forbidden) properties.add(name, check(property, depth + 1));
    }
    for (const Field& name : schema["required"].items()) {
      if (properties.find(name.required().text()) != nullptr) continue;
      if (is_closed) fail("{} is {}, which is no property; add it", name.path(), quote(name.text()));
      properties.add(name.text(), other());
    }
    const bool has_names = !properties.keys.empty() || !schema["properties"].value().keys.empty() ||
                           (schema.has("properties") && others.is_null());
    checked.add("additionalProperties", has_names || is_closed ? Json::boolean(false) : other());
    checked.add("properties", std::move(properties));
    if (!schema["required"].is_null()) checked.add("required", schema["required"].value());
  }

  void check_array(const Field& schema, Json& checked, size_t depth) {
    std::vector<Json> first;
    for (const Field& item : schema["prefixItems"].items()) first.push_back(check(item, depth + 1));
    const Field items = schema["items"];
    if (items.is(Type::kArray)) cannot_enforce(schema, "items", " with a list");
    checked.add("items", items.is(Type::kObject) ? check(items, depth + 1) : Json::boolean(!allows_no_value(items)));
    if (!first.empty()) checked.add("prefixItems", Json::array(std::move(first)));
    add_counts(schema, "minItems", "maxItems", checked);
  }

  const Field& root_;
  Strictness strictness_;
  size_t subschemas_ = 0;
  std::map<const Json*, size_t> numbers_;  // Of the definitions that references have become.
  std::deque<Field> unchecked_;
  std::deque<Json> made_;  // What some of the fields refer to.
  std::vector<std::pair<Field, Json>> typed_parts_;
  size_t spare_repeated_characters_ = 4 * kMaxRepeatedCharacters;
};

}  // namespace

Json enforceable_schema(const Field& schema, Strictness strictness) { return SchemaCheck(schema, strictness).run(); }

std::vector<Json> alternatives_of(const Json& subschema, const Json& root) {
  std::vector<Json> alternatives;
  std::set<const Json*> seen;
  for (std::deque<const Json*> open = {&subschema}; !open.empty(); open.pop_front()) {
    const Json& next = *open.front();
    if (!seen.insert(&next).second) continue;
    if (const Json* target = next.find("$ref")) {
      open.push_back(&root["$defs"][std::string_view(target->text).substr(kDefinitions.size())]);
    } else if (const Json* parts = next.find("anyOf")) {
      for (const Json& part : parts->items) open.push_back(&part);
    } else {
      alternatives.push_back(next);
    }
  }
  return alternatives;
}

std::string schema_of_any(std::vector<Json> alternatives, const Json& root) {
  return spaced_json(Json::object({{"anyOf", Json::array(std::move(alternatives))}, {"$defs", root["$defs"]}}));
}

}  // namespace millrace
