from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossbook import InputError
from lossbook.store.remote.url import RemoteUrl

FORMS = ["s3://me:{}@team/x", "ftp://me:{}@team/x", "s3://team/x?secret={}", "simplecache::s3://me:{}@team/x"]


@given(st.sampled_from(FORMS), st.text("ab/+:@?#%&=", max_size=6), st.booleans())
def test_a_password_is_never_shown_however_it_is_spelled(form, odd, is_quoted):
    password = f"hunter{odd}sesame"
    text = form.format(quote(password, safe="") if is_quoted else password)
    try:
        url = RemoteUrl.of(text)
    except InputError as error:
        assert not is_quoted
        shown = str(error)
    else:
        shown = f"{url} {url!r} {url.scrubbed(f'Could not open {text}')}"
        assert url.name.endswith("://team/x")
    assert "hunter" not in shown and "sesame" not in shown


def test_a_login_and_a_query_become_storage_options():
    url = RemoteUrl.of("s3://me:a/b+c%40@team/x?endpoint_url=http://127.0.0.1:9&anon=false&token=t+u")
    options = {"key": "me", "secret": "a/b+c@", "endpoint_url": "http://127.0.0.1:9", "anon": False, "token": "t+u"}
    assert url.for_fsspec() == ("s3://team/x", options)


def test_a_folder_is_never_taken_for_another():
    assert RemoteUrl.of(Path("/team/a b").as_uri()).for_fsspec() == ("file:///team/a b", {})
    assert RemoteUrl.of("/team/a%20b?c").for_fsspec() == ("/team/a%20b?c", {})
    assert RemoteUrl.of("~no-such-user/x").name.endswith("/~no-such-user/x")
    with pytest.raises(InputError, match="chain"):
        RemoteUrl.of("./a::b")


def test_a_librarys_message_loses_the_environments_secrets_too(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "sesame-token")
    assert RemoteUrl.of("s3://team").scrubbed("Invalid header b'sesame-token'") == "Invalid header b'***'"
