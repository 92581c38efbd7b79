#include "measure/forecast.h"

#include "engine/helper.h"
#include "engine/images/image_reader.h"
#include "measure/draft_trial.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

constexpr size_t kDefaultPositions = 4096;

// For parts that are neither here nor described: one PCIe 4.0 SSD, and a consumer card in a PCIe 4.0 x16 slot.
constexpr Ceilings kAssumed = {.read_bytes_per_second = 7e9,
                               .memory_bytes_per_second = 900e9,
                               .operations_per_second = 40e12,
                               .link_bytes_per_second = 25e9};

// For a shared memory that is only described: what the GPU of an M1 Max reads and computes.
constexpr Ceilings kAssumedShared = {
    .read_bytes_per_second = 7e9, .memory_bytes_per_second = 285e9, .operations_per_second = 10e12};

// Only a model whose weights are there gets a map.
StoredModel find_model(const ForecastRequest& request, bool is_released, const Cancellation& cancellation) {
  const EngineOptions& engine = request.engine;
  StoredModel model{.config = is_released ? released_config(engine.named_family.value_or(ModelFamily::kK3))
                                          : read_config(engine.model_root)};
  try {
    if (!is_released) {
      model = open_stored_model(engine.model_root, {{},
                                                    engine.notice,
                                                    engine.trunk_matrices,
                                                    OpenFor::kLook,
                                                    &cancellation,
                                                    request.checking_progress,
                                                    {},
                                                    engine.network != nullptr});
    }
  } catch (const Error& error) {
    engine.notice(fmt::format("planning from config.json alone: {}", error.what()));
  }
  // Set-up packs what it installs.
  if (!model.map || request.assumes_packs || request.machine != nullptr)
    model.catalogue.trunk = implied_catalogue(model.config, engine.trunk_matrices).trunk;
  return model;
}

// A machine that is only described has this one's CPU, unless its GPU is of the same kind as this one's.
Processors choose_processors(const ForecastRequest& request, const StoredModel& model,
                             const Cancellation& cancellation) {
  const EngineOptions& engine = request.engine;
  Processors processors = open_processors(engine, cancellation);
  if (processors.reads_in_place() ? engine.gpu_memory_bytes.has_value() : request.has_shared_memory) {
    processors.use_cpu_alone("", cancellation);
  } else if (!engine.gpu_memory_bytes && !request.has_shared_memory) {
    processors.leave_gpus_that_are_too_small(model, engine.memory_bytes, cancellation);
  }
  return processors;
}

MemoryShares choose_budgets(const ForecastRequest& request, const Processors& processors, bool& is_elsewhere) {
  const EngineOptions& engine = request.engine;
  MemoryShares shares = processors.share_memory(engine.memory_bytes, engine.gpu_memory_bytes,
                                                [&](const std::string&) { is_elsewhere = true; });
  if (is_elsewhere && engine.memory_bytes) shares.budgets.host_bytes = *engine.memory_bytes;
  if (is_elsewhere && engine.gpu_memory_bytes) shares.budgets.gpu_bytes = engine.gpu_memory_bytes;
  is_elsewhere |= request.has_shared_memory && !shares.budgets.gpu_reads_in_place;
  shares.budgets.gpu_reads_in_place |= request.has_shared_memory;
  // A GPU that is only described gets this CPU's help.
  if (processors.main->link() == nullptr) shares.helpers = {true};
  return shares;
}

MemoryShares budgets_of(const NamedMachine& machine, const EngineOptions& engine) {
  MemoryShares shares{machine.budgets, {machine.budgets.gpu_bytes.has_value()}};
  if (engine.gpu_memory_bytes && !machine.budgets.gpu_bytes)
    fail("the GPU of {} shares its memory; give --memory in place of --gpu-memory", machine.name);
  if (engine.gpu_memory_bytes) shares.budgets.gpu_bytes = engine.gpu_memory_bytes;
  shares.budgets.host_bytes = engine.memory_bytes.value_or(machine.budgets.host_bytes);
  return shares;
}

// For one conversation, as `run` and `chat` plan.
std::pair<MemoryPlan, DraftPlan> plan_within(const MemoryShares& shares, const ForecastRequest& request,
                                             const StoredModel& model, bool is_released, const Notice& notice) {
  const EngineOptions& engine = request.engine;
  const ModelConfig& config = model.config;
  MemoryPlan plan = plan_memory(config, model.catalogue, shares.budgets, engine.streaming.cache_bytes,
                                {.has_network = engine.network != nullptr || request.hosts > 1});
  add_helpers_to(plan, config, model.catalogue, shares.helpers);
  add_sequences_to(plan, config, model.catalogue, 1, is_worth_saving_prefixes(config));
  DraftOptions draft_options = engine.drafts;
  if (is_released) draft_options.synthetic_dspark = synthetic_draft_tensors();  // Setup installs the real one.
  DraftPlan drafts = add_drafts_to(plan, model, engine.model_root, draft_options, notice);
  return {std::move(plan), std::move(drafts)};
}

// Only what was not given, and what this machine has.
Ceilings measure_missing(const ForecastRequest& request, const StoredModel& model, const Processors& processors,
                         const MemoryPlan& plan, const Cancellation& cancellation) {
  const Ceilings& given = request.given;
  const bool has_gpu = plan.budgets.gpu_bytes.has_value();
  const bool is_gpu_elsewhere = plan.budgets.has_gpu() && processors.main->gpu() == nullptr;
  const bool lacks_main = given.memory_bytes_per_second == 0 || given.operations_per_second == 0 ||
                          (has_gpu && given.link_bytes_per_second == 0);
  const bool lacks_helper =
      plan.extras.helpers.has_cpu && (given.cpu_memory_bytes_per_second == 0 || given.cpu_operations_per_second == 0);
  Ceilings measured;
  if (lacks_helper || (lacks_main && !is_gpu_elsewhere)) {
    request.announce("measuring this machine");
    measured = measure_ceilings(processors, cancellation, [](double) {});
  }
  if (is_gpu_elsewhere) {
    measured = {.cpu_memory_bytes_per_second = measured.memory_bytes_per_second,
                .cpu_operations_per_second = measured.operations_per_second};
  }
  if (given.read_bytes_per_second == 0 && model.map) {
    request.announce("measuring the model's drives");
    measured.read_bytes_per_second = measure_model_drives(model, cancellation);
  }
  return measured;
}

// `found_source` names where `found` is from.
Ceilings choose_ceilings(const Ceilings& given, const Ceilings& found, const char* found_source, const MemoryPlan& plan,
                         std::vector<SourcedCeiling>& sources) {
  const Ceilings& assumed = plan.budgets.gpu_reads_in_place ? kAssumedShared : kAssumed;
  Ceilings chosen;
  const auto choose = [&](const char* name, double Ceilings::*rate) {
    const char* source = given.*rate > 0 ? "given" : found.*rate > 0 ? found_source : "assumed";
    chosen.*rate = given.*rate > 0 ? given.*rate : found.*rate > 0 ? found.*rate : assumed.*rate;
    sources.push_back({name, chosen.*rate, source});
  };
  choose("drives", &Ceilings::read_bytes_per_second);
  if (plan.budgets.gpu_bytes) choose("link", &Ceilings::link_bytes_per_second);
  choose("memory", &Ceilings::memory_bytes_per_second);
  choose("arithmetic", &Ceilings::operations_per_second);
  if (plan.extras.helpers.has_cpu) {
    choose("cpu_memory", &Ceilings::cpu_memory_bytes_per_second);
    choose("cpu_arithmetic", &Ceilings::cpu_operations_per_second);
  }
  return chosen;
}

std::optional<uint64_t> screenshot_bytes(const ModelConfig& config,
                                         const std::optional<std::filesystem::path>& root) try {
  const Bitmap screenshot{Bitmap::Kind::kRgba, 1920, 1080};
  const VisionConfig vision = root ? read_vision_config(*root) : released_vision_config(config);
  const PromptImage placed{0, std::make_shared<Image>(describe_image(vision, screenshot, screenshot.size_bytes()))};
  const ImageMemory memory = ImageMemory::of({&placed, 1}, config.hidden_width);
  return memory.host_bytes + memory.backend_bytes;
} catch (const Error&) {
  return std::nullopt;
}

GroupForecast survey_hosts(Network& network, const StoredModel& model, GroupShape::Host first,
                           const Cancellation& cancellation) {
  GroupForecast group{{{first}}, {network.name_of(0)}};
  const std::vector<double> rates = measure_helpers_drives(network, model.config, cancellation);
  for (Received& answer : network.ask_all(Message(Topic::kDescribe), cancellation)) {
    group.names.push_back(network.name_of(answer.from));
    group.shape.hosts.push_back(
        {std::max(rates[answer.from - 1], 1.0), HostFacts::take_from(answer).spare_memory_bytes});
  }
  if (!model.map) return group;
  const HostGroup hosts(network, model, cancellation);
  for (size_t rank = 0; rank < hosts.size() && hosts.count_homeless_experts() == 0; ++rank) {
    if (!hosts.facts(rank).fault.empty()) continue;
    group.shape.hosts[rank].share = ratio(std::ranges::count(hosts.facts(rank).holdings.experts, Possession::kOnDisk),
                                          model.config.routed_layers() * model.config.moe.experts);
  }
  return group;
}

void add_groups(const ForecastRequest& request, const StoredModel& model, const Ceilings& ceilings, Forecast& forecast,
                const Cancellation& cancellation) {
  const GroupShape::Host own{ceilings.read_bytes_per_second,
                             spare_memory_of_helper(model.config, forecast.plan.budgets.host_bytes)};
  GroupForecast group = request.engine.network != nullptr
                            ? survey_hosts(*request.engine.network, model, own, cancellation)
                            : GroupForecast{{std::vector(request.hosts, own)}};
  group.shape.network_bytes_per_second = request.network_bytes_per_second;
  const auto predict = [&] {
    return predict_speed(model.config, model.catalogue, forecast.plan, ceilings, forecast.positions, {}, group.shape);
  };
  if (group.shape.hosts.size() > 1) {
    group.prediction = predict();
    forecast.group = group;
  }
  group.shape.hosts.push_back(own);
  forecast.with_another_host = predict();
}

}  // namespace

Forecast make_forecast(const ForecastRequest& request, const Cancellation& cancellation) {
  const EngineOptions& engine = request.engine;
  const bool is_released = request.has_default_root && is_absent(metadata_folder(engine.model_root) / "config.json");
  const StoredModel model = find_model(request, is_released, cancellation);
  const ModelConfig& config = model.config;
  const size_t positions = request.positions.value_or(std::min(kDefaultPositions, config.max_positions));
  if (positions > config.max_positions)
    fail("{} tokens do not fit the model's context of {}; lower --context", positions, config.max_positions);
  std::optional<BatchShape> batch = request.batch;
  if (batch && batch->prompt_tokens + batch->reused_tokens == 0) batch->prompt_tokens = batch->requests * positions;
  // A reply ends where the model's context does.
  if (batch) {
    check_tokens(config, {}, batch->mean_prompt_tokens());
    batch->reply_tokens = std::min(batch->reply_tokens, config.max_positions + 1 - batch->mean_prompt_tokens());
  }

  const NamedMachine* machine = request.machine;
  bool is_elsewhere = machine != nullptr;
  const Processors processors = machine != nullptr ? Processors() : choose_processors(request, model, cancellation);
  const MemoryShares shares =
      machine != nullptr ? budgets_of(*machine, engine) : choose_budgets(request, processors, is_elsewhere);
  const auto [plan, drafts] = plan_within(shares, request, model, is_released, engine.notice);
  plan.rows_per_pass(positions);  // Refuses a context that does not fit, before anything is measured.
  const bool has_gpu = plan.budgets.gpu_bytes.has_value();
  if (request.given.link_bytes_per_second > 0 && !has_gpu)
    fail("--link-rate needs a GPU with memory of its own, and none is in use; describe one with --gpu-memory");

  Forecast forecast{is_released ? std::nullopt : std::optional(engine.model_root), trunk_form(model.catalogue),
                    positions, plan};
  forecast.machine = machine;
  forecast.is_elsewhere = is_elsewhere;
  const Ceilings found =
      machine != nullptr ? machine->ceilings : measure_missing(request, model, processors, plan, cancellation);
  const Ceilings ceilings =
      choose_ceilings(request.given, found, machine != nullptr ? "maker" : "measured", plan, forecast.ceilings);
  request.announce("replaying generated routes");
  forecast.family = config.family();
  forecast.screenshot_bytes = screenshot_bytes(config, forecast.model_root);
  forecast.prediction = predict_speed(config, model.catalogue, plan, ceilings, positions, drafts);
  add_groups(request, model, ceilings, forecast, cancellation);
  const double drive_rate =
      machine != nullptr ? machine->further_drive_bytes_per_second : kAssumed.read_bytes_per_second;
  forecast.outlook = make_outlook(
      {model, plan, drafts, ceilings, forecast.prediction, positions, drive_rate,
       [&](const MemoryShares& other) { return plan_within(other, request, model, is_released, {}).first; }});
  if (!model.map && !is_elsewhere)
    forecast.free_disk_bytes = system_disk().free_bytes(nearest_existing(engine.model_root));
  if (batch) forecast.batch = predict_batch(config, model.catalogue, plan, ceilings, *batch);
  return forecast;
}

}  // namespace millrace
