#include "app/cli/model_options.h"

#include "base/system.h"

namespace millrace {

ModelFamily parse_model_family(std::string_view name) {
  const std::string lower = lower_case(name);
  for (const Release& release : kReleases) {
    if (lower == release.short_name || lower == fmt::format("kimi-{}", release.short_name)) return release.family;
  }
  fail("{} is not {} or {}", quote(name), kReleases[0].short_name, kReleases[1].short_name);
}

// A second model's folder lies beside the first one's, and has its name added.
std::filesystem::path usual_model_root(std::optional<ModelFamily> named_family) {
  std::optional<std::string> chosen = environment_variable("MILLRACE_ROOT");
  if (!chosen) chosen = environment_variable("DELTAFIN_ROOT");
  std::filesystem::path first = chosen.value_or(user_data_folder());
  if (!named_family) return first;
  std::filesystem::path second = first.has_filename() ? first : first.parent_path();
  second += fmt::format("-{}", release_of(*named_family).short_name);
  if (const std::optional<ModelFamily> held = family_in(first)) return held == named_family ? first : second;
  return family_in(second) != named_family && (chosen || named_family == ModelFamily::kK3) ? first : second;
}

void declare_model_root(Options& options, std::filesystem::path& model_root, std::optional<ModelFamily>* named_family) {
  model_root = usual_model_root();
  const auto is_given = std::make_shared<bool>();
  options.option("--model-root", "DIR",
                 "The model's folder (default: MILLRACE_ROOT, DELTAFIN_ROOT, then your data folder)",
                 [&model_root, is_given](const std::string& folder) {
                   model_root = folder;
                   *is_given = true;
                 });
  options.option("--model", "NAME",
                 "k3 or k3.1-pro, each in a folder of its own (default: what the folder holds, or k3)",
                 [&model_root, is_given, named_family](const std::string& name) {
                   const ModelFamily family = parse_model_family(name);
                   if (named_family != nullptr) *named_family = family;
                   if (!*is_given) model_root = usual_model_root(family);
                   if (const ModelFamily held = family_in(model_root).value_or(family); held != family)
                     fail("{} holds {}; choose another --model-root", quote_path(model_root), release_of(held).title);
                 });
}

}  // namespace millrace
