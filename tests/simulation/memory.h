// The memory of the devices, and the host's pinned memory.
#pragma once
#include <c10/core/Allocator.h>

#include <cstring>
#include <memory>
#include <set>

#include "streams.h"

// This bit is set in every address on a device, so that touching one from the host crashes.
constexpr uintptr_t TAG = 1ull << 60;

inline char* untagged(const void* address) { return reinterpret_cast<char*>(uintptr_t(address) & ~TAG); }

// One allocation. Queued work keeps its bytes alive, even after torch has freed it.
struct Block {
  std::unique_ptr<char[]> bytes;
  size_t size;
  std::string counter;
  Queue* home;                     // the stream that it was allocated on, or null if it is pinned
  std::map<Queue*, size_t> users;  // how far each stream must get before it has finished with the block
  std::set<Queue*> announced;      // by `record_stream`
};

inline auto& blocks = *new std::map<const char*, std::shared_ptr<Block>>;

// The block that holds an address, or null for the host's ordinary memory.
inline std::shared_ptr<Block> block_at(const void* address) {
  Lock lock(mutex);
  auto after = blocks.upper_bound(untagged(address));
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  return untagged(address) < start + block->size ? block : nullptr;
}

// CUDA's allocator hands freed memory straight to the next tensor on its own stream, whoever else still uses it.
inline void release(void* address) {
  Lock lock(mutex);
  auto block = block_at(address);
  for (auto [queue, position] : block->users) {
    if (!block->home || queue == block->home || block->announced.count(queue) || queue->done >= position) continue;
    block->home->run();
    if (queue->done < position) count("freed in use", 1);
  }
  count(block->counter, -block->size);
  blocks.erase(block->bytes.get());
}

// Allocates on the current device, or pins. New memory holds rubbish.
struct Allocator final : c10::Allocator {
  bool pins;

  explicit Allocator(bool pins) : pins(pins) {}

  c10::DataPtr allocate(size_t size) override {
    Device device = pins ? Device(c10::kCPU) : Device(SIM, current_device);
    if (!size) return {nullptr, device};
    auto* bytes = new char[size];
    if (!number("free copies")) memset(bytes, 0xAB, size);
    auto counter = pins ? "pinned" : "memory " + std::to_string(current_device);
    auto* home = pins ? nullptr : &queue_of(current_stream(device));
    Lock lock(mutex);
    blocks[bytes] = std::make_shared<Block>(std::unique_ptr<char[]>(bytes), size, counter, home);
    start_context(current_device);
    count(counter, size);
    if (pins) count("ever pinned", size);
    return {reinterpret_cast<void*>(uintptr_t(bytes) | (pins ? 0 : TAG)), bytes, release, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(untagged(target), untagged(source), size);
  }
};

inline Allocator device_allocator(false), pinning_allocator(true);
