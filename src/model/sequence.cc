#include "model/sequence.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"

namespace millrace {

Sequence::Sequence(const Trunk& trunk, Backend& backend, std::span<const size_t> added_entry_widths)
    : backend_(&backend) {
  for (const Layer& layer : trunk.layers) {
    LayerState& state = layers_.emplace_back();
    if (const auto* kda = std::get_if<KdaBranch>(&layer.attention)) {
      state.kda = &kda->recurrence;
      state.kda_state = backend.allocate(state.kda->state_floats() * sizeof(float));
    } else {
      state.entry_width = std::get<MlaBranch>(layer.attention).attention.entry_width();
    }
  }
  for (const size_t entry_width : added_entry_widths) layers_.push_back({.entry_width = entry_width});
}

void Sequence::begin_pass(size_t rows, size_t provisional_rows) {
  require(intact_, "a sequence is intact and appears once in a pass");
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

Rows Sequence::provisional_inputs(size_t layer) const {
  return Rows::dense(layers_[layer].provisional_inputs->address(), provisional_rows_,
                     layers_[layer].kda->input_width());
}

// The latent cache needs nothing: entries past the length are overwritten before they are next read.
void Sequence::keep_provisional(size_t rows) {
  require(intact_ && rows <= provisional_rows_, "only provisional rows are kept");
  intact_ = false;
  std::unique_ptr<Buffer> unused_output;
  for (size_t layer = 0; layer < layers_.size() && rows > 0; ++layer) {
    const KdaWeights* weights = layers_[layer].kda;
    if (weights == nullptr) continue;
    if (!unused_output) unused_output = backend_->allocate(rows * weights->width() * sizeof(float));
    const KdaSequence replay{0, rows, rows, kda_state(layer)};
    backend_->run_kda(*weights, provisional_inputs(layer), {&replay, 1},
                      Rows::dense(unused_output->address(), rows, weights->width()));
  }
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
  require(intact_, "only an intact sequence is saved");
  Snapshot saved{length_};
  for (const LayerState& layer : layers_) {
    if (layer.kda == nullptr) continue;
    copy_state(*layer.kda_state, *saved.kda_states.emplace_back(backend_->allocate(layer.kda_state->size_bytes())));
  }
  return saved;
}

void Sequence::restore(const Snapshot& snapshot) {
  require(snapshot.length <= length_, "the latent cache still holds a snapshot's positions");
  intact_ = false;
  auto saved = snapshot.kda_states.begin();
  for (LayerState& layer : layers_) {
    if (layer.kda == nullptr) continue;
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
  if (const KdaWeights* kda = layers_[layer].kda) append(kda_state(layer), kda->state_floats() * sizeof(float), bytes);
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

void Sequence::finish_loading(size_t length, std::span<const std::byte> kda_states) {
  for (const LayerState& layer : layers_) {
    if (layer.kda == nullptr) continue;
    const size_t size_bytes = layer.kda->state_floats() * sizeof(float);
    backend_->upload(kda_states.first(size_bytes), layer.kda_state->address());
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

uint64_t count_layers(const ModelConfig& config, AttentionKind kind) {
  return static_cast<uint64_t>(std::count(config.attention.begin(), config.attention.end(), kind));
}

}  // namespace

uint64_t kda_state_bytes(const ModelConfig& config) {
  const KdaWeights sizes{config.kda.heads, config.kda.head_width, config.kda.conv_taps};
  return count_layers(config, AttentionKind::kKda) * sizes.state_floats() * sizeof(float);
}

uint64_t latent_bytes_per_position(const ModelConfig& config) {
  return count_layers(config, AttentionKind::kMla) * (config.mla.latent_width + config.mla.shared_key_width) *
         sizeof(float);
}

}  // namespace millrace
