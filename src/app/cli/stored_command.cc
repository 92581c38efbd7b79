#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/terminal/console.h"
#include "base/disk_access.h"
#include "engine/replies/conversation.h"

namespace millrace {
namespace {

std::string summary_of(const StoredItem& item) {
  if (item.id.starts_with(kConversationKind)) return title_of(item);
  if (item.id.starts_with(kReplyKind)) return item.need == Need::kUnfinished ? "paused" : "not delivered";
  if (item.head.empty()) return "unfinished";
  const auto head = nlohmann::ordered_json::parse(item.head);
  return item.id.starts_with(kFileKind) ? quote(head.value("filename", "")) : head.value("status", "");
}

class StoredCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.option(
        "--delete", "ID",
        "Delete an item with its saved prefixes, or all of them and every prefix with all (repeatable)",
        [this](const std::string& id) { doomed_.push_back(id); }, Options::Count::kRepeated);
    state_.declare(options);
  }

  int run() override {
    WorkStoreOptions options = state_.store();
    options.notice = [this](const std::string& line) { trouble_ = line; };
    WorkStore store(options);
    const std::vector<StoredItem> items = store.list("");
    if (!trouble_.empty()) throw Error(trouble_);
    if (doomed_.empty()) list(store, items);
    for (const std::string& id : doomed_) {
      if (id != "all" && !store.find(id)) fail("nothing is stored as {}; millrace stored lists the ids", quote(id));
    }
    for (const std::string& id : doomed_) id == "all" ? erase_all(store, items) : erase(store, id);
    return 0;
  }

 private:
  static void list(WorkStore& store, const std::vector<StoredItem>& items) {
    if (items.empty()) console().note("nothing is stored");
    for (const StoredItem& item : items) {
      if (!item.owner.empty() && store.find(item.owner)) continue;
      const double age_seconds = static_cast<double>(unix_microseconds() - item.used_microseconds) / 1e6;
      console().print(fmt::format("{:<38}  {:>12} ago  {}\n", item.id, format_duration(age_seconds), summary_of(item)));
    }
  }

  void erase(WorkStore& store, const std::string& id) const {
    if (!store.erase(id))
      fail("{} is not overwritten yet; free some space, close any program that reads the store, and run this again",
           quote(id));
  }

  void erase_all(WorkStore& store, const std::vector<StoredItem>& items) const {
    const std::filesystem::path folder = state_.prefix_folder();
    for (const std::string& name : is_absent(folder) ? std::vector<std::string>() : list_folder(folder)) {
      if (is_blob_name(name)) system_disk().remove(folder / name);
    }
    for (const StoredItem& item : items) erase(store, item.id);
  }

  StateOptions state_;
  std::vector<std::string> doomed_;
  std::string trouble_;
};

}  // namespace

std::unique_ptr<Command> make_stored_command() { return std::make_unique<StoredCommand>(); }

}  // namespace millrace
