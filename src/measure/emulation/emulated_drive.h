// Drives of chosen rates, emulated over real files or over memory, and a model striped across them.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "base/host_memory.h"
#include "base/threads.h"
#include "storage/drives/drive.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// Each is the chance that a read goes wrong in that way.
struct FaultChances {
  double error = 0;
  double short_read = 0;
  double zeros = 0;
  double flipped_bit = 0;
  double delay = 0;  // The read lands delay_seconds late, and later ones pass it.
};

struct DriveEmulation {
  double bytes_per_second = std::numeric_limits<double>::infinity();
  double latency_seconds = 0;

  uint64_t seed = 0;
  FaultChances faults;
  double delay_seconds = 0;
  // After this many reads the drive is lost: every read fails or, with `hangs_when_lost`, never ends.
  uint64_t reads_until_lost = std::numeric_limits<uint64_t>::max();
  bool hangs_when_lost = false;
};

// Really reads through another drive, but delivers no faster than a drive of the given rate and latency would, one
// read after another, and with seeded faults.
class EmulatedDrive final : public Drive {
 public:
  EmulatedDrive(std::unique_ptr<Drive> real, const DriveEmulation& emulation);
  ~EmulatedDrive() override;

  std::string_view method() const override { return "emulation"; }
  void submit(DriveRead read) override;

  // Thread-safe. The rate also holds for reads that are already queued.
  void set_speed(double bytes_per_second, double latency_seconds);
  // How long after their time reads were delivered since the last call, on average, while the rate had a limit. It
  // grows to the length of the queue when the real drive or the cores cannot keep up.
  double take_mean_lateness_seconds();

 private:
  struct Queue;

  std::shared_ptr<Queue> queue_;
  std::unique_ptr<Drive> real_;
  IoThread thread_;
};

// Puts each drive behind an emulated one, with no limit yet, and returns those.
std::vector<EmulatedDrive*> emulate_in_place(std::vector<std::unique_ptr<Drive>>& drives);

// Drives whose reads are copies out of `content`, at the read's offset whatever its file. They share their threads.
std::vector<std::unique_ptr<Drive>> make_memory_drives(const std::shared_ptr<const HostMemory>& content, size_t count);

// The model as `place` would lay it over drives of these rates, with no byte copied: each extent has the drives that
// the planner gives it, and every home leads to where the extent really is. It reads the model once if that has no
// checksums.
std::shared_ptr<const WeightMap> emulate_striping(const StoredModel& model, std::span<const double> bytes_per_second,
                                                  size_t copies, const ByteProgress& progress);

}  // namespace millrace
