#include "storage/checkpoint/config_section.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"

namespace millrace {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kRestore = "correct it or download the file again";
constexpr std::string_view kOtherModel = "use a Kimi K3 checkpoint as Moonshot released it";

// Transformers adds keys with every release, so a list of the harmless ones would go stale. These words, at the start
// of any part of a name, mark the others.
constexpr std::array kFeatureWords = {
    "act_", "activation", "alibi",   "attention",  "attn",    "bias",   "cap_",         "clamp",    "clip",  "conv_",
    "dsa",  "expert",     "gate",    "index",      "kda",     "kv",     "layer",        "limit",    "logit", "lora",
    "mla",  "mlp",        "moe",     "multiplier", "norm",    "qk",     "quantization", "residual", "rope",  "rotary",
    "rout", "scal",       "scoring", "sliding",    "softcap", "sparse", "swiglu",       "topk",     "window"};

bool names_a_feature(const std::string& key) {
  if (key.starts_with('_') || key.starts_with("output_") || key.ends_with("_dropout")) return false;
  return std::any_of(kFeatureWords.begin(), kFeatureWords.end(), [padded = "_" + key + "_"](const char* word) {
    return padded.find(std::string("_") + word) != std::string::npos;
  });
}

bool is_switched_off(const Json& value) { return value.empty() || value == false || value == 0; }

// Never descends, since a value may be nested deeper than the stack allows.
std::string describe(const Json& value) {
  if (value.is_array()) return "a list";
  if (value.is_object()) return "an object";
  return value.is_string() ? quote(value.get_ref<const std::string&>()) : value.dump();
}

bool is_whole_number(const Json& value, size_t lowest, size_t highest) {
  return value.is_number_unsigned() && value.get<uint64_t>() >= lowest && value.get<uint64_t>() <= highest;
}

}  // namespace

ConfigSection::ConfigSection(const Json& object, std::string source, std::string prefix)
    : object_(object), source_(std::move(source)), prefix_(std::move(prefix)) {}

const Json* ConfigSection::find(const std::string& key) {
  known_keys_.insert(key);
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

std::vector<std::string> ConfigSection::keys() const {
  std::vector<std::string> names;
  for (const auto& item : object_.items()) names.push_back(item.key());
  return names;
}

ConfigSection ConfigSection::section(const std::string& key) {
  const Json* value = find(key);
  if (value == nullptr) refuse(key, "Kimi K3 has it");
  if (!value->is_object()) reject(key, "it must be an object");
  return {*value, source_, prefix_ + key + "."};
}

size_t ConfigSection::whole_number(const std::string& key, size_t lowest, size_t highest) {
  const Json* value = find(key);
  if (value == nullptr || !is_whole_number(*value, lowest, highest)) {
    reject(key, fmt::format("it must be a whole number from {} to {}", lowest, highest));
  }
  return value->get<size_t>();
}

std::vector<size_t> ConfigSection::whole_numbers(const std::string& key, size_t lowest, size_t highest) {
  const Json* list = find(key);
  if (list == nullptr) return {};
  if (!list->is_array()) return {whole_number(key, lowest, highest)};
  std::vector<size_t> numbers;
  for (const Json& value : *list) {
    if (!is_whole_number(value, lowest, highest)) {
      reject(key, fmt::format("its entry {} is not a whole number from {} to {}", describe(value), lowest, highest));
    }
    numbers.push_back(value.get<size_t>());
  }
  return numbers;
}

float ConfigSection::real_number(const std::string& key, double lowest, double highest) {
  const Json* value = find(key);
  if (value == nullptr || !value->is_number() || value->get<double>() < lowest || value->get<double>() > highest) {
    reject(key, fmt::format("it must be a number from {} to {}", lowest, highest));
  }
  return value->get<float>();
}

void ConfigSection::expect(const std::string& key, const Json& supported) {
  const Json* value = find(key);
  if (value == nullptr ? supported.is_null() : *value == supported) return;
  refuse(key, fmt::format("Millrace supports only {}", describe(supported)));
}

void ConfigSection::expect_if_present(const std::string& key, const Json& supported) {
  if (has(key)) expect(key, supported);
}

void ConfigSection::ignore(std::initializer_list<const char*> keys) { known_keys_.insert(keys.begin(), keys.end()); }

void ConfigSection::refuse_unknown_features() const {
  for (const auto& item : object_.items()) {
    if (known_keys_.contains(item.key()) || is_switched_off(item.value()) || !names_a_feature(item.key())) continue;
    refuse(item.key(), "Millrace does not implement that key");
  }
}

void ConfigSection::refuse(const std::string& key, std::string_view objection) const {
  fail_at(key, objection, kOtherModel);
}

void ConfigSection::reject(const std::string& key, std::string_view objection) const {
  fail_at(key, objection, kRestore);
}

void ConfigSection::fail_at(const std::string& key, std::string_view objection, std::string_view remedy) const {
  const auto found = object_.find(key);
  fail("{}: {} is {}, but {}; {}", source_, quote(prefix_ + key), found == object_.end() ? "missing" : describe(*found),
       objection, remedy);
}

Json parse_config_object(std::string_view text, std::string_view source) {
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    fail("{} is not valid JSON at line {}; {}", source, 1 + std::count(before.begin(), before.end(), '\n'), kRestore);
  } catch (const Json::out_of_range&) {
    fail("{} holds a number that is too large; {}", source, kRestore);
  }
  if (!value.is_object()) fail("{} does not hold a JSON object; {}", source, kRestore);
  return value;
}

}  // namespace millrace
