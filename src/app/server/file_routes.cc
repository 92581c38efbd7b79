#include "app/server/file_routes.h"

#include <algorithm>

#include "app/http/multipart.h"

namespace millrace {
namespace {

constexpr size_t kFilePieceBytes = 128 * kKiB;
constexpr size_t kMaxPurposeBytes = 64;
constexpr uint64_t kFormHeadBytes = 4 * kKiB;

std::string read_upload(HttpExchange& exchange, uint64_t limit_bytes, RequestMemory::Lease& memory) {
  std::string body;
  const uint64_t announced_bytes = parse_whole(exchange.header("Content-Length").value_or("")).value_or(0);
  for (std::string part; !(part = exchange.read_body_part()).empty(); body += part) {
    const uint64_t size_bytes = std::max<uint64_t>(announced_bytes, body.size() + part.size());
    if (size_bytes - std::min(size_bytes, kFormHeadBytes) > limit_bytes) {
      throw HttpError(413, fmt::format("the file is larger than the store's {}; split it, or raise --store-limit",
                                       format_bytes(limit_bytes)));
    }
    // A string that grows is copied to twice its size.
    memory.hold(announced_bytes > 0 ? size_bytes : 3 * size_bytes);
    if (body.empty()) body.reserve(size_bytes);
  }
  return body;
}

void upload(const Serving& serving, HttpExchange& exchange) {
  RequestMemory::Lease memory(serving.memory, RequestMemory::Use::kRequest);
  const std::string body = read_upload(exchange, serving.store.limit_bytes(), memory);
  const std::vector<FormPart> parts = parse_form(exchange.header("Content-Type").value_or(""), body);
  const auto file = std::ranges::find(parts, "file", &FormPart::name);
  const auto purpose = std::ranges::find(parts, "purpose", &FormPart::name);
  if (file == parts.end()) fail("the form has no file; send it in the field 'file'");
  if (purpose == parts.end() || purpose->content.empty() || purpose->content.size() > kMaxPurposeBytes)
    fail("the form has no purpose; give 'batch'");

  const std::string id = ordered_id(kFileKind);
  FileWriter writer(serving.store, id);
  writer.append(file->content);
  const Object object = writer.finish(file->file_name, purpose->content);
  if (!serving.store.tidy()) {
    serving.store.erase(id);
    throw HttpError(507, "the store has no room for the file; delete others, free some space or raise --store-limit");
  }
  respond_json(exchange, object);
}

void list_files(WorkStore& store, HttpExchange& exchange) {
  std::vector<Object> files;
  const std::optional<std::string_view> purpose = exchange.parameter("purpose");
  for (const StoredItem& item : store.list(kFileKind)) {
    if (item.head.empty()) continue;
    Object file = Object::parse(item.head);
    if (!purpose || file["purpose"] == std::string(*purpose)) files.push_back(std::move(file));
  }
  std::ranges::sort(files, std::greater(), [](const Object& file) { return file["id"].get<std::string>(); });
  respond_json(exchange, page_of(std::move(files), exchange, 10'000));
}

}  // namespace

FileWriter::FileWriter(WorkStore& store, std::string id) : store_(store), id_(std::move(id)) {
  store_.put({.id = id_, .need = Need::kWanted});
}

void FileWriter::append(std::string_view bytes) {
  size_bytes_ += bytes.size();
  while (!bytes.empty()) {
    const std::string_view taken = bytes.substr(0, kFilePieceBytes - piece_.size());
    piece_ += taken;
    bytes.remove_prefix(taken.size());
    if (piece_.size() == kFilePieceBytes) store_piece();
  }
}

void FileWriter::store_piece() { store_.add(id_, {Track::kContent, pieces_++, std::exchange(piece_, {})}); }

Object FileWriter::finish(std::string_view name, std::string_view purpose) {
  if (!piece_.empty()) store_piece();
  Object file = {{"id", id_},        {"object", "file"},   {"bytes", size_bytes_}, {"created_at", unix_seconds()},
                 {"filename", name}, {"purpose", purpose}, {"status", "processed"}};
  store_.update(id_, [&](StoredItem& item) { item.head = spell(file); });
  return file;
}

void serve_files(const Serving& serving, HttpExchange& exchange) {
  WorkStore& store = serving.store;
  const ItemPath path(exchange.path(), kFilesPath);
  if (path.id.empty())
    return expect_method(exchange, "GET, POST") == "GET" ? list_files(store, exchange) : upload(serving, exchange);
  const StoredItem item = find_stored(store, kFileKind, "file", path.id);
  if (path.action == "content") {
    expect_method(exchange, "GET");
    send_stored(exchange, store, item.id, "application/octet-stream");
    exchange.confirm_delivery();
    if (exchange.method() == "GET" && Object::parse(item.head)["purpose"] == "batch_output")
      store.update(item.id, [](StoredItem& collected) { collected.need = Need::kSpare; });
  } else if (!path.action.empty()) {
    throw no_such_path(exchange.path());
  } else if (expect_method(exchange, "GET, DELETE") == "GET") {
    exchange.respond(200, kJsonType, item.head);
  } else {
    erase_stored(store, item.id);
    respond_json(exchange, {{"id", item.id}, {"object", "file"}, {"deleted", true}});
  }
}

}  // namespace millrace
