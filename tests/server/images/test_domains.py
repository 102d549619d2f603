"""Which URLs an entry of --allowed-media-domains covers. Nothing here opens a connection."""

import pytest
from yarl import URL

from nybble import NybbleError
from nybble.server.images.domains import check_domains, covers


@pytest.mark.parametrize(
    ("domain", "covered", "others"),
    [
        (
            "A.test",
            ["http://a.test", "https://a.TEST.:443/x"],
            ["http://a.test:81", "http://ba.test", "http://b.a.test"],
        ),
        (
            "*.a.test",
            ["http://b.a.test", "https://c.b.a.test"],
            ["http://a.test", "http://ba.test", "http://b.a.test.c"],
        ),
        ("a.test:443", ["https://a.test"], ["http://a.test", "https://a.test:444"]),
        ("bücher.test", ["http://xn--bcher-kva.test"], ["http://bucher.test"]),
        ("[::1]:81", ["http://[0::1]:81"], ["http://[::1]"]),
    ],
)
def test_what_an_entry_covers(domain, covered, others):
    assert check_domains([domain]) == [domain]
    assert [url for url in covered + others if covers(domain, URL(url))] == covered


@pytest.mark.parametrize(
    "domain", ["*", "", "http://a.test", "a.test/x", "a*.test", "a.test:0", "a.test:99999", 3]
)
def test_what_is_no_entry(domain):
    with pytest.raises(NybbleError, match="is not a host such as"):
        check_domains([domain])
