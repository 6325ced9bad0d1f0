// AMD's built-ins on the CPU. Clang puts this ahead of a printed kernel, with LANES and
// PARAMETERS defined. Each invocation is a coroutine, which gives way where it must wait for others.
#pragma once

#include <stdlib.h>
#include <ucontext.h>

namespace wave {

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

constexpr unsigned most_invocations = 1024, stack_bytes = 256 << 10;

struct Meeting {
    unsigned arrived, round;
};

static ucontext_t scheduler, contexts[most_invocations];
static bool ended[most_invocations];
static unsigned invocation, size, group[3], groups[3];
static Meeting whole_group, waves[most_invocations / LANES];
static void* kernel;
static void* arguments[24];
static_assert(PARAMETERS <= 24);

static void meet(Meeting& meeting, unsigned count) {
    const unsigned round = meeting.round;
    if (++meeting.arrived == count) meeting = {0, round + 1};
    while (meeting.round == round) swapcontext(&contexts[invocation], &scheduler);
}

// What each lane of the wave gave. It lasts until the lane's next call but one.
template <class T>
static const T* gather(T own) {
    static T given[2][most_invocations];
    Meeting& meeting = waves[invocation / LANES];
    T* all = given[meeting.round % 2] + invocation / LANES * LANES;
    all[invocation % LANES] = own;
    meet(meeting, LANES);
    return all;
}

static int dot(unsigned a, unsigned b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

// Lane 16g + i has `N` of the 16 terms of the left factor's row i and of the right one's column i. Its register r has
// the sum of column i and row g * group_rows + r * register_rows.
template <int N, int Sums>
static Vector<float, Sums> multiply_add(Vector<_Float16, N> a, Vector<_Float16, N> b, Vector<float, Sums> c,
                                        int group_rows, int register_rows) {
    struct Terms {
        float left[N], right[N];
    } own;
    for (int k = 0; k < N; k++) own.left[k] = a[k], own.right[k] = b[k];
    const Terms* all = gather(own);
    const int column = invocation % 16, g = invocation % LANES / 16, copy = N == 16 ? 16 * g : 0;
    for (int r = 0; r < Sums; r++)
        for (int k = 0; k < 16; k++)
            c[r] += all[copy + k / N * 16 + g * group_rows + r * register_rows].left[k % N] *
                    all[copy + k / N * 16 + column].right[k % N];
    return c;
}

static void run_invocation() {
    // A C function ignores arguments past its own.
    void** a = arguments;
    ((void (*)(...))kernel)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13],
                            a[14], a[15], a[16], a[17], a[18], a[19], a[20], a[21], a[22], a[23]);
    ended[invocation] = true;
}

static void run_workgroup(char* stacks) {
    for (unsigned i = 0; i < size; i++) {
        getcontext(&contexts[i]);
        contexts[i].uc_stack = {stacks + i * stack_bytes, 0, stack_bytes};
        contexts[i].uc_link = &scheduler;
        makecontext(&contexts[i], run_invocation, 0);
        ended[i] = false;
    }
    for (unsigned left = size; left > 0;) {
        for (invocation = 0; invocation < size; invocation++) {
            if (ended[invocation]) continue;
            swapcontext(&scheduler, &contexts[invocation]);
            left -= ended[invocation];
        }
    }
}

extern "C" void run_grid(void* function, void** parameters, const unsigned* grid, unsigned workgroup_size) {
    kernel = function;
    size = workgroup_size;
    for (int i = 0; i < PARAMETERS; i++) arguments[i] = *(void**)parameters[i];
    for (int axis = 0; axis < 3; axis++) groups[axis] = grid[axis];
    char* stacks = (char*)malloc(size * stack_bytes);
    for (group[2] = 0; group[2] < groups[2]; group[2]++)
        for (group[1] = 0; group[1] < groups[1]; group[1]++)
            for (group[0] = 0; group[0] < groups[0]; group[0]++) run_workgroup(stacks);
    free(stacks);
}

extern "C" const int parameter_count = PARAMETERS;

}  // namespace wave

#define amdgpu_flat_work_group_size(least, most) used
#define __builtin_amdgcn_workitem_id_x() wave::invocation
#define __builtin_amdgcn_workgroup_id_x() wave::group[0]
#define __builtin_amdgcn_workgroup_id_y() wave::group[1]
#define __builtin_amdgcn_workgroup_id_z() wave::group[2]
#define __builtin_amdgcn_grid_size_x() (wave::groups[0] * wave::size)
#define __builtin_amdgcn_grid_size_y() wave::groups[1]
#define __builtin_amdgcn_grid_size_z() wave::groups[2]
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() wave::meet(wave::whole_group, wave::size)
#define __builtin_amdgcn_ds_bpermute(byte, value) wave::gather<int>(value)[(byte) / 4 % LANES]
#define __builtin_amdgcn_sdot4(a, b, sum, clamp) wave::dot(a, b, sum)
#define __builtin_amdgcn_sudot4(a_is_signed, a, b_is_signed, b, sum, clamp) wave::dot(a, b, sum)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) wave::multiply_add<4, 4>(a, b, c, 4, 1)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) wave::multiply_add<16, 8>(a, b, c, 1, 2)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) wave::multiply_add<8, 8>(a, b, c, 8, 1)
