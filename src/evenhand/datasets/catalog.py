"""The catalog of public data sets, whose files are downloaded on first use and verified by checksum."""

import hashlib
import http.client
import io
import os
import urllib.request
import zipfile
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path
from pydantic import RootModel

from evenhand.datasets.toml_files import RESOURCES_DIRECTORY, load_toml
from evenhand.errors import EvenhandError, InputError, get_first_line
from evenhand.utils import progress
from evenhand.utils.files import write_file
from evenhand.utils.validation import StrictModel

_DOWNLOAD_TIMEOUT_SECONDS = 15


class CatalogFile(StrictModel):
    sha256: str | None = None
    blob: str | None = None  # The git object id, for a file without `sha256`.
    archive: str | None = None  # The name of the zip file that contains the file.

    def has_checksum_of(self, content: bytes) -> bool:
        if self.sha256:
            return hashlib.sha256(content).hexdigest() == self.sha256
        return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest() == self.blob


class CatalogEntry(StrictModel):
    """One data set. A gated one has no `files`, and its `base_url` is the page on which to apply for access."""

    title: str
    directory: str
    base_url: str
    licence: str
    citation: str
    files: dict[str, CatalogFile]

    def get_path(self, file_name: str) -> Path:
        return get_data_directory() / self.directory / file_name

    def fetch_file(self, file_name: str) -> Path:
        """Return the path of a file with a verified checksum, and download it first if it is missing."""
        path = self.get_path(file_name)
        if not path.exists():
            self._download_file(file_name)
        elif not self.files[file_name].has_checksum_of(path.read_bytes()):
            raise InputError(
                f"{path} is not the published file: its checksum differs. Delete it to download it again, or use it "
                "with `benchmarks='NAME=PATH'`."
            )
        return path

    def build_gated_dataset_error(self, benchmark_name: str) -> InputError:
        return InputError(
            f"{self.title} is available on application only. Apply at {self.base_url}, then use "
            f"`benchmarks='{benchmark_name}=PATH'`."
        )

    def _download_file(self, file_name: str) -> None:
        path, file = self.get_path(file_name), self.files[file_name]
        url, archive_member = self.base_url + (file.archive or file_name), f"{self.directory}/{file_name}"
        source = f"{archive_member} from {url}" if file.archive else url
        hint = f"Put {source} at {path}, or set EVENHAND_DATA to a directory that has it."
        try:
            with (
                progress.track_stage(f"Downloading {self.title}"),
                urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response,
            ):
                content = response.read()
            if file.archive:
                content = zipfile.ZipFile(io.BytesIO(content)).read(archive_member)
            if not file.has_checksum_of(content):
                raise EvenhandError(f"The download of {self.title} has the wrong checksum. {hint}")
            write_file(path, content)
        except (OSError, http.client.HTTPException, zipfile.BadZipFile, KeyError) as error:
            raise EvenhandError(f"Cannot download {self.title} ({get_first_line(error)}). {hint}") from error


def get_data_directory() -> Path:
    return Path(os.environ.get("EVENHAND_DATA") or user_cache_path("evenhand")).expanduser()


@cache
def load_catalog() -> dict[str, CatalogEntry]:
    return load_toml(RootModel[dict[str, CatalogEntry]], RESOURCES_DIRECTORY / "catalog.toml").root
