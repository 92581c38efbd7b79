#include "app/cli/commands.h"
#include "app/cli/group_session.h"
#include "app/cli/running_servers.h"
#include "app/cli/served_engine.h"
#include "app/cli/stop_signals.h"
#include "app/server/routes.h"
#include "app/terminal/console.h"
#include "base/units.h"
#include "measure/emulation/emulated_drive.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxQueued = 4096;
constexpr uint64_t kMaxConnections = 4096;
constexpr double kMaxSeconds = 86400;
constexpr double kUsualHoldSeconds = 20;
constexpr double kUsualUnloadSeconds = 1800;

class ServeCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    options.text("--host", "ADDRESS", http_.host, "The address to listen on (default: 127.0.0.1)");
    options.whole("--port", http_.port, 0, std::numeric_limits<uint16_t>::max(), "0 is any free one (default: 8000)");
    declare_api_key(options, access_.api_key, "What clients must send");
    options.flag("--allow-no-key", allows_no_key_, "Listen beyond this machine although there is no key");
    const auto list = [&](const char* name, const char* what, std::vector<std::string>& items, const char* help) {
      options.option(
          name, what, help, [&items](const std::string& item) { items.push_back(item); }, Options::Count::kRepeated);
    };
    list("--allow-host", "NAME", access_.hosts, "A name by which clients reach this server (repeatable)");
    list("--allow-origin", "URL", access_.origins,
         "A site whose pages may call it, such as https://example.com (repeatable)");

    options.whole("--max-tokens", limits_.max_tokens, 1, kMaxPositions,
                  "The most tokens of a reply (default: no limit)");
    declare_parallel(options, options_.engine);
    options.whole("--queue", limits_.queued_requests, 0, kMaxQueued,
                  "Requests that may wait beyond those (default: 64)");
    options.option("--max-request-bytes", "SIZE", "The largest body (default: 128MiB)",
                   [this](const std::string& size) {
                     // The option's name gives a bare number its unit.
                     http_.max_body_bytes = std::min(parse_bytes(parse_whole(size) ? size + "B" : size), 4 * kGiB);
                   });
    options.whole("--max-connections", http_.max_connections, 1, kMaxConnections, "At once (default: 256)");
    options.real("--idle-seconds", http_.idle_seconds, 0.1, kMaxSeconds,
                 "How long a client may keep the server waiting (default: 60)");
    options.real("--keep-alive-seconds", keep_alive_seconds_, 0.001, kMaxSeconds,
                 "The longest silence in a stream (default: 3)");
    options.real("--unattended-seconds", limits_.unattended_seconds, 0, kMaxSeconds,
                 "How long an unstreamed reply goes on after its client has left (default: 3600)");
    options.real("--hold-seconds", limits_.hold_seconds, 0, kMaxSeconds,
                 "How long a client that has no token yet waits during a fault, before it is told (default: 20)");
    options.real("--unload-seconds", unload_seconds_, 0, kMaxSeconds,
                 "Give the memory back after so long without work; 0 is never (default: 1800)");
    options.option(
        "--emulate-drives", "RATE", "Read each drive at no more than this many GB/s, to try a client at K3's pace",
        [this](const std::string& rate) { emulated_bytes_per_second_ = 1e9 * parse_positive(rate, "a rate in GB/s"); });
    options_.declare(options);
    declare_host_seconds(options);
  }

  EngineOptions& engine_options() override { return options_.engine; }

  int lead() override {
    console().never_block();
    StopSignals signals;
    try {
      serve(signals);
    } catch (const Cancelled&) {
      if (!signals.stop().requested() || signals.is_forced()) throw;
    }
    console().note("stopped");
    return 0;
  }

 private:
  void serve(StopSignals& signals) {
    // All that can be refused comes before the trunk, which takes a while to load.
    HttpServer http(http_);
    if (!http.is_on_loopback() && access_.api_key.empty() && !allows_no_key_)
      fail("other machines could reach {}, and there is no key; give --api-key, or --allow-no-key", quote(http_.host));
    const ModelConfig config = read_installed_config(options_.engine.model_root);
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(options_.engine.model_root));
    WorkStore store(options_.state.store());
    // A group loads at the network's pace.
    limits_.unload_seconds = unload_seconds_.value_or(options_.engine.network != nullptr ? 0 : kUsualUnloadSeconds);
    ServedEngine served(
        options_, describe_model(options_, config, tokenizer, &store), limits_, note_on_console,
        [](const std::string& line) { line.empty() ? console().clear_status() : console().show_status(line); },
        [this](const EngineOptions& options) { return open(options); });
    served.serving.keep_alive_seconds = keep_alive_seconds_;
    access_.hosts.push_back(http_.host);
    Routes routes(served.serving, access_, served.metrics);
    // The server's threads use everything above, so they must stop first.
    const std::unique_ptr<HttpServer, void (*)(HttpServer*)> stop_first(&http,
                                                                        [](HttpServer* server) { server->stop(); });
    signals.allow_for_passes();
    http.start({[&](HttpExchange& exchange) { routes.serve(exchange); },
                [&](HttpExchange& exchange, const HttpError& error) { routes.refuse(exchange, error); }},
               served.memory);
    const std::shared_ptr<void> noted =
        options_.state.writes_nothing() ? nullptr
                                        : note_running_server({http.local_url(), options_.engine.model_root,
                                                               options_.engine.trunk_matrices != MatrixForm::kInt8});
    // Scripts wait for these two lines, so they have no time.
    console().note("model: " + served.slot.engine()->description());
    console().note(fmt::format("listening on {} for {} at a time; Ctrl-C stops", http.url(), served.queue.places()));
    console().show_times();
    console().note(
        fmt::format("millrace {} takes contexts of up to {} tokens", program_version(), served.queue.context_tokens()));
    served.queue.run(signals.stop(), [] { return std::make_shared<LongWork>(); });
  }

  std::unique_ptr<Engine> open(EngineOptions options) const {
    if (!emulated_bytes_per_second_) return open_engine(options);
    std::vector<EmulatedDrive*> emulated;
    options.make_drives = [&](const WeightMap& map) {
      std::vector<std::unique_ptr<Drive>> drives = make_drives(map);
      emulated = emulate_in_place(drives);
      return drives;
    };
    std::unique_ptr<Engine> engine = open_engine(options);
    // Only now, so that the trunk loads at full speed.
    for (EmulatedDrive* drive : emulated) drive->set_speed(*emulated_bytes_per_second_, 0);
    console().note("the drives are EMULATED, at " + format_rate(*emulated_bytes_per_second_) + " each");
    return engine;
  }

  GeneratingEngineOptions options_;
  HttpOptions http_;
  AccessRules access_;
  QueueLimits limits_{.hold_seconds = kUsualHoldSeconds};
  std::optional<double> unload_seconds_;
  std::optional<double> emulated_bytes_per_second_;
  bool allows_no_key_ = false;
  double keep_alive_seconds_ = 3;
};

}  // namespace

std::unique_ptr<Command> make_serve_command() { return std::make_unique<ServeCommand>(); }

}  // namespace millrace
