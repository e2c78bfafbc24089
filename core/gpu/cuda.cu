/* The runtime's table over CUDA. Nothing here needs the C++ library. */
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>

extern "C" {
#include "gpu/runtime.h"
}
#include "gpu/kernel.h"

static __global__ void __launch_bounds__(GPU_BLOCK_THREADS, 2)
    run_ops(const gpu_op *__restrict__ ops, uint32_t count, uint32_t *doubt)
{
    if (kernel_run_thread(ops, count, blockIdx.x, threadIdx.x))
        *doubt = 1;
}

static const char *failure_of(cudaError_t status)
{
    return status == cudaSuccess ? NULL : cudaGetErrorString(status);
}

/* The runtime cannot put back "no device": asked to, it would take memory on GPU 0. The driver can. */
static decltype(&cuCtxGetCurrent) get_context;
static decltype(&cuCtxSetCurrent) set_context;

static void find_driver(void)
{
    if (void *driver = dlopen("libcuda.so.1", RTLD_LAZY)) {
        get_context = (decltype(get_context))dlsym(driver, "cuCtxGetCurrent");
        set_context = (decltype(set_context))dlsym(driver, "cuCtxSetCurrent");
    }
}

static void leave(void *previous)
{
    set_context((CUcontext)previous);
}

static const char *enter(unsigned index, void **previous)
{
    CUcontext context;
    if (get_context(&context) != CUDA_SUCCESS)
        return "the driver has shut down";
    *previous = context;
    const char *failure = failure_of(cudaSetDevice((int)index));
    if (failure)
        leave(context);
    return failure;
}

static const char *describe(unsigned index, gpu_facts *facts)
{
    cudaDeviceProp properties;
    cudaFuncAttributes attributes;
    size_t free_bytes, total_bytes;
    cudaError_t status;
    if ((status = cudaGetDeviceProperties(&properties, (int)index)) ||
        (status = cudaFuncGetAttributes(&attributes, (const void *)run_ops)) ||
        (status = cudaMemGetInfo(&free_bytes, &total_bytes)))
        return failure_of(status);
    snprintf(facts->name, sizeof facts->name, "%s", properties.name);
    facts->free_bytes = free_bytes;
    return NULL;
}

static const char *open_device(unsigned index, gpu_facts *facts)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_driver);
    if (!get_context || !set_context)
        return "no NVIDIA driver is installed";
    int count;
    void *previous;
    if (const char *failure = failure_of(cudaGetDeviceCount(&count)))
        return failure;
    if (index >= (unsigned)count)
        return "there is no GPU of that number";
    if (const char *failure = enter(index, &previous))
        return failure;
    const char *failure = describe(index, facts);
    leave(previous);
    return failure;
}

static bool owns(unsigned index, gpu_address address)
{
    cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, AT(void, address)) == cudaSuccess &&
           (attributes.type == cudaMemoryTypeManaged ||
            (attributes.type == cudaMemoryTypeDevice && attributes.device == (int)index));
}

static const char *wait_for_device(void)
{
    return failure_of(cudaDeviceSynchronize());
}

/* A call that fails may leave anything in its result, and the caller frees whatever is not zero. */
template <typename Made, typename Out> static const char *keep(cudaError_t status, const Made *made, Out *out)
{
    if (status == cudaSuccess)
        *out = (Out)*made;
    return failure_of(status);
}

static const char *allocate(size_t size, gpu_address *memory)
{
    void *made;
    return keep(cudaMalloc(&made, size), &made, memory);
}

static const char *pin(size_t size, void **memory)
{
    void *made;
    return keep(cudaHostAlloc(&made, size, cudaHostAllocDefault), &made, memory);
}

static const char *new_stream(gpu_stream **stream)
{
    cudaStream_t made;
    return keep(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), &made, stream);
}

static const char *new_event(gpu_event **event)
{
    cudaEvent_t made;
    return keep(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), &made, event);
}

static void deallocate(gpu_address memory)
{
    cudaFree(AT(void, memory));
}

static void unpin(void *memory)
{
    if (memory)
        cudaFreeHost(memory);
}

static void free_stream(gpu_stream *stream)
{
    if (stream)
        cudaStreamDestroy((cudaStream_t)stream);
}

static void free_event(gpu_event *event)
{
    if (event)
        cudaEventDestroy((cudaEvent_t)event);
}

static const char *upload(gpu_stream *stream, gpu_address to, const void *pinned, size_t size)
{
    return failure_of(
        cudaMemcpyAsync(AT(void, to), pinned, size, cudaMemcpyHostToDevice, (cudaStream_t)stream));
}

static const char *download(gpu_stream *stream, void *pinned, gpu_address from, size_t size)
{
    return failure_of(
        cudaMemcpyAsync(pinned, AT(void, from), size, cudaMemcpyDeviceToHost, (cudaStream_t)stream));
}

static const char *launch(gpu_stream *stream, const gpu_launch *given)
{
    gpu_launch copy = *given;
    void *arguments[] = { &copy.ops, &copy.op_count, &copy.doubt };
    return failure_of(cudaLaunchKernel((const void *)run_ops, dim3(copy.blocks), dim3(GPU_BLOCK_THREADS),
                                       arguments, 0, (cudaStream_t)stream));
}

static const char *record(gpu_stream *stream, gpu_event *event)
{
    return failure_of(cudaEventRecord((cudaEvent_t)event, (cudaStream_t)stream));
}

static const char *wait_for_event(gpu_event *event)
{
    return failure_of(cudaEventSynchronize((cudaEvent_t)event));
}

static const char *wait_for_stream(gpu_stream *stream)
{
    return failure_of(cudaStreamSynchronize((cudaStream_t)stream));
}

const struct gpu_runtime gpu_runtime = {
    .open = open_device,
    .enter = enter,
    .leave = leave,
    .owns = owns,
    .wait_for_device = wait_for_device,
    .allocate = allocate,
    .pin = pin,
    .new_stream = new_stream,
    .new_event = new_event,
    .deallocate = deallocate,
    .unpin = unpin,
    .free_stream = free_stream,
    .free_event = free_event,
    .upload = upload,
    .download = download,
    .launch = launch,
    .record = record,
    .wait_for_event = wait_for_event,
    .wait_for_stream = wait_for_stream,
};
