#include <poll.h>

#include <functional>
#include <utility>

#include "base/strings.h"
#include "remote/digest.h"
#include "remote/fast_path.h"
#include "remote/ucx/library.h"

namespace skiff::remote {
namespace {

using Clock = std::chrono::steady_clock;

// A reply that comes this soon is not worth a sleep.
constexpr std::chrono::microseconds spinning_time(50);
constexpr int session_check_ms = 50;

class UcxEnd final : public FastEnd {
public:
    UcxEnd(const Ucx& ucx, bool is_local) : ucx_(ucx), is_local_(is_local) {}
    ~UcxEnd() override { close(); }

    Status open() {
        SKIFF_TRY(open_context());
        const ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                                .thread_mode = UCS_THREAD_MODE_SERIALIZED};
        SKIFF_TRY(ucx_.check(ucx_.ucp_worker_create(context_, &parameters, &worker_), "starting"));
        SKIFF_TRY(ucx_.check(ucx_.ucp_worker_get_efd(worker_, &events_), "starting"));
        SKIFF_ASSIGN(const Digest random, random_challenge());
        own_tag_ = static_cast<ucp_tag_t>(Reader(random).number());
        ucp_address_t* address = nullptr;
        size_t size = 0;
        SKIFF_TRY(ucx_.check(ucx_.ucp_worker_get_address(worker_, &address, &size), "starting"));
        invitation_ =
            Writer().number(static_cast<int64_t>(own_tag_)).data({reinterpret_cast<std::byte*>(address), size});
        ucx_.ucp_worker_release_address(worker_, address);
        return {};
    }

    Bytes invitation() const override { return invitation_.bytes; }

    Status connect(std::span<const std::byte> invitation) override {
        Reader reader(invitation);
        other_tag_ = static_cast<ucp_tag_t>(reader.number());
        const std::span<const std::byte> address = reader.data();
        if (address.empty()) return fail("the other side's address for UCX is missing");
        const auto note_failure = [](void* end, ucp_ep_h /*endpoint*/, ucs_status_t status) {
            static_cast<UcxEnd*>(end)->failure_ = status;
        };
        // Shared memory has no handling of failures.
        const ucp_ep_params_t parameters = {
            .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER,
            .address = reinterpret_cast<const ucp_address_t*>(address.data()),
            .err_mode = is_local_ ? UCP_ERR_HANDLING_MODE_NONE : UCP_ERR_HANDLING_MODE_PEER,
            .err_handler = {note_failure, this}};
        return ucx_.check(ucx_.ucp_ep_create(worker_, &parameters, &endpoint_), "connecting");
    }

    Status send(std::span<const std::byte> message, Link& session, Patience patience) override {
        const ucp_request_param_t plain = {};
        return complete(ucx_.ucp_tag_send_nbx(endpoint_, message.data(), message.size(), other_tag_, &plain), session,
                        patience);
    }

    Result<Bytes> receive(Link& session, Patience patience) override {
        ucp_tag_message_h arrived = nullptr;
        ucp_tag_recv_info_t about = {};
        const auto has_arrived = [&] {
            arrived = ucx_.ucp_tag_probe_nb(worker_, own_tag_, ~ucp_tag_t{0}, /*remove=*/1, &about);
            return arrived != nullptr;
        };
        SKIFF_TRY(wait_until(has_arrived, session, patience));
        if (about.length > max_message_bytes)
            return fail("a message is longer than {}", format_bytes(max_message_bytes));
        Bytes message(about.length);
        const ucp_request_param_t plain = {};
        SKIFF_TRY(complete(ucx_.ucp_tag_msg_recv_nbx(worker_, message.data(), message.size(), arrived, &plain), session,
                           patience));
        return message;
    }

private:
    // UCX's own TCP would listen where no key guards it, and is no faster than gRPC's. Receivers fetch long messages,
    // so that a peer that comes back to life cannot write into freed memory.
    Status open_context() {
        ucp_config_t* config = nullptr;
        SKIFF_TRY(ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &config), "reading its settings"));
        const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owned(config, ucx_.ucp_config_release);
        for (const auto& [name, value] : {std::pair{"TLS", is_local_ ? "posix" : "ib"},
                                          {"NET_DEVICES", is_local_ ? "lo" : "all"},
                                          {"RNDV_SCHEME", "get_zcopy"},
                                          {"KEEPALIVE_INTERVAL", "2s"}})
            if (!environment(fmt::format("UCX_{}", name).c_str()))
                SKIFF_TRY(ucx_.check(ucx_.ucp_config_modify(config, name, value), "changing its settings"));
        const ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                         .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
        return ucx_.check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, &context_),
                          "looking for transports");
    }

    void close() {
        if (worker_) ucx_.ucp_worker_destroy(std::exchange(worker_, nullptr));
        if (context_) ucx_.ucp_cleanup(std::exchange(context_, nullptr));
    }

    Status wait_until(const std::function<bool()>& is_done, Link& session, Patience patience) {
        const Clock::time_point start = Clock::now();
        for (Clock::time_point active = start; !is_done();) {
            SKIFF_TRY(ucx_.check(failure_, "keeping the connection"));
            if (ucx_.ucp_worker_progress(worker_) > 0) active = Clock::now();
            if (Clock::now() - active < spinning_time || ucx_.ucp_worker_arm(worker_) == UCS_ERR_BUSY) continue;
            if (pollfd events = {events_, POLLIN}; poll(&events, 1, session_check_ms) > 0) continue;
            SKIFF_TRY(session.status());
            if (patience && Clock::now() - start > *patience) return fail("no answer came through UCX");
        }
        return {};
    }

    // A transfer that is given up must not outlive its memory, so all is closed then.
    Status complete(ucs_status_ptr_t request, Link& session, Patience patience) {
        if (!UCS_PTR_IS_PTR(request)) return ucx_.check(UCS_PTR_STATUS(request), "transferring");
        ucs_status_t status = UCS_INPROGRESS;
        const auto has_ended = [&] {
            status = ucx_.ucp_request_check_status(request);
            return status != UCS_INPROGRESS;
        };
        const Status waited = wait_until(has_ended, session, patience);
        ucx_.ucp_request_free(request);
        if (!waited) close();
        return waited ? ucx_.check(status, "transferring") : waited;
    }

    const Ucx& ucx_;
    bool is_local_;
    ucp_context_h context_ = nullptr;
    ucp_worker_h worker_ = nullptr;
    ucp_ep_h endpoint_ = nullptr;
    int events_ = -1;
    ucs_status_t failure_ = UCS_OK;
    ucp_tag_t own_tag_ = 0, other_tag_ = 0;
    Writer invitation_;
};

}  // namespace

Result<std::unique_ptr<FastEnd>> open_ucx(bool is_local) {
    SKIFF_TRY(ucx_library());
    auto end = std::make_unique<UcxEnd>(*ucx_library(), is_local);
    SKIFF_TRY(end->open());
    return end;
}

}  // namespace skiff::remote
