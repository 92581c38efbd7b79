#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <deque>
#include <mutex>
#include <utility>

#include "base/system.h"
#include "base/threads.h"
#include "storage/drives/drive.h"

namespace millrace {
namespace {

// One thread owns the ring, so that the kernel's work for a read never interrupts the threads that compute.
class Ring {
 public:
  Ring()
      : doorbell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
        open_(io_uring_queue_init(2 * kMaxReadsInFlight, &ring_, 0) == 0) {}

  ~Ring() {
    if (open_) io_uring_queue_exit(&ring_);
    if (doorbell_ >= 0) ::close(doorbell_);
  }

  // The feature came just after plain reads did, in Linux 5.7.
  bool usable() const { return open_ && doorbell_ >= 0 && (ring_.features & IORING_FEAT_FAST_POLL) != 0; }

  void push(DriveRead read) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(read));
    wake();
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    wake();
  }

  void serve() {
    ask_for_prompt_wake_ups();
    listen_to_doorbell();
    while (start_waiting_reads()) {
      // A failure here is passing (a signal, or no memory), and the next round submits the same entries.
      io_uring_submit_and_wait(&ring_, 1);
      {
        const std::lock_guard lock(mutex_);
        asleep_ = false;
      }
      for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0;) {
        const std::unique_ptr<DriveRead> read(static_cast<DriveRead*>(io_uring_cqe_get_data(entry)));
        const int result = entry->res;
        io_uring_cqe_seen(&ring_, entry);
        if (read) {
          --in_flight_;
          read->done(result);
        } else {
          listen_to_doorbell();
        }
      }
    }
  }

 private:
  void wake() {
    if (std::exchange(asleep_, false)) ::eventfd_write(doorbell_, 1);
  }

  void listen_to_doorbell() {
    eventfd_t rings = 0;
    ::eventfd_read(doorbell_, &rings);
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, doorbell_, POLLIN);
    io_uring_sqe_set_data(entry, nullptr);
  }

  // False once told to stop and the kernel holds no more buffers.
  bool start_waiting_reads() {
    const std::lock_guard lock(mutex_);
    if (stopping_) return in_flight_ > 0;
    for (; !waiting_.empty() && in_flight_ < kMaxReadsInFlight; waiting_.pop_front(), ++in_flight_) {
      auto* read = new DriveRead(std::move(waiting_.front()));
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_read(entry, read->file->descriptor(), read->destination.data(),
                         static_cast<unsigned>(read->destination.size()), read->offset);
      io_uring_sqe_set_data(entry, read);
    }
    asleep_ = true;
    return true;
  }

  io_uring ring_{};
  int doorbell_;
  bool open_;
  size_t in_flight_ = 0;

  std::mutex mutex_;
  std::deque<DriveRead> waiting_;
  bool asleep_ = false;
  bool stopping_ = false;
};

class UringDrive final : public Drive {
 public:
  explicit UringDrive(const std::shared_ptr<Ring>& ring) : ring_(ring), thread_([ring] { ring->serve(); }) {}
  ~UringDrive() override { ring_->stop(); }

  std::string_view method() const override { return "io_uring"; }
  void submit(DriveRead read) override { ring_->push(std::move(read)); }

 private:
  std::shared_ptr<Ring> ring_;
  IoThread thread_;
};

}  // namespace

std::unique_ptr<Drive> make_uring_drive() {
  const auto ring = std::make_shared<Ring>();
  return ring->usable() ? std::make_unique<UringDrive>(ring) : nullptr;
}

}  // namespace millrace
