#include "ggml_baseline.h"

#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <ggml-vulkan.h>
#include <ggml.h>

#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/stopwatch.h"
#include "base/units.h"

namespace millrace {
namespace {

using Context = std::unique_ptr<ggml_context, decltype(&ggml_free)>;

// ggml gets the same kind of memory as Millrace, huge pages included, so that the comparison is fair.
Context make_context(const HostMemory& memory) {
  return {ggml_init({memory.size_bytes(), memory.data(), false}), &ggml_free};
}

// ggml's block is a scale, then 16 bytes that pair column j with column j + 16.
void copy_mxfp4(const Matrix& matrix, std::byte* to) {
  for (size_t block = 0; block < matrix.rows * matrix.row_scale_bytes(); ++block) {
    const auto code = [&](size_t column) {
      return matrix.values[block * 16 + column / 2] >> (column % 2 * 4) & std::byte{15};
    };
    *to++ = matrix.scales[block];
    for (size_t column = 0; column < 16; ++column) *to++ = code(column) | code(column + 16) << 4;
  }
}

class GgmlBaseline final : public Baseline {
 public:
  GgmlBaseline(std::span<const Matrix> matrices, size_t threads)
      : threads_(static_cast<int>(threads)),
        weight_memory_(matrices.size() *
                       (matrices[0].rows * (matrices[0].row_bytes() + matrices[0].row_scale_bytes()) + kMiB)),
        weight_context_(make_context(weight_memory_)) {
    for (const Matrix& matrix : matrices) {
      const bool is_bf16 = matrix.format == WeightFormat::kBf16;
      ggml_tensor* tensor = ggml_new_tensor_2d(weight_context_.get(), is_bf16 ? GGML_TYPE_BF16 : GGML_TYPE_MXFP4,
                                               static_cast<int64_t>(matrix.columns), static_cast<int64_t>(matrix.rows));
      if (is_bf16) {
        std::memcpy(tensor->data, matrix.values, ggml_nbytes(tensor));
      } else {
        copy_mxfp4(matrix, static_cast<std::byte*>(tensor->data));
      }
      weights_.push_back(tensor);
    }
  }

  double run(Rows input, Rows output) override {
    graph_memory_.reserve(input.count * (3 * input.width + output.width) * sizeof(float) + 64 * kMiB);
    const Context context = make_context(graph_memory_);
    ggml_tensor* rows = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, static_cast<int64_t>(input.width),
                                           static_cast<int64_t>(input.count));
    std::memcpy(rows->data, input.data, ggml_nbytes(rows));
    // Every product writes to the same rows, as Millrace's do.
    ggml_set_no_alloc(context.get(), true);
    std::vector<ggml_tensor*> products;
    for (ggml_tensor* weights : weights_) {
      products.push_back(ggml_mul_mat(context.get(), weights, rows));
      products.back()->data = output.data;
    }
    ggml_set_no_alloc(context.get(), false);
    ggml_cgraph* graph = ggml_new_graph(context.get());
    for (ggml_tensor* product : products) ggml_build_forward_expand(graph, product);
    const Stopwatch time;
    require(ggml_graph_compute_with_ctx(context.get(), graph, threads_) == GGML_STATUS_SUCCESS, "ggml computes");
    return time.seconds();
  }

 private:
  int threads_;
  HostMemory weight_memory_;
  HostMemory graph_memory_;
  Context weight_context_;
  std::vector<ggml_tensor*> weights_;
};

#ifdef MILLRACE_HAS_GGML_VULKAN
// For one row.
class GgmlVulkanBaseline final : public Baseline {
 public:
  explicit GgmlVulkanBaseline(std::span<const Matrix> matrices)
      : backend_(ggml_backend_vk_init(0), &ggml_backend_free),
        context_(ggml_init({16 * kMiB, nullptr, true}), &ggml_free) {
    const Matrix& shape = matrices[0];
    const bool is_bf16 = shape.format == WeightFormat::kBf16;
    const auto columns = static_cast<int64_t>(shape.columns);
    input_ = ggml_new_tensor_2d(context_.get(), GGML_TYPE_F32, columns, 1);
    graph_ = ggml_new_graph(context_.get());
    std::vector<ggml_tensor*> products;
    while (products.size() < matrices.size()) {
      ggml_tensor* weights = ggml_new_tensor_2d(context_.get(), is_bf16 ? GGML_TYPE_BF16 : GGML_TYPE_MXFP4, columns,
                                                static_cast<int64_t>(shape.rows));
      products.push_back(ggml_mul_mat(context_.get(), weights, input_));
      ggml_build_forward_expand(graph_, products.back());
    }
    memory_.reset(ggml_backend_alloc_ctx_tensors(context_.get(), backend_.get()));
    output_ = products.front();
    std::vector<std::byte> blocks(ggml_nbytes(output_->src[0]));
    for (size_t index = 0; index < products.size(); ++index) {
      if (!is_bf16) copy_mxfp4(matrices[index], blocks.data());
      ggml_backend_tensor_set(products[index]->src[0], is_bf16 ? matrices[index].values : blocks.data(), 0,
                              blocks.size());
      // Every product writes to the same row, as Millrace's do.
      products[index]->buffer = output_->buffer;
      products[index]->data = output_->data;
    }
  }

  double run(Rows input, Rows output) override {
    ggml_backend_tensor_set(input_, input.data, 0, ggml_nbytes(input_));
    const Stopwatch time;
    require(ggml_backend_graph_compute(backend_.get(), graph_) == GGML_STATUS_SUCCESS, "ggml computes");
    const double seconds = time.seconds();
    ggml_backend_tensor_get(output_, output.data, 0, ggml_nbytes(output_));
    return seconds;
  }

 private:
  std::unique_ptr<ggml_backend, decltype(&ggml_backend_free)> backend_;
  Context context_;
  std::unique_ptr<ggml_backend_buffer, decltype(&ggml_backend_buffer_free)> memory_{nullptr, &ggml_backend_buffer_free};
  ggml_cgraph* graph_;
  ggml_tensor* input_;
  ggml_tensor* output_;
};
#endif

}  // namespace

std::unique_ptr<Baseline> make_ggml_baseline(std::span<const Matrix> matrices, size_t threads) {
  return std::make_unique<GgmlBaseline>(matrices, threads);
}

#ifdef MILLRACE_HAS_GGML_VULKAN
std::unique_ptr<Baseline> make_ggml_vulkan_baseline(std::span<const Matrix> matrices) {
  return std::make_unique<GgmlVulkanBaseline>(matrices);
}
#endif

}  // namespace millrace
