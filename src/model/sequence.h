#pragma once

#include <memory>
#include <vector>

#include "compute/backend.h"
#include "model/recent_entries.h"
#include "model/state_relay.h"
#include "model/trunk.h"

namespace millrace {

// Where a sequence's KDA state lies. Only a backend with a Link has the host as a further place.
enum class StatePlace : uint8_t { kNowhere, kBackend, kHost };

// What a sequence keeps beside the states of the model's layers.
struct AddedState {
  std::vector<size_t> entry_widths;  // Each is a further layer with a latent cache.
  RecentShape recent;
};

// What the model remembers of one run of tokens: KDA's fixed-size state, and MLA's latent cache, which grows on demand.
// It must not outlive its Model.
class Sequence {
 public:
  // A point that the sequence can return to, for as long as it has not gone back further.
  struct Snapshot {
    size_t length = 0;
    std::vector<std::unique_ptr<Buffer>> kda_states;
  };

  Sequence(const Trunk& trunk, Backend& backend, StateRelay& relay, const AddedState& added, StatePlace place);

  StatePlace state_place() const { return state_place_; }
  // Between passes, and before a state that is nowhere yet is used. After a failure it lies where it did.
  void move_state(StatePlace place);

  // Positions taken in, not counting provisional rows.
  size_t length() const { return length_; }
  // False after a pass that failed or was cancelled part-way. Only restore() makes it usable again.
  bool intact() const { return intact_; }

  // Keeps the first `rows` of the last pass's provisional rows and forgets the others, as if they had never been there.
  // A pass that follows without this call keeps none.
  void keep_provisional(size_t rows);

  // Gives back what provisional rows have taken.
  void free_provisional_memory();

  Snapshot snapshot() const;
  // An empty Snapshot returns to the start.
  void restore(const Snapshot& snapshot);

  // Makes pages for this many positions. Entries past the length are free for any use between passes.
  void reserve(size_t positions);

  // The state as bytes on the host, in the backend's own order. Entries are those of positions within one page.

  size_t layers() const { return layers_.size(); }
  size_t kda_bytes() const;
  // Those, and then the recent entries.
  size_t fixed_bytes() const { return kda_bytes() + recent_shape_.saved_bytes(); }
  size_t bytes_per_position() const;
  // Nothing for a layer of another kind.
  void append_kda_state(size_t layer, std::vector<std::byte>& bytes) const;
  void append_recent_entries(size_t length, std::vector<std::byte>& bytes) const;
  void append_entries(size_t first_position, size_t positions, std::vector<std::byte>& bytes) const;
  // The sequence is not intact from the first of these three until the last.
  void begin_loading(size_t length);
  void load_entries(size_t first_position, std::span<const std::byte> bytes);
  void finish_loading(size_t length, std::span<const std::byte> fixed_part);

  // The rest is for the forward pass.

  void begin_pass(size_t rows, size_t provisional_rows);
  void end_pass(size_t committed_rows);
  // Of a state that lies in the backend's memory.
  float* kda_state(size_t layer) const;
  // For a state in either place, within StateRelay::run(). The address holds only for the operations that are queued.
  void advance_kda_state(size_t layer, const std::function<void(float* state)>& queue_operations);
  void append_kda_state(size_t layer, const float* state, std::vector<std::byte>& bytes) const;
  // Where a KDA layer's provisional inputs wait to be replayed.
  Rows provisional_inputs(size_t layer) const;
  std::span<float* const> latent_pages(size_t layer) const { return layers_[layer].pages; }
  // Null unless the state lies in the backend's memory.
  RecentEntries* recent_entries() const { return recent_.get(); }

 private:
  struct LayerState {
    const KdaWeights* kda = nullptr;  // Null in an MLA layer.
    std::unique_ptr<Buffer> kda_state;
    std::span<std::byte> host_kda_state;  // In place of that.
    std::unique_ptr<Buffer> provisional_inputs;
    size_t entry_width = 0;
    std::vector<float*> pages;
  };

  void append(const void* source, size_t size_bytes, std::vector<std::byte>& bytes) const;
  void move_state_to_backend();
  void move_state_to_host();
  void copy_state(const Buffer& from, const Buffer& to) const;

  Backend* backend_;
  StateRelay* relay_;
  StatePlace state_place_ = StatePlace::kNowhere;
  HostMemory host_states_;
  RecentShape recent_shape_;
  std::unique_ptr<RecentEntries> recent_;
  std::vector<LayerState> layers_;
  std::vector<std::unique_ptr<Buffer>> page_sets_;  // Each holds one page of every MLA layer.
  size_t length_ = 0;
  size_t provisional_rows_ = 0;
  bool intact_ = true;
};

// Writes a latent cache's entries for consecutive positions.
void store_entries(Backend& backend, Rows entries, std::span<float* const> pages, size_t first_position);

// A sequence takes kda_state_bytes() once, and the second amount for each position.
uint64_t kda_state_bytes(const ModelConfig& config);
uint64_t latent_bytes_per_position(const ModelConfig& config);
// What a StateRelay takes of the backend's memory.
uint64_t state_relay_bytes(const ModelConfig& config);

}  // namespace millrace
