// The library named by CUDA_INJECTION64_PATH. Reports each activity buffer raw and decoded.
#include <atomic>
#include <cstddef>

#include "kernel_records.h"

#define NUMERIC_FIELDS(X) \
    X(kind) X(registersPerThread) X(start) X(end) X(completed) X(deviceId) X(contextId) \
    X(streamId) X(gridX) X(gridY) X(gridZ) X(blockX) X(blockY) X(blockZ) X(staticSharedMemory) \
    X(dynamicSharedMemory) X(localMemoryPerThread) X(correlationId) X(gridId) X(queued) \
    X(submitted) X(launchType) X(graphNodeId) X(graphId) X(channelID) X(clusterX) X(clusterY) \
    X(clusterZ) X(isDeviceLaunched)

static std::atomic<int> buffers_taken{0};
static std::atomic<const char *> flushing{nullptr};

static void report_layout() {
    Object()
        .add("type", "CUpti_ActivityKernel10")
        .add("kind", CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        .add("size", sizeof(KernelRecord))
        .add("alignment", alignof(KernelRecord))
        .report("record");
#define DESCRIBE(field)                                                  \
    Object()                                                             \
        .add("field", #field)                                            \
        .add("offset", offsetof(KernelRecord, field))                    \
        .add("size", sizeof(KernelRecord::field))                        \
        .add("signed", std::is_signed_v<decltype(KernelRecord::field)>) \
        .report("field");
    NUMERIC_FIELDS(DESCRIBE)
    DESCRIBE(name)
}

static std::string hex(const uint8_t *bytes, size_t count) {
    std::string text;
    for (size_t i = 0; i < count; ++i) {
        text += "0123456789abcdef"[bytes[i] >> 4];
        text += "0123456789abcdef"[bytes[i] & 15];
    }
    return text;
}

static void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                                 size_t valid) {
    const int index = buffers_taken++;
    const std::string raw = hex(buffer, valid);
    Object()
        .add("buffer", index)
        .add("flush", flushing.load())
        .add("size", size)
        .add("valid_size", valid)
        .add("hex", raw.c_str())
        .report("buffer");
    each_kernel(buffer, valid, [&](const KernelRecord &kernel) {
        Object decoded;
        decoded.add("buffer", index);
        decoded.add("offset", reinterpret_cast<const uint8_t *>(&kernel) - buffer);
#define DECODE(field) decoded.add(#field, kernel.field);
        NUMERIC_FIELDS(DECODE)
        decoded.add("name_pointer", reinterpret_cast<uintptr_t>(kernel.name));
        decoded.add("name", kernel.name).report("kernel");
    });
    // A reader of the raw bytes relies on CUPTI's own iterator leaving them as they are.
    if (hex(buffer, valid) != raw) emit("changed_by_decoding", json(index));
    report_dropped(context, stream);
    free(buffer);
}

static void flush(const char *label, uint32_t flags) {
    flushing = label;
    CUPTI_OK(cuptiActivityFlushAll(flags));
    flushing = nullptr;
}

// Called by the job, so that each phase has a buffer of its own.
extern "C" void end_phase(const char *phase) {
    flush(phase, 0);
    report_clocks(phase);
}

extern "C" int InitializeInjection() {
    static std::atomic<bool> initialized{false};
    if (initialized.exchange(true)) return 1;
    report_version();
    report_layout();
    if (trace_kernels(take_buffer))
        atexit([] { flush("at_exit", CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
    return 1;
}
