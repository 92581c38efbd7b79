// The Transport over Open MPI. MPI's own handler ends the job on any error.
#include <mpi.h>

#include <list>
#include <set>

#include "transport.h"

namespace millrace {
namespace {

constexpr int kDataTag = 0;
constexpr int kEmptyTag = 1;

bool has_ended(MPI_Request& request) {
  int ended = 0;
  MPI_Test(&request, &ended, MPI_STATUS_IGNORE);
  return ended != 0;
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests are tested, and it knows only waits.
class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() override { MPI_Finalize(); }

  size_t rank() const override { return rank_; }
  size_t size() const override { return size_; }

  void start_send(size_t to, Packet packet) override {
    Sending& sending = sending_.emplace_back(Sending{std::move(packet)});
    MPI_Isend(sending.packet->data(), static_cast<int>(sending.packet->size()), MPI_BYTE, static_cast<int>(to),
              sending.packet->empty() ? kEmptyTag : kDataTag, MPI_COMM_WORLD, &sending.request);
  }

  Progress advance(bool takes_more) override {
    while (start_receive(takes_more ? MPI_ANY_TAG : kEmptyTag)) takes_more = false;
    Progress progress;
    sending_.remove_if([](Sending& sending) { return has_ended(sending.request); });
    for (const Sending& sending : sending_) progress.unsent_bytes += sending.packet->size();
    std::set<size_t> held_up;
    receiving_.remove_if([&](Receiving& receiving) {
      if (held_up.count(receiving.arrival.from) == 0 && has_ended(receiving.request)) {
        progress.arrivals.push_back(std::move(receiving.arrival));
        return true;
      }
      held_up.insert(receiving.arrival.from);
      return false;
    });
    progress.is_receiving = !receiving_.empty();
    return progress;
  }

  void abort() override { MPI_Abort(MPI_COMM_WORLD, 1); }

 private:
  struct Sending {
    Packet packet;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Receiving {
    Arrival arrival;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  bool start_receive(int tag) {
    int is_there = 0;
    MPI_Status status{};
    // The first look only lets MPI take in what has come.
    for (int look = 0; look < 2 && is_there == 0; ++look)
      MPI_Iprobe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &is_there, &status);
    if (is_there == 0) return false;
    int size_bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &size_bytes);
    Receiving& receiving = receiving_.emplace_back();
    receiving.arrival = {static_cast<size_t>(status.MPI_SOURCE), std::vector<std::byte>(size_bytes)};
    MPI_Irecv(receiving.arrival.bytes.data(), size_bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, MPI_COMM_WORLD,
              &receiving.request);
    return true;
  }

  int rank_ = 0;
  int size_ = 0;
  std::list<Sending> sending_;
  std::list<Receiving> receiving_;
};
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

}  // namespace
}  // namespace millrace

extern "C" millrace::Transport* millrace_open_transport_1() { return new millrace::MpiTransport(); }
