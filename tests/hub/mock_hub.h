// A small Hugging Face on a loopback address, serving the repository "owner/model".
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace skiff::test {

struct HttpRequest {
    std::string target;
    std::map<std::string, std::string> headers;  // names in lower case
};

struct HttpReply {
    int status = 200;  // 0: close the connection without a word
    std::string body;
    std::string headers;                   // whole lines
    size_t cut_after = std::string::npos;  // bytes of the body
};

std::string sha256_of(const std::string& contents);

class MockHub {
public:
    // Port 0 takes a free one.
    explicit MockHub(const std::string& host = "127.0.0.1", uint16_t port = 0);
    ~MockHub();

    const std::string& url() const { return url_; }
    uint16_t port() const { return port_; }

    // Weights are listed as LFS files. The listing has two files a page.
    void publish(std::map<std::string, std::string> files, char commit_digit = 'a');

    // Alters the next `times` replies to targets that contain `part`.
    using Fault = std::function<void(const HttpRequest&, HttpReply&)>;
    void inject(const std::string& part, int times, const Fault& fault);

    // The requests so far for targets that contain `part`.
    std::vector<HttpRequest> requests(const std::string& part = "") const;

private:
    void serve(int connection);
    HttpReply answer(const HttpRequest& request) const;
    HttpReply list_page(size_t page) const;

    int listener_;
    uint16_t port_ = 0;
    std::string url_;
    mutable std::mutex mutex_;
    std::string commit_;
    std::map<std::string, std::string> files_;
    std::deque<std::pair<std::string, Fault>> faults_;
    std::vector<HttpRequest> requests_;
    std::thread thread_;
};

}  // namespace skiff::test
