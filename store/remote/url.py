"""A remote's URL, which may hold credentials, and so is never shown as it was given."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

from lossbook.store.errors import InputError
from lossbook.store.folder import Store

VARIABLE = "LOSSBOOK_REMOTE"
SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|KEY|CREDENTIAL|CONNECTION_STRING")


@dataclass(frozen=True)
class RemoteUrl:
    name: str  # without login or query
    given: str = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def of(cls, value: "str | os.PathLike[str] | Self") -> Self:
        """No message here quotes the value."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()):
            raise InputError("The remote is empty, or not text. Give a URL such as s3://bucket/prefix, or a folder.")
        if "://" not in text and not re.match(r"[^/]+:", text):
            folder = str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (`Path` raises for an unknown user)
            if "::" in folder:
                raise InputError(
                    "The remote's path holds ::, which fsspec reads as a chain of URLs. Rename the folder."
                )
            return cls(folder, folder)
        protocol, _, rest = text.partition("://")
        login, _, place = rest.rpartition("@")
        if not (rest and re.fullmatch(r"(?:[\w+.-]+::)*[\w+.-]+", protocol)) or re.search(r"[?#]", login):
            raise InputError(
                "The remote is not a URL such as s3://bucket/prefix. In a login or a query, write ? as %3F, "
                "# as %23 and @ as %40. Start a folder that has a colon in its name with ./"
            )
        is_login = not rest.startswith("/")
        return cls(f"{protocol}://{re.split('[?#]', place if is_login else rest)[0]}", text)

    @classmethod
    def chosen(cls, given: "str | os.PathLike[str] | Self | None") -> Self | None:
        """`given`, else `LOSSBOOK_REMOTE`. `none` turns the remote off."""
        value = os.environ.get(VARIABLE) or "none" if given is None else given
        return None if value == "none" else cls.of(value)

    def require_apart(self, store: Store) -> None:
        folder = Path(self.for_fsspec()[0].removeprefix("file://"))
        if self.protocol == "file" and folder.resolve().is_relative_to(store.root):
            raise InputError(f"The remote {self} is in the store itself. Give another folder.")

    @property
    def protocol(self) -> str:
        """Of the last link in a chain, which holds the files."""
        found = re.findall(r"(?:^|::)([\w+.-]+)://", self.given.partition("?")[0])
        return str(found[-1]) if found else "file"

    @property
    def endpoint(self) -> str | None:
        """Two providers may have buckets of one name."""
        return self.for_fsspec()[1].get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL")

    def for_fsspec(self) -> tuple[str, dict[str, Any]]:
        """The URL and its storage options, which the query gives."""
        url, _, query = self.given.partition("?") if "://" in self.given else (self.given, "", "")
        pairs = parse_qsl(query.replace("+", "%2B"))  # a secret may hold a plus, and none holds a space
        options: dict[str, Any] = {name: {"true": True, "false": False}.get(value, value) for name, value in pairs}
        if login := re.search(r"(?<=s3://)([^:/]*):(.*)@", url):  # s3fs would take it for the bucket
            options |= {"key": unquote(login[1]), "secret": unquote(login[2])}
            url = url.replace(login[0], "")
        return unquote(url) if url.startswith("file://") else url, options

    def scrubbed(self, text: str) -> str:
        """A library's message, without anything that may be a credential."""
        url, _, query = self.given.partition("://")[2].partition("?")
        secrets = [*url.rpartition("@")[0].split(":", 1), *(pair.partition("=")[2] for pair in query.split("&"))]
        secrets += [value for name, value in os.environ.items() if SECRET_VARIABLE.search(name) and len(value) > 5]
        text = re.sub(r"(://)\S*@|(?<=\w)\?\S+", r"\1", text)
        for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}" if len(secret) < 4 else re.escape(secret), "***", text)
        return text


def parse_remote(value: Any) -> RemoteUrl | str:
    return "none" if value == "none" else RemoteUrl.of(value)
