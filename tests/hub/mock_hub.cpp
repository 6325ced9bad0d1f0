#include "mock_hub.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "base/strings.h"

namespace skiff::test {
namespace {

std::string digest_of(const std::string& contents, const EVP_MD* kind) {
    std::array<unsigned char, EVP_MAX_MD_SIZE> bytes = {};
    unsigned count = 0;
    EVP_Digest(contents.data(), contents.size(), bytes.data(), &count, kind, nullptr);
    std::string hex;
    for (unsigned i = 0; i < count; i++) hex += fmt::format("{:02x}", bytes[i]);
    return hex;
}

std::string unescape(std::string text) {
    for (size_t at = text.find('%'); at != std::string::npos; at = text.find('%', at + 1))
        text.replace(at, 3, 1, static_cast<char>(std::stoi(text.substr(at + 1, 2), nullptr, 16)));
    return text;
}

HttpRequest parse_request(const std::string& head) {
    const size_t target = head.find(' ') + 1;
    HttpRequest request = {head.substr(target, head.find(' ', target) - target)};
    for (size_t at = head.find('\n') + 1; head[at] != '\r'; at = head.find('\n', at) + 1) {
        const size_t value = head.find(": ", at) + 2;
        request.headers[to_lower_ascii(head.substr(at, value - 2 - at))] =
            head.substr(value, head.find('\r', at) - value);
    }
    return request;
}

}  // namespace

std::string sha256_of(const std::string& contents) { return digest_of(contents, EVP_sha256()); }

MockHub::MockHub(const std::string& host, uint16_t port) : listener_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(host.c_str())}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(listener_, generic, size) != 0 || listen(listener_, 8) != 0 || getsockname(listener_, generic, &size) != 0)
        throw std::runtime_error("cannot listen on " + host);
    port_ = ntohs(address.sin_port);
    url_ = fmt::format("http://{}:{}", host, port_);
    thread_ = std::thread([this] {
        for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0; close(connection))
            serve(connection);
    });
}

MockHub::~MockHub() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
}

void MockHub::publish(std::map<std::string, std::string> files, char commit_digit) {
    const std::lock_guard lock(mutex_);
    files_ = std::move(files);
    commit_.assign(40, commit_digit);
}

void MockHub::inject(const std::string& part, int times, const Fault& fault) {
    const std::lock_guard lock(mutex_);
    faults_.insert(faults_.end(), times, {part, fault});
}

std::vector<HttpRequest> MockHub::requests(const std::string& part) const {
    const std::lock_guard lock(mutex_);
    std::vector<HttpRequest> found = requests_;
    std::erase_if(found, [&](const HttpRequest& request) { return request.target.find(part) == std::string::npos; });
    return found;
}

void MockHub::serve(int connection) {
    std::string head;
    for (char c = 0; !head.ends_with("\r\n\r\n"); head += c) {
        if (recv(connection, &c, 1, 0) != 1) return;
    }
    const std::lock_guard lock(mutex_);
    const HttpRequest& request = requests_.emplace_back(parse_request(head));
    HttpReply reply = answer(request);
    const auto fault = std::ranges::find_if(
        faults_, [&](const auto& entry) { return request.target.find(entry.first) != std::string::npos; });
    if (fault != faults_.end()) {
        fault->second(request, reply);
        faults_.erase(fault);
    }
    if (reply.status == 0) return;
    const std::string text =
        fmt::format("HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", reply.status,
                    reply.body.size(), reply.headers, reply.body.substr(0, reply.cut_after));
    send(connection, text.data(), text.size(), MSG_NOSIGNAL);
}

HttpReply MockHub::answer(const HttpRequest& request) const {
    const std::string& target = request.target;
    if (target.ends_with("/api/models/owner/model/revision/main")) return {200, R"({"sha":")" + commit_ + "\"}"};
    if (target.find("/api/models/owner/model/tree/" + commit_ + "?recursive=true") != std::string::npos)
        return list_page(target.ends_with("true") ? 0 : std::stoul(target.substr(target.rfind('=') + 1)));

    const std::string prefix = "/owner/model/resolve/" + commit_ + "/";
    const size_t at = target.find(prefix);
    const auto file = at == std::string::npos ? files_.end() : files_.find(unescape(target.substr(at + prefix.size())));
    if (file == files_.end()) return {404};
    const std::string& contents = file->second;
    if (!request.headers.contains("range")) return {200, contents};
    const size_t first = std::stoul(request.headers.at("range").substr(6));
    return {206, contents.substr(first),
            fmt::format("Content-Range: bytes {}-{}/{}\r\n", first, contents.size() - 1, contents.size())};
}

HttpReply MockHub::list_page(size_t page) const {
    HttpReply reply = {200, R"([{"type":"directory","path":"docs"})"};
    size_t index = 0;
    for (const auto& [name, contents] : files_) {
        if (index++ / 2 != page) continue;
        const std::string git_hash = digest_of(fmt::format("blob {}", contents.size()) + '\0' + contents, EVP_sha1());
        reply.body +=
            fmt::format(R"(,{{"type":"file","path":"{}","size":{},"oid":"{}")", name, contents.size(), git_hash);
        if (name.ends_with(".gguf") || name.ends_with(".safetensors"))
            reply.body += fmt::format(R"(,"lfs":{{"oid":"{}","size":{}}})", sha256_of(contents), contents.size());
        reply.body += "}";
    }
    reply.body += "]";
    if (files_.size() > 2 * (page + 1))
        reply.headers =
            fmt::format("Link: <{}/api/models/owner/model/tree/{}?recursive=true&cursor={}>; rel=\"next\"\r\n", url_,
                        commit_, page + 1);
    return reply;
}

}  // namespace skiff::test
