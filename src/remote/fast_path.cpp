#include "remote/fast_path.h"

#include "base/log.h"
#include "base/strings.h"

namespace skiff::remote {
namespace {

constexpr std::chrono::milliseconds trial_patience(2000);

class FastLink final : public Link {
public:
    FastLink(std::unique_ptr<Link> session, std::unique_ptr<FastEnd> end)
        : session_(std::move(session)), end_(std::move(end)) {}

    Status send(std::span<const std::byte> message, Patience patience) override {
        SKIFF_TRY(status_);
        return status_ = end_->send(message, *session_, patience);
    }
    Result<Bytes> receive(Patience patience) override {
        SKIFF_TRY(status_);
        Result<Bytes> message = end_->receive(*session_, patience);
        if (!message) status_ = message.error();
        return message;
    }
    Status status() override { return status_ ? session_->status() : status_; }
    std::string peer() const override { return session_->peer(); }

private:
    std::unique_ptr<Link> session_;
    std::unique_ptr<FastEnd> end_;
    Status status_;
};

Result<std::unique_ptr<FastEnd>> open_end(const Link& link, bool is_encrypted) {
    if (is_encrypted) return fail("UCX has no TLS");
    if (to_lower_ascii(environment("SKIFF_UCX").value_or("")) == "off") return fail("SKIFF_UCX is off");
    const std::string peer = link.peer();
    return open_ucx(peer.starts_with("ipv4:127.") || peer.starts_with("ipv6:[::1]") ||
                    peer.starts_with("ipv6:%5B::1%5D"));
}

Status try_out(FastEnd& end, std::span<const std::byte> invitation, Link& link) {
    if (invitation.empty()) return fail("the other side does not offer UCX");
    SKIFF_TRY(end.connect(invitation));
    SKIFF_TRY(end.send(write_greeting().bytes, link, trial_patience));
    SKIFF_TRY(end.receive(link, trial_patience));
    return {};
}

Result<Bytes> trade(Link& link, const Bytes& message) {
    SKIFF_TRY(link.send(message));
    return link.receive();
}

}  // namespace

Result<std::unique_ptr<Link>> take_fast_path(std::unique_ptr<Link> link, bool is_encrypted) {
    Result<std::unique_ptr<FastEnd>> end = open_end(*link, is_encrypted);
    SKIFF_ASSIGN(const Bytes invitation, trade(*link, end ? (*end)->invitation() : Bytes()));
    Status works = end ? try_out(**end, invitation, *link) : end.error();
    SKIFF_ASSIGN(const Bytes verdict, trade(*link, Writer().number(works.ok()).bytes));
    if (works && Reader(verdict).number() != 1) works = fail("UCX does not work for the other side");
    if (!works) {
        log_message(LogLevel::info, "tensors go to {} through gRPC: {}", link->peer(), works.error().message);
        return link;
    }
    log_message(LogLevel::info, "tensors go to {} through UCX", link->peer());
    return std::make_unique<FastLink>(std::move(link), *std::move(end));
}

}  // namespace skiff::remote
