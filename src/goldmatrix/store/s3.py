"""A store of packs in an S3 bucket."""

from pathlib import Path
from typing import BinaryIO

from goldmatrix.store.base import ListedPack, file_name, missing, pack_named
from goldmatrix.store.bucket import Bucket

_MARK = "goldmatrix-mark"


class S3Store:
    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url, "store")

    def __str__(self) -> str:
        return str(self._bucket)

    def _key(self, pack: str) -> str:
        return self._bucket.prefix + file_name(pack)

    def check(self) -> None:
        bucket = self._bucket
        with bucket.as_unavailable("list"):
            bucket.client().list_objects_v2(Bucket=bucket.name, Prefix=bucket.prefix, MaxKeys=1)

    def download(self, pack: str, into: BinaryIO) -> None:
        self._bucket.download(file_name(pack), into, missing(self, pack))

    def upload(self, pack: str, file: Path, mark: str) -> None:
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(multipart_threshold=64 << 20, multipart_chunksize=64 << 20, use_threads=False)
        bucket, extra = self._bucket, {"Metadata": {_MARK: mark}}
        with bucket.as_unavailable("write"), file.open("rb") as source:
            bucket.client().upload_fileobj(
                source, bucket.name, self._key(pack), ExtraArgs=extra, Config=config
            )

    def mark_of(self, pack: str) -> str | None:
        from botocore.exceptions import ClientError

        with self._bucket.as_unavailable("reach"):
            try:
                found = self._bucket.client().head_object(Bucket=self._bucket.name, Key=self._key(pack))
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status == 404:
                    return None
                if status in (400, 401, 403):  # without s3:ListBucket, a missing pack looks like this
                    return ""
                raise
        return {name.lower(): value for name, value in found["Metadata"].items()}.get(_MARK, "")

    def holdings(self) -> list[ListedPack]:
        return [
            ListedPack(pack, item["Size"], item["LastModified"])
            for name, item in self._bucket.objects().items()
            if (pack := pack_named(name))
        ]

    def delete(self, pack: str) -> None:
        # One at a time, since older servers refuse the checksum of a request for several.
        with self._bucket.as_unavailable("delete from"):
            self._bucket.client().delete_object(Bucket=self._bucket.name, Key=self._key(pack))
