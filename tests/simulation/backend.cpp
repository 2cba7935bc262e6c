// The operators of the simulated devices. Copies are queued, and all else is computed by the CPU's kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "memory.h"

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

// --- Copies

// Where a tensor's values lie. Unlike a tensor, queued work can hold this without torch knowing.
struct View {
  char* address;
  std::vector<int64_t> sizes, strides;
  c10::ScalarType dtype;
  bool conj, neg;
  std::shared_ptr<Block> block;

  explicit View(const Tensor& t)
      : address(untagged(t.const_data_ptr())), sizes(t.sizes().vec()), strides(t.strides().vec()),
        dtype(t.scalar_type()), conj(t.is_conj()), neg(t.is_neg()), block(block_at(address)) {}

  Tensor on_host() const {
    auto tensor = at::from_blob(address, sizes, strides, [keep = block](void*) {}, at::TensorOptions(dtype));
    tensor._set_conj(conj);
    tensor._set_neg(neg);
    return tensor;
  }
};

static thread_local bool in_kernel = false;  // then copies only stand for the device's own reading and writing

static void queue_copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  View from(source), to(target);
  bool crosses_bus = (source.is_cpu() || target.is_cpu()) && !in_kernel;
  bool is_pageable = !from.block || !to.block;
  bool waits = number("like mps") || (crosses_bus ? !non_blocking || is_pageable : target.is_cpu());
  TORCH_CHECK(!number("like mps") || !target.is_cpu() || uintptr_t(to.address) % 4 == 0, "Unaligned blit request");
  Tensor kept = waits || from.block ? Tensor() : source.clone();  // a kernel's result, until it lands
  if (kept.defined()) from = View(kept);

  Lock lock(mutex);
  auto& queue = queue_of(current_stream((source.is_cpu() ? target : source).device()));
  auto& other = target.is_cpu() ? queue : queue_of(current_stream(target.device()));
  if (&other != &queue) queue.wait_for(other, other.end());
  if (crosses_bus) {
    count("transfers", 1);
    count("transferred", (source.is_cpu() ? source : target).nbytes());
    count("in flight", 1);
  }
  queue.pending.push_back([from, to, kept, crosses_bus] {
    if (crosses_bus) count("in flight", -1);
    if (number("free copies")) return;
    c10::InferenceMode inference;
    c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
    to.on_host().copy_(from.on_host());
  });
  for (auto& block : {from.block, to.block})
    if (block) block->users[&queue] = queue.end();
  if (&other != &queue) other.wait_for(queue, queue.end());
  if (waits) queue.run();
}

static Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel()) queue_copy(source, target, non_blocking);
  return target;  // outside our lock, as a new reference to a tensor may need Python's
}

static Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return copy(source, target.resize_(source.sizes()), false);
}

static void record_stream(Tensor& tensor, Stream stream) {
  Lock lock(mutex);
  if (auto block = block_at(tensor.storage().data())) block->announced.insert(&queue_of(stream));
}

// --- Making tensors

static c10::ScalarType supported(optional<c10::ScalarType> wanted) {
  auto dtype = c10::dtype_or_default(wanted);
  bool is_double = dtype == c10::kDouble || dtype == c10::kComplexDouble;
  TORCH_CHECK_TYPE(!is_double || !number("like mps"), "this device has no float64");
  return dtype;
}

constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

static Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                    optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &device_allocator, KEYS, supported(dtype), format);
}

static Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                            optional<c10::Layout>, optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, KEYS, supported(dtype));
}

static Tensor as_strided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

static void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto memory = device_allocator.allocate(size);
  if (auto kept = std::min(size, storage.nbytes())) {
    queue_of(current_stream(storage.device())).run();
    device_allocator.copy_data(memory.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

static Tensor& set(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(tensor.device() == storage.device(), "Attempted to set the storage of a tensor on another device");
  auto* inside = tensor.unsafeGetTensorImpl();
  inside->set_storage_keep_dtype(storage);
  inside->set_storage_offset(offset);
  strides.data() ? inside->set_sizes_and_strides(sizes, strides) : inside->set_sizes_contiguous(sizes);
  return tensor;
}

// --- Every other operator

static at::Generator& generator(int64_t device) {
  static at::Generator generators[] = {at::detail::createCPUGenerator(), at::detail::createCPUGenerator()};
  return generators[device];
}

static void swap_generators(DeviceIndex device) {
  auto hosts = at::detail::getDefaultCPUGenerator();
  auto state = hosts.get_state();
  hosts.set_state(generator(device).get_state());
  generator(device).set_state(state);
}

// The device of an operator's arguments. As on a real card, only a scalar may be on another: the CPU.
static Device common_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  optional<Device> seen;
  for (auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    auto tensors = argument.isTensorList() ? argument.toTensorVector() : std::vector<Tensor>();
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    for (auto& tensor : tensors) {
      if (!tensor.defined() || (tensor.is_cpu() && (!tensor.dim() || !tensor.numel()))) continue;
      TORCH_CHECK(!seen || seen == tensor.device(), "Expected all tensors to be on the same device, but found ",
                  *seen, " and ", tensor.device(), " in ", op.schema().name());
      seen = tensor.device();
    }
  }
  return seen.value_or(Device(SIM, current_device));
}

// The arguments are read once the current stream has caught up. The results land only when somebody waits.
static void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Kernel {
    DeviceIndex device;
    bool is_random, was_in_kernel = std::exchange(in_kernel, true);
    ~Kernel() {
      if (is_random) swap_generators(device);
      in_kernel = was_in_kernel;
    }
  } kernel{common_device(op, stack).index(), op.hasTag(at::Tag::nondeterministic_seeded)};
  if (kernel.is_random) swap_generators(kernel.device);
  count("kernels", 1);
  at::native::cpu_fallback(op, stack);
}

// --- Telling torch

// What torch asks of a backend besides operators.
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return number("context " + std::to_string(device)); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinning_allocator; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { resize_storage(storage, size); }

  bool isPinnedPtr(const void* address) const override {
    auto block = block_at(address);
    return block && !block->home;
  }
};

static bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);
REGISTER_ALLOCATOR(SIM, &device_allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

static auto computed() { return torch::CppFunction::makeFromBoxedFunction<&compute>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(computed()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("record_stream", record_stream);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", as_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // For these torch has a default of its own, which raises.
  library.impl("convolution", computed());
  library.impl("convolution_backward", computed());
}

TORCH_LIBRARY(simulation, library) {
  library.def("number", [](std::string name) { return number(name); });
  library.def("set_number", [](std::string name, int64_t value) { Lock lock(mutex); numbers[name] = value; });
  library.def("random_state", [](int64_t device) { return generator(device).get_state(); });
  library.def("set_random_state", [](int64_t device, Tensor state) { generator(device).set_state(state); });
  library.def("on_host", [](Tensor tensor) { return View(tensor).on_host(); });
}
