// Launches known kernels, eagerly and from a graph. Does not link CUPTI: the driver injects it.
#include <dlfcn.h>

#include <cstdlib>

#include "report.h"

constexpr int ELEMENTS = 1 << 20;
constexpr int REPLAYS = 2;

extern "C" __global__ void fill(float *data) { data[blockIdx.x * blockDim.x + threadIdx.x] = 1; }

namespace demo {
template <class T, int Factor> __global__ void scale(T *data) {
    extern __shared__ float staged[];
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const int threads = blockDim.x * blockDim.y * blockDim.z;
    staged[thread] = data[block * threads + thread];
    __syncthreads();
    data[block * threads + thread] = Factor * staged[threads - 1 - thread];
}
}  // namespace demo

// Runs for at least `ns`, which bounds the duration in its record from below.
__global__ void spin(unsigned long long ns) {
    unsigned long long first, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(first));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - first < ns);
}

struct Phase {
    const char *name;
    int runs;
    cudaStream_t stream;

    template <class Argument>
    void launch(const char *label, void (*kernel)(Argument), dim3 grid, dim3 block, size_t shared,
                Argument argument) const {
        kernel<<<grid, block, shared, stream>>>(argument);
        if (!cuda_ok(label, cudaGetLastError())) return;
        Object launch;
        launch.add("phase", name).add("kernel", label).add("runs", runs);
        launch.add("gridX", grid.x).add("gridY", grid.y).add("gridZ", grid.z);
        launch.add("blockX", block.x).add("blockY", block.y).add("blockZ", block.z);
        launch.add("dynamicSharedMemory", shared).report("launch");
    }

    void launch_all(float *data) const {
        launch("fill", fill, ELEMENTS / 256, 256, 0, data);
        launch("demo::scale<float, 3>", demo::scale<float, 3>, {7, 5, 3}, {16, 4, 2}, 512, data);
        launch("spin for 200 us", spin, 1, 32, 0, 200000ULL);
        launch("fill", fill, 64, 128, 0, data);
    }

    void end() const {
        CUDA_OK(cudaDeviceSynchronize());
        const char *path = getenv("CUDA_INJECTION64_PATH");
        void *library = path ? dlopen(path, RTLD_NOW | RTLD_NOLOAD) : nullptr;
        void *end_phase = library ? dlsym(library, "end_phase") : nullptr;
        if (succeeded("dlopen", !end_phase, "the driver did not load the injection library"))
            reinterpret_cast<void (*)(const char *)>(end_phase)(name);
    }
};

static bool replay_graph(const Phase &phase, float *data) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    if (!CUDA_OK(cudaStreamBeginCapture(phase.stream, cudaStreamCaptureModeThreadLocal)))
        return false;
    phase.launch_all(data);
    if (!CUDA_OK(cudaStreamEndCapture(phase.stream, &graph))) return false;
    if (!CUDA_OK(cudaGraphInstantiate(&replay, graph, 0))) return false;
    for (int i = 0; i < phase.runs; ++i)
        if (!CUDA_OK(cudaGraphLaunch(replay, phase.stream))) return false;
    return true;
}

int main() {
    float *data;
    cudaStream_t stream;
    if (!CUDA_OK(cudaMalloc(&data, ELEMENTS * sizeof *data))) return 1;
    if (!CUDA_OK(cudaStreamCreate(&stream))) return 1;

    const Phase eager{"eager", 1, stream};
    eager.launch_all(data);
    eager.end();

    const Phase graph{"graph", REPLAYS, stream};
    const bool replayed = replay_graph(graph, data);
    graph.end();

    // These records are left to the library's exit handler, as those of a real job are.
    Phase{"at_exit", 1, nullptr}.launch_all(data);
    return CUDA_OK(cudaDeviceSynchronize()) && replayed ? 0 : 1;
}
