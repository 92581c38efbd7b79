#include "measure/machines.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace millrace {
namespace {

// An M1 Max's GPU reads 285 of its 400 GB/s, and a PCIe 4.0 x16 link carries 25 of its 32.
constexpr double kMainMemoryOfPeak = 0.72;
constexpr double kCardMemoryOfPeak = 0.9;
constexpr double kLinkOfPeak = 0.78;

// Apple last gave 27.2 TFLOP/s for the M2 Ultra's 76 cores. Later cores are taken to be no faster.
constexpr double kAppleCoreTeraflops = 27.2 / 76;

// In GB/s. The last two are enclosures.
constexpr double kPcie4Drive = 7;
constexpr double kThunderbolt4Drive = 3;
constexpr double kThunderbolt5Drive = 5.7;

// Sizes are in GiB, and rates in GB/s.
NamedMachine with_shared_memory(std::string_view name, std::string_view title, double usable_size, double memory_rate,
                                double teraflops, double drive_rate, double further_drive_rate) {
  return {name,
          title,
          {.host_bytes = static_cast<uint64_t>(usable_size * kGiB), .gpu_reads_in_place = true},
          {drive_rate * 1e9, kMainMemoryOfPeak * memory_rate * 1e9, teraflops * 1e12},
          further_drive_rate * 1e9};
}

// It has 64 GiB of DDR5-5600 on two channels, and eight cores with AVX2. The system keeps about a tenth of the memory,
// and the display what a card's GiB are more than GB.
NamedMachine pc_with(std::string_view name, std::string_view title, uint64_t card_size, double memory_rate,
                     double teraflops, double link_rate) {
  return {name,
          title,
          {.host_bytes = 60'000'000'000, .gpu_bytes = card_size * 1'000'000'000},
          {kPcie4Drive * 1e9, kCardMemoryOfPeak * memory_rate * 1e9, teraflops * 1e12, kLinkOfPeak * link_rate * 1e9,
           kMainMemoryOfPeak * 89.6e9, 1e12},
          kPcie4Drive * 1e9};
}

std::string spelling_of(std::string_view name) {
  std::string spelling = lower_case(name);
  std::erase_if(spelling, [](char character) { return character == '-' || character == '_' || character == ' '; });
  return spelling;
}

}  // namespace

std::span<const NamedMachine> named_machines() {
  static const std::vector<NamedMachine> machines = {
      with_shared_memory("m1-max", "a Mac with an M1 Max and 64 GB", 48, 400, 10.4, 7.4, kThunderbolt4Drive),
      with_shared_memory("m2-max", "a Mac with an M2 Max and 96 GB", 72, 400, 13.6, 7.4, kThunderbolt4Drive),
      with_shared_memory("m2-ultra", "a Mac with an M2 Ultra and 192 GB", 144, 800, 27.2, 7.4, kThunderbolt4Drive),
      with_shared_memory("m3-max", "a Mac with an M3 Max and 128 GB", 96, 400, 40 * kAppleCoreTeraflops, 7.4,
                         kThunderbolt4Drive),
      with_shared_memory("m3-ultra", "a Mac with an M3 Ultra and 256 GB", 192, 819, 80 * kAppleCoreTeraflops, 7.4,
                         kThunderbolt5Drive),
      with_shared_memory("m4-max", "a Mac with an M4 Max and 128 GB", 107.5, 546, 40 * kAppleCoreTeraflops, 7.4,
                         kThunderbolt5Drive),
      with_shared_memory("m5-max", "a Mac with an M5 Max and 128 GB", 107.5, 614, 40 * kAppleCoreTeraflops, 14.5,
                         kThunderbolt5Drive),
      // AMD's peaks count two instructions at once, which few kernels reach. These two are for one.
      with_shared_memory("strix-halo", "a Ryzen AI Max+ 395 with 128 GB", 96, 256, 14.8, kPcie4Drive, kPcie4Drive),
      pc_with("rx-7900-xtx", "a PC with 64 GB and a Radeon RX 7900 XTX of 24 GB", 24, 960, 30.7, 32),
      pc_with("rtx-3060", "a PC with 64 GB and an RTX 3060 of 12 GB", 12, 360, 12.7, 32),
      pc_with("rtx-3090", "a PC with 64 GB and an RTX 3090 of 24 GB", 24, 936, 35.6, 32),
      pc_with("rtx-4070", "a PC with 64 GB and an RTX 4070 of 12 GB", 12, 504, 29.1, 32),
      pc_with("rtx-4090", "a PC with 64 GB and an RTX 4090 of 24 GB", 24, 1008, 82.6, 32),
      pc_with("rtx-5080", "a PC with 64 GB and an RTX 5080 of 16 GB", 16, 960, 56.3, 64),
      pc_with("rtx-5090", "a PC with 64 GB and an RTX 5090 of 32 GB", 32, 1792, 104.8, 64),
      pc_with("rtx-pro-6000", "a PC with 64 GB and an RTX PRO 6000 of 96 GB", 96, 1792, 125, 64),
  };
  return machines;
}

const NamedMachine& find_machine(std::string_view name) {
  std::vector<std::string_view> names;
  for (const NamedMachine& machine : named_machines()) {
    if (spelling_of(machine.name) == spelling_of(name)) return machine;
    names.push_back(machine.name);
  }
  fail("{} is none of {}", quote(name), fmt::join(names, ", "));
}

}  // namespace millrace
