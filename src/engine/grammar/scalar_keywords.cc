#include "engine/grammar/scalar_keywords.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/units.h"
#include "engine/grammar/pattern.h"

namespace millrace {
namespace {

// The library's limits. It writes a number that has bounds with six decimals.
constexpr int64_t kLargestInteger = 9'000'000'000'000'000'000;
constexpr int64_t kLargestStep = 1024;
constexpr double kNarrowestRange = 2e-6;

// The nearest integer within a bound. `inward` is 1 for a lower bound, and -1 for an upper one.
std::optional<int64_t> integer_bound(const std::string& text, int inward, bool is_exclusive) {
  const double value = std::strtod(text.c_str(), nullptr);
  constexpr auto kLargest = static_cast<double>(kLargestInteger);
  if (value * inward <= -kLargest) return -inward * kLargestInteger;
  if (!(value * inward < kLargest)) return std::nullopt;
  const double rounded = std::ceil(value * inward) * inward;
  auto exact = static_cast<int64_t>(rounded);
  if (text.find_first_of(".eE") == std::string::npos) exact = std::stoll(text);
  return exact + (is_exclusive && rounded == value ? inward : 0);
}

void add_bounds(const Field& schema, Json& checked, const OnUnenforced& on_unenforced) {
  const bool is_integer = checked["type"].text == "integer";
  Json bounds = Json::object();
  std::array tightest = {-HUGE_VAL, -HUGE_VAL};  // The lower bound, and the upper one's negative.
  for (const std::string_view keyword : {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}) {
    if (schema[keyword].is_null()) continue;
    Json bound = schema[keyword].value();
    const int inward = keyword.ends_with("inimum") ? 1 : -1;
    if (bound.type != Json::Type::kNumber) return on_unenforced(keyword, " with no number");
    if (is_integer) {
      const std::optional<int64_t> whole = integer_bound(bound.text, inward, keyword.starts_with("exclusive"));
      if (!whole) return on_unenforced(keyword, " with so large a number");
      bound.text = std::to_string(*whole - (keyword.starts_with("exclusive") ? inward : 0));
    }
    double& side = tightest.at(inward < 0 ? 1 : 0);
    side = std::max(side, inward * std::strtod(bound.text.c_str(), nullptr) +
                              (is_integer && keyword.starts_with("exclusive") ? 1 : 0));
    bounds.add(std::string(keyword), std::move(bound));
  }
  if (-tightest[1] - tightest[0] < (is_integer ? 0 : kNarrowestRange))
    return on_unenforced(bounds.keys.back(), " with so narrow a range");
  for (size_t index = 0; index < bounds.keys.size(); ++index) checked.add(bounds.keys[index], bounds.items[index]);
}

}  // namespace

void add_counts(const Field& schema, const char* least, const char* most, Json& checked) {
  const size_t least_count = schema[least].count(0, INT32_MAX).value_or(0);
  if (least_count > 0) checked.add(least, {Json::Type::kNumber, std::to_string(least_count)});
  // Some generators write the largest number that they know.
  const double most_count = schema[most].number_or(INT32_MAX, static_cast<double>(least_count), 1e308);
  if (most_count < INT32_MAX)
    checked.add(most, {Json::Type::kNumber, std::to_string(static_cast<int32_t>(most_count))});
}

// The library takes only one of a format, a pattern and limits on the length.
void add_string_keywords(const Field& schema, Json& checked, size_t& spare_repeated_characters,
                         const OnUnenforced& on_unenforced) {
  constexpr std::array kLibraryFormats = {"duration", "email", "hostname", "ipv6", "uuid", "uri"};
  if (const Field format = schema["format"]; !format.is_null()) {
    if (const auto pattern = format_pattern(format.text())) {
      checked.add("pattern", Json::string(*pattern));
    } else if (std::ranges::count(kLibraryFormats, format.text()) > 0) {
      checked.add("format", format.value());
    } else {
      on_unenforced("format", " with " + quote(format.text()));
    }
  }
  std::string circumstance = checked.keys.size() > 1 ? " beside format" : "";
  if (const Field pattern = schema["pattern"]; !pattern.is_null()) {
    const auto whole = whole_pattern(pattern.text());
    if (!whole || whole->repeated_characters > spare_repeated_characters) {
      on_unenforced("pattern", " with " + quote(pattern.text()));
    } else if (!circumstance.empty()) {
      on_unenforced("pattern", circumstance);
    } else {
      spare_repeated_characters -= whole->repeated_characters;
      checked.add("pattern", Json::string(whole->text));
      circumstance = " beside pattern";
    }
  }
  if (circumstance.empty()) return add_counts(schema, "minLength", "maxLength", checked);
  for (const char* keyword : {"minLength", "maxLength"}) {
    if (!schema[keyword].is_null()) on_unenforced(keyword, circumstance);
  }
}

void add_number_keywords(const Field& schema, Json& checked, const OnUnenforced& on_unenforced) {
  add_bounds(schema, checked, on_unenforced);
  const Field step = schema["multipleOf"];
  if (step.is_null()) return;
  const int64_t whole_step = parse_whole<uint32_t>(step.value().text).value_or(0);
  if (checked["type"].text == "integer" && checked.keys.size() == 1 && whole_step > 0 && whole_step <= kLargestStep)
    return checked.add("multipleOf", {Json::Type::kNumber, std::to_string(whole_step)});
  on_unenforced("multipleOf", fmt::format(" other than up to {} on an integer without limits", kLargestStep));
}

bool is_written_exactly(const Json& value) {
  if (value.type == Json::Type::kNumber)
    return std::abs(std::strtod(value.text.c_str(), nullptr)) < static_cast<double>(kLargestInteger);
  return value.text.find('\0') == std::string::npos && std::ranges::all_of(value.items, is_written_exactly);
}

}  // namespace millrace
