#pragma once

#include <cstddef>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

// Typed reading of one JSON object in a config file. Every error names the file and the key's whole path. A null
// counts as absent, as it does in Transformers.
class ConfigSection {
 public:
  // `source` names the file in messages. `object` must outlive the section.
  ConfigSection(const nlohmann::json& object, std::string source, std::string prefix = {});

  bool has(const std::string& key) { return find(key) != nullptr; }
  std::vector<std::string> keys() const;
  ConfigSection section(const std::string& key);
  size_t whole_number(const std::string& key, size_t lowest, size_t highest);
  // A list, a lone number, or nothing.
  std::vector<size_t> whole_numbers(const std::string& key, size_t lowest, size_t highest);
  float real_number(const std::string& key, double lowest, double highest);

  void expect(const std::string& key, const nlohmann::json& supported);
  void expect_if_present(const std::string& key, const nlohmann::json& supported);
  void ignore(std::initializer_list<const char*> keys);
  // Refuses a key that nothing has asked for, if it is switched on and its name speaks of the model's arithmetic.
  void refuse_unknown_features() const;

  // Both throw "FILE: KEY is VALUE, but `objection`": refuse() for another model's value, reject() for a wrong one.
  [[noreturn]] void refuse(const std::string& key, std::string_view objection) const;
  [[noreturn]] void reject(const std::string& key, std::string_view objection) const;

 private:
  const nlohmann::json* find(const std::string& key);
  [[noreturn]] void fail_at(const std::string& key, std::string_view objection, std::string_view remedy) const;

  const nlohmann::json& object_;
  std::string source_;
  std::string prefix_;
  std::set<std::string> known_keys_;
};

// The JSON object in `text`.
nlohmann::json parse_config_object(std::string_view text, std::string_view source);

}  // namespace millrace
