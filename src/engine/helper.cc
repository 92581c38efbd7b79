#include "engine/helper.h"

#include "engine/helper_engine.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/downloading_map.h"
#include "storage/reading/share.h"

namespace millrace {
namespace {

class Helper {
 public:
  Helper(EngineOptions options, const HelperDuties& duties)
      : options_(std::move(options)), duties_(duties), network_(*options_.network) {}

  void run() {
    std::optional<uint32_t> failed_turn;
    while (true) {
      Received message = network_.receive(network_.ended());
      if (message.head.turn == failed_turn) continue;
      try {
        obey(message);
      } catch (const Cancelled&) {
        throw;
      } catch (const ReadError& error) {
        unreadable_ = error.range;
        network_.send(0, std::move(Message(Topic::kReadFailure).put_list(std::string_view(error.what()))));
        failed_turn = message.head.turn;
      } catch (const std::exception& error) {
        const std::string line = describe_shortage(error).value_or(error.what());
        network_.send(0, std::move(Message(Topic::kFailure).put_list(std::string_view(line))));
        failed_turn = message.head.turn;
      }
    }
  }

 private:
  void obey(Received& message) {
    Message answer(Topic::kAnswer);
    switch (message.head.topic) {
      case Topic::kBeginPass:
        return engine_->run_pass(message);
      case Topic::kDescribe:
        describe(answer);
        break;
      case Topic::kMeasure:
        answer.put(duties_.measure_drives(message.take<uint64_t>()));
        break;
      case Topic::kSendBytes:
        answer.add_list<std::byte>(message.take<size_t>());
        break;
      case Topic::kDiagnose:
        answer = duties_.diagnose(message);
        break;
      case Topic::kKeepExpert:
        keep(message);
        break;
      case Topic::kDropExpert:
        kept_->remove(message.take<ExpertId>());
        break;
      case Topic::kHoldTile:
        answer.put(tiles_.hold(message));
        break;
      case Topic::kStart:
        answer.put(start());
        break;
      case Topic::kRest:
        rest();
        break;
      default:
        require(false, "the first host asks what a helper knows");
    }
    network_.send(0, std::move(answer));
  }

  Holdings open_model() {
    const std::filesystem::path& root = options_.model_root;
    if (std::optional<Share> share = Share::open(root)) {
      return Holdings::of(model_.emplace(std::move(share->model)), share->mark, network_.ended());
    }
    if (is_absent(metadata_folder(root) / "config.json"))
      fail("{} has no model; run millrace setup under mpirun, or check --model-root", quote_path(root));
    const StoredModel& model = model_.emplace(open_stored_model(
        root,
        {options_.mirrors, options_.notice, MatrixForm::kShipped, OpenFor::kRun, &network_.ended(), {}, {}, true}));
    Holdings holdings = Holdings::of(model, std::nullopt, network_.ended());
    if (model.downloads)
      kept_ = std::make_shared<KeptExperts>(root, model.catalogue, origin_or_release(root), UINT64_MAX);
    return holdings;
  }

  uint64_t spare_memory_bytes() {
    budget_bytes_ = find_host_budget(options_.memory_bytes, options_.notice);
    const uint64_t cache_bytes = std::min(budget_bytes_, options_.streaming.cache_bytes.value_or(0));
    return spare_memory_of_helper(model_ ? model_->config : released_config(), budget_bytes_ - cache_bytes);
  }

  void rest() {
    engine_.reset();
    tiles_ = {};
    model_.reset();
    give_back_freed_memory();
  }

  void describe(Message& answer) {
    rest();
    std::string fault;
    Holdings holdings;
    try {
      holdings = open_model();
      if (unreadable_) check_is_readable(model_.value(), *unreadable_, network_.ended());
      unreadable_.reset();
    } catch (const Error& error) {
      fault = error.what();
    }
    holdings.put_into(answer.put_list(fault));
    answer.put(spare_memory_bytes()).put(system_disk().free_bytes(nearest_existing(options_.model_root)));
  }

  void keep(Received& message) {
    const auto config_text = message.take_copy<std::string>();
    const auto mark = message.take<uint64_t>();
    if (!kept_) kept_ = Share::open_or_create(options_.model_root, config_text, mark).experts;
    const auto id = message.take<ExpertId>();
    kept_->keep(id, message.take_list<std::byte>());
  }

  size_t start() {
    EngineOptions options = options_;
    options.memory_bytes = budget_bytes_ - tiles_.size_bytes();
    engine_ = std::make_unique<HelperEngine>(options, model_.value(), tiles_);
    return engine_->most_rows();
  }

  EngineOptions options_;
  const HelperDuties& duties_;
  Network& network_;
  std::optional<StoredModel> model_;
  std::shared_ptr<KeptExperts> kept_;  // Where further experts go.
  std::optional<ShardRange> unreadable_;
  uint64_t budget_bytes_ = 0;
  HeldTiles tiles_;
  std::unique_ptr<HelperEngine> engine_;
};

}  // namespace

// A quarter is left for reads, rows and a GPU's driver.
uint64_t spare_memory_of_helper(const ModelConfig& config, uint64_t budget_bytes) {
  const uint64_t least_bytes = plan_memory(config, {}, {1024 * kGiB}, 0, {.has_network = true}).minimum.host_bytes;
  return (budget_bytes - std::min(budget_bytes, least_bytes)) / 4 * 3;
}

void help_first_host(const EngineOptions& options, const HelperDuties& duties) try {
  Helper(options, duties).run();
} catch (const Cancelled&) {
  return;
}

}  // namespace millrace
