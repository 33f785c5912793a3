// What a CPU build of torch needs before it accepts tensors that claim to be on cuda:0.
// Compiled with -fno-access-control, because a tensor's device has no setter.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

namespace {
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

const Device kCard(c10::kCUDA, 0);

// Streams and events are modelled in Python, so autograd's own use of them does nothing.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device) const override { return kCard; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kCard); }
  Stream getDefaultStream(Device) const override { return getStream(kCard); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kCard); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

std::mutex pinned_mutex;
auto& pinned_sizes = *new std::map<const char*, size_t>;  // never destroyed: tensors outlive statics

struct PinnedAllocator : c10::Allocator {
  static void release(void* data) {
    std::lock_guard lock(pinned_mutex);
    pinned_sizes.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    std::lock_guard lock(pinned_mutex);
    pinned_sizes[static_cast<char*>(data)] = size;
    return {data, data, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(pinned_mutex);
    auto block = pinned_sizes.upper_bound(static_cast<const char*>(data));
    return block != pinned_sizes.begin() && (--block, data < block->first + block->second);
  }
};
}  // namespace

extern "C" {
void install() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(new Guard);
  // Workers are forked with torch imported, and it has cached its empty hooks: replace them where they lie.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

// Changes what a tensor and its storage say about their device. The bytes stay where they are.
void relabel(c10::TensorImpl* tensor, bool as_cuda) {
  Device device = as_cuda ? kCard : Device(c10::kCPU);
  tensor->_change_backend_component_keys(device);
  tensor->device_opt_ = device;
  if (tensor->storage_) tensor->storage_.unsafeGetStorageImpl()->data_ptr_.unsafe_set_device(device);
}

// As cudaHostRegister does; a size of 0 undoes it.
void set_pinned(const char* data, size_t size) {
  std::lock_guard lock(pinned_mutex);
  pinned_sizes.erase(data);
  if (size) pinned_sizes[data] = size;
}

// Takes a tensor's memory from it, as a graph's pool does. It stays where it is, until `let_go`.
void* keep_memory(c10::TensorImpl* tensor) {
  auto* storage = tensor->storage_.unsafeGetStorageImpl();
  return new c10::DataPtr(storage->set_data_ptr({storage->mutable_data(), storage->device()}));
}

void let_go(c10::DataPtr* memory) { delete memory; }

void mark_as_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }
}
