// millrace storage and millrace remove.

#include <fmt/ranges.h>
#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/running_servers.h"
#include "app/cli/stats_report.h"
#include "app/options/config_file.h"
#include "app/terminal/console.h"
#include "install/removal/remove.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostNamesShown = 3;

void declare_further_drives(Options& options, std::vector<fs::path>& drives, const char* help) {
  options.option(
      "--drive", "PATH", help, [&drives](const std::string& path) { drives.emplace_back(path); },
      Options::Count::kRepeated);
}

std::string rows_of(std::span<const FileGroup> groups) {
  std::string rows;
  for (const FileGroup& group : groups) {
    if (!group.files.empty())
      rows += fmt::format("  {:>9}  {}: {}\n", format_bytes(group.size_bytes), shell_word(group.folder.native()),
                          group.content);
  }
  return rows;
}

std::string remarks_on(const Footprint& footprint) {
  std::vector<std::string> remarks = footprint.drives.remarks;
  if (!footprint.fault.empty()) remarks.push_back(footprint.fault);
  if (footprint.drives.has_lost_its_folder && !footprint.groups.empty())
    remarks.emplace_back("Its model folder is gone. If that was only moved or unplugged, it still needs these files");
  for (const fs::path& drive : footprint.drives.missing_drives)
    remarks.push_back(fmt::format("Its drive {} is not connected", shell_word(drive.native())));
  for (const FileGroup& group : footprint.groups) {
    const auto link = std::ranges::find_if(group.files, [](const fs::path& file) { return fs::is_symlink(file); });
    if (link != group.files.end())
      remarks.push_back(
          fmt::format("What its links lead to is not part of it, such as {}", shell_word(real_path(*link).native())));
  }
  if (const std::vector<std::string>& names = footprint.other_names; !names.empty()) {
    std::vector<std::string> shown;
    std::ranges::transform(std::span(names).first(std::min(names.size(), kMostNamesShown)), std::back_inserter(shown),
                           quote);
    remarks.push_back(
        fmt::format("Not part of it: {}{}, with {} in files", fmt::join(shown, ", "),
                    names.size() > shown.size() ? fmt::format(" and {} more", names.size() - shown.size()) : "",
                    format_bytes(footprint.other_bytes)));
  }
  std::string text;
  for (const std::string& remark : remarks) text += fmt::format("  {}\n", remark);
  return text;
}

std::string describe_footprint(const Footprint& footprint) {
  return fmt::format("The installation {}: {}\n{}{}", shell_word(footprint.root.native()),
                     format_bytes(footprint.size_bytes()), rows_of(footprint.groups), remarks_on(footprint));
}

nlohmann::ordered_json groups_json(std::span<const FileGroup> groups) {
  auto list = nlohmann::ordered_json::array();
  for (const FileGroup& group : groups) {
    if (!group.files.empty())
      list.push_back({{"path", group.folder.native()},
                      {"content", group.content},
                      {"files", group.files.size()},
                      {"bytes", group.size_bytes}});
  }
  return list;
}

nlohmann::ordered_json footprint_json(const Footprint& footprint) {
  nlohmann::ordered_json fields = {{"root", footprint.root.native()},
                                   {"bytes", footprint.size_bytes()},
                                   {"has_lost_its_folder", footprint.drives.has_lost_its_folder},
                                   {"parts", groups_json(footprint.groups)},
                                   {"missing_drives", std::vector<std::string>(footprint.drives.missing_drives.begin(),
                                                                               footprint.drives.missing_drives.end())}};
  if (!footprint.fault.empty()) fields["error"] = footprint.fault;
  return fields;
}

FileGroup files_in(const fs::path& folder, std::string content,
                   const std::function<bool(std::string_view name)>& counts) {
  FileGroup group{std::move(content), folder};
  for (const std::string& name : is_absent(folder) ? std::vector<std::string>() : list_folder(folder)) {
    if (counts(name) && !name.ends_with(".partial")) group.add_file(folder / name);
  }
  return group;
}

// What belongs to the user, and to no installation.
std::vector<FileGroup> list_user_files(const StateOptions& state) {
  const fs::path folder = user_state_folder();
  const auto is_of_store = [](std::string_view name) { return name.starts_with("work.sqlite") || name == "work.lock"; };
  std::vector<FileGroup> groups = {files_in(state.store_folder.value_or(folder),
                                            "stored work, which millrace stored lists and deletes", is_of_store),
                                   files_in(state.prefix_folder(), "saved prefixes, a cache", is_blob_name)};
  for (const auto& [name, content] :
       {std::pair("usage", "counts of the experts' use"), std::pair("checksums", "notes on shards"),
        std::pair("gpus", "self-tests of GPUs"), std::pair("installations", "where the models' folders are"),
        std::pair("placements", "where their drives are"), std::pair("servers", "where servers listen")})
    groups.push_back(files_in(folder / name, content, [](std::string_view) { return true; }));
  if (const std::optional<fs::path> config = choose_config_file(std::nullopt))
    groups.emplace_back(FileGroup{"your options", *config}).add_file(*config);
  return groups;
}

class StorageCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, model_root_);
    declare_further_drives(options, drives_, "A folder in which to look for placed weights as well (repeatable)");
    state_.declare_folders(options);
    options.flag("--json", json_, "Print one JSON object in place of the text");
  }

  int run() override {
    std::vector<fs::path> roots = {model_root_, user_data_folder()};
    for (const Release& release : kReleases) roots.push_back(usual_model_root(release.family));
    std::vector<Footprint> installations;
    {
      const LongWork looking;
      installations = list_installations(roots, drives_);
    }
    const std::vector<FileGroup> user_files = list_user_files(state_);
    uint64_t total_bytes = 0;
    for (const FileGroup& group : user_files) total_bytes += group.size_bytes;
    std::string text;
    auto list = nlohmann::ordered_json::array();
    for (const Footprint& footprint : installations) {
      total_bytes += footprint.size_bytes();
      text += describe_footprint(footprint);
      list.push_back(footprint_json(footprint));
    }
    if (const std::string rows = rows_of(user_files); !rows.empty()) text += "Your work, and notes:\n" + rows;
    text += fmt::format("In all: {}{}\n", format_bytes(total_bytes),
                        installations.empty() ? "" : "; millrace remove --model-root DIR deletes an installation");
    console().print(
        json_ ? json_line({{"installations", list}, {"state", groups_json(user_files)}, {"bytes", total_bytes}})
              : text);
    return 0;
  }

 private:
  fs::path model_root_;
  std::vector<fs::path> drives_;
  StateOptions state_;
  bool json_ = false;
};

class RemoveCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, model_root_);
    declare_further_drives(options, drives_,
                           "A drive of this model, if it is not found or not known to be its own (repeatable)");
    options.flag("--dry-run", is_dry_run_, "Show what would go, and delete nothing");
    options.flag("--yes", is_confirmed_, "Delete without asking");
  }

  int run() override {
    const Footprint footprint = find_footprint(model_root_, drives_);
    if (footprint.is_empty()) {
      fail("{} has no file that Millrace has stored; millrace storage lists those that do", quote_path(footprint.root));
    }
    console().print(describe_footprint(footprint));
    if (is_dry_run_) return 0;
    lock(footprint);
    if (!is_confirmed_ && !footprint.groups.empty()) ask(footprint);
    const std::vector<File> locks = lock(footprint);
    const InterruptScope interrupts;
    remove_installation(footprint, byte_progress("deleting"));
    console().clear_status();
    console().note(fmt::format("{} are free again; your stored work and saved prefixes stay",
                               format_bytes(footprint.size_bytes())));
    if (footprint.drives.missing_drives.empty()) return 0;
    const std::string drive = quote_path(footprint.drives.missing_drives.front());
    if (is_absent(owner_hint_path(footprint.root)) || placement_named_by(footprint.root))
      fail("the drive {} is not connected; once it is, millrace storage lists what is on it", drive);
    fail("the drive {} is not connected; connect it and run this again, or if it is gone for good, delete {}", drive,
         quote_path(owner_hint_path(footprint.root)));
  }

 private:
  // A server that has given its memory back holds no lock on the model.
  static std::vector<File> lock(const Footprint& footprint) {
    if (const std::optional<RunningServer> server = find_running_server(footprint.root))
      fail("the server at {} has this model; stop it first", server->url);
    return lock_for_removal(footprint);
  }

  static void ask(const Footprint& footprint) {
    if (::isatty(STDIN_FILENO) != 1) fail("nothing is deleted, since nobody can be asked; add --yes");
    console().print_aside(
        fmt::format("This deletes {} for good. Type yes to go on: ", format_bytes(footprint.size_bytes())));
    std::string answer;
    std::getline(std::cin, answer);
    if (lower_case(trimmed(answer)) != "yes") fail("nothing is deleted; to go on, run this again and type yes");
  }

  fs::path model_root_;
  std::vector<fs::path> drives_;
  bool is_dry_run_ = false;
  bool is_confirmed_ = false;
};

}  // namespace

std::unique_ptr<Command> make_storage_command() { return std::make_unique<StorageCommand>(); }
std::unique_ptr<Command> make_remove_command() { return std::make_unique<RemoveCommand>(); }

}  // namespace millrace
