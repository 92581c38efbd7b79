// What Millrace needs of MPI. The plugin implements it, and knows nothing else of the program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace millrace {

using Packet = std::shared_ptr<const std::vector<std::byte>>;

// No call waits. One thread at a time uses it.
class Transport {
 public:
  struct Arrival {
    size_t from = 0;
    std::vector<std::byte> bytes;
  };
  struct Progress {
    std::vector<Arrival> arrivals;  // Each rank's are in the order of sending, but an empty packet may overtake.
    uint64_t unsent_bytes = 0;
    bool is_receiving = false;
  };

  virtual ~Transport() = default;

  virtual size_t rank() const = 0;
  virtual size_t size() const = 0;
  virtual void start_send(size_t to, Packet packet) = 0;
  // Without `takes_more`, only empty packets and those under way arrive.
  virtual Progress advance(bool takes_more) = 0;
  // Ends every rank's process.
  virtual void abort() = 0;
};

// The plugin's one function. Its number changes with this file.
inline constexpr const char* kOpenTransportName = "millrace_open_transport_1";
using OpenTransport = Transport* (*)();

}  // namespace millrace
