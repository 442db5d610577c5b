// Runs CUDA source on the CPU, for tests. Each CUDA thread is a coroutine that runs until its next
// barrier or shuffle. Threads take turns in alternating order, so a missing barrier reads stale data.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another
#define __expf expf

using std::min;
struct alignas(8) float2 { float x, y; };
struct alignas(8) int2 { int x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float __fdividef(float a, float b) { return a / b; }

// Only the task queue uses this. Blocks run one after another, so the first would draw every task:
// instead each block but the last to run (block 0) finds the queue empty after one draw.
static unsigned draws;
inline int atomicAdd(int* address, int value) {
    return blockIdx.x && draws++ ? INT_MAX : std::exchange(*address, *address + value);
}

namespace shim {
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
constexpr size_t STACK = 1 << 16;
// A switch by ucontext makes a system call, so ucontext only gives each thread its stack.
static jmp_buf scheduler, contexts[1024];
static State states[1024];
static double offered[1024], exchanged[1024];
static std::function<void()> body;

__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

inline void wait(State state) {
    states[threadIdx.x] = state;
    jump(contexts[threadIdx.x], scheduler);
}

// Leaves the current thread waiting at the start of the kernel.
__attribute__((noinline)) void start(char* stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK};
    makecontext(&context, [] { wait(READY), body(), wait(DONE); }, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

inline bool all(unsigned first, unsigned count, State state) {
    return std::all_of(states + first, states + first + count, [=](State s) { return s == state; });
}

// False if threads part ways at a barrier or a shuffle, which would hang a GPU.
inline bool run_block(char* stacks) {
    const unsigned threads = blockDim.x;
    draws = 0;
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) start(stacks + threadIdx.x * STACK);
    for (unsigned phase = blockIdx.x;; ++phase) {
        // A warp goes all the way to the next barrier before another one starts.
        for (unsigned w = 0; w < threads; w += 32) {
            const unsigned first = phase % 3 ? w : threads - 32 - w;
            do {
                std::copy_n(offered + first, 32, exchanged + first);
                for (unsigned lane = 0; lane < 32; ++lane) {
                    threadIdx.x = first + (phase % 3 ? lane : 31 - lane);
                    if (states[threadIdx.x] != DONE) jump(scheduler, contexts[threadIdx.x]);
                }
            } while (all(first, 32, AT_SHUFFLE));
        }
        if (!all(0, threads, AT_BARRIER)) return all(0, threads, DONE);
    }
}

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
}

// Arguments arrive as they do at cuLaunchKernel: an array of pointers to their values.
template <class... Parameters>
bool launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void** arguments) {
    body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>{}); };
    blockDim.x = threads;
    std::unique_ptr<char[]> stacks(new char[threads * STACK]);
    for (blockIdx.x = blocks; blockIdx.x--;)
        if (!run_block(stacks.get())) return false;
    return true;
}
}  // namespace shim

inline void __syncthreads() { shim::wait(shim::AT_BARRIER); }

inline double __shfl_down_sync(unsigned, double value, unsigned distance) {
    shim::offered[threadIdx.x] = value;
    shim::wait(shim::AT_SHUFFLE);
    return threadIdx.x % 32 + distance < 32 ? shim::exchanged[threadIdx.x + distance] : value;
}

#define EXPORT(kernel) \
    extern "C" bool launch_##kernel(unsigned blocks, unsigned threads, void** arguments) { \
        return shim::launch(kernel, blocks, threads, arguments); \
    }
