// Lanczos rounds on M = S W S, for many channels on one graph.
//
// A thread block takes one channel through a whole round, then draws the next from a queue. So a
// round needs only block-wide barriers and no host, and each channel stops by itself. No weight is
// stored: every pass recomputes it from the two features, which sit beside y in one float2 a node.
// All sums run in a fixed order, so the same input gives the same bits.
//
// The host defines SIMILARITY from the affinity. Blocks have a multiple of 32 threads.

#ifndef SIMILARITY
#define SIMILARITY(d) (-(d))
#endif

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_STEPS = 64;
constexpr int NODES_PER_THREAD = 4;  // in a circulant they share each diagonal's description
constexpr int QUERIES_PER_THREAD = 8;

// Quasi-cyclic if side > 0: block row a owns diagonals bounds[a] to bounds[a + 1], and `entries`
// holds (first node of the block column, shift) for each. Otherwise CSR row bounds and columns.
struct Graph {
    const long long* bounds;
    const int* entries;
    int side, size;
};

// beta J = clamp((similarity - mean) * gain, +-limit), or given[entry] * gain.
struct Coupling {
    float mean, gain, limit;
    const float* given;

    DEVICE float strength(float difference) const {
        const float d = fabsf(difference);
        return fminf(fmaxf((SIMILARITY(d) - mean) * gain, -limit), limit);
    }
};

// For a = beta J: weight = sinh(2a) / 2 and square = sinh(a)^2.
struct Bond {
    float a, weight, square;
};

constexpr float SERIES_RANGE = 0.25f;  // of |a|, in which the series is exact in float32

DEVICE Bond weak_bond(float a) {
    const float s = a * a;
    return {a, a + a * s * (2.0f / 3 + s * (2.0f / 15 + s * (4.0f / 315))),
            s + s * s * (1.0f / 3 + s * (2.0f / 45 + s * (1.0f / 315)))};
}

DEVICE Bond any_bond(float a) {
    if (fabsf(a) <= SERIES_RANGE) return weak_bond(a);
    const float up = __expf(a), down = __expf(-a), sine = 0.5f * (up - down);
    return {a, sine * 0.5f * (up + down), sine * sine};
}

// A warp takes 128 consecutive nodes, so each diagonal is a coalesced read of a shifted slice. A
// block's warps cover adjacent nodes and shifts are sorted, so the slices overlap in L1.
template <class Edge, class Finish>
DEVICE void sweep_circulant(const Graph& graph, const Coupling& coupling, const float2* nodes,
                            Edge edge, Finish finish) {
    constexpr int TILE = WARP * NODES_PER_THREAD;
    const unsigned side = graph.side;
    const int tiles_per_block = (graph.side + TILE - 1) / TILE;
    const int tiles = tiles_per_block * (graph.size / graph.side);
    const int2* diagonals = reinterpret_cast<const int2*>(graph.entries);
    for (int tile = threadIdx.x / WARP; tile < tiles; tile += blockDim.x / WARP) {
        const int block = tile / tiles_per_block;
        const unsigned first = (tile % tiles_per_block) * TILE + threadIdx.x % WARP;
        unsigned local[NODES_PER_THREAD];
        float2 self[NODES_PER_THREAD], sum[NODES_PER_THREAD];
#pragma unroll
        for (int q = 0; q < NODES_PER_THREAD; ++q) {
            local[q] = min(first + WARP * q, side - 1);  // spare lanes repeat the last node
            self[q] = nodes[block * side + local[q]];
            sum[q] = make_float2(0, 0);
        }
        const int last = graph.bounds[block + 1];
#pragma unroll 1
        for (int k = graph.bounds[block]; k < last; ++k) {
            const int2 diagonal = diagonals[k];
            float a[NODES_PER_THREAD], y[NODES_PER_THREAD], largest = 0;
#pragma unroll
            for (int q = 0; q < NODES_PER_THREAD; ++q) {
                const unsigned ahead = local[q] + diagonal.y;
                const float2 other = nodes[diagonal.x + min(ahead, ahead - side)];  // mod side
                a[q] = coupling.strength(self[q].x - other.x);
                y[q] = other.y;
                largest = fmaxf(largest, fabsf(a[q]));
            }
            if (largest <= SERIES_RANGE) {
#pragma unroll
                for (int q = 0; q < NODES_PER_THREAD; ++q)
                    edge(sum[q], weak_bond(a[q]), self[q].y, y[q]);
            } else {
#pragma unroll
                for (int q = 0; q < NODES_PER_THREAD; ++q)
                    edge(sum[q], any_bond(a[q]), self[q].y, y[q]);
            }
        }
#pragma unroll
        for (int q = 0; q < NODES_PER_THREAD; ++q)
            if (first + WARP * q < side) finish(block * side + first + WARP * q, sum[q]);
    }
}

template <class Edge, class Finish>
DEVICE void sweep_csr(const Graph& graph, const Coupling& coupling, const float2* nodes, Edge edge,
                      Finish finish) {
    for (int node = threadIdx.x; node < graph.size; node += blockDim.x) {
        const float2 self = nodes[node];
        float2 sum = make_float2(0, 0);
        const long long last = graph.bounds[node + 1];
#pragma unroll 2
        for (long long k = graph.bounds[node]; k < last; ++k) {
            const float2 other = nodes[graph.entries[k]];
            const float a = coupling.given ? coupling.given[k] * coupling.gain
                                           : coupling.strength(self.x - other.x);
            edge(sum, any_bond(a), self.y, other.y);
        }
        finish(node, sum);
    }
}

// Calls edge(sum, bond, y_i, y_j) for each neighbour j of each node i, then finish(i, sum).
template <class Edge, class Finish>
DEVICE void sweep(const Graph& graph, const Coupling& coupling, const float2* nodes, Edge edge,
                  Finish finish) {
    if (graph.side) sweep_circulant(graph, coupling, nodes, edge, finish);
    else sweep_csr(graph, coupling, nodes, edge, finish);
}

// Every thread gets the total. It is also a barrier for all memory.
DEVICE double block_sum(double value) {
    __shared__ double of_warp[MAX_THREADS / WARP];
    for (int distance = WARP / 2; distance; distance /= 2)
        value += __shfl_down_sync(0xffffffffu, value, distance);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    double total = 0;
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) total += of_warp[warp];
    __syncthreads();
    return total;
}

// The block's next task. It is also a barrier, after which the last task's memory is free.
DEVICE int next_task(int* queue) {
    __shared__ int task;
    __syncthreads();
    if (threadIdx.x == 0) task = atomicAdd(queue, 1);
    __syncthreads();
    return task;
}

// Fills `nodes` with a row's (x, y). `given_count` is 0 if `values` are features, or else the number
// of couplings in each of its rows. `iterate` may be null.
DEVICE Coupling take_channel(int size, const float* values, long long given_count,
                             const float* iterate, long long row, const float* constants,
                             float2* nodes) {
    for (int node = threadIdx.x; node < size; node += blockDim.x)
        nodes[node] = make_float2(given_count ? 0 : values[row * size + node],
                                  iterate ? iterate[row * size + node] : 0);
    __syncthreads();
    return {constants[0], constants[1], constants[2],
            given_count ? values + row * given_count : nullptr};
}

// The Lanczos matrix T and its top eigenpair; coupling[k] joins rows k - 1 and k. One thread
// works on it, by the methods of ksse/solver/cpu/tridiagonal.py.
struct Tridiagonal {
    double diagonal[MAX_STEPS], coupling[MAX_STEPS + 1], mixture[MAX_STEPS], inverses[MAX_STEPS];
    double start_norm, theta, residual, growth, earlier_growth;
    bool finished;

    DEVICE double norm(int k) const { return k ? coupling[k] : start_norm; }  // of basis[k]

    DEVICE void raise_theta(int size) {
        constexpr double RESOLUTION = 1e-9;
        const double last = diagonal[size - 1], half_gap = (theta - last) / 2;
        double shift = last;
        if (size > 1)
            shift += half_gap + sqrt(half_gap * half_gap + coupling[size - 1] * coupling[size - 1]);
        for (int iteration = 0; size > 1 && iteration < 50; ++iteration) {
            double inverse = 0, rate = 0, bend = 0, first = 0, second = 0;
            int k = 0;
            for (; k < size; ++k) {
                const double ratio = coupling[k] * coupling[k] * inverse;
                const double pivot = shift - diagonal[k] - ratio;
                if (!(pivot > 0)) break;
                inverse = 1 / pivot;
                bend = ratio * (bend - 2 * rate * rate) * inverse;
                rate = (1 + ratio * rate) * inverse;
                first += rate;
                second += rate * rate - bend;
            }
            if (k < size) break;
            const double spread = fmax((size - 1) * (size * second - first * first), 0.0);
            const double step = size / (first + sqrt(spread));
            shift -= step;
            if (step < RESOLUTION) break;
        }
        theta = shift + RESOLUTION;
    }

    DEVICE void find_mixture(int size) {
        double inverse = 0, square = 0;
#pragma unroll 1
        for (int k = 0; k < size; ++k) {
            inverses[k] = inverse = 1 / (theta - diagonal[k] - coupling[k] * coupling[k] * inverse);
            mixture[k] = 1;
        }
#pragma unroll 1
        for (int iteration = 0; iteration < 3; ++iteration) {
#pragma unroll 1
            for (int k = 1; k < size; ++k)
                mixture[k] += coupling[k] * inverses[k - 1] * mixture[k - 1];
            double below = 0;
            square = 0;
#pragma unroll 1
            for (int k = size - 1; k >= 0; --k) {
                mixture[k] = (mixture[k] + below) * inverses[k];
                below = coupling[k] * mixture[k];
                square += mixture[k] * mixture[k];
            }
        }
        const double unit = 1 / sqrt(square);
#pragma unroll 1
        for (int k = 0; k < size; ++k) mixture[k] *= unit;
    }

    DEVICE int eigenvalues_above(int size, double shift) const {
        double pivot = 1;
        int count = 0;
#pragma unroll 1
        for (int k = 0; k < size; ++k) {
            pivot = shift - diagonal[k] - coupling[k] * coupling[k] / pivot;
            count += pivot <= 0;
        }
        return count;
    }

    // Adds a row, and judges the round against rule = (residual, share, level, growth).
    DEVICE void extend(int step, double own, double next, const double* rule) {
        diagonal[step] = own;
        coupling[step + 1] = next;
        raise_theta(step + 1);
        find_mixture(step + 1);
        residual = next * mixture[step];
        const double grown = (rule[2] - own) * growth - coupling[step] * earlier_growth;
        earlier_growth = growth;
        growth = theta < rule[2] ? grown / next : 0;
        finished = !(residual > fmax(rule[0], rule[1] * fabs(1 - theta))) || growth > rule[3];
    }
};

// The inductive formula for `count` queries. A thread takes one channel of QUERIES_PER_THREAD
// consecutive queries, which share each load of a neighbour. `neighbours` and `known` hold x and y
// of the `degree` nodes that every query joins, and `constants` a row each of mean, gain and limit.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
extend(const float* queries, long long count, int channels, const float* neighbours,
       const float* known, int degree, const float* constants, float per_width, float* out) {
    const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    const long long channel = index % channels, first = index / channels * QUERIES_PER_THREAD;
    if (first >= count) return;
    const Coupling coupling{constants[channel], constants[channels + channel],
                            constants[2LL * channels + channel], nullptr};
    float x[QUERIES_PER_THREAD], pull[QUERIES_PER_THREAD], stiffness[QUERIES_PER_THREAD];
#pragma unroll
    for (int q = 0; q < QUERIES_PER_THREAD; ++q) {
        x[q] = queries[min(first + q, count - 1) * channels + channel];  // spares repeat the last
        pull[q] = 0, stiffness[q] = 1;
    }
#pragma unroll 1
    for (long long j = channel; j < (long long)degree * channels; j += channels) {
        const float far_x = neighbours[j], far_y = known[j];
#pragma unroll
        for (int q = 0; q < QUERIES_PER_THREAD; ++q) {
            const Bond bond = any_bond(coupling.strength((x[q] - far_x) * per_width));
            pull[q] += bond.weight * far_y;
            stiffness[q] += bond.square;
        }
    }
#pragma unroll
    for (int q = 0; q < QUERIES_PER_THREAD; ++q)
        if (first + q < count) out[(first + q) * channels + channel] = pull[q] / stiffness[q];
}

// The other kernels start with the graph, a zeroed queue of `count` tasks, `slot_size` floats of
// scratch for each block (an even number), and (mean, gain, limit) for each task.

// out[task] = the sums of u = (similarity - mean) * gain and u^2, over both directions of the edges.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
edge_sums(const long long* bounds, const int* entries, int side, int size, int* queue, int count,
          float* scratch, long long slot_size, const float* constants, const float* values,
          double* out) {
    const Graph graph{bounds, entries, side, size};
    float2* nodes = reinterpret_cast<float2*>(scratch + blockIdx.x * slot_size);
    for (int task; (task = next_task(queue)) < count;) {
        const Coupling coupling =
            take_channel(size, values, 0, nullptr, task, constants + 3LL * task, nodes);
        double first = 0, second = 0;
        sweep(
            graph, coupling, nodes,
            [](float2& sum, Bond bond, float, float) { sum.x += bond.a, sum.y += bond.a * bond.a; },
            [&](int, float2 sum) { first += sum.x, second += sum.y; });
        first = block_sum(first);
        second = block_sum(second);
        if (threadIdx.x == 0) out[2LL * task] = first, out[2LL * task + 1] = second;
    }
}

// out[task] = d theta / d ln beta at iterate[rows[task]].
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
slopes(const long long* bounds, const int* entries, int side, int size, int* queue, int count,
       float* scratch, long long slot_size, const float* constants, const float* values,
       long long given_count, const long long* rows, const float* iterate, const double* thetas,
       double* out) {
    const Graph graph{bounds, entries, side, size};
    float2* nodes = reinterpret_cast<float2*>(scratch + blockIdx.x * slot_size);
    for (int task; (task = next_task(queue)) < count;) {
        const Coupling coupling = take_channel(size, values, given_count, iterate, rows[task],
                                               constants + 3LL * task, nodes);
        const float theta = thetas[task];
        double slope = 0;
        sweep(
            graph, coupling, nodes,
            [=](float2& sum, Bond bond, float near, float far) {
                const float coupled = (1 + 2 * bond.square) * near * far;
                sum.x += bond.a * (coupled - theta * bond.weight * (near * near + far * far));
            },
            [&](int, float2 sum) { slope += sum.x; });
        slope = block_sum(slope);
        if (threadIdx.x == 0) out[task] = slope;
    }
}

// Improves iterate[rows[task]] and writes S to scales[rows[task]], as `Operator.lanczos` describes.
// A slot holds the nodes, then max_steps + 1 basis vectors, not normalised. out[task] is a `Round`.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
lanczos(const long long* bounds, const int* entries, int side, int size, int* queue, int count,
        float* scratch, long long slot_size, const float* constants, const float* values,
        long long given_count, const long long* rows, float* iterate, float* scales,
        const double* rules, int max_steps, double safe_gap, double* out) {
    __shared__ Tridiagonal t;
    const Graph graph{bounds, entries, side, size};
    float2* nodes = reinterpret_cast<float2*>(scratch + blockIdx.x * slot_size);
    float* basis = reinterpret_cast<float*>(nodes + size);
    for (int task; (task = next_task(queue)) < count;) {
        const Coupling coupling = take_channel(size, values, given_count, iterate, rows[task],
                                               constants + 3LL * task, nodes);
        float* scale = scales + rows[task] * size;

        // The start is y, not v, so the first product needs no S and can share its pass.
        double square = 0;
        sweep(
            graph, coupling, nodes,
            [](float2& sum, Bond bond, float, float far) {
                sum.x += bond.weight * far, sum.y += bond.square;
            },
            [&](int node, float2 sum) {
                const float root = sqrtf(1 + sum.y), v = root * nodes[node].y;
                scale[node] = 1 / root;
                basis[node] = v;
                basis[size + node] = sum.x;
                square += (double)v * v;
            });
        square = block_sum(square);
        if (threadIdx.x == 0) {
            t.start_norm = sqrt(square);
            t.coupling[0] = t.theta = t.earlier_growth = 0;
            t.growth = 1;
        }
        __syncthreads();

        int steps = 0;
        for (;;) {
            // Here basis[steps + 1] holds W y, for y = S basis[steps].
            const float* current = basis + (long long)steps * size;
            const float* before = steps ? current - size : current;
            float* after = basis + (steps + 1LL) * size;
            double dot = 0;
            for (int node = threadIdx.x; node < size; node += blockDim.x)
                dot += (double)nodes[node].y * after[node];
            const double norm = t.norm(steps), diagonal = block_sum(dot) / (norm * norm);
            const float gain = 1 / norm, own = diagonal / norm;
            const float previous = steps ? norm / t.norm(steps - 1) : 0;
            square = 0;
            for (int node = threadIdx.x; node < size; node += blockDim.x) {
                const float v = gain * scale[node] * after[node] - own * current[node] -
                                previous * before[node];
                after[node] = v;
                nodes[node].y = scale[node] * v;
                square += (double)v * v;
            }
            square = block_sum(square);
            if (threadIdx.x == 0) t.extend(steps, diagonal, sqrt(square), rules + 4LL * task);
            __syncthreads();
            if (++steps == max_steps || t.finished) break;

            float* product = after + size;
            sweep(
                graph, coupling, nodes,
                [](float2& sum, Bond bond, float, float far) { sum.x += bond.weight * far; },
                [=](int node, float2 sum) { product[node] = sum.x; });
            __syncthreads();
        }

        __shared__ float shares[MAX_STEPS];
        for (int k = threadIdx.x; k < steps; k += blockDim.x) shares[k] = t.mixture[k] / t.norm(k);
        __syncthreads();
        square = 0;
        for (int node = threadIdx.x; node < size; node += blockDim.x) {
            float v = 0;
            for (int k = 0; k < steps; ++k) v += shares[k] * basis[(long long)k * size + node];
            basis[node] = v;
            square += (double)v * v;
        }
        const double norm = sqrt(block_sum(square));
        const float unit = 1 / norm;
        double weight = 0, quartic = 0;
        for (int node = threadIdx.x; node < size; node += blockDim.x) {
            const float v = unit * basis[node], y = scale[node] * v;
            iterate[rows[task] * size + node] = y;
            weight += y * y;
            quartic += v * v * v * v;
        }
        weight = block_sum(weight);
        quartic = block_sum(quartic);
        if (threadIdx.x == 0) {
            double* round = out + 6LL * task;
            round[0] = t.theta;
            round[1] = t.residual / norm;
            round[2] = t.eigenvalues_above(steps, t.theta - safe_gap) > 1;
            round[3] = t.growth;
            round[4] = weight;
            round[5] = quartic;
        }
    }
}
