"""The cache that all of a node's sandboxes share."""

import hashlib
import os
import subprocess

import packages
import pytest
from e2b import ALL_TRAFFIC
from e2e import MIB, eventually
from internet import ACCOUNT, PROXY_PORT
from native import OTHER, PUBLIC
from packages import HOST

KEPT = "h.cache-control=max-age=600"


def publish(internet, name, size):
    (internet.files / name).write_bytes(content := os.urandom(size))
    return hashlib.sha256(content).hexdigest() + "  -\n"


def cached_bytes(native):
    return sum(file.stat().st_size for file in (native.data / "packages").iterdir())


def test_real_package_managers_fetch_each_package_once(internet, guest_with):
    cargo = subprocess.check_output(["rustup", "which", "cargo"], text=True).strip()
    apt = "-o Dir=$PWD/apt -o APT::Sandbox::User=root -o Dir::State::status=/dev/null"
    script = f"""
        pip install -q --disable-pip-version-check --target pip -i https://{HOST}/python greeting
        python pip/greeting.py
        uv pip install -q --python $(which python) --target uv -i https://{HOST}/python greeting
        python uv/greeting.py
        echo '{{}}' >package.json; npm install --silent --no-audit --registry https://{HOST}/npm greeting
        node node_modules/greeting
        mkdir src; touch src/lib.rs
        printf '[package]\\nname="a"\\n[dependencies]\\ngreeting={{version="1",registry="r"}}' >Cargo.toml
        (export PATH={os.path.dirname(cargo)}:$PATH
         CARGO_REGISTRIES_R_INDEX=sparse+https://{HOST}/cargo/ cargo fetch -q); ls .cargo/registry/src/*
        mkdir -p apt/etc/apt/preferences.d apt/var/lib/apt/lists/partial apt/var/cache/apt
        echo 'deb [trusted=yes] http://{HOST}/debian ./' >apt/etc/apt/sources.list
        echo "Dir \\"$PWD/apt\\";" >apt.conf; export APT_CONFIG=$PWD/apt.conf
        apt-get -qq {apt} update; apt-get -qq {apt} download greeting; ls *.deb
    """
    said = "hello from pip\nhello from pip\nhello from npm\ngreeting-1.0.0\ngreeting_1.0_all.deb\n"
    paths = [packages.WHEEL, packages.TARBALL, packages.CRATE, packages.DEB]

    def downloads():
        return [
            sum((seen.method, seen.path) == ("GET", path) for seen in internet.requests) for path in paths
        ]

    assert guest_with().run(script) == said
    assert 0 not in downloads()
    internet.forget()
    assert guest_with().run(script) == said
    assert downloads() == [0] * 4, internet.requests


def test_those_who_ask_at_once_share_one_download_and_a_slow_or_dead_one_holds_up_nobody(
    internet, guest_with
):
    digest, url = publish(internet, "large", 24 * MIB), f"'https://{HOST}/large?stall=shared'"
    first, second = guest_with(), guest_with()
    unread = first.start(f"exec curl -s {url}")
    eventually(lambda: internet.count("/large"))
    many = second.start(f"for _ in $(seq 20); do (curl -s {url} | sha256sum) & done; wait")
    eventually(lambda: len(second.log("request")) == 20)
    first.sandbox.kill()
    internet.release("shared")
    assert many.communicate()[0] == digest * 20 and internet.count("/large") == 1
    with unread:
        unread.kill()
    eventually(lambda: [entry["source"] for entry in second.log("request")] == ["cache"] * 20)


def test_it_follows_the_rules_of_http_and_lasts_through_a_restart(native, internet, guest_with):
    guest = guest_with()
    for number, (query, is_kept) in enumerate(
        [
            (KEPT, True),
            (f"{KEPT}&h.vary=accept-encoding&h.set-cookie=a=b", True),
            ("", False),
            ("h.cache-control=no-store", False),
            ("h.cache-control=private,max-age=600", False),
            ("h.cache-control=max-age=600,s-maxage=0", False),
            (f"{KEPT}&h.age=700", False),
            (f"{KEPT}&h.vary=user-agent", False),
            (f"{KEPT}&status=500", False),
        ]
    ):
        first, second = (guest.curl(f"'https://{HOST}/count/{number}?{query}'") for _ in range(2))
        assert (first == second) == is_kept, query
    assert (
        "set-cookie"
        not in guest.curl(f"-i 'https://{HOST}/count/1?{KEPT}&h.vary=accept-encoding&h.set-cookie=a=b'")[1]
    )

    (internet.files / "index").write_text("old")
    url, again = f"https://{HOST}/index", "-H 'Cache-Control: max-age=0'"
    assert guest.curl(f"--etag-save tag {url}") == guest.curl(f"{again} {url}") == (200, "old")
    assert [seen.method for seen in internet.requests[-2:]] == ["GET", "revalidated"]
    assert guest.curl(f"--etag-compare tag {url}") == (304, "")
    (internet.files / "index").write_text("new")
    assert [guest.curl(url), guest.curl(f"{again} {url}")] == [(200, "old"), (200, "new")]

    eventually(lambda: len(list(native.data.glob("packages/*.json"))) == 3)
    (native.data / "packages/stray").write_text("left by a crash")
    native.restart_server()
    internet.forget()
    assert guest.curl(url) == (200, "new") and internet.requests == []
    assert not (native.data / "packages/stray").exists()


def test_no_sandbox_gets_what_anothers_credentials_or_proxy_fetched_and_none_can_poison_it(
    internet, guest_with
):
    proxy = {"address": f"proxy.test:{PROXY_PORT}", "username": ACCOUNT[0], "password": ACCOUNT[1]}
    plain, victim, proxied = guest_with(), guest_with(), guest_with(egressProxy=proxy)
    ruled = guest_with(rules={HOST: [{"transform": {"headers": {"x-key": "theirs"}}}]})
    for number, (guest, flags) in enumerate(
        [
            *(
                (plain, f"-H '{name}: theirs'")
                for name in ["Authorization", "Cookie", "X-Key", "X-Forwarded-Host"]
            ),
            (plain, "-A theirs"),
            (plain, "-H 'Accept: theirs'"),
            (plain, "-X GET -d theirs"),
            (ruled, ""),
            (proxied, "-A theirs"),
        ]
    ):
        url = f"'https://{HOST}/echo/{number}?h.cache-control=public,max-age=600'"
        assert guest.curl(f"{flags} {url}")[0] == 200
        seen = victim.echo(url)
        assert "theirs" not in seen.values() and seen["body"] == hashlib.sha256().hexdigest(), flags

    # The address that a guest dials has no say in what is kept under a name.
    assert plain.curl(f"--connect-to ::{HOST}:80 -H 'Host: other.test' 'http://{HOST}/count/x?{KEPT}'") == (
        200,
        "1",
    )
    assert victim.curl(f"'http://{HOST}/count/x?{KEPT}'") == (200, "2")


def test_it_gives_nothing_that_a_policy_denies(internet, guest_with):
    url = f"'https://{HOST}/count/policy?{KEPT}'"
    assert guest_with().curl(url) == (200, "1")
    assert guest_with(denyOut=[ALL_TRAFFIC], allowOut=[HOST]).curl(url) == (200, "1")
    for network in [
        {"denyOut": [ALL_TRAFFIC], "allowOut": ["other.test"]},
        {"denyOut": [ALL_TRAFFIC], "allowOut": ["other.test", OTHER, "8.8.8.8"], "rules": {"api.test": []}},
        {"denyOut": [PUBLIC], "rules": {"api.test": []}},
        {"denyOut": [PUBLIC]},
    ]:
        guest = guest_with(**network)
        assert [guest.curl(f"{flags} {url}") for flags in ["", f"--resolve {HOST}:443:{OTHER}"]] == [None] * 2


@pytest.mark.parametrize("settings", [{"AENV_PACKAGE_CACHE_SIZE": "8M", "AENV_UPSTREAM_TIMEOUT": "2"}])
def test_it_stays_within_its_bound_and_what_does_not_fit_goes_past(native, internet, guest_with):
    guest = guest_with()
    for number, size in enumerate([3, 3, 3, 3, 9]):
        digest = publish(internet, f"file{number}", size * MIB)
        assert guest.run(f"curl -s https://{HOST}/file{number} | sha256sum") == digest
        assert 0 < cached_bytes(native) <= 8 * MIB
    guest.run(f"curl -s https://{HOST}/file3 https://{HOST}/file0 | wc -c")
    assert [internet.count(path) for path in ["/file3", "/file0"]] == [1, 2]

    endless = f"curl -s --http1.1 'https://{HOST}/endless?{KEPT}' | head -c 20M | wc -c"
    assert int(guest.run(endless)) <= 4 * MIB and int(guest.run(endless)) == 20 * MIB
    assert guest.curl(f"-o /dev/null 'https://{HOST}/file1?stall=forever'") is None
    errors = eventually(
        lambda: [entry["error"] for entry in guest.log("request") if entry["error"]], lambda found: found[1:]
    )
    assert "has no room" in errors[0] and "sent nothing for 2 s" in errors[1]
    assert cached_bytes(native) <= 8 * MIB


def test_a_program_that_does_not_trust_the_node_goes_past_it_at_its_next_try(guest_with):
    guest = guest_with()
    fetch = f"--cacert {guest.real} https://{HOST}/count/own-store"
    assert guest.curl(fetch) is None
    assert eventually(lambda: guest.curl(fetch)) == (200, "1")


def test_a_connection_that_a_client_turns_out_not_to_need_is_no_distrust(guest_with):
    guest, fetch = guest_with(), f"'https://{HOST}/count/raced?{KEPT}'"
    assert guest.curl(fetch) == (200, "1")
    guest.run(f"openssl s_client {HOST}:443 </dev/null")
    assert [guest.curl(fetch) for _ in range(3)] == [(200, "1")] * 3


@pytest.mark.parametrize("settings", [{"AENV_PACKAGE_CACHE_SIZE": "8M"}])
def test_a_guest_that_asks_for_much_and_finishes_nothing_leaves_half_to_the_others(internet, guest_with):
    hog, other = guest_with(), guest_with()
    publish(internet, "hogged", 2 * MIB - 50_000)
    digest, wanted = publish(internet, "wanted", 3 * MIB), f"curl -s https://{HOST}/wanted | sha256sum"
    assert other.run(wanted) == digest
    hogs = [hog.start(f"exec curl -so /dev/null 'https://{HOST}/hogged?stall=hog&{n}'") for n in range(6)]
    eventually(lambda: internet.count("/hogged") == 6)
    internet.release("hog")
    assert [process.communicate()[0] for process in hogs] == [""] * 6
    assert other.run(wanted) == digest and internet.count("/wanted") == 1
