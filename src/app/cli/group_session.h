// A command under mpirun. The first rank carries it out, and the others help.
#pragma once

#include "app/options/command_line.h"
#include "engine/engine.h"

namespace millrace {

// A command that several hosts can share. Without mpirun, only lead() is called.
class GroupCommand : public Command {
 public:
  int run() final;

 protected:
  void declare_host_seconds(Options& options);
  // They get the network before either kind of rank begins. A helper computes as they say.
  virtual EngineOptions& engine_options() = 0;
  virtual int lead() = 0;
  // On every rank, once the network is there.
  virtual void on_joining() {}
  // The bytes a second of this host's drives, for a model with this many bytes of experts.
  virtual double measure_drives(uint64_t expert_bytes);

 private:
  double silence_seconds_ = NetworkOptions().silence_seconds;
};

}  // namespace millrace
