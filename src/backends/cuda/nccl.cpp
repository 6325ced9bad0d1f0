#include "backends/cuda/nccl.h"

#include "backends/cuda/memory.h"
#include "backends/cuda/stream.h"
#include "base/shared_library.h"
#include "base/strings.h"

namespace skiff::cuda {
namespace {

// The part of its interface that Skiff calls. A result of 0 is success.
struct Nccl {
    int (*open_all)(Handle* communicators, int count, const int* gpus);
    int (*close)(Handle communicator);
    int (*begin_group)();
    int (*end_group)();
    int (*all_reduce)(Address from, Address to, size_t count, int type, int operation, Handle communicator,
                      Handle stream);
    const char* (*error_string)(int result);

    Status check(int result, std::string_view doing) const {
        if (result == 0) return {};
        return fail("NCCL failed while {}: {}; SKIFF_NCCL=off sums through the host", doing, error_string(result));
    }
} nccl;

Status open_nccl() {
    if (to_lower_ascii(environment("SKIFF_NCCL").value_or("")) == "off") return fail("SKIFF_NCCL is off");
    const auto library = SharedLibrary::open({"libnccl.so.2"});
    if (!library) return library.error().within("no NCCL");
    SKIFF_TRY(library->bind(nccl.open_all, "ncclCommInitAll"));
    SKIFF_TRY(library->bind(nccl.close, "ncclCommDestroy"));
    SKIFF_TRY(library->bind(nccl.begin_group, "ncclGroupStart"));
    SKIFF_TRY(library->bind(nccl.end_group, "ncclGroupEnd"));
    SKIFF_TRY(library->bind(nccl.all_reduce, "ncclAllReduce"));
    return library->bind(nccl.error_string, "ncclGetErrorString");
}

class NcclCollective : public Collective {
public:
    explicit NcclCollective(std::vector<Handle> communicators) : communicators_(std::move(communicators)) {}
    ~NcclCollective() override {
        for (Handle communicator : communicators_) nccl.close(communicator);
    }

    // One thread serves all GPUs, so their calls must start together.
    Status all_reduce(std::span<Stream* const> streams, std::span<const BufferRef> places, int64_t floats) override {
        constexpr int float32 = 7, sum = 0;
        SKIFF_TRY(nccl.check(nccl.begin_group(), "summing"));
        int result = 0;
        for (size_t i = 0; i < communicators_.size() && result == 0; i++) {
            const Address place = address_of(places[i]);
            result = nccl.all_reduce(place, place, floats, float32, sum, communicators_[i], handle_of(*streams[i]));
        }
        const int ended = nccl.end_group();
        return nccl.check(result != 0 ? result : ended, "summing");
    }

private:
    std::vector<Handle> communicators_;
};

}  // namespace

Status load_nccl() {
    static const Status status = open_nccl();
    return status;
}

Result<std::unique_ptr<Collective>> join_with_nccl(std::span<const int> gpus) {
    std::vector<Handle> communicators(gpus.size());
    SKIFF_TRY(nccl.check(nccl.open_all(communicators.data(), static_cast<int>(gpus.size()), gpus.data()),
                         "joining the GPUs"));
    return std::make_unique<NcclCollective>(std::move(communicators));
}

}  // namespace skiff::cuda
