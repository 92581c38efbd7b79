#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace millrace {

// The alignment that direct reads need, of offsets, sizes and buffers alike.
inline constexpr size_t kPageBytes = 4096;

// Zeroed, page-aligned memory straight from the system, in huge pages where it offers them.
class HostMemory {
 public:
  HostMemory() = default;
  explicit HostMemory(size_t size_bytes);
  // Some pages of `whole`, which it keeps alive.
  HostMemory(std::shared_ptr<const HostMemory> whole, size_t offset, size_t size_bytes);
  HostMemory(HostMemory&& other) noexcept;
  HostMemory& operator=(HostMemory&& other) noexcept;
  ~HostMemory();

  std::byte* data() const { return bytes_.data(); }
  size_t size_bytes() const { return bytes_.size(); }
  std::span<std::byte> bytes() const { return bytes_; }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

  // Makes the system back every page now, instead of at its first use. Only for memory that is still zero.
  void touch() const;

  // Makes room for `size_bytes`. If that takes new memory, the content is lost.
  void reserve(size_t size_bytes);

  const HostMemory& whole() const { return whole_ ? *whole_ : *this; }
  // A device's claim on these pages, dropped just before they go back to the system. One thread sets and tests it.
  void set_pin(std::shared_ptr<const void> pin) const { pin_ = std::move(pin); }
  bool is_pinned() const { return pin_ != nullptr || whole().pin_ != nullptr; }

 private:
  std::span<std::byte> bytes_;
  std::shared_ptr<const HostMemory> whole_;
  mutable std::shared_ptr<const void> pin_;
};

}  // namespace millrace
