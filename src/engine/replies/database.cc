#include "engine/replies/database.h"

#include <sqlite3.h>

#include "base/error.h"

namespace millrace {

int64_t Database::Row::number(int column) const { return sqlite3_column_int64(statement_, column); }

std::string Database::Row::text(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return bytes == nullptr ? "" : std::string(bytes, static_cast<size_t>(sqlite3_column_bytes(statement_, column)));
}

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Database::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Database::Database(const std::string& path) {
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(path.c_str(), &connection, SQLITE_OPEN_READWRITE, nullptr);
  connection_.reset(connection);
  check(result);
  sqlite3_busy_timeout(connection, kPatienceMilliseconds);
}

void Database::check(int result) const {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return;
  const char* remedy = "check the drive's free space and the file's permissions";
  if (result == SQLITE_FULL) remedy = "free some space";
  if (result == SQLITE_BUSY) remedy = "close the program that holds the file";
  if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB) remedy = "move the file away";
  fail("{}; {}", sqlite3_errstr(result), remedy);
}

void Database::run(std::string_view sql, Values values, const std::function<bool(const Row&)>& take) {
  auto& prepared = statements_[sql];
  if (!prepared) {
    sqlite3_stmt* made = nullptr;
    check(sqlite3_prepare_v2(connection_.get(), sql.data(), static_cast<int>(sql.size()), &made, nullptr));
    prepared.reset(made);
  }
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement(prepared.get(), sqlite3_reset);
  // A null pointer would be bound as NULL.
  const auto start_of = [](std::string_view bytes) { return bytes.empty() ? "" : bytes.data(); };
  int place = 0;
  for (const auto& value : values) {
    ++place;
    if (const auto* whole = std::get_if<int64_t>(&value)) {
      check(sqlite3_bind_int64(statement.get(), place, *whole));
    } else if (const auto* text = std::get_if<std::string_view>(&value)) {
      check(sqlite3_bind_text64(statement.get(), place, start_of(*text), text->size(), SQLITE_STATIC, SQLITE_UTF8));
    } else {
      const std::string_view bytes = std::get<Bytes>(value).bytes;
      check(sqlite3_bind_blob64(statement.get(), place, start_of(bytes), bytes.size(), SQLITE_STATIC));
    }
  }
  int result = SQLITE_ROW;
  while ((result = sqlite3_step(statement.get())) == SQLITE_ROW) {
    if (take && !take(Row(statement.get()))) return;
  }
  check(result);
}

int64_t Database::number(std::string_view sql, Values values) {
  int64_t first = 0;
  run(sql, values, [&](const Row& row) {
    first = row.number(0);
    return false;
  });
  return first;
}

void Database::run_script(const std::string& sql) {
  check(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

void Database::in_transaction(const std::function<void()>& work) {
  run("BEGIN IMMEDIATE");
  try {
    work();
    run("COMMIT");
  } catch (...) {
    // Some failures have rolled it back already.
    sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

bool Database::has_moved() const {
  int moved = 0;
  sqlite3_file_control(connection_.get(), "main", SQLITE_FCNTL_HAS_MOVED, &moved);
  return moved != 0;
}

}  // namespace millrace
