// Messages between the first host and the others. One thread moves them, and watches that every host is alive.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/cancellation.h"
#include "base/error.h"
#include "base/progress.h"
#include "compute/hosts/message.h"
#include "compute/hosts/transport.h"

namespace millrace {

inline constexpr size_t kMaxHosts = 64;
// The most that waits to be sent by a helper, or to be taken by the first host.
inline constexpr uint64_t kMostQueuedBytes = 32 * kMiB;

// Null unless mpirun has started this process.
std::unique_ptr<Transport> open_mpi_transport();

struct NetworkOptions {
  std::string host_name;
  std::string release;  // It differs wherever the arithmetic or the messages may.
  double silence_seconds = 30;
  Notice report_loss;  // Told why the job is about to end, on the network's thread.
};

class Network {
 public:
  Network(std::unique_ptr<Transport> transport, NetworkOptions options);
  // Waits until the others have said goodbye too.
  ~Network();

  // Before anything else. The first host refuses one of another release.
  void greet();

  size_t rank() const { return rank_; }
  size_t size() const { return peers_.size(); }
  // The first host knows every name, and a helper its own.
  const std::string& name_of(size_t rank) const { return peers_[rank].name; }
  // "host 'den' (rank 2)".
  std::string describe(size_t rank) const;

  // For the first host. A helper answers in the turn of the question, and answers of earlier turns are dropped.
  void begin_turn();
  // Whether send() would not wait. A helper's does while too much is unsent.
  bool has_room() const;
  void send(std::span<const size_t> ranks, Message message);
  void send(size_t rank, Message message) { send({&rank, 1}, std::move(message)); }
  // Whether so much waits to be received that the senders will soon have to wait too.
  bool is_filling_up() const;
  bool has_message() const;
  // The next from anyone. A helper's failure is thrown as an Error with its name. `awaited` is blamed if none comes.
  Received receive(const Cancellation& cancellation, std::optional<size_t> awaited = std::nullopt);
  // For the first host, in a turn of its own. The answers are in the order of the ranks.
  std::vector<Received> ask_all(Message question, const Cancellation& cancellation);
  // For a helper: requested once the first host has said goodbye.
  const Cancellation& ended() const { return ended_; }

  // Delays this host's messages as its port on a switch would.
  void emulate_link(double bytes_per_second, double latency_seconds);

 private:
  struct Peer {
    std::string name;
    double heard_seconds = 0;
    bool has_left = false;
  };
  struct Outgoing {
    double due_seconds = 0;
    size_t to = 0;
    Packet packet;
  };

  bool talks_to(size_t rank) const { return (rank == 0) != (rank_ == 0); }
  std::vector<size_t> others() const;
  double time_on_link(size_t size_bytes) const;
  void move_messages();
  void take_in(Transport::Arrival arrival, double now);
  void watch_peers(double now);

  std::unique_ptr<Transport> transport_;
  NetworkOptions options_;
  size_t rank_;
  Cancellation ended_;

  mutable std::mutex mutex_;
  std::condition_variable wake_mover_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::deque<Outgoing> outbox_;
  std::deque<std::pair<double, Received>> inbox_;  // With the time at which each is due.
  uint64_t outbox_bytes_ = 0;
  uint64_t unsent_bytes_ = 0;  // Beyond the outbox.
  uint64_t inbox_bytes_ = 0;
  uint32_t turn_ = 0;
  bool is_leaving_ = false;
  std::string fatal_;
  double beat_seconds_ = 0;

  double link_bytes_per_second_ = 0;  // 0 unless it is emulated.
  double link_latency_seconds_ = 0;
  double sent_until_seconds_ = 0;
  double received_until_seconds_ = 0;

  std::thread mover_;
};

}  // namespace millrace
