"""Keeps secrets out of logs, images and workers."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"^AWS_|^MINIO_|SECRET|PASSW|CREDENTIAL|(^|_)(TOKEN|KEY|JWT|AUTH|APIKEY|PASS|PAT)S?(_|$)|_PWD$", re.I
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")
_URL_QUERY = re.compile(r"""(://[^\s?]*\?)[^\s'"]+""")  # as of a presigned URL


def without_logins(text: str) -> str:
    return _URL_QUERY.sub(r"\1***", _URL_WITH_LOGIN.sub("://***@", text))


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if not _SECRET_NAME.search(name) and not _URL_WITH_LOGIN.search(value)
    }
