"""Storage in an S3 bucket. boto3 finds the credentials, region and endpoint; obstore makes the requests."""

import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from edcap_dist.core.errors import InputError
from edcap_dist.store.locations.location import Location

if TYPE_CHECKING:
    from obstore.store import S3Store

# How long a throttled or failing request is tried again, with exponential backoff.
_PATIENT_SECONDS, _IMPATIENT_SECONDS = 90.0, 3.0
_CREATE_PAUSE_SECONDS = 0.1
_URL = re.compile(r"s3://([A-Za-z0-9._-]+)(/[^?#\x00-\x1f]*)?", re.IGNORECASE)
_REFUSALS = {
    "301": "the bucket is in another region; set AWS_REGION",
    "400": "the server does not accept the request; check AWS_REGION and the credentials",
    "401": "the credentials are not accepted",
    "403": "the credentials are not accepted, or do not allow this",
    "404": "there is no such bucket",
}
_connecting = threading.Lock()


@dataclass(frozen=True)
class BucketLocation(Location):
    """An object, or a prefix of objects. Only a patient location retries a failing request for long."""

    bucket: str
    key: str
    patient: bool = True

    _requests_at_once = 32

    @staticmethod
    def of(url: str) -> "BucketLocation":
        # The URL is never repeated in an error: it may hold a secret.
        if (match := _URL.fullmatch(url)) is None:
            raise InputError(
                "A store is a folder, or a string like s3://bucket/name with no password, port or query. Credentials"
                " go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a server's address in AWS_ENDPOINT_URL."
            )
        parts = [part for part in (match[2] or "").split("/") if part]
        if {".", ".."} & set(parts):
            raise InputError("An s3:// URL cannot have . or .. among its folders.")
        return BucketLocation(match[1], "/".join(parts))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "BucketLocation":
        return replace(self, key=f"{self.key}/{name}".strip("/"))

    @property
    def parent(self) -> "BucketLocation":
        return replace(self, key=self.key.rpartition("/")[0])

    @property
    def impatient(self) -> "BucketLocation":
        return replace(self, patient=False)

    def read(self) -> bytes | None:
        return self._request("read", lambda client: bytes(client.get(self.key).bytes()), may_be_absent=True)

    def exists(self) -> bool:
        # Not GET, which SeaweedFS answers for a folder too.
        if not self.key:
            return False
        return bool(self._request("read", lambda client: client.head(self.key), may_be_absent=True))

    def names(self) -> list[str]:
        listing = self._request("read", lambda client: client.list_with_delimiter(self.key))
        keys = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        # S3's console marks a folder with an empty object of the folder's own name.
        return [key.rpartition("/")[2] for key in keys if key != self.key]

    def write(self, content: bytes) -> None:
        self._request("write to", lambda client: client.put(self.key, content, use_multipart=False))

    def create(self, content: bytes) -> bool:
        is_new = self._request("write to", lambda client: _create(client, self.key, content))
        return is_new or self.read() == content

    def delete(self) -> None:
        self._request("remove", lambda client: client.delete(self.key), may_be_absent=True)

    def delete_all(self) -> None:
        entries = self._request("read", lambda client: client.list(self.key).collect())
        self.each(lambda entry: replace(self, key=entry["path"]).delete(), entries)

    def _request(self, verb: str, send: Callable[["S3Store"], Any], may_be_absent: bool = False) -> Any:
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.exceptions import BaseError

        settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
        try:
            with _connecting:
                clients = _clients(self.bucket, settings)
            return send(clients[self.patient])
        except InputError:
            raise
        except (BaseError, BotoCoreError, ClientError, OSError, ValueError) as error:
            if may_be_absent and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                return None
            failure = self._explained(verb, error)
        # Raised out here, so that it has no link to the original, in which a server may quote the credentials.
        raise failure

    def _explained(self, verb: str, error: Exception) -> Exception:
        from obstore.exceptions import GenericError

        status, code = _status(error), re.search(r"<Code>([A-Za-z]+)</Code>", str(error))
        answer = f"{status} {code[1]}" if code else status
        if status in _REFUSALS:
            return InputError(f"Could not {verb} {self}: {_REFUSALS[status]} ({answer}).")
        if status:
            return self._failure(verb, f"the server keeps answering {answer}")
        if isinstance(error, GenericError):
            return self._failure(verb, "the server cannot be reached; check the network and AWS_ENDPOINT_URL")
        return InputError(f"Could not {verb} {self}: the AWS settings are wrong ({type(error).__name__}).")


def _create(client: "S3Store", key: str, content: bytes) -> bool:
    from obstore.exceptions import AlreadyExistsError, GenericError

    deadline = time.monotonic() + _PATIENT_SECONDS
    while True:
        try:
            client.put(key, content, mode="create")
            return True
        except AlreadyExistsError:
            return False
        except GenericError as error:
            # obstore does not repeat a conditional request whose answer was lost. Comparing contents makes it safe.
            if _status(error) or time.monotonic() > deadline:
                raise
        time.sleep(_CREATE_PAUSE_SECONDS)


def _status(error: Exception) -> str | None:
    """The HTTP status, if the server answered."""
    if "Received redirect without LOCATION" in str(error):
        return "301"
    match = re.search(r"status code: (\d{3})", str(error))
    return match[1] if match else None


@lru_cache(maxsize=8)
def _clients(bucket: str, settings: tuple[tuple[str, str], ...]) -> dict[bool, "S3Store"]:
    """A patient and an impatient client, made anew when the AWS_ variables change."""
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    session = boto3.Session(region_name=dict(settings).get("AWS_REGION"))
    if session.get_credentials() is None:
        raise InputError(
            f"There are no credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY,"
            " or AWS_PROFILE, on every node."
        )
    # boto3 renews temporary credentials when they have ten minutes left.
    credentials = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
    credentials()  # An expired login fails here by its own name, and not later as a failed request.
    endpoint = session.client("s3").meta.endpoint_url
    clients = {
        patient: S3Store(
            bucket,
            endpoint=endpoint.rstrip("/"),
            credential_provider=credentials,
            disable_bulk_delete=True,  # which some servers lack
            client_options={"allow_http": True, "timeout": timedelta(seconds=60 if patient else 10)},
            retry_config={
                "max_retries": 100,
                "retry_timeout": timedelta(seconds=seconds),
                "backoff": {
                    "init_backoff": timedelta(milliseconds=25),
                    "max_backoff": timedelta(seconds=seconds / 8),
                },
            },
        )
        for patient, seconds in ((True, _PATIENT_SECONDS), (False, _IMPATIENT_SECONDS))
    }
    # A mistyped endpoint should fail in seconds. Any answer shows that there is a server.
    try:
        clients[False].head("zarr.json")
    except (BaseError, FileNotFoundError) as error:
        if not _status(error):
            raise
    return clients
