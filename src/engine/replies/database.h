// SQLite's C API with owners for its handles. Every failure is an Error.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

struct sqlite3;
struct sqlite3_stmt;

namespace millrace {

// For one thread at a time.
class Database {
 public:
  // For another process's transaction.
  static constexpr int kPatienceMilliseconds = 5000;

  struct Bytes {
    std::string_view bytes;
  };
  using Values = std::initializer_list<std::variant<int64_t, std::string_view, Bytes>>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

    int64_t number(int column) const;
    std::string text(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  // The file must exist, unless it is ":memory:".
  explicit Database(const std::string& path);

  // `sql` is one statement, and a literal. `take` returns whether it wants a further row.
  void run(std::string_view sql, Values values = {}, const std::function<bool(const Row&)>& take = {});
  // Of the first row, or 0.
  int64_t number(std::string_view sql, Values values = {});
  void run_script(const std::string& sql);
  void in_transaction(const std::function<void()>& work);
  // Whether its file was deleted or replaced.
  bool has_moved() const;

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  void check(int result) const;

  std::unique_ptr<sqlite3, Closer> connection_;
  std::map<std::string_view, std::unique_ptr<sqlite3_stmt, Closer>> statements_;
};

}  // namespace millrace
