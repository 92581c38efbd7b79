#include "model/sequence.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"

namespace millrace {

Sequence::Sequence(const Trunk& trunk, Backend& backend, StateRelay& relay, const AddedState& added, StatePlace place)
    : backend_(&backend), relay_(&relay), recent_shape_(added.recent) {
  for (const Layer& layer : trunk.layers) {
    LayerState& state = layers_.emplace_back();
    if (const auto* kda = std::get_if<KdaBranch>(&layer.attention)) {
      state.kda = &kda->recurrence;
    } else {
      state.entry_width = std::get<MlaBranch>(layer.attention).attention.entry_width();
    }
  }
  for (const size_t entry_width : added.entry_widths) layers_.push_back({.entry_width = entry_width});
  move_state(place);
}

void Sequence::move_state(StatePlace place) {
  if (place == state_place_) return;
  require(place == StatePlace::kBackend || (place == StatePlace::kHost && backend_->link() != nullptr),
          "a state moves to a place that exists");
  place == StatePlace::kBackend ? move_state_to_backend() : move_state_to_host();
  state_place_ = place;
}

void Sequence::move_state_to_backend() {
  std::vector<std::unique_ptr<Buffer>> states(layers_.size());
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    if (layers_[layer].kda == nullptr) continue;
    states[layer] = backend_->allocate(layers_[layer].kda->state_floats() * sizeof(float));
    if (state_place_ == StatePlace::kHost) backend_->upload(layers_[layer].host_kda_state, states[layer]->address());
  }
  if (recent_shape_.width > 0) recent_ = std::make_unique<RecentEntries>(*backend_, recent_shape_);
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    layers_[layer].kda_state = std::move(states[layer]);
    layers_[layer].host_kda_state = {};
  }
  host_states_ = HostMemory();
}

void Sequence::move_state_to_host() {
  HostMemory states(round_up(kda_bytes(), kPageBytes));
  if (states.size_bytes() > 0) backend_->link()->pin(states);
  std::vector<std::span<std::byte>> parts;
  std::span<std::byte> rest = states.bytes();
  for (const LayerState& layer : layers_) {
    parts.push_back(rest.first(layer.kda != nullptr ? layer.kda->state_floats() * sizeof(float) : 0));
    rest = rest.subspan(parts.back().size());
    if (layer.kda_state) backend_->download(layer.kda_state->address(), parts.back());
  }
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    layers_[layer].kda_state.reset();
    layers_[layer].host_kda_state = parts[layer];
  }
  host_states_ = std::move(states);
  recent_.reset();
}

void Sequence::begin_pass(size_t rows, size_t provisional_rows) {
  require(intact_, "a sequence is intact and appears once in a pass");
  require(state_place_ != StatePlace::kNowhere, "a sequence has its state before a pass");
  intact_ = false;
  provisional_rows_ = provisional_rows;
  reserve(length_ + rows);
  for (LayerState& layer : layers_) {
    if (layer.kda == nullptr || provisional_rows == 0) continue;
    const size_t size_bytes = provisional_rows * layer.kda->input_width() * sizeof(float);
    if (!layer.provisional_inputs || layer.provisional_inputs->size_bytes() < size_bytes) {
      layer.provisional_inputs.reset();  // The memory plan has room for one.
      layer.provisional_inputs = backend_->allocate(size_bytes);
    }
  }
}

void Sequence::end_pass(size_t committed_rows) {
  length_ += committed_rows;
  intact_ = true;
}

void Sequence::reserve(size_t positions) {
  const size_t set_bytes = kPagePositions * bytes_per_position();
  while (page_sets_.size() * kPagePositions < positions) {
    auto* page = reinterpret_cast<float*>(page_sets_.emplace_back(backend_->allocate(set_bytes))->address());
    for (LayerState& layer : layers_) {
      if (layer.kda != nullptr) continue;
      layer.pages.push_back(page);
      page += kPagePositions * layer.entry_width;
    }
  }
}

float* Sequence::kda_state(size_t layer) const { return reinterpret_cast<float*>(layers_[layer].kda_state->address()); }

void Sequence::advance_kda_state(size_t layer, const std::function<void(float* state)>& queue_operations) {
  if (state_place_ == StatePlace::kBackend) return queue_operations(kda_state(layer));
  relay_->advance(layers_[layer].host_kda_state, queue_operations);
}

Rows Sequence::provisional_inputs(size_t layer) const {
  return Rows::dense(layers_[layer].provisional_inputs->address(), provisional_rows_,
                     layers_[layer].kda->input_width());
}

// The latent cache needs nothing: entries past the length are overwritten before they are next read.
void Sequence::keep_provisional(size_t rows) {
  require(intact_ && rows <= provisional_rows_, "only provisional rows are kept");
  intact_ = false;
  std::unique_ptr<Buffer> unused_output;
  relay_->run([&] {
    for (size_t layer = 0; layer < layers_.size() && rows > 0; ++layer) {
      const KdaWeights* weights = layers_[layer].kda;
      if (weights == nullptr) continue;
      if (!unused_output) unused_output = backend_->allocate(rows * weights->width() * sizeof(float));
      advance_kda_state(layer, [&](float* state) {
        const KdaSequence replay{0, rows, rows, state};
        backend_->run_kda(*weights, provisional_inputs(layer), {&replay, 1},
                          Rows::dense(unused_output->address(), rows, weights->width()));
      });
    }
  });
  backend_->finish();
  provisional_rows_ = 0;
  end_pass(rows);
}

void Sequence::free_provisional_memory() {
  provisional_rows_ = 0;
  for (LayerState& layer : layers_) layer.provisional_inputs.reset();
}

void Sequence::copy_state(const Buffer& from, const Buffer& to) const {
  const size_t floats = from.size_bytes() / sizeof(float);
  backend_->copy(Rows::dense(from.address(), 1, floats), Rows::dense(to.address(), 1, floats));
}

Sequence::Snapshot Sequence::snapshot() const {
  require(intact_ && state_place_ == StatePlace::kBackend, "a snapshot is of an intact state in the backend's memory");
  Snapshot saved{length_};
  for (const LayerState& layer : layers_) {
    if (layer.kda == nullptr) continue;
    copy_state(*layer.kda_state, *saved.kda_states.emplace_back(backend_->allocate(layer.kda_state->size_bytes())));
  }
  return saved;
}

void Sequence::restore(const Snapshot& snapshot) {
  require(snapshot.length <= length_, "the latent cache still holds a snapshot's positions");
  require(snapshot.length == 0 || state_place_ == StatePlace::kBackend, "a snapshot returns to where it was taken");
  intact_ = false;
  std::ranges::fill(host_states_.bytes(), std::byte{0});
  auto saved = snapshot.kda_states.begin();
  for (LayerState& layer : layers_) {
    if (!layer.kda_state) continue;
    if (snapshot.length == 0) {
      layer.kda_state = backend_->allocate(layer.kda_state->size_bytes());
    } else {
      copy_state(**saved++, *layer.kda_state);
    }
  }
  length_ = snapshot.length;
  backend_->finish();
  page_sets_.resize(divide_up(length_, kPagePositions));
  for (LayerState& layer : layers_) layer.pages.resize(std::min(layer.pages.size(), page_sets_.size()));
  provisional_rows_ = 0;
  intact_ = true;
}

size_t Sequence::kda_bytes() const {
  size_t total = 0;
  for (const LayerState& layer : layers_) total += layer.kda != nullptr ? layer.kda->state_floats() * sizeof(float) : 0;
  return total;
}

size_t Sequence::bytes_per_position() const {
  size_t total = 0;
  for (const LayerState& layer : layers_) total += layer.entry_width * sizeof(float);
  return total;
}

void Sequence::append(const void* source, size_t size_bytes, std::vector<std::byte>& bytes) const {
  bytes.resize(bytes.size() + size_bytes);
  backend_->download(source, std::span(bytes).last(size_bytes));
}

void Sequence::append_kda_state(size_t layer, std::vector<std::byte>& bytes) const {
  const LayerState& state = layers_[layer];
  if (state.kda_state) return append_kda_state(layer, kda_state(layer), bytes);
  bytes.insert(bytes.end(), state.host_kda_state.begin(), state.host_kda_state.end());
}

void Sequence::append_kda_state(size_t layer, const float* state, std::vector<std::byte>& bytes) const {
  append(state, layers_[layer].kda->state_floats() * sizeof(float), bytes);
}

void Sequence::append_recent_entries(size_t length, std::vector<std::byte>& bytes) const {
  bytes.resize(bytes.size() + recent_shape_.saved_bytes());
  if (recent_) recent_->save(length, std::span(bytes).last(recent_shape_.saved_bytes()));
}

void Sequence::append_entries(size_t first_position, size_t positions, std::vector<std::byte>& bytes) const {
  require(first_position % kPagePositions == 0 && first_position + positions <= length_, "saved entries begin a page");
  bytes.reserve(bytes.size() + positions * bytes_per_position());
  for (const LayerState& layer : layers_) {
    if (layer.kda == nullptr && positions > 0)
      append(layer.pages[first_position / kPagePositions], positions * layer.entry_width * sizeof(float), bytes);
  }
}

void Sequence::begin_loading(size_t length) {
  require(state_place_ != StatePlace::kNowhere, "a sequence has its state before it is loaded");
  intact_ = false;
  provisional_rows_ = 0;
  reserve(length);
}

void Sequence::load_entries(size_t first_position, std::span<const std::byte> bytes) {
  const size_t positions = bytes.empty() ? 0 : bytes.size() / bytes_per_position();
  for (const LayerState& layer : layers_) {
    const size_t size_bytes = positions * layer.entry_width * sizeof(float);
    if (size_bytes > 0) backend_->upload(bytes.first(size_bytes), layer.pages[first_position / kPagePositions]);
    bytes = bytes.subspan(size_bytes);
  }
}

void Sequence::finish_loading(size_t length, std::span<const std::byte> fixed_part) {
  if (recent_) recent_->load(length, fixed_part.subspan(kda_bytes()));
  std::span<const std::byte> kda_states = fixed_part;
  for (const LayerState& layer : layers_) {
    if (layer.kda == nullptr) continue;
    const size_t size_bytes = layer.kda->state_floats() * sizeof(float);
    if (layer.kda_state) {
      backend_->upload(kda_states.first(size_bytes), layer.kda_state->address());
    } else {
      std::ranges::copy(kda_states.first(size_bytes), layer.host_kda_state.begin());
    }
    kda_states = kda_states.subspan(size_bytes);
  }
  length_ = length;
  intact_ = true;
}

void store_entries(Backend& backend, Rows entries, std::span<float* const> pages, size_t first_position) {
  for (size_t row = 0; row < entries.count;) {
    const size_t position = first_position + row;
    const size_t count = std::min(entries.count - row, kPagePositions - position % kPagePositions);
    const Rows page = Rows::dense(pages[position / kPagePositions], kPagePositions, entries.width);
    backend.copy(entries.rows(row, count), page.rows(position % kPagePositions, count));
    row += count;
  }
}

namespace {

uint64_t layer_state_bytes(const ModelConfig& config) {
  return KdaWeights{config.kda.heads, config.kda.head_width, config.kda.conv_taps}.state_floats() * sizeof(float);
}

}  // namespace

uint64_t kda_state_bytes(const ModelConfig& config) {
  return config.count_layers(AttentionKind::kKda) * layer_state_bytes(config);
}

uint64_t state_relay_bytes(const ModelConfig& config) { return StateRelay::kSlots * layer_state_bytes(config); }

uint64_t latent_bytes_per_position(const ModelConfig& config) {
  const size_t index_width = config.indexer ? config.indexer->head_width : 0;
  return config.count_layers(AttentionKind::kMla) *
         (config.mla.latent_width + config.mla.shared_key_width + index_width) * sizeof(float);
}

}  // namespace millrace
