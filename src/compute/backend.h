#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compute/arithmetic.h"
#include "compute/gpu.h"
#include "compute/operands.h"

namespace millrace {

struct PostedJobs;

// Memory that a backend owns. It must not outlive the backend.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual std::byte* address() const = 0;
  virtual size_t size_bytes() const = 0;
};

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(size_t size_bytes) : memory_(size_bytes) {}
  std::byte* address() const override { return memory_.data(); }
  size_t size_bytes() const override { return memory_.size_bytes(); }

 private:
  HostMemory memory_;
};

// Where a model's arithmetic runs. One thread calls it. Operations take effect in order but may only be queued:
// download(), route() and finish() wait for them. Spans and host bytes are free again when a call returns.
//
// Every backend gives the bits that reference.cc defines. So an output row depends on that row's inputs and the weights
// alone, never on the rows beside it or on the processor. Any operation may throw Cancelled, leaving its outputs
// undefined.
class Backend {
 public:
  virtual ~Backend() = default;

  // For people: "CPU (AVX2, 8 threads)".
  virtual std::string description() const = 0;
  // Null where operations can read the host's memory.
  virtual Link* link() { return nullptr; }
  // Null where they have also done so when they return.
  virtual Gpu* gpu() { return link(); }

  // Lets threads that compute do these jobs in between, if they would otherwise compete for the same cores.
  virtual void help_with(const std::shared_ptr<PostedJobs>& /*jobs*/) {}

  // Zeroed, and aligned to at least 256 bytes.
  virtual std::unique_ptr<Buffer> allocate(size_t size_bytes) = 0;
  virtual void upload(std::span<const std::byte> host, void* destination) = 0;
  virtual void download(const void* source, std::span<std::byte> host) = 0;
  virtual void finish() = 0;

  virtual void copy(Rows from, Rows to) = 0;
  // to += from
  virtual void add(Rows from, Rows to) = 0;
  // output = input . weights^T
  virtual void multiply(const Matrix& weights, Rows input, Rows output) = 0;
  // `output` may be `input`.
  virtual void rms_norm(Rows input, const float* weight, float epsilon, Rows output) = 0;
  // output = sum of softmax(query . source / rms(source)) * source
  virtual void mix_residuals(std::span<const Rows> sources, const float* query, float epsilon, Rows output) = 0;
  // Leaves the activation in `gate`.
  virtual void activate_glu(Rows gate, Rows up, GluCaps caps) = 0;
  virtual void activate_gelu(Rows values, const arithmetic::GeluSeries& series) = 0;
  // values *= sigmoid(logits)
  virtual void apply_sigmoid_gate(Rows logits, Rows values) = 0;
  // A row of `values` is heads of `head_width`. The last turns.width values of each turn in adjacent pairs, by the
  // [cosine, sine] at the same place in that row of `turns`.
  virtual void rotate(Rows turns, Rows values, size_t head_width) = 0;

  // The short convolution and the delta-rule recurrence. `output` gets each head's S^T q.
  virtual void run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) = 0;
  // Latent attention. A query row is each head's [key | shared key], and has its own context.
  virtual void attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
                      Rows output) = 0;

  // `output` has the queries' shape.
  virtual void attend_plainly(const PlainAttention& attention, Rows output) = 0;

  // A row of `scores` begins with the sum over heads of weight * max(0, query . key), for each key in its context.
  virtual void score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) = 0;
  // A row of `chosen` begins with the entries of its context's best positions, in ascending order and as many as it
  // holds. Ties go to the earlier position. The entry of a score that is NaN becomes NaN.
  virtual void gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) = 0;

  // Each row's experts in ascending order; ties go to the lower number. A row with a NaN logit gets NaN shares.
  virtual std::vector<Route> route(const RouterWeights& weights, Rows logits) = 0;
  // The same, with `meanwhile` called while a GPU works. It may queue more operations, and route as many rows again.
  virtual std::vector<Route> route_beside(const RouterWeights& weights, Rows logits,
                                          const std::function<void()>& meanwhile) {
    std::vector<Route> routes = route(weights, logits);
    meanwhile();
    return routes;
  }
  virtual void run_experts(std::span<const ExpertWork> experts, Rows input, GluCaps caps) = 0;
  // Each output row is the sum, in order, of its equal part of `terms`.
  virtual void sum_rows(Rows input, std::span<const WeightedRow> terms, Rows output) = 0;
};

}  // namespace millrace
