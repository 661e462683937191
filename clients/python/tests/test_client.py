"""Both clients against the real server."""

import asyncio
import inspect
import os
import socket
import socketserver
import threading
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import pytest
import trustme

import firstseen
from firstseen._types import seconds
from harness.processes import Firstseen, serving, wait_for

WORKER, ADMIN = "worker-secret-0123456789", "admin-secret-0123456789"


class Blocking:
    """Gives an async client or lease the blocking one's face, so that one test serves both."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        found = getattr(self._target, "aclose" if name == "close" else name)
        if not callable(found):
            return found

        async def call(*args, **kwargs):
            result = found(*args, **kwargs)
            if inspect.isasyncgen(result):
                return [each async for each in result]
            result = await result
            return Blocking(result, self._loop) if name == "lease" else result

        return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(
            call(*args, **kwargs), self._loop
        ).result()


@pytest.fixture(params=["sync", "async"])
def connect(request):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    clients = []

    def connect(*args, **kwargs):
        if request.param == "sync":
            clients.append(firstseen.Client(*args, **kwargs))
        else:
            clients.append(Blocking(firstseen.AsyncClient(*args, **kwargs), loop))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def client(connect, server):
    return connect(server.url)


def test_the_two_clients_have_the_same_methods():
    def face(kind):
        public = {name: each for name, each in vars(kind).items() if name[0] != "_"}
        return {
            name.replace("aclose", "close"): [
                each.replace(annotation=None) if each.name == "handle" else each
                for each in inspect.signature(each).parameters.values()
            ]
            for name, each in public.items()
            if callable(each)
        }

    assert face(firstseen.Client) == face(firstseen.AsyncClient)
    assert face(firstseen.Lease) == face(firstseen.AsyncLease)


def test_keys(client):
    odd = 'line\nbreak \u2028 "é" \U0001f600'
    assert client.check_and_add(["a/1", odd, "a/1"]) == [True, True, False]
    assert client.check_and_add(key for key in ("a/1", "a/2")) == [False, True]
    assert client.check_and_add([]) == []
    assert client.check(["a/1", "b"]) == [True, False]
    assert client.maybe(["a/1"]) == [True]
    assert client.add(["a/2", "b"]) == 1
    known, unknown = client.lookup(["b", "c"])
    assert "first_seen" in known
    assert unknown is None
    assert client.remove(["b", "c"]) == 1
    assert client.remove_prefix("a/") == 2
    assert list(client.export()) == [odd]
    client.rebuild()
    assert client.params()["count"] == 1


def test_sets(connect, server):
    ids = connect(server.url, set="ids")
    with pytest.raises(firstseen.UnknownSet, match="ids"):
        ids.check_and_add([1])
    with pytest.raises(firstseen.UnknownSet):
        list(ids.export())
    ids.put_set(keys="integer", ttl=timedelta(days=7))
    assert ids.check_and_add([2**64 - 1, 7, "7"]) == [True, True, False]
    assert sorted(map(int, ids.export())) == [7, 2**64 - 1]
    with pytest.raises(firstseen.Conflict):
        ids.put_set(keys="url")
    with pytest.raises(firstseen.Refused, match="capcity"):
        ids.put_set(capcity=5)
    assert [each["name"] for each in ids.sets()] == ["default", "ids"]
    ids.delete_set()
    assert len(ids.sets()) == 1


def test_a_key_expires(client):
    assert client.check_and_add(["a"], ttl=0.05) == [True]
    wait_for(lambda: client.check_and_add(["a"], ttl="1h") == [True], "the key to expire")


def test_mistakes_are_refused_before_anything_is_claimed(connect, server):
    client = connect(server.url, batch_size=1)
    for keys in ("one string", b"one", ["a", {"url": "b"}], ["a", None], ["a", True]):
        with pytest.raises(TypeError):
            client.check_and_add(keys)
    lease = client.lease()
    with pytest.raises(ValueError, match="2 keys, but 1 payloads"):
        lease.check_and_add(["a", "b"], [1])
    with pytest.raises(TypeError):
        lease.check_and_add(["a", "b"], [1, object()])
    for key in ("a\n", "a\r\nb", "é", " a"):
        with pytest.raises(ValueError, match="idempotency_key"):
            client.check_and_add(["a"], idempotency_key=key)
        with pytest.raises(ValueError, match="idempotency_key"):
            lease.reclaim(idempotency_key=key)
    with pytest.raises(ValueError, match="30s"):
        client.lease(ttl="soon")
    assert client.params()["count"] == 0
    with pytest.raises(ValueError, match="http://"):
        connect("127.0.0.1:7331")
    with pytest.raises(ValueError, match="password"):
        connect("http://me:secret@127.0.0.1:7331")


def test_a_long_list_is_split_and_equal_parts_are_not_retries(connect, proxy):
    client = connect(proxy.url, batch_size=2)
    assert client.check_and_add(["a", "b", "a", "b", "c"]) == [True, True, False, False, True]
    assert len(proxy.requests) == 3


def test_a_list_past_the_default_byte_limit_is_split(client):
    keys = [f"{number:016000}" for number in range(1100)]
    assert client.check_and_add(keys) == [True] * 1100


@pytest.mark.server_env(FIRSTSEEN_MAX_KEYS="3")
def test_a_server_with_lower_limits_gets_smaller_parts(client):
    assert client.check_and_add([*"abcdefghij", "a"]) == [True] * 10 + [False]


@pytest.mark.server_env(FIRSTSEEN_MAX_BODY_BYTES="1MiB")
def test_a_body_that_is_refused_while_it_is_being_sent_is_halved(client):
    keys = [f"{number:016000}" for number in range(250)]
    assert client.check_and_add(keys) == [True] * 250


def test_a_bad_key_raises_and_the_others_answers_are_kept(connect, server):
    client = connect(server.url, batch_size=2)
    with pytest.raises(firstseen.KeysRejected) as raised:
        client.check_and_add(["a", "", "a", "x" * 20_000, "b"])
    assert raised.value.answers == [True, None, False, None, True]
    assert list(raised.value.rejected) == [1, 3]


def test_a_lost_answer_is_asked_for_again(connect, proxy):
    proxy.lose_answer = lambda request: proxy.count(request) <= 2
    client = connect(proxy.url)
    assert client.check_and_add(["a", "b"]) == [True, True]
    assert client.check_and_add(["a", "b"]) == [False, False]
    assert client.add(["b", "c"]) == 1


def test_a_claim_that_may_have_landed_is_not_halved(connect, proxy, server):
    def restart_with_lower_limits(_):
        proxy.lose_answer = lambda _: False
        server.kill()
        server.env["FIRSTSEEN_MAX_KEYS"] = "1"
        server.start()
        return True

    proxy.lose_answer = restart_with_lower_limits
    with pytest.raises(firstseen.Refused) as raised:
        connect(proxy.url).check_and_add(["a", "b"])
    assert (raised.value.status, raised.value.may_have_landed) == (413, True)


def test_a_call_that_fails_half_way_can_be_repeated(connect, proxy):
    proxy.lose_answer = lambda request: b'"c"' in request
    client = connect(proxy.url, batch_size=2, retry_for=0.2)
    with pytest.raises(firstseen.Unavailable) as raised:
        client.check_and_add(["a", "b", "c"])
    proxy.lose_answer = lambda _: False
    again = client.check_and_add(["a", "b", "c"], idempotency_key=raised.value.idempotency_key)
    assert again == [True, True, True]


def test_a_call_outlasts_a_restart(client, server):
    client.add(["a"])
    server.kill()
    restart = threading.Timer(0.3, server.start)
    restart.start()
    assert client.check_and_add(["a", "b"]) == [False, True]
    restart.join()


def test_a_cut_export_raises(connect, proxy):
    client = connect(proxy.url)
    client.add(f"key-{number}" for number in range(2000))
    proxy.answer_limit = 5000
    with pytest.raises(firstseen.Unavailable, match="cut short"):
        list(client.export())
    assert proxy.count(b"/export") == 2


@pytest.mark.parametrize("server", ["data folder", "shared store"], indirect=True)
def test_looking_into_a_set(connect, server):
    client = connect(server.url, set="shop")
    client.put_set(keys="url")
    done, held, failed = (f"https://shop.example/{path}" for path in ("a", "b/1", "b/2"))
    client.add([done, "http://shop.example:8080/", "https://blog.example/"])
    lease = client.lease()
    lease.check_and_add([held, failed])
    lease.fail([failed], retry=False)
    assert (client.count(), client.count("https://shop.example")) == (5, 3)
    assert client.hosts() == [("shop.example", 4), ("blog.example", 1)]
    assert [(each.host, each.count) for each in client.hosts(limit=1)] == [("shop.example", 4)]
    assert sorted(client.export("https://shop.example/b/")) == [held, failed]
    assert list(client.export(state="unfinished")) == [held]
    assert list(client.export("https://shop.example", "set_aside")) == [failed]
    assert list(client.export("https://blog.example", "set_aside")) == []
    for prefix in ("", "shop.example"):
        with pytest.raises(firstseen.Refused) as raised:
            client.count(prefix)
        assert raised.value.status == 422


def test_a_prefix_arrives_as_it_was_given(client):
    prefixes = ["a+b", "a b", "a&state=x", "a#b", "a%2Bb", "a%zz", "a;b", "a/../b", "é\U0001f600"]
    client.add(f"{prefix}/key" for prefix in prefixes)
    for prefix in prefixes:
        assert client.count(prefix) == 1
        assert list(client.export(prefix)) == [f"{prefix}/key"]


def test_a_scan_outlasts_the_timeout_and_is_sent_once(connect, client, proxy):
    client.add(["https://shop.example/"])
    proxy.latency = 0.3
    slow = connect(proxy.url, timeout=0.1, retry_for=0)
    assert slow.count() == 1
    assert slow.hosts() == [("shop.example", 1)]
    assert list(slow.export("https")) == ["https://shop.example/"]
    assert slow.remove_prefix("https") == 1
    assert len(proxy.requests) == 4
    with pytest.raises(firstseen.Unavailable, match="Timeout"):
        slow.params()


DAMAGED = (503, {}, '{"code": "damaged", "detail": "7.table is damaged"}')


def test_a_scan_of_damaged_data_is_not_retried(connect, site):
    site.respond = lambda *_: DAMAGED
    client = connect(site.url)
    for call in (client.count, client.hosts, lambda: list(client.export())):
        with pytest.raises(firstseen.Refused, match="table is damaged") as raised:
            call()
        assert (raised.value.status, raised.value.code) == (503, "damaged")
    assert site.visits.total() == 3
    with pytest.raises(firstseen.Unavailable, match="table is damaged"):
        connect(site.url, retry_for=0).check(["a"])


@pytest.mark.parametrize(
    ("repeated", "error", "reason"),
    [
        (DAMAGED, firstseen.Refused, "table is damaged"),
        ((503, {}, '{"detail": "the store is down"}'), firstseen.Unavailable, "store is down"),
    ],
)
def test_a_cut_export_gives_the_servers_reason(connect, site, repeated, error, reason):
    cut = (200, {"Content-Length": 100, "Connection": "close"}, '"a"\n')
    site.scripts["/sets/default/export"] = [cut, repeated]
    with pytest.raises(error, match=f"cut short.*{reason}"):
        list(connect(site.url).export())
    assert site.visits.total() == 2


def test_an_export_that_ends_only_with_its_connection_is_not_whole(connect, enter):
    class Gateway(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1000)
            self.request.sendall(b'HTTP/1.1 200 OK\r\n\r\n"a"\n')

    gateway = enter(serving(socketserver.TCPServer(("127.0.0.1", 0), Gateway)))
    with pytest.raises(firstseen.Unavailable, match="not chunked"):
        list(connect(f"http://127.0.0.1:{gateway.server_address[1]}").export())


@pytest.mark.parametrize("size", [1, 30_000_000], ids=["answer", "upload"])
def test_silence_ends_a_try(connect, enter, size):
    silent = enter(socket.create_server(("127.0.0.1", 0)))
    client = connect(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1, retry_for=0)
    with pytest.raises(firstseen.Unavailable, match="Timeout"):
        client.check_and_add(["x" * size])


@pytest.mark.parametrize(
    ("answer", "is_whole"),
    [
        ("HTTP/1.1 103 Early Hints\r\n\r\n{ok}content-length: 19\r\n\r\n{body}", True),
        ("{ok}Transfer-Encoding: chunked\r\n\r\n13\r\n{body}\r\n0\r\n\r\n", True),
        ("{ok}\r\n{body}", True),
        ("{ok}Transfer-Encoding: chunked\r\n\r\n13\r\n{body}\r\n", False),
        ("{ok}Content-Length: 20\r\n\r\n{body}", False),
        ("{ok}Content-", False),
    ],
)
def test_a_gateway_may_frame_an_answer_in_any_way(connect, enter, answer, is_whole):
    class Gateway(socketserver.BaseRequestHandler):
        def handle(self):
            while (data := self.request.recv(1000)) and not data.endswith(b"}"):
                pass
            text = answer.format(ok="HTTP/1.1 200 OK\r\n", body='{"present": [true]}')
            self.request.sendall(text.encode())

    gateway = enter(serving(socketserver.TCPServer(("127.0.0.1", 0), Gateway)))
    client = connect(f"http://127.0.0.1:{gateway.server_address[1]}", retry_for=0)
    with nullcontext() if is_whole else pytest.raises(firstseen.Unavailable):
        assert client.check(["a"]) == [True]


def test_a_connection_that_the_server_closed_is_not_used(connect, server):
    client = connect(server.url, retry_for=0)
    client.add(["a"])
    server.kill()
    server.start()
    assert client.check_and_add(["a", "b"]) == [False, True]


def test_a_forked_process_opens_its_own_connection(enter, server):
    client = enter(firstseen.Client(server.url, retry_for=0, timeout=5))
    client.add(["a"])

    def hears_its_own_answers(size):
        return all(client.check(["a"] * size) == [True] * size for _ in range(100))

    if (child := os.fork()) == 0:
        try:
            os._exit(not hears_its_own_answers(1))
        finally:
            os._exit(1)
    assert hears_its_own_answers(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_path_prefix_is_kept_and_a_redirect_is_not_followed(connect, site):
    site.script("/a%20b/sets/default/check", "/elsewhere")
    with pytest.raises(firstseen.Refused, match="302"):
        connect(f"{site.url}/a b/").check(["a"])
    assert list(site.visits) == ["/a%20b/sets/default/check"]


def test_an_answer_that_is_not_http_does_not_show_the_token(connect, site):
    site.respond = lambda *_: (1, {}, "")
    with pytest.raises(firstseen.Unavailable) as raised:
        connect(site.url, token=WORKER, retry_for=0).check(["a"])
    assert WORKER not in str(raised.value)


def test_gateway_errors_are_retried_and_a_web_page_is_no_answer(connect, site):
    site.script("/sets/default/check-and-add", 502, 503, 200)
    with pytest.raises(firstseen.FirstseenError, match="did not answer in JSON"):
        connect(site.url).check_and_add(["a"])
    assert site.visits.total() == 3


def test_a_claims_answer_of_the_wrong_shape_raises(connect, site):
    client = connect(site.url)
    for body in (
        "[true, true]",
        '{"new": true}',
        '{"new": [true]}',
        '{"new": [true, true, true]}',
        '{"new": [0, 1]}',
        '{"new": [null, true]}',
        '{"new": [null, true], "rejected": [{"index": 1, "detail": "x"}]}',
        '{"new": [true, true], "rejected": [{"index": 2, "detail": "x"}]}',
        '{"new": [null, true], "rejected": [0]}',
    ):
        site.scripts["/sets/default/check-and-add"] = [(200, {}, body)]
        with pytest.raises(firstseen.FirstseenError, match="the answer"):
            client.check_and_add(["a", "b"])


@pytest.mark.parametrize(
    "body", ["", "null\n", '{"status": "ok"}', '{"keys": [1], "payloads": []}']
)
def test_no_call_takes_another_servers_200_for_an_answer(connect, site, body):
    site.scripts["/sets/default/leases"] = [(200, {}, '{"lease": "1"}')]
    client = connect(site.url)
    lease = client.lease()
    site.respond = lambda *_: (200, {}, body)
    keyed = ("check_and_add", "check", "maybe", "lookup", "add", "remove", "ack", "queue")
    calls = [partial(getattr(client, name), ["a"]) for name in keyed]
    calls += [client.lease, client.set_aside, client.params, client.sets, client.rebuild]
    calls += [partial(client.remove_prefix, "a"), lease.reclaim, client.count, client.hosts]
    calls += [partial(lease.fail, ["a"]), partial(client.requeue, all=True)]
    if body:
        calls.append(lambda: list(client.export()))
    for call in calls:
        with pytest.raises(firstseen.FirstseenError, match="answer"):
            call()


@pytest.mark.parametrize(("text", "value"), [("500ms", 0.5), ("1.5h", 5400), ("1m 30s", 90)])
def test_a_leases_time_as_text(text, value):
    assert seconds(text) == value


@pytest.mark.server_env(FIRSTSEEN_MAX_ATTEMPTS="2")
def test_leases(client):
    first, second = client.lease(), client.lease()
    assert first.check_and_add(["a", "b"], [{"depth": 1}, None]) == [True, True]
    assert second.check_and_add(["a"]) == [False]
    assert second.reclaim() == []
    assert client.ack(["b"]) == 1
    first.release()
    with pytest.raises(firstseen.LeaseLapsed):
        first.check_and_add(["c"])
    assert second.reclaim() == [firstseen.Work("a", {"depth": 1})]
    assert second.fail(["a", "b"], retry_after=0.001) == 1
    wait_for(second.reclaim, "its retry")
    assert second.fail(["a"], "é" * 200) == 1
    (listed,) = client.set_aside()
    assert listed._asdict() == {"key": "a", "payload": {"depth": 1}, "attempts": 2}
    assert listed.reason == "é" * 128
    assert client.requeue(reasons=["é" * 200]) == 1


def test_set_aside_keys_come_in_pages_and_are_requeued(connect, server):
    client, keys = connect(server.url, batch_size=4), list("abcdefghij")
    lease = client.lease()
    lease.check_and_add(keys)
    lease.fail(keys, retry=False)
    assert [each.key for each in client.set_aside(limit=None)] == keys
    assert len(client.set_aside(3)) == 3
    assert [client.requeue(["a"]), client.requeue(all=True)] == [1, 9]
    with pytest.raises(TypeError, match="exactly one"):
        client.requeue()


def test_versions(connect, server):
    client = connect(server.url, batch_size=2)
    assert client.queue(["a", "b", firstseen.Work("c", [3], "1")]).changed == [False] * 3
    old = client.lease().reclaim()
    assert [(*each, each.version) for each in old][1:] == [("b", None, None), ("c", [3], "1")]
    new = client.queue(["a", "b", "c", "d"], versions=["1", None, "2", "1"])
    assert (new, new.changed) == ([True, False, True, True], [True, False, True, False])
    assert client.ack(each._replace(payload=None) for each in old) == 1
    with pytest.raises(TypeError, match="its own version"):
        client.lease().check_and_add(old, version="3")
    assert client.ack(["a", "c"], versions=["1", "1"]) == 1
    assert client.check_and_add(["a", "c"], version="2") == [True, False]


def test_a_key_that_is_not_utf8_can_be_acknowledged(client):
    client.queue([b"caf\xe9", b"plain"])
    keys = [each.key for each in client.lease().reclaim()]
    assert keys == [{"hex": "636166e9"}, "plain"]
    assert client.ack(keys) == 2


def test_a_lease_is_renewed_until_it_cannot_be(connect, client, proxy):
    lease = connect(proxy.url).lease(ttl="2s")
    lease.check_and_add(["a"])
    # They are a third of the ttl apart, so the fourth comes after the first ttl has ended.
    wait_for(lambda: proxy.count(b"/renew") >= 4, "four renewals")
    assert client.params()["reclaimable"] == 0
    proxy.cut_off = True
    wait_for(lambda: client.params()["reclaimable"], "the lease to lapse")
    proxy.cut_off = False
    wait_for(lambda: lease.lapsed, "the client to notice")


def test_closing_a_client_stops_its_renewals(connect, client, server):
    other = connect(server.url)
    other.lease(ttl=0.5)
    other.close()
    wait_for(lambda: client.params()["leases"] == 0, "the lease to lapse")


def test_with_blocks_release_the_lease(server):
    async def claim():
        async with firstseen.AsyncClient(server.url) as client, await client.lease() as lease:
            await lease.check_and_add(["a"])

    asyncio.run(claim())
    with firstseen.Client(server.url) as client:
        with client.lease() as lease:
            assert lease.reclaim() == [("a", None)]
        assert client.params()["reclaimable"] == 1


@pytest.mark.server_env(FIRSTSEEN_WORKER_TOKEN=WORKER, FIRSTSEEN_ADMIN_TOKEN=ADMIN)
def test_tokens(connect, server, monkeypatch):
    with pytest.raises(firstseen.Unauthorized):
        connect(server.url).check(["a"])
    monkeypatch.setenv("FIRSTSEEN_SERVER", server.url)
    monkeypatch.setenv("FIRSTSEEN_WORKER_TOKEN", WORKER)
    assert connect().check_and_add(["a"]) == [True]
    with pytest.raises(firstseen.Unauthorized):
        connect().remove_prefix("a")
    assert connect(token=ADMIN + "\r\n").remove_prefix("a") == 1
    with pytest.raises(ValueError, match="one line") as raised:
        connect(token="two\nlines")
    assert "two" not in str(raised.value)


def test_a_crawlers_proxy_is_not_used(connect, server, site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    assert connect(server.url).check(["a"]) == [False]
    assert not site.visits


def test_a_private_ca(connect, enter, tmp_path, monkeypatch):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca, cert, key = (str(tmp_path / name) for name in ("ca.pem", "cert.pem", "key.pem"))
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    server = enter(Firstseen(tmp_path / "tls", FIRSTSEEN_TLS_CERT=cert, FIRSTSEEN_TLS_KEY=key))
    with pytest.raises(firstseen.FirstseenError, match=r"not trusted.*ca_file"):
        connect(server.url).check(["a"])
    assert connect(server.url, ca_file=ca).check_and_add(["a"]) == [True]
    monkeypatch.setenv("FIRSTSEEN_CA_FILE", ca)
    assert connect(server.url).check(["a"]) == [True]
    with pytest.raises(ValueError, match=r"key\.pem"):
        connect(server.url, ca_file=key)
