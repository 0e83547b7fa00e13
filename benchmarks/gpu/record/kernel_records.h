// Collects CUPTI's kernel activity records, for the programs that link CUPTI.
#pragma once

#include <cupti_activity.h>
#include <cupti_version.h>

#include <cstdint>
#include <cstdlib>
#include <ctime>

#include "report.h"

using KernelRecord = CUpti_ActivityKernel10;

constexpr size_t ACTIVITY_BUFFER_BYTES = 1 << 20;

inline bool cupti_ok(const char *call, CUptiResult result) {
    const char *error = nullptr;
    if (result != CUPTI_SUCCESS) cuptiGetResultString(result, &error);
    return succeeded(call, result, error);
}
#define CUPTI_OK(call) cupti_ok(#call, call)

inline void CUPTIAPI lend_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    // Zeroed, so that no stale heap bytes reach a recording through a record's padding.
    *buffer = static_cast<uint8_t *>(calloc(ACTIVITY_BUFFER_BYTES, 1));
    *size = *buffer ? ACTIVITY_BUFFER_BYTES : 0;
    *max_records = 0;
}

inline bool trace_kernels(CUpti_BuffersCallbackCompleteFunc take_buffer) {
    return CUPTI_OK(cuptiActivityRegisterCallbacks(lend_buffer, take_buffer)) &&
           CUPTI_OK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
}

template <class Visit> void each_kernel(uint8_t *buffer, size_t valid, Visit visit) {
    CUpti_Activity *record = nullptr;
    while (valid > 0) {
        const CUptiResult result = cuptiActivityGetNextRecord(buffer, valid, &record);
        if (result == CUPTI_ERROR_MAX_LIMIT_REACHED) break;
        if (!cupti_ok("cuptiActivityGetNextRecord", result)) break;
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
            visit(*reinterpret_cast<const KernelRecord *>(record));
        else
            emit("other_kind", json(record->kind));
    }
}

inline void report_dropped(CUcontext context, uint32_t stream) {
    size_t dropped = 0;
    if (CUPTI_OK(cuptiActivityGetNumDroppedRecords(context, stream, &dropped)))
        emit("dropped", json(dropped));
}

inline void report_version() {
    uint32_t version = 0;
    CUPTI_OK(cuptiGetVersion(&version));
    Object().add("library", version).add("headers", CUPTI_API_VERSION).report("version");
}

inline void report_clocks(const char *when) {
    uint64_t cupti_ns = 0;
    timespec now;
    CUPTI_OK(cuptiGetTimestamp(&cupti_ns));
    clock_gettime(CLOCK_REALTIME, &now);
    const long long unix_ns = now.tv_sec * 1000000000LL + now.tv_nsec;
    Object().add("when", when).add("cupti_ns", cupti_ns).add("unix_ns", unix_ns).report("clocks");
}
