"""The Debian packages that hold the music, and how to unpack them without installing them."""

import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO

from mert_plugin.core.errors import UserError

ARCHIVES = (".zip", ".pk3")  # some games keep their music in these
LEAST_MUSIC_BYTES = 400 * 1024  # smaller files are jingles and sound effects

# Each package, and the pattern of its music files. None is in the song suite or in the soundtrack task.
PRETRAINING = {
    "0ad-data": "*/audio/music/*.ogg",
    "ardentryst": "*/Music/*.ogg",
    "asc-music": "*.mp3",
    "berusky2-data": "*/music/*.ogg",
    "btanks-data": "*/tunes/*.ogg",
    "drascula-music": "*.ogg",
    "extremetuxracer-data": "*/music/*.ogg",
    "fillets-ng-data": "*/music/*.ogg",
    "freedink-data": "*.ogg",
    "freeorion-data": "*.ogg",
    "frozen-bubble-data": "*.ogg",
    "gigalomania-data": "*/music/*.ogg",
    "lincity-ng-data": "*/music/*.ogg",
    "marsshooter-data": "*.ogg",
    "megaglest-data": "*/music/*.ogg",
    "miceamaze": "*/music/*.ogg",
    "naev-data": "*/music/*.ogg",
    "neverball-common": "*/bgm/*.ogg",
    "openclonk-data": "*/Music.ocg/*.ogg",
    "pushover-data": "*/themes/*.ogg",
    "redeclipse-data": "*/music/*.ogg",
    "singularity-music": "*.ogg",
    "starfighter-data": "*/music/*.ogg",
    "supertuxkart-data": "*/data/music/*.ogg",
    "trackballs-data": "*/music/*.ogg",
    "unknown-horizons": "*/music/*.ogg",
    "warmux-data": "*/music/*.ogg",
    "wesnoth-1.16-music": "*.ogg",
    "widelands-data": "*/music/*.ogg",
    "wizznic-data": "*.ogg",
    "xmoto-data": "*/Musics/*.ogg",
    "zaz-data": "*.ogg",
}


def download(package: str, downloads: Path) -> Path:
    """Return the package's .deb file, and fetch it unless `downloads` already has it."""
    if not any(downloads.glob(f"{package}_*.deb")):
        if not shutil.which("apt-get"):
            raise UserError(f"There is no apt-get to fetch {package}. Put its .deb file from Debian in {downloads}.")
        downloads.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=downloads) as scratch:  # so that no partial download is ever reused
            result = subprocess.run(["apt-get", "download", package], cwd=scratch, capture_output=True, text=True)
            if result.returncode:
                raise UserError(f"Cannot fetch {package}: {result.stderr.strip()} Run apt-get update and try again.")
            for file in Path(scratch).glob("*.deb"):
                file.rename(downloads / file.name)
    return max(downloads.glob(f"{package}_*.deb"))


def _files(deb: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield the name, size and content of each file in a package, and of each file in its archives."""
    command = ["dpkg-deb", "--fsys-tarfile", str(deb)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, suppress(tarfile.ReadError):
        with tarfile.open(fileobj=process.stdout, mode="r|", bufsize=1 << 16) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                content = tar.extractfile(member)
                if not member.name.endswith(ARCHIVES):
                    yield member.name, member.size, content
                    continue
                with tempfile.TemporaryFile(dir=deb.parent) as copy:
                    shutil.copyfileobj(content, copy)
                    with zipfile.ZipFile(copy) as archive:
                        for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
                            with archive.open(entry) as inner:
                                yield f"{member.name}/{entry.filename}", entry.file_size, inner
        process.stdout.read()  # the padding after the last file
    if process.returncode:
        raise UserError(f"{deb} is damaged. Delete it and run the same command again.")


def unpack(deb: Path, pattern: str, folder: Path, parts: int = 1, least_bytes: int = 0) -> list[Path]:
    """Copy the package's files that match `pattern` to `folder`, under the last `parts` parts of their paths."""
    paths = set()
    for name, size, content in _files(deb):
        if fnmatchcase(name, pattern) and size > least_bytes:
            paths.add(path := folder.joinpath(*PurePosixPath(name).parts[-parts:]))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.read())
    if not paths:
        raise UserError(f"{deb} has no file like {pattern}. Use the package from Debian 12.")
    return sorted(paths)
