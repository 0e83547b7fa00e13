// Samples the GPU's counters while kernels of known work run, and traces those kernels.
// Usage: pm_samples INTERVAL_NS trace|no-trace METRIC...
#include <cupti_pmsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_profiler_target.h>
#include <cupti_target.h>
#include <mma.h>
#include <unistd.h>

#include <vector>

#include "kernel_records.h"

constexpr int THREADS = 256;
constexpr int BLOCKS_PER_SM = 8;
constexpr int FMA_CHAINS = 8;
constexpr int MMA_CHAINS = 4;
constexpr int TILE = 16;
constexpr size_t COPY_BYTES = size_t{2} << 30;
constexpr size_t SHORT_COPY_BYTES = size_t{32} << 20;
constexpr int SHORT_PAIRS = 12;
constexpr useconds_t GAP_US = 1000;
constexpr size_t HARDWARE_BUFFER_BYTES = size_t{256} << 20;
constexpr uint32_t SAMPLES_PER_DECODE = 1024;
constexpr int MAX_DECODES = 4;

extern "C" __global__ void copy_bytes(const uint4 *source, uint4 *target) {
    const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    target[i] = source[i];
}

// The sums are never negative, but the compiler cannot know: it keeps the work, and no byte moves.
template <class T> __device__ void fma_loop(T *sink, T factor, int rounds) {
    T chains[FMA_CHAINS], sum = 0;
    for (int c = 0; c < FMA_CHAINS; ++c) chains[c] = threadIdx.x + c;
#pragma unroll 16
    for (int round = 0; round < rounds; ++round)
        for (int c = 0; c < FMA_CHAINS; ++c) chains[c] = fma(chains[c], factor, T{1});
    for (int c = 0; c < FMA_CHAINS; ++c) sum += chains[c];
    if (sum < 0) *sink = sum;
}

extern "C" __global__ void fma_fp32(float *sink, float factor, int rounds) {
    fma_loop(sink, factor, rounds);
}

extern "C" __global__ void fma_fp64(double *sink, double factor, int rounds) {
    fma_loop(sink, factor, rounds);
}

extern "C" __global__ void mma_fp16(float *sink, float factor, int rounds) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, TILE, TILE, TILE, half, row_major> a;
    fragment<matrix_b, TILE, TILE, TILE, half, col_major> b;
    fragment<accumulator, TILE, TILE, TILE, float> chains[MMA_CHAINS];
    fill_fragment(a, __float2half(factor));
    fill_fragment(b, __float2half(factor));
    // Elements that all differ, or the compiler could merge the two instructions of one tile.
    for (int c = 0; c < MMA_CHAINS; ++c)
        for (int e = 0; e < chains[c].num_elements; ++e) chains[c].x[e] = c * TILE + e;
    for (int round = 0; round < rounds; ++round)
        for (int c = 0; c < MMA_CHAINS; ++c) mma_sync(chains[c], a, b, chains[c]);
    float sum = 0;
    for (int c = 0; c < MMA_CHAINS; ++c)
        for (int e = 0; e < chains[c].num_elements; ++e) sum += chains[c].x[e];
    if (sum < 0) *sink = sum;
}

class Load {
  public:
    bool prepare() {
        int sms = 0;
        if (!CUDA_OK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0))) return false;
        emit("multiprocessors", json(sms));
        blocks = sms * BLOCKS_PER_SM;
        return CUDA_OK(cudaMalloc(&source, COPY_BYTES)) &&
               CUDA_OK(cudaMalloc(&target, COPY_BYTES)) &&
               CUDA_OK(cudaMemset(source, 1, COPY_BYTES));
    }

    // Four kernels of 1 to 2 ms with idle gaps, then a burst of kernels shorter than a sample.
    void run(const char *phase) {
        this->phase = phase;
        idle();
        copy(0, COPY_BYTES);
        idle();
        fp32(32768);
        idle();
        fp64(16384);
        idle();
        tensor(4096);
        idle();
        for (int pair = 0; pair < SHORT_PAIRS; ++pair) {
            copy(pair * SHORT_COPY_BYTES, SHORT_COPY_BYTES);
            fp32(512);
        }
        idle();
    }

  private:
    const char *phase = nullptr;
    uint4 *source = nullptr, *target = nullptr;
    int blocks = 0;

    void idle() {
        CUDA_OK(cudaDeviceSynchronize());
        usleep(GAP_US);
    }

    void launched(const char *name, size_t bytes_each_way, uint64_t flops) {
        if (!cuda_ok(name, cudaGetLastError())) return;
        Object launch;
        launch.add("name", name).add("flops", flops);
        launch.add("bytes_read", bytes_each_way).add("bytes_written", bytes_each_way).report(phase);
    }

    uint64_t threads() const { return uint64_t{THREADS} * blocks; }

    void copy(size_t offset, size_t bytes) {
        const size_t first = offset / sizeof(uint4);
        copy_bytes<<<bytes / sizeof(uint4) / THREADS, THREADS>>>(source + first, target + first);
        launched("copy_bytes", bytes, 0);
    }

    void fp32(int rounds) {
        fma_fp32<<<blocks, THREADS>>>(reinterpret_cast<float *>(target), 0.5f, rounds);
        launched("fma_fp32", 0, threads() * rounds * FMA_CHAINS * 2);
    }

    void fp64(int rounds) {
        fma_fp64<<<blocks, THREADS>>>(reinterpret_cast<double *>(target), 0.5, rounds);
        launched("fma_fp64", 0, threads() * rounds * FMA_CHAINS * 2);
    }

    void tensor(int rounds) {
        mma_fp16<<<blocks, THREADS>>>(reinterpret_cast<float *>(target), 0.5f, rounds);
        launched("mma_fp16", 0, threads() / 32 * rounds * MMA_CHAINS * 2 * TILE * TILE * TILE);
    }
};

// CUPTI refuses sizeof where a structure ends in padding.
#define PARAMS(type, name) \
    type name{};           \
    name.structSize = type##_STRUCT_SIZE
#define REQUIRE(call) \
    if (!CUPTI_OK(call)) return false

class Sampler {
  public:
    explicit Sampler(std::vector<const char *> metrics) : metrics(metrics) {}

    bool prepare(uint64_t interval_ns) {
        PARAMS(CUpti_Profiler_Initialize_Params, profiler);
        REQUIRE(cuptiProfilerInitialize(&profiler));
        return make_host() && make_config() && enable(interval_ns) && clear_image();
    }

    bool start() {
        PARAMS(CUpti_PmSampling_Start_Params, start);
        start.pPmSamplingObject = sampler;
        return CUPTI_OK(cuptiPmSamplingStart(&start));
    }

    bool stop() {
        PARAMS(CUpti_PmSampling_Stop_Params, stop);
        stop.pPmSamplingObject = sampler;
        return CUPTI_OK(cuptiPmSamplingStop(&stop));
    }

    bool drain() {
        for (int round = 0; round < MAX_DECODES; ++round) {
            PARAMS(CUpti_PmSampling_DecodeData_Params, decode);
            decode.pPmSamplingObject = sampler;
            decode.pCounterDataImage = image.data();
            decode.counterDataImageSize = image.size();
            // After an overflow the call fails, but the image can still hold samples.
            const bool decoded = CUPTI_OK(cuptiPmSamplingDecodeData(&decode));

            PARAMS(CUpti_PmSampling_GetCounterDataInfo_Params, info);
            info.pCounterDataImage = image.data();
            info.counterDataImageSize = image.size();
            REQUIRE(cuptiPmSamplingGetCounterDataInfo(&info));
            Object()
                .add("decodeStopReason", decode.decodeStopReason)
                .add("overflow", decode.overflow)
                .add("numTotalSamples", info.numTotalSamples)
                .add("numPopulatedSamples", info.numPopulatedSamples)
                .add("numCompletedSamples", info.numCompletedSamples)
                .report("decode");
            for (size_t i = 0; i < info.numCompletedSamples; ++i)
                if (!report_sample(i)) return false;
            if (!decoded) return false;
            if (decode.decodeStopReason == CUPTI_PM_SAMPLING_DECODE_STOP_REASON_END_OF_RECORDS)
                break;
            if (!clear_image()) return false;
        }
        return true;
    }

    void release() {
        if (!sampler) return;
        PARAMS(CUpti_PmSampling_Disable_Params, disable);
        disable.pPmSamplingObject = sampler;
        CUPTI_OK(cuptiPmSamplingDisable(&disable));
    }

  private:
    std::vector<const char *> metrics;
    // CUPTI keeps pointers into these for as long as it samples.
    std::vector<uint8_t> available, config, image;
    CUpti_Profiler_Host_Object *host = nullptr;
    CUpti_PmSampling_Object *sampler = nullptr;

    bool read_availability() {
        PARAMS(CUpti_PmSampling_GetCounterAvailability_Params, query);
        REQUIRE(cuptiPmSamplingGetCounterAvailability(&query));
        available.resize(query.counterAvailabilityImageSize);
        query.pCounterAvailabilityImage = available.data();
        return CUPTI_OK(cuptiPmSamplingGetCounterAvailability(&query));
    }

    bool make_host() {
        PARAMS(CUpti_Device_GetChipName_Params, chip);
        REQUIRE(cuptiDeviceGetChipName(&chip));
        emit("chip", json(chip.pChipName));

        PARAMS(CUpti_Profiler_Host_Initialize_Params, create);
        create.profilerType = CUPTI_PROFILER_TYPE_PM_SAMPLING;
        create.pChipName = chip.pChipName;
        // The name alone is enough for a chip that this CUPTI knows.
        if (read_availability()) create.pCounterAvailabilityImage = available.data();
        REQUIRE(cuptiProfilerHostInitialize(&create));
        host = create.pHostObject;
        return true;
    }

    bool make_config() {
        PARAMS(CUpti_Profiler_Host_ConfigAddMetrics_Params, add);
        add.pHostObject = host;
        add.ppMetricNames = metrics.data();
        add.numMetrics = metrics.size();
        REQUIRE(cuptiProfilerHostConfigAddMetrics(&add));

        PARAMS(CUpti_Profiler_Host_GetConfigImageSize_Params, size);
        size.pHostObject = host;
        REQUIRE(cuptiProfilerHostGetConfigImageSize(&size));
        config.resize(size.configImageSize);

        PARAMS(CUpti_Profiler_Host_GetConfigImage_Params, get);
        get.pHostObject = host;
        get.configImageSize = config.size();
        get.pConfigImage = config.data();
        REQUIRE(cuptiProfilerHostGetConfigImage(&get));

        PARAMS(CUpti_Profiler_Host_GetNumOfPasses_Params, passes);
        passes.configImageSize = config.size();
        passes.pConfigImage = config.data();
        if (CUPTI_OK(cuptiProfilerHostGetNumOfPasses(&passes)))
            emit("passes", json(passes.numOfPasses));
        return true;
    }

    bool enable(uint64_t interval_ns) {
        PARAMS(CUpti_PmSampling_Enable_Params, enable);
        REQUIRE(cuptiPmSamplingEnable(&enable));
        sampler = enable.pPmSamplingObject;

        PARAMS(CUpti_PmSampling_SetConfig_Params, set);
        set.pPmSamplingObject = sampler;
        set.configSize = config.size();
        set.pConfig = config.data();
        set.hardwareBufferSize = HARDWARE_BUFFER_BYTES;
        set.samplingInterval = interval_ns;
        set.triggerMode = CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL;
        set.hwBufferAppendMode = CUPTI_PM_SAMPLING_HARDWARE_BUFFER_APPEND_MODE_KEEP_OLDEST;
        REQUIRE(cuptiPmSamplingSetConfig(&set));

        PARAMS(CUpti_PmSampling_GetCounterDataSize_Params, size);
        size.pPmSamplingObject = sampler;
        size.pMetricNames = metrics.data();
        size.numMetrics = metrics.size();
        size.maxSamples = SAMPLES_PER_DECODE;
        REQUIRE(cuptiPmSamplingGetCounterDataSize(&size));
        image.resize(size.counterDataSize);
        return true;
    }

    bool clear_image() {
        PARAMS(CUpti_PmSampling_CounterDataImage_Initialize_Params, clear);
        clear.pPmSamplingObject = sampler;
        clear.counterDataSize = image.size();
        clear.pCounterData = image.data();
        return CUPTI_OK(cuptiPmSamplingCounterDataImageInitialize(&clear));
    }

    bool report_sample(size_t index) {
        PARAMS(CUpti_PmSampling_CounterData_GetSampleInfo_Params, info);
        info.pPmSamplingObject = sampler;
        info.pCounterDataImage = image.data();
        info.counterDataImageSize = image.size();
        info.sampleIndex = index;
        REQUIRE(cuptiPmSamplingCounterDataGetSampleInfo(&info));

        std::vector<double> values(metrics.size());
        PARAMS(CUpti_Profiler_Host_EvaluateToGpuValues_Params, evaluate);
        evaluate.pHostObject = host;
        evaluate.pCounterDataImage = image.data();
        evaluate.counterDataImageSize = image.size();
        evaluate.rangeIndex = index;
        evaluate.ppMetricNames = metrics.data();
        evaluate.numMetrics = metrics.size();
        evaluate.pMetricValues = values.data();
        REQUIRE(cuptiProfilerHostEvaluateToGpuValues(&evaluate));

        std::string row = "[" + json(info.startTimestamp) + "," + json(info.endTimestamp);
        for (double value : values) row += "," + json(value);
        emit("sample", row + "]");
        return true;
    }
};

static void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t,
                                 size_t valid) {
    each_kernel(buffer, valid, [](const KernelRecord &kernel) {
        Object record;
        record.add("name", kernel.name).add("start", kernel.start).add("end", kernel.end);
        record.add("correlationId", kernel.correlationId).report("kernel");
    });
    report_dropped(context, stream);
    free(buffer);
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    report_version();
    Load load;
    if (!load.prepare()) return 1;
    // Loads the kernels and wakes the clocks, before anything is recorded.
    load.run("warm_up");
    const bool tracing = std::string(argv[2]) == "trace" && trace_kernels(take_buffer);
    Sampler sampler({argv + 3, argv + argc});
    const bool prepared = sampler.prepare(strtoull(argv[1], nullptr, 10));
    // The first traced launches are slow, and would fill the recording with idle samples.
    load.run("traced_warm_up");

    report_clocks("before_start");
    const bool started = prepared && sampler.start();
    report_clocks("after_start");
    load.run("launch");
    report_clocks("before_stop");
    const bool stopped = started && sampler.stop();
    report_clocks("after_stop");

    // Before the sampler's release, which can shut down the rest of CUPTI as well.
    if (tracing) CUPTI_OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    const bool drained = started && sampler.drain();
    sampler.release();
    return stopped && drained ? 0 : 1;
}
