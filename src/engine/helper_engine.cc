#include "engine/helper_engine.h"

#include "base/stopwatch.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/executor/expert_supply.h"

namespace millrace {
namespace {

constexpr size_t kResultMessageBytes = 2 * kMiB;

StoredModel without_trunk(StoredModel model) {
  model.catalogue.trunk.clear();
  return model;
}

}  // namespace

HelperEngine::HelperEngine(const EngineOptions& options, StoredModel model, const HeldTiles& tiles)
    : network_(*options.network),
      tiles_(tiles),
      stored_(without_trunk(std::move(model))),
      processors_(open_processors(options, network_.ended())),
      plan_(plan_with_helpers(options, stored_, processors_, network_.ended())),
      store_(stored_, stored_.map, options.make_drives(*stored_.map), network_.ended(), {options.notice},
             stream_options_for(plan_, options.streaming), UsageCounts(stored_.config)),
      executor_(stored_.config, stored_.catalogue, store_, *processors_.main, {},
                processors_.keep_only(plan_.extras.helpers)) {
  executor_.load({});
  executor_.experts().pin_buffers({});
  executor_.set_host_rates(options.host_rates);
  if (tiles.size_bytes() > 0 && processors_.main->gpu() != nullptr)
    tile_cpu_ = std::make_unique<CpuBackend>(options.threads > 0 ? options.threads : usable_cores(), network_.ended());
}

void HelperEngine::make_room(size_t rows, bool drops_caches) {
  const MoeConfig& moe = stored_.config.moe;
  const size_t size_bytes = rows * (1 + moe.experts_per_token) * moe.latent_width * sizeof(float);
  if (rows_ && rows_->size_bytes() != size_bytes) rows_.reset();
  const MemoryDivision division = plan_.division_for(0, rows);
  if (drops_caches) {
    const std::vector<size_t> no_slots(division.side_gpu_cache_slots.size());
    resize_caches({.expert_buffers = division.expert_buffers, .side_gpu_cache_slots = no_slots}, store_.experts,
                  executor_.experts());
  }
  resize_caches(division, store_.experts, executor_.experts());
  if (!rows_) rows_ = executor_.backend().allocate(size_bytes);
}

void HelperEngine::run_pass(Received& beginning) {
  const auto rows = beginning.take<size_t>();
  make_room(rows, beginning.take<bool>());
  executor_.run_pass(rows, [this] {
    while (true) {
      Received message = network_.receive(network_.ended());
      if (message.head.topic == Topic::kEndPass) return;
      if (message.head.topic == Topic::kMultiply) {
        network_.send(0, tiles_.multiply(tile_cpu_ ? *tile_cpu_ : executor_.backend(), message));
      } else {
        message.head.topic == Topic::kInput ? compute_layer(message) : take_request(message);
      }
    }
  });
  store_.experts.drop_requests();  // The first host may have given up within a layer.
}

void HelperEngine::take_request(Received& request) {
  const auto layer = request.take<size_t>();
  const std::span<const uint32_t> experts = request.take_list<uint32_t>();
  executor_.keep_to(layer, request.take_list<uint8_t>(), network_.rank());
  if (request.head.topic == Topic::kRequest) {
    layer_ = layer;
    chosen_.assign(experts.begin(), experts.end());
    executor_.experts().request(layer, chosen_);
  } else if (executor_.experts().wants_predictions()) {
    executor_.experts().read_ahead(layer, experts);
  }
}

void HelperEngine::compute_layer(Received& input) {
  Backend& backend = executor_.backend();
  const size_t width = stored_.config.moe.latent_width;
  const size_t rows = chosen_.size() / stored_.config.moe.experts_per_token;
  const Rows all = Rows::dense(rows_->address(), rows + chosen_.size(), width);
  double start_seconds = now_seconds() - executor_.read_wait_seconds();
  upload_rows(backend, input.take_list<float>(), all.rows(0, rows));
  const auto deliver = [&](uint32_t expert, Rows results) {
    const size_t message_rows = divide_up(kResultMessageBytes, width * sizeof(float));
    for (size_t first = 0; first < results.count; first += message_rows) {
      Message message(Topic::kResults);
      download_into(message.put(ResultPlace{expert, first}), backend,
                    results.rows(first, std::min(message_rows, results.count - first)));
      const Stopwatch time;
      network_.send(0, std::move(message));
      start_seconds += time.seconds();
    }
  };
  executor_.run_own_experts(layer_, chosen_, all.rows(0, rows), all.rows(rows, chosen_.size()), deliver,
                            [this] { return network_.has_room(); });
  send_news(now_seconds() - executor_.read_wait_seconds() - start_seconds);
}

void HelperEngine::send_news(double compute_seconds) {
  const ReadCounters reads = store_.experts.counters();
  Message news(Topic::kAnswer);
  news.put(LayerNews{reads.experts_needed, reads.cache_hits, reads.expert_bytes_read, reads.wait_seconds,
                     store_.scheduler.bytes_per_second(), compute_seconds});
  for (const size_t layer : layers_with_news(layer_, stored_.config)) {
    const std::span<uint8_t> cached = news.add_list<uint8_t>(divide_up(stored_.config.moe.experts, 8));
    for (uint32_t expert = 0; expert < stored_.config.moe.experts; ++expert) {
      if (executor_.experts().is_cached({static_cast<uint32_t>(layer), expert})) cached[expert / 8] |= 1 << expert % 8;
    }
  }
  network_.send(0, std::move(news));
}

}  // namespace millrace
