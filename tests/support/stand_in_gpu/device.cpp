/* A stand-in GPU for torch. Its pointers fault on the host, and work on a stream is done only when
 * somebody waits for it, so a missing wait gives stale data every time. */
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/api/include/torch/version.h>
#include <torch/library.h>

#include <deque>
#include <map>
#include <mutex>

/* The tests read and set these. While `is_busy`, no event is reached, and a wait is an error. */
extern "C" {
int64_t bytes_downloaded, bytes_uploaded, bytes_unpinned, most_bytes_pinned, is_busy;
}

namespace
{
using at::Tensor;
using c10::Device;
using c10::Stream;
using std::optional;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const Device ONLY(TYPE, 0);
constexpr int STREAMS = 64;

/* Between an address on the device and the true one. */
void *flip(const void *address)
{
    return (void *)((uintptr_t)address ^ 1ul << 62);
}

void *fresh(size_t nbytes)
{
    return memset(aligned_alloc(64, nbytes + 64 - nbytes % 64), 0xff, nbytes);
}

/* ---- Streams ---- */

struct Queue {
    std::deque<std::function<void()>> jobs;
    size_t given = 0, done = 0;
};

struct Event {
    int64_t stream;
    size_t count;
};

Queue *queues = new Queue[STREAMS];
std::recursive_mutex lock;
thread_local int64_t current;

void push(int64_t stream, std::function<void()> job)
{
    std::lock_guard held(lock);
    queues[stream].jobs.push_back(std::move(job));
    queues[stream].given++;
}

void drain(int64_t stream, size_t count = SIZE_MAX)
{
    TORCH_CHECK(!is_busy, "this waited for a device that is busy");
    /* They are freed without the lock, since freeing a tensor may need the GIL. */
    std::deque<std::function<void()>> ended;
    std::lock_guard held(lock);
    for (Queue &queue = queues[stream]; queue.done < count && !queue.jobs.empty();) {
        ended.push_back(std::move(queue.jobs.front()));
        queue.jobs.pop_front();
        queue.done++;
        ended.back()();
    }
}

struct Guard : c10::impl::DeviceGuardImplInterface {
    static Stream named(int64_t id)
    {
        return Stream(Stream::UNSAFE, ONLY, id);
    }
    c10::DeviceType type() const override
    {
        return TYPE;
    }
    Device exchangeDevice(Device) const override
    {
        return ONLY;
    }
    Device getDevice() const override
    {
        return ONLY;
    }
    void setDevice(Device) const override
    {
    }
    void uncheckedSetDevice(Device) const noexcept override
    {
    }
    c10::DeviceIndex deviceCount() const noexcept override
    {
        return 1;
    }
    Stream getStream(Device) const override
    {
        return named(current);
    }
    Stream getDefaultStream(Device) const override
    {
        return named(0);
    }
    Stream getNewStream(Device, int) const override
    {
        static std::atomic<int> made;
        return named(1 + made++ % (STREAMS / 2 - 1));
    }
    Stream getStreamFromGlobalPool(Device, bool) const override
    {
        static std::atomic<int> taken;
        return named(STREAMS / 2 + taken++ % (STREAMS / 2));
    }
    Stream exchangeStream(Stream stream) const override
    {
        return named(std::exchange(current, stream.id()));
    }
    bool queryStream(const Stream &stream) const override
    {
        return !is_busy && (drain(stream.id()), true);
    }
    void synchronizeStream(const Stream &stream) const override
    {
        drain(stream.id());
    }
    void synchronizeDevice(c10::DeviceIndex) const override
    {
        for (int stream = 0; stream < STREAMS; stream++)
            drain(stream);
    }
    void record(void **event, const Stream &stream, c10::DeviceIndex, c10::EventFlag) const override
    {
        std::lock_guard held(lock);
        delete (Event *)*event;
        *event = new Event{stream.id(), queues[stream.id()].given};
    }
    void block(void *event, const Stream &stream) const override
    {
        if (event)
            push(stream.id(),
                 [awaited = *(Event *)event] { drain(awaited.stream, awaited.count); });
    }
    void synchronizeEvent(void *event) const override
    {
        if (event)
            drain(((Event *)event)->stream, ((Event *)event)->count);
    }
    bool queryEvent(void *event) const override
    {
        return !is_busy && (synchronizeEvent(event), true);
    }
    void destroyEvent(void *event, c10::DeviceIndex) const noexcept override
    {
        delete (Event *)event;
    }
    void recordDataPtrOnStream(const c10::DataPtr &, const Stream &) const override
    {
    }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

/* ---- Memory ---- */

struct Memory : c10::Allocator {
    c10::DataPtr allocate(size_t nbytes) override
    {
        void *address = fresh(nbytes);
        return {flip(address), address, free, ONLY};
    }
    void copy_data(void *to, const void *from, size_t nbytes) const override
    {
        memcpy(flip(to), flip(from), nbytes);
    }
} memory;

std::mutex pinning;
auto &pinned = *new std::map<uintptr_t, size_t>;
int64_t bytes_pinned;

struct PinnedMemory : c10::Allocator {
    static void unpin(void *address)
    {
        std::lock_guard held(pinning);
        bytes_pinned -= pinned.extract((uintptr_t)address).mapped();
        free(address);
    }
    c10::DataPtr allocate(size_t nbytes) override
    {
        std::lock_guard held(pinning);
        void *address = fresh(nbytes);
        bytes_pinned += pinned[(uintptr_t)address] = nbytes;
        most_bytes_pinned = std::max(most_bytes_pinned, bytes_pinned);
        return {address, address, unpin, c10::kCPU};
    }
    void copy_data(void *to, const void *from, size_t nbytes) const override
    {
        memcpy(to, from, nbytes);
    }
} pinned_memory;

bool is_pinned(const void *address)
{
    std::lock_guard held(pinning);
    auto next = pinned.upper_bound((uintptr_t)address);
    return next != pinned.begin() && (--next, (uintptr_t)address - next->first < next->second);
}

void resize(const c10::Storage &storage, size_t nbytes)
{
    Guard().synchronizeDevice(0);
    auto other = memory.allocate(nbytes);
    if (storage.nbytes())
        memory.copy_data(other.get(), storage.data(), std::min(nbytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(other));
    storage.set_nbytes(nbytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
    bool isBuilt() const override
    {
        return true;
    }
    bool isAvailable() const override
    {
        return true;
    }
    bool hasPrimaryContext(c10::DeviceIndex) const override
    {
        return true;
    }
    c10::Allocator *getPinnedMemoryAllocator() const override
    {
        return &pinned_memory;
    }
    bool isPinnedPtr(const void *address) const override
    {
        return is_pinned(address);
    }
    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t nbytes) const override
    {
        resize(storage, nbytes);
    }
};
const bool is_registered =
    (c10::SetAllocator(TYPE, &memory), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

/* ---- Operators. All but these run on the CPU. ---- */

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
thread_local int fallbacks;

Tensor empty(c10::IntArrayRef size, optional<at::ScalarType> type, optional<at::Layout>,
             optional<Device>, optional<bool>, optional<at::MemoryFormat> format)
{
    return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<at::ScalarType> type,
                     optional<at::Layout>, optional<Device>, optional<bool>)
{
    return at::detail::empty_strided_generic(size, stride, &memory, KEYS,
                                             c10::dtype_or_default(type));
}

const Tensor &resize_(const Tensor &tensor, c10::IntArrayRef size, optional<at::MemoryFormat>)
{
    if (tensor.sizes() == size)
        return tensor;
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    size_t nbytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (nbytes > tensor.storage().nbytes())
        resize(tensor.storage(), nbytes);
    return tensor;
}

Tensor on_host(const Tensor &tensor)
{
    void *address =
        tensor.is_cpu() ? (void *)tensor.const_data_ptr() : flip(tensor.const_data_ptr());
    return at::from_blob(
        address, tensor.sizes(), tensor.strides(), [kept = tensor.storage()](void *) {},
        at::TensorOptions().dtype(tensor.dtype()));
}

Tensor copy_from(const Tensor &from, const Tensor &to, bool non_blocking)
{
    if (!to.numel())
        return to;
    if (!fallbacks && (from.is_cpu() || to.is_cpu())) {
        (to.is_cpu() ? bytes_downloaded : bytes_uploaded) += to.nbytes();
        bytes_unpinned += is_pinned((to.is_cpu() ? to : from).const_data_ptr()) ? 0 : to.nbytes();
    }
    push(current, [source = on_host(from), target = on_host(to)] {
        c10::InferenceMode any;
        target.copy_(source);
    });
    if (!non_blocking && (from.is_cpu() || to.is_cpu()))
        drain(current);
    return to;
}

Tensor copy_and_resize(const Tensor &from, const Tensor &to)
{
    return copy_from(from, resize_(to, from.sizes(), {}), true);
}

Tensor as_strided(const Tensor &tensor, c10::IntArrayRef size, c10::IntArrayRef stride,
                  optional<int64_t> offset)
{
    return at::native::as_strided_tensorimpl(tensor, size, stride, offset);
}

void by_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    struct Counted {
        Counted()
        {
            fallbacks++;
        }
        ~Counted()
        {
            fallbacks--;
        }
    } counted;
    at::native::cpu_fallback(op, stack);
}
} // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library)
{
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", ::empty_strided);
    library.impl("resize_", resize_);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", copy_and_resize);
    library.impl("as_strided", ::as_strided);
    library.impl("view", at::native::view);
    library.impl("_reshape_alias", at::native::_reshape_alias);
    library.impl("record_stream", [](Tensor &, Stream) {});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library)
{
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&by_cpu>());
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10
/* Later releases have this themselves. */
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library)
{
    library.fallback(torch::CppFunction::makeFallthrough());
}
#endif
