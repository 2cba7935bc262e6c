// Devices, streams and events. A stream works as late as it may, so a missing wait gives wrong values every time.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto SIM = c10::DeviceType::PrivateUse1;

// One lock guards all shared state. Nothing that is done under it may need Python's lock.
inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// The settings and the counters, by name. `__init__.py` lists them.
inline auto& numbers = *new std::map<std::string, int64_t>;

inline void count(const std::string& name, int64_t change) {
  Lock lock(mutex);
  auto& peak = numbers["peak " + name];
  peak = std::max(peak, numbers[name] += change);
}

inline int64_t number(const std::string& name) {
  Lock lock(mutex);
  return numbers[name];
}

// On a real card a context takes hundreds of megabytes, until the process ends.
inline void start_context(DeviceIndex device) {
  Lock lock(mutex);
  numbers["context " + std::to_string(device)] = 1;
}

// The work of one stream, in order.
struct Queue {
  std::deque<std::function<void()>> pending;
  size_t done = 0;

  size_t end() const { return done + pending.size(); }

  void run_to(size_t position) {
    Lock lock(mutex);
    while (done < position) {
      auto work = std::move(pending.front());
      pending.pop_front();
      done++;
      work();
    }
  }

  void run() {
    Lock lock(mutex);
    run_to(end());
  }

  void wait_for(Queue& other, size_t position) {
    Lock lock(mutex);
    pending.push_back([&other, position] { other.run_to(position); });
  }
};

// A place in a stream's work.
struct Event {
  Queue* queue;
  size_t position;
};

inline auto& queues = *new std::map<std::pair<DeviceIndex, c10::StreamId>, Queue>;
inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[2] = {};

inline DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_device; }

inline Queue& queue_of(const Stream& stream) {
  Lock lock(mutex);
  return queues[{stream.device_index(), stream.id()}];
}

inline Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, {SIM, index_of(device)}, id);
}

inline Stream current_stream(Device device) { return stream_on(device, current_streams[index_of(device)]); }

// What torch asks of a backend to switch devices, and to serve `torch.Stream` and `torch.Event`.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return number("devices"); }
  Device getDevice() const override { return {SIM, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "invalid device ordinal");
    start_context(current_device = index_of(device));
  }

  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getNewStream(Device device, int) const override {
    Lock lock(mutex);
    return stream_on(device, ++numbers["streams"]);
  }

  Stream exchangeStream(Stream stream) const override {
    auto before = current_stream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }

  bool queryStream(const Stream& stream) const override {
    Lock lock(mutex);
    return queue_of(stream).pending.empty();
  }

  void synchronizeStream(const Stream& stream) const override { queue_of(stream).run(); }

  void synchronizeDevice(DeviceIndex device) const override {
    Lock lock(mutex);
    for (auto& [place, queue] : queues)
      if (place.first == index_of({SIM, device})) queue.run();
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    start_context(stream.device_index());
    delete static_cast<Event*>(*event);
    *event = new Event{&queue_of(stream), queue_of(stream).end()};
  }

  void block(void* event, const Stream& stream) const override {
    if (auto* place = static_cast<Event*>(event)) queue_of(stream).wait_for(*place->queue, place->position);
  }

  bool queryEvent(void* event) const override {
    Lock lock(mutex);
    auto* place = static_cast<Event*>(event);
    return !place || place->queue->done >= place->position;
  }

  void synchronizeEvent(void* event) const override {
    if (auto* place = static_cast<Event*>(event)) place->queue->run_to(place->position);
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};
