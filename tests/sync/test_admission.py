"""Tokens, and callers that are no subscribers. All of it is on this test's own loopback ports."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collectives import ArgumentError, MismatchError, PeerError, UnsupportedError
from collectives.launcher.addresses import parse_address
from collectives.sync import Publisher, Subscriber, admission, pair
from tests.sync.support import TIMEOUT, free_address, soon, update

TOKEN = "correct horse battery staple"
STATE = {"secret_name": np.arange(4)}


@pytest.mark.parametrize(("ours", "theirs"), [(TOKEN, "other"), (TOKEN, None), (None, TOKEN)])
def test_another_token_is_refused(caplog, ours, theirs):
    address = free_address()
    with Publisher(address, token=ours) as publisher:
        with Subscriber(address, token=theirs) as stranger:
            with pytest.raises(MismatchError, match="another token") as caught:
                stranger.pull()
            assert publisher.push(STATE) == 0
        soon(lambda: "refused a subscriber: its token differs" in caplog.text)
        with Subscriber(address, token=ours) as subscriber:
            assert update(publisher, subscriber, STATE).version == 1
    assert TOKEN not in caplog.text + str(caught.value)


def test_the_token_is_never_sent_and_a_recorded_proof_is_no_use(monkeypatch):
    address, sent, sendall = free_address(), [], socket.socket.sendall

    def recording(self, data):
        sent.append((self.getpeername()[1] == parse_address(address)[1], bytes(data)))
        sendall(self, data)

    monkeypatch.setattr(socket.socket, "sendall", recording)
    with Publisher(address, token=TOKEN) as publisher:
        with Subscriber(address, token=TOKEN) as subscriber:
            update(publisher, subscriber, STATE)
        everything = b"".join(data for _, data in sent)
        assert TOKEN.encode() not in everything
        assert admission.parse_token(TOKEN) not in everything
        assert b"secret_name" not in everything
        with socket.create_connection(parse_address(address), TIMEOUT) as replay:
            replay.sendall(b"".join([data for outgoing, data in sent if outgoing][:2]))
            assert replay.makefile("rb").read()[-32:] == bytes(32)  # and then it hung up


def test_a_listener_that_cannot_prove_the_token_hears_nothing_more():
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        impostor.settimeout(TIMEOUT)
        with Subscriber(f"127.0.0.1:{impostor.getsockname()[1]}", token=TOKEN) as subscriber:
            with impostor.accept()[0] as caller:
                caller.sendall(admission._GREETING + b"x" * 64)
                assert len(caller.makefile("rb").read()) == len(admission._GREETING) + 64
            with pytest.raises(MismatchError, match="another token"):
                subscriber.pull()


def test_silent_and_junk_callers_block_nobody(monkeypatch):
    monkeypatch.setattr(admission, "MOST_CALLERS", 8)
    address = free_address()
    with Publisher(address, token=TOKEN) as publisher, contextlib.ExitStack() as stack:
        callers = []
        for text in [b""] * 12 + [b"GET / HTTP/1.1\r\n" * 9, admission._GREETING, b"\xff" * 999]:
            callers.append(stack.enter_context(socket.create_connection(parse_address(address), 5)))
            callers[-1].sendall(text)
        with Subscriber(address, token=TOKEN, timeout=5) as subscriber:
            assert update(publisher, subscriber, STATE).tensors["secret_name"][3] == 3
        assert callers[0].recv(1) == b""  # the oldest made room


def test_a_caller_that_trickles_has_one_deadline(monkeypatch):
    monkeypatch.setattr(admission, "ADMISSION_SECONDS", 0.2)
    address = free_address()
    with (
        Publisher(address),
        socket.create_connection(parse_address(address), 5) as slow,
        pytest.raises(ConnectionError),
    ):
        for byte in admission._GREETING + bytes(30):
            slow.send(bytes([byte]))
            time.sleep(0.05)


def admitted(address):
    """A caller that has proved the token, and has asked for a meeting."""
    connection = admission.dial(parse_address(address))
    connection.authenticate(admission.parse_token(TOKEN))
    connection.receive_json()
    preferences = pair.transport_preferences(connection, "auto", False)
    connection.send_json(number=1, name="by hand", preferences=preferences)
    return connection


def test_a_stranger_at_the_meeting_gets_nothing(tmp_path, caplog):
    with Publisher(tmp_path, token=TOKEN) as publisher:
        with contextlib.closing(admitted(tmp_path)) as connection:
            connection.secret = b"a guess"
            with pytest.raises(PeerError, match="left the group"):
                pair.Pair.join(connection, TIMEOUT)
            assert publisher.push(STATE) == 0
        soon(lambda: "a stranger came to the meeting" in caplog.text)


@pytest.mark.parametrize("request_", [b"\xff", b"[" * 100_000, b"[[0]]", b"", None], ids=range(5))
def test_junk_in_place_of_views_drops_that_subscriber(tmp_path, caplog, request_):
    with Publisher(tmp_path, timeout=TIMEOUT, token=TOKEN) as publisher:
        assert publisher.push(STATE) == 0
        with contextlib.closing(admitted(tmp_path)) as connection, ThreadPoolExecutor() as threads:
            ours = pair.Pair.join(connection, TIMEOUT)
            publisher.wait_for(1)
            pushed = threads.submit(publisher.push, STATE)
            assert b"secret_name" in ours.receive()
            if request_ is None:
                ours._pass(np.array([1 << 60], "<u8").view(np.uint8), sending=True)
            else:
                ours.send(request_)
                assert ours.receive()
            assert pushed.result() == 0
            ours.close()
    assert ("past the limit" if request_ is None else "its views were refused") in caplog.text


def test_listening_beyond_loopback_warns_unless_there_is_a_token(monkeypatch, recwarn):
    listen = admission.Listener.__init__

    def pretending(self, address):
        listen(self, ("127.0.0.1", 0))
        self.address = address

    Publisher(free_address()).close()
    monkeypatch.setattr(admission.Listener, "__init__", pretending)
    Publisher("192.0.2.1:5000", token=TOKEN).close()
    assert not recwarn.list
    with pytest.warns(UserWarning, match=r"192\.0\.2\.1:5000 with no token"):
        Publisher("192.0.2.1:5000").close()


def test_a_publisher_that_cannot_link_says_why(tmp_path, monkeypatch):
    def meet(meeting, transport):
        if meeting.rank == 0:
            raise UnsupportedError("it needs torch")
        time.sleep(0.5)
        raise PeerError("nobody came")

    monkeypatch.setattr(pair, "meet", meet)
    with (
        Publisher(tmp_path),
        Subscriber(tmp_path, timeout=TIMEOUT) as subscriber,
        pytest.raises(MismatchError, match="cannot link to this subscriber: it needs torch"),
    ):
        subscriber.pull()


def test_bad_arguments(tmp_path):
    for end in Publisher, Subscriber:
        for bad in {"token": ""}, {"token": 5}, {"timeout": 0}, {"transport": "pigeon"}:
            with pytest.raises((ArgumentError, UnsupportedError), match=next(iter(bad))):
                end(tmp_path, **bad)
        with pytest.raises(ArgumentError, match="no one interface"):
            end("0.0.0.0:5000")
    with pytest.raises(UnsupportedError, match="views must be a function"):
        Subscriber(tmp_path, {"w": np.ones(2)})
    with pytest.raises(UnsupportedError, match=r"must be a collectives\.Group"):
        Publisher(tmp_path, 30)
    for address in tmp_path, free_address():
        with Publisher(address), pytest.raises(ArgumentError, match="in use"):
            Publisher(address)
    with (
        Publisher(tmp_path, transport="shm"),
        Subscriber(tmp_path, transport="gloo") as other,
        pytest.raises(MismatchError, match="transport='shm'"),
    ):
        other.pull()
