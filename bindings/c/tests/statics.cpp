// The header is C++ too, and a static object may free its handles after main has returned.

#include <flowhub.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

namespace {

void expect_ok(flowhub_status status) {
    if (status != FLOWHUB_OK) {
        std::fprintf(stderr, "%s: %s\n", flowhub_status_text(status), flowhub_last_error());
        std::abort();
    }
}

using Client = std::unique_ptr<flowhub_client, decltype(&flowhub_client_free)>;

Client connect() {
    flowhub_client *client = nullptr;
    expect_ok(flowhub_connect(nullptr, 30000, &client));
    return Client(client, flowhub_client_free);
}

struct LastWords {
    Client client = connect();

    ~LastWords() {
        flowhub_qos qos = flowhub_qos_reliable();
        qos.priority = FLOWHUB_PRIORITY_HIGH;
        flowhub_publisher *publisher = nullptr;
        expect_ok(flowhub_advertise(client.get(), "last_words", qos, nullptr, &publisher));
        expect_ok(flowhub_publisher_wait_subscribed(publisher, 30000));
        expect_ok(flowhub_publish(publisher, "goodbye", 7, FLOWHUB_FOREVER));
        flowhub_publisher_free(publisher);
    }
} last_words;

} // namespace

int main() { connect(); }
