"""Asks a registry which image a tag points to. Apptainer could only tell by downloading the image."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from goldmatrix.core.errors import UnavailableError
from goldmatrix.runtimes.engines.base import content_id
from goldmatrix.runtimes.engines.names import qualified, repository_of

if TYPE_CHECKING:
    from requests import Response, Session

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_SECONDS = 10


class Published(NamedTuple):
    digest: str
    content: str


def look_up(name: str) -> Published:
    """``name`` must not contain a digest."""
    import requests
    from docker.errors import DockerException

    repository = repository_of(name)
    host, _, path = repository.partition("/")
    tag = qualified(name).removeprefix(repository).removeprefix(":") or "latest"
    scheme = "http" if os.environ.get("APPTAINER_NO_HTTPS", "").lower() in ("1", "true") else "https"
    url = f"{scheme}://{'registry-1.docker.io' if host == 'docker.io' else host}/v2/{path}"
    try:
        with requests.Session() as session:
            session.headers["Accept"] = ", ".join(_MANIFESTS)
            challenge = session.head(f"{url}/manifests/{tag}", timeout=_SECONDS)
            if challenge.status_code == 401:
                _log_in(session, challenge, host)
            answer = _get(session, f"{url}/manifests/{tag}")
            manifest = answer.json()
            if "manifests" in manifest:
                manifest = _get(session, f"{url}/manifests/{_for_this_machine(manifest)}").json()
            image = _get(session, f"{url}/blobs/{manifest['config']['digest']}").json()
            content = content_id(image["rootfs"]["diff_ids"], image.get("config") or {})
            return Published(answer.headers["Docker-Content-Digest"], content)
    except (requests.RequestException, DockerException, LookupError) as error:
        raise UnavailableError(f"can't look up {name} in its registry ({type(error).__name__})") from None


def _get(session: "Session", url: str, **options: Any) -> "Response":
    answer = session.get(url, timeout=_SECONDS, **options)
    answer.raise_for_status()
    return answer


def _for_this_machine(index: Mapping[str, Any]) -> str:
    platforms = {
        (entry["platform"]["os"], entry["platform"]["architecture"]): str(entry["digest"])
        for entry in reversed(index["manifests"])
        if "platform" in entry
    }
    return platforms["linux", _ARCHITECTURES.get(platform.machine(), platform.machine())]


def _log_in(session: "Session", challenge: "Response", host: str) -> None:
    from requests.utils import parse_dict_header

    kind, _, fields = challenge.headers["WWW-Authenticate"].partition(" ")
    if kind.lower() == "basic":
        session.auth = _login_for(host)
        return
    asked = parse_dict_header(fields)
    token = _get(session, str(asked.pop("realm")), params=asked, auth=_login_for(host)).json()
    session.headers["Authorization"] = f"Bearer {token.get('token') or token['access_token']}"


def _login_for(host: str) -> tuple[str, str] | None:
    """The login that Apptainer would use: from its variables, from its own file, or from Docker's."""
    from docker.auth import load_config

    if user := os.environ.get("APPTAINER_DOCKER_USERNAME"):
        return user, os.environ.get("APPTAINER_DOCKER_PASSWORD", "")
    own = Path(os.environ.get("APPTAINER_CONFIGDIR", "~/.apptainer"), "docker-config.json").expanduser()
    found = load_config(str(own)).resolve_authconfig(host) or {}
    login = {key.lower(): value for key, value in found.items()}
    return (login["username"], login["password"]) if login.get("username") else None
