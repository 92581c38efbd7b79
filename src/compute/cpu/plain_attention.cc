// The CPU's attention without a mask, split into tasks by head and by queries.
#include <algorithm>

#include "compute/cpu/cpu_backend.h"

namespace millrace {
namespace {

// They share each copy of a page, and their sums fit the second-level cache beside it.
constexpr size_t kMaxTaskQueries = 256;

// Rows that lie a power of two apart would fight over cache sets.
constexpr size_t page_stride(size_t width) { return width + 16; }

Rows copy_page(Rows rows, size_t first, float* memory) {
  const Rows page{memory, std::min(kPagePositions, rows.count - first), rows.width, page_stride(rows.width)};
  for (size_t row = 0; row < page.count; ++row) std::copy_n(rows.row(first + row), rows.width, page.row(row));
  return page;
}

// The softmax-weighted means of one head's values.
void average_values(const Kernels& kernels, Rows queries, Rows keys, Rows values, Rows means, HostMemory& scratch) {
  const size_t width = queries.width;
  const size_t lanes = kernels.strip_outputs;
  const size_t strips = divide_up(queries.count, lanes);
  const size_t strip_floats = (2 * width + 2) * lanes;
  const size_t page_floats = kPagePositions * page_stride(width);
  scratch.reserve(((strips + 1) * strip_floats + kPagePositions * lanes + 2 * page_floats) * sizeof(float));
  float* const strip_scratch = scratch.as<float>() + strips * strip_floats;
  float* const pages = strip_scratch + strip_floats + kPagePositions * lanes;
  const float score_scale = arithmetic::reciprocal_root(static_cast<float>(width));
  const auto strip_of = [&](size_t query) {
    float* const start = scratch.as<float>() + query / lanes * strip_floats;
    return QueryStrip{score_scale, start, start + width * lanes, start + (2 * width + 1) * lanes};
  };

  for (size_t query = 0; query < strips * lanes; ++query) {
    float* const lane = strip_of(query).queries + query % lanes;
    for (size_t column = 0; column < width; ++column)
      lane[column * lanes] = query < queries.count ? queries.row(query)[column] : 0;
  }
  for (size_t first = 0; first < keys.count; first += kPagePositions) {
    const Rows page_keys = copy_page(keys, first, pages);
    const Rows page_values = copy_page(values, first, pages + page_floats);
    for (size_t query = 0; query < queries.count; query += lanes)
      kernels.attend_to_page(strip_of(query), page_keys, page_values, first == 0, strip_scratch);
  }
  for (size_t query = 0; query < queries.count; ++query) {
    const float* sums = strip_of(query).sums + query % lanes;
    const float share = arithmetic::reciprocal(sums[width * lanes]);
    for (size_t column = 0; column < width; ++column) means.row(query)[column] = sums[column * lanes] * share;
  }
}

}  // namespace

void CpuBackend::attend_plainly(const PlainAttention& attention, Rows output) {
  const size_t heads = attention.heads();
  const size_t even_rows = divide_up(heads * output.count, 4 * pool_.size());
  const size_t task_rows = std::min<size_t>(round_up(even_rows, kernels_.strip_outputs), kMaxTaskQueries);
  const size_t head_tasks = divide_up(output.count, task_rows);
  pool_.for_each(heads * head_tasks, [&](size_t task, size_t worker) {
    const size_t first = task % head_tasks * task_rows;
    const size_t count = std::min(task_rows, output.count - first);
    const auto head = [&](Rows rows) { return attention.head_of(rows, task / head_tasks); };
    average_values(kernels_, head(attention.queries).rows(first, count), head(attention.keys), head(attention.values),
                   head(output).rows(first, count), worker_scratch_[worker]);
  });
}

}  // namespace millrace
