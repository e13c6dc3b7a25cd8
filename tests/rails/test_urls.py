import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotbrdma._rails.url import parse


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("  TCP://Host-A:80/ \n", "tcp://host-a:80"),
        ("tcp://10.0.0.1", "tcp://10.0.0.1:7471"),
        ("tcp://[FE80::0:1%eth0]:5", "tcp://[fe80::1%eth0]:5"),
        ("tcp://[fe80::1%25eth0]:5", "tcp://[fe80::1%eth0]:5"),
        ("tcp://h:1/?Source=10.0.0.2&checksum=OFF/", "tcp://h:1?checksum=off&source=10.0.0.2"),
        ("SHM://Name/", "shm://Name"),
    ],
)
def test_harmless_variations_are_the_same_url(typed, meant):
    assert str(parse(typed)) == meant


@pytest.mark.parametrize(
    "typed",
    [
        "udp://h:1",
        "tcp:/h:1",
        "tcp://",
        "tcp://h:port",
        "tcp://h:65536",
        "tcp://::1:5",
        "tcp://a..b:5",
        "tcp://h:1/path",
        "tcp://h:1?sorce=x",
        "tcp://h:1?source=x",
        "tcp://h:1?checksum=maybe",
        "shm://",
        "shm://" + "n" * 81,
        "shm://a?b=c",
    ],
)
def test_a_wrong_url_is_shown_the_right_form(typed):
    with pytest.raises(ValueError, match=r"tcp://HOST:PORT|shm://NAME"):
        parse(typed)


@given(
    st.sampled_from(["tcp://", "shm://", "tcp://[", "tcp://h:1?interface="]), st.text(max_size=20)
)
def test_any_text_is_refused_or_survives_printing(prefix, rest):
    try:
        url = parse(prefix + rest)
    except ValueError:
        return
    assert parse(str(url)) == url
