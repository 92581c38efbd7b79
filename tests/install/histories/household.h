// A user's machine for the length of a history: its drives, its installations, and what must stay true of them.
#pragma once

#include <set>

#include "install/placement/rig.h"
#include "support/tables.h"

namespace millrace {

// A checkpoint as it should be.
struct Weights {
  explicit Weights(Path its_folder);

  Path folder;
  ExtentGrid grid;
  std::vector<std::string> shards;
  Table logits;
};

// The Hub's, and a fine-tune of it that differs in its output projections and that no Hub has.
const Weights& released_weights();
const Weights& tuned_weights();

Table logits_in(const Path& root);

struct Installation {
  Path root;
  const Weights* weights = nullptr;
};

class Household {
 public:
  static constexpr std::array<const char*, 4> kDrives = {"a", "b", "c", "d"};

  Household();
  Household(const Household&) = delete;
  Household& operator=(const Household&) = delete;
  ~Household();

  Path operator/(const Path& name) const { return base_ / name; }
  Path new_root() { return base_ / "home" / fmt::format("model{}", roots_++); }

  bool is_mounted(const std::string& drive) const { return !unmounted_.contains(drive); }
  // It leaves an empty folder. What is written there is hidden while the drive is mounted.
  void unmount(const std::string& drive);
  void mount(const std::string& drive);

  // What is there with every drive mounted.
  struct Holdings {
    std::set<size_t> tuned_extents;  // Those that no Hub has, found by their bytes in any file.
    std::set<Path> whole;            // Installations that read right from drives of their own.
  };
  Holdings holdings();

  // Fails the test unless each installation gives its own bytes, or an error with a remedy.
  void expect_right_or_refused() const;

 private:
  void swap_in(const std::string& drive) const;

  Path base_;
  size_t roots_ = 0;
  std::set<std::string> unmounted_;

 public:
  FaultyDisk disk;
  std::vector<Installation> installations;
};

// Whether every weight that it has on disk can be read. Fails the test if a read would give other bytes.
bool reads_right(const StoredModel& model, const Weights& weights);

}  // namespace millrace
