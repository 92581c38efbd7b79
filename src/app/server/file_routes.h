// /v1/files, which holds the input and the results of batches.
#pragma once

#include "app/server/serving.h"

namespace millrace {

inline constexpr std::string_view kFilesPath = "/v1/files";

void serve_files(const Serving& serving, HttpExchange& exchange);

// Stores a file in pieces. Nobody sees it before finish().
class FileWriter {
 public:
  FileWriter(WorkStore& store, std::string id);

  void append(std::string_view bytes);
  // Returns the API's object.
  Object finish(std::string_view name, std::string_view purpose);

 private:
  void store_piece();

  WorkStore& store_;
  std::string id_;
  std::string piece_;
  int64_t pieces_ = 0;
  uint64_t size_bytes_ = 0;
};

}  // namespace millrace
