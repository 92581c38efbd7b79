#include "app/cli/running_servers.h"

#include "app/terminal/console.h"
#include "base/disk_access.h"
#include "base/record.h"
#include "base/system.h"
#include "engine/prefixes/blob_store.h"

namespace millrace {
namespace {

constexpr RecordFormat kServerNoteFormat = {"MILLSERV", 1, "delete it"};
constexpr std::string_view kServerNoteEnding = ".server";

std::filesystem::path servers_folder() { return user_state_folder() / "servers"; }

std::vector<std::filesystem::path> list_server_notes() {
  std::vector<std::filesystem::path> notes;
  for (const std::string& name : list_folder(servers_folder())) {
    if (name.ends_with(kServerNoteEnding)) notes.push_back(servers_folder() / name);
  }
  return notes;
}

// Its server holds a lock on it.
std::optional<RunningServer> read_live_note(const std::filesystem::path& path) try {
  if (!try_lock(File::open(path).descriptor(), LockKind::kShared).is_refused) return std::nullopt;
  RecordReader reader(path, kServerNoteFormat);
  return RunningServer{reader.take_text(), reader.take_text(), reader.take<uint8_t>() != 0};
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

std::shared_ptr<void> note_running_server(const RunningServer& server) try {
  make_private_folder(servers_folder());
  std::error_code ignored;
  for (const std::filesystem::path& note : list_server_notes()) {
    if (!read_live_note(note)) std::filesystem::remove(note, ignored);
  }
  RecordWriter writer(kServerNoteFormat);
  writer.put_text(server.url);
  writer.put_text(real_path(server.model_root).native());
  writer.put<uint8_t>(server.is_exact ? 1 : 0);
  const std::filesystem::path path = servers_folder() / fmt::format("{:016x}{}", random_bits(), kServerNoteEnding);
  const auto note =
      std::make_shared<PendingFile>(system_disk(), path, partial_path(path), PendingFile::Readers::kOwner);
  note->write(0, bytes_of(std::move(writer).seal()));
  std::ignore = try_lock(note->file().descriptor(), LockKind::kExclusive);
  note->publish_unsynced();
  return {nullptr, [note, path](void*) {
            std::error_code error;
            std::filesystem::remove(path, error);
          }};
} catch (const Error& error) {
  console().note(fmt::format("other commands will not find this server: {}", error.what()));
  return nullptr;
}

std::optional<RunningServer> find_running_server(const std::filesystem::path& model_root) try {
  for (const std::filesystem::path& note : list_server_notes()) {
    if (auto server = read_live_note(note); server && server->model_root == real_path(model_root)) return server;
  }
  return std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace millrace
