#include <unistd.h>

#include <csignal>

#include "app/cli/command_line.h"
#include "app/cli/console.h"
#include "app/cli/group_session.h"
#include "app/cli/served_engine.h"
#include "app/server/routes.h"
#include "base/units.h"
#include "measure/emulation/emulated_drive.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxQueued = 4096;
constexpr uint64_t kMaxConnections = 4096;
constexpr double kMaxSeconds = 86400;

Cancellation stop_request;

// The first signal lets the pass end, so that it can be saved. The second does not wait.
void stop_on_signals() {
  struct sigaction action {};
  action.sa_handler = [](int) {
    if (stop_request.requested()) return interruption().request();
    stop_request.request();
    // A pass can take a minute, so the user is told at once. A signal handler may not use the console.
    constexpr std::string_view kNote = "stopping after this pass; a second signal does not wait\n";
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kNote.data(), kNote.size());
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
}

class ServeCommand final : public GroupCommand {
 public:
  void declare(Options& options) override {
    options.text("--host", "ADDRESS", http_.host, "The address to listen on (default: 127.0.0.1)");
    options.whole("--port", http_.port, 0, std::numeric_limits<uint16_t>::max(), "0 is any free one (default: 8000)");
    access_.api_key = environment_variable("MILLRACE_API_KEY").value_or("");
    options.option("--api-key", "KEY", "What clients must send (default: MILLRACE_API_KEY)",
                   [this](const std::string& key) {
                     if (key.empty()) fail("the key is empty; give one, or drop the option");
                     access_.api_key = key;
                   });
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
    options.option(
        "--emulate-drives", "RATE", "Read each drive at no more than this many GB/s, to try a client at K3's pace",
        [this](const std::string& rate) { emulated_bytes_per_second_ = 1e9 * parse_positive(rate, "a rate in GB/s"); });
    options_.declare(options);
    declare_host_seconds(options);
  }

  EngineOptions& engine_options() override { return options_.engine; }

  int lead() override {
    // All that can be refused comes before the trunk, which takes a while to load.
    HttpServer http(http_);
    if (!http.is_on_loopback() && access_.api_key.empty() && !allows_no_key_)
      fail("other machines could reach {}, and there is no key; give --api-key, or --allow-no-key", quote(http_.host));
    const ModelConfig config = read_installed_config(options_.engine.model_root);
    const Tokenizer tokenizer = Tokenizer::load(metadata_folder(options_.engine.model_root));
    std::vector<EmulatedDrive*> emulated;
    if (emulated_bytes_per_second_) {
      options_.engine.make_drives = [&](const WeightMap& map) {
        std::vector<std::unique_ptr<Drive>> drives = make_drives(map);
        emulated = emulate_in_place(drives);
        return drives;
      };
    }
    WorkStore store(options_.state.store());
    ServedEngine served(
        options_, describe_model(options_, config, tokenizer, &store), limits_, note_on_console,
        [](const std::string& line) { line.empty() ? console().clear_status() : console().show_status(line); });
    // Only now, so that the trunk loads at full speed.
    for (EmulatedDrive* drive : emulated) drive->set_speed(*emulated_bytes_per_second_, 0);
    if (!emulated.empty())
      console().note("the drives are EMULATED, at " + format_rate(*emulated_bytes_per_second_) + " each");
    served.serving.keep_alive_seconds = keep_alive_seconds_;
    access_.hosts.push_back(http_.host);
    Routes routes(served.serving, access_, served.metrics);
    // The server's threads use everything above, so they must stop first.
    const std::unique_ptr<HttpServer, void (*)(HttpServer*)> stop_first(&http,
                                                                        [](HttpServer* server) { server->stop(); });
    stop_on_signals();
    http.start({[&](HttpExchange& exchange) { routes.serve(exchange); },
                [&](HttpExchange& exchange, const HttpError& error) { routes.refuse(exchange, error); }},
               served.memory);
    console().note("model: " + served.engine->description());
    console().note(fmt::format("listening on {} for {} at a time; Ctrl-C stops", http.url(), served.queue.places()));
    served.queue.run(stop_request, [] { return std::make_shared<LongWork>(); });
    console().note("stopped");
    return 0;
  }

 private:
  GeneratingEngineOptions options_;
  HttpOptions http_;
  AccessRules access_;
  QueueLimits limits_;
  std::optional<double> emulated_bytes_per_second_;
  bool allows_no_key_ = false;
  double keep_alive_seconds_ = 3;
};

}  // namespace

std::unique_ptr<Command> make_serve_command() { return std::make_unique<ServeCommand>(); }

}  // namespace millrace
