"""A store in a bucket of any S3-compatible server. The usual AWS_* settings configure it."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.store.base import ListedPack, file_name, missing, pack_named

if TYPE_CHECKING:
    from botocore.exceptions import ClientError
    from mypy_boto3_s3 import S3Client

_BODY_ATTEMPTS = 3
_MARK = "goldmatrix-mark"


class S3Store:
    """boto3 takes about 0.2 s to import, so it is imported only when a request is made."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", self._bucket, re.ASCII) or "?" in prefix or "@" in prefix:
            # The URL is not repeated, since it may hold a password.
            raise UsageError(
                "the store must look like s3://BUCKET/PREFIX. Give the server in AWS_ENDPOINT_URL, "
                "and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._connecting = threading.Lock()
        self._connected: S3Client | None = None
        self._anonymous = False
        self._down: UnavailableError | None = None

    def __str__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}".rstrip("/")

    def _key(self, pack: str) -> str:
        return self._prefix + file_name(pack)

    def check(self) -> None:
        with self._as_unavailable("list", ""):
            self._client().list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def download(self, pack: str, into: BinaryIO) -> None:
        from botocore.exceptions import HTTPClientError, IncompleteReadError

        with self._as_unavailable("read", pack):
            # botocore retries a request, but not a body that breaks off.
            for attempts_left in reversed(range(_BODY_ATTEMPTS)):
                body = self._client().get_object(Bucket=self._bucket, Key=self._key(pack))["Body"]
                into.seek(0)
                into.truncate()
                try:
                    into.writelines(body.iter_chunks(1 << 20))
                    return
                except (HTTPClientError, IncompleteReadError):
                    if not attempts_left:
                        raise

    def upload(self, pack: str, file: Path, mark: str) -> None:
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(multipart_threshold=64 << 20, multipart_chunksize=64 << 20, use_threads=False)
        with self._as_unavailable("write", pack), file.open("rb") as source:
            key, extra = self._key(pack), {"Metadata": {_MARK: mark}}
            self._client().upload_fileobj(source, self._bucket, key, ExtraArgs=extra, Config=config)

    def mark_of(self, pack: str) -> str | None:
        from botocore.exceptions import ClientError

        with self._as_unavailable("reach", pack):
            try:
                found = self._client().head_object(Bucket=self._bucket, Key=self._key(pack))
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status == 404:
                    return None
                if status in (400, 401, 403):  # without s3:ListBucket, a missing pack looks like this
                    return ""
                raise
        return {name.lower(): value for name, value in found["Metadata"].items()}.get(_MARK, "")

    def holdings(self) -> list[ListedPack]:
        with self._as_unavailable("list", ""):
            # The delimiter leaves out deeper prefixes, which are other stores.
            pages = self._client().get_paginator("list_objects_v2")
            return [
                ListedPack(pack, item["Size"], item["LastModified"])
                for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
                for item in page.get("Contents", [])
                if (pack := pack_named(item["Key"].removeprefix(self._prefix)))
            ]

    def delete(self, pack: str) -> None:
        # One at a time, since older servers refuse the checksum of a request for several.
        with self._as_unavailable("delete from", pack):
            self._client().delete_object(Bucket=self._bucket, Key=self._key(pack))

    def _client(self) -> "S3Client":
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
    def _as_unavailable(self, verb: str, pack: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, ReadTimeoutError

        if self._down:  # waiting for a timeout again for every pack would take hours
            raise self._down
        try:
            yield
        except ClientError as error:
            raise self._refusal(error, verb, pack) from None
        except (Boto3Error, BotoCoreError, ValueError) as error:
            cause = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split())).rstrip(".")
            failure = UnavailableError(f"can't {verb} the store {self}: {cause}. Check the AWS_* settings")
            if isinstance(error, ConnectionError | ReadTimeoutError):
                self._down = failure
            raise failure from None

    def _refusal(self, error: "ClientError", verb: str, pack: str) -> UnavailableError:
        # Only the code is shown: a server's own message can repeat the access key.
        code = error.response.get("Error", {}).get("Code", "no code")
        if code in ("NoSuchKey", "404"):
            return missing(self, pack)
        if code == "NoSuchBucket":
            return UnavailableError(f"the bucket of {self} doesn't exist. Check its name, or create it")
        if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") not in (401, 403):
            return UnavailableError(f"can't {verb} the store {self}: the server answered {code}")
        who = "without credentials" if self._anonymous else "with these credentials"
        if verb == "read" and code == "AccessDenied":
            code += " (a missing pack looks the same without s3:ListBucket)"
        return UnavailableError(
            f"the store {self} denies access to {verb} {who}: {code}. "
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )
