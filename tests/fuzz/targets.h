#pragma once

#include <functional>
#include <string>
#include <vector>

namespace millrace {

// A parser, with sound inputs for it. Whatever `parse` is given, it returns or throws an Error.
struct FuzzTarget {
  std::string name;
  std::vector<std::string> samples;
  std::function<void(std::string_view input)> parse;
};

std::vector<FuzzTarget> file_targets();
std::vector<FuzzTarget> text_targets();

inline std::vector<FuzzTarget> fuzz_targets() {
  std::vector<FuzzTarget> targets = file_targets();
  for (FuzzTarget& target : text_targets()) targets.push_back(std::move(target));
  return targets;
}

}  // namespace millrace
