// Usage: hub_driver NAME REVISION RETRIES, with one step a line on standard input. Fields are separated by tabs.
//
//   list                                    prints the commit, then the path, size and digest of each file
//   verify                                  lists, reads every file, and prints whether it matches its digest
//   read PATH FILE_BYTES OFFSET BYTES OUT   writes a range to the file OUT
//   start PATH FILE_BYTES OFFSET BYTES OUT  the same on a new thread
//   refuse PATH FILE_BYTES                  reads into a sink that throws
//   join                                    waits for those threads
//
// Each step ends by printing "done" or what it threw. Notices go to standard error, and SIGINT cancels.

#include <csignal>
#include <cstdio>
#include <future>
#include <iostream>
#include <sstream>

#include "base/file.h"
#include "storage/hub/names.h"
#include "storage/hub/repository.h"

namespace millrace {
namespace {

using Fields = std::vector<std::string>;

Cancellation cancellation;

void read_to_file(Repository& repository, const Fields& step) {
  const File out = File::create(step.at(5));
  const auto append = [&](std::span<const std::byte> bytes) { out.append(bytes); };
  repository.read({step.at(1), std::stoull(step.at(2))}, std::stoull(step.at(3)), std::stoull(step.at(4)), append,
                  cancellation);
}

void run_step(Repository& repository, const Fields& step, std::vector<std::future<void>>& threads) {
  if (step.at(0) == "list") {
    const Listing listing = repository.list(cancellation);
    fmt::print("{}\n", listing.commit);
    for (const RemoteFile& file : listing.files) fmt::print("{}\t{}\t{}\n", file.path, file.size_bytes, file.digest);
  } else if (step[0] == "verify") {
    for (const RemoteFile& file : repository.list(cancellation).files) {
      Digester digester(file);
      const auto update = [&](std::span<const std::byte> bytes) { digester.update(bytes); };
      repository.read(file, 0, file.size_bytes, update, cancellation);
      fmt::print("{}\t{}\n", file.path, digester.matches());
    }
  } else if (step[0] == "read") {
    read_to_file(repository, step);
  } else if (step[0] == "refuse") {
    const RemoteFile file{step.at(1), std::stoull(step.at(2))};
    const auto refuse = [](std::span<const std::byte>) { fail("the sink refuses"); };
    repository.read(file, 0, file.size_bytes, refuse, cancellation);
  } else if (step[0] == "start") {
    threads.push_back(std::async(std::launch::async, read_to_file, std::ref(repository), step));
  } else {
    require(step[0] == "join", "the step is known");
    std::vector<std::future<void>> started = std::move(threads);
    threads.clear();
    for (std::future<void>& thread : started) thread.get();
  }
}

void run_steps(Repository& repository) {
  std::vector<std::future<void>> threads;
  for (std::string line; std::getline(std::cin, line); std::fflush(stdout)) {
    Fields step;
    std::istringstream stream(line);
    for (std::string field; std::getline(stream, field, '\t');) step.push_back(field);
    try {
      run_step(repository, step, threads);
      fmt::print("done\n");
    } catch (const HubUnreachable& error) {
      fmt::print("unreachable: {}\n", error.what());
    } catch (const Error& error) {
      fmt::print("error: {}\n", error.what());
    } catch (const Cancelled&) {
      fmt::print("cancelled: by a signal\n");
      cancellation.clear();
    }
  }
}

}  // namespace
}  // namespace millrace

int main(int argc, char** argv) {
  using namespace millrace;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGINT, [](int) { cancellation.request(); });
  try {
    const Fields arguments(argv, argv + argc);
    const auto notice = [](const std::string& line) { fmt::print(stderr, "{}\n", line); };
    Repository repository(arguments.at(1), arguments.at(2), {notice, std::stoull(arguments.at(3))});
    run_steps(repository);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
