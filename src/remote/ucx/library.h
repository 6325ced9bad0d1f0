// UCX's interface, opened at run time so that Skiff starts without it.
#pragma once

#include <ucp/api/ucp.h>

#include "base/result.h"

// clang-format off
#define SKIFF_UCX_FUNCTIONS(F) \
    F(ucs_status_string) F(ucp_config_read) F(ucp_config_modify) F(ucp_config_release) \
    F(ucp_init_version) F(ucp_cleanup) F(ucp_worker_create) F(ucp_worker_destroy) \
    F(ucp_worker_get_address) F(ucp_worker_release_address) \
    F(ucp_worker_progress) F(ucp_worker_get_efd) F(ucp_worker_arm) F(ucp_ep_create) \
    F(ucp_tag_send_nbx) F(ucp_tag_probe_nb) F(ucp_tag_msg_recv_nbx) F(ucp_request_check_status) F(ucp_request_free)
// clang-format on

namespace skiff::remote {

struct Ucx {
#define SKIFF_UCX_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
    SKIFF_UCX_FUNCTIONS(SKIFF_UCX_MEMBER)
#undef SKIFF_UCX_MEMBER

    Status check(ucs_status_t status, std::string_view doing) const {
        return status == UCS_OK ? Status() : fail("UCX failed while {}: {}", doing, ucs_status_string(status));
    }
};

// Opened at the first call.
const Result<Ucx>& ucx_library();

}  // namespace skiff::remote
