#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "storage/hub/repository.h"

namespace millrace {

// Checks a whole file, given in order, against the digest that the Hub lists for it.
class Digester {
 public:
  explicit Digester(const RemoteFile& file);
  Digester(Digester&&) noexcept;
  Digester& operator=(Digester&&) noexcept;
  ~Digester();

  void update(std::span<const std::byte> bytes);
  // Whether the bytes so far are the file. More may follow.
  bool matches();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace millrace
