#include "engine/grammar/schema.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "base/error.h"
#include "engine/grammar/pattern.h"

namespace millrace {
namespace {

using Type = Json::Type;

constexpr std::string_view kDefinitions = "#/$defs/";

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

  Json check(const Field& schema, size_t depth) {
    if (depth > kMaxSchemaDepth) fail("{} is more than {} schemas deep; flatten it", root_.path(), kMaxSchemaDepth);
    if (++subschemas_ > kMaxSubschemas) fail("{} has more than {} schemas; shorten it", root_.path(), kMaxSubschemas);
    if (schema.is(Type::kBoolean) && !schema.flag_or(true)) fail("{} allows no value; take it out", schema.path());
    if (schema.is(Type::kBoolean)) return schema.value();
    if (!schema.is(Type::kObject)) schema.fail_type("a schema");
    for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf"}) {
      if (schema[keyword].is_null()) continue;
      allow_only(
          schema, [&](std::string_view other) { return other == keyword; }, fmt::format(" beside {}", keyword));
      return keyword == std::string_view("$ref") ? check_reference(schema) : check_list(schema, keyword, depth);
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

  Json check_reference(const Field& schema) {
    const std::string& target = schema["$ref"].text();
    const Json* found = target == "#" || target.starts_with("#/") ? &root_.value() : nullptr;
    for (std::string_view rest = std::string_view(target).substr(found != nullptr ? 1 : 0);
         found != nullptr && !rest.empty();) {
      const std::string_view step = rest.substr(1, rest.find('/', 1) - 1);
      rest.remove_prefix(1 + step.size());
      const size_t place = found->type == Type::kArray ? parse_whole<size_t>(step).value_or(SIZE_MAX) : SIZE_MAX;
      found = place < found->items.size() ? &found->items[place] : found->find(step);
    }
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
    return Json::object({{"enum", Json::array(std::move(values))}});
  }

  Json check_type(const Field& schema, const std::string& type, size_t depth) {
    Json checked = Json::object({{"type", Json::string(type)}});
    if (type == "object") check_object(schema, checked, depth);
    if (type == "array") check_array(schema, checked, depth);
    if (type == "string") check_string(schema, checked);
    if (type == "number" || type == "integer") check_number(schema, checked);
    return checked;
  }

  static void copy_counts(const Field& schema, const char* least, const char* most, Json& checked) {
    const size_t least_count = schema[least].count(0, INT32_MAX).value_or(0);
    if (least_count > 0) checked.add(least, {Type::kNumber, std::to_string(least_count)});
    // Some generators write the largest number that they know.
    const double most_count = schema[most].number_or(INT32_MAX, static_cast<double>(least_count), 1e308);
    if (most_count < INT32_MAX) checked.add(most, {Type::kNumber, std::to_string(static_cast<int32_t>(most_count))});
  }

  // Beside named properties there are no others, since the library would let one of those repeat a name.
  void check_object(const Field& schema, Json& checked, size_t depth) {
    const Field others = schema["additionalProperties"];
    const bool is_closed = others.is(Type::kBoolean) && !others.flag_or(true);
    const auto other = [&] { return others.is_null() ? Json::boolean(true) : check(others, depth + 1); };
    Json properties = Json::object();
    for (const auto& [name, property] : schema["properties"].members())
      properties.add(name, check(property, depth + 1));
    for (const Field& name : schema["required"].items()) {
      if (properties.find(name.required().text()) != nullptr) continue;
      if (is_closed) fail("{} is {}, which is no property; add it", name.path(), quote(name.text()));
      properties.add(name.text(), other());
    }
    const bool has_names =
        schema.has("properties") ? !properties.keys.empty() || others.is_null() : !properties.keys.empty();
    checked.add("additionalProperties", has_names || is_closed ? Json::boolean(false) : other());
    checked.add("properties", std::move(properties));
    if (!schema["required"].is_null()) checked.add("required", schema["required"].value());
  }

  void check_array(const Field& schema, Json& checked, size_t depth) {
    std::vector<Json> first;
    for (const Field& item : schema["prefixItems"].items()) first.push_back(check(item, depth + 1));
    const Field items = schema["items"];
    if (items.is(Type::kArray)) cannot_enforce(schema, "items", " with a list");
    const bool is_closed = items.is(Type::kBoolean) && !items.flag_or(true);
    checked.add("items", items.is(Type::kObject) ? check(items, depth + 1) : Json::boolean(!is_closed));
    if (!first.empty()) checked.add("prefixItems", Json::array(std::move(first)));
    copy_counts(schema, "minItems", "maxItems", checked);
  }

  // The library takes only one of a format, a pattern and limits on the length.
  void check_string(const Field& schema, Json& checked) const {
    static const Words formats = {"date",     "time", "date-time", "duration", "email",
                                  "hostname", "ipv4", "ipv6",      "uuid",     "uri"};
    std::string circumstance;
    if (const Field format = schema["format"]; !format.is_null()) {
      if (is_among(format.text(), formats)) {
        checked.add("format", format.value());
        circumstance = " beside format";
      } else {
        cannot_enforce(schema, "format", " with " + quote(format.text()));
      }
    }
    if (const Field pattern = schema["pattern"]; !pattern.is_null()) {
      if (const auto whole = whole_pattern(pattern.text()); whole && circumstance.empty()) {
        checked.add("pattern", Json::string(*whole));
        circumstance = " beside pattern";
      } else {
        cannot_enforce(schema, "pattern", whole ? circumstance : " with " + quote(pattern.text()));
      }
    }
    if (circumstance.empty()) return copy_counts(schema, "minLength", "maxLength", checked);
    for (const char* keyword : {"minLength", "maxLength"}) {
      if (!schema[keyword].is_null()) cannot_enforce(schema, keyword, circumstance);
    }
  }

  void check_number(const Field& schema, Json& checked) const {
    for (const char* keyword : {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}) {
      if (schema[keyword].is(Type::kNumber)) {
        checked.add(keyword, schema[keyword].value());
      } else if (!schema[keyword].is_null()) {
        cannot_enforce(schema, keyword, " with no number");
      }
    }
    const Field step = schema["multipleOf"];
    if (step.is_null()) return;
    if (checked["type"].text == "integer" && checked.keys.size() == 1 && has_type(step.value(), "integer"))
      return checked.add("multipleOf", step.value());
    cannot_enforce(schema, "multipleOf", " other than on an integer without limits");
  }

  const Field& root_;
  Strictness strictness_;
  size_t subschemas_ = 0;
  std::map<const Json*, size_t> numbers_;  // Of the definitions that references have become.
  std::deque<Field> unchecked_;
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
