// Copies from global to shared memory that run behind the arithmetic, and the barriers that track them.
#pragma once

#include "ptx.cuh"

// Orders this thread's ordinary accesses to shared memory before later ones by the copy engine or by wgmma.
DEVICE void fence_for_async_units() {
#if BULK_COPY
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Lives in shared memory. It flips its phase each time that all arrivals, and all expected bytes, are in.
class Barrier {
public:
    // Follow with fence_for_async_units().
    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
    }
    DEVICE void wait(u32 phase) {
#if BULK_COPY
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
        asm volatile("{ .reg .pred done; again: mbarrier." POLL ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                     :
                     : "r"(address()), "r"(phase)
                     : "memory");
#undef POLL
    }

#if BULK_COPY
    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
    // READ_ONCE keeps a stream from pushing everything else out of L2.
    template <bool READ_ONCE>
    DEVICE void bulk_copy(void* destination, const void* source, u32 bytes) {
#define COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS ::"r"(shared_address(destination)), "l"(source), "r"(bytes), "r"(address()) : "memory"
        if (READ_ONCE)
            asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;" COPY
                         ".L2::cache_hint [%0], [%1], %2, [%3], policy; }" OPERANDS);
        else
            asm volatile(COPY " [%0], [%1], %2, [%3];" OPERANDS);
#undef COPY
#undef OPERANDS
    }
#endif

    // For barriers that only track warp_copy(). Called by a whole warp.
    template <int COUNT>
    static DEVICE void init_for_copies(Barrier (&barriers)[COUNT]) {
        if (lane_id() == 0) {
            UNROLL for (int i = 0; i < COUNT; i++) barriers[i].init(BULK_COPY ? 1 : 32);
            fence_for_async_units();
        }
        __syncwarp();
    }

    // One phase's copies, called by a whole warp: COUNT runs, each a multiple of 16 bytes.
    struct Run {
        void* destination;
        const void* source;
        u32 bytes;
    };
    template <bool READ_ONCE, int COUNT>
    DEVICE void warp_copy(const Run (&runs)[COUNT]) {
#if BULK_COPY
        if (lane_id() != 0) return;
        u32 total = 0;
        UNROLL for (const Run& run : runs) total += run.bytes;
        arrive_expecting(total);
        UNROLL for (const Run& run : runs) bulk_copy<READ_ONCE>(run.destination, run.source, run.bytes);
#else
        UNROLL for (const Run& run : runs) {
            for (u32 at = 16 * lane_id(); at < run.bytes; at += 512)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(run.destination) + at),
                             "l"(static_cast<const char*>(run.source) + at)
                             : "memory");
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
#endif
    }

private:
    DEVICE u32 address() const { return shared_address(&state_); }
    u64 state_;
};

// A position in a ring of STAGES buffers, with the phase that its barrier completes on this lap.
template <int STAGES>
struct RingCursor {
    int stage = 0;
    u32 phase = 0;
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }
};
