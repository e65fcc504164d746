"""A prefix in a bucket of any S3-compatible server. The usual AWS_* settings configure it."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from goldmatrix.core.errors import UnavailableError, UsageError

if TYPE_CHECKING:
    from botocore.exceptions import ClientError
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_BODY_ATTEMPTS = 3


class Bucket:
    """boto3 takes about 0.2 s to import, so it is imported only when a request is made."""

    def __init__(self, url: str, role: str) -> None:
        """``role`` is what messages call it, such as "store"."""
        self._role = role
        self.name, _, prefix = url.partition("://")[2].partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", self.name, re.ASCII) or "?" in prefix or "@" in prefix:
            # The URL is not repeated, since it may hold a password.
            raise UsageError(
                f"the {role} must look like s3://BUCKET/PREFIX. Give the server in AWS_ENDPOINT_URL, "
                "and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self.prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._connecting = threading.Lock()
        self._connected: S3Client | None = None
        self._anonymous = False
        self._down: UnavailableError | None = None

    def __str__(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")

    def objects(self, folder: str = "") -> "dict[str, ObjectTypeDef]":
        """By name. ``folder`` is empty, or ends in a slash. Deeper prefixes are left out."""
        with self.as_unavailable("list"):
            start, pages = self.prefix + folder, self.client().get_paginator("list_objects_v2")
            return {
                item["Key"].removeprefix(start): item
                for page in pages.paginate(Bucket=self.name, Prefix=start, Delimiter="/")
                for item in page.get("Contents", [])
            }

    def download(self, name: str, into: BinaryIO, missing: UnavailableError) -> None:
        from botocore.exceptions import HTTPClientError, IncompleteReadError

        with self.as_unavailable("read", missing):
            # botocore retries a request, but not a body that breaks off.
            for attempts_left in reversed(range(_BODY_ATTEMPTS)):
                body = self.client().get_object(Bucket=self.name, Key=self.prefix + name)["Body"]
                into.seek(0)
                into.truncate()
                try:
                    into.writelines(body.iter_chunks(1 << 20))
                    return
                except (HTTPClientError, IncompleteReadError):
                    if not attempts_left:
                        raise

    def client(self) -> "S3Client":
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        with self._connecting:
            if self._connected is None:
                session = boto3.Session()
                unsigned = os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "true", "yes")
                self._anonymous = unsigned or session.get_credentials() is None
                attempts = os.environ.get("AWS_MAX_ATTEMPTS")
                config = Config(
                    connect_timeout=10,
                    retries=None if attempts else {"mode": "standard", "total_max_attempts": 4},
                    # Many servers refuse the checksums that newer boto3 adds. The signature covers the bytes.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                    s3={"payload_signing_enabled": True},
                )
                if self._anonymous:
                    config = config.merge(Config(signature_version=UNSIGNED))
                self._connected = session.client("s3", config=config)
            return self._connected

    @contextlib.contextmanager
    def as_unavailable(self, verb: str, missing: UnavailableError | None = None) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, ReadTimeoutError

        if self._down:  # waiting for a timeout again for every file would take hours
            raise self._down
        try:
            yield
        except ClientError as error:
            raise self._refusal(error, verb, missing) from None
        except (Boto3Error, BotoCoreError, ValueError) as error:
            cause = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split())).rstrip(".")
            failure = UnavailableError(
                f"can't {verb} the {self._role} {self}: {cause}. Check the AWS_* settings"
            )
            if isinstance(error, ConnectionError | ReadTimeoutError):
                self._down = failure
            raise failure from None

    def _refusal(self, error: "ClientError", verb: str, missing: UnavailableError | None) -> UnavailableError:
        # Only the code is shown: a server's own message can repeat the access key.
        code = error.response.get("Error", {}).get("Code", "no code")
        if missing and code in ("NoSuchKey", "404"):
            return missing
        if code == "NoSuchBucket":
            return UnavailableError(f"the bucket of {self} doesn't exist. Check its name, or create it")
        if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") not in (401, 403):
            return UnavailableError(f"can't {verb} the {self._role} {self}: the server answered {code}")
        who = "without credentials" if self._anonymous else "with these credentials"
        if verb == "read" and code == "AccessDenied":
            code += " (a missing file looks the same without s3:ListBucket)"
        return UnavailableError(
            f"the {self._role} {self} denies access to {verb} {who}: {code}. "
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )


def is_bucket(location: str, role: str) -> bool:
    """Otherwise ``location`` is a folder."""
    scheme, separator, _ = location.partition("://")
    if scheme.lower() == "file" or not (separator or re.match(r"\s*s3[:/]", location, re.IGNORECASE)):
        return False
    if scheme.lower() != "s3" or not separator:
        raise UsageError(
            f"the {role} must be s3://BUCKET/PREFIX or a folder. Give a server's address in AWS_ENDPOINT_URL."
        )
    return True


def folder_at(location: str, relative_to: Path) -> Path:
    return relative_to / Path(location.partition("://")[2] or location).expanduser()
