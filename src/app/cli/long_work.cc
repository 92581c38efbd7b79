#include "app/cli/long_work.h"

#include "app/cli/console.h"

namespace millrace {

LongWork::LongWork(Output output) {
  if (output == Output::kFromChildren) return;
  reminder_ = std::thread([ended = ended_.get_future(), time = Stopwatch()] {
    constexpr std::chrono::milliseconds kTick(200);
    while (ended.wait_for(kTick) != std::future_status::ready) console().break_silence(time.seconds());
  });
}

LongWork::~LongWork() {
  if (!reminder_.joinable()) return;
  ended_.set_value();
  reminder_.join();
  console().clear_status();
}

}  // namespace millrace
