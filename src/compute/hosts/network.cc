#include "compute/hosts/network.h"

#include <dlfcn.h>

#include <algorithm>

#include "base/file.h"
#include "base/platform.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "storage/formats/weight_map.h"

namespace millrace {
namespace {

using Seconds = std::chrono::duration<double>;

// MPI's own waits take a whole core. These sleeps add a small share to the time that has passed without a message.
constexpr double kLeastSleepSeconds = 50e-6;
constexpr double kMostSleepSeconds = 5e-3;
constexpr double kQuietPerSleep = 128;
constexpr double kBeatsPerSilence = 10;
constexpr double kCancellationSeconds = 0.05;
// For a host that is alive and stuck. The widest pass's layer takes a slow CPU a few minutes.
constexpr double kMostAnswerSeconds = 900;

}  // namespace

std::unique_ptr<Transport> open_mpi_transport() {
  if (!environment_variable("OMPI_COMM_WORLD_SIZE")) return nullptr;
  const std::filesystem::path folder = platform::program_path().parent_path();
  for (const auto& path : {folder / "millrace-mpi.so", folder / "../lib/millrace/millrace-mpi.so"}) {
    if (is_absent(path)) continue;
    // Open MPI's own plugins look for its symbols among the global ones.
    void* plugin = ::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    void* open = plugin != nullptr ? ::dlsym(plugin, kOpenTransportName) : nullptr;
    if (open == nullptr) fail("the MPI plugin does not load: {}; install Open MPI, and run scripts/build", ::dlerror());
    return std::unique_ptr<Transport>(reinterpret_cast<OpenTransport>(open)());
  }
  fail("this program was built without MPI; install libopenmpi-dev or Homebrew's open-mpi, and run scripts/build");
}

Network::Network(std::unique_ptr<Transport> transport, NetworkOptions options)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      rank_(transport_->rank()),
      peers_(transport_->size(), {"", now_seconds()}) {
  peers_[rank_].name = options_.host_name;
  mover_ = std::thread([this] { move_messages(); });
}

Network::~Network() {
  {
    const std::lock_guard lock(mutex_);
    is_leaving_ = true;
    link_bytes_per_second_ = 0;
    const auto goodbye = std::make_shared<std::vector<std::byte>>(Message(Topic::kGoodbye).seal(0));
    for (const size_t rank : others()) outbox_.push_back({0, rank, goodbye});
  }
  wake_mover_.notify_all();
  mover_.join();
}

std::vector<size_t> Network::others() const {
  std::vector<size_t> ranks;
  for (size_t rank = 0; rank < size(); ++rank) {
    if (talks_to(rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<Received> Network::ask_all(Message question, const Cancellation& cancellation) {
  begin_turn();
  send(others(), std::move(question));
  std::vector<Received> answers;
  while (answers.size() + 1 < size()) answers.push_back(receive(cancellation));
  std::ranges::sort(answers, {}, &Received::from);
  return answers;
}

void Network::greet() {
  send(others(), std::move(Message(Topic::kHello).put_list(options_.host_name).put_list(options_.release)));
  for (size_t left = others().size(); left > 0; --left) {
    Received hello = receive(Cancellation::never());
    {
      const std::lock_guard lock(mutex_);
      peers_[hello.from].name = hello.take_copy<std::string>();
    }
    if (const auto release = hello.take_copy<std::string>(); rank_ == 0 && release != options_.release) {
      fail("{} runs Millrace {}, and {} runs {}; install the same release on every host", describe(hello.from),
           quote(release), describe(0), quote(options_.release));
    }
  }
  if (rank_ == 0 && size() > kMaxHosts) fail("{} hosts are more than the limit of {}; start fewer", size(), kMaxHosts);
}

std::string Network::describe(size_t rank) const {
  return fmt::format("host {} (rank {})", quote(name_of(rank)), rank);
}

void Network::begin_turn() {
  const std::lock_guard lock(mutex_);
  ++turn_;
  inbox_.clear();
  inbox_bytes_ = 0;
}

double Network::time_on_link(size_t size_bytes) const { return ratio(size_bytes, link_bytes_per_second_); }

void Network::emulate_link(double bytes_per_second, double latency_seconds) {
  const std::lock_guard lock(mutex_);
  link_bytes_per_second_ = bytes_per_second;
  link_latency_seconds_ = latency_seconds;
}

bool Network::has_room() const {
  const std::lock_guard lock(mutex_);
  return outbox_bytes_ + unsent_bytes_ < kMostQueuedBytes / 2;
}

bool Network::is_filling_up() const {
  const std::lock_guard lock(mutex_);
  return inbox_bytes_ > kMostQueuedBytes / 2;
}

bool Network::has_message() const {
  const std::lock_guard lock(mutex_);
  return !inbox_.empty() && inbox_.front().first <= now_seconds();
}

void Network::send(std::span<const size_t> ranks, Message message) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return rank_ == 0 || outbox_bytes_ + unsent_bytes_ < kMostQueuedBytes; });
  const auto packet = std::make_shared<std::vector<std::byte>>(std::move(message).seal(turn_));
  for (const size_t rank : ranks) {
    sent_until_seconds_ = std::max(sent_until_seconds_, now_seconds()) + time_on_link(packet->size());
    outbox_.push_back({sent_until_seconds_ + link_latency_seconds_, rank, packet});
    outbox_bytes_ += packet->size();
  }
  wake_mover_.notify_all();
}

Received Network::receive(const Cancellation& cancellation, std::optional<size_t> awaited) {
  std::unique_lock lock(mutex_);
  for (double waited_seconds = 0; inbox_.empty() || inbox_.front().first > now_seconds();) {
    cancellation.throw_if_requested();
    if (inbox_.empty()) ended_.throw_if_requested();
    const double seconds = inbox_.empty() ? kCancellationSeconds : inbox_.front().first - now_seconds();
    if (changed_.wait_for(lock, Seconds(seconds)) == std::cv_status::timeout) waited_seconds += seconds;
    if (awaited && waited_seconds > kMostAnswerSeconds)
      fatal_ = fmt::format("{} has been stuck for {}", describe(*awaited), format_duration(kMostAnswerSeconds));
  }
  Received next = std::move(inbox_.front().second);
  inbox_.pop_front();
  inbox_bytes_ -= next.size_bytes();
  if (rank_ > 0) turn_ = next.head.turn;
  if (next.head.topic == Topic::kReadFailure)
    throw ReadError(fmt::format("on {}, {}", describe(next.from), next.take_copy<std::string>()));
  if (next.head.topic == Topic::kFailure) fail("on {}, {}", describe(next.from), next.take_copy<std::string>());
  return next;
}

void Network::take_in(Transport::Arrival arrival, double now) {
  Peer& peer = peers_[arrival.from];
  peer.heard_seconds = now;
  if (arrival.bytes.empty()) return;
  Received message(arrival.from, std::move(arrival.bytes));
  if (message.head.topic == Topic::kGoodbye) {
    peer.has_left = true;
    if (rank_ > 0) ended_.request();
    if (rank_ == 0 && !is_leaving_) fatal_ = describe(arrival.from) + " has left";
  } else if (!is_leaving_ && (rank_ > 0 || message.head.turn == turn_)) {
    received_until_seconds_ = std::max(now, received_until_seconds_ + time_on_link(message.size_bytes()));
    inbox_bytes_ += message.size_bytes();
    inbox_.emplace_back(received_until_seconds_, std::move(message));
  }
}

// mpirun notices a process that has ended, but not one that is stopped or cut off.
void Network::watch_peers(double now) {
  const double beat_interval = std::min(1.0, options_.silence_seconds / kBeatsPerSilence);
  if (now - beat_seconds_ >= beat_interval) {
    // If this process was held up itself, the others' beats are still on their way in.
    const bool was_held_up = now - beat_seconds_ > options_.silence_seconds / 2;
    beat_seconds_ = now;
    for (size_t rank = 0; rank < size(); ++rank) {
      Peer& peer = peers_[rank];
      if (!talks_to(rank) || (peer.has_left && is_leaving_)) continue;
      transport_->start_send(rank, std::make_shared<std::vector<std::byte>>());
      if (was_held_up) peer.heard_seconds = now;
      if (!peer.has_left && now - peer.heard_seconds > options_.silence_seconds)
        fatal_ = fmt::format("{} has been silent for {}", describe(rank), format_duration(options_.silence_seconds));
    }
  }
  if (fatal_.empty()) return;
  options_.report_loss(fatal_ + "; check that machine and the network, and start again");
  transport_->abort();
}

void Network::move_messages() {
  double active_seconds = now_seconds();
  for (std::unique_lock lock(mutex_);;) {
    std::vector<Outgoing> due;
    for (; !outbox_.empty() && outbox_.front().due_seconds <= now_seconds(); outbox_.pop_front()) {
      const size_t size_bytes = due.emplace_back(std::move(outbox_.front())).packet->size();
      outbox_bytes_ -= std::min<uint64_t>(outbox_bytes_, size_bytes);
      unsent_bytes_ += size_bytes;
    }
    const bool takes_more = rank_ > 0 || is_leaving_ || inbox_bytes_ < kMostQueuedBytes;
    lock.unlock();
    for (Outgoing& outgoing : due) transport_->start_send(outgoing.to, std::move(outgoing.packet));
    Transport::Progress progress = transport_->advance(takes_more);
    lock.lock();

    const double now = now_seconds();
    const bool has_news =
        std::ranges::any_of(progress.arrivals, [](const auto& arrival) { return !arrival.bytes.empty(); });
    if (has_news || !due.empty() || progress.unsent_bytes > 0 || progress.is_receiving) active_seconds = now;
    for (Transport::Arrival& arrival : progress.arrivals) take_in(std::move(arrival), now);
    if (std::exchange(unsent_bytes_, progress.unsent_bytes) != progress.unsent_bytes || has_news) changed_.notify_all();
    const auto gone = static_cast<size_t>(std::ranges::count(peers_, true, &Peer::has_left));
    if (is_leaving_ && outbox_.empty() && unsent_bytes_ == 0 && gone == (rank_ == 0 ? size() - 1 : 1)) return;
    watch_peers(now);
    double seconds = std::clamp((now - active_seconds) / kQuietPerSleep, kLeastSleepSeconds, kMostSleepSeconds);
    if (!outbox_.empty()) seconds = std::min(seconds, outbox_.front().due_seconds - now);
    if (!has_news && seconds > 0) wake_mover_.wait_for(lock, Seconds(seconds));
  }
}

}  // namespace millrace
