#include "ggml_rpc/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "base/strings.h"

namespace skiff::ggml_rpc {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// ggml's clients have only IPv4.
Result<Addresses> resolve(const std::string& host, int port) {
    const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found))
        return fail("{} has no IPv4 address, which ggml's clients need: {}", printable(host), gai_strerror(code));
    return Addresses(found, freeaddrinfo);
}

std::string spelled(const sockaddr_in& address) {
    const uint32_t host = ntohl(address.sin_addr.s_addr);
    return fmt::format("{}.{}.{}.{}:{}", host >> 24, host >> 16 & 255, host >> 8 & 255, host & 255,
                       ntohs(address.sin_port));
}

void set_option(int descriptor, int level, int name, int value) {
    setsockopt(descriptor, level, name, &value, sizeof value);
}

}  // namespace

Socket::~Socket() { close(descriptor_); }

Result<bool> Socket::is_loopback(const std::string& host) {
    SKIFF_ASSIGN(const Addresses addresses, resolve(host, 0));
    for (const addrinfo* entry = addresses.get(); entry; entry = entry->ai_next) {
        const uint32_t address = ntohl(reinterpret_cast<const sockaddr_in*>(entry->ai_addr)->sin_addr.s_addr);
        if (address >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET) return false;
    }
    return true;
}

Result<std::unique_ptr<Socket>> Socket::listen(const std::string& host, int port) {
    SKIFF_ASSIGN(const Addresses addresses, resolve(host, port));
    const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (descriptor < 0) return fail("cannot open a socket: {}", std::strerror(errno));
    std::unique_ptr<Socket> listener(new Socket(descriptor));
    set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
    sockaddr_in bound = {};
    socklen_t size = sizeof bound;
    if (bind(descriptor, addresses->ai_addr, addresses->ai_addrlen) != 0 || ::listen(descriptor, SOMAXCONN) != 0 ||
        getsockname(descriptor, reinterpret_cast<sockaddr*>(&bound), &size) != 0)
        return fail("cannot listen on {}:{}: {}", printable(host), port, std::strerror(errno));
    listener->address_ = spelled(bound);
    return listener;
}

std::unique_ptr<Socket> Socket::accept(std::chrono::milliseconds time) const {
    pollfd waiting = {descriptor_, POLLIN, 0};
    if (poll(&waiting, 1, static_cast<int>(time.count())) <= 0) return nullptr;
    sockaddr_in peer = {};
    socklen_t size = sizeof peer;
    const int descriptor = accept4(descriptor_, reinterpret_cast<sockaddr*>(&peer), &size, SOCK_CLOEXEC);
    if (descriptor < 0) {
        // The client stays in the queue, so polling would not wait.
        if (errno == EMFILE || errno == ENFILE) std::this_thread::sleep_for(time);
        return nullptr;
    }
    std::unique_ptr<Socket> connection(new Socket(descriptor));
    connection->address_ = spelled(peer);
    set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
    // The protocol has no pings. These free the memory of a client whose machine is gone, after half a minute.
    set_option(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, 15);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPCNT, 3);
    return connection;
}

Result<bool> Socket::receive_or_end(std::span<std::byte> bytes) const {
    for (size_t done = 0; done < bytes.size();) {
        const ssize_t count = recv(descriptor_, &bytes[done], bytes.size() - done, 0);
        if (count == 0 && done == 0) return false;
        if (count == 0) return fail("the connection ended within a message");
        if (count < 0 && errno == EAGAIN) return fail("it has sent nothing for too long");
        if (count < 0 && errno != EINTR) return fail("cannot receive: {}", std::strerror(errno));
        if (count > 0) done += count;
    }
    return true;
}

Status Socket::receive(std::span<std::byte> bytes) const {
    SKIFF_ASSIGN(const bool has_come, receive_or_end(bytes));
    return has_come ? Status() : fail("the connection ended within a message");
}

Status Socket::send(std::span<const std::byte> head, std::span<const std::byte> body) const {
    while (!head.empty() || !body.empty()) {
        iovec parts[] = {{const_cast<std::byte*>(head.data()), head.size()},
                         {const_cast<std::byte*>(body.data()), body.size()}};
        msghdr message = {};
        message.msg_iov = parts;
        message.msg_iovlen = std::size(parts);
        const ssize_t count = sendmsg(descriptor_, &message, MSG_NOSIGNAL);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return fail("cannot send: {}", std::strerror(errno));
        const size_t of_head = std::min<size_t>(count, head.size());
        head = head.subspan(of_head);
        body = body.subspan(count - of_head);
    }
    return {};
}

void Socket::set_patience(std::chrono::seconds time) const {
    const timeval limit = {time.count(), 0};
    setsockopt(descriptor_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

void Socket::interrupt() const { shutdown(descriptor_, SHUT_RDWR); }

}  // namespace skiff::ggml_rpc
