import random
import threading
import time

import pytest
from hub_harness import NAME, SHARD, SHARD_BYTES, downloads, holding, on_cdn, resolves
from loopback_hub import Faults, Reply

USUAL = slice(1000, 101_000)
SIXTEEN = [(index * 10_000, 10_000) for index in range(16)]


def parts(shard, ranges):
    return [shard[offset : offset + size] for offset, size in ranges]


def test_resolves_once_without_a_range_and_keeps_its_connection(hub, connect, shard):
    client = connect(hub)
    ranges = [(0, 8), (8, 1), (SHARD_BYTES - 1, 1), (5, 0), (0, SHARD_BYTES)]
    assert [client.read(*each) for each in ranges] == parts(shard, ranges)
    assert [request.range for request in resolves(hub)] == [None]
    assert len({request.client_port for request in downloads(hub)}) == 1
    assert hub.sent_bytes(SHARD) == SHARD_BYTES + 10


def test_threads_share_one_resolution_and_one_renewal(hub, connect, shard):
    release = threading.Event()
    hub.intercept = holding(lambda _: True, release.wait)
    client = connect(hub)
    client.start_reads(SIXTEEN)
    release.set()
    assert client.join_reads(SIXTEEN) == parts(shard, SIXTEEN)
    assert len(resolves(hub)) == 1

    hub.expire_urls()
    all_refused = threading.Barrier(16)
    hub.intercept = holding(lambda request: "link=0&" in request.path, all_refused.wait)
    client.start_reads(SIXTEEN)
    assert client.join_reads(SIXTEEN) == parts(shard, SIXTEEN)
    assert len(resolves(hub)) == 2


def test_renews_a_url_before_it_expires(hub, connect, shard):
    hub.url_lifetime_seconds = 2
    client = connect(hub)
    client.read()
    time.sleep(1.1)
    hub.url_lifetime_seconds = 3600
    seen = len(hub.requests)
    assert client.read() == shard[USUAL]
    assert [request.status for request in hub.requests[seen:]] == [302, 206]


def test_gives_up_on_urls_that_are_always_refused(hub, connect):
    hub.force("expiry", 100)
    assert "answered 403, also for new links" in connect(hub).try_read()
    assert len(resolves(hub)) == 6


@pytest.mark.parametrize("seed", range(8))
def test_each_byte_arrives_once_and_in_order_whatever_the_faults(serve, connect, shard, seed):
    hub = serve(seed=seed)
    hub.faults = Faults(expiry=0.1, rate_limit=0.1, server_error=0.1, drop=0.5, ignore_range=0.3)
    client = connect(hub, retries=20)
    assert [line.split("\t")[-1] for line in client.step("verify")] == ["true"] * 5 + ["done"]
    generator = random.Random(seed)
    ranges = [(generator.randrange(200_000), generator.randrange(1, 100_000)) for _ in range(4)]
    hub.faults.ignore_range = 0  # A body that broke off before the offset would gain nothing, and cost a wait.
    client.start_reads(ranges)
    assert client.join_reads(ranges) == parts(shard, ranges)


def test_a_broken_body_resumes_at_its_last_byte_and_progress_resets_the_count(hub, connect, shard):
    hub.force("drop", 4)
    hub.intercept = lambda _: Reply(503, {"Retry-After": 0}) if len(downloads(hub)) % 2 else None
    assert connect(hub, retries=1).read() == shard[USUAL]
    assert [request.status for request in downloads(hub)] == [503, 206] * 5
    assert hub.sent_bytes() == 100_000


@pytest.mark.parametrize(("times", "statuses"), [(1, [200, 206]), (100, [200, 200, 200])])
def test_an_ignored_range_is_asked_for_again_and_then_skipped_to(hub, connect, shard, times, statuses):
    hub.force("ignore_range", times)
    client = connect(hub, retries=0)
    assert client.read(70_001, 100_000) == shard[70_001:170_001]
    assert [request.status for request in downloads(hub)] == statuses
    assert any("ignores ranges" in line for line in client.notices()) == (times > 1)


def part(content_range, body=b"x" * 10, **headers):
    return Reply(206, {"Content-Range": content_range} | headers, body)


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (part("bytes 11-19/300000", b"x" * 9), "wrong range"),
        (part("bytes 9-18/300000"), "wrong range"),
        (part("bytes 9-19/300000", b"x" * 11, **{"Content-Length": None}), "wrong range"),
        (part("bytes 10-20/300000", b"x" * 11), "wrong range"),
        (part("bytes 10-9/300000", b""), "wrong range"),
        (part("bytes 10-19/300000", b"x" * 11), "wrong range"),
        (part("bytes 10-19/*"), "wrong range"),
        (part(None), "wrong range"),
        (part("bytes 10-19/300001"), "has 300001 bytes"),
        (part("bytes 10-19/300000", **{"Content-Encoding": "gzip"}), "compresses"),
        (part("bytes 10-19/300000", b"", **{"Content-Length": None}), "too few bytes"),
        (Reply(200, body=b"Sign in to this network"), "has 23 bytes"),
        (Reply(204), "answered 204"),
        (Reply(416), "has fewer bytes"),
    ],
)
def test_no_byte_of_a_wrong_answer_reaches_the_sink(hub, connect, reply, complaint):
    hub.intercept = on_cdn(reply)
    client = connect(hub, retries=0)
    assert complaint in client.try_read(10, 10)
    assert client.received() == b""


def test_takes_a_shorter_range_and_no_more_than_a_range(hub, connect, shard):
    replies = [part("bytes 10-13/300000", shard[10:14] + b"surplus", **{"Content-Length": None})]
    hub.intercept = lambda request: replies.pop() if replies and request.origin == "cdn" else None
    assert connect(hub, retries=0).read(10, 10) == shard[10:20]
    assert [request.range for request in downloads(hub)] == ["bytes=10-19", "bytes=14-19"]


@pytest.mark.parametrize("status", [408, 500, 502, 503, 504])
def test_retries_are_counted_and_told(hub, connect, status):
    hub.intercept = on_cdn(Reply(status, {"Retry-After": 0}))
    client = connect(hub, retries=3)
    assert client.try_read().endswith(f"answered {status}; try again later")
    assert len(downloads(hub)) == 4
    [notice] = client.notices()
    assert "trying again" in notice


def test_backs_off_and_can_be_cancelled_meanwhile(hub, connect):
    hub.intercept = on_cdn(Reply(503))
    client = connect(hub)
    client.begin_read()
    assert [client.next_notice().split(" in ")[1] for _ in range(2)] == ["1.00 s\n", "2.00 s\n"]
    assert client.cancel().startswith("cancelled")


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"RateLimit": '"resolvers";r=0;t=299', "Retry-After": 1}, "5 min"),
        ({"Retry-After": 400}, "6 min 40 s"),
        ({"Retry-After": 99999999}, "10 min"),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, "10 min"),
    ],
)
def test_a_rate_limit_holds_back_every_thread_for_as_long_as_it_says(hub, connect, headers, wait):
    hub.intercept = on_cdn(Reply(429, headers))
    client = connect(hub)
    client.start_reads(SIXTEEN[:1])
    assert f"limits the rate of requests; waiting {wait}" in client.next_notice()
    client.start_reads(SIXTEEN[1:])
    client.begin("join")
    time.sleep(0.1)  # Lets a thread that ignored the limit show itself.
    assert client.cancel().startswith("cancelled")
    assert len(downloads(hub)) == 1


def test_rate_limits_have_a_count_of_their_own(hub, connect, shard):
    client = connect(hub, retries=0)
    hub.force("rate_limit", 12)
    assert client.read() == shard[USUAL]
    hub.force("rate_limit", 13)
    assert "limits the rate of requests; try again later" in client.try_read()


def test_a_stalled_body_times_out_and_resumes(hub, connect, shard):
    hub.after_bytes(5000, hub.stopping.wait)
    assert connect(hub, HF_HUB_DOWNLOAD_TIMEOUT=1).read() == shard[USUAL]
    assert downloads(hub)[-1].range == "bytes=6000-100999"


@pytest.mark.parametrize("origin", ["hub", "cdn"])
def test_a_silent_server_does_not_hold_up_a_cancellation(hub, connect, shard, origin):
    asked = threading.Event()
    hub.intercept = holding(lambda request: request.origin == origin, asked.set, hub.stopping.wait)
    client = connect(hub, HF_HUB_DOWNLOAD_TIMEOUT=1000)
    client.start_reads(SIXTEEN)
    client.begin("join")
    asked.wait()
    assert client.cancel().startswith("cancelled")
    hub.intercept = None
    assert client.read() == shard[USUAL]


def test_the_sinks_exception_passes_through_and_is_not_retried(hub, connect, shard):
    client = connect(hub)
    [line] = client.step("refuse", SHARD, SHARD_BYTES)
    assert line == "error: the sink refuses"
    assert len(downloads(hub)) == 1
    assert client.read() == shard[USUAL]


def test_a_mirror_may_lack_head_or_send_us_on_to_the_hub(serve, connect, shard):
    hub, mirror = serve(), serve()
    mirror.intercept = lambda request: Reply(308, {"Location": hub.endpoint + request.path})
    client = connect(mirror)
    assert [client.read(*each) for each in SIXTEEN] == parts(shard, SIXTEEN)
    assert len(resolves(hub)) == 1

    mirror.intercept = lambda request: Reply(405) if request.method == "HEAD" else None
    client = connect(mirror)
    assert [client.read(*each) for each in SIXTEEN] == parts(shard, SIXTEEN)


def test_redirects_are_bounded_and_stay_with_http(hub, connect, folder):
    hub.intercept = lambda _: Reply(302, {"Location": f"../../../{NAME}/resolve/main/again"})
    assert "redirects more than 10 times" in connect(hub).try_read()
    assert len(hub.requests) == 11
    for location in [(folder / SHARD).as_uri(), hub.cdn.replace("http", "ftp"), None]:
        hub.intercept = lambda _, location=location: Reply(302, {"Location": location})
        assert "no plain http or https URL" in connect(hub).try_read()
